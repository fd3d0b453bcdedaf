import pytest

import tfdebug

from support import decoder, only, problems, save

ADDED = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|user|>", "<|end_header_id|>", "<end_of_turn>"]
TEXT_END, _, TURN_END, USER, _, GEMMA_END = range(1190, 1196)
CHATML = "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}"


@pytest.fixture
def judge(tmp_path):
    def inspect(template="", generation=None, eos="<|im_end|>", **config):
        tokenizer = {
            "model": {"vocab": {f"t{token}": token for token in range(1190)}},
            "added_tokens": [{"id": 1190 + i, "content": text, "special": True} for i, text in enumerate(ADDED)],
        }
        files = {"tokenizer": tokenizer, "tokenizer_config": {"chat_template": template, "eos_token": eos}}
        files["config"] = {"architectures": ["ZorkForCausalLM"], "vocab_size": 1200} | config
        return tfdebug.inspect(save(tmp_path, decoder(), **files, generation_config=generation or {}))

    return inspect


@pytest.mark.parametrize(
    ("template", "eos", "end"),
    [
        (CHATML, "<|im_end|>", TURN_END),
        (CHATML, "<|endoftext|>", TURN_END),
        (CHATML + "{{ eos_token }}", "<|endoftext|>", TURN_END),
        ("{{ m.content + eos_token }}", "<|im_end|>", TURN_END),
        ("{# not <|endoftext|> #}<|end_header_id|>{{ m.content }}<end_of_turn>", "<|endoftext|>", GEMMA_END),
    ],
)
def test_a_turn_that_generation_does_not_stop_at(judge, template, eos, end):
    finding = only(judge(template, {"eos_token_id": TEXT_END}, eos, eos_token_id=end), "stop-token-mismatch", "warning")
    assert finding.evidence == {"turn_end": end, "stops": [TEXT_END]}
    assert problems(judge(template, {"eos_token_id": [TEXT_END, end]}, eos)) == []


def test_the_config_decides_without_a_generation_config(judge):
    assert "config.json says" in only(judge(CHATML, eos_token_id=TEXT_END), "stop-token-mismatch", "warning").message


@pytest.mark.parametrize("template", ["", "<|user|>{{ m.content }}<|im_end|>", "<|end_header_id|>{{ m.content }}"])
def test_a_template_that_writes_a_stop_token_or_ends_no_turn(judge, template):
    assert problems(judge(template, {"eos_token_id": [TEXT_END, USER]})) == []


@pytest.mark.parametrize(("kind", "severity"), [("pad", "error"), ("bos", "warning"), ("eos", "warning")])
def test_an_id_beyond_the_vocabulary(judge, kind, severity):
    key = f"{kind}_token_id"
    assert only(judge(**{key: 1200}), "vocab-mismatch", severity).evidence == {"rows": 1200, key: 1200}
    assert "generation_config" in only(judge(generation={key: [3, 1200]}), "vocab-mismatch", "warning").message
    assert problems(judge(**{key: 1199})) == problems(judge(**{key: -1})) == []
