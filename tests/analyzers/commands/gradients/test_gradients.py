"""Gradients from real backward passes, healthy and broken."""

from itertools import pairwise
from xml.etree import ElementTree

import h5py
import numpy as np
import pytest
import torch

import tfdebug

from support import cli, decoder, normal, note, only, problems, save

UP = "model.layers.{}.mlp.up_proj.weight".format


def backward(activation=torch.nn.functional.gelu, gain=0.5, residual=True, cut=None):
    torch.manual_seed(0)
    model = torch.nn.ModuleDict({"layers": torch.nn.ModuleList(torch.nn.Linear(24, 24) for _ in range(16))})
    x = torch.randn(64, 24)
    for index, layer in enumerate(model["layers"]):
        torch.nn.init.normal_(layer.weight, std=gain / 24**0.5)
        x = x.detach() if index == cut else x
        x = x + layer(activation(x)) if residual else activation(layer(x))
    torch.nn.functional.cross_entropy(x, torch.arange(64) % 24).backward()
    return model


def gradients_of(model):
    return {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in model.named_parameters()}


def series(steps=6):
    return [decoder(seed=step) for step in range(steps)]


def test_figures_against_numpy():
    dump, weights = decoder(), decoder(seed=1)
    report = tfdebug.gradients({name: value * 1024 for name, value in dump.items()}, weights=weights, loss_scale=1024)
    norms = {name: np.linalg.norm(value.astype(np.float64)) for name, value in dump.items()}
    total = np.linalg.norm(list(norms.values()))
    assert (report.verdict, report.summary.global_norm) == ("pass", pytest.approx(total))
    for row in report.tensors:
        assert (row.l2, row.max, row.share) == pytest.approx(
            (norms[row.name], dump[row.name].max(), (norms[row.name] / total) ** 2)
        )
        assert row.weight_ratio == pytest.approx(norms[row.name] / np.linalg.norm(weights[row.name]))


def test_the_fitted_slope():
    dump = {f"layers.{block}.weight": np.full((4, 4), 10.0 ** (0.25 * block)) for block in range(9)}
    (slope,) = tfdebug.gradients(dump).summary.slopes
    assert (slope.decades, slope.r_squared) == pytest.approx((-2, 1))


def test_healthy_exploding_and_vanishing():
    assert problems(tfdebug.gradients(gradients_of(backward()))) == []
    only(tfdebug.gradients(gradients_of(backward(torch.relu, 4, residual=False))), "exploding-gradients", "error")
    vanishing = tfdebug.gradients(gradients_of(backward(torch.sigmoid, 1, residual=False)))
    assert 8 < only(vanishing, "vanishing-gradients", "warning").evidence["block"] < 15


def test_a_detached_input_stops_the_blocks_before_it():
    model = backward(cut=5)
    stopped = {name for name, p in model.named_parameters() if p.grad is None}
    assert set(only(tfdebug.gradients(gradients_of(model)), "no-gradient", "warning").tensors) == stopped
    saved = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    assert set(only(tfdebug.gradients(saved, weights=model.state_dict()), "no-gradient", "warning").tensors) == stopped


@pytest.mark.parametrize(
    ("factor", "rule", "severity"),
    [(1e3, "exploding-gradients", "error"), (1e-5, "vanishing-gradients", "warning"), (0, "no-gradient", "warning")],
)
@pytest.mark.parametrize("block", [0, 3, 5])
def test_one_layer_against_its_peers(factor, rule, severity, block):
    dump = decoder()
    dump[UP(block)] *= factor
    assert only(tfdebug.gradients(dump), rule, severity).tensors == [UP(block)]


def test_what_is_normally_zero():
    dump = decoder() | {"pooler.dense.weight": np.zeros((64, 64), np.float32)}
    dump["model.embed_tokens.weight"][10:] = 0
    assert note(tfdebug.gradients(dump), "no-gradient").tensors == ["pooler.dense.weight"]
    fresh = {f"layers.{i}.q.lora_{f}.weight": normal(8, 8, seed=i) * (f == "B") for i in range(6) for f in "AB"}
    assert problems(tfdebug.gradients(dump)) == tfdebug.gradients(fresh).findings == []


def test_an_absolute_limit_applies_only_on_request():
    dump = {name: value * 1e6 for name, value in decoder().items()}
    assert problems(tfdebug.gradients(dump)) == []
    assert only(tfdebug.gradients(dump, threshold=1e7), "exploding-gradients", "error").tensors == [
        "model.embed_tokens.weight"
    ]


def test_a_series_of_files_is_ordered_by_step_and_has_cosines(tmp_path):
    dumps = dict(zip((5, 20, 100), series(3), strict=True))
    for step, dump in dumps.items():
        save(tmp_path / f"grads-{step}.safetensors", dump)
    for report in (tfdebug.gradients(tmp_path), tfdebug.gradients(*sorted(tmp_path.iterdir()))):
        assert [each.step for each in report.summary.dumps] == [5, 20, 100]
        row, values = (
            next(row for row in report.tensors if row.name == UP(1)),
            [d[UP(1)].ravel().astype(float) for d in dumps.values()],
        )
        assert row.norms == pytest.approx([np.linalg.norm(each) for each in values])
        assert row.cosines[1:] == pytest.approx([a @ b / np.sqrt((a @ a) * (b @ b)) for a, b in pairwise(values)])


@pytest.mark.parametrize("group", ["step_{}", "{}"])
def test_hdf5_with_a_group_for_each_step(tmp_path, group):
    dumps = series(4)
    dumps[2][UP(3)][1, 2] = dumps[2][UP(1)][0, 0] = dumps[3][UP(5)][0, 0] = np.nan
    with h5py.File(tmp_path / "grads.h5", "w") as file:
        for place, dump in enumerate(dumps):
            for name, value in dump.items():
                file[f"{group.format(50 * place)}/{name}"] = value
    report = tfdebug.gradients(tmp_path / "grads.h5")
    finding = only(report, "non-finite", "error")
    assert (finding.step, finding.tensors, report.summary.global_norm) == (100, [UP(3), UP(1)], None)


def test_a_scalers_lone_overflow_is_a_note():
    dumps = series()
    dumps[2][UP(3)][1, 2] = np.inf
    assert note(tfdebug.gradients(dumps, loss_scale=8), "non-finite").step == 2
    only(tfdebug.gradients(dumps), "non-finite", "error")


@pytest.mark.parametrize(
    ("factor", "want"), [(9, []), (30, [("exploding-gradients", "warning")]), (500, [("exploding-gradients", "error")])]
)
def test_a_jump_from_earlier_dumps(factor, want):
    dumps = series()
    dumps[4] = {name: value * factor for name, value in dumps[4].items()}
    report = tfdebug.gradients(dumps)
    assert problems(report) == want
    assert [finding.step for finding in report.findings] == [4] * len(want)


def test_the_step_from_which_a_layer_stopped():
    dumps = series()
    for dump in dumps[3:]:
        dump[UP(2)][:] = 0
    assert only(tfdebug.gradients(dumps), "no-gradient", "warning").step == 3


@pytest.mark.parametrize(
    ("rule", "setting", "change"),
    [
        ("exploding-gradients", "decades = 9", lambda name, step: 6.0 ** -int(name.split(".")[2])),
        ("vanishing-gradients", "decades = 9", lambda name, step: 6.0 ** int(name.split(".")[2])),
        ("exploding-gradients", "peers = 1e9", lambda name, step: 1e3 if name == UP(2) else 1),
        ("vanishing-gradients", "peers = 1e9", lambda name, step: 1e-5 if name == UP(2) else 1),
        ("exploding-gradients", "spike = 90", lambda name, step: 50 if step == 4 else 1),
        ("exploding-gradients", "blow-up = 30", lambda name, step: 50 if step == 4 else 1),
    ],
)
def test_thresholds_change_the_result(tmp_path, rule, setting, change):
    dumps = [{k: v * change(k, step) for k, v in dump.items() if "layers" in k} for step, dump in enumerate(series())]
    (tmp_path / "policy.toml").write_text(f"[rules.{rule}]\n{setting}")
    assert problems(tfdebug.gradients(dumps))[0][0] == rule
    assert problems(tfdebug.gradients(dumps, config=tmp_path / "policy.toml")) != problems(tfdebug.gradients(dumps))


def test_the_flow_is_drawn_and_names_stay_text(tmp_path):
    dump = save(
        tmp_path / "g.safetensors", {f'<a>"&\x1b.{block}.weight': normal(4, 4, seed=block) for block in range(5)}
    )
    for name in ("flow.svg", "flow.dot"):
        assert cli("gradients", dump, "--draw", tmp_path / name).code == 0
    assert '<a>"&\\x1b.4' in [text.text for text in ElementTree.parse(tmp_path / "flow.svg").iter()]
    dot = (tmp_path / "flow.dot").read_text()
    assert (dot.count("->"), dot.count('<a>\\"&amp;')) == (4, 5)


@pytest.mark.parametrize("format", ["table", "json", "markdown", "junit", "github", "html"])
def test_every_format_works_live_and_from_a_saved_report(tmp_path, format):
    dumps = series(3)
    dumps[1][UP(1)][0, 0] = np.nan
    paths = [save(tmp_path / f"step{step}.safetensors", dump) for step, dump in enumerate(dumps)]
    cli("gradients", *paths, "-o", tmp_path / "saved.json")
    live = cli("gradients", *paths, "--format", format)
    assert (live.code, "non-finite" in live.out) == (1, True)
    assert cli("report", tmp_path / "saved.json", "--format", format).out == live.out


def test_a_damaged_dump_does_not_stop_the_series(tmp_path):
    (tmp_path / "step2.safetensors").write_bytes(b"")
    report = tfdebug.gradients(save(tmp_path / "step1.safetensors", decoder()), tmp_path / "step2.safetensors")
    only(report, "damaged-file", "error")
    assert report.summary.dumps[0].global_norm > 0
    only(tfdebug.gradients(tmp_path / "step2.safetensors"), "damaged-file", "error")


def test_the_visualizer():
    visualizer = tfdebug.GradientFlowVisualizer.with_settings(tfdebug.VisualizationSettings("dot"))
    with pytest.raises(tfdebug.TfdebugError):
        visualizer.get_health_summary()
    visualizer.analyze_flow(gradients_of(backward(cut=3)))
    assert [node.state for node in visualizer.nodes().values()] == ["stopped"] * 3 + ["flowing"] * 13
    assert (visualizer.edges()[0].source, visualizer.edges()[0].target) == ("layers.1", "layers.0")
    assert "no-gradient" in visualizer.get_health_summary()
    for settings, shown in (({}, 16), ({"max_nodes": 5}, 5), ({"min_gradient_threshold": 1e9}, 3)):
        visualizer.set_settings(tfdebug.VisualizationSettings("dot", **settings))
        assert visualizer.render().count("fillcolor") == shown
    visualizer.clear()
    assert (visualizer.flow_analysis(), visualizer.nodes()) == (None, {})


def test_the_optimizer_analyzer():
    model, analyzer = (
        backward(),
        tfdebug.OptimizerAnalyzer(tfdebug.AnalyzerConfig(max_history_size=5, moving_average_window=3)),
    )
    parameters = dict(model.named_parameters())
    norm = float(torch.cat([p.grad.double().ravel() for p in parameters.values()]).norm())
    assert analyzer.generate_report().gradient_stats.average_norm is None
    for step in range(8):
        analyzer.analyze_step(step, parameters, [0.1], loss=10.0 - step)
    report = analyzer.generate_report()
    assert (report.total_steps, report.gradient_stats.norm_history, report.recommendations) == (
        8,
        [pytest.approx(norm)] * 5,
        [],
    )
    assert report.average_update_ratio == pytest.approx(0.1 * norm / report.parameter_stats.max_norm)
    assert (report.convergence_tracker.loss_slope, report.convergence_tracker.moving_average) == (-1, 4)
    analyzer.analyze_step(8, {name: (p, p.grad * 1e3) for name, p in parameters.items()}, [0.1])
    assert [(each.rule, each.step) for each in analyzer.generate_report().recommendations] == [
        ("exploding-gradients", 8)
    ]
    assert [point.step for point in analyzer.get_gradient_flow_data(2)] == [8, 7]
    blind = tfdebug.OptimizerAnalyzer(tfdebug.AnalyzerConfig(track_parameter_norms=False))
    blind.analyze_step(0, [(np.ones(4), None), (np.ones(4), np.ones(4))], [0.1, 0.5])
    (point,) = blind.get_gradient_flow_data(9)
    assert (point.gradient_norms, point.update_norms, point.parameter_norms) == ([None, 2], [None, 1], [None, None])


@pytest.mark.parametrize("saved", ["weight", "default.weight"])
def test_an_adapter_is_matched_with_or_without_its_own_name(saved):
    dump = {f"layers.0.q_proj.lora_{part}.default.weight": normal(4, 4) for part in "AB"}
    weights = {name.replace("default.weight", saved): 4 * value for name, value in dump.items()}
    assert [row.weight_ratio for row in tfdebug.gradients(dump, weights=weights).tensors] == pytest.approx([0.25] * 2)


@pytest.mark.parametrize(("peak", "want"), [(3, []), (300, [("exploding-gradients", "error")])])
def test_a_return_to_the_early_size_is_no_jump(peak, want):
    dump, scales = decoder(), [*np.geomspace(1, 1e-3, 12), *[1e-3] * 15, peak, 1e-3]
    assert problems(tfdebug.gradients([{k: v * scale for k, v in dump.items()} for scale in scales])) == want


def test_the_head_is_deeper_than_any_block():
    dump = decoder() | {"lm_head.weight": np.full((64, 16), np.nan, np.float32)}
    dump[UP(3)][0, 0] = np.nan
    assert only(tfdebug.gradients(dump), "non-finite", "error").tensors == ["lm_head.weight", UP(3)]


def test_a_gradient_of_none_is_left_out():
    report = tfdebug.gradients({"frozen.weight": None, "fc.weight": np.ones((2, 2))})
    assert (report.verdict, report.summary.global_norm) == ("pass", 2)
