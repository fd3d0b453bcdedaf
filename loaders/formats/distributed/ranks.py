"""What the distributed formats share: adding each rank's file, and finding the ranks that are missing."""

import os
import re
from collections.abc import Collection, Iterable, Sequence
from itertools import islice, product

from msgspec import structs

from tfdebug.loaders import limits
from tfdebug.loaders.errors import DefectKind, TfdebugError
from tfdebug.loaders.io import fs
from tfdebug.loaders.tensors.checkpoint import Checkpoint, Defect, SavedOptimizer
from tfdebug.loaders.tensors.tensor import Tensor

MAX_RANKS = 2**18
"""The limit on a job's ranks. The largest runs have about 100,000."""

Rank = tuple[int, ...]
"""A place along each axis of parallelism."""

EXTRA_STATE = re.compile(r"(^|\.)_extra_state\b")
"""Matches a module's own serialised state, which Transformer Engine stores as a tensor of bytes."""
MASTER_WEIGHTS = re.compile(r"\.(fp32_from_fp16(_params)?|fp32_param|state\.param)\.")
"""Matches the float32 copy of the weights that Megatron keeps in its optimizer, and resumes from."""


def add_rank(whole: Checkpoint, part: Checkpoint, prefix: str) -> None:
    """Adds a rank's tensors, unjoined, under names that start with `prefix`."""

    def renamed(tensors: list[Tensor]) -> list[Tensor]:
        return [structs.replace(tensor, name=prefix + tensor.name) for tensor in tensors]

    key = part.optimizer and part.optimizer.key
    whole.tensors += renamed(part.tensors)
    whole.absorb(
        structs.replace(
            part,
            other_tensors=renamed(part.other_tensors),
            other_weights=renamed(part.other_weights),
            optimizer=SavedOptimizer(prefix + key) if key else part.optimizer,
            defects=[structs.replace(d, tensors=tuple(prefix + name for name in d.tensors)) for d in part.defects],
        )
    )
    if len(whole.tensors) > limits.MAX_TENSORS:
        raise TfdebugError(f"{part.tensors[0].path}: past the limit of {limits.MAX_TENSORS:,} tensors per model")


def without_repeated_notes(defects: Iterable[Defect]) -> list[Defect]:
    """Merges the defects that name the same unknown classes, as every rank's pickle does."""
    kept: dict[object, Defect] = {}
    for place, defect in enumerate(defects):
        key = defect.detail.partition(": ")[2] if defect.kind is DefectKind.UNKNOWN_GLOBALS else place
        kept[key] = structs.replace(kept[key], paths=kept[key].paths + defect.paths) if key in kept else defect
    return list(kept.values())


def absent_ranks(present: Collection[Rank], declared: Sequence[object] = ()) -> list[Rank]:
    """Returns the holes in a grid of ranks.

    Only a size that a file declares for an axis can show that its last ranks are absent.
    """
    sizes = [max(axis) + 1 for axis in zip(*present, strict=True)]
    for axis, size in enumerate(declared[: len(sizes)]):
        sizes[axis] = max(sizes[axis], size) if type(size) is int else sizes[axis]
    grid = product(*(range(min(size, MAX_RANKS)) for size in sizes))
    return [rank for rank in islice(grid, MAX_RANKS) if rank not in present] if present else []


def missing_files_defect(folder: str, absent: Sequence[str], why: str, lost: Iterable[str] = ()) -> Defect:
    """Returns the defect for files that are missing from a folder, with the tensors that are `lost` with them."""
    shown = ", ".join(absent[:3]) + (f" and {len(absent) - 3:,} more" if len(absent) > 3 else "")
    detail = f"{shown} {'is' if len(absent) == 1 else 'are'} missing, {why}"
    return Defect(DefectKind.MISSING_SHARD, tuple(os.path.join(folder, name) for name in absent), detail, tuple(lost))


def follow_pointer(folder: str, pointer: str, name: str) -> str | Checkpoint:
    """Returns the subfolder that a pointer file names, or else a checkpoint whose defect says what is wrong."""
    if name in ("", ".", "..") or "/" in name or not name.isprintable():
        detail = f"{pointer} is damaged: {name[:60]!r} is not the name of a folder beside it"
        return Checkpoint(defects=[Defect(DefectKind.MALFORMED, (os.path.join(folder, pointer),), detail)])
    if not fs.is_folder(subfolder := os.path.join(folder, name)):
        return Checkpoint(defects=[missing_files_defect(folder, [name], f"though {pointer} names it")])
    return subfolder
