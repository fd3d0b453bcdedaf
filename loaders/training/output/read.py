"""Reads the end of one file of a job's output, and keeps the failures that training did not get past."""

import re
from collections.abc import Sequence
from itertools import pairwise

from msgspec import Struct

from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.io import fs
from tfdebug.loaders.training.logs.last_job import rank_of_file
from tfdebug.loaders.training.output.failures import OWN_ERRORS, STOPS, Failure, fatal_message
from tfdebug.loaders.training.output.progress import Closing, Progress, closing_in, progress_in
from tfdebug.loaders.training.output.tail import read_tail, split_output
from tfdebug.loaders.training.output.tracebacks import Tracebacks

MAX_BYTES = 2**24
"""How much is read of the ends of all a job's files. A traceback from each of 2,000 ranks fits."""
_FIRST_BYTES = 2**17
"""The most that is read at first. More is read only if this holds no line of training before its first error."""
_MIN_BYTES = 2**14
_MAX_BYTES_WITHOUT_ERROR = 2**20
_MAX_LINES_AFTER = 50
"""How many other lines may follow a traceback that may only have been logged. After more, the job lived on."""
_MAX_STEPS_AFTER = 5

_LAUNCHER_RANK = re.compile(r"  rank +: (\d{1,6}) \(local_rank: (\d{1,4})\)")
_STOP_TIME = re.compile(r"CANCELLED AT [\d-]+T\d\d:\d\d")
_DIGITS = re.compile(r"[-+\d.\s]+")
_MIN_REPEATS = 5
_RESTART = re.compile(r"resum|restart|requeue|restor(ing|ed) ")


class Output(Struct, kw_only=True):
    """What the end of one file says."""

    path: str
    rank: int | None
    """The rank that its name states."""
    progress: list[Progress]
    """Its last lines of training."""
    failures: list[Failure]
    """The failures that no training followed, in order."""
    closing: Closing | None
    """How it announces the end of training, after the last line of training."""
    closed_before_failing: bool
    ranks: set[int]
    """The ranks that it mentions."""


def read_outputs(paths: Sequence[str], planned_steps: int | None) -> list[Output]:
    """Reads the ends of a job's files, and leaves out any that cannot be read.

    `planned_steps` tells the training's progress bar from others that have no label.
    """
    most = max(MAX_BYTES // max(len(paths), 1), _MIN_BYTES)
    return list(filter(None, fs.for_each(lambda path: _read_output(path, most, planned_steps), paths)))


def _read_output(path: str, most: int, planned_steps: int | None) -> Output | None:
    size = min(_FIRST_BYTES, most)
    while True:
        try:
            text, is_whole = read_tail(path, size)
        except (TfdebugError, OSError):
            return None
        scan = _Scan(text, planned_steps)
        if is_whole or size == most or scan.is_enough(size):
            return scan.output(path)
        size = min(8 * size, most)


class _Scan:
    """Sorts a text's lines into training, failures, and announcements of a restart or of the end."""

    def __init__(self, text: str, planned_steps: int | None) -> None:
        self._failures: list[Failure] = []
        self._progress: list[tuple[int, Progress]] = []
        self._closings: list[tuple[int, Closing]] = []
        self._restarts: list[int] = []
        self._other_lines: list[tuple[int, str]] = []
        self._ranks: set[int] = set()
        tracebacks = Tracebacks(self._failures)
        number = 0
        for number, (line, process, rank) in enumerate(split_output(text)):
            if rank is not None:
                self._ranks.add(rank)
            if not tracebacks.take(number, line, process, rank):
                self._take(number, line, rank)
        tracebacks.finish(number)
        self._drop_other_bars(planned_steps)

    def _take(self, number: int, line: str, rank: int | None) -> None:
        lower = line.lower()
        if closing := closing_in(lower):
            self._closings.append((number, closing))
        elif progress := progress_in(lower):
            self._progress.append((number, progress))
        elif _RESTART.search(lower):
            self._restarts.append(number)
        elif listed := _LAUNCHER_RANK.match(line):
            self._ranks.add(int(listed[1]))
            last = next((each for each in reversed(self._failures[-8:]) if each.error.startswith("killed by")), None)
            if last and last.rank == int(listed[2]):  # the launcher named it by its place on the node
                last.rank = int(listed[1])
        elif line:
            self._other_lines.append((number, line))
        if failure := fatal_message(line):
            failure.line = number
            failure.rank = rank if failure.rank is None else failure.rank
            self._failures.append(failure)

    def _drop_other_bars(self, planned_steps: int | None) -> None:
        """Keeps one loop of the bars without a label. An evaluation's lie within the training's."""
        spans: dict[int | None, tuple[int, int]] = {}
        for number, each in self._progress:
            if each.source == "bare bar":
                spans[each.total] = spans.get(each.total, (number,))[0], number
        has_counters = any(each.source not in ("bare bar", "none") for _, each in self._progress)
        longest = (
            None if has_counters else max(spans, key=lambda total: spans[total][1] - spans[total][0], default=None)
        )
        kept = planned_steps if planned_steps in spans else longest
        self._progress = [(n, each) for n, each in self._progress if each.source != "bare bar" or each.total == kept]

    def is_enough(self, size: int) -> bool:
        """Returns whether the text reaches back to the training before its first error, or far enough without one."""
        if not self._failures:
            return bool(self._progress) or size >= _MAX_BYTES_WITHOUT_ERROR
        return bool(self._progress) and self._progress[0][0] < self._failures[0].line

    def output(self, path: str) -> Output:
        closings = self._last_closings()
        failures = self._lasting_failures()
        rank = rank_of_file(path)
        for failure in failures:
            failure.rank = rank if failure.rank is None else failure.rank
        return Output(
            path=path,
            rank=rank,
            progress=[each for _, each in self._progress],
            failures=failures,
            closing=min((closing for _, closing in closings), default=None),
            closed_before_failing=bool(closings and failures) and closings[0][0] < failures[0].line,
            ranks=self._ranks,
        )

    def _last_closings(self) -> list[tuple[int, Closing]]:
        """Returns the announcements of the end that no training follows. A bar is drawn once more as it closes."""
        went_on = max((number for number, _ in self._advances()[:-2]), default=-1)
        is_routine = any(number < went_on and closing == "likely" for number, closing in self._closings)
        last_line = max((number for number, each in self._progress if "bar" not in each.source), default=-1)
        return [
            (number, closing)
            for number, closing in self._closings
            if number > went_on and (closing != "likely" or (number > last_line and not is_routine))
        ]

    def _advances(self) -> list[tuple[int, Progress]]:
        """Returns the lines of training that do not repeat the counters of the one before."""
        later = pairwise(self._progress)
        return self._progress[:1] + [now for before, now in later if now[1] != before[1] or now[1].step is None]

    def _lasting_failures(self) -> list[Failure]:
        """Returns the failures that training did not get past, up to the first that stopped the job from outside."""
        advances = self._advances()
        # One more line may come from another rank, or from a bar as it closes.
        went_on = advances[-2][0] if len(advances) > 1 else -1
        went_on = max([went_on, *(number for number, closing in self._closings if closing == "certain")])
        went_on = max(went_on, self._last_start(), self._repeats_after())
        survived = {(each.error.partition(":")[0], each.place) for each in self._failures if each.line < went_on}
        # The other ranks may print a few steps before the launcher notices that one has exited, and ends them.
        exits = [each for each in self._failures if each.kind == "exit-code"]
        exited = {each.rank for each in exits if each.line > went_on} - {None}
        earlier = (*(each.line for each in exits if each.line < went_on), *self._restarts[-1:])
        outrun_since = max((*earlier, *(number for number, _ in advances[:-_MAX_STEPS_AFTER][-1:])), default=-1)
        failures = []
        for each in self._failures:
            if each.is_fatal:
                is_outrun = each.line > outrun_since and each.kind in OWN_ERRORS and each.rank in exited
                lasts = each.line > went_on or is_outrun or self._is_only_trailed(each, advances)
            else:
                lasts = (each.error.partition(":")[0], each.place) not in survived and self._is_near_the_end(each)
            if lasts:
                failures.append(each)
                if each.kind in STOPS:
                    break
        return failures

    def _last_start(self) -> int:
        """Returns a line at which a later attempt began, that has failed in its turn; or else -1."""
        last_error = max((each.line for each in self._failures if each.is_fatal and each.kind in OWN_ERRORS), default=0)
        stops = [(each.line, found[0]) for each in self._failures if (found := _STOP_TIME.search(each.error))]
        earlier_stops = (number + 1 for number, minute in stops if minute != stops[-1][1])
        return max((*earlier_stops, *(number for number in self._restarts if number < last_error)), default=-1)

    def _repeats_after(self) -> int:
        """Returns the last line if, after its last error, the job went on printing what it had before; or else -1.

        That shows progress in a form that is not understood.
        """
        if self._progress or not self._failures or self._failures[-1].kind not in OWN_ERRORS:
            return -1
        line = self._failures[-1].line
        before = {text for number, text in self._other_lines if number < line}
        after = {text for number, text in self._other_lines if number > line} - before
        shapes = {_DIGITS.sub("", text) for text in before}
        repeats = sum(_DIGITS.sub("", text) in shapes for text in after)
        return self._other_lines[-1][0] if repeats >= max(_MIN_REPEATS, len(after) / 2) else -1

    def _is_near_the_end(self, failure: Failure) -> bool:
        """Returns whether little follows an exception but other errors, or a fatal one shows that the job went down."""
        if any(each.is_fatal for each in self._failures[-1:]):
            return not self._progress or failure.line > self._progress[-1][0]
        has_many_after = any(number > failure.line for number, _ in self._other_lines[:-_MAX_LINES_AFTER][-1:])
        is_closed = bool(self._closings) and self._closings[-1][0] > failure.line
        has_step_after = any(number > failure.line and "bar" not in each.source for number, each in self._progress[-1:])
        return not (has_many_after or is_closed or has_step_after)

    def _is_only_trailed(self, failure: Failure, advances: list[tuple[int, Progress]]) -> bool:
        """Returns whether the training after a failure is only what was still to be printed, and no restart."""
        if not (failure.precedes_flush or failure.kind in STOPS):
            return False
        closings = (number for number, closing in self._closings if closing != "likely")
        if any(number > failure.line for number in (*self._restarts[-1:], *closings, self._last_start())):
            return False
        before = [each for number, each in advances if number < failure.line][-1:]
        after = [each for number, each in advances if number > failure.line]
        if not failure.precedes_flush and not all("bar" in each.source for each in after):
            return False  # a bar goes on for the seconds that a scheduler grants
        return all(first.position <= second.position for first, second in pairwise(before + after))
