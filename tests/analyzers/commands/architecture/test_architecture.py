import numpy as np
import pytest

from tfdebug import architecture
from tfdebug.loaders.tensors.reader import Reader

from support import FIXTURES, cli, decoder, normal, only, problems, save

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "num_hidden_layers": 6,
    "hidden_size": 64,
    "intermediate_size": 256,
    "vocab_size": 1200,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
}
TABLE, ATTENTION, MLP = 1200 * 64, 4 * 64 * 64, 2 * 64 * 256
BLOCK = ATTENTION + MLP + 256 + 2 * 64
TOTAL = TABLE + 6 * BLOCK + 64


def test_a_dense_model_without_reading_a_value(tmp_path, monkeypatch):
    monkeypatch.delattr(Reader, "_stream")
    report = architecture(save(tmp_path, decoder(), config=CONFIG))
    summary, (stack,) = report.summary, report.stacks
    assert (report.exit_code, report.findings) == (0, [])
    assert (summary.parameters, summary.active_parameters, summary.bytes) == (TOTAL, TOTAL, 4 * TOTAL)
    assert summary.estimated_flops_per_token == 2 * (6 * (ATTENTION + MLP) + TABLE)
    parts = {part: size.parameters for part, size in summary.by_component.items()}
    assert parts == {"embedding": TABLE, "attention": 6 * ATTENTION, "feed-forward": 6 * (MLP + 256), "norm": 13 * 64}
    assert (stack.blocks, stack.width, stack.feed_forward) == (6, 64, 256)
    modules = {module.path: (module.repeats, module.shape, module.size.parameters) for module in report.modules}
    assert modules["model.layers.*"] == (6, None, 6 * BLOCK)
    assert modules["model.layers.*.mlp.up_proj"] == (6, (256, 64), 6 * (256 * 64 + 256))
    assert [check.agrees for check in report.config_checks] == [True] * 5


@pytest.mark.parametrize("is_tied", [True, False])
def test_a_stored_head_counts_unless_it_is_tied(tmp_path, is_tied):
    tensors = decoder() | {"lm_head.weight": normal(1200, 64)}
    summary = architecture(save(tmp_path, tensors, config=CONFIG | {"tie_word_embeddings": is_tied})).summary
    assert (summary.parameters, summary.bytes) == (TOTAL + TABLE * (not is_tied), 4 * (TOTAL + TABLE))
    assert summary.estimated_flops_per_token == 2 * (6 * (ATTENTION + MLP) + TABLE)


def test_copies_of_a_shared_table_and_buffers_are_no_parameters():
    tensors = {
        f"{name}.weight": normal(1200, 64) for name in ("shared", "encoder.embed_tokens", "decoder.embed_tokens")
    }
    tensors |= {
        "h.attn.bias": np.ones((1, 1, 8, 8), np.float32),
        "position_ids": np.arange(8),
        "bn.running_var": normal(8),
    }
    report = architecture(tensors)
    assert report.summary.parameters == TABLE
    assert [tie.to for tie in report.ties] == ["shared.weight"] * 2


@pytest.mark.parametrize("is_stacked", [True, False])
def test_active_parameters_leave_out_idle_experts(tmp_path, is_stacked):
    tensors = decoder()
    for layer in range(6):
        moe = {"gate.weight": normal(8, 64), "shared_experts.up_proj.weight": normal(32, 64)}
        numbered = {f"experts.{expert}.up_proj.weight": normal(32, 64) for expert in range(8)}
        moe |= {"experts.up_proj": normal(8, 32, 64)} if is_stacked else numbered
        tensors |= {f"model.layers.{layer}.mlp.{name}": value for name, value in moe.items()}
    config = CONFIG | {"num_experts": 8, "num_experts_per_tok": 2}
    summary = architecture(save(tmp_path / "good", tensors, config=config)).summary
    assert (summary.experts, summary.experts_per_token) == (8, 2)
    assert summary.active_parameters == TOTAL + 6 * (8 * 64 + 3 * 32 * 64)
    assert summary.estimated_flops_per_token == 2 * (6 * (ATTENTION + MLP + 8 * 64 + 3 * 32 * 64) + TABLE)
    assert architecture(tensors).summary.active_parameters is None
    assert only(
        architecture(save(tmp_path / "bad", tensors, config=config | {"num_experts": 4})), "config-mismatch", "warning"
    )


@pytest.mark.parametrize(
    ("key", "value"), [("num_hidden_layers", 4), ("intermediate_size", 192), ("num_key_value_heads", 2)]
)
def test_config_mismatch(tmp_path, key, value):
    finding = only(architecture(save(tmp_path, decoder(), config=CONFIG | {key: value})), "config-mismatch", "warning")
    assert finding.evidence == {key: {"config": value, "weights": [CONFIG[key]]}}


@pytest.mark.parametrize(
    ("change", "rule"),
    [
        ({"num_hidden_layers": 8}, "missing-tensor"),
        ({"hidden_size": 96}, "shape-mismatch"),
        ({"vocab_size": 1300}, "vocab-mismatch"),
    ],
)
def test_the_rules_of_inspect_apply(tmp_path, change, rule):
    assert problems(architecture(save(tmp_path, decoder(), config=CONFIG | change)))[0] == (rule, "error")


def test_quantized_weights_count_as_values_and_weigh_as_stored():
    summary = architecture(FIXTURES / "quantized/ct-int8").summary
    assert summary.parameters == architecture(FIXTURES / "quantized/original.safetensors").summary.parameters
    stored = (FIXTURES / "quantized/ct-int8/model.safetensors").read_bytes()
    assert summary.bytes == len(stored) - 8 - int.from_bytes(stored[:8], "little")
    assert architecture(FIXTURES / "quantized/awq-gemv").summary.parameters is None


@pytest.mark.parametrize(
    ("tensors", "part", "reason"),
    [
        ({"q.lora_A.weight": normal(4, 8), "q.lora_B.weight": normal(8, 4)}, "adapter", "an adapter"),
        ({"conv.weight": normal(4, 4, 2, 2)}, "convolution", "no linear layer"),
    ],
)
def test_no_flops_where_a_token_means_nothing(tensors, part, reason):
    report = architecture(tensors)
    assert (report.summary.by_component[part].parameters, report.summary.estimated_flops_per_token) == (64, None)
    assert any(each.check == "flops" and reason in each.reason for each in report.skipped)


@pytest.mark.parametrize("flags", [[], ["--all"], ["--top", 2], ["--format", "html"], ["--format", "markdown"]])
def test_views(tmp_path, flags):
    outcome = cli("architecture", save(tmp_path, decoder(), config=CONFIG), *flags)
    assert outcome.code == 0
    assert f"{6 * (256 * 64 + 256):,}" in outcome.out


def test_no_tensors_is_no_pass(tmp_path):
    assert cli("architecture", save(tmp_path, {})).code == 2
    assert only(architecture(save(tmp_path / "adapter_model.safetensors", {})), "dead-adapter", "error")


def test_an_unreadable_file_is_not_a_model_of_no_parameters(tmp_path):
    (file := tmp_path / "model.safetensors").write_bytes(b"\xff" * 100)
    report = architecture(file)
    assert report.summary.headline == "1 error in the headers; no tensor could be counted."
    assert "damaged" in next(each.reason for each in report.skipped if each.check == "flops")
