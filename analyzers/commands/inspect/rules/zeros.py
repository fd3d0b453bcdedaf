"""Rules on zeros where weights should be."""

from collections import Counter
from collections.abc import Iterator
from typing import Annotated

import numpy as np

from tfdebug.analyzers.commands.inspect.rules.codes import with_wiped_codes
from tfdebug.analyzers.commands.inspect.rules.slices import slices_apart
from tfdebug.analyzers.common.measured_model import MeasuredModel, needs_values
from tfdebug.analyzers.common.training_state import SPARSE
from tfdebug.analyzers.compute.measure.tasks import row_width
from tfdebug.analyzers.core.fixes import Restore
from tfdebug.analyzers.core.rule import Hit, RunTraits, Stage, rule
from tfdebug.analyzers.core.wording import byte_size, counted
from tfdebug.analyzers.model.anatomy import Group
from tfdebug.analyzers.model.roles import MATRICES, Role, is_parameter, sibling

_REPLACE = "Download or save the file again. If it has a checksum, `tfdebug inspect --verify` tests it."
_CORRUPT = f"The file is corrupt, or the weight was never gathered or loaded. {_REPLACE}"

_FEW_ROWS = 16
"""The number of rows under which a table (token types, a mask token) is often never trained."""

_NEARLY_ALL = 0.97
"""The share of zeros in its peers from which pruning by one threshold for the whole model can empty a matrix."""


@rule(
    "error",
    "info",
    needs=[needs_values],
    unless=["bad-scale", "stale-ema"],
    in_run=RunTraits(stage=Stage.CONSEQUENCE, normal="at step 0"),
    fix="donor",
)
def zero_tensor(model: MeasuredModel) -> Iterator[Hit]:
    """A weight is all zeros.

    A corrupt download of the right length looks like this, and so does a parameter that was never gathered or loaded.
    Biases and small embedding tables may be zero. Some layers start at zero on purpose, so a layer that is zero in
    every block is only a note if its bias is zero too, or if the model is freshly initialised or pruned.

    Layers or experts that are stacked in one tensor are checked one by one, and named with an index, as in
    `linear_fc1.weight[3]`. A waiver may give either name. A quantized weight counts as zero if all its stored codes
    are, whatever they decode to.

    Remedy: download or save the file again.

    Fix: `--from` takes the tensor, or the one layer or expert of it, from another checkpoint.
    """
    stats = model.stats
    is_zero = (stats["count"] > 1) & (stats["zeros"] == stats["count"])
    matrices = model.where(stats["count"] > 1, Role.MATRIX)
    mostly_wiped = 2 * np.count_nonzero(is_zero[matrices]) > len(matrices)
    suspects = model.where(is_zero, *MATRICES, Role.NORM_GAIN, Role.ADAPTER_A, Role.RUNNING_VARIANCE)
    for group, members in model.anatomy.by_group(suspects):
        peers = [index for index in group.members if model.measurements.measured[index] and not is_zero[index]]
        by_design = _zero_by_design(model, group, members, peers) if not mostly_wiped else set()
        for index in members:
            tensor = model.tensors[index]
            if group.role is Role.EMBEDDING and tensor.count < _FEW_ROWS * tensor.shape[-1]:
                continue
            if index in by_design:
                advice = "That is normal at step 0. After training, check that gradients reach it."
                message = f"{tensor.name} is all zeros, probably from initialisation or pruning."
                yield model.hit(index, message, advice, severity="info", plural="tensors appear to be zero on purpose")
            else:
                contrast = f", unlike {counted(len(peers), 'peer')}" if peers else ""
                message = f"{tensor.name} is zero in all {tensor.count:,} values{contrast}."
                yield model.hit(index, message, _CORRUPT, plural="tensors are all zeros", fix=Restore())
    for each in slices_apart(model, lambda share: share == 0):
        if each.stats["zeros"] == each.stats["count"]:
            message = (
                f"{each.tensor.name} is zero in all {each.tensor.count:,} values, unlike {counted(each.peers, 'peer')}."
            )
            yield model.hit([each.tensor], message, _CORRUPT, plural="tensors are all zeros", fix=Restore())
    for index in with_wiped_codes(model):
        message = f"{model.tensors[index].name} has the quantized code 0 for all {model.tensors[index].count:,} values."
        yield model.hit(index, message, _CORRUPT, plural="tensors are all zeros", fix=Restore())


def _zero_by_design(model: MeasuredModel, group: Group, zeroed: list[int], live_peers: list[int]) -> set[int]:
    """Returns those of a group's zero tensors that an initialiser or pruning explains."""
    condition, stats = model.condition(group.component), model.stats
    if model.anatomy.is_token_table(zeroed[0]) or group.role is Role.RUNNING_VARIANCE:
        return set()
    if group.role is Role.NORM_GAIN:
        all_at_init = len(condition.gains_at_init) == len(condition.gains)
        explained = condition.is_fresh or (not live_peers and (len(group.members) > 1 or all_at_init))
        return set(zeroed) if explained else set()
    if condition.is_pruned and np.all(stats["zeros"][live_peers] >= _NEARLY_ALL * stats["count"][live_peers]):
        return set(zeroed)
    if condition.is_fresh:  # a head's last layer starts at zero, and the wider ones in its list do not
        live_shapes = {model.tensors[index].shape for index in live_peers}
        return {index for index in zeroed if model.tensors[index].shape not in live_shapes}
    if live_peers:
        return set()
    if group.role is Role.EMBEDDING and len(zeroed) > 1 and not is_parameter(group.pattern):
        return set(zeroed)  # codebooks are buffers that the first batch fills
    return {index for index in zeroed if _has_zero_bias(model, index)}


def _has_zero_bias(model: MeasuredModel, index: int) -> bool:
    bias = model.anatomy.index_of.get(sibling(model.tensors[index].name, "bias"))
    return bias is not None and bool(0 < model.stats["zeros"][bias] == model.stats["count"][bias])


@rule(
    "warning",
    needs=[needs_values],
    unless=["bad-scale", "non-finite", "zero-tensor"],
    in_run=RunTraits(stage=Stage.CONSEQUENCE, normal="at step 0"),
    fix="donor",
)
def zero_run(
    model: MeasuredModel,
    *,
    kib: Annotated[float, "The shortest run, in KiB. Good dense matrices have runs of a few bytes."] = 16,
) -> Iterator[Hit]:
    """A long stretch of a matrix is zero bytes.

    An interrupted or corrupt write leaves holes that can begin and end anywhere. Pruning is not reported: it leaves
    zeros all over a matrix, or removes whole rows from several matrices. Nor are padding rows in an embedding, or runs
    of under 2,048 elements.

    Remedy: download or save the file again.

    Fix: `--from` takes the tensor from another checkpoint.
    """
    stats = model.stats
    suspects = model.where((stats["zero_run"] > 0) & (stats["zeros"] < stats["count"]), *MATRICES)
    thinned = _thinned_matrices(model) if suspects else Counter()
    for index in suspects:
        tensor = model.tensors[index]
        start, length = int(stats["zero_run_at"][index]), int(stats["zero_run"][index])
        size = length * tensor.dtype.bits // 8
        if size >= kib * 1024 and not _is_pruning_or_padding(model, index, start, length, thinned):
            first, last = model.position(index, start), model.position(index, start + length - 1)
            yield model.hit(
                index,
                f"{tensor.name} has {length:,} zeros in a row ({byte_size(size)}), from {first} to {last}.",
                f"This looks like a hole left by an interrupted or corrupt write. {_REPLACE}",
                evidence={"elements": length, "bytes": size, "first_index": first, "last_index": last},
                plural="tensors have long runs of zeros",
                fix=Restore(),
            )


def _thinned_matrices(model: MeasuredModel) -> Counter[object]:
    """Counts, for each pattern and each block, the matrices that have dead rows or columns."""
    anatomy = model.anatomy
    indices = model.where(model.stats["rows"]["dead"] + model.stats["columns"]["dead"] > 0, Role.MATRIX)
    return Counter(key for index in indices for key in (anatomy.group_of(index).pattern, anatomy.numbers[index]))


def _is_pruning_or_padding(model: MeasuredModel, index: int, start: int, length: int, thinned: Counter[object]) -> bool:
    """Returns whether a run of zeros is what pruning or padding would leave."""
    stats, group = model.stats[index], model.anatomy.group_of(index)
    elsewhere = stats["zeros"] - length
    rest_is_sparse = elsewhere >= SPARSE * (stats["count"] - length)
    if rest_is_sparse and (elsewhere > 3 * length or model.condition(group.component).is_pruned):
        return True
    width = row_width(model.tensors[index].shape)
    if not width or start % width or length % width:
        return False  # pruning and padding take whole rows
    if group.role is not Role.MATRIX or stats["rows"]["dead"] > length // width:
        return True
    return thinned[model.anatomy.group_of(index).pattern] > 1 or thinned[model.anatomy.numbers[index]] > 1
