"""A command that is given another's input says so in one line, and names the right one."""

import json
import shutil

import pytest
import torch

import tfdebug

from support import FIXTURES, cli, normal, save

DEMO, LOG = FIXTURES / "demo", FIXTURES / "logs/trainer/trainer_state.json"
RELEASED = FIXTURES / "released/0.1"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("made"), torch.nn.Linear(4, 4)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(4)).sum().backward()
    optimizer.step()
    torch.save(optimizer.state_dict(), folder / "optimizer.pt")
    (folder / "out").mkdir()
    for step in (1, 2):
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, folder / f"out/step_{step}.pt")
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    torch.save({"model": model.state_dict(), "kept": gradients, "optimizer": optimizer.state_dict()}, folder / "all.pt")
    (folder / "trace.json").write_text(json.dumps({"traceEvents": []}))
    (folder / "power.csv").write_text("timestamp, power.draw [W]\n2026/01/01 10:00:00.000, 200 W\n")
    return folder


@pytest.mark.parametrize(
    ("command", "given", "right"),
    [
        ("inspect", LOG, "dynamics"),
        ("inspect", FIXTURES / "logs/keras/training.csv", "dynamics"),
        ("inspect", FIXTURES / "lint/train.py", "lint"),
        ("inspect", RELEASED / "inspect.json", "report"),
        ("inspect", RELEASED / "recording", "run"),
        ("inspect", "out", "run"),
        ("dynamics", DEMO, "inspect"),
        ("dynamics", "power.csv", "energy"),
        ("run", DEMO / "model.safetensors", "inspect"),
        ("run", "trace.json", "profile"),
        ("gradients", DEMO, "inspect"),
        ("gradients", "out", "inspect"),
        ("gradients", "optimizer.pt", "optimizer"),
        ("activations", "optimizer.pt", "optimizer"),
        ("architecture", "optimizer.pt", "optimizer"),
    ],
)
def test_the_right_command_is_named(made, command, given, right):
    outcome = cli(command, made / given)
    assert (outcome.code, outcome.out, outcome.err.count("\n")) == (2, "", 1)
    assert f"`tfdebug {right}`" in outcome.err


@pytest.mark.parametrize(
    "arguments",
    [
        ["inspect", FIXTURES / "README.md"],
        ["inspect", DEMO, "--baseline", LOG],
        ["spectrum", DEMO, "--variant", "absent"],
        ["dynamics", LOG, "--loss", "absent"],
    ],
)
def test_other_errors_name_no_command(arguments):
    outcome = cli(*arguments)
    assert (outcome.code, "It looks like" in outcome.err) == (2, False)


def test_gradients_that_are_saved_like_weights_can_be_named(made, tmp_path):
    assert len(tfdebug.gradients(made / "all.pt", key="kept").tensors) == 2
    save(tmp_path / "grads.safetensors", {"fc.weight": normal(8, 8)})
    shutil.copy(DEMO / "config.json", tmp_path)
    assert tfdebug.gradients(tmp_path.rename(tmp_path.with_name("saved"))).verdict == "pass"


def test_dynamics_finds_the_recording_within_a_run(tmp_path):
    shutil.copytree(RELEASED / "recording", tmp_path / "debug")
    assert tfdebug.dynamics(tmp_path).sources[0].path.endswith("debug/rank-0/metrics.jsonl")
