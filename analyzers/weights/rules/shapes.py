"""Rules on shapes and names, from the headers alone."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from math import prod

from tfdebug.analyzers.anatomy import Anatomy
from tfdebug.analyzers.model_config import ModelConfig
from tfdebug.analyzers.naming import WRAPPER
from tfdebug.analyzers.roles import ADAPTER_FACTORS, LEARNED, MATRICES, Role, is_parameter, module_of, sibling
from tfdebug.analyzers.rule import Hit, rule
from tfdebug.analyzers.weights.model import FEWEST_PEERS, Model, unpartitioned
from tfdebug.analyzers.wording import counted, listed
from tfdebug.loaders.checkpoint import Component
from tfdebug.loaders.tensor import Shape

_ONE_RANK = "This looks like one rank's slice. Merge the sharded checkpoint, or save a full state dict."
_LINEAR = re.compile(r"(.*_)?(proj|dense|linear|fc|conv)[0-9]?|query|key|value|c_attn|qkv|to_[qkv]|w[qkvo123]")


@rule("error", needs=[unpartitioned])
def empty_tensor(model: Model) -> Iterator[Hit]:
    """A weight has no elements, or is a placeholder of shape [1].

    ZeRO-3 and FSDP keep such placeholders on each rank, and a save that does not gather writes them out. Files that
    are named as one rank's part are left alone.

    Remedy: rebuild the weights from the sharded checkpoint (`zero_to_fp32.py`), and gather when saving.
    """
    tensors = model.tensors
    suspects = [index for index, tensor in enumerate(tensors) if 0 in tensor.shape or tensor.shape == (1,)]
    placeholders = sum(tensors[index].shape == (1,) and tensors[index].name.endswith("weight") for index in suspects)
    all_placeholders = placeholders > max(FEWEST_PEERS, len(tensors) // 4)
    for index in suspects:
        tensor, pattern = tensors[index], model.anatomy.group_of(index).pattern
        usual = model.anatomy.usual_shape(pattern)
        has_real_peers = len(usual) > 1 and 0 not in usual and _is_within_a_block(pattern)
        is_placeholder = all_placeholders or 0 in tensor.shape or index in model.anatomy.token_tables
        if has_real_peers or (is_placeholder and is_parameter(pattern)):
            contrast = f", where its peers have {list(usual)}" if has_real_peers else ""
            yield model.hit(
                index,
                f"{tensor.name} has shape {list(tensor.shape)}{contrast}.",
                "ZeRO-3 or FSDP placeholders were saved in place of the weights. Keep the sharded checkpoint, rebuild "
                "from it (zero_to_fp32.py), and do not load with ignore_mismatched_sizes.",
                plural="tensors are empty placeholders",
            )


def _is_within_a_block(pattern: str) -> bool:
    """In a flat list of layers, `3.weight` and `4.weight` need not be alike."""
    return "*" in pattern and len(re.findall(r"[./]", pattern.rpartition("*")[2])) > 1


@rule("error", needs=[unpartitioned], unless=["empty-tensor"])
def shape_mismatch(model: Model) -> Iterator[Hit]:
    """A tensor's shape does not fit its role, its peers or the config.

    This finds a matrix that was saved flat, one block whose tensor alone differs from all the others, a norm with a
    fraction of the model's width, and a config for another model. Blocks that differ as a whole (pruned heads, a
    first or last stage) are left alone.

    Remedy: merge the sharded checkpoint, or save a full state dict.
    """
    seen: set[str] = set()
    for component in model.anatomy.components:
        for check in (_flattened, _odd_one_out, _against_width):
            for hit in check(model, component):
                if not hit.tensors or not seen.issuperset(hit.tensors):
                    seen.update(hit.tensors)
                    yield hit


def _sliced(model: Model, index: int, message: str) -> Hit:
    shape = list(model.tensors[index].shape)
    return model.hit(index, message, _ONE_RANK, evidence={"shape": shape}, plural="tensors have the wrong shape")


def _flattened(model: Model, component: Component) -> Iterator[Hit]:
    anatomy, config = model.anatomy, ModelConfig(component.config)
    for group in anatomy.groups_in(component):
        first = group.members[0]
        is_table = first in anatomy.token_tables or first in anatomy.heads
        if not (is_table or group.role is Role.NORM_GAIN or group.role in ADAPTER_FACTORS):
            continue
        usual = anatomy.usual_shape(group.pattern)
        peers_are_matrices = len(usual) > 1 and _is_within_a_block(group.pattern)
        named = is_table or group.role in ADAPTER_FACTORS or _LINEAR.fullmatch(module_of(group.pattern))
        for index in group.members if named or peers_are_matrices else ():
            tensor = model.tensors[index]
            if len(tensor.shape) != 1 or not is_parameter(group.pattern) or _has_matching_bias(anatomy, index):
                continue
            whole = usual if peers_are_matrices else None
            if is_table and config.vocabulary_sizes and config.widths:
                whole = (max(config.vocabulary_sizes), max(config.widths))
            yield _sliced(
                model, index, f"{tensor.name} is flat, with {tensor.count:,} values{_share(tensor.count, whole)}."
            )


def _has_matching_bias(anatomy: Anatomy, index: int) -> bool:
    """Then it is a norm, whatever its name."""
    bias = anatomy.index_of.get(sibling(anatomy.tensors[index].name, "bias"))
    return bias is not None and anatomy.tensors[bias].shape == anatomy.tensors[index].shape


def _share(count: int, whole: Shape | None) -> str:
    if whole is None:
        return ", where a matrix belongs"
    ranks = round(prod(whole) / max(count, 1))
    return f", where {list(whole)} belongs" + (f"; that suggests a world size of {ranks}" if ranks > 1 else "")


def _odd_one_out(model: Model, component: Component) -> Iterator[Hit]:
    anatomy, widths = model.anatomy, ModelConfig(component.config).widths
    odd_by_block: dict[object, list[tuple[int, bool]]] = defaultdict(list)
    for group in anatomy.groups_in(component):
        if group.role in LEARNED - ADAPTER_FACTORS and len(group.members) > 1 and _is_within_a_block(group.pattern):
            usual = anatomy.usual_shape(group.pattern)
            odd = [index for index in group.members if model.tensors[index].shape != usual]
            for index in odd:
                alone = len(odd) == 1 and len(group.members) > FEWEST_PEERS
                at_edge = index in (group.members[0], group.members[-1])
                is_plain_layer = len(usual) <= 2 and bool(widths.intersection(usual))
                odd_by_block[group.stack, anatomy.numbers[index]].append(
                    (index, alone and (is_plain_layer or not at_edge))
                )
    for (index, is_suspect), *others in odd_by_block.values():
        if is_suspect and not others:
            tensor, usual = model.tensors[index], anatomy.usual_shape(anatomy.group_of(index).pattern)
            message = f"{tensor.name} has shape {list(tensor.shape)}, where all its peers have {list(usual)}."
            if tensor.shape == usual[::-1]:
                yield model.hit(
                    index, message, "It was saved transposed. Check the conversion.", plural="tensors are transposed"
                )
            else:
                yield _sliced(model, index, message)


def _against_width(model: Model, component: Component) -> Iterator[Hit]:
    anatomy, config = model.anatomy, ModelConfig(component.config)
    if not config.widths or not anatomy.vocabulary_of(component):
        return
    groups = list(anatomy.groups_in(component))
    sizes = anatomy.sizes_in(group for group in groups if group.role in MATRICES or group.role is Role.QUANTIZED)
    if sizes and not config.widths & anatomy.sizes_in(groups):
        yield Hit(
            message=f"The config gives a width of {listed(sorted(config.widths))}, and no tensor has a dimension of that size.",
            advice="The config belongs to another model, or every tensor is one rank's slice. Restore the right files.",
        )
        return
    head_sizes = {size // heads for size in sizes | config.widths for heads in config.head_counts}
    explained = sizes | head_sizes | config.all_integers
    for group in groups:
        for index in group.members if group.role is Role.NORM_GAIN else ():
            size = model.tensors[index].count
            if (
                size > 1
                and size not in explained
                and (width := next((w for w in config.widths if w % size == 0), None))
            ):
                message = f"{model.tensors[index].name} has {size:,} values, 1/{width // size} of the config's width ({width:,})."
                yield _sliced(model, index, message)


@rule("warning")
def wrapper_prefix(model: Model) -> Iterator[Hit]:
    """The names carry a wrapper's prefix: torch.compile, DDP, FSDP, a doubled `model.`, or an unmerged PEFT model.

    A strict load fails on every key. A lenient one matches none, and leaves the model random.

    Remedy: remove the prefix, or save the inner module. A PEFT model has to be merged, not renamed.
    """
    for component in model.anatomy.components:
        groups = list(model.anatomy.groups_in(component))
        names = {index: model.tensors[index].name.removeprefix(component.prefix) for g in groups for index in g.members}
        if wrapped := [
            i for g in groups if ".base_layer." in g.pattern and g.role is Role.MATRIX and g.stack for i in g.members
        ]:
            yield model.hit(
                wrapped,
                f"{counted(len(wrapped), 'weight')} lie under base_layer, as in {names[wrapped[0]]}: a PEFT model was saved whole.",
                "Renaming would drop the adapter. Call merge_and_unload() and save again.",
            )
            continue
        patterns = [group.pattern.removeprefix(component.prefix) for group in groups]
        parts = list(dict.fromkeys(part for pattern in patterns for part in WRAPPER.findall(pattern)))
        inner = [WRAPPER.sub("", pattern) for pattern in patterns]
        has_adapter = component.is_adapter or any(group.role in ADAPTER_FACTORS for group in groups)
        lead = _leading_wrapper(inner, has_adapter)
        if parts or lead:
            renamed = {index: WRAPPER.sub("", name).removeprefix(lead) for index, name in names.items()}
            changed = [index for index in sorted(names) if renamed[index] != names[index]]
            clash = next((name for name, count in Counter(renamed.values()).items() if count > 1), None)
            removal = listed([*(repr(part) for part in parts), *([f"the leading {lead!r}"] if lead else [])])
            yield model.hit(
                changed,
                f"{counted(len(changed), 'name')} hold a wrapper's prefix: {names[changed[0]]} should be {renamed[changed[0]]}.",
                f"Remove {removal}; "
                + (f"but two tensors would then be named {clash}." if clash else "no names collide."),
                evidence={"remove": [*parts, *filter(None, [lead])], "collides": clash is not None},
            )


def _leading_wrapper(patterns: list[str], has_adapter: bool) -> str:
    def all_start_with(prefix: str) -> bool:
        return bool(patterns) and all(pattern.startswith(prefix) for pattern in patterns)

    if all_start_with("module."):
        return "module."
    if all_start_with("base_model.model.") and not has_adapter:
        return "base_model.model."
    return "model." if all_start_with("model.") and any(p.startswith("model.model.") for p in patterns) else ""
