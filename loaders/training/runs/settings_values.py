"""Flattens a nested config to dotted keys and plain values, without its secrets."""

import re
import zlib
from collections.abc import Iterator
from itertools import islice

from tfdebug.loaders.io.secrets import without_secrets
from tfdebug.loaders.tensors.nested import Tree
from tfdebug.loaders.tensors.tensor import Tensor

Setting = str | int | float | bool | None
"""A setting's value. A list is its text, such as `[0.9, 0.95]`."""

MAX_VALUES = 5000
"""Values that are read of one run. The Trainer has about 150, and verl about 1,000."""
_MAX_SECTION = 500
"""The entries of a section within a config. A larger one is a table, such as `id2label`, and only its size counts."""
_MAX_DEPTH = 8
_MAX_KEY_LENGTH = 200
_MAX_TEXT_LENGTH = 200
"""A longer value is cut, and ends in a checksum so that two such values still differ."""

_SECRET_KEY = re.compile(
    r"secret|passw(or)?d|passphrase|credential|webhook|authorization|connection_?string|cookie"
    r"|(api|access|private|account|license|wandb|comet|openai|ssh|auth)[_-]?key"
    r"|(^|[._-])(auth|pwd|pass|pat|dsn|bearer)($|\.)",
    re.IGNORECASE,
)
_TOKEN_KEY = re.compile(r"token$|(^|\.)key$", re.IGNORECASE)
_VOCABULARY_TOKEN = re.compile(r"(?<![a-z])([be]o[stv]|pad|unk|sep|cls|mask|stop|image|placeholder|per)_?token$")
_SECRET_ARGUMENT = re.compile(r"((?:token|secret|passw(?:or)?d|key)[\"']?(?:[=:] ?|,? )[\"']?)[^\s,\"'\]}]{6,}", re.I)
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9_]{0,17})")
_FLOAT = re.compile(r"[-+]?([0-9]{1,30}\.[0-9]*|\.[0-9]+|[0-9]{1,30}(?=[eE]))([eE][-+]?[0-9]{1,3})?")
_WORDS: dict[str, Setting] = {"true": True, "false": False, "null": None, "none": None, "~": None, "": None}
_SETS = ("target_modules", "modules_to_save", "exclude_modules", "target_parameters")
"""peft writes these lists from a set, in another order each time."""


def flatten(config: Tree) -> dict[str, Setting]:
    """Returns a config's values by dotted key. What is no mapping has none."""
    config = _unwrapped(config)
    if not isinstance(config, dict):
        return {}
    visited = islice(_walk(config, "", _MAX_DEPTH), MAX_VALUES)
    return dict(each for each in visited if each is not None)


def _walk(section: dict[str, Tree], prefix: str, depth: int) -> Iterator[tuple[str, Setting] | None]:
    """Yields once for each value, with None for a section or what is left out, so that the caller can stop in time."""
    for name, stored in section.items():
        key, value = f"{prefix}{name}"[:_MAX_KEY_LENGTH], _unwrapped(stored)
        if isinstance(value, list) and any(isinstance(_unwrapped(item), dict) for item in value[:_MAX_DEPTH]):
            value = {str(place): item for place, item in enumerate(value[:MAX_VALUES])}
        if _is_secret(key, value) or isinstance(value, Tensor | bytes | bytearray):
            yield None
        elif isinstance(value, dict) and len(value) > _MAX_SECTION:
            yield key, f"{len(value):,} entries"
        elif isinstance(value, dict):
            yield None
            if depth:  # `<<` is YAML's merge of another section into this one
                yield from _walk(value, prefix if name == "<<" else f"{key}.", depth - 1)
        else:
            yield key, _list_text(value, is_set=name in _SETS) if isinstance(value, list) else _scalar(value)


def _is_secret(key: str, value: Tree) -> bool:
    """Whether a key names a credential. A `token` that is a number or a truth value is a model's."""
    is_token = _TOKEN_KEY.search(key) and not _VOCABULARY_TOKEN.search(key)
    is_plain = isinstance(value, str | int | float) and not isinstance(_scalar(value), str)
    return bool(_SECRET_KEY.search(key) or (is_token and not is_plain))


def _unwrapped(value: Tree) -> Tree:
    """Returns what a pickled enum, path or OmegaConf node stands for."""
    if isinstance(value, dict):
        if "_metadata" in value and "_parent" in value:
            return value.get("_content", value.get("_val"))
        arguments = value.get("args")
        if len(value) == 1 and isinstance(arguments, list) and all(isinstance(each, str | int) for each in arguments):
            return "/".join(map(str, arguments[:_MAX_KEY_LENGTH])).replace("//", "/", arguments[:1] == ["/"])
    return value


def _scalar(value: object) -> Setting:
    """Returns a plain value. Text that spells a number or a truth value becomes one, as MLflow and YAML need."""
    if value is None or isinstance(value, bool | float):
        return value
    if isinstance(value, int):
        return value if abs(value) < 2**63 else f"a number of {value.bit_length():,} bits"
    text = str(value).strip()
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if _INTEGER.fullmatch(text):
        return int(text.replace("_", ""))
    return float(text) if _FLOAT.fullmatch(text) else _short_text(text)


def _list_text(items: list[Tree], *, is_set: bool) -> str:
    def text_of(item: Tree) -> str:
        if isinstance(item, list):
            return f"[{', '.join(text_of(None if isinstance(each, list) else each) for each in item[:_MAX_DEPTH])}]"
        return "..." if isinstance(item, dict | Tensor | bytes | bytearray) else str(_scalar(item))

    texts = [text_of(_unwrapped(item)) for item in items[:_MAX_TEXT_LENGTH]]
    return _short_text(f"[{', '.join(sorted(texts) if is_set else texts)}]")


def _short_text(text: str) -> str:
    """Returns text without credentials or an object's address, and of a length that can be shown."""
    shown = _ADDRESS.sub("", text[: 4 * _MAX_TEXT_LENGTH])
    shown = _SECRET_ARGUMENT.sub(r"\1***", without_secrets(shown))
    if len(shown) <= _MAX_TEXT_LENGTH:
        return shown
    checksum = zlib.crc32((shown + text[4 * _MAX_TEXT_LENGTH : 2**16]).encode(errors="replace"))
    return f"{shown[: _MAX_TEXT_LENGTH - 12]}... {checksum:08x}"
