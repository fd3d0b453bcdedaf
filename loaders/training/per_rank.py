"""Loads what each rank of a job wrote, kept apart: its checkpoints and its log."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence

from msgspec import Struct, field, structs

from tfdebug.loaders.checkpoints import folders
from tfdebug.loaders.checkpoints.load import load_checkpoint
from tfdebug.loaders.checkpoints.stated_steps import STEP_KEYS, TRAINER_STATE
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.formats.distributed import deepspeed, megatron, ranks, verl
from tfdebug.loaders.formats.distributed.rank_groups import NOT_A_MODEL
from tfdebug.loaders.formats.distributed.shard_join import mesh_size
from tfdebug.loaders.formats.json_files import read_pointer
from tfdebug.loaders.formats.registry import load_part
from tfdebug.loaders.io import fs
from tfdebug.loaders.io.file_names import labelled_step, parse_path, rank_template, ranks_in, series_steps
from tfdebug.loaders.io.fs import list_folder
from tfdebug.loaders.tensors.checkpoint import Checkpoint, Defect
from tfdebug.loaders.tensors.nested import Tree
from tfdebug.loaders.training.recording import FirstFault, is_recording, open_recording

_CONSOLIDATED_RANK = re.compile(r"(?<=^consolidated\.)[0-9]{1,6}", re.IGNORECASE)
_AXIS = re.compile(r"(?:(?<![a-z])(tp|mp|pp)_rank_|-(model)_)([0-9]{1,6})")
_WORLD_SIZE = re.compile(r"(?:-of-|world_size_)([0-9]{1,6})")
_NAMED_BY_USER = "rank *"
_LOG_SUFFIXES = (".jsonl", ".ndjson", ".csv", ".tsv", ".log")
_POINTERS = ("latest_checkpointed_iteration.txt", "latest")


class Part(Struct):
    """One rank's file, or its folder of files."""

    label: str
    path: str
    content: Checkpoint
    step: int | None = None
    stage: str = ""
    """Its pipeline stage. Parts of different stages hold different layers, even under the same names."""
    slice: int | None = None
    """Its tensor-parallel rank, where the layout says."""
    is_model: bool = True
    """False for optimizer or random state, which each rank may keep for itself."""


class RankLog(Struct):
    """Where one rank's log lies, and the first fault that its recording noted."""

    label: str
    path: str | None
    fault: FirstFault | None = None


class Job(Struct):
    """What the ranks of one job wrote."""

    saves: list[list[Part]] = field(default_factory=list)
    """The checkpoints in the order of their steps, each as the parts that were written together."""
    logs: list[RankLog] = field(default_factory=list)
    absences: list[Defect] = field(default_factory=list)
    """The defects that say which ranks' files are missing."""
    is_by_file: bool = False
    """Whether a rank may have written several of the parts, so that they do not count the ranks."""


def load_job(paths: Sequence[str], world_size: int | None = None) -> Job:
    """Loads what a job's ranks wrote. Each path is a folder of ranks or of such folders, or else each is one rank."""
    job = Job()
    if absent := [path for path in paths if not fs.is_folder(path) and not fs.is_file(path)]:
        raise TfdebugError(f"{absent[0]}: no such file or directory")
    if len(set(paths)) < len(paths):
        raise TfdebugError(f"{max(paths, key=paths.count)}: is named twice, and would only agree with itself")
    if len(paths) > 1 and not all(fs.is_folder(path) and _holds_ranks(path) for path in paths):
        numbers = [found[-1] for found in map(_ranks_in, paths) if found]
        is_numbered = len(set(numbers)) == len(paths)
        _add_numbered(job, dict(zip(numbers if is_numbered else range(len(paths)), paths, strict=True)), world_size)
    else:
        for path in paths:
            folder = _follow_pointer(path)
            _add_folder(job, folder, world_size)
            for step_folder in _step_folders(folder):
                _add_folder(job, step_folder, world_size)
    if not job.absences and len(job.logs) < 2 and all(len(parts) < 2 for parts in job.saves):
        raise TfdebugError(
            f"{paths[0]}: no checkpoints or logs of several ranks were found; have each rank write rank_N.pt or a "
            "folder rank_N, or use tfdebug.record. A torch.distributed.checkpoint keeps one copy of each replica, so "
            "use `tfdebug inspect` on that"
        )
    _add_steps_of_series(job)
    job.saves.sort(key=lambda parts: max((part.step or 0 for part in parts), default=0))
    return job


def _ranks_in(name: str) -> list[int]:
    """Returns the ranks in a name, with that of Meta's `consolidated.01.pth`."""
    return [*map(int, _CONSOLIDATED_RANK.findall(name)), *ranks_in(name)]


def _add_steps_of_series(job: Job) -> None:
    """Gives checkpoints that state no step the number that varies in their names, as in `model_100_rank_0.pt`."""
    by_template: dict[tuple[str, str], list[list[Part]]] = defaultdict(list)
    for parts in job.saves:
        if parts and all(part.step is None for part in parts):
            file, folder = parse_path(parts[0].path)
            if file.likely_step is not None or folder.likely_step is not None:
                by_template[file.template, folder.template].append(parts)
    for series in by_template.values():
        steps = series_steps([parts[0].path for parts in series])
        if len(set(steps)) == len(series) > 1:
            for parts, step in zip(series, steps, strict=True):
                for part in parts:
                    part.step = step


def _holds_ranks(folder: str) -> bool:
    names = list_folder(folder)
    return any(_ranks_in(name) or name in (*_POINTERS, *verl.ROLES) for name in names) or bool(_step_folders(folder))


def _step_folders(folder: str) -> list[str]:
    """Returns the subfolders that hold the ranks of one step each, such as `step_100/rank_0.pt`."""
    names = [name for name in list_folder(folder) if labelled_step(name) is not None and not _ranks_in(name)]
    paths = [os.path.join(folder, name) for name in names]
    return [path for path in paths if fs.is_folder(path) and any(map(_ranks_in, list_folder(path)))]


def _follow_pointer(folder: str) -> str:
    """Returns the subfolder that a file such as `latest` names, or else the folder itself."""
    if fs.is_file(folder):
        raise TfdebugError(f"{folder}: is one file; name the folder that holds every rank's, or each rank's file")
    names = list_folder(folder)
    for pointer in _POINTERS:
        if fs.is_file(path := os.path.join(folder, pointer)) and not any(map(_ranks_in, names)):
            word = read_pointer(path)
            name = next((name for name in (word, verl.step_folder(word)) if name in names), f"iter_{word:0>7}")
            target = ranks.follow_pointer(folder, pointer, name)
            if isinstance(target, Checkpoint):
                raise TfdebugError(f"{path}: names {word[:60]!r}, which is no folder beside it; name a checkpoint")
            return target
    return folder


def _add_folder(job: Job, folder: str, world_size: int | None) -> None:
    names = list_folder(folder)
    if is_recording(folder):
        _add_recording(job, folder, world_size)
    elif any(name.endswith(("model_states.pt", "optim_states.pt")) for name in names):
        _add_deepspeed(job, folder)
    elif any(re.fullmatch(r"mp_rank_[0-9_]+", name) for name in names):
        _add_megatron(job, folder)
    elif not any(map(_ranks_in, names)):
        for role in (path for path in (os.path.join(folder, name) for name in verl.ROLES) if fs.is_folder(path)):
            _add_folder(job, role, world_size)
    else:
        alike: dict[str, list[str]] = defaultdict(list)
        for name in names:
            if _ranks_in(name) and not name.startswith("."):
                alike[_CONSOLIDATED_RANK.sub("*", rank_template(name))].append(name)
        for pattern, own in alike.items():
            if pattern.count("*") > 1:  # a number for each axis, so that no one number counts the ranks
                job.saves.append(
                    [_load_part(name, os.path.join(folder, name)) for name in own if _holds_weights(folder, name)]
                )
            else:
                numbered = {_ranks_in(name)[0]: os.path.join(folder, name) for name in own}
                _add_numbered(job, numbered, world_size, os.path.join(folder, pattern))


def _holds_weights(*path: str) -> bool:
    """Whether a file is named like weights, or a folder has such files."""
    joined = os.path.join(*path)
    return bool(folders.find_weight_sets(joined) if fs.is_folder(joined) else folders.split_name(path[-1]))


def _add_numbered(job: Job, paths: dict[int, str], world_size: int | None, pattern: str = _NAMED_BY_USER) -> None:
    """Adds a checkpoint and the logs from a file or folder for each rank. `pattern` has `*` for the rank."""
    parts, logs = [], []
    for rank, path in sorted(paths.items()):
        names = list_folder(path) if fs.is_folder(path) else [path]
        if _holds_weights(*os.path.split(path)):
            parts.append(_load_part(f"rank {rank}", path))
        if any(name.endswith(_LOG_SUFFIXES) or "tfevents" in name or name == TRAINER_STATE for name in names):
            logs.append(RankLog(f"rank {rank}", path))
    if parts:
        job.saves.append(parts)
    job.logs = job.logs or logs
    if parts or logs:
        declared = [world_size, *(_stated_count(part.content, "world_size") for part in parts)]
        declared += map(int, _WORLD_SIZE.findall(os.path.basename(pattern)))
        if pattern != _NAMED_BY_USER:  # who may name only some
            declared.append(mesh_size(part.content for part in parts))
        written = {each.label for each in parts or logs}
        present = [rank for rank in paths if f"rank {rank}" in written]
        _add_missing_ranks(job, present, next(filter(None, declared), 0), pattern)


def _add_missing_ranks(job: Job, present: Sequence[int], size: int, pattern: str) -> None:
    if absent := ranks.absent_ranks({(rank,) for rank in present}, [size]):
        folder, name = os.path.split(pattern)
        names = [name.replace("*", str(rank)) for (rank,) in absent]
        job.absences.append(
            ranks.missing_files_defect(folder, names, f"from a job of {len(present) + len(absent):,} ranks")
        )


def _load_part(label: str, path: str) -> Part:
    return _describe_part(label, path, load_part(path, load_checkpoint))


def _describe_part(label: str, path: str, content: Checkpoint) -> Part:
    """Returns a part with the step, the stage and the tensor-parallel rank that its contents or its name give."""
    name = os.path.basename(path)
    axes = {axis or other: int(number) for axis, other, number in _AXIS.findall(name)}
    steps = [*(_stated_count(content, key) for key in STEP_KEYS), labelled_step(path)]
    step = next((step for step in steps if step is not None), None)
    tensor_rank = next((axes[axis] for axis in ("tp", "mp", "model") if axis in axes), None)
    stage = "" if "zero_" in name else str(axes.get("pp", ""))  # DeepSpeed's pp counts partitions
    return Part(label, path, content, step=step, stage=stage, slice=tensor_rank, is_model=not NOT_A_MODEL.search(name))


def _stated_count(content: Checkpoint, key: str) -> int | None:
    """Returns the count that a file states under a key, in its tree or its metadata."""
    value: Tree = content.tree.get(key) if isinstance(content.tree, dict) else content.metadata.get(key)
    is_count = type(value) is int or (isinstance(value, str) and re.fullmatch(r"[0-9]{1,15}", value))
    return int(value) if is_count and 0 <= int(value) < 2**53 else None


def _add_deepspeed(job: Job, folder: str) -> None:
    contents, absences = deepspeed.load_unjoined(folder)
    parts = [
        _describe_part(name.removesuffix(".pt"), os.path.join(folder, name), each) for name, each in contents.items()
    ]
    for part in parts:
        if layer := re.match(r"layer_[0-9]+(_expert_[0-9]+)?", part.label):  # names start afresh in each layer's file
            part.stage = layer[0]
            part.content.tensors = [structs.replace(t, name=f"{layer[0]}.{t.name}") for t in part.content.tensors]
    job.saves.append(parts)
    job.is_by_file = True
    job.absences += absences


def _add_megatron(job: Job, folder: str) -> None:
    whole = megatron.load(folder)
    parts: dict[str, Part] = {}
    for name, tree in whole.tree.items():
        tensor_rank, _, stage = name.removeprefix("mp_rank_").partition("_")
        content = Checkpoint(tree=tree)
        step = _stated_count(content, "iteration")
        parts[name] = Part(name, os.path.join(folder, name), content, step=step, stage=stage, slice=int(tensor_rank))
    for kind in ("tensors", "other_tensors", "other_weights"):
        for tensor in getattr(whole, kind):
            name, _, rest = tensor.name.partition("/")
            if name in parts:
                getattr(parts[name].content, kind).append(structs.replace(tensor, name=rest))
    if parts:
        next(iter(parts.values())).content.files = whole.files
    job.saves.append(list(parts.values()))
    job.absences += whole.defects


def _add_recording(job: Job, folder: str, world_size: int | None) -> None:
    recorded = open_recording(folder).ranks
    by_step: dict[int, list[Part]] = defaultdict(list)
    for each in recorded:
        job.logs.append(RankLog(f"rank {each.rank}", each.metrics, each.first_fault))
        for dump in each.dumps("weights"):
            by_step[dump.step].append(structs.replace(_load_part(f"rank {each.rank}", dump.path), step=dump.step))
    job.saves += by_step.values()
    size = world_size or max((each.attempts[-1].facts.world_size for each in recorded if each.attempts), default=0)
    _add_missing_ranks(job, [each.rank for each in recorded], size, os.path.join(folder, "rank-*"))
