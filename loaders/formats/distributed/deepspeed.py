"""Loads a DeepSpeed checkpoint: finds which ranks' files there are, and joins them where that is possible."""

import os
import re

from msgspec import Struct, structs

from tfdebug.loaders.errors import DefectKind, TfdebugError
from tfdebug.loaders.formats.distributed import ranks, universal
from tfdebug.loaders.formats.distributed.partitions import PartitionError
from tfdebug.loaders.formats.distributed.zero import MASTER_KEYS, ZeroCheckpoint
from tfdebug.loaders.formats.json_files import read_pointer
from tfdebug.loaders.formats.registry import load_part
from tfdebug.loaders.io import fs
from tfdebug.loaders.io.fs import list_folder
from tfdebug.loaders.tensors.checkpoint import Checkpoint, Defect
from tfdebug.loaders.tensors.learned import floating
from tfdebug.loaders.tensors.nested import Tree, select_model
from tfdebug.loaders.tensors.tensor import DAMAGED

_POINTERS = ("latest", "latest_universal")
_STATES = re.compile(r".*[_-](model|optim)_states\.pt")
_NUMBERED = re.compile(
    r"(bf16_)?(zero_pp_rank_(?P<data>[0-9]{1,6})_?)?mp_rank_(?P<model>[0-9]{1,6})_(model|optim)_states\.pt"
)
_EXPERT_KEYS = ("ds_autoep_layers", "autoep_layers", "ds_zero_partition_groups")
_OFFLOAD_FOLDER = "offloaded_tensors"


class _File(Struct):
    name: str
    content: Checkpoint
    is_optimizer: bool
    rank: tuple[int, int] | None
    """Its data-parallel and model-parallel ranks. None for a file of pipeline layers or of experts."""

    @property
    def state(self) -> dict[str, Tree]:
        """The model's or the optimizer's state that it holds. Empty if the file is damaged."""
        tree = self.content.tree
        tree = tree.get("optimizer_state_dict") if self.is_optimizer and isinstance(tree, dict) else tree
        return tree if isinstance(tree, dict) else {}

    @property
    def partition_counts(self) -> set[int]:
        """The numbers of partitions that it declares. Groups of experts have other counts than the rest."""
        counts = self.state.get("partition_count")
        return {count for count in (counts if isinstance(counts, list) else [counts]) if type(count) is int}


def load(folder: str) -> Checkpoint:
    names = list_folder(folder)
    if not any(map(_STATES.fullmatch, names)):
        name = next((name for name in _POINTERS if name in names), _POINTERS[0])
        if not fs.is_file(pointer := os.path.join(folder, name)):
            raise TfdebugError(f"{folder}: holds no weights; name a folder that does, such as {pointer}")
        if isinstance(target := ranks.follow_pointer(folder, name, read_pointer(pointer)), Checkpoint):
            return target
        folder, names = target, list_folder(target)
    files = [_read(folder, name) for name in names if _STATES.fullmatch(name)]
    if not files:
        raise TfdebugError(f"{folder}: holds no DeepSpeed checkpoint files; name it directly if it holds other weights")
    files.sort(key=lambda file: (file.is_optimizer, file.rank or ()))
    if fs.is_folder(os.path.join(folder, universal.FOLDER)) and not any(file.is_optimizer for file in files):
        checkpoint = _universal(folder, files)
    else:
        checkpoint = _joined(folder, files, is_offloaded=_OFFLOAD_FOLDER in names) or _file_by_file(files)
        checkpoint.defects += _missing_files(folder, files)
    checkpoint.defects = ranks.without_repeated_notes(checkpoint.defects)
    lossy = [place for place, defect in enumerate(checkpoint.defects) if defect.kind.may_lose_tensors]
    if len(lossy) == 1:
        lost = tuple(tensor.name for tensor in checkpoint.tensors if tensor.unreadable == DAMAGED)
        checkpoint.defects[lossy[0]] = structs.replace(checkpoint.defects[lossy[0]], tensors=lost)
    return checkpoint


def load_unjoined(folder: str) -> tuple[dict[str, Checkpoint], list[Defect]]:
    """Returns each file by its name, unjoined, and a defect for the files that are missing."""
    files = [_read(folder, name) for name in list_folder(folder) if _STATES.fullmatch(name)]
    has_optimizers = not fs.is_folder(os.path.join(folder, universal.FOLDER))
    absences = _missing_files(folder, files, has_optimizers=has_optimizers) if files else []
    return {file.name: file.content for file in files}, absences


def _read(folder: str, name: str) -> _File:
    found = _NUMBERED.fullmatch(name)
    rank = (int(found["data"] or 0), int(found["model"])) if found else None
    return _File(name, load_part(os.path.join(folder, name)), is_optimizer=name.endswith("optim_states.pt"), rank=rank)


def _data_ranks(files: list[_File]) -> int:
    """Returns how many data-parallel ranks saved, by what the files declare, or 0 if none declares it."""
    declared = [max(file.partition_counts, default=0) for file in files if file.is_optimizer]
    declared += [file.state.get("dp_world_size", 0) for file in files]
    return next((count for count in declared if type(count) is int and 0 < count <= ranks.MAX_RANKS), 0)


def _joined(folder: str, files: list[_File], *, is_offloaded: bool) -> Checkpoint | None:
    """Joins the ranks' files into one model. Returns None for a layout that is not plain data parallelism."""
    count = _data_ranks(files)
    sound = [file for file in files if file.state]
    models = {file.rank[0]: file for file in sound if file.rank and not file.is_optimizer}
    optimizers = {file.rank[0]: file for file in sound if file.rank and file.is_optimizer}
    if not models or not all(map(_is_data_parallel, files)) or len(models) + len(optimizers) < len(sound):
        return None
    model = models[min(models)]
    is_stage_3 = model.name.startswith("zero_")
    if not is_stage_3 and (not model.state.get("param_shapes") or not optimizers):  # its own file has all the weights
        checkpoint = structs.replace(model.content, is_partition=False)
        for file in files:
            if file is not model:
                file.content.move_to_other_tensors(file.content.tensors)
                ranks.add_rank(checkpoint, structs.replace(file.content, is_partition=False), _prefix(file))
        return checkpoint

    strays = {rank: file for rank, file in optimizers.items() if file.partition_counts != {count}}
    if not count or max(optimizers.keys() - strays, default=0) >= count:  # replicas of the partitions, as in MiCS
        return None
    zero = ZeroCheckpoint(
        models={rank: file.state for rank, file in models.items() if rank < count},
        optimizers={rank: file.state for rank, file in optimizers.items() if rank not in strays},
        ranks=count,
        is_stage_3=is_stage_3,
        path=os.path.join(folder, model.name),
        unreadable="its values were offloaded to NVMe files, which are not read" if is_offloaded else None,
    )
    try:
        checkpoint = select_model(zero.tree(), folder)
    except (TypeError, ValueError, KeyError, IndexError, AttributeError, PartitionError):
        return None
    # Buffers and frozen weights are the model's own, and are not to be judged twice.
    untrained = {f"module.{name}" for name in set(model.state["module"]).difference(*zero.param_shapes)}
    checkpoint.other_weights = [tensor for tensor in checkpoint.other_weights if tensor.name not in untrained]
    for file in (each for each in models.values() if each is not model):  # each rank resumes from its own buffers
        copies = [structs.replace(t, name=_prefix(file) + t.name) for t in floating(file.content.tensors) if t.count]
        checkpoint.other_tensors += copies
        checkpoint.other_weights += copies
    for file in files:
        checkpoint.files += file.content.files
        checkpoint.checksums += file.content.checksums
        checkpoint.defects += [structs.replace(defect, tensors=()) for defect in file.content.defects]
    if strays:
        paths = tuple(os.path.join(folder, file.name) for file in strays.values())
        detail = f"{os.path.basename(paths[0])} does not belong with the others, which are from a run of {count} ranks"
        checkpoint.defects.append(Defect(DefectKind.MALFORMED, paths, detail))
    checkpoint.defects += [Defect(DefectKind.MALFORMED, (folder,), detail) for detail in zero.partition_errors[:1]]
    return checkpoint


def _universal(folder: str, files: list[_File]) -> Checkpoint:
    """Loads a universal checkpoint. `files` are the model's, which its converter copies from the original save."""
    models = {file.rank[0]: file.state for file in files if file.rank and file.state}
    zero = None
    if models and all(map(_is_data_parallel, files)):
        zero = ZeroCheckpoint(
            models=models,
            optimizers={},
            ranks=_data_ranks(files) or len(files),
            is_stage_3=files[0].name.startswith("zero_"),
            path=os.path.join(folder, files[0].name),
        )
    checkpoint = universal.load(folder, {_prefix(file): file.content for file in files}, zero)
    checkpoint.defects += _missing_files(folder, files, has_optimizers=False)
    return checkpoint


def _is_data_parallel(file: _File) -> bool:
    has_experts = len(file.partition_counts) > 1 or any(file.state.get(key) for key in _EXPERT_KEYS)
    return file.rank is not None and file.rank[1] == 0 and file.state.get("mp_world_size", 1) == 1 and not has_experts


def _prefix(file: _File) -> str:
    return file.name.removesuffix(".pt") + "/"


def _file_by_file(files: list[_File]) -> Checkpoint:
    """Lists the files' tensors unjoined, each under its file's name.

    The model's files give the model's tensors. So do the flat master weights in stage 3, which has no other copy.
    """
    whole = Checkpoint(is_partition=True)
    for file in files:
        part = file.content
        if file.is_optimizer:
            part.move_to_other_tensors(part.tensors)
            whole_copy, only_copy = (f"optimizer_state_dict.{key}." for key in MASTER_KEYS)
            part.tensors = [tensor for tensor in part.other_tensors if tensor.name.startswith(only_copy)]
            part.other_tensors = [tensor for tensor in part.other_tensors if not tensor.name.startswith(only_copy)]
            part.other_weights = [tensor for tensor in part.other_tensors if tensor.name.startswith(whole_copy)]
        ranks.add_rank(whole, part, _prefix(file))
    return whole


def _missing_files(folder: str, files: list[_File], *, has_optimizers: bool = True) -> list[Defect]:
    """Returns a defect that names the ranks' files that are missing, if any are."""
    models = {file.rank for file in files if file.rank and not file.is_optimizer}
    optimizers = {file.rank for file in files if file.rank and file.is_optimizer and "zero_" in file.name}
    is_stage_3 = any((f.name.startswith("zero_") and not f.is_optimizer) or MASTER_KEYS[1] in f.state for f in files)
    uses_zero = is_stage_3 or optimizers or any(file.state.get("param_shapes") for file in files)
    model_ranks = next((file.state["mp_world_size"] for file in files if "mp_world_size" in file.state), 1)
    declared = _data_ranks(files), model_ranks
    present = {(0, 0), *models, *optimizers}
    expected = sorted([*present, *ranks.absent_ranks(present, declared)])
    precision = "bf16_" if any(file.name.startswith("bf16_") for file in files) else ""
    absent = []
    for data, model in expected:
        if (data, model) not in models and (is_stage_3 or data == 0):
            prefix = f"zero_pp_rank_{data}_" if is_stage_3 else ""
            absent.append(f"{prefix}mp_rank_{model:02}_model_states.pt")
        if (data, model) not in optimizers and uses_zero and has_optimizers:
            absent.append(f"{precision}zero_pp_rank_{data}_mp_rank_{model:02}_optim_states.pt")
    return (
        [ranks.missing_files_defect(folder, absent, f"from a checkpoint saved by {len(expected):,} ranks")]
        if absent
        else []
    )
