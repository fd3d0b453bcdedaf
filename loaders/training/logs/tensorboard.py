"""Joins TensorBoard event files into one run."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct, field

from tfdebug.loaders.errors import DamagedFileError, TfdebugError
from tfdebug.loaders.io.sources import File
from tfdebug.loaders.tensors.checkpoint import StoredFile
from tfdebug.loaders.training.logs import column_names
from tfdebug.loaders.training.logs.assemble import Track, log_of_tracks
from tfdebug.loaders.training.logs.log import EmptyLogError, Log, LogChoice
from tfdebug.loaders.training.logs.run_choice import NamedRun, choice_remarks, matching_runs
from tfdebug.loaders.training.logs.tensorboard_events import concatenate_tracks, read_events

_WRITER = re.compile(r".*tfevents\.\d+\.(.*?)(\.\d{1,6}(\.v2)?)?")


class _Attempt(Struct):
    """The events in one folder. The Trainer and Lightning start a new folder when they resume."""

    folder: str
    files: list[File] = field(default_factory=list)
    tracks: dict[str, list[Track]] = field(default_factory=dict)
    starts: dict[tuple[str, str], int] = field(default_factory=dict)
    """The first step of each metric, by its name and by the process that wrote it."""

    def first_steps(self, *, of_losses: bool) -> dict[str, int]:
        """Returns the first step of each training loss, or of each metric of training."""
        training = (name for name in self.tracks if not column_names.is_held_out(name))
        chosen = (name for name in training if column_names.is_loss(name) or not of_losses)
        return {name: int(self.tracks[name][0].steps[0]) for name in chosen if not name.endswith("/train_loss")}


class _Run(NamedRun, kw_only=True):
    """A run, which is named after its first folder. Events that lie in the given folder itself are `.`."""

    attempts: list[_Attempt]


def load_events(root: str, files: Sequence[File], choice: LogChoice) -> Log:
    """Reads the chosen run, or the newest, in the event files below `root`."""
    remarks: list[str] = []
    attempts = _attempts(root, files, remarks)
    if not attempts:
        raise EmptyLogError(f"{root}: holds no TensorBoard scalars")
    runs = [_named(root, each) for each in _split_into_runs(attempts)]
    if len(runs) == 1 and runs[0].name == ".":
        runs[0].name = ""
    run = matching_runs(runs, choice.run, root)[0]
    if choice.run is None and len(runs) > 1:
        remarks.append(f"The folder holds several runs. The newest was read, from {run.name}.")
    else:
        remarks += choice_remarks(run, runs, choice.run, "the newest")
    pieces: dict[str, list[Track]] = defaultdict(list)
    for attempt in run.attempts:
        for name in list(attempt.tracks):
            pieces[name] += attempt.tracks.pop(name)
    tracks = {name: concatenate_tracks(pieces.pop(name)) for name in list(pieces)}
    log = log_of_tracks(tracks, choice.loss, root, remarks)
    log.files = [StoredFile(file, "TensorBoard") for attempt in run.attempts for file in attempt.files]
    log.run = run.name or None
    starts = (start for attempt in run.attempts for start in attempt.starts.items())
    log.note_resumes(step for (name, _), step in starts if log.judged and name == log.judged.name)
    log.note_shrunken_files()
    return log


def _attempts(root: str, files: Sequence[File], remarks: list[str]) -> list[_Attempt]:
    """Reads the files, and returns them grouped by folder, the oldest first."""
    contents = []
    for file in files:
        try:
            if tracks := read_events(file, remarks):
                contents.append((min(float(track.times[0]) for track in tracks.values()), file, tracks))
        except DamagedFileError as error:
            raise TfdebugError(f"{file.path} is damaged: {error}") from error
    attempts: dict[str, _Attempt] = {}
    for _, file, tracks in sorted(contents, key=lambda content: content[0]):
        folder = os.path.dirname(file.path)
        if Path(root) in Path(folder).parents and (qualified := _qualified(os.path.basename(folder), tracks)):
            folder, tracks = os.path.dirname(folder), qualified
        attempt = attempts.setdefault(folder, _Attempt(folder))
        attempt.files.append(file)
        for name, track in tracks.items():
            attempt.tracks.setdefault(name, []).append(track)
            attempt.starts.setdefault((name, _process_of(file)), int(track.steps[0]))
    return list(attempts.values())


def _process_of(file: File) -> str:
    """Returns the host and the process in a file's name. Some scripts open a new file in each epoch."""
    return found[1] if (found := _WRITER.fullmatch(os.path.basename(file.path))) else ""


def _qualified(folder: str, tracks: dict[str, Track]) -> dict[str, Track] | None:
    """Returns the tracks renamed after their subfolder, or None if it is no part of their names.

    Keras and torch's `add_scalars` give two curves the same tag, and tell them apart by their subfolders.
    """
    if column_names.is_phase(folder):
        return {tag if tag.startswith(f"{folder}/") else f"{folder}/{tag}": track for tag, track in tracks.items()}
    if len(tracks) == 1 and folder.startswith(next(iter(tracks)).replace("/", "_") + "_"):
        return dict.fromkeys([folder], *tracks.values())
    return None


def _named(root: str, attempts: list[_Attempt]) -> _Run:
    """Returns a run that can be chosen by the path of any of its folders, or by any name within those paths."""
    paths = [
        "." if attempt.files[0].path == root else os.path.relpath(attempt.folder or ".", root) for attempt in attempts
    ]
    names = [part for path in paths for part in path.split("/")]
    return _Run(name=paths[0], aliases=(*paths, *names), attempts=attempts)


def _split_into_runs(attempts: list[_Attempt]) -> list[list[_Attempt]]:
    """Returns the attempts of each run, the oldest first.

    A folder whose loss starts no later than the run so far is a new run, and any other continues it. Where no folder
    has a loss, the other metrics decide.
    """
    of_losses = any(attempt.first_steps(of_losses=True) for attempt in attempts)
    runs: list[list[_Attempt]] = [[]]
    first_steps_of_run: dict[str, int] = {}
    for attempt in attempts:
        starts = attempt.first_steps(of_losses=of_losses)
        if (
            first_steps_of_run
            and starts
            and all(name not in first_steps_of_run or step <= first_steps_of_run[name] for name, step in starts.items())
        ):
            runs.append([])
            first_steps_of_run = {}
        runs[-1].append(attempt)
        first_steps_of_run = starts | first_steps_of_run
    return runs
