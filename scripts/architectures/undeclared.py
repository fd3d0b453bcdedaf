"""Allows for the keys that a model reads although its config class does not declare them, such as Qwen2's `head_dim`.

The probe never sees them, since it varies the keys of the default config. Each is tried here, and the entry is amended.
"""

import inspect
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cache

from msgspec.structs import replace
from probing import Observation, config_sections, observe, with_value
from summary import formulas_in, settled
from tracing import Config, Trace, build, traced_config
from transformers import PreTrainedConfig, PreTrainedModel

from tfdebug.analyzers.model.architectures.formulas import Sizes
from tfdebug.analyzers.model.architectures.table import Architecture, ExpectedStack, Formula, flat_config, split_name

Axis = tuple[int, str, str, int, Formula]
"""The layout, stack, part and number of an axis, and the formula that it has without the key."""

_TRIALS = (128, 48, 2, False)
"""The usual size of a head, to which rotary sections may be tied; a size that 3 divides; a count; a switch off."""


@dataclass
class Effect:
    """What stating one key does."""

    formulas: dict[Axis, set[Formula]] = field(default_factory=lambda: defaultdict(set))
    """The formulas that each axis then has."""
    overwritten: set[str] = field(default_factory=set)
    """The declared keys whose stated values the config then replaces."""
    breaks_layout: bool = False
    """Whether the model then lacks a tensor or a block that the entry would demand."""

    @property
    def changes(self) -> list[tuple[Formula, Formula]]:
        """Each formula that gives way to another, and that other."""
        return sorted({(old, new) for (*_, old), news in self.formulas.items() for new in news if old and new != old})


def with_undeclared_keys(
    architecture: Architecture, model_class: type[PreTrainedModel], config: Config
) -> Architecture:
    """Returns the entry as it holds with and without each undeclared key. `config` is the one that was probed."""
    effects: dict[str, Effect] = defaultdict(Effect)
    for each in _switched(architecture, config):
        for key, before, after in _tried(architecture, model_class, each):
            _note(effects[key], architecture, before, after)
    for key, effect in sorted(effects.items()):
        if effect.breaks_layout:
            architecture = replace(architecture, requires=architecture.requires | {key: []})
            continue
        void = effect.overwritten
        if default := _default(key, effect.changes, config):
            architecture = _amended(architecture, key, default, effect)
        else:
            void |= _keys(old for old, _ in effect.changes)
        stacks = (stack for layout in architecture.layouts for stack in layout.values())
        if void := void & _keys([*formulas_in(architecture.layouts), *(stack.depth for stack in stacks)]):
            architecture = replace(architecture, voids=architecture.voids | {key: sorted(void)})
    return architecture


def _switched(architecture: Architecture, config: Config) -> Iterator[Config]:
    """Yields the config, and then the same with each switch on that brings in tensors with shapes."""
    yield config
    sets = (each for stack in architecture.layouts[0].values() for each in stack.sets if any(each.parts.values()))
    for key, value in sorted({each.switch for each in sets if each.switch}):
        if flat_config(config).get(key, value) is not value:
            yield with_value(config, key, value)


def _tried(
    architecture: Architecture, model_class: type[PreTrainedModel], config: Config
) -> Iterator[tuple[str, Observation, Observation]]:
    """Yields each undeclared key that alters the tensors, with the tensors without it and with it."""

    def seen(values: Config) -> tuple[Observation, Trace]:
        model, trace = build(model_class, values)
        return observe(model, trace, model_class.config_class(**deepcopy(values)).to_dict(), architecture.naming), trace

    try:
        before, trace = seen(config)
    except Exception:  # a switch may need other keys
        return
    for prefix, section in config_sections(traced_config(model_class, config, Trace())):
        names = {name for owner, name in trace.missed if owner is type(section)} | _legacy_keys(type(section))
        for key in sorted({prefix + name for name in names if not hasattr(section, name)}):
            for trial in _TRIALS:
                try:
                    after, _ = seen(with_value(config, key, trial))
                except Exception:  # the library refuses it
                    continue
                if (after.layouts, after.sizes) != (before.layouts, before.sizes):
                    yield key, before, after
                    break


@cache
def _legacy_keys(config_class: type[PreTrainedConfig]) -> set[str]:
    """Returns the keys that a config takes from its further arguments, mostly the older names of its own."""
    return set(re.findall(r'kwargs\.(?:pop|get)\(\s*"([a-z]\w*)"', inspect.getsource(config_class)))


def _note(effect: Effect, architecture: Architecture, before: Observation, after: Observation) -> None:
    effect.overwritten |= {key for key, value in before.config.items() if after.config.get(key, value) != value}
    for form, layout in enumerate(architecture.layouts):
        effect.breaks_layout |= _breaks(layout, architecture, after, form) > _breaks(layout, architecture, before, form)
        for name in before.layouts[form].keys() & after.layouts[form].keys():
            stack, _, part = split_name(name)
            formulas = (map(settled, each.layouts[form][name]) for each in (before, after))
            axes = zip(*formulas, before.sizes[form][name], after.sizes[form][name], strict=False)
            for number, (old, new, old_size, new_size) in enumerate(axes):
                has_escaped = new == old and new_size != old_size
                effect.formulas[form, stack, part, number, old].add("" if has_escaped else new)


def _breaks(layout: dict[str, ExpectedStack], architecture: Architecture, seen: Observation, form: int) -> bool:
    """Whether a model has another depth than its entry gives, or a block that lacks a part which the entry demands."""
    blocks: dict[str, dict[int | None, set[str]]] = defaultdict(lambda: defaultdict(set))
    for stack, number, part in map(split_name, seen.layouts[form]):
        blocks[stack][number].add(part)
    sizes = Sizes(seen.config, architecture.fallbacks)
    for stack, expected in layout.items():
        if sizes.of(expected.depth) not in (None, len(blocks[stack])) and (blocks[stack] or not expected.may_be_absent):
            return True
        for held in blocks[stack].values():
            for each in expected.sets:
                is_on = each.switch is not None and seen.config.get(each.switch[0]) is each.switch[1]
                if (each.always or is_on or held & each.parts.keys()) and not held >= each.parts.keys():
                    return True
    return False


def _amended(architecture: Architecture, key: str, default: Formula, effect: Effect) -> Architecture:
    """Puts a key into the formulas, in the place of the `default` on which it then falls back."""
    touched = {axis[:2] for axis, news in effect.formulas.items() if news != {axis[-1]}}

    def formula(axis: Axis) -> Formula:
        if axis[-1] and (news := effect.formulas.get(axis)):
            return min(news) if len(news) == 1 else ""
        return (
            "" if axis[:2] in touched and default in axis[-1] else axis[-1]
        )  # it was not seen, and may follow the key

    def amended(form: int, name: str, stack: ExpectedStack) -> ExpectedStack:
        def shapes(part: str, old: list[list[Formula]]) -> list[list[Formula]]:
            return [[formula((form, name, part, *each)) for each in enumerate(shape)] for shape in old]

        sets = [replace(s, parts={part: shapes(part, old) for part, old in s.parts.items()}) for s in stack.sets]
        return replace(stack, sets=sets)

    layouts = [
        {name: amended(form, name, stack) for name, stack in layout.items()}
        for form, layout in enumerate(architecture.layouts)
    ]
    if layouts == architecture.layouts:
        return architecture
    return replace(architecture, layouts=layouts, fallbacks=architecture.fallbacks | {key: [default]})


def _default(key: str, changes: list[tuple[Formula, Formula]], config: Config) -> Formula | None:
    """Returns the one formula in whose place the key stands, or None if it does anything else."""
    for old, new in changes:
        start, is_used, end = new.partition(key)
        default = old.removeprefix(start).removesuffix(end)
        default = default[1:-1] if re.fullmatch(r"\([^()]*\)", default) else default
        sizes = Sizes(flat_config(config), {key: [default]})
        with suppress(SyntaxError):  # the two formulas are bracketed differently
            if is_used and all(sizes.of(before) and sizes.of(before) == sizes.of(after) for before, after in changes):
                return default
    return None


def _keys(formulas: Iterable[Formula]) -> set[str]:
    return set(re.findall(r"[A-Za-z_][\w.]*", " ".join(formulas)))
