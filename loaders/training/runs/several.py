"""Tells whether a folder holds several runs, as a sweep's does, or the parts of one, such as `logs` and `checkpoints`.

Only names are looked at. Where they leave a doubt the folder is one run, so that no log is parted from its weights.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal

from msgspec import Struct, field

from tfdebug.loaders.checkpoints.stated_steps import TRAINER_STATE
from tfdebug.loaders.io.natural_order import natural_key
from tfdebug.loaders.training.logs.file_names import LOG_WORD, is_event_name, is_printed_name, is_table_name
from tfdebug.loaders.training.logs.trackers.stores import names_a_store

_PART_WORD = (
    r"checkpoints?|ckpts?|weights|models?|saved?s?|snapshots?|states?|ema|swa|best|last|latest|final|backups?|exports?"
    r"|logs?|logging|logger|dir|tb|tensorboard|tfevents|events|summary|summaries|csv|metrics|lightning|runs|debug"
    r"|wandb|mlruns|mlflow|trackio|slurm|jobs?|out|outputs?|std(out|err)|results?|samples|predictions|plots|profiler?"
    r"|train(ing)?|val(id(ation)?)?|dev|eval(uation)?s?|test|data(sets?)?|src|configs?|scripts"
    r"|generator|discriminator|actor|critic|policy|teacher|student|encoder|decoder|net[gd][ab]?"
    r"|(rank|node|worker|gpu|host|proc|process|attempt)[-_]?[0-9]+"
)
_PART = re.compile(rf"(({_PART_WORD})[-_. ]?){{1,3}}", re.IGNORECASE)
"""Matches the name of a folder that holds one kind of a run's files."""
_ATTEMPT = re.compile(r"attempt_[0-9]+")
"""Matches the folder in which torchrun gives each rank a numbered folder for its output."""
_TRACKERS_RUN = re.compile(r"/((offline-)?run-[0-9]{8}_[0-9]{6}-[^/]+/|latest-run/|[0-9a-f]{32}/meta\.yaml$)")
"""Matches a run within a tracker's store. The tracker's reader tells those apart, since one may span two folders."""
_TRACKERS_FOLDER = re.compile(r"/(wandb|mlruns)/")
_OWN_LOG = re.compile(
    r".*\.log|.*tfevents.*|.*(log(?!it)|histor|progress|metrics).*\.(csv|tsv|jsonl)|log\.txt"
    r"|runs|logs|lightning_logs|wandb"
)
_HYDRA = ".hydra"
_EVENTS, _STORE, _RECORDING = "events", "store", "recording"
_CERTAIN_LOGS = frozenset({TRAINER_STATE, "metrics.csv", _EVENTS, _RECORDING})


class Save(Struct, frozen=True):
    """Weights that a walk found."""

    folder: str
    template: str
    """Their name, with `#` for its numbers."""
    kind: Literal["series", "checkpoint", "model"]
    """A `checkpoint` has a name such as `last.ckpt`. Any other `model` may as well be one that the run began from."""


class RunPlace(Struct, frozen=True):
    """Where one of a folder's runs lies."""

    path: str
    log_folder: str | None = None
    """The folder of its log, if that lies apart, as `logs/a` does from `checkpoints/a`."""
    is_certain: bool = True
    """Whether it is a run even if nothing in it can be judged, as when a job died at its start."""
    stored_run: str | None = None
    """Its id, if it is one of the runs in a tracker's store."""
    name: str | None = None
    """Its name there."""

    @property
    def prefixes(self) -> tuple[str, ...]:
        """What the paths of its files begin with."""
        return tuple(f"{folder}/" for folder in (self.path, self.log_folder) if folder)


class _Piece(Struct):
    """A folder, and what lies in it and in those below it that are its parts."""

    path: str
    saves: set[Save] = field(default_factory=set)
    logs: set[str] = field(default_factory=set)
    """The names of its logs, without their numbers."""
    log_folder: str | None = None

    @property
    def is_whole(self) -> bool:
        return bool(self.saves and self.logs)

    @property
    def templates(self) -> set[str]:
        return {save.template for save in self.saves if save.kind != "model"}

    @property
    def layout(self) -> tuple[frozenset[str], frozenset[str]]:
        return frozenset(self.templates), frozenset(self.logs)

    def absorb(self, pieces: Iterable["_Piece"]) -> None:
        for piece in pieces:
            self.saves |= piece.saves
            self.logs |= piece.logs


def holds_a_job(names: Sequence[str], names_beside: Sequence[str]) -> bool:
    """Whether a numbered folder with these names in it is a job's, as Hydra's `0` is, and no checkpoint."""
    has_own_log = any(map(_OWN_LOG.fullmatch, names)) and not any(map(_OWN_LOG.fullmatch, names_beside))
    return _HYDRA in names or has_own_log


def split_runs(root: str, saves: Iterable[Save], files: Iterable[str], recordings: Iterable[str]) -> list[RunPlace]:
    """Returns the runs below a folder in natural order, or none if it holds only one."""
    own: dict[str, _Piece] = {root: _Piece(root)}
    children: dict[str, list[str]] = defaultdict(list)

    def piece_at(folder: str) -> _Piece:
        if folder not in own:
            own[folder] = _Piece(folder)
            parent = os.path.dirname(folder)
            children[piece_at(parent if len(parent) > len(root) else root).path].append(folder)
        return own[folder]

    for save in saves:
        piece_at(save.folder).saves.add(save)
        if save.template == "checkpoint-#":
            piece_at(save.folder).logs.add(TRAINER_STATE)
    for folder in recordings:
        piece_at(folder if folder == root else os.path.dirname(folder)).logs.add(_RECORDING)
    for path in files:
        start = len(root.rstrip("/"))
        if tracker := _TRACKERS_FOLDER.search(path, start) or _TRACKERS_RUN.search(path, start):
            piece_at(path[: tracker.start()] or root).logs.add(_STORE)
        elif name := _log_name(path):
            piece_at(os.path.dirname(path)).logs.add(name)

    def runs_in(folder: str) -> list[_Piece]:
        return _combine(own[folder], [piece for child in children[folder] for piece in runs_in(child)])

    pieces = _without_doubtful(_with_twins_joined(runs_in(root), root))
    shared = _shared(piece.logs for piece in pieces)
    places = [
        RunPlace(piece.path, piece.log_folder, bool(piece.saves or piece.logs & (_CERTAIN_LOGS | shared)))
        for piece in sorted(pieces, key=lambda piece: [(natural_key(name), name) for name in piece.path.split("/")])
    ]
    return places if len(places) > 1 else []


def _log_name(path: str) -> str | None:
    """Returns the name under which a file that may be a log is alike in every run."""
    name = os.path.basename(path)
    if is_event_name(name):
        return _EVENTS
    if names_a_store(path):
        return _STORE
    is_log = is_printed_name(name) or (is_table_name(name) and LOG_WORD.search(name))
    return re.sub(r"[0-9]+", "#", name.lower()) if is_log else None


def _combine(own: _Piece, below: list[_Piece]) -> list[_Piece]:
    """Returns the runs among the pieces below a folder, or else the folder as one piece."""
    layouts = {piece.layout for piece in below if not _is_named_as_part(piece, own.path)}
    runs = [piece for piece in below if piece.is_whole or piece.layout in layouts]
    own.absorb(piece for piece in below if not (piece.is_whole or piece.layout in layouts))
    if any(save.kind == "series" for save in own.saves):
        runs = []
    elif own.saves or own.logs & _CERTAIN_LOGS:  # what lies below needs weights to be more than a part of this
        runs = [piece for piece in runs if piece.saves]
    saved = [piece for piece in runs if piece.templates]
    if len(runs) > 1 and not (len(saved) == 1 and not saved[0].logs):
        return runs
    is_a_mere_group = not (own.saves or own.logs or _PART.fullmatch(os.path.basename(own.path)))
    if is_a_mere_group and len(runs) == 1 and not _is_named_as_part(runs[0], own.path):
        return runs  # such as a day on which Hydra ran one job
    own.absorb(below)
    return [own]


def _is_named_as_part(piece: _Piece, parent: str) -> bool:
    is_a_rank = _ATTEMPT.fullmatch(os.path.basename(os.path.dirname(piece.path))) is not None
    return is_a_rank or all(map(_PART.fullmatch, _steps_down(parent, piece.path)))


def _steps_down(root: str, path: str) -> list[str]:
    return [name for name in path.removeprefix(root).split("/") if name]


def _with_twins_joined(pieces: list[_Piece], root: str) -> list[_Piece]:
    """Makes one run of `checkpoints/a` and `logs/a`, and of `csv/version_0` and `tb/version_0`."""
    by_name: dict[tuple[str, ...], list[_Piece]] = defaultdict(list)
    for piece in pieces:
        *above, name = _steps_down(root, piece.path) or [""]
        by_name[*(each for each in above if not _PART.fullmatch(each)), name].append(piece)
    joined = []
    for twins in by_name.values():
        first, *others = sorted(twins, key=lambda piece: (not piece.saves, not piece.logs & _CERTAIN_LOGS))
        logs = [piece for piece in others if not piece.saves]
        if logs and not first.logs:
            first.log_folder = logs[0].path
        first.absorb(logs)
        joined += [first, *(piece for piece in others if piece.saves)]
    return joined


def _without_doubtful(pieces: list[_Piece]) -> list[_Piece]:
    """Drops the weights without a log, and the logs without weights, that are not laid out as another run is."""
    templates = _shared(piece.templates for piece in pieces)
    saved = [piece for piece in pieces if piece.is_whole or piece.templates & templates]
    logged = [piece for piece in pieces if not piece.saves]
    if not saved:
        return [] if any(piece.templates for piece in pieces) else logged
    logs = set().union(*(piece.logs for piece in saved))
    parents = {os.path.dirname(piece.path) for piece in saved}
    beside = [piece for piece in logged if os.path.dirname(piece.path) in parents]
    return saved + [piece for piece in beside if piece.logs & logs or len(saved) > 1]


def _shared(groups: Iterable[set[str]]) -> set[str]:
    return {name for name, count in Counter(name for group in groups for name in group).items() if count > 1}
