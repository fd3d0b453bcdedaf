import numpy as np
import pytest
from recorded_training import Net, arming, recorded

import tfdebug
from tfdebug._activations import activations

from support import FIXTURES, cli, normal, note, only, problems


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
    assert (report.findings, report.skipped[0].reason) == ([], "only 4 samples, and it takes 32")


def test_little_headroom_is_a_warning_only_in_float16():
    values = np.full((2, 2), 4e4, np.float32)
    note(activations({"act": values}), "float16-headroom")
    only(activations({"act": values.astype(np.float16)}), "float16-headroom", "warning")


def test_minus_inf_among_large_values_is_no_mask():
    only(activations({"act": np.array([[-np.inf, -2e4]], np.float16)}), "non-finite", "error")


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
