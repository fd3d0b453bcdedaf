"""Loads Megatron-LM's folder for each rank. It does not record how a tensor was sliced, so ranks are not joined."""

import os
import re

from msgspec import structs

from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.formats.distributed import dcp, ranks
from tfdebug.loaders.formats.json_files import read_pointer
from tfdebug.loaders.formats.registry import load_part
from tfdebug.loaders.io.fs import list_folder
from tfdebug.loaders.tensors.checkpoint import Checkpoint
from tfdebug.loaders.tensors.nested import Tree

_POINTER = "latest_checkpointed_iteration.txt"
_RANK_FOLDER = re.compile(r"mp_rank_([0-9]{1,6}(?:_[0-9]{1,6}){0,2})")
_MODEL_FILES = ("model_optim_rng.pt", "model_rng.pt", "model_weights.ckpt")
_OPTIMIZER_FILES = ("distrib_optim.pt", "optim.pt")


def load(folder: str) -> Checkpoint:
    names = list_folder(folder)
    if _POINTER in names and not any(map(_RANK_FOLDER.fullmatch, names)):
        word = read_pointer(os.path.join(folder, _POINTER))
        name = f"iter_{word:0>7}" if word.isdigit() else word
        if isinstance(target := ranks.follow_pointer(folder, _POINTER, name), Checkpoint):
            return target
        folder, names = target, list_folder(target)
    if any(name == dcp.METADATA or name.endswith(".distcp") for name in names):
        return dcp.load(folder)
    numbered = {tuple(map(int, found[1].split("_"))): name for name in names if (found := _RANK_FOLDER.fullmatch(name))}
    if not numbered:
        raise TfdebugError(f"{folder}: holds neither Megatron's rank folders nor a torch_dist checkpoint")
    return _load_ranks(folder, dict(sorted(numbered.items())))


def _load_ranks(folder: str, numbered: dict[ranks.Rank, str]) -> Checkpoint:
    whole = Checkpoint(is_partition=True, tree={})
    absent, with_model = [], set()
    for rank, name in numbered.items():
        present = list_folder(os.path.join(folder, name))
        model_file = next((file for file in _MODEL_FILES if file in present), None)
        if model_file:
            part = load_part(os.path.join(folder, name, model_file))
            part.move_to_other_tensors([tensor for tensor in part.tensors if ranks.EXTRA_STATE.search(tensor.name)])
            part.other_weights += [tensor for tensor in part.other_tensors if ranks.MASTER_WEIGHTS.search(tensor.name)]
            _add(whole, part, name, f"{name}/")
            whole.tree[name] = part.tree
        for file in (file for file in _OPTIMIZER_FILES if file in present):
            part = load_part(os.path.join(folder, name, file))
            part.move_to_other_tensors(part.tensors)
            _add(whole, part, name, f"{name}/{file.removesuffix('.pt')}/")
        if model_file or "optim.pt" not in present:  # each data-parallel optimizer once had its own folder
            with_model.add(rank)
            if not model_file:
                absent.append(f"{name}/{_MODEL_FILES[0]}")
    arguments: Tree = next(
        (tree["args"] for tree in whole.tree.values() if isinstance(tree, dict) and "args" in tree), {}
    )
    absent += _absent_folders(with_model, arguments if isinstance(arguments, dict) else {})
    if absent:
        whole.defects.append(ranks.missing_files_defect(folder, absent, "judging by the number of ranks"))
    whole.defects = ranks.without_repeated_notes(whole.defects)
    return whole


def _add(whole: Checkpoint, part: Checkpoint, folder_name: str, prefix: str) -> None:
    """Adds a rank's file to the whole. Its defects name its folder, since every rank's file has the same name."""
    part.defects = [structs.replace(defect, detail=f"in {folder_name}/, {defect.detail}") for defect in part.defects]
    ranks.add_rank(whole, part, prefix)


def _absent_folders(present: set[ranks.Rank], arguments: dict[str, Tree]) -> list[str]:
    """Returns the names of the rank folders that are missing.

    A name gives the tensor rank, then the pipeline stage if there are several, then likewise the expert rank.
    """
    tensor, pipeline, expert = (
        arguments.get(f"{axis}_model_parallel_size") for axis in ("tensor", "pipeline", "expert")
    )
    declared = [tensor, *(size for size in (pipeline, expert) if type(size) is int and size > 1)]
    absent = []
    for axes in {len(rank) for rank in present}:
        grid = {rank for rank in present if len(rank) == axes}
        holes = ranks.absent_ranks(grid, declared if len(declared) == axes else ())
        if axes == 3 or (type(expert) is int and expert > 1):
            # Experts can be sliced apart from the other layers, so that not every pairing of the two has a folder.
            layers, experts = {rank[:-1] for rank in grid}, {rank[1:] for rank in grid}
            holes = [rank for rank in holes if rank[:-1] not in layers or rank[1:] not in experts]
        absent += [f"mp_rank_{first:02}" + "".join(f"_{each:03}" for each in rest) for first, *rest in holes]
    return absent
