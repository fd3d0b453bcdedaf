"""The tokens that a folder's tokenizer can produce, and which of the special ones are in use."""

import os
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Struct, field

from tfdebug.loaders.errors import DamagedFileError, TfdebugError
from tfdebug.loaders.formats.json_files import read_json_object, read_small_file
from tfdebug.loaders.io import fs
from tfdebug.loaders.io.text import decode_text
from tfdebug.loaders.tensors.checkpoint import Component


class Tokenizer(Struct):
    tokens: dict[int, str]
    added: set[int]
    """Tokens that were added by hand, as opposed to learned from text."""
    special: set[int]
    in_use: set[int]
    """Added tokens that start or stop generation, or that the chat template writes."""
    padding: set[int]

    def describe(self, token_id: int) -> str:
        return f"{self.tokens[token_id][:40]!r} ({token_id})" if token_id in self.tokens else f"row {token_id}"


class _AddedToken(Struct):
    content: str
    id: int = -1
    special: bool = False


class _Model(Struct):
    vocab: dict[str, int] | list[tuple[str, float]] = field(default_factory=dict)


class _TokenizerFile(Struct):
    model: _Model
    added_tokens: list[_AddedToken] = field(default_factory=list)


def tokenizer_or_reason(component: Component) -> Tokenizer | str:
    """The tokenizer beside a model, or why there is none. A bare SentencePiece model is not read."""
    try:
        return (component.folder is not None and _load(component.folder)) or "no tokenizer beside the weights"
    except (DamagedFileError, TfdebugError, msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        return f"the tokenizer's files could not be read: {error}"


def _load(folder: str) -> Tokenizer | None:
    def exists(name: str) -> str | None:
        return path if fs.is_file(path := os.path.join(folder, name)) else None

    def json_object(name: str) -> dict[str, Any]:
        return read_json_object(path) if (path := exists(name)) else {}

    if path := exists("tokenizer.json"):
        file = _read_tokenizer_json(path)
    elif exists("vocab.json"):
        file = _TokenizerFile(_Model(msgspec.convert(json_object("vocab.json"), dict[str, int])))
    elif path := exists("vocab.txt"):
        lines = decode_text(read_small_file(path)).removesuffix("\n").split("\n")
        file = _TokenizerFile(_Model([(line.rstrip("\r"), 0) for line in lines]))
    else:
        return None
    vocab, config = file.model.vocab, json_object("tokenizer_config.json")
    tokens = dict(
        zip(vocab.values(), vocab, strict=True) if isinstance(vocab, dict) else enumerate(t for t, _ in vocab)
    )

    listed = msgspec.convert(json_object("added_tokens.json"), dict[str, int])
    added = {token_id: _AddedToken(content) for content, token_id in listed.items()}
    added |= {token.id: token for token in file.added_tokens}
    added |= msgspec.convert(config.get("added_tokens_decoder") or {}, dict[int, _AddedToken], str_keys=True)
    tokens |= {token_id: token.content for token_id, token in added.items()}

    template = str(config.get("chat_template") or "")
    if path := exists("chat_template.jinja"):
        template += decode_text(read_small_file(path))
    named = {kind: set(_strings(config.get(f"{kind}_token"))) for kind in ("bos", "eos", "pad", "mask")}
    stops = json_object("generation_config.json").get("eos_token_id")
    in_use = {token_id for token_id in (stops if isinstance(stops, list) else [stops]) if isinstance(token_id, int)}
    in_use |= {
        i for i in added if tokens[i] in named["bos"] | named["eos"] or (tokens[i].strip() and tokens[i] in template)
    }
    special = {i for i, token in added.items() if token.special or token.content in named["mask"]}
    return Tokenizer(tokens, set(added), special, in_use, {i for i in added if tokens[i] in named["pad"]})


def _read_tokenizer_json(path: str) -> _TokenizerFile:
    data = read_small_file(path)
    try:
        return msgspec.json.decode(data, type=_TokenizerFile)
    except (msgspec.DecodeError, UnicodeError):  # it may not be plain UTF-8
        return msgspec.json.decode(decode_text(data), type=_TokenizerFile)


def _strings(value: object) -> Iterator[str]:
    """A special token is given as a string, or as an object with `content`."""
    value = value.get("content") if isinstance(value, dict) else value
    if isinstance(value, str):
        yield value
