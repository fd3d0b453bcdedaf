import json
import os
import shutil

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

import tfdebug

from support import FIXTURES, cli, decoder, normal, only, problems, save

UP = "model.layers.2.mlp.up_proj.weight"
BASE, MERGED, ADAPTER = (FIXTURES / "safetensors" / name for name in ("sharded", "merged", "adapter"))


@pytest.fixture
def a():
    return decoder()


def test_tolerances_are_element_wise(a):
    b = a | {UP: a[UP].copy()}
    b[UP][0, 0] += 1e-4
    assert only(tfdebug.compare(a, b, expect_equal=True), "not-equal", "error").tensors == [UP]
    assert [tfdebug.compare(a, b, expect_equal=True, atol=atol).exit_code for atol in (0.9e-4, 1.1e-4)] == [1, 0]


@pytest.mark.parametrize("change", [lambda a: a | {UP: a[UP].T}, lambda a: a | {"extra.weight": a[UP] + 1}])
def test_another_layout_or_an_extra_tensor_is_not_equal(a, change):
    assert ("not-equal", "error") in problems(tfdebug.compare(a, change(a), expect_equal=True))


def test_frozen_and_changed(a):
    b = a | {UP: a[UP] + 0.001}
    assert problems(tfdebug.compare(a, b, expect_frozen="*attn*", expect_changed=UP)) == []
    assert only(tfdebug.compare(a, b, expect_frozen="*.mlp.*"), "expectation-failed", "error").tensors == [UP]
    assert len(only(tfdebug.compare(a, b, expect_changed="*.2.mlp.*"), "expectation-failed", "error").tensors) == 2


def test_an_unread_tensor_never_counts_as_equal(a):
    unread = a | {"notes": np.array(["text"])}
    assert tfdebug.compare(unread, unread).exit_code == 2
    assert tfdebug.compare(unread, unread, expect_equal=True, allow_incomplete=True).exit_code == 1


def test_a_damaged_side_is_one_finding(tmp_path):
    copy = shutil.copytree(BASE, tmp_path / "copy")
    first, second, _ = sorted(copy.glob("*.safetensors"))
    os.truncate(first, first.stat().st_size // 2)
    report = tfdebug.compare(BASE, copy, expect_equal=True)
    only(report, "damaged-file", "error")
    assert "where they could be read" in report.summary.headline
    second.write_bytes(b"")
    assert problems(tfdebug.compare(BASE, copy, expect_equal=True)) == [("damaged-file", "error")] * 2


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--expect-frozen", "nothing*"], "matches no tensor"),
        (["--expect-changed", "nothing*"], "matches no tensor"),
        (["--include", "nothing*"], "select none"),
        (["--rename", "no equals sign"], "REGEX=REPLACEMENT"),
        (["--rename", "(=x"], "--rename"),
        (["--rtol", "0.1"], "no effect"),
        (["--expect-equal", "--atol", "-1"], "--atol is -1, and must be at least 0"),
        (["--adapter", BASE], "no LoRA factors"),
    ],
)
def test_bad_options(flags, cause):
    outcome = cli("compare", BASE, MERGED, *flags)
    assert outcome.code == 2
    assert cause in outcome.err


def test_a_merge_that_peft_made():
    report = tfdebug.compare(BASE, MERGED, adapter=ADAPTER)
    assert (report.verdict, report.summary.headline) == ("pass", "Merged: B is A plus the adapter in 8 weights.")
    half = {name: value.astype(ml_dtypes.bfloat16) for name, value in load_file(MERGED / "model.safetensors").items()}
    assert tfdebug.compare(BASE, half, adapter=ADAPTER).verdict == "pass"


def test_a_merge_that_applied_nothing():
    report = tfdebug.compare(BASE, BASE, adapter=ADAPTER)
    assert only(report, "merge-mismatch", "error").evidence["outcome"] == "not applied"
    assert report.summary.headline.startswith("The merge applied nothing")


@pytest.mark.parametrize(
    ("setting", "applied"),
    [({"lora_alpha": 4}, 2), ({"use_rslora": True}, 0.5), ({"alpha_pattern": {r".*\.\d+\.self_attn\.q_proj": 2}}, 4)],
)
def test_a_merge_with_another_scale(tmp_path, setting, applied):
    config = shutil.copytree(ADAPTER, tmp_path / "adapter") / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | setting))
    finding = only(tfdebug.compare(BASE, MERGED, adapter=config.parent), "merge-mismatch", "error")
    assert finding.evidence == {"outcome": "misscaled", "applied": pytest.approx(applied, rel=1e-4)}


def test_a_merge_with_something_else_changed(tmp_path):
    merged = load_file(MERGED / "model.safetensors")
    for name in (UP, "model.layers.1.self_attn.q_proj.weight"):
        report = tfdebug.compare(
            BASE, save(tmp_path, merged | {name: merged[name] + np.float32(0.01)}), adapter=ADAPTER
        )
        assert only(report, "merge-mismatch", "error").tensors == [name]
        assert not report.summary.headline.startswith("Merged")


@pytest.mark.parametrize("format", ["table", "json", "markdown", "junit", "github", "html"])
@pytest.mark.parametrize("view", [[], ["--tensor", "layers.1.self_attn.q_proj.weight"]])
def test_every_format_works_live_and_from_a_saved_report(tmp_path, format, view):
    arguments = ["compare", BASE, MERGED, "--expect-equal", *view]
    cli(*arguments, "-o", tmp_path / "saved.json")
    live = cli(*arguments, "--format", format)
    assert (live.code, "not-equal" in live.out) == (1, True)
    assert cli("report", tmp_path / "saved.json", "--format", format).out == live.out


def lora(folder, name, left, right, **config):
    """With a scale of 2."""
    leaves = ("lora_embedding_A", "lora_embedding_B") if "embed" in name else ("lora_A.weight", "lora_B.weight")
    module = f"base_model.model.{name.removesuffix('.weight')}"
    factors = {f"{module}.{leaves[0]}": right, f"{module}.{leaves[1]}": left}
    return save(folder, factors, adapter_config={"peft_type": "LORA", "r": 4, "lora_alpha": 8} | config)


@pytest.mark.parametrize(("times", "verdict"), [(1, "pass"), (2, "fail")])
def test_an_update_that_is_smaller_than_the_slack_for_rounding(tmp_path, times, verdict):
    left, right = abs(normal(256, 4, std=0.015)), abs(normal(4, 64, std=0.03))
    old = (1 + normal(256, 64)).astype(ml_dtypes.bfloat16)
    new = (old.astype(np.float32) + 2 * times * left @ right).astype(old.dtype)
    adapter = lora(tmp_path, UP, left, right)
    assert tfdebug.compare({UP: old}, {UP: new}, adapter=adapter).verdict == verdict


def test_a_merge_in_bfloat16_that_was_saved_as_float32(a, tmp_path):
    left, right = normal(256, 4), normal(4, 64)
    b = {name: value.astype(ml_dtypes.bfloat16).astype(np.float32) for name, value in a.items()}
    b[UP] = (b[UP] + 2 * left @ right).astype(ml_dtypes.bfloat16).astype(np.float32)
    assert tfdebug.compare(a, b, adapter=lora(tmp_path, UP, left, right)).verdict == "pass"


def test_an_adapted_square_embedding_moves_its_tied_head(tmp_path):
    name, left, right, old = "model.embed_tokens.weight", normal(64, 4), normal(4, 64), normal(64, 64)
    a, b = (dict.fromkeys((name, "lm_head.weight"), table) for table in (old, old + 2 * (left @ right).T))
    assert tfdebug.compare(a, b, adapter=lora(tmp_path, name, left, right, fan_in_fan_out=True)).verdict == "pass"
