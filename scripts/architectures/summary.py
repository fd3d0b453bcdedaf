"""Boils the observations of a class down to what was true in all of them."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations

import transformers
from probing import Observation, Probed

from tfdebug.analyzers.model.architectures.formulas import Sizes
from tfdebug.analyzers.model.architectures.table import (
    OUTSIDE,
    Architecture,
    ExpectedStack,
    PartSet,
    module_in_block,
    split_name,
)
from tfdebug.analyzers.model.roles import names_an_optional_part

_UNTRACED = re.compile(r"(?<![\w.])([5-9]|[0-9]{2,})")
"""A constant that is probably a setting which escaped the trace, and not a count of fused parts."""
_PRETRAINING = ("ForMaskedLM", "ForPreTraining")


@dataclass(frozen=True, eq=False)
class Block:
    """One block of one observation."""

    observation: Observation
    number: int | None
    parts: dict[str, list[str]]
    """The names of each part's tensors."""


def summarise(name: str, probed: Probed, base: Probed | None) -> Architecture:
    """`base` is the class without a head."""
    observations = probed.observations
    if base and name.endswith("Classification"):
        _count_labels(observations, base)
    ties: dict[str, set[str]] = defaultdict(set)
    for observation in observations:
        for target, source in observation.ties.items():
            ties[source] |= {source, target}
    optional = {each for observation in observations for each in observation.optional}
    optional |= {each for each in observations[0].layouts[0] if names_an_optional_part(each)}
    optional |= {each for names in ties.values() for each in names if any(split_name(n)[0] for n in names)}
    optional |= {each for names in ties.values() for each in names if names & optional}
    saved, live = observations[0].sizes
    for names in (names for names in ties.values() if not names <= saved.keys()):  # they are saved under other names
        optional |= names | {each for each in saved if saved[each] in map(live.get, names)}
    # Encoders are often published without the head that they were pre-trained with, under the same class.
    headless = base.observations[0].kinds if base and name.endswith(_PRETRAINING) else None
    layouts = [_layout(probed, form, {split_name(each)[::2] for each in optional}, headless) for form in (0, 1)]
    head = observations[0].head
    untied = [each for each in observations if each.config.get("tie_word_embeddings") is False]
    can_be_untied = bool(untied) and not any(head in each.ties for each in untied)
    is_composite = sum(key.endswith("model_type") for key in probed.requires) > 1
    formulas = [stack.depth for layout in layouts for stack in layout.values()] + list(formulas_in(layouts))
    return Architecture(
        naming=probed.naming,
        layouts=layouts[: 1 if layouts[0] == layouts[1] else 2],
        requires={key: tried for key, tried in probed.requires.items() if not _is_fixed_section(name, key)},
        fallbacks=_needed(probed.fallbacks, formulas),
        ties=sorted(sorted(names) for names in ties.values() if not names & optional),
        head=head if can_be_untied and headless is None else "",
        is_untied_by_default=observations[0] in untied[:1] and not is_composite,
        outside_base=sorted(_modules(probed) - _modules(base)) if base else [],
    )


def _is_fixed_section(name: str, key: str) -> bool:
    """Whether this is the `model_type` of a section that has one class whatever it says. Old ones say other things."""
    *sections, leaf = key.split(".")
    config_class = getattr(transformers, name).config_class
    for section in sections:
        config_class = getattr(config_class, "sub_configs", {}).get(section, transformers.AutoConfig)
    return leaf == "model_type" and bool(sections) and bool(getattr(config_class, "model_type", None))


def _count_labels(observations: list[Observation], base: Probed) -> None:
    """Gives a formula to the rows of a classifier, which come from a property and so escape the trace."""
    for shapes, sizes in (each for o in observations for each in zip(o.layouts, o.sizes, strict=True)):
        for name in shapes.keys() - base.observations[0].layouts[0].keys():
            if not split_name(name)[0] and len(sizes[name]) == 2 and (sizes[name][0], shapes[name][0]) == (2, ""):
                shapes[name] = ("num_labels", *shapes[name][1:])


def _modules(probed: Probed) -> set[str]:
    return {name.partition(".")[0] for each in probed.observations for name in each.layouts[0]}


def formulas_in(layouts: list[dict[str, ExpectedStack]]) -> Iterator[str]:
    for part_set in (each for layout in layouts for stack in layout.values() for each in stack.sets):
        yield from (formula for shapes in part_set.parts.values() for shape in shapes for formula in shape)


def _needed(fallbacks: dict[str, list[str]], formulas: list[str]) -> dict[str, list[str]]:
    needed: dict[str, list[str]] = {}
    for formula in formulas:  # grows as it goes
        for key in re.findall(r"[\w.]+", formula):
            if key in fallbacks and key not in needed:
                needed[key] = [each for each in dict.fromkeys(fallbacks[key]) if not _UNTRACED.search(each)]
                formulas += needed[key]
    return {key: needed[key] for key in sorted(needed) if needed[key]}


def _layout(
    probed: Probed, form: int, optional: set[tuple[str, str]], headless: set[tuple[str, str]] | None
) -> dict[str, ExpectedStack]:
    stacks: dict[str, list[Block]] = defaultdict(list)
    for observation in probed.observations:
        blocks: dict[tuple[str, int | None], Block] = {}
        for name in observation.layouts[form]:
            stack, number, part = split_name(name)
            blocks.setdefault((stack, number), Block(observation, number, defaultdict(list))).parts[part].append(name)
        for (stack, _), block in blocks.items():
            stacks[stack].append(block)
    layout = {}
    for stack, members in sorted(stacks.items()):
        holders: dict[str, list[Block]] = defaultdict(list)
        for block in members:
            for part in block.parts:
                holders[part].append(block)
        together: dict[tuple[bool, tuple[Block, ...]], list[str]] = defaultdict(list)
        for part, having in sorted(holders.items()):
            if (stack, part) not in optional:
                together[headless is not None and (stack, part) not in headless, tuple(having)].append(part)
        sets = [
            PartSet(
                parts={part: [] if part.endswith("bias") else _shapes(probed, form, part, having) for part in parts},
                always=len(having) == len(members) and not is_head,
                switch=_switch(members, set(having)) if not is_head and _has_home(parts, members) else None,
            )
            for (is_head, having), parts in together.items()
        ]
        depth = _depth(probed, members) if stack != OUTSIDE else ""
        seen = {id(block.observation) for block in members}
        layout[stack] = ExpectedStack(
            sets=sets,
            depth=depth,
            may_be_absent=bool(depth) and any(id(o) not in seen and o.config[depth] for o in probed.observations),
            one_of=list(_partitions([set(having) for _, having in together], len(members))) if depth else [],
            optional=sorted(part for part in holders if (stack, part) in optional),
        )
    return layout


def _partitions(holders: list[set[Block]], total: int) -> Iterator[list[int]]:
    """Yields the twos and threes of sets that share out all the blocks among them."""
    for size in (2, 3):
        for chosen in combinations(range(len(holders)), size):
            shares = [holders[index] for index in chosen]
            if sum(map(len, shares)) == total == len(set().union(*shares)):
                yield list(chosen)


def _has_home(parts: list[str], blocks: list[Block]) -> bool:
    """Whether these parts are modules of their own, or lie in modules that every block has."""
    modules = {module_in_block(part) for part in parts}
    shared = [{module_in_block(part) for part in block.parts if part not in parts} & modules for block in blocks]
    return all(each == shared[0] for each in shared)


def _switch(blocks: list[Block], having: set[Block]) -> tuple[str, bool] | None:
    """Returns the boolean key that alone decides whether a block has some parts, and the value with which it does."""
    for key in sorted({block.observation.changed for block in blocks}):
        for value in (True, False):
            if all((block.observation.config.get(key) is value) == (block in having) for block in blocks):
                return key, value
    return None


def _depth(probed: Probed, blocks: list[Block]) -> str:
    """Returns the key that always equals the number of blocks."""
    numbers: dict[int, set[int | None]] = defaultdict(set)
    for block in blocks:
        numbers[id(block.observation)].add(block.number)
    for key in sorted({each.changed for each in probed.observations} - {""}):
        seen = [each for each in probed.observations if id(each) in numbers or each.config.get(key) == 0]
        sizes = [Sizes(each.config, probed.fallbacks).of(key) for each in seen]
        held = [numbers.get(id(each), set()) for each in seen]
        if len(set(sizes)) > 1 and held == [set(range(size or 0)) for size in sizes]:
            return key
    return ""


def _shapes(probed: Probed, form: int, part: str, blocks: tuple[Block, ...]) -> list[list[str]]:
    """Returns the shapes that a part may have.

    A switch may bring in another. A number that changes a formula shows that the trace missed something, and so do two
    switches, which were never tried together.
    """
    shapes: list[list[str]] = []
    switches: set[str] = set()
    is_unsettled = False
    # A size that happens to equal another hides its formula, so such observations come last.
    ordered = sorted(blocks, key=lambda each: any(None in each.observation.layouts[form][n] for n in each.parts[part]))
    for block in ordered:
        observation = block.observation
        keys = re.findall(r"[\w.]+", " ".join(formula for shape in shapes for formula in shape))
        if observation.changed in keys and observation.config[observation.changed] == 0:
            continue  # no real config has a size of 0
        sizes = Sizes(observation.config, probed.fallbacks)
        for name in block.parts[part]:
            formulas = observation.layouts[form][name]
            shape = list(map(settled, formulas))
            # A null only spells out a fallback.
            adds_nothing = None in formulas or observation.config.get(observation.changed, 0) is None
            if shape in shapes or (adds_nothing and any(sizes.fit(e, observation.sizes[form][name]) for e in shapes)):
                continue
            shapes.append(shape)
            if observation is not ordered[0].observation:
                switches.add(observation.changed)
                is_unsettled |= not _is_switch(observation)
    if is_unsettled or len(switches) > 1:
        shapes = [_agreed(shape, [other for other in shapes if len(other) == len(shape)]) for shape in shapes]
    return [list(shape) for shape in dict.fromkeys(map(tuple, shapes))]


def settled(formula: str | None) -> str:
    """Returns a traced formula as the table holds it, which is empty unless it rests on the config alone."""
    return "" if not formula or _UNTRACED.search(formula) else formula


def _agreed(shape: list[str], shapes: list[list[str]]) -> list[str]:
    return [formula if all(other[axis] == formula for other in shapes) else "" for axis, formula in enumerate(shape)]


def _is_switch(observation: Observation) -> bool:
    values = [each.config.get(observation.changed) for each in (observation, observation.before) if each]
    return any(not value or isinstance(value[0] if isinstance(value, list) else value, bool | str) for value in values)
