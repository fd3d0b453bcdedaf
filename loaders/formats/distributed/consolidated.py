"""Loads Meta's model-parallel checkpoints, unjoined: `consolidated.00.pth` and on, a file for each rank."""

import os
import re

from tfdebug.loaders.formats.distributed.ranks import (
    absent_ranks,
    add_rank,
    missing_files_defect,
    without_repeated_notes,
)
from tfdebug.loaders.formats.registry import load_part
from tfdebug.loaders.io.fs import list_folder
from tfdebug.loaders.tensors.checkpoint import Checkpoint

_RANK = re.compile(r"consolidated\.([0-9]{2})\.pth")


def load(folder: str) -> Checkpoint:
    names = {(int(found[1]),): name for name in list_folder(folder) if (found := _RANK.fullmatch(name))}
    whole = Checkpoint(is_partition=True)
    for (rank,), name in names.items():
        add_rank(whole, load_part(os.path.join(folder, name)), f"rank_{rank:02}/")
    if absent := [f"consolidated.{rank:02}.pth" for (rank,) in absent_ranks(names)]:
        whole.defects.append(missing_files_defect(folder, absent, "though a later rank is there"))
    whole.defects = without_repeated_notes(whole.defects)
    return whole
