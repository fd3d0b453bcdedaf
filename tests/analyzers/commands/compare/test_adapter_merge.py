import ml_dtypes
import numpy as np
import pytest

import tfdebug

from support import decoder, normal, only, problems, save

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
    assert report.summary.headline.startswith("Rounding ate")


@pytest.mark.parametrize(("dtype", "size"), [(ml_dtypes.bfloat16, 1e-3), (np.float32, 1e-5)])
def test_a_larger_update_or_a_finer_dtype_survives(tmp_path, dtype, size):
    report, *_ = merge(tmp_path, dtype, size)
    assert (report.verdict, report.summary.headline[:7]) == ("pass", "Merged:")


@pytest.mark.parametrize(
    ("module", "config"),
    [
        (UP, {"lora_bias": True}),
        (UP, {"trainable_token_indices": [3]}),
        (UP, {"peft_type": "ADALORA"}),
        ("model.layers.0.mlp.experts", {}),
    ],
)
def test_an_update_that_is_not_computed_is_never_a_failed_merge(tmp_path, module, config):
    factors = {f"{module}.lora_A.weight": normal(4, 64), f"{module}.lora_B.weight": normal(256, 4)}
    base = {f"{UP}.weight": normal(256, 64)}
    with pytest.raises(tfdebug.TfdebugError, match="checked"):
        tfdebug.compare(base, base, adapter=save(tmp_path, factors, adapter_config=config))


def test_a_large_update_that_was_merged_is_no_new_draw(tmp_path):
    base, table = decoder(), "model.embed_tokens"
    a, b = normal(4, 1200, std=1), normal(64, 4, std=1)
    factors = {f"base_model.model.{table}.lora_embedding_A": a, f"base_model.model.{table}.lora_embedding_B": b}
    save(tmp_path, factors, adapter_config={"peft_type": "LORA", "r": 4, "lora_alpha": 4})
    base["lm_head.weight"] = base[f"{table}.weight"]
    merged = base | dict.fromkeys((f"{table}.weight", "lm_head.weight"), base[f"{table}.weight"] + (b @ a).T)
    assert ("reinitialized", "warning") in problems(tfdebug.compare(base, merged))
    assert problems(tfdebug.compare(base, merged, adapter=tmp_path)) == []
