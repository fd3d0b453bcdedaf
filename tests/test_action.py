"""Runs the main step of action.yml as GitHub's runner would, with this Python in place of the one that it installs."""

import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import yaml

import tfdebug

from support import FIXTURES, ROOT, decoder, save

ACTION = yaml.safe_load((ROOT / "action.yml").read_text())
STEPS = {step["id"]: step for step in ACTION["runs"]["steps"]}


@dataclass
class Result:
    code: int
    log: str
    summary: str
    outputs: dict[str, str]


def evaluate(text, context):
    return re.sub(r"\$\{\{ (\S+) }}", lambda found: context[found[1]], text)


@pytest.fixture
def run_action(tmp_path):
    def run(**inputs):
        temporary = tmp_path / "runner temp"
        temporary.mkdir()
        files = {name: temporary / name for name in ("GITHUB_OUTPUT", "GITHUB_STEP_SUMMARY")}
        context = {"steps.install.outputs.python": sys.executable}
        for name, declared in ACTION["inputs"].items():
            context[f"inputs.{name}"] = str(inputs.get(name.replace("-", "_"), declared.get("default", "")))
        environment = {name: evaluate(value, context) for name, value in STEPS["gate"]["env"].items()}
        environment |= {"GITHUB_ACTION_PATH": ROOT, "RUNNER_TEMP": temporary, **files}
        shell = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", STEPS["gate"]["run"]]
        done = subprocess.run(shell, env=os.environ | environment, capture_output=True, text=True)
        assert "Traceback" not in done.stderr
        written = dict(line.split("=", 1) for line in files["GITHUB_OUTPUT"].read_text().splitlines())
        context = {f"steps.gate.outputs.{name}": value for name, value in written.items()}
        outputs = {name: evaluate(output["value"], context) for name, output in ACTION["outputs"].items()}
        assert outputs["exit-code"] == str(done.returncode)
        return Result(done.returncode, done.stdout, files["GITHUB_STEP_SUMMARY"].read_text(), outputs)

    return run


def test_no_expression_is_interpolated_into_a_script():
    assert [name for name, step in STEPS.items() if "${{" in step["run"]] == []


def test_a_sound_model_passes_whatever_its_path_holds(run_action):
    model = save(Path("-my model [v2] $(touch ran)"), decoder(layers=2))
    result = run_action(paths=f"{model}\n")
    assert (result.code, result.outputs["verdict"]) == (0, "pass")
    assert result.summary.startswith("## PASS")
    assert "::error" not in result.log
    assert tfdebug.load_report(result.outputs["report"]).inputs == [str(model)]
    assert not Path("ran").exists()


def test_a_broken_model_fails_with_an_annotation_a_summary_and_a_report(run_action):
    result = run_action(paths=FIXTURES / "demo")
    assert (result.code, result.outputs["verdict"]) == (1, "fail")
    assert re.search(r"(?m)^::error file=.*title=tfdebug non-finite::", result.log)
    assert result.summary.startswith("## FAIL")
    assert tfdebug.load_report(result.outputs["report"]).findings[0].rule == "non-finite"


def test_options_are_passed_on_and_a_pattern_gives_the_worst_verdict(run_action):
    save(Path("out/a model"), decoder(layers=2) | {"lm_head.weight": np.full((8, 64), np.nan, np.float32)})
    save(Path("out/b model"), decoder(layers=2))
    Path("my policy.toml").write_text('ignore = ["heavy-tails"]')
    result = run_action(paths="out/*", fail_on="never", args="--config 'my policy.toml'")
    assert (result.code, result.outputs["verdict"]) == (0, "fail")
    assert re.findall(r"(?m)^## (\w+)", result.summary) == ["FAIL", "PASS"]


@pytest.mark.parametrize(
    ("inputs", "reason"),
    [
        ({"paths": "out/*"}, "out/*"),
        ({"paths": "out", "args": "--key 'ema"}, "args: No closing quotation"),
        ({"paths": "out", "args": "--help"}, "wrote no report"),
    ],
)
def test_a_check_that_did_not_run_never_passes(run_action, inputs, reason):
    result = run_action(**inputs)
    assert result.outputs == {"verdict": "incomplete", "exit-code": "2", "report": ""}
    assert reason in result.log.partition("::error title=tfdebug::")[2]
    assert reason in result.summary
