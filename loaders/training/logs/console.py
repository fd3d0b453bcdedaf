"""The Trainer's console output: dict reprs among progress bars. Nothing in it is evaluated."""

import re
from array import array
from collections import Counter
from collections.abc import Iterator
from typing import Any, TextIO

import msgspec
import numpy as np

from tfdebug.loaders.training.logs.lines import BLOCK, line_blocks
from tfdebug.loaders.training.logs.table import Table

# tqdm draws its bar again right after each row, and that bar shows the row's step.
_ROW_AND_BAR = re.compile(r"(\{'[^{}\n]*+\})(?:\s*+[^\n{|]*+\|[^|\n]*+\| *+(\d{1,15}+)/(\d{1,15}+))?")
_CUT_ROW = re.compile(r"\{'loss': *+'?[-\dni][^{}\n]*+(?!\}|(?<=': )\{(?!'loss'))")
"""Matches a row that never closes. One that goes on into a nested dict is a printed config."""
_NUMERIC_ROWS = msgspec.json.Decoder(list[dict[str, float]], strict=False)
_PAIR = re.compile(r"'([^']*)': *(?:'([^']*)'|(\w[\w.]*\([^()]*\)|[^,}]*))")


def find_rows(text: str) -> list[tuple[str, str, str]]:
    """Finds each row, with the position and the total of the bar after it.

    A printed config is a dict too, but no row.
    """
    return [found for found in _ROW_AND_BAR.findall(text) if "'epoch':" in found[0] or "loss':" in found[0].lower()]


def read(text: TextIO, table: Table) -> None:
    """Adds the rows of console output to the table."""
    positions, totals, is_training = array("q"), array("q"), array("b")
    cut, ends_cut = 0, False
    for block in _blocks(text, table):
        found = find_rows(block)
        cut += len(_CUT_ROW.findall(block))
        if (last := block.rfind("{'loss'")) >= 0:
            ends_cut = bool(_CUT_ROW.match(block, last))
        rows = _parse([match[0] for match in found])
        table.add_rows(rows)
        is_training.extend(["loss" in row for row in rows])
        positions.extend([int(match[1] or 0) for match in found])
        totals.extend([int(match[2] or 0) for match in found])
    if cut == 1 and ends_cut:
        table.note_cut_last_line()
    elif cut:
        table.note_dropped_lines(cut)
    _take_steps_from_bars(table, positions, totals, is_training)


def _blocks(text: TextIO, table: Table) -> Iterator[str]:
    """Yields the text in blocks that never separate a row from the bar after it."""
    pending = ""
    for block in line_blocks(text, table.unread):
        pending += block
        start = pending.rfind("{'", -BLOCK // 2)
        yield pending[:start]
        pending = pending[start:]
    yield pending


def _parse(reprs: list[str]) -> list[dict[str, Any]]:
    """Parses dict reprs. With other quotes, rows of plain numbers are JSON, which parses much faster."""
    try:
        return _NUMERIC_ROWS.decode(f"[{','.join(reprs)}]".replace("'", '"'))
    except msgspec.DecodeError:
        return [{key: quoted or bare for key, quoted, bare in _PAIR.findall(row)} for row in reprs]


def _take_steps_from_bars(
    table: Table, positions: "array[int]", totals: "array[int]", training_flags: "array[int]"
) -> None:
    """Sets the step column from the progress bars, if they are consistent.

    Rows and bars go to two streams, which a redirect may interleave wrongly.
    """
    steps, lengths, is_training = np.array(positions), np.array(totals), np.array(training_flags, bool)
    if not is_training.any() or table.has("step") or table.has("global_step"):
        return
    total = Counter(lengths[is_training].tolist()).most_common(1)[0][0]
    has_bar = (lengths == total) & (lengths > 0)
    gaps = np.diff(steps[is_training & has_bar])
    # The output may end before the last row's bar.
    if len(gaps) == 0 or not has_bar[is_training][:-1].all() or not gaps.all():
        return
    last = np.flatnonzero(is_training)[-1]
    if not has_bar[last]:
        steps[last], has_bar[last] = steps[is_training][-2] + gaps[-1], True
    table.set_column("step", np.flatnonzero(has_bar), steps[has_bar].astype(np.float64))
    table.remarks.append("Steps were taken from the progress bar.")
