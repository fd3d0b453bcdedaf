"""Finds the Python tracebacks in a job's output, where those of several ranks may be interleaved."""

import re
from os.path import basename

from msgspec import Struct, field

from tfdebug.loaders.training.output.failures import MAX_ERROR_LENGTH, Failure, kind_of, rank_in

_HEADER = re.compile(r"Traceback \(most recent call last\)(:| [─-]+.)\s*$")
_FRAME = re.compile(r'\s+File "(.*)", line (\d+)(?:,? in (\S+))?|│ (\S+\.py):(\d+) in (\S+)')
_NAME = r"(?:[\w<>]+\.)*"
_EXCEPTION = re.compile(rf"{_NAME}([A-Z]\w*(Error|Exception)|Exception|KeyboardInterrupt)(\([\w.]+\))?(: |:?$)")
_ANY_CLASS = re.compile(rf"{_NAME}(_?[A-Z]+[a-z]\w*|error|timeout|gaierror)(: |:?$)")
_CHAINS = ("The above exception was the direct cause", "During handling of the above exception")
_HARMLESS = re.compile(r"Exception ignored |Exception in thread |Error in atexit|--- Logging error ---")
"""What Python prints above an exception that ends no process."""
_WRAPPER = re.compile(r"[\w.]+: Caught \w+ in |[\w.]*(RayTaskError|ProcessRaisedException|RemoteTraceback)")
_DECISIVE = ("gpu-memory", "host-memory", "disk-full", "loss-scale", "worker-killed", "interrupted")
"""The kinds that explain a chain wherever in it they stand. Otherwise its first exception does."""
_HYDRA = "Error executing job with overrides"
_RUNPY = "_run_module_as_main"
_OUTERMOST = ("<module>", _RUNPY, "_bootstrap")
_MAX_SOURCE_LINES = 8
"""The lines of source code and of carets that Python prints under a frame."""
_MAX_CHAINED = 8
_MAX_STRAY_LINES = 20
"""After this many lines of anything else, a traceback is over."""
_LIBRARY = re.compile(r"(site|dist)-packages|[/\\][Ll]ib[/\\](python|runpy|multiproc)|^<|\.pyx$|/bin/[\w-]+$")


class _Chain(Struct):
    """The exceptions that one process has printed in a row."""

    errors: list[tuple[str, str | None]] = field(default_factory=list)
    """Each one's first line, and its place. Of a long chain, as a retry that recurses gives, only the ends are kept."""
    failure: Failure | None = None
    is_harmless: bool = False
    is_uncaught: bool = False
    precedes_flush: bool = False
    goes_on: bool = False
    """Whether the next traceback is a part of this chain."""
    is_open: bool = False
    """Whether frames are being printed."""
    has_header: bool = False
    """Without one, frames may be a stack that a warning shows."""
    has_frames: bool = False
    lines_since: int = 0
    """How many lines have come since its last frame or its last error."""
    place: str | None = None


class Tracebacks:
    """Takes an output line by line, and adds a failure for each chain of exceptions."""

    def __init__(self, failures: list[Failure]) -> None:
        self._failures = failures
        self._chains: dict[str, _Chain] = {}

    def take(self, number: int, text: str, process: str, rank: int | None) -> bool:
        """Returns whether a line is part of a traceback. `process` is the prefix that was taken from it."""
        chain = self._chains.get(process) or _Chain()
        is_under_way = (chain.is_open or chain.goes_on) and chain.lines_since < _MAX_STRAY_LINES
        if _HARMLESS.search(text):
            chain = _Chain(is_harmless=True, goes_on=True)
        elif text.startswith(_HYDRA):  # it leaves out the outer frames
            chain = _Chain(is_uncaught=True, precedes_flush=True, goes_on=True)
        elif _HEADER.search(text):
            chain = chain if is_under_way and (chain.goes_on or chain.has_header) else _Chain()
            chain.is_open, chain.has_header, chain.goes_on, chain.has_frames = True, True, False, False
        elif text.startswith(_CHAINS):
            chain.goes_on = True
        elif frame := _FRAME.match(text):
            chain = chain if is_under_way else _Chain()
            _add_frame(chain, *(frame.groups()[:3] if frame[2] else frame.groups()[3:]))
        elif _names_an_exception(text, chain if is_under_way else None):
            chain = chain if is_under_way else _Chain()
            self._add_error(chain, number, text[:MAX_ERROR_LENGTH].strip(), rank)
        else:
            return is_under_way and _take_other_line(chain, text)
        chain.lines_since = 0
        self._chains[process] = chain
        return True

    def finish(self, number: int) -> None:
        """Adds an uncaught exception's traceback if the output ends within it."""
        for chain in self._chains.values():
            is_cut = chain.is_open and chain.has_header and chain.lines_since <= _MAX_SOURCE_LINES
            if is_cut and chain.is_uncaught and not chain.is_harmless and not self._failures:
                error = "a traceback, which is cut off before its error"
                self._failures.append(Failure(kind="exception", error=error, place=chain.place, line=number))

    def _add_error(self, chain: _Chain, number: int, error: str, rank: int | None) -> None:
        chain.is_open = False
        chain.goes_on = wraps_a_traceback(error)
        del chain.errors[_MAX_CHAINED:]
        chain.errors.append((error, chain.place))
        chain.place = None
        if chain.is_harmless and kind_of(error) != "interrupted":
            return
        if chain.failure is None:
            chain.failure = Failure(kind="exception", error=error, rank=rank_in(error) if rank is None else rank)
            self._failures.append(chain.failure)
        errors = [each for each in chain.errors if not wraps_a_traceback(each[0])] or chain.errors
        failure = chain.failure
        failure.error, place = next((each for each in errors if kind_of(each[0]) in _DECISIVE), errors[0])
        failure.kind = kind_of(failure.error)
        failure.led_to = None if errors[-1][0] == failure.error else errors[-1][0]
        failure.place = place or next((each for _, each in chain.errors if each), None)
        is_fatal = chain.is_uncaught or failure.kind == "interrupted"
        failure.line, failure.is_fatal, failure.precedes_flush = number, is_fatal, chain.precedes_flush


def _names_an_exception(text: str, chain: _Chain | None) -> bool:
    """Without a traceback above it, only an error of a known kind counts. A script may print one that it dealt with."""
    if _EXCEPTION.match(text):
        return chain is not None or kind_of(text) not in ("exception", "numerical")
    follows_frame = chain is not None and chain.has_header and chain.is_open and chain.lines_since <= _MAX_SOURCE_LINES
    return follows_frame and bool(_ANY_CLASS.match(text))


def _take_other_line(chain: _Chain, text: str) -> bool:
    """Returns whether a line amid a traceback is source code, and so belongs to it."""
    if text.startswith(("│", "╰")):  # rich draws a box around many lines of it
        return True
    chain.lines_since += 1
    if chain.failure and chain.failure.rank is None and text.startswith("-- Process"):  # as torch's spawn names it
        chain.failure.rank = rank_in(text)
    return chain.is_open and chain.lines_since <= _MAX_SOURCE_LINES and text.startswith("    ")


def _add_frame(chain: _Chain, path: str, line: str, function: str | None) -> None:
    if not chain.has_frames:
        chain.is_uncaught |= function in _OUTERMOST or function is None  # a syntax error is in no function
        chain.precedes_flush |= function == _RUNPY
    chain.is_open = chain.has_frames = True
    chain.goes_on = False
    chain.place = own_place(path, line, function) or chain.place


def own_place(path: str, line: str, function: str | None) -> str | None:
    """Returns a frame as `train.py:62 in main`, or None if it is a library's."""
    if _LIBRARY.search(path):
        return None
    name = basename(path.replace("\\", "/"))
    return f"{name}:{line}" + ("" if function in (None, "<module>") else f" in {function}")


def wraps_a_traceback(error: str) -> bool:
    """Returns whether an exception only hands on that of another process, which follows in its message."""
    return bool(_WRAPPER.match(error))
