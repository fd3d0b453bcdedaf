"""The tokens that a folder's tokenizer can produce, and which of the special ones are in use."""

import os
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Struct, field

from tfdebug.loaders.checkpoints.configs import GENERATION_CONFIG
from tfdebug.loaders.errors import DamagedFileError, TfdebugError
from tfdebug.loaders.formats.json_files import decode_json, read_json_object, read_small_file
from tfdebug.loaders.io import fs
from tfdebug.loaders.io.text import decode_text
from tfdebug.loaders.tensors.checkpoint import Component


class Tokenizer(Struct):
    """A tokenizer's tokens by id, and the ids of each special kind."""

    tokens: dict[int, str]
    added: set[int]
    """Tokens that were added by hand, as opposed to learned from text."""
    special: set[int]
    in_use: set[int]
    """Added tokens that start or stop generation, or that the chat template writes."""
    padding: set[int]
    named: dict[str, str]
    """The text of the `bos`, `eos`, `pad` and `mask` tokens, as far as the tokenizer's config gives them."""
    chat_template: str
    """The Jinja source; empty if there is none."""

    def describe(self, token_id: int) -> str:
        """Returns a token as a message names it."""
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
    """Returns the tokenizer beside a model, or why there is none. A bare SentencePiece model is not read."""
    try:
        tokenizer = None if component.folder is None else read_tokenizer(component.folder)
    except (DamagedFileError, TfdebugError, msgspec.MsgspecError, ValueError, RecursionError) as error:
        return f"the tokenizer's files could not be read: {error}"
    return tokenizer or "no tokenizer beside the weights"


def read_tokenizer(folder: str) -> Tokenizer | None:
    """Returns the tokenizer in a folder, if there is one. `tokenizer_or_reason` lists what it may raise."""

    def path_of(name: str) -> str | None:
        path = os.path.join(folder, name)
        return path if fs.is_file(path) else None

    def json_object(name: str) -> dict[str, Any]:
        return read_json_object(path) if (path := path_of(name)) else {}

    if path := path_of("tokenizer.json"):
        file = decode_json(read_small_file(path), _TokenizerFile)
    elif path_of("vocab.json"):
        file = _TokenizerFile(_Model(msgspec.convert(json_object("vocab.json"), dict[str, int])))
    elif path := path_of("vocab.txt"):
        lines = decode_text(read_small_file(path)).removesuffix("\n").split("\n")
        file = _TokenizerFile(_Model([(line.rstrip("\r"), 0) for line in lines]))
    else:
        return None
    config = json_object("tokenizer_config.json")
    vocab = file.model.vocab
    if isinstance(vocab, dict):
        tokens = dict(zip(vocab.values(), vocab, strict=True))
    else:
        tokens = dict(enumerate(token for token, _ in vocab))

    listed = msgspec.convert(json_object("added_tokens.json"), dict[str, int])
    added = {token_id: _AddedToken(content) for content, token_id in listed.items()}
    added |= {token.id: token for token in file.added_tokens}
    added |= msgspec.convert(config.get("added_tokens_decoder") or {}, dict[int, _AddedToken], str_keys=True)
    tokens |= {token_id: token.content for token_id, token in added.items()}

    template = str(config.get("chat_template") or json_object("chat_template.json").get("chat_template") or "")
    if path := path_of("chat_template.jinja"):
        template += read_small_file(path).decode()  # transformers reads it only as UTF-8
    named = {kind: text for kind in ("bos", "eos", "pad", "mask") for text in token_texts(config.get(f"{kind}_token"))}
    stops = json_object(GENERATION_CONFIG).get("eos_token_id")
    in_use = {token_id for token_id in (stops if isinstance(stops, list) else [stops]) if isinstance(token_id, int)}
    bos_and_eos = {named.get("bos"), named.get("eos")}
    in_use |= {i for i in added if tokens[i] in bos_and_eos or (tokens[i].strip() and tokens[i] in template)}
    special = {i for i, token in added.items() if token.special or token.content == named.get("mask")}
    padding = {i for i in added if tokens[i] == named.get("pad")}
    return Tokenizer(
        tokens=tokens,
        added=set(added),
        special=special,
        in_use=in_use,
        padding=padding,
        named=named,
        chat_template=template,
    )


def token_texts(value: object) -> Iterator[str]:
    """Yields the text of a special token, which is given as a string, or as an object with `content`."""
    value = value.get("content") if isinstance(value, dict) else value
    if isinstance(value, str):
        yield value
