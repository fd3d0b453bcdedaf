"""Builds the classes of one config under many settings, and notes the tensors that each setting gives."""

import copy
import inspect
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from tracing import Config, Trace, build, formula_of, traced_config
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.activations import ACT2FN
from transformers.configuration_utils import ALLOWED_LAYER_TYPES
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, WeightRenaming, revert_weight_conversion

from tfdebug.analyzers.model.architectures.table import Naming, Rename, flat_config, split_name

Shapes = dict[str, tuple[str | None, ...]]
"""The formula of each axis, by canonical name. None says nothing about an axis, and "" that it has no formula."""

_DEPTH_KEY = re.compile(r"(layers?|depth|blocks)$")
_BESIDE_THE_POINT = re.compile(r"(^|\.)_|id2label|label2id|per_layer_config|model_type|token_i[nd]|_eps|initializer")
_SMALL = 8
"""The number of experts that are built, and the size that is tried for a key whose default is null."""


@dataclass
class Observation:
    """The tensors of one class under one config."""

    config: dict[str, Any]
    """Its values, under dotted keys."""
    layouts: tuple[Shapes, Shapes]
    """The tensors as they are saved, and as they are in memory."""
    sizes: tuple[dict[str, torch.Size], dict[str, torch.Size]]
    optional: set[str]
    ties: dict[str, str]
    head: str
    changed: str = ""
    """The key that was changed to get here."""
    before: "Observation | None" = None

    @property
    def kinds(self) -> set[tuple[str, str]]:
        """Each stack and part."""
        return {split_name(name)[::2] for name in self.layouts[0]}

    @property
    def outline(self) -> object:
        """The kinds of block and the ties, which is all that two observations can differ in but their depths."""
        blocks = defaultdict(set)
        for name, shape in self.layouts[0].items():
            stack, number, part = split_name(name)
            blocks[stack, number].add((stack, part, shape))
        return frozenset(map(frozenset, blocks.values())), frozenset(self.ties.values())


@dataclass
class Probed:
    """All that was seen of one class."""

    naming: Naming
    config: Config
    """The small config that the changes started from."""
    observations: list[Observation] = field(default_factory=list)
    requires: dict[str, list[str | bool]] = field(default_factory=dict)
    fallbacks: dict[str, list[str]] = field(default_factory=dict)


class ConfigProbe:
    """Probes the classes that share a config. A change that did nothing to the first is not tried on the others."""

    def __init__(self, classes: list[type[PreTrainedModel]]) -> None:
        self._classes = classes
        self._idle: set[tuple[str, str]] = set()
        self._read: set[str] = set()
        self._fallbacks: dict[str, list[str]] | None = None

    def probe_all(self) -> Iterator[tuple[str, Probed]]:
        """Yields each class that its default config can build."""
        baseline = None
        for model_class in self._classes:
            self._class = model_class
            with suppress(Exception):
                baseline = baseline or self._small_config()
                yield self._class.__name__, self._probe(baseline)

    def _small_config(self) -> Config:
        """Returns the default config, with as few experts and blocks as still give every kind of tensor."""
        config = self._completed({})
        for key, value in flat_config(config).items():
            if re.search(r"experts?(_per_tok)?$", key) and type(value) is int and value > _SMALL:
                with suppress(Exception):
                    config = self._completed(with_value(config, key, _SMALL))
        try:
            kinds = self._kinds(config)
        except Exception:  # some defaults leave out a size that the model needs
            kinds = self._kinds(config := self._with_nulls_filled(config))
        for key, value in flat_config(config).items():
            for depth in (2, 4, 6, 8, 12) if _DEPTH_KEY.search(key) and type(value) is int else ():
                with suppress(Exception):
                    if depth >= value:
                        break
                    smaller = self._completed(_with_depth(config, key, depth))
                    if self._completed(_with_depth(config, key, value)) != config:  # its lists are not derived
                        smaller = self._completed(_with_depth(config, key, depth, keeps_lists=True))
                    if self._kinds(smaller) == kinds:
                        config = smaller
                        break
        return config

    def _completed(self, values: Config) -> Config:
        return json.loads(json.dumps(self._class.config_class(**copy.deepcopy(values)).to_dict()))

    def _kinds(self, config: Config) -> set[tuple[str, str]]:
        return {split_name(name)[::2] for name in build(self._class, config)[0].state_dict()}

    def _probe(self, config: Config) -> Probed:
        model, trace = build(self._class, config)
        is_first = self._fallbacks is None
        if self._fallbacks is None:
            self._fallbacks, self._read = _fallbacks(self._class, config), trace.read
        probed = Probed(_naming(model), config, fallbacks=self._fallbacks)
        first = observe(model, trace, config, probed.naming)
        probed.observations.append(first)
        probed.requires = {key: [value] for key, value in first.config.items() if key.endswith("model_type")}
        # A head may read a key that the first class did not, or be the first to be tied.
        fresh = (trace.read - self._read) | {"tie_word_embeddings"}
        idle, revealing = {(key, value) for key, value in self._idle if _leaf(key) not in fresh}, []
        for changed, observation, its_trace in self._vary(probed, config, first, trace, idle):
            if observation.kinds - first.kinds and all(observation.kinds != each[1].kinds for each in revealing):
                revealing.append((changed, observation, its_trace))
        self._idle = idle if is_first else self._idle
        # A switch that brings in a module also brings in the switches within it.
        for changed, observation, its_trace in revealing:
            new = observation.kinds - first.kinds
            if any(not part.endswith("bias") for _, part in new):
                still_idle = {(key, value) for key, value in idle if _leaf(key) not in its_trace.read - trace.read}
                still_idle -= {each for each in idle if each[1] in ("True", "False")} if len(new) > 3 else set()
                list(self._vary(probed, changed, observation, its_trace, still_idle))
        return probed

    def _vary(
        self, probed: Probed, config: Config, before: Observation, trace: Trace, idle: set[tuple[str, str]]
    ) -> Iterator[tuple[Config, Observation, Trace]]:
        """Changes one key at a time. Yields each change that alters the tensors, and adds the others to `idle`."""
        documented = _documented(self._class, config)
        for key, value in before.config.items():
            if _BESIDE_THE_POINT.search(key) or key == before.changed:
                continue
            working, outlines = [value], {before.outline}
            for trial in _trials(key, value, trace, documented.get(key, "")):
                if (key, repr(trial)) in idle:
                    working.append(trial)
                    continue
                try:
                    changed, model, its_trace = self._build_with(config, key, trial, trace)
                    seen = model and observe(model, its_trace, changed, probed.naming)
                except Exception:  # the library refuses it
                    continue
                working.append(trial)
                is_deeper = seen and len(working) == 2 and len(seen.layouts[0]) != len(before.layouts[0])
                if seen and (is_deeper or seen.outline not in outlines):
                    outlines.add(seen.outline)
                    seen.changed, seen.before = key, before
                    probed.observations.append(seen)
                    yield changed, seen, its_trace
                else:
                    idle.add((key, repr(trial)))
            is_choice = isinstance(value, str) and value not in ACT2FN
            is_stuck = isinstance(value, bool) and len(working) == 1
            if before.before is None and _leaf(key) in trace.read and (is_choice or is_stuck):
                probed.requires[key] = [each for each in working if each not in (None, "other")]

    def _build_with(self, config: Config, key: str, value: Any, trace: Trace) -> tuple[Config, Any, Trace]:
        """Builds the model with one key changed, unless it reads nothing that this changes."""
        is_depth = _DEPTH_KEY.search(key) and type(value) is int and value > 0
        changed = _with_depth(config, key, value, keeps_lists=True) if is_depth else with_value(config, key, value)
        if _leaf(key) not in trace.read and "rope" not in key:
            old, new = flat_config(config), flat_config(self._completed(changed))
            if not any(_leaf(each) in trace.read and new[each] != old.get(each) for each in new):
                return changed, None, trace
        try:
            return changed, *build(self._class, changed)
        except Exception:
            if value is not True:
                raise
        changed = self._with_nulls_filled(changed)  # a switch may need sizes that are null by default
        return changed, *build(self._class, changed)

    def _with_nulls_filled(self, config: Config) -> Config:
        values = flat_config(config)
        for key, text in _documented(self._class, config).items():
            depth = values.get(key.removesuffix(_leaf(key)) + "num_hidden_layers")
            if values.get(key, 0) is not None or "token" in key:
                continue
            if key.endswith("layer_types") and isinstance(depth, int):
                config = with_value(config, key, ["dense" if "mlp" in key else "full_attention"] * depth)
            elif re.match(r"(typing.Optional\[)?int\b", text):
                config = with_value(config, key, _SMALL)
        return config


def _trials(key: str, value: Any, trace: Trace, documentation: str) -> list[Any]:
    """Returns the values to try for a key: those that the code compared it with, or that its documentation names."""
    compared = sorted(trace.compared.get(key, ()), key=repr)
    words = [each for each in compared if isinstance(each, str)]
    kind = documentation.partition("\n")[0]
    trials: list[Any] = []
    if isinstance(value, bool) or (value is None and "bool" in kind):
        trials = [True, False]
    elif isinstance(value, int):
        near = [each + step for each in compared[:4] if isinstance(each, int) for step in (0, 1)]
        trials += [2 * value or 1, *near, *([value // 2] if "head" in key else [])]
        trials += [0, 1] if value <= 2 * _SMALL else []
        if _DEPTH_KEY.search(key):
            trials = [each for each in trials if each is None or each <= 24]
    elif isinstance(value, float):
        trials += [0.0, value / 2] if value else [0.1]
    elif isinstance(value, list):
        items = [*value, *words, *(ALLOWED_LAYER_TYPES if key.endswith("layer_types") else ())]
        if any(isinstance(item, str) for item in value):
            trials += [[item] * len(value) for item in dict.fromkeys(map(str, items))]
        elif all(isinstance(item, int | float) for item in value):
            trials += [[], [0], *([type(item)(scale * item + add) for item in value] for scale, add in _LIST_MAPS)]
    elif value is None and "list" in kind:
        trials += [[0]]
    elif value is None and re.search(r"\b(int|float)\b", kind):
        trials += [_SMALL if "int" in kind else 0.5]
    elif isinstance(value, str) or "str" in kind:
        trials += [*words, *re.findall(r"[\"']([\w+-]+)[\"']", documentation), *(["other"] if words else [])]
    trials += [None] if "None" in kind and "bool" not in kind else []
    return list({repr(each): each for each in trials if each != value or type(each) is not type(value)}.values())


_LIST_MAPS = ((0, 0), (0, 1), (2, 0))
"""A list of numbers is tried with all of them zero, all one, and all doubled."""


def config_sections(config: PreTrainedConfig, prefix: str = "") -> Iterator[tuple[str, PreTrainedConfig]]:
    yield prefix, config
    for key, value in vars(config).items():
        if isinstance(value, PreTrainedConfig):
            yield from config_sections(value, f"{prefix}{key}.")


def _documented(model_class: type[PreTrainedModel], config: Config) -> dict[str, str]:
    """Returns each key's type on one line, and then what the docstring says of it."""
    texts = {}
    for prefix, section in config_sections(model_class.config_class(**copy.deepcopy(config))):
        docstring = inspect.getdoc(type(section)) or ""
        for name, declared in type(section).__dataclass_fields__.items():
            entry = re.search(rf"^( *){name} \(.*(\n\1 +.*)*", docstring, re.MULTILINE)
            texts[prefix + name] = f"{declared.type}\n{entry[0] if entry else ''}"
    return texts


def _fallbacks(model_class: type[PreTrainedModel], config: Config) -> dict[str, list[str]]:
    """Returns each key's other names, and the formula from which the config derives it if it is left out."""
    fallbacks: dict[str, list[str]] = {}
    for prefix, section in config_sections(traced_config(model_class, config, Trace())):
        for alias, name in section.attribute_map.items():
            fallbacks.setdefault(prefix + name, []).append(prefix + alias)
    for key, value in flat_config(config).items():
        if type(value) is int:
            with suppress(Exception):
                found: Any = traced_config(model_class, with_value(config, key, ...), Trace())
                for name in key.split("."):
                    found = getattr(found, name)
                if formula_of(found):
                    fallbacks.setdefault(key, []).append(formula_of(found))
    return fallbacks


def _naming(model: PreTrainedModel) -> Naming:
    prefix = f"{model.base_model_prefix}.".lstrip(".")
    transforms = [each for each in get_model_conversion_mapping(model) if isinstance(each, WeightRenaming)]
    if any(type(each) not in (WeightRenaming, PrefixChange) for each in transforms):
        transforms = []  # these are no substitutions, so the two layouts have to do
    renames = []
    for each in transforms:
        scope = f"{each.scope_prefix}.".lstrip(".")
        scopes = ("",) if each.scope_prefix is None else (prefix + scope, scope)
        renames.append(Rename(each.compiled_sources.pattern, each.target_patterns[0].replace(r"\1", r"\g<2>"), scopes))
    return Naming(prefix, renames)


def observe(model: PreTrainedModel, trace: Trace, config: Config, naming: Naming) -> Observation:
    state = model.state_dict(keep_vars=True)
    live: Shapes = {naming.canonical(name): trace.formulas_of(tensor) for name, tensor in state.items()}
    sizes = {naming.canonical(name): tensor.shape for name, tensor in state.items()}
    saved = {naming.canonical(name): each.shape for name, each in revert_weight_conversion(model, dict(state)).items()}
    converted = [name for name in live if saved.get(name) != sizes[name]]
    axes = {each for name in converted for each in zip(sizes[name], live[name], strict=True)}
    stored = {name: live[name] if sizes.get(name) == size else _converted(size, axes) for name, size in saved.items()}
    ignored = [*(model._keys_to_ignore_on_load_missing or ()), *(model._keys_to_ignore_on_save or ())]
    optional = {
        naming.canonical(name)
        for name, tensor in state.items()
        if not (isinstance(tensor, torch.nn.Parameter) or ".running_" in name)
        or any(re.search(pattern, name) for pattern in ignored)
    }
    output = getattr(model.get_output_embeddings(), "weight", None)
    return Observation(
        config=flat_config(config),
        layouts=(stored, live),
        sizes=(saved, sizes),
        optional=optional,
        ties={naming.canonical(a): naming.canonical(b) for a, b in model.all_tied_weights_keys.items()},
        head=next((naming.canonical(name) for name, tensor in state.items() if tensor is output), ""),
    )


def _converted(shape: torch.Size, axes: set[tuple[int, str | None]]) -> tuple[str | None, ...]:
    """Finds formulas for a tensor that the loader fuses or transposes, among those of the tensors that result."""
    found = [{formula for other, formula in axes if other == size} for size in shape]
    return tuple(each.pop() if len(each) == 1 else None for each in found)


def _leaf(key: str) -> str:
    return key.rpartition(".")[2]


def _section_of(config: Config, key: str) -> Config:
    for name in key.split(".")[:-1]:
        config = config[name]
    return config


def with_value(config: Config, key: str, value: Any) -> Config:
    """Returns a copy with one dotted key set, or for `...` removed."""
    config = copy.deepcopy(config)
    _section_of(config, key)[_leaf(key)] = value
    if value is ...:
        del _section_of(config, key)[_leaf(key)]
    return config


def _with_depth(config: Config, key: str, depth: int, *, keeps_lists: bool = False) -> Config:
    """Returns a copy with another number of blocks. The lists with an item a block follow, or are derived again."""
    old = _section_of(config, key)[_leaf(key)]
    config = with_value(config, key, depth)
    section = _section_of(config, key)
    section.pop("per_layer_config", None)
    for name, value in list(section.items()):
        if isinstance(value, list) and len(value) == old and value:
            if keeps_lists:
                section[name] = (value * depth)[:depth]
            else:
                del section[name]
    return config
