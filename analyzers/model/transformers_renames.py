"""The names that transformers gives stored tensors as it loads them. An adapter is saved under those.

`scripts/write_transformers_renames.py` writes the table, which has a list of conversions for each model type.
"""

import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

_MAX_NESTING = 3


class Conversion(Struct):
    """What one class of transformers does to the tensors that it loads."""

    renames: list[tuple[str, str]]
    """Regular expressions with their replacements, in order."""
    rebuilt: list[str]
    """The last words of the modules whose weights it splits or joins from stored ones."""

    def rename(self, name: str) -> str:
        for pattern, replacement in self.renames:
            if found := re.search(pattern, name):
                name = name.replace(
                    found[0], replacement.replace(r"\1", (found[1] or "") if found.re.groups else ""), 1
                )
        return name


def conversions_for(config: dict[str, Any]) -> list[Conversion]:
    """Returns the conversions of a model's type, and of those of the models within it."""
    own, *inner = (_table().get(model_type, []) for model_type in dict.fromkeys(_model_types(config)))
    return own + [_at_any_depth(each) for conversions in inner for each in conversions]


def _at_any_depth(conversion: Conversion) -> Conversion:
    """Returns the conversion of a model that lies within another, where its names start after a dot."""
    renames = [(re.sub(r"^\^", "(?<![^.])", pattern), new) for pattern, new in conversion.renames]
    return Conversion(renames, conversion.rebuilt)


def _model_types(config: dict[str, Any], depth: int = 0) -> Iterator[str]:
    yield str(config.get("model_type"))
    for value in config.values():
        if isinstance(value, dict) and depth < _MAX_NESTING:
            yield from _model_types(value, depth + 1)


@cache
def _table() -> dict[str, list[Conversion]]:
    return msgspec.json.decode(Path(__file__).with_suffix(".json").read_bytes(), type=dict[str, list[Conversion]])
