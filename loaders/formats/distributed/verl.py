"""Finds the model within what verl saves: `global_step_N/actor/`, beside the critic and the data loader's state."""

import os

from tfdebug.loaders.formats.distributed import ranks
from tfdebug.loaders.formats.json_files import read_pointer
from tfdebug.loaders.io import fs
from tfdebug.loaders.tensors.checkpoint import Checkpoint

_POINTER = "latest_checkpointed_iteration.txt"
ROLES = ("actor", "critic")
"""The folders of a step that hold a model each. The first is the one that is trained to be used."""


def step_folder(step: str) -> str:
    return f"global_step_{step}"


def model_folder(folder: str) -> str | Checkpoint:
    """Returns the folder of the model's rank files, from a run's folder, a step's or that one itself.

    If the run's pointer leads nowhere, it returns a checkpoint whose defect says so.
    """
    if fs.is_file(pointer := os.path.join(folder, _POINTER)):
        target = ranks.follow_pointer(folder, _POINTER, step_folder(read_pointer(pointer)))
        if isinstance(target, Checkpoint):
            return target
        folder = target
    return actor if fs.is_folder(actor := os.path.join(folder, ROLES[0])) else folder
