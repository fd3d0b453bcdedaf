"""Reduces a config.json to the settings that decide what the model computes, in one spelling for all versions.

`config_defaults.json` holds what transformers assumes for a key that is absent. `scripts/write_config_defaults.py`
writes it.
"""

import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

Settings = dict[str, Any]
"""Values by dotted key, such as `text_config.rope_theta`."""

GENERATION_DEFAULTS: Settings = {
    **dict.fromkeys(("do_sample", "early_stopping", "remove_invalid_values", "renormalize_logits"), False),
    **dict.fromkeys(("min_length", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "diversity_penalty"), 0.0),
    **dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences"), 1),
    **dict.fromkeys(("temperature", "top_p", "typical_p", "length_penalty"), 1.0),
    **dict.fromkeys(("repetition_penalty", "encoder_repetition_penalty"), 1.0),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "forced_decoder_ids", "bad_words_ids")),
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens", "exponential_decay_length_penalty")),
    "max_length": 20,
    "top_k": 50,
}
"""The settings of `generate`, which configs held before there was a generation_config.json."""

ROPE_TYPE = "rope_scaling.rope_type"

_WITHOUT_EFFECT = re.compile(
    r"_.*|.*(version|name_or_path|_dir|_file)|(torch_)?dtype|revision|auto_map|auto_mapping|label2id|transformers\.js.*"
    r"|use_cache|cache_(implementation|config)|.*attn_implementation|use_flash_attn.*|chunk_size_feed_forward"
    r"|return_dict.*|output_(attentions|hidden_states|scores|logits|router_logits|past)|torchscript|use_bfloat16"
    r"|tf_legacy_loss|tokenizer_class|finetuning_task|task_specific_params|problem_type|pretraining_tp|unsloth.*"
    r"|.*(dropout|pdrop|layerdrop|drop_path).*|initializer_(range|factor)|init_(std|lora_weights)|.*loss_coef.*"
    r"|gradient_checkpointing|inference_mode|compile_config|disable_compile|.*assistant.*|target_lookbehind"
)
"""Matches the keys that only record where a file came from, or say how to train, store or run the same function."""

_OLD_SPELLINGS = {
    "rotary_emb_base": "rope_theta",
    "global_rope_theta": "rope_theta",
    "local_rope_theta": "rope_local_base_freq",
    "rotary_pct": "partial_rotary_factor",
}
_OLD_LAYER_TYPES = {"mamba": "linear_attention", "attention": "full_attention"}
_UNORDERED = ("eos_token_id", "target_modules", "modules_to_save", "stop_strings")
_USUAL_DEFAULTS: Settings = {
    ROPE_TYPE: "default",
    "partial_rotary_factor": 1.0,
    "id2label": {"0": "LABEL_0", "1": "LABEL_1"},
    "use_rslora": False,
    "use_dora": False,
}
_ALWAYS_TIED = ("csm", "mt5", "umt5", "vilt")
"""transformers 5 writes `tie_word_embeddings` as true for these, whatever it read."""
_MAX_SECTION_DEPTH = 4


class ModelType(Struct, omit_defaults=True):
    """What transformers knows of one `model_type`."""

    defaults: Settings = {}
    """Those that do not derive from other settings."""
    aliases: dict[str, str] = {}
    """The key that each alias stands for."""


class ConfigSettings(Struct):
    """What a config states, and what holds where it is silent."""

    stated: Settings
    defaults: Settings
    is_known_type: bool

    def lookup(self, key: str) -> Any:
        """Returns the value in force, or `UNSET` if that is not known.

        Versions differ in whether a language model's settings lie in `text_config`, so either place will do.
        """
        moved = key.removeprefix("text_config.") if key.startswith("text_config.") else f"text_config.{key}"
        places = ((settings, each) for settings in (self.stated, self.defaults) for each in (key, moved))
        return next((settings[each] for settings, each in places if each in settings), msgspec.UNSET)

    def states(self, key: str) -> bool:
        return key in self.stated

    def of_text_model(self, *keys: str) -> Any:
        """Returns the language model's value for the first of the keys that has one, or None."""
        values = (self.lookup(f"text_config.{key}") for key in keys)
        return next((value for value in values if value is not None and value is not msgspec.UNSET), None)


def read_settings(config: dict[str, Any]) -> ConfigSettings:
    """Returns the settings of a config and of its sections."""
    result = ConfigSettings({}, {}, is_known_type=str(config.get("model_type")) in _model_types())
    for prefix, section in _sections(config):
        known = _model_types().get(str(section.get("model_type"))) or ModelType()
        stated = respelled(section)
        for alias, key in known.aliases.items():
            if alias in stated:
                stated.setdefault(key, stated.pop(alias))
        defaults = _USUAL_DEFAULTS | _derived_defaults(known.defaults | stated) | known.defaults
        result.stated |= {prefix + key: value for key, value in stated.items()}
        result.defaults |= {prefix + key: value for key, value in defaults.items()}
    return result


def respelled(section: dict[str, Any]) -> Settings:
    """Returns the settings of one section of a config, without those of its sections or of `generate`."""
    settings = {
        _OLD_SPELLINGS.get(key, key): [_respelled_item(item) for item in value] if isinstance(value, list) else value
        for key, value in effective(section).items()
        if key not in GENERATION_DEFAULTS and not _is_section(key, value)
    }
    scaling, parameters = settings.pop("rope_scaling", None), settings.pop("rope_parameters", None)
    for rope in (parameters, scaling):
        if isinstance(rope, dict):
            settings |= _rope_settings(rope)
    if "original_max_position_embeddings" in settings:
        settings["rope_scaling.original_max_position_embeddings"] = settings.pop("original_max_position_embeddings")
    if settings.get("use_sliding_window") is False:
        settings["sliding_window"] = None
    if settings.get("multi_query"):  # which overrides it
        settings.pop("num_key_value_heads", None)
    if "scale_decoder_outputs" in settings:  # T5's older name for it
        settings["tie_word_embeddings"] = settings.pop("scale_decoder_outputs")
    if settings.get("model_type") in _ALWAYS_TIED:
        settings.pop("tie_word_embeddings", None)
    for key in ("head_dim", "num_key_value_heads", "architectures"):
        if key in settings and settings[key] is None:
            del settings[key]
    return settings


def effective(values: dict[str, Any]) -> Settings:
    """Drops the keys that have no effect, and sorts the lists whose order has none."""
    settings = {key: value for key, value in values.items() if not _WITHOUT_EFFECT.fullmatch(key)}
    for key in _UNORDERED:
        if isinstance(items := settings.get(key), list):
            items = sorted(items, key=lambda item: (len(str(item)), str(item)))
            settings[key] = items[0] if len(items) == 1 else items
    return settings


def _respelled_item(item: object) -> object:
    if isinstance(item, dict) and item.get("__float__") in ("Infinity", "-Infinity"):
        return float(item["__float__"])
    return _OLD_LAYER_TYPES.get(item, item) if isinstance(item, str) else item


def _rope_settings(rope: dict[str, Any]) -> Settings:
    """Spells `rope_parameters` or `rope_scaling` as the separate keys that most published configs have."""
    settings: Settings = {}
    if isinstance(local := rope.get("sliding_attention"), dict) and "rope_theta" in local:
        settings["rope_local_base_freq"] = local["rope_theta"]
    if isinstance(full := rope.get("full_attention"), dict):
        rope = full
    for key, value in rope.items():
        if key in ("rope_theta", "partial_rotary_factor"):
            settings[key] = value
        elif key not in ("type", "rope_type", "sliding_attention") and value is not None:
            settings[f"rope_scaling.{key}"] = value
    kind = rope.get("rope_type") or rope.get("type") or "default"
    settings[ROPE_TYPE] = {"su": "longrope", "mrope": "default", "axial": "default"}.get(str(kind), kind)
    return settings


def _derived_defaults(settings: Settings) -> Settings:
    width, heads = settings.get("hidden_size"), settings.get("num_attention_heads")
    if type(width) is not int or type(heads) is not int or heads <= 0 or settings.get("multi_query"):
        return {}
    return {"head_dim": width // heads, "num_key_value_heads": heads}


def _is_section(key: str, value: object) -> bool:
    return isinstance(value, dict) and ("model_type" in value or key.endswith("_config") or key == "quantization")


def _sections(config: dict[str, Any], prefix: str = "", depth: int = 0) -> Iterator[tuple[str, dict[str, Any]]]:
    yield prefix, config
    for key, value in effective(config).items() if depth < _MAX_SECTION_DEPTH else ():
        if _is_section(key, value):
            yield from _sections(value, f"{prefix}{key}.", depth + 1)


@cache
def _model_types() -> dict[str, ModelType]:
    table = Path(__file__).with_name("config_defaults.json").read_bytes()
    return msgspec.json.decode(table, type=dict[str, ModelType])
