"""The rule on tensors that should be there and are not."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from tfdebug.analyzers.common.measured_model import MeasuredModel, needs_unpartitioned, needs_whole_model
from tfdebug.analyzers.common.rules.adapters import unsaved_modules
from tfdebug.analyzers.common.rules.missing_kinds import absent_by_role, absent_from_architecture
from tfdebug.analyzers.core.fixes import Restore
from tfdebug.analyzers.core.report import Severity
from tfdebug.analyzers.core.rule import Hit, RunTraits, rule
from tfdebug.analyzers.core.statistics import MIN_PEERS
from tfdebug.analyzers.core.wording import counted, listed, numbered
from tfdebug.analyzers.model.architectures.fit import Fit
from tfdebug.analyzers.model.architectures.table import flat_config
from tfdebug.analyzers.model.config import Depth, ModelConfig
from tfdebug.analyzers.model.missing_blocks import Level, find_gaps, is_periodic, levels_of
from tfdebug.analyzers.model.roles import ADAPTER_FACTORS, MATRICES, Role, leaf_of, names_a_tower
from tfdebug.loaders.tensors.checkpoint import Component
from tfdebug.loaders.tensors.parameter_names import PEFT_LAYER

_DROPPED_ADVICE = (
    "A load with strict=False would leave these weights random. Saving may have mistaken views of one flat buffer "
    "for tied weights. Save again from a gathered, cloned state dict."
)
_EXPERTS_ADVICE = "The ranks may have overwritten each other's experts when saving. Return to an earlier checkpoint."
_MAX_NAMED = 10_000
"""The limit on the absent names in a hit, since a config may claim any number of blocks."""


@rule(
    "error",
    "warning",
    needs=[needs_whole_model, needs_unpartitioned],
    in_run=RunTraits(follows={"dead-adapter": "same checkpoint"}),
    fix="donor",
)
def missing_tensor(model: MeasuredModel) -> Iterator[Hit]:
    """The config calls for tensors that are missing (an error), or a block lacks what the others have (a warning).

    For a known transformers class, every tensor that the class needs must be there, except a pooler, a mask embedding,
    a whole pre-training head, or the head of a sentence-transformers model. Any other architecture that a config or a
    GGUF file declares needs an output projection in its attention, both halves of its feed-forward layers and a final
    norm. The config also gives the number of blocks and experts, whether the head is tied, and an adapter's
    `modules_to_save`.

    Blocks are also compared with each other. A block that has different tensors instead, as in a hybrid model, is fine.
    So are modules that are left out at the ends of a stack or at regular intervals.

    Remedy: save a gathered, cloned state dict, or recover the tensors from a full checkpoint.

    Fix: `--from` takes them from another checkpoint. It does not if a stored tensor may be one under another name.
    """
    for component in model.anatomy.components:
        if component.is_adapter:
            yield from unsaved_modules(model, component)
        elif _is_meant_to_be_whole(model, component):
            yield from _missing_from_model(model, component)


def _is_meant_to_be_whole(model: MeasuredModel, component: Component) -> bool:
    """A file with LoRA factors may hold only what was trained, unless it stands for a known architecture."""
    groups = list(model.anatomy.groups_in(component))
    is_unmerged = any(PEFT_LAYER.prefix in group.pattern for group in groups)
    is_known = isinstance(model.anatomy.fit_of(component), Fit) and not is_unmerged
    return is_known or not any(group.role in ADAPTER_FACTORS for group in groups)


def _missing_from_model(model: MeasuredModel, component: Component) -> Iterator[Hit]:
    """Asks the declared architecture first, and then what all models share."""
    config, fit = ModelConfig(component.config), model.anatomy.fit_of(component)
    levels = levels_of(model.anatomy, component)
    is_in_table = isinstance(fit, Fit) and not config.gguf_architecture
    demanded = list(_missing_experts(config, levels))
    if isinstance(fit, Fit):
        if not _is_ungathered(model, component) and (known := list(absent_from_architecture(component, fit))):
            yield from known
            return
        if fit.may_lack_head:
            demanded += (hit for hit in _missing_vocabulary(model, component) if hit.tensors)
    else:
        demanded += [*_missing_blocks(model, component, levels), *_missing_stacked_experts(model, component)]
        demanded += _missing_vocabulary(model, component)
        demanded = demanded or list(_missing_feed_forward(model, component))
    demanded += _short_stages(config, levels)
    is_whole_gguf = isinstance(fit, Fit) and config.gguf_architecture
    if is_whole_gguf or (isinstance(fit, str) and component.follows_config and config.class_name):
        demanded = demanded or list(absent_by_role(model, component))
    yield from demanded
    yield from _missing_among_siblings(levels, component, is_known=is_in_table)


def _stacks(levels: list[Level]) -> list[Level]:
    return [level for level in levels if level.prefix.count("*") == 1 and level.is_composite]


def _absent_units(level: Level, units: list[tuple[int, ...]], message: str, *, demanded: bool) -> Hit:
    names = [
        level.name_of(unit, part) for unit in units[: _MAX_NAMED // len(level.groups) + 1] for part in level.groups
    ]
    severity: Severity = "error" if demanded else "warning"
    return Hit(message=message, advice=_DROPPED_ADVICE, tensors=names, severity=severity, fix=Restore())


def _missing_blocks(model: MeasuredModel, component: Component, levels: list[Level]) -> Iterator[Hit]:
    """Finds the blocks that the config calls for, or that the numbering skips, and that are absent."""
    stacks = _stacks(levels)
    depths = list(ModelConfig(component.config).depths)
    if depths and model.anatomy.vocabulary_of(component) and not any(level.has_matrices for level in levels):
        if not _is_ungathered(model, component):
            message = f"The config's {depths[0].key} is {depths[0].blocks}, but no block holds a matrix."
            yield Hit(message=message, advice=_DROPPED_ADVICE)
        return
    short = {level.prefix: (level, depth) for depth in depths if (level := _short_stack(model, stacks, depth, depths))}
    for level, depth in short.values():
        absent = [block for block in range(min(depth.blocks, _MAX_NAMED)) if (block,) not in level.contents]
        message = f"The config's {depth.key} is {depth.blocks}, but {level.prefix} lacks {numbered('block', absent)}."
        yield _absent_units(level, [(block,) for block in absent], message, demanded=True)
    for level in stacks:
        present = sorted(block for (block,) in level.contents)
        alike = level.is_uniform and all(len(parts) == len(level.groups) for parts in level.contents.values())
        if level.prefix not in short and alike and level.has_matrices and present[-1] - present[0] < 1.5 * len(present):
            absent = sorted(set(range(present[0], present[-1])) - set(present))
            if absent and not is_periodic(absent):
                message = (
                    f"{level.prefix} runs from {present[0]} to {present[-1]}, but lacks {numbered('block', absent)}."
                )
                yield _absent_units(level, [(block,) for block in absent], message, demanded=False)


def _is_ungathered(model: MeasuredModel, component: Component) -> bool:
    """Whether the weights are ZeRO or FSDP placeholders or flat slices.

    They are then there by name, and `empty-tensor` or `shape-mismatch` says what is wrong with them.
    """
    anatomy = model.anatomy
    has_flat_table = any(len(model.tensors[index].shape) < 2 for index in anatomy.vocabulary_of(component))
    return has_flat_table or any(
        anatomy.usual_shape(group.pattern) in ((0,), (1,)) and leaf_of(group.pattern) == "weight"
        for group in anatomy.groups_in(component)
    )


def _short_stack(model: MeasuredModel, stacks: list[Level], depth: Depth, depths: list[Depth]) -> Level | None:
    """Returns the stack that a depth in the config is about, if it has too few blocks."""
    candidates = [level for level in stacks if depth.hint in level.prefix.lower() and level.has_matrices]
    if not depth.hint:  # a text tower's stack may be called an encoder, but never after another tower
        taken = {other.hint for other in depths} - {"", "encoder", "decoder"}
        candidates = [level for level in candidates if not any(hint in level.prefix.lower() for hint in taken)]
    if depth.width is not None:
        candidates = [level for level in candidates if depth.width in model.anatomy.sizes_in(level.groups.values())]
    else:
        candidates = [level for level in candidates if level.is_uniform]
    if not candidates or any(len(level.contents) == depth.blocks for level in candidates):
        return None
    largest = max(candidates, key=lambda level: sum(model.tensors[g.members[0]].count for g in level.groups.values()))
    return largest if len(largest.contents) < depth.blocks else None


def _short_stages(config: ModelConfig, levels: list[Level]) -> Iterator[Hit]:
    """Finds a stage with fewer blocks than the config's `depths` give it.

    Only a stack that agrees with the config in all stages but one is surely the stack that it means.
    """
    stages = config.stage_depths
    nested = [level for level in levels if level.prefix.count("*") == 2 and level.is_composite and level.has_matrices]
    held = [Counter(stage for stage, _ in level.contents) for level in nested]
    odd = [[stage for stage, blocks in enumerate(stages) if counts[stage] != blocks] for counts in held]
    if len(stages) < MIN_PEERS or [] in odd:
        return
    for level, counts, (stage, *others) in zip(nested, held, odd, strict=True):
        if not others and counts[stage] < stages[stage]:
            absent = [block for block in range(min(stages[stage], _MAX_NAMED)) if (stage, block) not in level.contents]
            message = (
                f"The config's depths are {stages}, but {level.name_of((stage,))} lacks {numbered('block', absent)}."
            )
            yield _absent_units(level, [(stage, block) for block in absent], message, demanded=True)
            return


def _missing_stacked_experts(model: MeasuredModel, component: Component) -> Iterator[Hit]:
    """Finds the tensors that stack fewer experts along their first axis than the config gives."""
    wanted = ModelConfig(component.config).experts
    groups = (g for g in model.anatomy.groups_in(component) if g.role is Role.MATRIX and "experts" in g.pattern)
    for index in (index for group in groups for index in group.members):
        name, shape = model.tensors[index].name, model.tensors[index].shape
        if wanted and len(shape) == 3 and 0 < shape[0] < wanted and "shared" not in name and not names_a_tower(name):
            message = f"{name} holds {counted(shape[0], 'expert')}, but the config gives {wanted:,}."
            yield model.hit(index, message, _EXPERTS_ADVICE, plural="tensors hold too few experts")


def _missing_experts(config: ModelConfig, levels: list[Level]) -> Iterator[Hit]:
    """Finds the blocks with fewer numbered experts than the config gives, or than most blocks have."""
    for level in levels:
        if not level.holds_experts:
            continue
        held: dict[int, set[int]] = defaultdict(set)
        for block, expert in level.contents:
            held[block].add(expert)
        wanted = config.experts or max(max(experts) for experts in held.values()) + 1
        if not config.experts and 2 * sum(len(experts) == wanted for experts in held.values()) <= len(held):
            continue
        if short := sorted(block for block, experts in held.items() if len(experts) < wanted):
            absent = [(b, e) for b in short[:100] for e in range(min(wanted, _MAX_NAMED)) if e not in held[b]]
            source = "The config gives" if config.experts else "Most blocks have"
            found = f"{level.prefix} has {len(held[short[0]]):,} in {numbered('block', short)}"
            message = f"{source} {wanted:,} experts, but {found}."
            hit = _absent_units(level, list(absent), message, demanded=bool(config.experts))
            hit.advice = _EXPERTS_ADVICE
            yield hit


def _missing_vocabulary(model: MeasuredModel, component: Component) -> Iterator[Hit]:
    """Finds a token table or an untied head that the config calls for, and that is absent."""
    anatomy = model.anatomy
    config = ModelConfig(component.config)
    is_one_tower = bool(config.towers) and not config.has_vocabulary_head  # such as CLIP's image encoder, by itself
    if not config.is_text_model or is_one_tower or _is_ungathered(model, component):
        return
    tables = anatomy.vocabulary_of(component)
    groups = list(anatomy.groups_in(component))
    others = [group for group in groups if group.members[0] not in tables]
    sized = [
        g for g in others if g.role in (*MATRICES, Role.QUANTIZED) and anatomy.sizes_in([g]) & config.vocabulary_sizes
    ]
    has_head = bool(sized) or any(group.role is Role.HEAD or "lm_head" in group.pattern for group in others)
    needs_head = config.has_vocabulary_head and not component.is_embedder
    if not tables and (not has_head or (config.ties_embeddings is False and all(g.role is Role.HEAD for g in sized))):
        yield Hit(
            message=f"The config has a vocabulary of {max(config.vocabulary_sizes):,}, but no embedding is stored.",
            advice=_DROPPED_ADVICE,
        )
    elif tables and not has_head and config.ties_embeddings is False and needs_head:
        yield Hit(
            message="The config says that the head is not tied to the embedding, but no head is stored.",
            advice="If they were tied in training, set tie_word_embeddings to true. Otherwise the head is lost.",
            tensors=[f"{component.prefix}lm_head.weight"],
            fix=Restore(),
        )


def _missing_feed_forward(model: MeasuredModel, component: Component) -> Iterator[Hit]:
    """Finds that every block lacks its feed-forward layer, which no comparison of siblings can show."""
    config = ModelConfig(component.config)
    groups = list(model.anatomy.groups_in(component))
    size = config.feed_forward_size
    if not size or not config.is_text_model or any(group.role is Role.QUANTIZED for group in groups):
        return
    widest = max(model.anatomy.sizes_in(group for group in groups if group.stack), default=0)
    fits_config = config.widths & model.anatomy.sizes_in(groups)
    if fits_config and widest <= max(config.widths) and not _is_ungathered(model, component):
        yield Hit(
            message=f"The config's feed-forward size is {size:,}, but no block has such a layer.",
            advice=_DROPPED_ADVICE,
        )


def _missing_among_siblings(levels: list[Level], component: Component, *, is_known: bool) -> Iterator[Hit]:
    """`is_known` says that the architecture allows each block's parts, so that only a lone odd block is suspect."""
    has_depth = any(ModelConfig(component.config).depths)
    # A list such as `indexer_types` gives each block its own kind of that module, and some kinds have no weights.
    lists = (key.rpartition(".")[2] for key, value in flat_config(component.config).items() if isinstance(value, list))
    varying = [f".{key.removesuffix('_types')}." for key in lists if key.endswith("_types") and key != "layer_types"]
    for level in levels:
        gaps = [gap for gap in find_gaps(level) if not any(all(m in f".{p}" for p in gap.parts) for m in varying)]
        if is_known and not level.holds_experts and (len(gaps) > 1 or not level.is_uniform):
            gaps = [gap for gap in gaps if gap.has_no_matrix]
        elif is_known:
            gaps = [gap for gap in gaps if any(level.groups[part].role is not Role.VECTOR for part in gap.parts)]
        for gap in gaps:
            is_demanded = (gap.has_no_matrix and has_depth) or (is_known and level.holds_experts)
            names = [level.name_of(gap.unit, part) for part in gap.parts]
            yield Hit(
                message=f"{listed(names, most=2)} {'is' if len(names) == 1 else 'are'} missing, but present in "
                f"{counted(gap.siblings, 'other expert' if level.holds_experts else 'other block')}.",
                advice=_DROPPED_ADVICE,
                tensors=names,
                severity="error" if is_demanded else "warning",
                plural="tensors are missing from some blocks",
                fix=Restore(),
            )
