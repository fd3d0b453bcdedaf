"""Annotations within the limits of GitHub's runner."""

import io
from urllib.parse import unquote

import numpy as np
import pytest

from tfdebug import inspect
from tfdebug.cli.options import Listing
from tfdebug.cli.reporters import github
from tfdebug.cli.views import Presentation

from support import cli, save

BROKEN = {"weight": np.full((4, 4), np.nan, np.float32)}


@pytest.mark.parametrize("count", [9, 10, 11, 25])
def test_the_last_annotation_that_github_keeps_counts_those_that_it_drops(tmp_path, count):
    paths = [save(tmp_path / f"{number}.safetensors", BROKEN) for number in range(count)]
    errors = [
        line for line in cli("inspect", *paths, "--format", "github").out.splitlines() if line.startswith("::error")
    ]
    if count > 10:
        summary = f"::error title=tfdebug more errors::{count - 9} more errors: non-finite ({count - 9})."
        assert errors.pop(9).startswith(summary)
    assert [line.split("file=")[1].split(",")[0] for line in errors] == list(map(str, paths))


@pytest.mark.parametrize("character", ["a", "%", "\0", "\U0001f600"])
def test_a_long_message_keeps_its_remedy(character):
    report, stream = inspect(BROKEN), io.StringIO()
    report.findings[0].message = character * 5000
    github.write([report], Presentation(Listing(), quiet=True), stream)
    message = unquote(stream.getvalue().splitlines()[0].split("::", 2)[2])
    assert 4090 < len(message.encode("utf-16-le")) // 2 <= 4096
    assert message.endswith(f"all of it)\n{report.findings[0].advice}")
