import re
import shlex
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import typer

import tfdebug
from tfdebug.cli.app import create_app

from support import ROOT, cli, decoder

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(language):
    return [block for page in PAGES for block in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)]


@pytest.mark.parametrize("example", blocks("python"), ids=lambda text: text.splitlines()[-1][:40])
def test_python_examples_run_and_their_assertions_hold(example):
    assert "assert" in example
    exec(example, {})


@pytest.mark.parametrize("policy", blocks("toml"), ids=lambda text: text[:20])
def test_example_policies_are_valid(policy):
    Path("tfdebug.toml").write_text(policy)
    assert tfdebug.inspect(decoder()).policy.config.endswith("tfdebug.toml")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        headings = re.findall(r"(?m)^#+ (.*)", path.read_text()) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_every_command_has_a_page():
    pages = {page.stem for page in (ROOT / "docs/commands").iterdir()}
    assert pages == set(typer.main.get_command(create_app()).commands)


def commands():
    """Each call of tfdebug in a block of shell, console or YAML, up to any comment, pipe or redirection."""
    text = "".join(block for language in ("sh", "console", "yaml") for block in blocks(language))
    calls = re.findall(r"(?:^\s*(?:\$ |- run: |- )?|\$\()tfdebug ([a-z](?:'[^'\n]*'|[^\n|>)])*)", text, re.MULTILINE)
    return sorted({call.strip() for call in calls})


@pytest.mark.parametrize("command", commands())
def test_each_command_shown_is_one_that_the_program_accepts(command):
    name, *arguments = shlex.split(command, comments=True)
    context = typer.main.get_command(create_app()).commands[name].make_context(name, arguments)
    assert context.args == []


def transcripts():
    """Those whose input is in the repository, each as its command and its output."""
    pairs = (part.split("\n", 1) for block in blocks("console") for part in re.split(r"(?m)^\$ ", block)[1:])
    return [pair for pair in pairs if re.match(r"tfdebug .* (fixtures|examples)/", pair[0])]


@pytest.mark.parametrize(("command", "shown"), transcripts(), ids=lambda text: text[:40])
def test_the_output_shown_is_what_the_program_prints(command, shown, monkeypatch):
    monkeypatch.chdir(ROOT)
    outcome = cli(*shlex.split(command, comments=True)[1:])
    printed = " ".join((outcome.out + outcome.err).split())  # pages wrap their lines at another width
    for excerpt in re.split(r"(?m)^\s*\.\.\.$", shown):
        assert " ".join(excerpt.split()) in printed


def test_the_picture_is_drawn_from_the_example(tmp_path):
    subprocess.run([sys.executable, ROOT / "docs/picture.py", tmp_path / "run.svg"], check=True)
    for picture in (tmp_path / "run.svg", ROOT / "docs/run.svg"):
        words = " ".join(" ".join(ElementTree.parse(picture).getroot().itertext()).split())
        assert re.search(r"FAIL The job finished .* went NaN or Inf at step \d+\. .* Resume from step_\d+\.pt", words)
        assert 'url("' not in picture.read_text()
