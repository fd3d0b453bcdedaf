import io
import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from training_logs import falling
from training_runs import healthy_rows, poisoned_from, trainer_run

import tfdebug
from tfdebug import DebugConfig, DebugSession, TrainingMetrics

from support import ROOT, cli, decoder, normal, only, problems


def spoilt(*shape):
    values = normal(*shape)
    values.flat[5] = np.nan
    return values


def test_a_session_that_was_shown_nothing_is_not_healthy():
    with DebugSession() as session:
        pass
    assert (session.report.verdict, session.report.exit_code) == ("incomplete", 2)
    assert session.id != DebugSession().id


def test_a_healthy_session_passes():
    with DebugSession() as session:
        values = normal(40, 30)
        assert session.debug_tensor(values, "hidden").std == pytest.approx(values.astype(float).std())
        session.debug_tensor(torch.zeros(4, 4), "padding")
        session.health_checker.analyze(decoder())
        for step, loss in enumerate(falling(60), 1):
            session.anomaly_detector.check_loss(step, loss)
            session.debug_gradients("head.weight", normal(8, 8, seed=step))
    assert (session.report.verdict, len(session.report.reports)) == ("pass", 5)


FAULTS = {
    "tensor_inspector": lambda part, _: part.inspect_tensor(spoilt(4, 4), "hidden"),
    "gradient_debugger": lambda part, _: part.record_gradients({"head.weight": spoilt(4, 4), "frozen": None}, step=7),
    "model_diagnostics": lambda part, folder: part.analyze(trainer_run(folder, change=poisoned_from(300))),
    "anomaly_detector": lambda part, _: [part.check_loss(s, 1 / s if s < 20 else np.nan) for s in range(1, 25)],
    "health_checker": lambda part, _: part.analyze({"weight": spoilt(8, 8)}),
    "differential_debugger": lambda part, _: part.analyze({"weight": normal(8, 8)}, {"weight": spoilt(8, 8)}),
    "training_dynamics_analyzer": lambda part, _: [
        part.record_metrics(TrainingMetrics(step=s, train_loss=1 / s if s < 20 else np.inf)) for s in range(1, 25)
    ],
}


@pytest.mark.parametrize("component", FAULTS)
def test_what_each_component_finds_reaches_the_export(tmp_path, component):
    session = DebugSession()
    FAULTS[component](getattr(session, component), tmp_path)
    only(session.generate_snapshot(), "non-finite", "error")
    session.export("session.json")
    assert problems(tfdebug.load_report("session.json")) == [("non-finite", "error")]
    for format in ("table", "html"):
        shown = cli("report", "session.json", "--format", format)
        assert (shown.code, "non-finite" in shown.out) == (1, True)


def deeper_faults():
    """For each component, its arguments and what it must find."""
    weights, up, value = decoder(), "model.layers.2.mlp.up_proj.weight", "model.layers.2.self_attn.v_proj.weight"
    lacking = {name: each for name, each in weights.items() if name != up}
    collapsed, dead = weights | {up: normal(256, 1) @ normal(1, 64)}, weights | {value: 0 * weights[value]}
    return {
        "architecture_analyzer": (lacking, {}, ("missing-tensor", "warning")),
        "advanced_ml_debugger": (collapsed, {}, ("rank-collapse", "warning")),
        "transformer_debugger": (dead, {"heads": 4}, ("dead-head", "warning")),
        "interpretability_analyzer": (weights, {"gradients": {up: spoilt(256, 64)}}, ("non-finite", "error")),
    }


@pytest.mark.parametrize("component", deeper_faults())
def test_what_a_deeper_look_at_weights_finds_reaches_the_report(component):
    source, options, problem = deeper_faults()[component]
    with DebugSession() as session:
        own = getattr(session, component).analyze(source, **options)
    session.export("session.json")
    assert problems(own) == problems(session.report) == problems(tfdebug.load_report("session.json")) == [problem]


def test_the_first_nan_outlives_the_history():
    session = DebugSession(DebugConfig(max_gradient_history=3, max_tracked_tensors=4))
    for step in range(1, 12):
        for name in ("a.weight", "b.weight"):
            session.debug_gradients(name, spoilt(4, 4) if (step, name) == (2, "b.weight") else normal(4, 4))
        session.debug_tensor(spoilt(4, 4) if step == 3 else normal(4, 4), f"hidden {step}")
    found = [(f.step, f.tensors) for f in session.anomaly_detector.get_anomalies()]
    assert found == [(None, ["hidden 3"]), (2, ["b.weight"])]
    assert len(session.stop().reports) == 4


def test_switches_and_sampling():
    session = DebugSession(DebugConfig(sampling_rate=0.25, enable_gradient_debugging=False))
    assert [session.debug_tensor(normal(3), "x") is not None for _ in range(8)] == [True, False, False, False] * 2
    session.debug_gradients("x", spoilt(4, 4))
    assert session.stop().verdict == "pass"
    assert session.debug_tensor(spoilt(4, 4), "y") is None
    session.start()
    assert session.debug_tensor(spoilt(4, 4), "y").nan == 1
    with pytest.raises(tfdebug.TfdebugError, match="sampling_rate"):
        DebugConfig(sampling_rate=0)


@pytest.mark.parametrize(("factor", "expected"), [(1, []), (1.3, [("regression", "error")])])
def test_regression_detection(factor, expected):
    session = DebugSession()
    session.enable_regression_detection(healthy_rows())
    assert session.generate_snapshot().verdict == "incomplete"
    for step, loss in enumerate(factor * falling(seed=1), 1):
        session.anomaly_detector.check_loss(step, loss)
    assert problems(session.stop()) == expected


def test_streaming_gives_each_finding_once_as_it_arises():
    session, stream, heard = DebugSession(), io.StringIO(), []
    session.enable_streaming(stream)
    session.enable_streaming(heard.append)
    for step in range(1, 60):
        session.debug_gradients("head.weight", spoilt(4, 4) if step >= 33 else normal(4, 4))
        assert len(heard) == (step >= 33)
    session.stop()
    assert [json.loads(line)["step"] for line in stream.getvalue().splitlines()] == [33]


def test_hooks_name_the_module_that_broke(tmp_path):
    class Root(torch.nn.Module):
        def forward(self, x):
            return x.sqrt()

    model = torch.nn.Sequential(torch.nn.Linear(4, 4), Root())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with DebugSession(DebugConfig(output_dir=tmp_path / "debug")) as session:
        session.hooks.attach(model, optimizer)
        model(torch.tensor([[9.0] * 4, [-9.0] * 4])).sum().backward()
        optimizer.step()
    assert "the output of 1, at step 1" in only(session.report, "non-finite", "error").message


def test_the_example_fails_and_is_diagnosed(tmp_path):
    subprocess.run([sys.executable, ROOT / "examples/naive_cross_entropy.py", tmp_path], check=True)
    report = tfdebug.run(tmp_path)
    finding = only(report, "non-finite", "error")
    assert (finding.evidence["first_kind"], finding.step > 100) == ("loss", True)
    assert report.last_good_checkpoint == f"step_{(finding.step - 1) // 100 * 100}.pt"
