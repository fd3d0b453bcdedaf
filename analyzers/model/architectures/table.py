"""The table of transformers' architectures, which `make tables` generates.

It holds only what was true under every config that the script tried, so it demands too little and never too much.
"""

import re
from collections.abc import Mapping
from functools import cache, cached_property
from pathlib import Path

import msgspec
from msgspec import Raw, Struct

TABLE_PATH = Path(__file__).with_name("table.json")
OUTSIDE = ""
"""The stack of the tensors that lie in no block."""

Formula = str
"""A size in terms of a config's keys, such as `num_key_value_heads*head_dim`. It is empty if it is not known."""

_NUMBER = re.compile(r"(?:(?<![^.])|(?<=\.expert_))[0-9]{1,9}(?![^.])")
_MAX_RENAMED_LENGTH = 500
"""Longer names are left as they are, since some renames take quadratic time."""


class PartSet(Struct, frozen=True, omit_defaults=True):
    """Tensors of a block that come together: one that has any of them needs all."""

    parts: dict[str, list[list[Formula]]]
    """The shapes that each may have, by its name within the block. A bias has none, and is left to its weight."""
    always: bool = False
    switch: tuple[str, bool] | None = None
    """A key of the config, and the value with which every block has them."""


class ExpectedStack(Struct, omit_defaults=True, dict=True):
    """What the blocks of one list hold."""

    sets: list[PartSet]
    depth: Formula = ""
    """The key that counts the blocks."""
    may_be_absent: bool = False
    may_loop: bool = False
    """Whether the depth may count several passes through the stored blocks."""
    one_of: list[list[int]] = []
    """Indices of sets of which every block has one, as with attention or a state-space layer in a hybrid."""
    optional: list[str] = []
    """Further parts that are no strangers, such as buffers."""

    @cached_property
    def parts(self) -> dict[str, list[list[Formula]]]:
        """Every part that a block may have, with its shapes."""
        shapes = {part: shapes for each in self.sets for part, shapes in each.parts.items()}
        return {part: [] for part in self.optional} | shapes


class Rename(Struct, frozen=True, array_like=True):
    """A substitution that the loader applies to the stored names that start with one of `scopes`."""

    pattern: str
    replacement: str
    scopes: tuple[str, ...] = ("",)


class Naming(Struct, frozen=True, omit_defaults=True):
    """The spellings of a name that the loader takes for the same."""

    prefix: str = ""
    """The attribute that holds the base model, with its dot. A name may have it or not."""
    renames: list[Rename] = []

    def canonical(self, name: str) -> str:
        for rename in self.renames if len(name) <= _MAX_RENAMED_LENGTH else ():
            if (scope := next((each for each in rename.scopes if name.startswith(each)), None)) is not None:
                name = scope + re.sub(rename.pattern, rename.replacement, name[len(scope) :], count=1)
        return name.removeprefix(self.prefix)


class Architecture(Struct, frozen=True, omit_defaults=True):
    """What one class of model calls for. All its names are canonical."""

    naming: Naming
    layouts: list[dict[str, ExpectedStack]]
    """The stacks by their names, such as `layers.*`: as saved, and then as in memory if the loader converts them."""
    requires: dict[str, list[str | bool]] = {}
    """For some keys of the config, the only values that were tried."""
    fallbacks: dict[str, list[Formula]] = {}
    """What stands for a key that the config leaves out: its other names, or how it is derived."""
    voids: dict[str, list[str]] = {}
    """For keys that the config's class does not declare, the keys that no longer give a size if one is stated."""
    ties: list[list[str]] = []
    """Names that may share one stored tensor."""
    head: str = ""
    """The one of those that must be stored if the config unties it."""
    is_untied_by_default: bool = False
    outside_base: list[str] = []
    """The modules that are no part of the base model, and so have no prefix."""


class _Table(Struct):
    base_classes: dict[str, str]
    classes: dict[str, Raw]
    namings: dict[str, Raw]
    stacks: dict[str, Raw]


def split_name(name: str) -> tuple[str, int | None, str]:
    """Splits a name into its stack, its block and its part: `layers.*`, 3 and `.experts.*.weight`."""
    if (found := _NUMBER.search(name)) is None:
        return OUTSIDE, None, name
    return name[: found.start()] + "*", int(found[0]), _NUMBER.sub("*", name[found.end() :])


def module_in_block(part: str) -> str:
    """Returns the module directly under its block that a part lies in, such as `mlp`."""
    return part.lstrip(".").partition(".")[0]


def flat_config(config: Mapping[str, object], prefix: str = "") -> dict[str, object]:
    """Returns a config's values under the dotted keys that formulas use, such as `text_config.hidden_size`."""
    flat: dict[str, object] = {}
    for key, value in config.items():
        flat |= flat_config(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def base_class_of(model_type: str) -> str | None:
    """Returns the class without a head that transformers builds for a `model_type`, if the table has it."""
    return _table().base_classes.get(model_type)


def architecture_named(name: str) -> Architecture | None:
    """Returns the entry of a class such as `LlamaForCausalLM`, if the table has one."""
    table = _table()
    if name not in table.classes:
        return None
    # Classes share their namings and stacks, which the file holds once each, under a hash.
    entry = msgspec.json.decode(table.classes[name])
    entry["naming"] = msgspec.json.decode(table.namings[entry["naming"]])
    entry["layouts"] = [
        {stack: msgspec.json.decode(table.stacks[key]) for stack, key in layout.items()} for layout in entry["layouts"]
    ]
    return msgspec.convert(entry, Architecture)


@cache
def _table() -> _Table:
    return msgspec.json.decode(TABLE_PATH.read_bytes(), type=_Table)
