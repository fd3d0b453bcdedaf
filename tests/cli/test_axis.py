"""A chart's vertical axis takes round numbers, in every format."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tfdebug.cli.reporters.plot import Plot
from tfdebug.cli.views.sections import Chart, Trace

from support import cli


def plot_of(values, **settings):
    return Plot(Chart("Loss", (0, len(values)), [Trace("loss", range(len(values)), values)], **settings))


@pytest.mark.parametrize(
    ("values", "labels"),
    [
        ([4.66, 1.43], "1 2 3 4 5"),
        ([0.71, 0.32], "0.3 0.4 0.5 0.6 0.7 0.8"),
        ([-0.27, 0.9], "-0.5 0 0.5 1"),
        ([1200, 9100], "0 2,000 4,000 6,000 8,000 10,000"),
        ([11.2, 0.031], "0.02 0.1 1 20"),
        ([2.30258, 2.30259], "2.3025 2.305"),
        ([2.5, 2.5], "2.5"),
    ],
)
def test_labels_are_round_and_enclose_the_values(values, labels):
    assert " ".join(label for _, label in plot_of(values).levels()) == labels


def test_a_point_lies_at_the_height_of_its_label():
    plot = plot_of([4.66, 3, 1.43])
    (stroke,) = plot.strokes(Trace("loss", [1], [3]))
    assert (stroke[0][1], "3") in plot.levels()


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), max_size=4), st.booleans())
def test_any_values_lie_within_an_axis_of_distinct_labels(values, is_minor):
    plot = plot_of(values, is_minor=is_minor)
    labels = [label for _, label in plot.levels()]
    assert 1 <= len(set(labels)) == len(labels) <= 7
    assert all(0 <= y <= 1 for stroke in plot.strokes(Trace("", range(len(values)), values)) for _, y in stroke)


def test_each_format_shows_the_round_labels(tmp_path):
    log = tmp_path / "log.csv"
    log.write_text("step,loss\n" + "".join(f"{step},{1.43 + 3.23 * 0.9**step}\n" for step in range(100)))
    assert re.findall(r"(\S+) ┤", cli("dynamics", log).out) == list("54321")
    assert "▁ is 1, █ is 5" in cli("dynamics", log, "--format", "markdown").out
    assert re.findall(r'dy="4" text-anchor="end">([^<]*)', cli("dynamics", log, "--format", "html").out) == list(
        "12345"
    )
