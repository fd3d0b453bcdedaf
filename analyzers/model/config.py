"""What a config.json promises about its weights, under the many names that frameworks give each fact."""

import re
from collections.abc import Iterator
from typing import Any, TypeGuard

from msgspec import Struct

from tfdebug.loaders.formats import gguf
from tfdebug.loaders.tensors.checkpoint import Checkpoint, Component

_DEPTH_KEYS = {
    **dict.fromkeys(("num_hidden_layers", "num_layers", "n_layer", "n_layers", "depth"), ""),
    **dict.fromkeys(("encoder_layers", "num_encoder_layers"), "encoder"),
    **dict.fromkeys(("decoder_layers", "num_decoder_layers"), "decoder"),
    "num_single_layers": "single",
}
"""The keys that give a number of blocks, each with the word that the names of its stack contain."""

_WIDTH_KEYS = ("hidden_size", "d_model", "n_embd", "dim", "embed_dim")
_EXPERT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_ROUTED_KEYS = (
    *("num_experts_per_tok", "experts_per_token", "num_selected_experts", "moe_top_k", "moe_topk", "moe_k"),
    "expert_used_count",
)
_PREDICTION_KEYS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers", "nextn_predict_layers")
_DERIVING_KEY = re.compile(r"multiple_of|(ff|ffn|mlp)_(dim_)?(multiplier|ratio)|adjust_ff")
_SHARED_LAYER_KEYS = ("num_hidden_groups", "num_mem_blocks", "share_layers", "num_shared_layers")
_COUNTING_OUTPUTS = ("mask2former", "oneformer")
"""The types whose `decoder_layers` counts the decoder's predictions, of which the first comes before any block."""
_SECTIONS = {"text_config": "", "llm_config": "", "vision_config": "vis", "encoder": "encoder", "decoder": "decoder"}
_HEADED_ARCHITECTURES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "ForMaskedLM")
_CAUSAL_ARCHITECTURES = ("ForCausalLM", "LMHeadModel")
_SAVED_CONFIG_KEYS = (
    "model_args",
    "model_config",
    "model_kwargs",
    "hyper_parameters",
    "hparams",
    "config",
    "cfg",
    "args",
)
"""The keys under which a training loop saves its model's sizes beside the weights, the surest first."""


def config_of(component: Component, checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns a component's config or, for want of one, the settings that were saved in the checkpoint itself.

    Those are a script's own, and so give hints such as a number of heads, but promise nothing of the tensors.
    """
    if component.config or not isinstance(checkpoint.tree, dict):
        return component.config
    saved = [each for key in _SAVED_CONFIG_KEYS if isinstance(each := checkpoint.tree.get(key), dict)]
    inner = [
        part for each in saved for key in ("model", *_SAVED_CONFIG_KEYS) if isinstance(part := each.get(key), dict)
    ]
    return {key: value for each in reversed(saved + inner) for key, value in each.items()}


class Depth(Struct, frozen=True):
    """A number of blocks that the config states, and the key that states it."""

    key: str
    blocks: int
    hint: str
    """A word in the name of the stack that is meant; empty if the config does not say."""
    width: int | None


class ModelConfig(Struct, frozen=True):
    """Reads facts from a config and its sections. A value of the wrong type counts as absent."""

    values: dict[str, Any]

    @property
    def architecture(self) -> str | None:
        return self.class_name or self.gguf_architecture

    @property
    def class_name(self) -> str | None:
        """The class that transformers or diffusers builds from it."""
        names = self.values.get("architectures")
        name = names[0] if isinstance(names, list) and names else self.values.get("_class_name")
        return name if isinstance(name, str) else None

    @property
    def gguf_architecture(self) -> str | None:
        name = self.values.get(gguf.ARCHITECTURE)
        return name if isinstance(name, str) else None

    @property
    def noun(self) -> str:
        """What a message calls it."""
        return "metadata" if self.gguf_architecture else "config"

    @property
    def vocabulary_sizes(self) -> set[int]:
        return set(self._integers("vocab_size", "padded_vocab_size"))

    @property
    def class_counts(self) -> list[int]:
        labels = self.values.get("id2label")
        stated = self._integers("num_labels", "num_classes", "n_classes")
        return [*stated, *([len(labels)] if isinstance(labels, dict) and labels else [])]

    @property
    def is_causal_language_model(self) -> bool | None:
        """Whether the model or its adapter predicts the next token; None if the config names no class or task."""
        if isinstance(task := self.values.get("task_type"), str):
            return task == "CAUSAL_LM"
        return None if self.class_name is None else self.class_name.endswith(_CAUSAL_ARCHITECTURES)

    @property
    def widths(self) -> set[int]:
        return set(self._integers(*_WIDTH_KEYS))

    @property
    def experts(self) -> int | None:
        return next(self._integers(*_EXPERT_KEYS), None)

    @property
    def experts_per_token(self) -> int | None:
        return next(self._integers(*_ROUTED_KEYS), None)

    @property
    def stated_widths(self) -> dict[str, int]:
        return self._stated(*_WIDTH_KEYS)

    @property
    def stated_feed_forward_sizes(self) -> dict[str, int]:
        return self._stated("intermediate_size", "ffn_dim", "d_ff", "n_inner", "encoder_ffn_dim", "decoder_ffn_dim")

    @property
    def stated_vocabularies(self) -> dict[str, int]:
        return self._stated("vocab_size")

    @property
    def stated_experts(self) -> dict[str, int]:
        return self._stated(*_EXPERT_KEYS)

    @property
    def key_value_heads(self) -> int | None:
        return self._stated("num_key_value_heads").get("num_key_value_heads")

    @property
    def head_size(self) -> int | None:
        sizes = self._stated("head_dim", "hidden_size", "num_attention_heads")
        if "head_dim" in sizes:
            return sizes["head_dim"]
        if "hidden_size" in sizes and "num_attention_heads" in sizes:
            return sizes["hidden_size"] // sizes["num_attention_heads"] or None
        return None

    @property
    def prediction_layers(self) -> int:
        """The number of blocks for multi-token prediction, which follow the others and are not counted with them."""
        return next(self._integers(*_PREDICTION_KEYS), 0)

    @property
    def shares_layers(self) -> bool:
        return any(section.get(key) for _, section in self._sections() for key in _SHARED_LAYER_KEYS)

    @property
    def ties_embeddings(self) -> bool | None:
        """Whether the head is tied to the embedding; None where the config leaves it to the architecture."""
        stated = (section.get("tie_word_embeddings") for _, section in self._sections())
        flags = {flag for flag in stated if isinstance(flag, bool)}
        return flags.pop() if len(flags) == 1 else None

    @property
    def has_vocabulary_head(self) -> bool:
        names = self.values.get("architectures")
        return isinstance(names, list) and any(str(name).endswith(_HEADED_ARCHITECTURES) for name in names)

    @property
    def architecture_is_text_only(self) -> bool:
        """Whether the class is a plain language model, which leaves out any tower that the config describes."""
        return "auto_map" not in self.values and (self.architecture or "").endswith("ForCausalLM")

    @property
    def counting_keys(self) -> set[str]:
        """The keys that give a number of blocks, experts or tokens."""
        return {*(depth.key for depth in self.depths), *self.stated_experts, *self.stated_vocabularies}

    @property
    def derives_feed_forward_size(self) -> bool:
        """Whether other keys scale or round the feed-forward size, so that the stated one is not the layer's."""
        return any(value and _DERIVING_KEY.search(key) for _, part in self._sections() for key, value in part.items())

    @property
    def is_text_model(self) -> bool:
        """Whether the model embeds tokens. A speech model's config may give a vocabulary that it does not embed."""
        return bool(self.vocabulary_sizes) and any(self._integers("max_position_embeddings", "n_positions"))

    @property
    def feed_forward_size(self) -> int | None:
        """The inner size of the feed-forward layers, if it is over twice the model's width.

        None in a mixture of experts, whose config often gives an unused one.
        """
        size = next(self._integers("intermediate_size", "ffn_dim", "d_ff"), 0)
        return size if not self.experts and size > 2 * max(self.widths, default=size) else None

    @property
    def head_counts(self) -> set[int]:
        return set(self._integers("num_attention_heads", "n_head", "n_heads", "num_heads"))

    @property
    def all_integers(self) -> set[int]:
        return set(self._integers(*(key for _, section in self._sections() for key in section)))

    def token_ids(self, kind: str) -> set[int]:
        """Returns the ids of a kind of token, such as `eos` or `pad`."""
        return set(self._integers(f"{kind}_token_id", least=0))

    @property
    def towers(self) -> list[str]:
        """The sections that describe a tower beside the text model, such as `vision_config`."""
        return [name for name in ("vision_config", "audio_config") if isinstance(self.values.get(name), dict)]

    @property
    def used_token_ids(self) -> set[int]:
        """The ids that start and stop generation."""
        return set(self._integers("bos_token_id", "eos_token_id", "decoder_start_token_id", least=0))

    @property
    def stage_depths(self) -> list[int]:
        """The number of blocks in each stage of a CNN or a hierarchical transformer."""
        stages = self.values.get("depths")
        return stages if isinstance(stages, list) and all(_is_integer(blocks, 1) for blocks in stages) else []

    @property
    def depths(self) -> Iterator[Depth]:
        """The number of blocks that the config states for each stack."""
        for name, section in self._sections():
            if any(section.get(key) for key in _SHARED_LAYER_KEYS) or ModelConfig(section).stage_depths:
                continue  # one number does not count shared layers or stages
            if section.get("model_type") in _COUNTING_OUTPUTS:
                continue
            width = next(ModelConfig({key: section.get(key) for key in _WIDTH_KEYS})._integers(*_WIDTH_KEYS), None)
            keys = [key for key in _DEPTH_KEYS if _is_integer(section.get(key), 1)]
            hints = {_DEPTH_KEYS[key] for key in keys}
            for key in keys:
                hint = _SECTIONS.get(name) or _DEPTH_KEYS[key] or ("encoder" if "decoder" in hints else "")
                if _DEPTH_KEYS[key] or hint not in hints - {""}:  # else it repeats what a more exact key says
                    yield Depth(key=f"{name}.{key}".lstrip("."), blocks=section[key], hint=hint, width=width)

    def _sections(self) -> Iterator[tuple[str, dict[str, Any]]]:
        yield "", self.values
        for name in _SECTIONS:
            if isinstance(section := self.values.get(name), dict):
                yield name, section

    def _stated(self, *keys: str) -> dict[str, int]:
        """Returns the positive integers under these keys, by full keys such as `text_config.hidden_size`."""
        found = ((f"{name}.{key}", section.get(key)) for name, section in self._sections() for key in keys)
        return {key.lstrip("."): value for key, value in found if _is_integer(value, 1)}

    def _integers(self, *keys: str, least: int = 1) -> Iterator[int]:
        for _, section in self._sections():
            for value in map(section.get, keys):
                items = value if isinstance(value, list) else [value]
                yield from (item for item in items if _is_integer(item, least))


def _is_integer(value: object, least: int) -> TypeGuard[int]:
    return type(value) is int and least <= value < 2**31
