"""Reads a printed log by the user's regular expressions, whose named groups are its columns."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from heapq import merge

from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.training.logs.log import PrintedLines
from tfdebug.loaders.training.logs.printed.last_words import ends_not_finite
from tfdebug.loaders.training.logs.streams import HEAD_BYTES
from tfdebug.loaders.training.logs.table import Table

EXAMPLE = r"iter (?P<step>\d+): loss (?P<loss>[^\s,]+)"


def read_by_patterns(blocks: Iterable[str], table: Table, patterns: Sequence[str]) -> list[PrintedLines]:
    """Adds a row for each match, in the order of the text. Returns how many lines each pattern matched."""
    compiled = list(map(_compiled, dict.fromkeys(patterns)))
    counts = Counter[re.Pattern[str]]()
    examples: dict[re.Pattern[str], str] = {}
    after_last = ""
    for block in blocks:
        matches = list(merge(*(each.finditer(block) for each in compiled), key=re.Match.start))
        after_last = (block[matches[-1].end() :] if matches else after_last + block)[-HEAD_BYTES:]
        for match in matches:
            counts[match.re] += 1
            examples.setdefault(match.re, match[0])
        table.add_rows(
            {name: cell for name, cell in match.groupdict().items() if cell is not None} for match in matches
        )
    if counts and ends_not_finite(after_last):
        table.unread.append("a loss after the last match is NaN or Inf; let --pattern match those too, as \\S+ does")
    table.remarks += [f"The pattern {each.pattern!r} matches no line." for each in compiled if each not in counts]
    return [PrintedLines.of(count, examples[pattern]) for pattern, count in counts.items()]


def _compiled(pattern: str) -> re.Pattern[str]:
    try:
        compiled = re.compile(pattern, re.MULTILINE)
    except (re.error, OverflowError, RecursionError) as error:
        raise TfdebugError(f"--pattern {pattern!r} is not a valid regular expression: {error}") from error
    if not compiled.groupindex:
        raise TfdebugError(f"--pattern {pattern!r} has no named group; write it like '{EXAMPLE}'")
    return compiled
