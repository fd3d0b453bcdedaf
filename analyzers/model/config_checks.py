"""Infers depths, widths and vocabulary sizes from the shapes, and checks them against the config."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct

from tfdebug.analyzers.core.wording import listed
from tfdebug.analyzers.model.anatomy import Anatomy, Group
from tfdebug.analyzers.model.architectures.fit import Fit
from tfdebug.analyzers.model.config import ModelConfig
from tfdebug.analyzers.model.experts import expert_count
from tfdebug.analyzers.model.parameters import ParameterCounts
from tfdebug.analyzers.model.parts import Part
from tfdebug.analyzers.model.roles import Role, module_of
from tfdebug.loaders.tensors.checkpoint import Component


class Stack(Struct):
    """A sequence of repeated blocks. A size is null if they disagree on it, or nothing shows it."""

    pattern: str
    blocks: int
    width: int | None
    """The size of the residual stream."""
    feed_forward: int | None
    """The inner size of the dense feed-forward layers."""
    experts: int | None
    parameters: int


class VocabularySize(Struct):
    """The shape of a table with a row for each token."""

    name: str
    tokens: int
    width: int


class ConfigCheck(Struct):
    """One size in the config, compared with what the weights' shapes show."""

    key: str
    config: int
    weights: list[int]
    """The sizes that the shapes show; only the agreeing one, if there is one."""
    agrees: bool

    @property
    def weights_text(self) -> str:
        return listed([f"{size:,}" for size in self.weights])


def stacks_of(counts: ParameterCounts, component: Component) -> list[Stack]:
    """Finds a component's stacks of repeated blocks, and the sizes that their shapes show."""
    groups: dict[str, list[Group]] = defaultdict(list)
    for group in counts.anatomy.groups_in(component):
        if group.stack and counts.anatomy.numbers[group.members[0]]:
            groups[group.stack].append(group)
    stacks = [_stack(counts, pattern, members) for pattern, members in groups.items()]
    return [stack for stack in stacks if stack.blocks > 1 or stack.feed_forward]


def _stack(counts: ParameterCounts, pattern: str, groups: list[Group]) -> Stack:
    anatomy = counts.anatomy
    members = [index for group in groups for index in group.members]
    linear = _matrices(counts, groups, Part.ATTENTION, Part.FEED_FORWARD)
    # Every layer of a block reads or writes the residual stream, so the width is the size that most of them have.
    sizes = Counter(size for index in linear for size in set(anatomy.tensors[index].shape))
    norms = {anatomy.tensors[i].count for group in groups if group.role is Role.NORM_GAIN for i in group.members}
    width = max(sizes, key=lambda size: (sizes[size], size in norms, -size), default=None)
    if width is not None and sizes[width] < 0.6 * len(linear):
        width = None
    dense = [group for group in groups if not any(word in group.pattern for word in ("expert", "shexp", "router"))]
    experts = {expert_count(anatomy, index) for index in members if counts.parts[index] is Part.EXPERTS}
    shapes = {anatomy.tensors[index].shape for index in _matrices(counts, dense, Part.FEED_FORWARD)}
    is_uniform = all(len(anatomy.shape_counts(group.pattern)) == 1 for group in dense if group.role is Role.MATRIX)
    inner = {size for shape in shapes if width in shape for size in shape} - {width} - experts
    inner -= {2 * size for size in inner if size}  # a gate fused with its projection
    return Stack(
        pattern=pattern,
        blocks=len({anatomy.block_of(index) for index in members}),
        width=width,
        feed_forward=inner.pop() if len(inner) == 1 and is_uniform else None,
        experts=experts.pop() if len(experts) == 1 else None,
        parameters=counts.size_of(members).parameters,
    )


def _matrices(counts: ParameterCounts, groups: Sequence[Group], *parts: Part) -> list[int]:
    """Returns the indices of the groups' matrices that belong to one of these parts of the model."""
    chosen = (group for group in groups if group.role is Role.MATRIX and counts.parts[group.members[0]] in parts)
    return [index for group in chosen for index in group.members if len(counts.anatomy.tensors[index].shape) == 2]


def vocabularies_of(counts: ParameterCounts, component: Component) -> list[VocabularySize]:
    """Returns the size of each of a component's token tables. Tied tables count once."""
    tables = (counts.anatomy.tensors[i] for i in counts.anatomy.vocabulary_of(component) if counts.parameters[i])
    return [VocabularySize(table.name, *table.shape) for table in tables if len(table.shape) == 2]


def config_checks(anatomy: Anatomy, component: Component) -> list[ConfigCheck]:
    """Compares the sizes in a component's config with its shapes. A known architecture has the last word."""
    counts = ParameterCounts(anatomy.with_experts_of_one_block())
    stacks = stacks_of(counts, component)
    checks = list(_common_sizes(counts, component, stacks, vocabularies_of(counts, component)))
    if not isinstance(fit := anatomy.fit_of(component), Fit):
        # With towers or stages, a key may be about a stack that was not recognised.
        config = ModelConfig(component.config)
        is_plain = sum(stack.blocks > 1 for stack in stacks) <= 1 and not (config.stage_depths or config.towers)
        return [each for each in checks if each.agrees or (is_plain and len(each.weights) == 1)]
    wrong = fit.wrong_keys | {depth.key: depth.held for depth in fit.depths}
    agreeing = [each for each in checks if each.agrees and each.key.removeprefix(component.prefix) not in wrong]
    return agreeing + failed_checks(component, fit, wrong)


def failed_checks(component: Component, fit: Fit, held: Mapping[str, int]) -> list[ConfigCheck]:
    """Returns a check for each key of a known architecture for which the weights hold another size."""
    return [ConfigCheck(component.prefix + key, fit.sizes.of(key) or 0, [held[key]], agrees=False) for key in held]


def _common_sizes(
    counts: ParameterCounts, component: Component, stacks: Sequence[Stack], vocabularies: Sequence[VocabularySize]
) -> Iterator[ConfigCheck]:
    """Compares the keys that most configs share. A model may have several stacks, so any of them may have a size."""
    config = ModelConfig(component.config)

    def check(key: str, stated: int | None, found: Sequence[int | None], *also: int) -> Iterator[ConfigCheck]:
        """Yields a check if both sides give a size. `also` are other sizes that count as agreeing."""
        shown = sorted({size for size in found if size})
        if stated and shown:
            agreeing = [size for size in shown if size in (stated, *also)]
            yield ConfigCheck(
                key=component.prefix + key, config=stated, weights=agreeing[:1] or shown, agrees=bool(agreeing)
            )

    blocks = [stack for stack in stacks if stack.width]
    for depth in config.depths:
        meant = [stack.blocks for stack in blocks if depth.hint in stack.pattern.lower()]
        yield from check(depth.key, depth.blocks, meant, depth.blocks + config.prediction_layers)
    for key, size in config.stated_widths.items():
        yield from check(key, size, [stack.width for stack in blocks], *config.widths)
    if not config.experts and not config.derives_feed_forward_size:
        # Some configs count the gate too, but none of a model whose layers are named as Llama's.
        is_plain = any(module_of(group.pattern) == "up_proj" for group in counts.anatomy.groups_in(component))
        for key, size in config.stated_feed_forward_sizes.items():
            gated = [size // 2] if size % 2 == 0 and not is_plain else []
            yield from check(key, size, [stack.feed_forward for stack in blocks], *gated)
    for key, size in config.stated_vocabularies.items():
        rows = [each.tokens for each in vocabularies]
        yield from check(key, size, rows, *(padded for padded in rows if padded > size))
    for key, size in config.stated_experts.items():
        yield from check(key, size, [stack.experts for stack in stacks])
    if (heads := config.key_value_heads) and (head_size := config.head_size):
        groups = [group for group in counts.anatomy.groups_in(component) if module_of(group.pattern) == "k_proj"]
        keys = {counts.anatomy.tensors[index].shape[0] for index in _matrices(counts, groups, Part.ATTENTION)}
        yield from check("num_key_value_heads", heads, [size // head_size for size in keys if size % head_size == 0])
