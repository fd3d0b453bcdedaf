"""The examples of the two main jobs run, and reach the conclusions that they describe."""

import json
import runpy
import sys
from pathlib import Path

import pytest
import torch
import transformers

from support import ROOT, problems


def gate_release(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["gate_release.py", "out", *arguments])
    return runpy.run_path(str(ROOT / "examples/gate_release.py"))


def test_a_sound_model_is_released_and_loads(monkeypatch):
    trained = gate_release(monkeypatch)["model"]
    released = transformers.AutoModelForCausalLM.from_pretrained("out/release")
    assert all(map(torch.equal, released.parameters(), trained.half().parameters()))


def test_a_model_whose_embedding_moved_is_held_back(monkeypatch):
    with pytest.raises(SystemExit, match="1"):
        gate_release(monkeypatch, "--bug")
    assert "expectation-failed" in Path("out/compare.xml").read_text()
    assert not Path("out/release").exists()


def test_the_notebook_finds_the_nan_and_a_sound_snapshot():
    names = {}
    for cell in json.loads((ROOT / "examples/diagnose_run.ipynb").read_text())["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), names)
    log, finding = names["log"], names["curves"].findings[0]
    assert (finding.rule, finding.step) == ("non-finite", log.step[~(log.loss < float("inf"))].min())
    assert problems(names["weights"]) == [("non-finite", "error")]
    assert names["gradients"].verdict == "pass"
