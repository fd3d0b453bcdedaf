"""What the functions say about an argument that they do not take."""

import inspect
from pathlib import Path

import numpy as np
import pytest
import torch

import tfdebug
from tfdebug.analyzers.core.command_names import COMMAND_NAMES

from support import decoder, save

WEIGHTS = {"w": np.arange(6.0)}


@pytest.mark.parametrize(
    "wrong", [object(), b"path", [object()], np.ones((2, 2))], ids=lambda each: type(each).__name__
)
@pytest.mark.parametrize("command", COMMAND_NAMES)
def test_every_parameter_refuses_a_value_of_another_type(command, wrong):
    function = getattr(tfdebug, command)
    parameters = inspect.signature(function).parameters.values()
    inputs = [each.name for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.VAR_POSITIONAL)]
    path = "log.csv"
    Path(path).write_text("loss\n1\n")
    for name in inputs:
        with pytest.raises(tfdebug.TfdebugError, match=r"must be .*; got "):
            function(*(wrong if each == name else path for each in inputs))
    for name in [*(each.name for each in parameters if each.kind is each.KEYWORD_ONLY), "fail_on", "baseline"]:
        with pytest.raises(tfdebug.TfdebugError, match=r"must be .*; got "):
            function(*(path for _ in inputs), **{name: wrong})


def test_the_error_says_what_is_taken():
    model = torch.nn.Linear(2, 2)
    for call, message in [
        (lambda: tfdebug.inspect(None), r"inspect\(\): source must be a path, a torch.nn.Module, or a mapping"),
        (lambda: tfdebug.inspect(torch.optim.SGD(model.parameters())), r"got SGD; tfdebug.optimizer\(\)"),
        (lambda: tfdebug.optimizer(model), "a torch optimizer, or its state_dict.*got Linear"),
        (lambda: tfdebug.activations(model), "the path of a recording"),
        (lambda: tfdebug.inspect(model, threads="2"), "threads= must be an integer; got str"),
        (lambda: tfdebug.load_report(3), "path must be a string"),
        (lambda: tfdebug.record(model, None), "folder must be a string"),
        (lambda: tfdebug.browse("."), "first='nan > 0'"),
    ]:
        with pytest.raises(tfdebug.TfdebugError, match=message):
            call()


def test_numpy_numbers_and_any_collection_of_strings_are_taken():
    report = tfdebug.compare(WEIGHTS, WEIGHTS, include=WEIGHTS.keys(), threads=np.int64(1), max_error=np.float32(0.5))
    assert report.verdict == tfdebug.gradients((WEIGHTS, WEIGHTS)).verdict == "pass"


@pytest.mark.parametrize(
    ("call", "keywords"),
    [
        (lambda: tfdebug.inspect(WEIGHTS, include="x"), ["include=", "exclude="]),
        (lambda: tfdebug.inspect(WEIGHTS, ignore="nope"), ["ignore="]),
        (lambda: tfdebug.compare(WEIGHTS, WEIGHTS, rtol=0.1), ["rtol=", "expect_equal="]),
        (lambda: tfdebug.export(WEIGHTS, "out", rename="a=b"), ["rename='a=b'"]),
        (lambda: tfdebug.dynamics({"a": [1], "b": [2]}, loss="c"), ["loss="]),
        (lambda: tfdebug.energy(hours=2), ["hours=", "watts="]),
    ],
)
def test_errors_name_keywords(call, keywords):
    with pytest.raises(tfdebug.TfdebugError) as raised:
        call()
    assert "--" not in str(raised.value)
    assert all(keyword in str(raised.value) for keyword in keywords)


def test_a_path_that_looks_like_a_flag_is_left_alone():
    path = save(Path("models--key/--key.safetensors"), decoder(layers=1))
    with pytest.raises(tfdebug.TfdebugError, match=r"^models--key/--key.safetensors: .*variant="):
        tfdebug.inspect(path, variant="fp16")


def test_a_whole_float_is_taken_for_an_integer():
    assert tfdebug.export(WEIGHTS, "out", max_shard_size=5e9).written
    assert tfdebug.energy(watts=300, gpus=8.0, hours=1).summary == tfdebug.energy(watts=300, gpus=8, hours=1).summary
    with pytest.raises(tfdebug.TfdebugError, match="gpus= must be an integer"):
        tfdebug.energy(watts=300, gpus=1.5, hours=1)


def test_run_takes_a_list_of_folders():
    for name in "abc":
        Path(name).mkdir()
        Path(name, "metrics.csv").write_text("step,loss\n1,2\n2,1\n")
    assert [row.name for row in tfdebug.run(["a", Path("b")], "c").runs] == ["a", "b", "c"]
    with pytest.raises(tfdebug.TfdebugError, match="no folder"):
        tfdebug.run([])


def test_a_nul_in_a_path_is_refused():
    path = "a\0b"
    for call in [
        *(lambda name=name: getattr(tfdebug, name)(path) for name in ("inspect", "dynamics", "run", "lint", "ranks")),
        *(lambda name=name: tfdebug.inspect(WEIGHTS, **{name: path}) for name in ("base", "config", "baseline")),
        lambda: tfdebug.export(WEIGHTS, Path(path)),
        lambda: tfdebug.load_report(path),
        lambda: tfdebug.inspect(WEIGHTS).save(path),
    ]:
        with pytest.raises(tfdebug.TfdebugError, match="NUL character"):
            call()
