import json
from pathlib import Path
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from mutation import damaged

from tfdebug import DebugSession, lint

from support import FIXTURES, ROOT, cli

LOAD = "torch.load(path, weights_only=False)"
FAULTY = f"import torch\n\n{LOAD}\n"


def write(name, text):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def notebook(*sources):
    cells = [{"cell_type": "markdown", "source": [LOAD]}]
    cells += [{"cell_type": "code", "outputs": [], "source": text.splitlines(keepends=True)} for text in sources]
    return json.dumps({"cells": cells, "nbformat": 4}, indent=1)


def test_file_and_line_reach_every_format():
    write("src/a,b.py", FAULTY)
    assert cli("lint", "src", "--format", "github").out.startswith("::warning file=src/a%2Cb.py,line=3,title=")
    case = ElementTree.fromstring(cli("lint", "src", "--format", "junit").out).find(".//testcase")
    assert (case.get("file"), case.get("line")) == ("src/a,b.py", "3")
    for format in ("table", "html"):
        assert "src/a,b.py:3" in cli("lint", "src", "--format", format).out


def test_a_folder_is_searched_for_its_own_code_and_nothing_is_run():
    for name in ("a.py", "deep/b.py", ".git/c.py", "env/lib/d.py", "notes.txt"):
        write(name, f"open('ran', 'w')\n{FAULTY}")
    write("env/pyvenv.cfg", "")
    Path("deep/loop").symlink_to("..")
    assert [finding.files for finding in lint(".", "a.py").findings] == [["a.py"], ["deep/b.py"]]
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("statement", "is_silenced"),
    [
        (f"{LOAD}  # tfdebug: ignore", True),
        (f"{LOAD}  # noqa: S614  # tfdebug: ignore[saved-wrapper, unsafe-load] our own file", True),
        ("torch.load(\n    path, weights_only=False\n)  # tfdebug: ignore", True),
        (f"{LOAD}  # tfdebug: ignore[saved-wrapper]", False),
        (f"{LOAD}, '# tfdebug: ignore'", False),
        (f"pass  # tfdebug: ignore\n{LOAD}", False),
    ],
)
def test_a_comment_silences_its_own_statement(statement, is_silenced):
    report = lint(write("a.py", f"import torch\n{statement}\n"))
    assert (len(report.findings), report.summary.silenced) == (1 - is_silenced, is_silenced)


def test_a_baseline_or_a_waiver_accepts_a_rule_only_in_its_file():
    write("src/old.py", FAULTY)
    cli("lint", "src", "-o", "baseline.json")
    write("src/old.py", f"\n\n{FAULTY}")
    write("src/new.py", FAULTY)
    write("tfdebug.toml", '[[waivers]]\nrule = "unsafe-load"\ntensors = ["src/new*"]\nreason = "our own files"')
    assert [(f.files, f.suppressed) for f in lint("src").findings] == [
        (["src/old.py"], None),
        (["src/new.py"], "waiver"),
    ]
    Path("tfdebug.toml").unlink()
    assert [f.files for f in lint("src", baseline="baseline.json").active_findings] == [["src/new.py"]]


def test_a_notebook_is_one_script_without_its_magics():
    text = notebook("!pip install torch\nimport torch as t", "%%bash\nls -l $x", f"%time x = 5 % 2\nt{LOAD[5:]}")
    (finding,) = lint(write("n.ipynb", text)).findings
    assert finding.message.startswith("n.ipynb, cell 4, line 2: ")
    assert "t.load" in text.splitlines()[finding.line - 1]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "latin-1"])
def test_line_numbers_survive_encodings_and_line_ends(encoding):
    text = f"# {'coding: latin-1 ' * (encoding == 'latin-1')}\f\n'é\\d'\n{FAULTY}".replace("\n", "\r\n")
    assert lint(write("a.py", text.encode(encoding))).findings[0].line == 5


UNREADABLE = {
    "syntax.py": ("print 'x'", "line 1"),
    "binary.py": (b"\x80\x02\x00", "cannot be parsed"),
    "null.py": ("x = 1\0", "cannot be parsed"),
    "large.py": ("#" * 2**21 + "\n", "past the limit"),
    "brackets.py": ("(" * 5000 + ")" * 5000, "nested"),
    "signs.py": ("-" * 100_000 + "x", "nested"),
    "chain.py": ("x" + ".backward()" * 400, "500 levels"),
    "steps.py": ("x.step()\n" * 1001, "1,000 calls"),
    "cut.ipynb": (notebook("x")[:-9], "cannot be parsed"),
    "cell.ipynb": (notebook("x = 1", "def"), "cell 3, line 1"),
}


@pytest.mark.parametrize("name", UNREADABLE)
def test_a_file_that_cannot_be_parsed_is_not_checked_and_the_others_are(name):
    write(name, UNREADABLE[name][0])
    write("z.py", FAULTY)
    outcome = cli("lint", ".", "--format", "json")
    assert (outcome.code, outcome.json["verdict"], len(outcome.json["findings"])) == (2, "incomplete", 1)
    assert f"{name}: " in outcome.err
    assert UNREADABLE[name][1] in outcome.err


@pytest.mark.parametrize(("path", "cause"), [(".", "no Python"), ("a.json", "not a Python"), ("b.py", "no such")])
def test_nothing_to_lint_is_no_pass(path, cause):
    write("a.json", "{}")
    outcome = cli("lint", path)
    assert (outcome.code, cause in outcome.err) == (2, True)


def test_names_that_lead_in_circles_end():
    text = (
        "import torch\ndef f(a):\n    f(a)\n    a.step()\n    torch.save(a.state_dict())\n"
        + "a = b\nb = a.module\n" * 300
    )
    assert lint(write("a.py", text + "a.backward()\ntorch.save(b.state_dict())")).complete


SAMPLE = (FIXTURES / "lint/train.py").read_text()


@settings(max_examples=200)
@given(damaged(SAMPLE.encode()), damaged(notebook(SAMPLE).encode()))
def test_damaged_files_are_checked_or_listed(script, book):
    report = lint(write("a.py", script), write("a.ipynb", book))
    assert len(report.sources) + sum(each.check == "values" for each in report.skipped) == 2


def test_the_session_streams_each_place_and_our_own_example_is_clean():
    session, heard = DebugSession(), []
    session.enable_streaming(heard.append)
    session.ai_code_analyzer.analyze(write("a.py", FAULTY + LOAD), ROOT / "examples")
    assert [finding.line for finding in session.stop().findings] == [finding.line for finding in heard] == [3, 4]


@pytest.mark.parametrize("path", [".", "train.py"])
def test_the_projects_own_policy_file_is_used(path):
    write("train.py", "import torch\ntorch.load(path, weights_only=False)\n")
    write("pyproject.toml", '[tool.tfdebug]\nfail-on = "warning"\n')
    report = lint(path)
    assert [finding.rule for finding in report.findings] == ["unsafe-load"]
    assert report.exit_code == cli("lint", path).code == 1
