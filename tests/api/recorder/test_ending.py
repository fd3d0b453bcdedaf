"""What the recorder notes of a job's end, and of a NaN that arose between two modules."""

import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from recorded_training import Net, only_rank, recorded
from torch import nn

import tfdebug


def raising(error, at):
    def before(step):
        if step == at:
            raise error

    return {"before": before}


@pytest.mark.parametrize(
    ("error", "status", "kind"),
    [
        (IndexError("index out of range\nin self"), "crashed", "exception"),
        (torch.OutOfMemoryError("CUDA out of memory."), "crashed", "gpu-memory"),
        (SystemExit(1), "crashed", "exception"),
        (KeyboardInterrupt(), "unfinished", "interrupted"),
        (StopIteration(), "crashed", "exception"),
        (type("EarlyStop", (Exception,), {})(), "finished", None),
        (SystemExit(0), "unknown", None),
    ],
)
def test_run_reports_the_exception_that_ended_a_recording(error, status, kind):
    with pytest.raises(type(error)):
        recorded("debug", range(1, 9), loop=raising(error, 6))
    ending = tfdebug.run("debug").summary.ending
    assert (ending.status, ending.step, ending.cause and ending.cause.kind) == (status, 5, kind)
    if isinstance(error, IndexError):
        assert (ending.cause.error, ending.cause.place[:15]) == ("IndexError: index out of range", "test_ending.py:")


def test_a_later_attempt_makes_a_crash_history_and_one_without_a_step_replaces_nothing():
    with pytest.raises(ValueError, match="first"):
        recorded("debug", range(1, 9), loop=raising(ValueError("first"), 1))
    assert tfdebug.run("debug").summary.ending.cause.error == "ValueError: first"
    recorded("debug", range(1, 9))
    with pytest.raises(ValueError, match="last"):
        recorded("debug", range(1, 9), loop=raising(ValueError("last"), 1))
    assert (tfdebug.run("debug").summary.ending.status, len(only_rank("debug").attempts)) == ("finished", 2)


def test_a_recording_of_an_earlier_release_says_nothing_of_its_end():
    recorded("debug", range(1, 9))
    Path("debug/rank-0/attempt-1/ended.json").unlink()
    assert tfdebug.run("debug").summary.ending.status == "unknown"


def test_an_exception_that_no_callback_is_told_of_is_noted_as_the_process_exits():
    script = (
        "import tfdebug, torch; model = torch.nn.Linear(2, 1); recorder = tfdebug.record(model, 'debug').attach();"
        "model(torch.ones(2)).sum().backward(); recorder.step(); {}['label']"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, check=False).returncode == 1
    ended = only_rank("debug").attempts[0].ended
    assert (ended.step, ended.error) == (1, "KeyError: 'label'")


class Between(nn.Module):
    def __init__(self, between, second):
        super().__init__()
        self.first, self.second, self.between = nn.Linear(4, 4), second, between

    def forward(self, x):
        return self.second(self.between(self.first(x)))


class SpoilsInPlace(nn.Module):
    def forward(self, x):
        return x.mul_(math.nan)


@pytest.mark.parametrize(
    ("between", "second", "was_handed_in"),
    [
        (lambda x: (0 * x).log(), nn.Linear(4, 1), True),
        (lambda x: x * math.nan, nn.ReLU(inplace=True), True),
        (lambda x: x * math.nan, nn.Dropout(0), True),
        (lambda x: 2 * x, SpoilsInPlace(), False),
        (lambda x: 0 * x + 1e30, nn.LayerNorm(4, eps=0), False),
    ],
)
def test_a_module_that_was_handed_a_nan_is_not_blamed(between, second, was_handed_in):
    model = Between(between, second)
    with tfdebug.record(model, "debug"):
        model(torch.ones(2, 4)).sum().backward()
    fault, finding = only_rank("debug").first_fault, tfdebug.run("debug").findings[0]
    assert (fault.name, fault.was_handed_in) == ("second", was_handed_in)
    assert ("the input of second" in finding.message, "first and this module" in finding.advice) == (was_handed_in,) * 2


def test_a_mask_among_its_inputs_does_not_excuse_a_module():
    model = Net()
    model.blocks[1][2].forward = lambda x, mask: x * math.nan
    model.blocks[1][2].register_forward_pre_hook(lambda _, args: (*args, torch.tensor([0, -math.inf])))
    recorded("debug", range(1, 2), model)
    fault = only_rank("debug").first_fault
    assert (fault.name, fault.was_handed_in) == ("blocks.1.2", False)
