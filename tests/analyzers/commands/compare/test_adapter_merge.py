import gguf
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import tfdebug

from support import FIXTURES, decoder, normal, only, problems, save

UP = "model.layers.0.mlp.up_proj"


def merge(folder, dtype, size):
    """Returns the report on a right merge in this dtype, the update, and the change that was stored."""
    left, right, old = normal(256, 4, std=size), normal(4, 64, std=0.5), normal(256, 64).astype(dtype)
    new = (old.astype(np.float32) + left @ right).astype(dtype)
    factors = {f"base_model.model.{UP}.lora_A.weight": right, f"base_model.model.{UP}.lora_B.weight": left}
    save(folder, factors, adapter_config={"peft_type": "LORA", "r": 4, "lora_alpha": 4})
    report = tfdebug.compare({f"{UP}.weight": old}, {f"{UP}.weight": new}, adapter=folder)
    return report, left @ right, new.astype(np.float64) - old.astype(np.float64)


def test_rounding_eats_a_small_update(tmp_path):
    report, update, change = merge(tmp_path, ml_dtypes.bfloat16, 1e-5)
    finding = only(report, "merge-mismatch", "warning")
    assert finding.evidence["applied"] == pytest.approx((change * update).sum() / (update**2).sum(), rel=1e-4)
    assert finding.evidence["unchanged"] == pytest.approx((change == 0).mean())
    assert "rounding" in finding.message
    assert report.summary.headline.startswith("Rounding lost")


@pytest.mark.parametrize(("dtype", "size"), [(ml_dtypes.bfloat16, 1e-3), (np.float32, 1e-5)])
def test_a_larger_update_or_a_finer_dtype_survives(tmp_path, dtype, size):
    report, *_ = merge(tmp_path, dtype, size)
    assert (report.verdict, report.summary.headline[:7]) == ("pass", "Merged:")


A, B, OLD = normal(4, 64, std=0.1), normal(256, 4, std=0.1), normal(256, 64)
FACTORS = {f"{UP}.lora_A.weight": A, f"{UP}.lora_B.weight": B}


def outcome(adapter, new, name=f"{UP}.weight", old=OLD):
    """Returns the exit code for a merge of one weight."""
    return tfdebug.compare({name: old}, {name: new.astype(np.float32)}, adapter=adapter).exit_code


@pytest.mark.parametrize(
    ("more", "config"),
    [
        ({}, {"peft_type": "ADALORA"}),
        ({}, {"use_dora": True}),
        ({}, {"use_qalora": True}),
        ({}, {"init_lora_weights": "loftq"}),
        ({}, {"init_lora_weights": "corda"}),
        ({}, {"lora_alpha": 4, "alpha_pattern": {r"(\w+\.?)*x": 1}}),
        ({}, {"lora_alpha": 4, "alpha_pattern": {".*" * 30 + "x": 1}}),
        ({}, {"lora_alpha": 4, "alpha_pattern": {"up_proj(": 1}}),
        ({f"{UP}.lora_mid.weight": normal(4, 4)}, {}),
        ({f"{UP}.lora_magnitude_vector": normal(7)}, {}),
        ({f"{UP}.dora_scale": normal(256, 1)}, {}),
        ({f"{UP}.lora_B.weight": normal(256, 5)}, {}),
    ],
)
def test_an_update_that_is_not_computed_is_never_a_failed_merge(tmp_path, more, config):
    adapter = save(tmp_path, FACTORS | more, adapter_config=config)
    report = tfdebug.compare({f"{UP}.weight": OLD}, {f"{UP}.weight": OLD + 0.01}, adapter=adapter)
    assert (problems(report), report.exit_code) == ([], 2)
    assert "the merge is not checked" in report.skipped[0].reason


@pytest.mark.parametrize(
    ("more", "metadata", "scale"),
    [({}, {}, 1), ({}, {"ss_network_alpha": "2.0"}, 0.5), ({"alpha": np.array(12.0)}, {"ss_network_alpha": "2"}, 3)],
)
def test_kohyas_alpha(tmp_path, more, metadata, scale):
    tensors = {"lora_down.weight": A, "lora_up.weight": B} | more
    path = tmp_path / "style.safetensors"
    save_file({f"lora_unet_mid_block_proj.{leaf}": value for leaf, value in tensors.items()}, path, metadata)
    assert [outcome(path, OLD + times * scale * B @ A, "mid_block.proj.weight") for times in (1, 2)] == [0, 1]


@pytest.mark.parametrize(("alpha", "scale"), [(16.0, 4), (0.0, 1)])
def test_a_gguf_adapter(tmp_path, alpha, scale):
    writer = gguf.GGUFWriter(path := tmp_path / "lora.gguf", "llama")
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, alpha)
    for name, a, b in [
        ("blk.0.ffn_up", A, B),
        ("blk.1.ffn_up_exps", np.stack([A, A]), np.stack([B, B])),
        ("token_embd", A.T.copy(), B),
    ]:
        writer.add_tensor(f"{name}.weight.lora_a", a)
        writer.add_tensor(f"{name}.weight.lora_b", b)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    norms = [row.spectral_norm for row in tfdebug.spectrum(path).updates]
    assert norms == pytest.approx([scale * np.linalg.norm(B @ A, 2)] * 4, rel=1e-5)
    assert problems(tfdebug.inspect(path)) == []


@pytest.mark.parametrize("kind", ["linear", "dora", "embedding", "experts"])
def test_mlxs_layouts(tmp_path, kind):
    module, old, factors = UP, OLD, {"lora_a": A.T, "lora_b": B.T}
    new = old + 20 * B @ A
    if kind == "dora":
        factors["m"] = 1 + normal(256)
        new *= (factors["m"] / np.linalg.norm(new, axis=1))[:, None]
    elif kind == "embedding":
        module, factors = "model.embed_tokens", {"lora_a": B, "lora_b": A}
    elif kind == "experts":
        module, factors = "model.layers.0.mlp.switch_mlp.up_proj", {"lora_a": np.stack([A, -A]), "lora_b": [B, B]}
        old, new = np.stack([old, old]), np.stack([new, 2 * old - new])
    tensors = {f"{module}.{leaf}": value for leaf, value in factors.items()}
    save(tmp_path / "adapters.safetensors", tensors, adapter_config={"lora_parameters": {"rank": 4, "scale": 20.0}})
    assert [outcome(tmp_path, each, f"{module}.weight", old) for each in (new, (old + new) / 2)] == [0, 1]


def test_a_merge_that_was_quantized_again_is_not_checked(tmp_path):
    base = FIXTURES / "quantized/ct-int8"
    (name, (rows, columns)), *_ = (
        (row.name.removesuffix(".weight"), row.shape) for row in tfdebug.spectrum(base).matrices if "proj" in row.name
    )
    factors = {f"{name}.lora_A.weight": normal(4, columns), f"{name}.lora_B.weight": normal(rows, 4)}
    report = tfdebug.compare(base, FIXTURES / "quantized/gptq-8", adapter=save(tmp_path, factors))
    assert ("merge-mismatch", "error") not in problems(report)
    assert any(name in each.reason and "quantized" in each.reason for each in report.skipped)


def test_a_dora_of_many_chunks_by_its_columns(tmp_path):
    table, old, a, b = "model.embed_tokens", normal(9000, 64), normal(4, 9000), normal(64, 4)
    magnitudes = 1.1 * np.linalg.norm(old, axis=0)
    factors = {"lora_embedding_A": a, "lora_embedding_B": b, "lora_magnitude_vector": magnitudes}
    save(tmp_path, {f"{table}.{leaf}": value for leaf, value in factors.items()}, adapter_config={"use_dora": True})
    plain = old + (b @ a).T
    new = plain * magnitudes / np.linalg.norm(plain.astype(np.float64), axis=0)
    assert [outcome(tmp_path, each, f"{table}.weight", old) for each in (new, plain)] == [0, 1]
    (row,) = tfdebug.spectrum(tmp_path, base={f"{table}.weight": old}).updates
    assert row.spectral_norm == pytest.approx(np.linalg.norm(new - old, 2), rel=1e-5)
    assert "only B·A" in tfdebug.spectrum(tmp_path).skipped[0].reason


def test_a_large_update_that_was_merged_is_no_new_draw(tmp_path):
    base, table = decoder(), "model.embed_tokens"
    a, b = normal(4, 1200, std=1), normal(64, 4, std=1)
    factors = {f"base_model.model.{table}.lora_embedding_A": a, f"base_model.model.{table}.lora_embedding_B": b}
    save(tmp_path, factors, adapter_config={"peft_type": "LORA", "r": 4, "lora_alpha": 4})
    base["lm_head.weight"] = base[f"{table}.weight"]
    merged = base | dict.fromkeys((f"{table}.weight", "lm_head.weight"), base[f"{table}.weight"] + (b @ a).T)
    assert ("reinitialized", "warning") in problems(tfdebug.compare(base, merged))
    assert problems(tfdebug.compare(base, merged, adapter=tmp_path)) == []
