"""Reads all that decides how a folder's tokenizer turns text into ids, in one spelling for all library versions."""

import os
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Struct, field

from tfdebug.loaders.checkpoints.tokenizer import read_tokenizer, token_texts
from tfdebug.loaders.errors import DamagedFileError, TfdebugError
from tfdebug.loaders.formats.json_files import decode_json, read_json_object, read_small_file
from tfdebug.loaders.io import fs
from tfdebug.loaders.io.text import decode_text

DEFAULT_TEMPLATE = "default"

_SENTENCEPIECE = ("tokenizer.model", "spiece.model", "sentencepiece.bpe.model")
_VOCABULARIES = ("tokenizer.json", "vocab.json", "vocab.txt", *_SENTENCEPIECE)
_TEMPLATE, _OLD_TEMPLATE, _MORE_TEMPLATES = "chat_template.jinja", "chat_template.json", "additional_chat_templates"
_DEFINING = (*_VOCABULARIES, "merges.txt", "added_tokens.json")
_FILES = (*_DEFINING, "tokenizer_config.json", "special_tokens_map.json", _TEMPLATE, _OLD_TEMPLATE)
_ROLES = ("bos", "eos", "unk", "pad", "sep", "cls", "mask")
_OPTIONS = (
    *("add_bos_token", "add_eos_token", "add_prefix_space", "do_lower_case", "strip_accents", "tokenize_chinese_chars"),
    *("legacy", "split_special_tokens", "clean_up_tokenization_spaces", "padding_side", "truncation_side"),
    "model_max_length",
)
_NO_LIMIT = 1e20
"""transformers writes 1e30 as the `model_max_length` of a tokenizer that has none."""
_STEP_DEFAULTS = {"use_regex": True, "split": True, "prepend_scheme": "always"}
_STEP_EXTRAS = ("str_rep", "trim_offsets")
"""Fields that change no token: a repeat of another, and how offsets are reported."""


class TokenizerDefinition(Struct, kw_only=True):
    """A tokenizer's vocabulary and the steps around it. A part that the folder lacks is empty."""

    tokens: dict[int, str]
    flags: dict[str, list[str]]
    """For each added token, which of `special`, `lstrip`, `rstrip` and `single_word` it has."""
    merges: list[str]
    scores: list[float]
    model: dict[str, Any]
    """The options of its BPE, WordPiece or Unigram model."""
    steps: dict[str, list[dict[str, Any]]]
    """Its `normalizer`, `pre_tokenizer` and `decoder`, each as a flat list."""
    framing: str | None
    """What is put around a text and around a pair of texts, as in `<s> $A, <s> $A <s> $B`."""
    sentencepiece: bytes
    """A SentencePiece model, unparsed, if there is no other vocabulary."""


class _Model(Struct):
    vocab: dict[str, int] | list[tuple[str, float]] = field(default_factory=dict)
    merges: list[str | tuple[str, str]] = field(default_factory=list)
    unk_token: str | None = None
    continuing_subword_prefix: str | None = None
    end_of_word_suffix: str | None = None
    byte_fallback: bool = False
    ignore_merges: bool = False


class _File(Struct):
    model: _Model = field(default_factory=_Model)
    added_tokens: list[dict[str, Any]] = field(default_factory=list)
    normalizer: dict[str, Any] | None = None
    pre_tokenizer: dict[str, Any] | None = None
    post_processor: dict[str, Any] | None = None
    decoder: dict[str, Any] | None = None


class TokenizerFiles:
    """The files of a tokenizer in a folder. Its methods raise `TfdebugError` for one that cannot be read."""

    def __init__(self, folder: str | None) -> None:
        self._folder = folder or ""
        names = [] if folder is None else [name for name in _FILES if fs.is_file(self._path(name))]
        if folder is not None and fs.is_folder(self._path(_MORE_TEMPLATES)):
            more = (os.path.join(_MORE_TEMPLATES, name) for name in fs.list_folder(self._path(_MORE_TEMPLATES)))
            names += [name for name in more if name.endswith(".jinja")]
        self.names = names

    @property
    def has_vocabulary(self) -> bool:
        return any(name in self.names for name in _VOCABULARIES)

    @property
    def has_config(self) -> bool:
        return "tokenizer_config.json" in self.names

    @property
    def has_template_file(self) -> bool:
        return _TEMPLATE in self.names or _OLD_TEMPLATE in self.names

    def has_same_vocabulary(self, other: "TokenizerFiles") -> bool:
        """Whether all that `definition` reads is the same, byte for byte. That is far quicker to tell than to parse."""
        own, theirs = ([name for name in files.names if name in _DEFINING] for files in (self, other))
        added = [files._config().get("added_tokens_decoder") for files in (self, other)]
        return own == theirs and added[0] == added[1] and all(self._bytes(name) == other._bytes(name) for name in own)

    @property
    def writer(self) -> int | None:
        """The generation of transformers that saved it: 4, 5, or None for a config that names no class."""
        config = self._config()
        return 5 if "backend" in config else 4 if "tokenizer_class" in config else None

    def templates(self) -> dict[str, str]:
        """Returns the chat templates by name. One in a file of its own takes the place of the config's."""
        stated = self._json(_OLD_TEMPLATE).get("chat_template") or self._config().get("chat_template")
        entries = stated if isinstance(stated, list) else [{"name": DEFAULT_TEMPLATE, "template": stated}]
        found = {str(each.get("name")): each.get("template") for each in entries if isinstance(each, dict)}
        for name in self.names:
            if name.endswith(".jinja"):
                label = DEFAULT_TEMPLATE if name == _TEMPLATE else os.path.basename(name).removesuffix(".jinja")
                found[label] = self._bytes(name).decode(errors="replace")
        return {name: as_jinja_reads(text) for name, text in found.items() if isinstance(text, str) and text}

    def definition(self) -> TokenizerDefinition:
        try:
            return self._definition()
        except (DamagedFileError, msgspec.MsgspecError, ValueError, RecursionError) as error:
            raise TfdebugError(f"{self._folder or '.'}: its tokenizer could not be read: {error}") from error

    def _definition(self) -> TokenizerDefinition:
        tokenizer, config = read_tokenizer(self._folder), self._config()
        has_file = "tokenizer.json" in self.names
        file = decode_json(self._bytes("tokenizer.json"), _File) if has_file else _File()
        model = file.model
        options = ("unk_token", "continuing_subword_prefix", "end_of_word_suffix", "byte_fallback", "ignore_merges")
        parts = ("normalizer", "pre_tokenizer", "decoder")
        listed = msgspec.convert(config.get("added_tokens_decoder") or {}, dict[str, dict[str, Any]])
        sentencepiece = [] if tokenizer else [name for name in _SENTENCEPIECE if name in self.names]
        return TokenizerDefinition(
            tokens=tokenizer.tokens if tokenizer else {},
            flags={
                str(token.get("content")): [f for f in ("special", "lstrip", "rstrip", "single_word") if token.get(f)]
                for token in (*file.added_tokens, *listed.values())
            },
            merges=[each if isinstance(each, str) else " ".join(each) for each in model.merges] or self._merges_txt(),
            scores=[score for _, score in model.vocab] if isinstance(model.vocab, list) else [],
            model={key: getattr(model, key) or None for key in options} if has_file else {},
            steps={part: list(_steps(getattr(file, part))) for part in parts} if has_file else {},
            framing=_framing(file.post_processor) if has_file else None,
            sentencepiece=self._bytes(sentencepiece[0]) if sentencepiece else b"",
        )

    def options(self) -> dict[str, Any]:
        """Returns the named tokens, such as `eos_token`, and the options of tokenizer_config.json."""
        config, mapped = self._config(), self._json("special_tokens_map.json")
        named = mapped | config if "added_tokens_decoder" in config else config | mapped  # as transformers has it
        options = {key: config[key] for key in _OPTIONS if key in config}
        if isinstance(limit := options.get("model_max_length"), int | float) and limit > _NO_LIMIT:
            del options["model_max_length"]
        keys = (f"{role}_token" for role in _ROLES)
        return {key: next(token_texts(named[key]), None) for key in keys if key in named} | options

    def _merges_txt(self) -> list[str]:
        lines = decode_text(self._bytes("merges.txt")).split("\n") if "merges.txt" in self.names else []
        return [line.rstrip("\r") for line in lines if line.strip() and not line.startswith("#version")]

    def _config(self) -> dict[str, Any]:
        return self._json("tokenizer_config.json")

    def _json(self, name: str) -> dict[str, Any]:
        try:
            return read_json_object(self._path(name)) if name in self.names else {}
        except DamagedFileError as error:
            raise TfdebugError(f"{self._path(name)}: {error}") from error

    def _bytes(self, name: str) -> bytes:
        return read_small_file(self._path(name))

    def _path(self, name: str) -> str:
        return os.path.join(self._folder, name)


def as_jinja_reads(template: str) -> str:
    """Returns a template with one kind of line ending, and without the last one, which Jinja drops."""
    return template.replace("\r\n", "\n").removesuffix("\n")


def _steps(step: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    """Yields the steps of a part of the pipeline, with sequences flattened and defaults left out."""
    if step is None:
        return
    if step.get("type") == "Sequence":
        for inner in (value for value in step.values() if isinstance(value, list)):
            for each in msgspec.convert(inner, list[dict[str, Any]]):
                yield from _steps(each)
        return
    step = dict(step)
    if step.get("type") == "Metaspace" and step.pop("add_prefix_space", True) is False:
        step["prepend_scheme"] = "never"
    yield {key: value for key, value in step.items() if key not in _STEP_EXTRAS and _STEP_DEFAULTS.get(key) != value}


def _framing(post_processor: dict[str, Any] | None) -> str:
    """Describes what a post-processor adds, in the same words for each class that can add it."""
    for step in _steps(post_processor):
        if step.get("type") == "TemplateProcessing":
            texts = (msgspec.convert(step.get(key, []), list[dict[str, dict[str, Any]]]) for key in ("single", "pair"))
            return ", ".join(" ".join(word for piece in text for word in _words(piece)) for text in texts)
        if step.get("type") in ("BertProcessing", "RobertaProcessing"):
            start, end = (msgspec.convert(step.get(key), tuple[str, int])[0] for key in ("cls", "sep"))
            between = f"{end} {end}" if step["type"] == "RobertaProcessing" else end
            return f"{start} $A {end}, {start} $A {between} $B {end}"
    return "$A, $A $B"


def _words(piece: dict[str, dict[str, Any]]) -> Iterator[str]:
    for kind, fields in piece.items():
        yield f"${fields.get('id')}" if kind == "Sequence" else str(fields.get("id"))
