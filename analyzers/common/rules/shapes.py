"""Rules on shapes, from the headers alone."""

import re
from collections import defaultdict
from collections.abc import Iterator
from math import prod

from tfdebug.analyzers.common.measured_model import MeasuredModel, needs_unpartitioned
from tfdebug.analyzers.core.fixes import Restore
from tfdebug.analyzers.core.rule import Hit, RunTraits, rule
from tfdebug.analyzers.core.statistics import MIN_PEERS
from tfdebug.analyzers.core.wording import listed, numbered
from tfdebug.analyzers.model.adapters import has_own_ranks
from tfdebug.analyzers.model.anatomy import Anatomy
from tfdebug.analyzers.model.architectures.fit import Fit
from tfdebug.analyzers.model.config import ModelConfig
from tfdebug.analyzers.model.roles import (
    ADAPTER_FACTORS,
    LEARNED,
    MATRICES,
    Role,
    is_parameter,
    module_of,
    names_a_linear_layer,
    sibling,
)
from tfdebug.loaders.tensors.checkpoint import Component
from tfdebug.loaders.tensors.tensor import Shape

_SLICE_ADVICE = "This looks like one rank's slice. Merge the sharded checkpoint, or save a full state dict."


@rule("error", needs=[needs_unpartitioned], in_run=RunTraits(spoils="damaged"), fix="donor")
def empty_tensor(model: MeasuredModel) -> Iterator[Hit]:
    """A weight has no elements, or is a placeholder of shape [1].

    ZeRO-3 and FSDP keep such placeholders on each rank, and a save that does not gather writes them out. Files that
    are named as one rank's part are left alone.

    Remedy: rebuild the weights from the sharded checkpoint (`tfdebug export` joins it), and gather when saving.

    Fix: `--from` takes them from another checkpoint, which may be the sharded one.
    """
    tensors = model.tensors
    suspects = [index for index, tensor in enumerate(tensors) if 0 in tensor.shape or tensor.shape == (1,)]
    placeholders = sum(tensors[index].shape == (1,) and tensors[index].name.endswith("weight") for index in suspects)
    all_placeholders = placeholders > max(MIN_PEERS, len(tensors) // 4)
    for index in suspects:
        tensor, group = tensors[index], model.anatomy.group_of(index)
        if len(tensor.shape) == 2 and has_own_ranks(group.component):
            continue  # training may prune a module to rank 0
        pattern = group.pattern
        usual = model.anatomy.usual_shape(pattern)
        has_real_peers = len(usual) > 1 and 0 not in usual and _is_within_a_block(pattern)
        is_placeholder = all_placeholders or 0 in tensor.shape or model.anatomy.is_token_table(index)
        if has_real_peers or (is_placeholder and is_parameter(pattern)):
            contrast = f", but its peers have {list(usual)}" if has_real_peers else ""
            yield model.hit(
                index,
                f"{tensor.name} has shape {list(tensor.shape)}{contrast}.",
                "ZeRO-3 or FSDP placeholders were saved in place of the weights. Rebuild the model from the sharded "
                "checkpoint with `tfdebug export`. Do not load this one with ignore_mismatched_sizes.",
                plural="tensors are empty placeholders",
                fix=Restore(),
            )


def _is_within_a_block(pattern: str) -> bool:
    """Whether the pattern lies in a module of a block. In a flat list, `3.weight` and `4.weight` may differ."""
    return "*" in pattern and len(re.findall(r"[./]", pattern.rpartition("*")[2])) > 1


@rule("error", needs=[needs_unpartitioned], unless=["empty-tensor"])
def shape_mismatch(model: MeasuredModel) -> Iterator[Hit]:
    """A tensor's shape does not fit its role, its peers or the config.

    This finds a matrix that was saved flat, one block whose tensor alone differs from all the others, a layer with
    fewer rows than its bias, a norm with a fraction of the model's width, and a config for another model. Blocks that
    differ as a whole (pruned heads, a first or last stage) are left alone, unless a known architecture rules them out.

    Remedy: merge the sharded checkpoint, or save a full state dict.
    """
    seen: set[str] = set()
    for component in model.anatomy.components:
        fit = model.anatomy.fit_of(component)
        hits = [hit for check in (_flattened, _odd_one_out, _against_bias) for hit in check(model, component)]
        if isinstance(fit, Fit):
            seen |= fit.verified
            hits += _odd_blocks(model, fit)
        else:
            hits += _against_width(model, component)
        for hit in hits:
            if not hit.tensors or not seen.issuperset(hit.tensors):
                seen.update(hit.tensors)
                yield hit


def _slice_hit(model: MeasuredModel, index: int, message: str) -> Hit:
    shape = list(model.tensors[index].shape)
    return model.hit(index, message, _SLICE_ADVICE, evidence={"shape": shape}, plural="tensors have the wrong shape")


def _flattened(model: MeasuredModel, component: Component) -> Iterator[Hit]:
    """Finds the matrices that were saved with one axis."""
    anatomy = model.anatomy
    config = ModelConfig(component.config)
    for group in anatomy.groups_in(component):
        first = group.members[0]
        is_table = anatomy.is_token_table(first) or group.role is Role.HEAD
        if not (is_table or group.role in (Role.NORM_GAIN, Role.VECTOR, *ADAPTER_FACTORS)):
            continue
        usual = anatomy.usual_shape(group.pattern)
        peers_are_matrices = len(usual) > 1 and _is_within_a_block(group.pattern)
        named = is_table or group.role in ADAPTER_FACTORS or names_a_linear_layer(module_of(group.pattern))
        should_be_matrix = (named and is_parameter(group.pattern)) or peers_are_matrices
        if not should_be_matrix:
            continue
        for index in group.members:
            tensor = model.tensors[index]
            if len(tensor.shape) != 1 or _bias_shape(anatomy, index) == tensor.shape:
                continue  # with a bias of its own size it is a norm, whatever its name
            whole = usual if peers_are_matrices else None
            if is_table and config.vocabulary_sizes and config.widths:
                whole = (max(config.vocabulary_sizes), max(config.widths))
            yield _slice_hit(
                model,
                index,
                f"{tensor.name} is flat, with {tensor.count:,} values{_describe_expected(tensor.count, whole)}.",
            )


def _bias_shape(anatomy: Anatomy, index: int) -> Shape | None:
    bias = anatomy.index_of.get(sibling(anatomy.tensors[index].name, "bias"))
    return None if bias is None or bias == index else anatomy.tensors[bias].shape


def _describe_expected(count: int, whole: Shape | None) -> str:
    """Describes the shape that a flat tensor should have, and the world size that its length suggests."""
    if whole is None:
        return ", but should be a matrix"
    ranks = round(prod(whole) / max(count, 1))
    return f", but should be {list(whole)}" + (f"; that suggests a world size of {ranks}" if ranks > 1 else "")


def _odd_one_out(model: MeasuredModel, component: Component) -> Iterator[Hit]:
    """Finds a tensor whose shape differs from all its peers', in a block that is otherwise like the rest."""
    anatomy = model.anatomy
    widths = ModelConfig(component.config).widths
    odd_by_block: dict[object, list[tuple[int, bool]]] = defaultdict(list)
    for group in anatomy.groups_in(component):
        if group.role in LEARNED - ADAPTER_FACTORS and len(group.members) > 1 and _is_within_a_block(group.pattern):
            usual = anatomy.usual_shape(group.pattern)
            odd = [index for index in group.members if model.tensors[index].shape != usual]
            for index in odd:
                alone = len(odd) == 1 and len(group.members) > MIN_PEERS
                at_edge = index in (group.members[0], group.members[-1])
                is_plain_layer = len(usual) <= 2 and bool(widths.intersection(usual))
                is_suspect = alone and (is_plain_layer or not at_edge)
                odd_by_block[group.stack, anatomy.numbers[index]].append((index, is_suspect))
    for (index, is_suspect), *others in odd_by_block.values():
        if is_suspect and not others:
            tensor = model.tensors[index]
            usual = anatomy.usual_shape(anatomy.group_of(index).pattern)
            message = f"{tensor.name} has shape {list(tensor.shape)}, but all its peers have {list(usual)}."
            if tensor.shape == usual[::-1]:
                yield model.hit(
                    index,
                    message,
                    "The tensor was saved transposed. Check the conversion.",
                    plural="tensors are transposed",
                )
            else:
                yield _slice_hit(model, index, message)


def _odd_blocks(model: MeasuredModel, fit: Fit) -> Iterator[Hit]:
    """Finds the tensors that do not fit a known architecture, although the same part of other blocks does."""
    if odd := [each for each in fit.shapes if each.is_odd]:
        blocks = sorted({each.placed.block or 0 for each in odd})
        yield model.hit(
            [each.placed.index for each in odd],
            f"In {numbered('block', blocks)}, {fit.describe(odd[0])}. The other blocks fit the config.",
            "A loader refuses these shapes. The blocks come from another model, or were pruned or saved in slices.",
        )


def _against_bias(model: MeasuredModel, component: Component) -> Iterator[Hit]:
    """Finds the matrices whose rows do not fit their own bias.

    Where stages differ in width, peers prove nothing alone.
    """
    anatomy = model.anatomy
    for group in anatomy.groups_in(component):
        if group.role is not Role.MATRIX or len(shapes := anatomy.shape_counts(group.pattern)) == 1:
            continue
        if not is_parameter(group.pattern):
            continue
        for index in group.members:
            tensor = model.tensors[index]
            bias = _bias_shape(anatomy, index)
            if bias and len(bias) == 1 and bias[0] not in tensor.shape and (*bias, *tensor.shape[1:]) in shapes:
                message = f"{tensor.name} has shape {list(tensor.shape)}, but its bias has {bias[0]:,} values."
                yield _slice_hit(model, index, message)


def _against_width(model: MeasuredModel, component: Component) -> Iterator[Hit]:
    """Finds a config whose width no tensor has, and the norms that have a fraction of that width."""
    anatomy = model.anatomy
    config = ModelConfig(component.config)
    if not config.widths or not anatomy.vocabulary_of(component):
        return
    groups = list(anatomy.groups_in(component))
    sizes = anatomy.sizes_in(group for group in groups if group.role in MATRICES or group.role is Role.QUANTIZED)
    if sizes and not config.widths & anatomy.sizes_in(groups):
        yield Hit(
            message=f"The config gives a width of {listed(sorted(config.widths))}, which no tensor has.",
            advice="The config belongs to another model, or every tensor is one rank's slice. Restore the right files.",
        )
        return
    head_sizes = {size // heads for size in sizes | config.widths for heads in config.head_counts}
    explained = sizes | head_sizes | config.all_integers
    for group in groups:
        if group.role is not Role.NORM_GAIN:
            continue
        for index in group.members:
            size = model.tensors[index].count
            if size < 2 or size in explained:
                continue
            if width := next((width for width in sorted(config.widths) if width % size == 0), None):
                share = f"1/{width // size} of the config's width ({width:,})"
                yield _slice_hit(model, index, f"{model.tensors[index].name} has {size:,} values, {share}.")
