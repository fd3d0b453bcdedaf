"""Reads the step that a checkpoint states in its contents. The step in its name is for `io.file_names`."""

import re

from tfdebug.loaders.io import fs
from tfdebug.loaders.io.sources import read_bytes
from tfdebug.loaders.tensors.checkpoint import Checkpoint
from tfdebug.loaders.tensors.nested import Tree

TRAINER_STATE = "trainer_state.json"

STEP_KEYS = ("global_step", "global_steps", "step", "iteration", "iter_num", "iter")
"""The keys under which trainers save their step, the surest first."""

_GLOBAL_STEP = re.compile(rb'"global_step"\s*:\s*(\d{1,15})')
_PEEK_BYTES = 2**16


def count_in(tree: Tree, *keys: str) -> int | None:
    """Returns the first value under these top-level keys that is a whole number, 0 or more."""
    counts = (tree.get(key) for key in keys) if isinstance(tree, dict) else ()
    return next((count for count in counts if type(count) is int and 0 <= count < 2**53), None)


def step_within(model: Checkpoint) -> int | None:
    """Returns the step from a counter beside the weights, or from a header, where kohya's scripts save it as text."""
    if (step := count_in(model.tree, *STEP_KEYS)) is not None:
        return step
    return int(text) if re.fullmatch(r"[0-9]{1,15}", text := model.metadata.get("ss_steps", "")) else None


def lightning_batches(tree: Tree) -> int | None:
    """Returns the step as Lightning's loggers count it. Its `global_step` counts the steps of every optimizer."""
    for key in ("loops", "fit_loop", "epoch_loop.state_dict"):
        tree = tree.get(key) if isinstance(tree, dict) else None
    return count_in(tree, "_batches_that_stepped")


def trainer_step(state_path: str) -> int | None:
    """Returns the step in the Trainer's state. Only its start is read, since the whole log follows."""
    file = fs.file(state_path)
    found = _GLOBAL_STEP.search(read_bytes(file, 0, min(file.size, _PEEK_BYTES)))
    return int(found[1]) if found else None
