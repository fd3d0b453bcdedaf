"""Checks a GGUF file's metadata against the source's config and tokenizer.

A key that the file lacks counts as llama.cpp's default. That is a fault if the source has a different value, or if
llama.cpp requires the key. A missing tokenizer is only a note. Token types, scores and the pre-tokenizer's name are not
checked.
"""

import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from tfdebug.analyzers.commands.compare.conversion.gguf_layout import HEAD_COUNT_KEYS
from tfdebug.analyzers.commands.compare.pairs import Conversion, Fault
from tfdebug.analyzers.commands.compare.report import SettingPart
from tfdebug.analyzers.commands.compare.settings.changes import described, excerpts, shown
from tfdebug.analyzers.commands.compare.settings.gguf import as_written
from tfdebug.analyzers.core.wording import counted
from tfdebug.analyzers.model.config_settings import ROPE_TYPE, ConfigSettings, read_settings
from tfdebug.analyzers.model.gguf_architectures import ARCHITECTURES
from tfdebug.loaders.checkpoints.configs import read_generation_config
from tfdebug.loaders.checkpoints.tokenizer_files import (
    DEFAULT_TEMPLATE,
    TokenizerDefinition,
    TokenizerFiles,
    as_jinja_reads,
)
from tfdebug.loaders.errors import DamagedFileError, TfdebugError
from tfdebug.loaders.formats.gguf import TOKENS
from tfdebug.loaders.formats.gguf.header import Metadata
from tfdebug.loaders.tensors.reader import Reader

_EPSILON_KEYS = ("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "norm_eps", "norm_epsilon")
_CONFIG_KEYS = {
    "block_count": ("num_hidden_layers", "n_layer"),
    "embedding_length": ("hidden_size", "n_embd"),
    "feed_forward_length": ("intermediate_size", "n_inner"),
    "attention.head_count": HEAD_COUNT_KEYS,
    "attention.head_count_kv": ("num_key_value_heads",),
    "attention.key_length": ("head_dim",),
    "attention.value_length": ("head_dim",),
    "attention.layer_norm_rms_epsilon": _EPSILON_KEYS,
    "attention.layer_norm_epsilon": _EPSILON_KEYS,
    "attention.sliding_window": ("sliding_window",),
    "attention.scale": ("attention_multiplier",),
    "attention.clamp_kqv": ("clip_qkv",),
    "rope.freq_base": ("rope_theta",),
    "rope.freq_base_swa": ("rope_local_base_freq",),
    "rope.scaling.factor": ("rope_scaling.factor",),
    "rope.scaling.original_context_length": ("rope_scaling.original_max_position_embeddings",),
    "context_length": ("max_position_embeddings", "n_positions", "n_ctx", "model_max_length"),
    "expert_count": ("num_local_experts", "num_experts"),
    "expert_used_count": ("num_experts_per_tok",),
    "expert_feed_forward_length": ("moe_intermediate_size",),
    "attn_logit_softcapping": ("attn_logit_softcapping",),
    "final_logit_softcapping": ("final_logit_softcapping",),
    "embedding_scale": ("embedding_multiplier",),
    "residual_scale": ("residual_multiplier",),
    "logit_scale": ("logit_scale", "logits_scaling"),
    "use_parallel_residual": ("use_parallel_residual",),
    "vocab_size": ("vocab_size",),
}
"""For each of GGUF's keys, after the architecture's name, the keys of a config that it may be made from."""

_DEFAULTS = {
    "rope.freq_base": 10_000,
    "expert_count": 0,
    "expert_used_count": 0,
    "embedding_scale": 1,
    "residual_scale": 1,
    "logit_scale": 1,
}
"""What llama.cpp takes for a key that the file lacks. It derives some more from other keys."""
_REQUIRED = ("block_count", "embedding_length", "attention.head_count")
_EPSILONS = ("attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon")
_STATED_SCALINGS = ("linear", "yarn")
_FLOAT32_TOLERANCE = 1e-6
_ROPE_TABLE_TOLERANCE = 1e-3
_TEMPLATE = "tokenizer.chat_template"
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_BYTE = re.compile(r"<0x[0-9A-Fa-f]{2}>")

_REMEDY = "Convert again from this source, or correct the key with gguf-set-metadata."
_ABSENCE_REMEDY = "Convert again from this source, with a converter that writes this key."
_TOKENIZER_REMEDY = "Convert again, with this source's tokenizer."


def metadata_faults(conversion: Conversion, reader: Reader) -> list[Fault]:
    """Returns where the metadata disagrees with the source, also by what llama.cpp makes of an absent key."""
    try:
        check = _Check(conversion)
    except (DamagedFileError, TfdebugError) as error:
        conversion.not_checked.append(f"the metadata could not be read: {error}")
        return []
    if not check.config.stated:
        conversion.not_checked.append("the source has no config to check the metadata against")
    faults = [*check.numbers(), *check.rope(), *check.rope_table(reader)]
    try:
        faults += list(check.tokenizer()) or check.token_count()
    except TfdebugError as error:
        conversion.not_checked.append(str(error))
    return faults


class _Check:
    def __init__(self, conversion: Conversion) -> None:
        self._conversion = conversion
        self._component = conversion.source.anatomy.components[0]
        self._metadata: Metadata = conversion.target.gguf_metadata()
        self.config: ConfigSettings = read_settings(self._component.config)

    def numbers(self) -> Iterator[Fault]:
        required, defaults = self._required_keys(), self._defaults()
        for key, spellings in _CONFIG_KEYS.items():
            values = {each: value for each in spellings if _is_number(value := self.config.of_text_model(each))}
            stated = self._stated(key)
            used: Any = defaults.get(key) if stated is None else stated
            if values and stated is None and key in required:
                yield Fault(
                    f"{self._conversion.architecture}.{key}, which llama.cpp needs, is missing", _ABSENCE_REMEDY
                )
            elif values and _is_number(used) and not any(_are_close(used, value) for value in values.values()):
                yield self._disagreement(key, used, *next(iter(values.items())))

    def _required_keys(self) -> list[str | None]:
        """Returns the keys without which llama.cpp refuses the file or drops a feature."""
        keys = [*_REQUIRED, ARCHITECTURES[str(self._conversion.architecture)].needs_key]
        if self._stated("expert_feed_forward_length") is None:
            keys.append("feed_forward_length")
        if all(self._stated(key) is None for key in _EPSILONS):
            keys.append(_EPSILONS[self.config.of_text_model("rms_norm_eps") is None])
        return keys

    def _defaults(self) -> dict[str, Any]:
        """Returns what llama.cpp takes for each key that it can do without."""
        width, heads = self._stated("embedding_length"), self._stated("attention.head_count")
        defaults: dict[str, Any] = _DEFAULTS | {"attention.head_count_kv": heads}
        if type(width) is int and type(heads) is int and 0 < heads <= width:
            defaults |= dict.fromkeys(("attention.key_length", "attention.value_length"), size := width // heads)
            defaults["attention.scale"] = size**-0.5
        if self.config.of_text_model(ROPE_TYPE) in _STATED_SCALINGS:
            defaults["rope.scaling.factor"] = self._stated("rope.scale_linear") or 1
        if self._stated("rope.scaling.type") == "yarn":
            defaults["rope.scaling.original_context_length"] = self._stated("context_length")
        return defaults

    def rope(self) -> Iterator[Fault]:
        config = self.config
        kind, stated = config.of_text_model(ROPE_TYPE), self._stated("rope.scaling.type")
        if stated is None and kind == "yarn":
            yield self._disagreement("rope.scaling.type", "linear", "rope_type", kind)
        elif config.stated and stated not in (None, kind) and (kind in _STATED_SCALINGS or stated in _STATED_SCALINGS):
            yield self._disagreement("rope.scaling.type", stated, "rope_type", kind)
        size, share = config.of_text_model("head_dim"), config.of_text_model("partial_rotary_factor")
        stated = self._stated("rope.dimension_count")
        if stated is None:
            stated = size  # llama.cpp then rotates the whole head
        if _is_number(size) and _is_number(share) and _is_number(stated) and abs(stated - size * share) >= 1:
            yield self._disagreement("rope.dimension_count", stated, "rotary size", int(size * share))

    def rope_table(self, reader: Reader) -> Iterator[Fault]:
        """Checks the table that stands for Llama 3's rope scaling, which has no key in GGUF."""
        config, target = self.config, self._conversion.target
        keys = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
        values = [config.of_text_model(key) for key in ("rope_theta", *(f"rope_scaling.{key}" for key in keys))]
        if config.of_text_model(ROPE_TYPE) != "llama3" or not all(_is_number(each) and each > 0 for each in values):
            return
        table = next((t for t in target.checkpoint.other_weights if t.name == "rope_freqs.weight"), None)
        remedy = "Convert again, with a converter that knows Llama 3's rope scaling."
        if table is None and not target.may_hide_tensors and not target.checkpoint.part_of:
            yield Fault("rope_freqs.weight, which holds the source's llama3 rope scaling, is missing", remedy)
        elif table and not table.unreadable and 2 * table.count == config.of_text_model("head_dim"):
            expected = _llama3_divisors(table.count, *values)
            if not np.allclose(reader.values(table, 0, table.count), expected, rtol=_ROPE_TABLE_TOLERANCE):
                yield Fault("rope_freqs.weight is not what the source's llama3 rope scaling gives", remedy)

    def tokenizer(self) -> Iterator[Fault]:
        files = TokenizerFiles(self._component.folder)
        source, tokens = files.definition(), self._metadata.get(TOKENS)
        if isinstance(tokens, list) and source.tokens:
            yield from self._vocabulary(source, [str(token) for token in tokens])
        elif isinstance(tokens, list) and files.has_vocabulary:
            self._conversion.not_checked.append("the source's vocabulary is a SentencePiece model, which is not read")
        elif isinstance(tokens, list):
            self._note("tokenizer", TOKENS, "the source has no vocabulary", is_in_gguf=True)
        elif files.has_vocabulary:
            self._note("tokenizer", TOKENS, "the source has a tokenizer")
        yield from self._token_ids(source, files.options())
        template, stated = files.templates().get(DEFAULT_TEMPLATE), self._metadata.get(_TEMPLATE)
        if template and stated is None:
            self._note("chat template", _TEMPLATE, "the source has a chat template")
        elif not template and stated and files.names:
            self._note("chat template", _TEMPLATE, "the source has no chat template", is_in_gguf=True)
        elif template and (text := as_jinja_reads(str(stated))) != template:
            own, theirs = map(shown, excerpts(text, template))
            yield Fault(
                "the chat template differs from the source's", _TOKENIZER_REMEDY, example=f"{own} instead of {theirs}"
            )

    def token_count(self) -> list[Fault]:
        """Checks that the embedding has a row for each token and no more, without which llama.cpp refuses the file."""
        tokens, anatomy = self._metadata.get(TOKENS), self._conversion.target.anatomy
        index = anatomy.index_of.get("token_embd.weight")
        shape = () if index is None else anatomy.tensors[index].shape
        if not isinstance(tokens, list) or len(shape) != 2 or shape[0] == len(tokens):
            return []
        cause = f"the vocabulary has {counted(len(tokens), 'token')}, but the embedding has {counted(shape[0], 'row')}"
        return [Fault(cause, _TOKENIZER_REMEDY)]

    def _vocabulary(self, source: TokenizerDefinition, tokens: list[str]) -> Iterator[Fault]:
        is_wordpiece = self._metadata.get("tokenizer.ggml.model") == "bert"
        wrong = [
            token
            for token, text in sorted(source.tokens.items())
            if 0 <= token < len(tokens)
            and not _is_spelling_of(tokens[token], text, is_wordpiece)
            # The converter stores an added token as the tokenizer decodes it.
            and not (text in source.flags and (not text.isascii() or tokens[token].strip() == text.strip()))
        ]
        if wrong:
            example = f"{wrong[0]} is {shown(tokens[wrong[0]])}, not {shown(source.tokens[wrong[0]])}"
            yield Fault(
                f"the vocabulary differs from the source's at {counted(len(wrong), 'id')}",
                _TOKENIZER_REMEDY,
                (),
                example,
            )
        size = self.config.of_text_model("vocab_size")  # a token beyond it has no embedding
        if _is_number(size) and (lost := sum(len(tokens) <= token < size for token in source.tokens)):
            yield Fault(f"the vocabulary lacks the source's last {counted(lost, 'token')}", _TOKENIZER_REMEDY)
        merges = self._metadata.get("tokenizer.ggml.merges")
        if isinstance(merges, list) and source.merges and not _are_same_merges(merges, source.merges):
            yield Fault("the tokenizer's merges differ from the source's", _TOKENIZER_REMEDY)

    def _token_ids(self, source: TokenizerDefinition, options: dict[str, Any]) -> Iterator[Fault]:
        """Checks that the start and stop tokens are among those that any file of the source gives that role."""
        generation = read_generation_config(self._component) or {}
        for role, stand_in in (("bos", "cls"), ("eos", "sep")):
            key = f"{role}_token_id"
            texts = {options.get(f"{each}_token") for each in (role, stand_in)}
            named = [token for token, text in source.tokens.items() if text in texts]
            if options.get(f"{role}_token") and not named:
                continue  # the converter goes by that token, whose id is not known here
            given = (self.config.of_text_model(key), self.config.stated.get(key), generation.get(key))
            ids = named + [
                i for value in given for i in (value if isinstance(value, list) else [value]) if _is_number(i)
            ]
            if ids and _is_number(stated := self._metadata.get(f"tokenizer.ggml.{key}")) and stated not in ids:
                cause = f"tokenizer.ggml.{key} is {stated}, but the source's {key} is {shown(ids[0])}"
                yield Fault(cause, _REMEDY)

    def _stated(self, key: str) -> Any:
        return self._metadata.get(f"{self._conversion.architecture}.{key}")

    def _disagreement(self, key: str, used: object, source_key: str, value: object) -> Fault:
        """Builds the fault of a key whose value in llama.cpp, stated or not, is not the source's."""
        is_absent = self._stated(key) is None
        state, remedy = ("missing, so llama.cpp assumes ", _ABSENCE_REMEDY) if is_absent else ("", _REMEDY)
        own = f"{self._conversion.architecture}.{key} is {state}{shown(as_written(used))}"
        return Fault(f"{own}, but the source's {source_key} is {shown(value)}", remedy)

    def _note(self, part: SettingPart, key: str, reason: str, *, is_in_gguf: bool = False) -> None:
        message = f"the GGUF file {'has' if is_in_gguf else 'lacks'} {key}, but {reason}"
        self._conversion.notes.append(described(part, key, message, is_note=True))


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not abs(value) > 1e38


def _are_close(a: float, b: float) -> bool:
    return a == b if isinstance(a, int) else math.isclose(a, b, rel_tol=_FLOAT32_TOLERANCE)


def _is_spelling_of(stored: str, token: str, is_wordpiece: bool) -> bool:
    """Whether GGUF's token is the source's. The converter respells spaces, bytes and the starts of words."""
    if stored == token or stored.replace(_SPACE, " ").strip() == token.replace(_SPACE, " ").strip() == "":
        return True
    if is_wordpiece:
        return stored == (token[2:] if token.startswith("##") else _SPACE + token)
    return stored == token.replace(_SPACE, " ") or (_BYTE.fullmatch(stored) is not None and len(token) == 1)


def _are_same_merges(stored: list[Any], merges: list[str]) -> bool:
    """Compares merges. Where a part holds a space, the converter has put a stand-in for it."""
    return len(stored) == len(merges) and all(x == y or y.count(" ") > 1 for x, y in zip(stored, merges, strict=True))


def _llama3_divisors(count: int, base: float, factor: float, low: float, high: float, context: float) -> Any:
    """Returns what each rotary frequency is divided by: 1 for short waves, `factor` for long ones, a blend between."""
    turns = context / (2 * np.pi * float(base) ** (np.arange(count) / count))
    with np.errstate(all="ignore"):
        blend = np.clip(np.nan_to_num((turns - low) / (high - low)), 0, 1)
    return 1 / ((1 - blend) / factor + blend)
