"""Loads dumps of named tensors at steps of training: a file for each step, or a group for each in one file."""

import os
import re
from collections.abc import Mapping, Sequence

from msgspec import Struct, structs

from tfdebug.loaders.checkpoints import folders
from tfdebug.loaders.checkpoints.load import load_checkpoint, reject_optimizer_state
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.io import fs
from tfdebug.loaders.io.file_names import has_number, series_steps
from tfdebug.loaders.io.natural_order import natural_key
from tfdebug.loaders.tensors.checkpoint import Checkpoint
from tfdebug.loaders.tensors.tensor import Tensor
from tfdebug.loaders.types import Weights, label_of

_STEP_GROUP = re.compile(
    r"(?P<word>(?:global_)?(?:step|iter|iteration|epoch|batch)s?[_\-=/. ]?)?(?P<step>[0-9]{1,12})[./](?P<name>.+)",
    re.IGNORECASE,
)


class Dump(Struct):
    """Named tensors that were saved at one step."""

    label: str
    step: int | None
    tensors: list[Tensor]


def load_dumps(sources: Sequence[Weights], variant: str | None, key: str | None) -> tuple[list[Dump], list[Checkpoint]]:
    """Returns the dumps in the order of their steps, and the checkpoints that they were read from.

    If the steps of several dumps are not all known and distinct, the dumps are counted from 0 in the order given.
    """
    dumps, checkpoints = [], []
    for source in (file for each in sources for file in _expand(each)):
        checkpoint = load_checkpoint(source, variant, key)
        if checkpoint.is_empty:
            raise TfdebugError(f"{label_of(source)}: holds no tensors")
        reject_optimizer_state(checkpoint, label_of(source), "a dump")
        checkpoints.append(checkpoint)
        dumps += _split(label_of(source), checkpoint)
    without_step = [dump for dump in dumps if dump.step is None]
    for dump, step in zip(without_step, series_steps([fs.normal(dump.label) for dump in without_step]), strict=True):
        dump.step = step
    if len(dumps) > 1 and len({dump.step for dump in dumps} - {None}) < len(dumps):
        dumps = [structs.replace(dump, step=place) for place, dump in enumerate(dumps)]
    return sorted(dumps, key=lambda dump: dump.step or 0), checkpoints


def _expand(source: Weights) -> list[Weights]:
    """Returns the files of a folder that holds several numbered ones, and any other source as it is."""
    if not isinstance(source, Mapping) and fs.is_folder(source):
        files = [found.paths[0] for found in folders.find_weight_sets(os.fspath(source))]
        if len(files) > 1 and all(has_number(os.path.basename(file)) and not file.endswith(".npy") for file in files):
            return [*sorted(files, key=natural_key)]
    return [source]


def _split(label: str, checkpoint: Checkpoint) -> list[Dump]:
    """Returns the dumps in one file, with a step only where its contents state one."""
    tensors = [
        structs.replace(t, name=t.name.removesuffix(".grad")) if t.name.endswith(".grad") else t
        for t in checkpoint.tensors
    ]
    if len({tensor.name for tensor in tensors}) < len(tensors):  # weights and their gradients, side by side
        tensors = [new for new, old in zip(tensors, checkpoint.tensors, strict=True) if new is not old]
        checkpoint.move_to_other_tensors([t for t in checkpoint.tensors if not t.name.endswith(".grad")])
    if by_step := _by_step(checkpoint.wrapper, tensors):
        return [Dump(label, step, own) for step, own in by_step.items()]
    stated = checkpoint.metadata.get("step", "")
    return [Dump(label, int(stated) if re.fullmatch(r"[0-9]{1,12}", stated) else None, tensors)]


def _by_step(wrapper: str, tensors: list[Tensor]) -> dict[int, list[Tensor]]:
    """Groups tensors by the step that starts their names. Returns nothing unless every name has one.

    `step_10/fc.weight` has a step. So has `10/fc.weight`, though `10.weight` and `10/weight` are layers.
    """
    steps: dict[int, list[Tensor]] = {}
    for tensor in tensors:
        found = _STEP_GROUP.fullmatch(tensor.name) or _STEP_GROUP.fullmatch(wrapper + tensor.name)
        if not found or not (
            found["word"] or (tensor.name[len(found["step"]) :][:1] == "/" and re.search(r"[./]", found["name"]))
        ):
            return {}
        steps.setdefault(int(found["step"]), []).append(structs.replace(tensor, name=found["name"]))
    return steps
