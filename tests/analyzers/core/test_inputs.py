"""`Inputs` alone decides whether a report is complete."""

import re

import pytest
from msgspec import structs

import tfdebug
from tfdebug.analyzers.core.gate import Gate
from tfdebug.analyzers.core.inputs import Inputs
from tfdebug.analyzers.core.options import Selection
from tfdebug.analyzers.core.report import Report
from tfdebug.loaders.checkpoints.load import load_checkpoint
from tfdebug.loaders.training.logs.log import Log

from support import ROOT, decoder, save


def finished(inputs):
    report = Report(inputs=inputs.labels)
    inputs.finish(report, (), None)
    return report


def test_what_was_opened_is_listed_and_passes(tmp_path):
    inputs = Inputs(["model"], Gate())
    inputs.open(save(tmp_path, decoder()))
    report = finished(inputs)
    assert (report.verdict, [source.path for source in report.sources]) == ("pass", [f"{tmp_path}/model.safetensors"])


@pytest.mark.parametrize(
    "gap",
    [
        lambda inputs: inputs.mark_unread("a log"),
        lambda inputs: inputs.add(load_checkpoint(decoder())),
        lambda inputs: inputs.add_log(Log(unread=["a row"])),
        lambda inputs: inputs.mark_tensors_unread(inputs.checkpoints[0].tensors[:1]),
    ],
)
def test_any_gap_costs_the_pass(gap):
    inputs = Inputs(["model"], Gate())
    inputs.open(decoder())
    gap(inputs)
    report = finished(inputs)
    assert (report.verdict, report.exit_code) == ("incomplete", 2)


def test_a_tensor_is_unread_until_it_is_judged_or_set_aside():
    inputs = Inputs(["model"], Gate())
    inputs.add(checkpoint := load_checkpoint(decoder()))
    first, second, *rest = checkpoint.tensors
    inputs.mark_judged(rest)
    inputs.set_aside([structs.replace(second, name="renamed")])
    assert finished(inputs).unread == [f"1 tensor not read: no check covers {first.name}"]
    inputs.mark_judged([first])
    assert finished(inputs).verdict == "pass"


def test_a_file_that_changed_is_an_error(tmp_path):
    inputs = Inputs(["model"], Gate())
    inputs.open(save(tmp_path, decoder()))
    save(tmp_path, decoder(layers=2))
    with pytest.raises(tfdebug.TfdebugError, match="changed"):
        finished(inputs)


def test_an_empty_selection_is_an_error_unless_the_match_may_lie_in_a_damaged_file(tmp_path):
    inputs = Inputs(["model"], Gate())
    with pytest.raises(tfdebug.TfdebugError, match="model: --include and --exclude select none of its 2 tensors"):
        inputs.select(["a", "b"], Selection(include="c"))
    (tmp_path / "empty.safetensors").touch()
    inputs.open(tmp_path / "empty.safetensors")
    assert inputs.select(["a", "b"], Selection(include="c")) == []


def test_nothing_else_closes_a_report():
    sources = [path for layer in ("analyzers", "api", "cli") for path in (ROOT / layer).rglob("*.py")]
    assert [path.name for path in sources if re.search(r"gate\.judge\(", path.read_text())] == ["inputs.py"]
