import pytest

import tfdebug

from support import decoder, normal, note, only, problems, save

TABLE = "model.embed_tokens.weight"


@pytest.fixture
def judge(tmp_path):
    def inspect(tensors, *, tokens=1190, added=(), template="", **config):
        tokenizer = {
            "model": {"vocab": {f"t{token}": token for token in range(tokens)}},
            "added_tokens": [{"id": tokens + i, "content": text, "special": True} for i, text in enumerate(added)],
        }
        sidecars = {"config": config, "tokenizer": tokenizer, "tokenizer_config": {"chat_template": template}}
        return tfdebug.inspect(save(tmp_path, tensors, **sidecars))

    return inspect


def test_spare_rows_may_be_zero(judge):
    tensors = decoder()
    tensors[TABLE][1190:] = tensors[TABLE][1] = 0
    report = judge(tensors, vocab_size=1200, pad_token_id=1)
    assert problems(report) == []
    assert note(report, "untrained-tokens").evidence["count"] == 11


def test_a_token_without_a_row_matters_if_it_is_used(judge):
    assert note(judge(decoder(), tokens=1200, added=["<turn>"]), "vocab-mismatch")
    report = judge(decoder(), tokens=1200, added=["<turn>"], template="<turn>")
    assert "'<turn>' (1200)" in only(report, "vocab-mismatch", "error").message


def test_a_config_with_another_vocabulary(judge):
    only(judge(decoder(), vocab_size=1201), "vocab-mismatch", "error")


def test_a_head_that_was_not_resized(judge):
    report = judge(decoder() | {"lm_head.weight": normal(1198, 64)}, vocab_size=1200)
    assert only(report, "vocab-mismatch", "error").tensors == ["lm_head.weight"]


def test_rows_near_zero_name_their_tokens(judge):
    tensors = decoder()
    tensors[TABLE][500] *= 1e-12
    assert "'t500'" in only(judge(tensors), "untrained-tokens", "warning").message


@pytest.mark.parametrize("value", [0, 0.05], ids=["zero", "twins"])
def test_untrained_chat_tokens_matter_once_the_template_uses_them(judge, value):
    tensors, added = decoder(), ["<turn>", "<spare>"]
    tensors[TABLE][1190:1192] = value
    assert problems(judge(tensors, added=added)) == []
    assert "<turn>" in only(judge(tensors, added=added, template="<turn>"), "untrained-tokens", "warning").message


@pytest.mark.parametrize(
    ("file", "text"), [("vocab.txt", "t\n" * 1300), ("vocab.json", '{"t": 1299}')], ids=["txt", "json"]
)
def test_older_tokenizer_files(tmp_path, file, text):
    (save(tmp_path, decoder()) / file).write_text(text)
    assert only(tfdebug.inspect(tmp_path), "vocab-mismatch", "error").evidence["tokenizer"] == 1300


def test_an_unreadable_tokenizer_is_skipped(tmp_path):
    report = tfdebug.inspect(save(tmp_path, decoder(), tokenizer={"model": 3}))
    assert problems(report) == []
    assert [skip.check for skip in report.skipped] == ["vocab-mismatch"]
