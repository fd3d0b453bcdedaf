"""What lies beside the weights: changes that matter are found, and respellings are not."""

import json

import pytest
from format_checks import write_gguf

import tfdebug
from tfdebug.analyzers.commands.compare.report import SettingChange
from tfdebug.analyzers.commands.compare.settings import collect

from support import cli, decoder, note, only, problems, save

WEIGHTS = decoder(layers=1, vocabulary=8)
OLD = {"model_type": "llama", "hidden_size": 64, "num_attention_heads": 4, "transformers_version": "4.40.0"}
OLD |= {"rope_theta": 500000, "rope_scaling": None, "torch_dtype": "float16", "_name_or_path": "/a", "eos_token_id": 2}
NEW = {"model_type": "llama", "hidden_size": 64, "num_attention_heads": 4, "transformers_version": "5.1.0"}
NEW |= {"rope_parameters": {"rope_theta": 5e5, "rope_type": "default"}, "dtype": "bfloat16", "eos_token_id": [2]}
NEW |= {"head_dim": 16, "mlp_bias": False, "rms_norm_eps": 1e-6, "use_cache": False, "attention_dropout": 0.1}

BYTES = {"type": "ByteLevel", "add_prefix_space": False}
MODEL = {"vocab": {"a": 0, "b": 1, "ab": 2, "ba": 3}, "merges": ["a b", "b a"]}
END = {"id": 4, "content": "</s>", "special": True}
TOKENIZER = {"model": MODEL, "added_tokens": [END], "pre_tokenizer": BYTES}
TOKENIZER_CONFIG = {"tokenizer_class": "GPT2Tokenizer", "eos_token": "</s>", "chat_template": "{{ text }}</s>"}


@pytest.fixture
def compare(tmp_path):
    def run(a, b, **options):
        return tfdebug.compare(save(tmp_path / "a", WEIGHTS, **a), save(tmp_path / "b", WEIGHTS, **b), **options)

    return run


def changes(report):
    return [(each.key, each.a, each.b) for each in report.settings if not each.is_note]


def test_respellings_and_defaults_are_no_change(compare):
    report = compare({"config": OLD}, {"config": NEW})
    assert (report.findings, report.settings) == ([], [])


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        ({"rope_parameters": {"rope_theta": 1e4}}, [("rope_theta", 500000, 1e4)]),
        ({"rope_parameters": None}, [("rope_theta", 500000, 1e4)]),
        ({"rms_norm_eps": 1e-5}, [("rms_norm_eps", 1e-6, 1e-5)]),
        ({"tie_word_embeddings": True}, [("tie_word_embeddings", False, True)]),
        ({"eos_token_id": [7, 2]}, [("eos_token_id", 2, "[2, 7]")]),
        (
            {"rope_scaling": {"type": "linear", "factor": 2.0}},
            [("rope_scaling.rope_type", "default", "linear"), ("rope_scaling.factor", None, 2.0)],
        ),
    ],
)
def test_a_change_of_function_is_a_warning(compare, edit, expected):
    report = compare({"config": OLD}, {"config": NEW | edit})
    assert changes(report) == expected
    assert expected[0][0] in only(report, "config-changed", "warning").message
    assert report.summary.headline == "Same weights: 11 tensors are identical; but the config differs."


def test_sections_are_compared_wherever_a_version_puts_them(compare):
    flat, nested = OLD | {"model_type": "llava"}, {"model_type": "llava", "text_config": NEW}
    assert changes(compare({"config": flat}, {"config": nested})) == []
    report = compare({"config": nested}, {"config": nested | {"text_config": NEW | {"hidden_act": "gelu"}}})
    assert changes(report) == [("text_config.hidden_act", "silu", "gelu")]


def test_a_key_whose_default_is_unknown_is_a_note(compare):
    report = compare({"config": {"model_type": "novel"}}, {"config": {"model_type": "novel", "gain": 2, "extra": None}})
    assert (problems(report), note(report, "config-changed").evidence) == ([], {"keys": ["gain"]})


def test_generation_settings_may_move_out_of_the_config(compare):
    old = {"config": OLD | {"num_beams": 4, "top_k": 50}}
    generation = {"num_beams": 4, "eos_token_id": 2, "_from_model_config": True, "temperature": 1.0}
    assert compare(old, {"config": NEW, "generation_config": generation}).settings == []
    report = compare(old, {"config": NEW, "generation_config": generation | {"eos_token_id": None, "top_k": 5}})
    assert changes(report) == [("eos_token_id", 2, None), ("top_k", 50, 5)]


def test_a_file_that_one_side_lacks_is_a_note(compare):
    report = compare({"config": OLD, "generation_config": {"top_k": 5}, "tokenizer": TOKENIZER}, {})
    assert (report.verdict, report.summary.headline) == ("pass", "Same weights: 11 tensors are identical.")
    assert [each.key for each in report.settings] == ["config.json", "generation_config.json", "a tokenizer"]


def test_a_tokenizer_that_was_saved_again_is_the_same(compare, tmp_path):
    plain = [{"Sequence": {"id": "A"}}], [{"Sequence": {"id": "A"}}, {"Sequence": {"id": "B"}}]
    saved = TOKENIZER | {
        "model": MODEL | {"merges": [["a", "b"], ["b", "a"]], "end_of_word_suffix": "", "ignore_merges": False},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [BYTES | {"use_regex": True}]},
        "post_processor": {"type": "TemplateProcessing", "single": plain[0], "pair": plain[1]},
    }
    config = {"backend": "tokenizers", "eos_token": {"content": "</s>"}, "unk_token": "</s>", "name_or_path": "/b"}
    (tmp_path / "b").mkdir()
    (tmp_path / "b/chat_template.jinja").write_text("{{ text }}</s>\n")
    old = {"tokenizer": TOKENIZER, "tokenizer_config": TOKENIZER_CONFIG}
    assert compare(old, {"tokenizer": saved, "tokenizer_config": config}).settings == []


START = [{"SpecialToken": {"id": "</s>"}}, {"Sequence": {"id": "A"}}]


@pytest.mark.parametrize(
    ("file", "config", "says"),
    [
        ({"model": MODEL | {"vocab": MODEL["vocab"] | {"a": 1, "b": 0}}}, {}, '2 ids: 0 is "a" in A and "b" in B'),
        ({"added_tokens": [END, {"id": 5, "content": "<x>"}]}, {}, 'only B has 1 token, starting with "<x>" (5)'),
        ({"added_tokens": [END | {"special": False}]}, {}, 'the handling of </s> is ["special"] in A and [] in B'),
        ({"model": MODEL | {"merges": ["b a", "a b"]}}, {}, "2 of 2 entries of merges differ"),
        ({"pre_tokenizer": BYTES | {"add_prefix_space": True}}, {}, "add_prefix_space is false in A and true in B"),
        ({"normalizer": {"type": "Lowercase"}}, {}, 'normalizer is [] in A and ["Lowercase"] in B'),
        ({"post_processor": {"type": "TemplateProcessing", "single": START}}, {}, '"</s> $A, " in B'),
        ({}, {"eos_token": "ab"}, 'eos_token is "</s>" in A and "ab" in B'),
        ({}, {"chat_template": "{{ text }}"}, 'chat_template is "{{ text }}</s>" in A and "{{ text }}" in B'),
        ({}, {"chat_template": None}, "only A has chat_template"),
    ],
)
def test_a_changed_tokenizer_is_a_warning(compare, file, config, says):
    old = {"tokenizer": TOKENIZER, "tokenizer_config": TOKENIZER_CONFIG}
    report = compare(old, {"tokenizer": TOKENIZER | file, "tokenizer_config": TOKENIZER_CONFIG | config})
    assert says in only(report, "tokenizer-changed", "warning").message
    assert "; but the " in report.summary.headline


def test_long_templates_are_shown_where_they_part(compare):
    a, b = ({"tokenizer_config": {"chat_template": "x" * 500 + word + "y" * 500}} for word in ("user", "human"))
    ((_, old, new),) = changes(compare(a, b))
    assert ("xuser" in old, "xhuman" in new, len(old) < 60) == (True, True, True)


@pytest.mark.parametrize("content", [[], {"model": 3}, {"model": MODEL, "post_processor": {"type": "BertProcessing"}}])
def test_a_tokenizer_that_cannot_be_read_is_not_checked(compare, content):
    report = compare({"tokenizer": TOKENIZER}, {"tokenizer": content})
    assert [each.check for each in report.skipped] == ["tokenizer-changed"]


def test_the_components_of_a_pipeline_are_named(tmp_path):
    for side, epsilon in (("a", 1e-5), ("b", 1e-6)):
        save(tmp_path / side / "unet", WEIGHTS, config={"norm_eps": epsilon, "_diffusers_version": side})
        (tmp_path / side / "model_index.json").write_text(json.dumps({"unet": ["diffusers", "UNet"]}))
    assert changes(tfdebug.compare(tmp_path / "a", tmp_path / "b")) == [("unet/norm_eps", 1e-5, 1e-6)]


def test_two_gguf_files(tmp_path):
    def write(name, base, tokens, template, window=None):
        def prepare(writer):
            writer.add_name(name)
            writer.add_rope_freq_base(base)
            writer.add_token_list(tokens)
            writer.add_token_scores([0.5, float("nan")])
            writer.add_chat_template("x" * 2000 + template)
            if window:
                writer.add_sliding_window(window)

        return write_gguf(tmp_path / f"{name}.gguf", WEIGHTS, prepare)

    first = write("a", 1e4, ["a", "b"], "user")
    report = tfdebug.compare(first, write("b", 1e4, ["a", "b"], "user", window=8))
    assert (problems(report), [each.message for each in report.settings]) == (
        [],
        ["only B has test.attention.sliding_window"],
    )
    report = tfdebug.compare(first, write("c", 0.1, ["b", "a"], "human"))
    assert problems(report) == [("config-changed", "warning"), ("tokenizer-changed", "warning")]
    assert [key for key, _, _ in changes(report)] == ["test.rope.freq_base", "token ids", "tokenizer.chat_template"]
    assert changes(report)[0][1:] == (1e4, 0.1)


def test_changes_are_shown_and_saved(compare, tmp_path):
    compare({"config": OLD}, {"config": NEW | {"rms_norm_eps": 1e-5}})
    assert "rms_norm_eps config 1e-06 1e-05" in " ".join(cli("compare", tmp_path / "a", tmp_path / "b").out.split())
    cli("compare", tmp_path / "a", tmp_path / "b", "--format", "json", "-o", tmp_path / "report.json")
    message = "rms_norm_eps is 1e-06 in A and 1e-05 in B"
    expected = SettingChange("config", "rms_norm_eps", 1e-6, 1e-5, message, is_note=False)
    assert tfdebug.load_report(tmp_path / "report.json").settings == [expected]


def test_a_run_compares_only_the_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(collect, "compare_settings", lambda *_: pytest.fail("the side files were compared"))
    for step in (1, 2):
        tensors = {name: value * (1 + step / 100) for name, value in WEIGHTS.items()}
        save(tmp_path / f"checkpoint-{step}", tensors, config={"rope_theta": step})
    assert "config-changed" not in dict(problems(tfdebug.run(tmp_path)))


def test_what_transformers_5_rebuilds_is_a_note(compare):
    digits = {"type": "Sequence", "pretokenizers": [{"type": "Digits"}, BYTES]}
    old = TOKENIZER | {"pre_tokenizer": digits, "added_tokens": [END | {"lstrip": True}]}
    new = {"tokenizer": TOKENIZER, "tokenizer_config": TOKENIZER_CONFIG | {"backend": "tokenizers"}}
    report = compare({"tokenizer": old, "tokenizer_config": TOKENIZER_CONFIG}, new)
    assert problems(report) == []
    assert note(report, "tokenizer-changed").evidence == {"keys": ["the handling of </s>", "pre_tokenizer"]}


def pipeline(folder, scheduler="DDIMScheduler", settings=None, vocabulary=("a", "b"), **index):
    save(folder / "unet/diffusion_pytorch_model.safetensors", WEIGHTS, config={"_class_name": "UNet2DModel"})
    parts = {"unet": ["diffusers", "UNet2DModel"], "scheduler": ["diffusers", scheduler], "vae": [None, None]}
    files = {
        "model_index": parts | {"tokenizer": ["transformers", "CLIPTokenizer"], "force_zeros": True} | index,
        "scheduler/scheduler_config": {"beta_end": 0.02} | (settings or {}),
        "tokenizer/vocab": {token: number for number, token in enumerate(vocabulary)},
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


@pytest.mark.parametrize(
    ("edit", "keys"),
    [
        ({"settings": {"prediction_type": "epsilon", "_diffusers_version": "1"}, "_diffusers_version": "1"}, []),
        ({"settings": {"prediction_type": "v_prediction"}}, ["scheduler/prediction_type"]),
        ({"settings": {"beta_end": 0.012}}, ["scheduler/beta_end"]),
        ({"scheduler": "PNDMScheduler"}, ["scheduler/class"]),
        ({"vocabulary": ("b", "a")}, ["tokenizer/token ids"]),
        ({"force_zeros": False}, ["force_zeros"]),
    ],
)
def test_a_pipelines_parts_without_weights(tmp_path, edit, keys):
    report = tfdebug.compare(pipeline(tmp_path / "a"), pipeline(tmp_path / "b", **edit), expect_equal=True)
    assert ([each.key for each in report.settings], report.verdict) == (keys, "warn" if keys else "pass")
