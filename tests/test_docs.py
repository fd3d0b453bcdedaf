import re
from pathlib import Path

import pytest

import tfdebug

from support import ROOT, decoder

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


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
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
