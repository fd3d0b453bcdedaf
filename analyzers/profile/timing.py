"""The times of a trace, or of a folder's traces together."""

from collections import Counter
from dataclasses import dataclass, field

from tfdebug.analyzers.gate import valid_text
from tfdebug.analyzers.profile.gpus import gpu_times
from tfdebug.analyzers.profile.operators import Totals
from tfdebug.analyzers.profile.records import GpuTimes, StepTimes
from tfdebug.analyzers.profile.steps import step_times
from tfdebug.loaders import fs
from tfdebug.loaders.checkpoint import Checkpoint, DamagedFileError, StoredFile
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.formats import damage
from tfdebug.loaders.traces.trace import FORMAT, load_trace, traces_in

_FOLDER_DEPTH = 2


@dataclass
class Timing:
    opened: Checkpoint = field(default_factory=Checkpoint)
    """The files, and the damage to them."""
    steps: list[StepTimes] = field(default_factory=list)
    gpus: list[GpuTimes] = field(default_factory=list)
    totals: Totals = field(default_factory=Totals)
    unread: Counter[str] = field(default_factory=Counter)


def time_traces(path: str) -> Timing:
    """A damaged trace gives no figure: events are not written in order of time, so a part would mislead."""
    paths = traces_in(path, _FOLDER_DEPTH) if fs.is_folder(path) else [path]
    if not paths:
        raise TfdebugError(f"{path}: holds no *trace.json or *trace.json.gz, as tensorboard_trace_handler writes")
    timing = Timing()
    for each in paths:
        timing.opened.files.append(StoredFile(fs.file(each), FORMAT))
        try:
            _add(timing, each)
        except DamagedFileError as error:
            timing.opened.defects.append(damage(each, error))
    timing.opened.check_unchanged()
    return timing


def _add(timing: Timing, path: str) -> None:
    trace = load_trace(path)
    if not trace.labels:
        raise TfdebugError(f"{path}: holds no operator or kernel; was the profiler ever in its active phase?")
    timing.steps += step_times(trace, valid_text(path))
    timing.gpus += gpu_times(trace, valid_text(path))
    timing.totals.add(trace)
    timing.unread += trace.unread
