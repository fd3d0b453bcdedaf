"""Compares the metadata of two GGUF files."""

import re
from collections.abc import Iterator

from tfdebug.analyzers.commands.compare.report import SettingChange, SettingPart
from tfdebug.analyzers.commands.compare.settings.changes import (
    are_equal,
    changed,
    list_change,
    one_sided,
    token_changes,
)
from tfdebug.loaders.checkpoints.tokenizer_files import as_jinja_reads
from tfdebug.loaders.formats.gguf import TOKENS
from tfdebug.loaders.formats.gguf.header import Metadata

_WITHOUT_EFFECT = re.compile(r"general\.(?!architecture$|sampling\.).*|(quantize|split|imatrix)\..*")
"""Matches the keys that say where a file came from and how it is stored."""


def metadata_changes(a: Metadata, b: Metadata) -> Iterator[SettingChange]:
    """Yields the keys whose values differ, and as notes those that only one file has."""
    for key in dict.fromkeys([*a, *b]):
        if _WITHOUT_EFFECT.fullmatch(key):
            continue
        part, old, new = _part_of(key), a.get(key), b.get(key)
        if part == "chat template" and isinstance(old, str) and isinstance(new, str):
            old, new = as_jinja_reads(old), as_jinja_reads(new)
        if old is None or new is None:
            yield one_sided(part, key, old is not None)
        elif not (isinstance(old, list) and isinstance(new, list)):
            if not are_equal(old, new):
                yield changed(part, key, as_written(old), as_written(new))
        elif key == TOKENS:
            yield from token_changes(dict(enumerate(map(str, old))), dict(enumerate(map(str, new))))
        else:
            yield from list_change(part, key, old, new)


def as_written(value: object) -> object:
    """Returns a float32 as the decimal that it was made from: 1e-05, and not 9.999999747378752e-06."""
    return float(f"{value:.7g}") if isinstance(value, float) else value


def _part_of(key: str) -> SettingPart:
    if key.startswith("tokenizer."):
        return "chat template" if key.startswith("tokenizer.chat_template") else "tokenizer"
    return "GGUF metadata"
