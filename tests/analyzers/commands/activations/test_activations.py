import numpy as np
import pytest
from recorded_training import Net, arming, recorded

import tfdebug
from tfdebug import activations

from support import FIXTURES, cli, normal, note, only, problems, save


def stream():
    return {f"layers.{block}": normal(2, 40, 16, std=1 + block, seed=block) for block in range(4)}


def test_figures_of_a_healthy_dump():
    dump = stream() | {"mask": np.triu(np.full((8, 8), -np.inf), 1), "bias": np.triu(np.full((8, 8), -3.4e38), 1)}
    report = activations(dump)
    assert report.findings == []
    (found,) = report.summary.streams
    assert found.rms == pytest.approx([np.sqrt(np.mean(each**2)) for each in stream().values()])
    assert report.tensors[3].float16_headroom == pytest.approx(65504 / np.abs(dump["layers.3"]).max())


@pytest.mark.parametrize(("shape", "axis"), [((3, 9000, 8), 2), ((2, 8, 100, 100), 1), ((1, 8, 300, 300), 1)])
def test_planted_channels(shape, axis):
    values, gate = normal(*shape, std=1), normal(*shape, std=1)
    channels = np.moveaxis(values, axis, 0)
    channels[:2], channels[3], channels[4] = 0, channels[2], channels[2][..., ::-1]
    channels[5, 0, 0] = 5000
    np.moveaxis(gate, axis, 0)[:3] *= 100
    report, samples = activations({"act": values, "gate": np.tanh(gate)}), values.size // 8
    assert problems(report) == []
    for kind, count in (("dead", 2), ("duplicate", 1), ("saturated", 3)):
        assert note(report, f"{kind}-channels").evidence == {kind: count, "channels": 8, "samples": samples}
    assert note(report, "massive-activations").evidence["channels"] == [5]


def test_few_samples_prove_no_dead_channel():
    report = activations({"act": np.zeros((4, 8))})
    assert (report.findings, report.skipped[0].reason) == ([], "needs 32 samples, and the dump has 4")


def test_little_headroom_is_a_warning_only_in_float16():
    values = np.full((2, 2), 4e4, np.float32)
    note(activations({"act": values}), "float16-headroom")
    only(activations({"act": values.astype(np.float16)}), "float16-headroom", "warning")


def test_minus_inf_among_large_values_or_alone_is_no_mask():
    only(activations({"act": np.array([[-np.inf, -2e4]], np.float16)}), "non-finite", "error")
    only(activations({"act": np.full((2, 2), -np.inf)}), "non-finite", "error")


@pytest.mark.parametrize("dumps", [{}, {"activations": tfdebug.Trigger(every=1)}])
def test_the_first_module_with_a_nan_in_a_recording(tmp_path, dumps):
    recorded(tmp_path, range(1, 4), model := Net(), arming(model, "forward", 2), dumps=dumps)
    found = only(activations(tmp_path), "non-finite", "error")
    assert (found.tensors[0], found.step) == ("blocks.1.2", 2)
    assert problems(activations(tmp_path, step=1)) == []
    assert all(cli("activations", tmp_path, "--format", each).code == 1 for each in ("table", "html", "json"))


def test_two_dumps_part_where_rounding_ends():
    port = {name.replace("layers", "h"): values.astype(np.float16) for name, values in stream().items()}
    assert problems(activations(stream(), port, rename="layers=h")) == []
    port["h.2"] *= 1.5
    port["h.3"] *= 3
    report = activations(stream(), port, rename="layers=h")
    assert only(report, "activations-differ", "warning").tensors == ["layers.2"]
    assert report.tensors[2].relative_l2 == pytest.approx(0.5, rel=1e-3)
    only(activations(stream(), port, rename="layers=h", rtol=0.1), "activations-differ", "error")


def test_weights_are_no_activations():
    outcome = cli("activations", FIXTURES / "demo")
    assert (outcome.code, "tfdebug.Trigger" in outcome.err) == (2, True)


def erring(*errors):
    """Two dumps whose modules differ by these relative errors."""
    first = {f"layers.{place}": normal(8, 8, std=1, seed=place).astype(float) for place in range(len(errors))}
    return first, {name: values * (1 + error) for (name, values), error in zip(first.items(), errors, strict=True)}


def test_a_small_fault_is_named_where_it_leaps_and_not_where_it_passes_the_limit():
    found = only(activations(*erring(0, 1e-6, 6e-5, 9e-5, 2e-4)), "activations-differ", "warning")
    assert found.tensors == ["layers.2"]
    assert "by layers.4 it exceeds" in found.message
    assert problems(activations(*erring(0, 1e-6, 6e-5, 9e-5))) == []


def test_an_error_that_builds_up_is_put_down_to_rounding():
    found = only(activations(*erring(5e-6, 2e-5, 6e-5, 2e-4)), "activations-differ", "warning")
    assert (found.tensors, "gradually" in found.advice) == (["layers.3"], True)


def test_another_shape_or_other_tokens_part_the_dumps():
    first = {"ids": np.arange(6), "act": normal(1, 4, 6)}
    assert problems(activations(first, first | {"act": first["act"][0]})) == []
    assert "shape" in activations(first, first | {"act": first["act"].reshape(6, 4)}).findings[0].message
    assert "same input" in activations(first, first | {"ids": np.arange(6)[::-1].copy()}).findings[0].advice


def test_an_overflow_in_the_second_dump_is_an_error():
    port = {name: values.astype(np.float16) for name, values in stream().items()}
    port["layers.2"][0, 0, 0], port["layers.3"][0, 0] = np.inf, np.nan
    assert only(activations(stream(), port), "non-finite", "error").tensors == ["layers.2", "layers.3"]


def test_unpaired_tensors_are_reported_unless_a_selection_left_them():
    assert activations(stream(), stream(), include="layers.1").skipped == []
    assert "1 tensor in only one dump" in activations(stream(), stream() | {"extra": normal(4)}).skipped[0].reason


def test_a_rotary_table_is_neither_saturated_nor_duplicated():
    table = np.tile(np.cos(np.arange(40)[:, None] * 1e4 ** -np.linspace(0, 1, 8)), 2)
    assert activations({"model.rotary_emb": table}).findings == []
    assert {each.rule for each in activations({"x": table}).findings} == {"saturated-channels", "duplicate-channels"}


def test_summaries_leave_the_channels_unchecked_and_cannot_be_compared(tmp_path):
    recorded(tmp_path, range(1, 2), Net())
    assert "massive-activations" in [each.check for each in activations(tmp_path).skipped]
    outcome = cli("activations", tmp_path, tmp_path)
    assert (outcome.code, "tfdebug.Trigger" in outcome.err) == (2, True)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--step", "3"], "is not a recording"),
        (["--rtol", "0.1"], "second dump"),
        (["--include", "none"], "selected"),
        (["other.safetensors"], "--rename"),
        (["other.safetensors", "--rtol", "nan"], "--rtol is nan, and must be at least 0"),
    ],
)
def test_what_cannot_be_judged_is_exit_2(tmp_path, monkeypatch, options, cause):
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "other.safetensors", {"unrelated": normal(3, 3)})
    outcome = cli("activations", save(tmp_path / "dump.safetensors", stream()), *options)
    assert (outcome.code, cause in outcome.err) == (2, True)


def test_findings_reach_the_session():
    with tfdebug.DebugSession() as session:
        session.behavior_analyzer.analyze(stream() | {"head": np.full((2, 2), np.nan)})
    assert only(session.report, "non-finite", "error").tensors == ["head"]
