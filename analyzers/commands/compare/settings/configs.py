"""Compares two models' configs and generation configs."""

import re
from collections.abc import Iterator
from typing import Any

from msgspec import UNSET

from tfdebug.analyzers.commands.compare.report import SettingChange
from tfdebug.analyzers.commands.compare.settings.changes import are_equal, changed, one_sided
from tfdebug.analyzers.model.config_settings import (
    GENERATION_DEFAULTS,
    ROPE_TYPE,
    ConfigSettings,
    effective,
    read_settings,
)
from tfdebug.loaders.checkpoints.configs import ADAPTER_CONFIG, GENERATION_CONFIG, MODEL_CONFIG, read_generation_config
from tfdebug.loaders.tensors.checkpoint import Component

_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")
_ALWAYS_MEANT = re.compile(r"token_id$|rope_scaling\.|sliding_window$|softcapping$")
"""Matches the keys for which unset means "none", and never "derive it"."""


def config_changes(a: Component, b: Component) -> Iterator[SettingChange]:
    """Yields the settings whose values in force differ. Where one side's is not known, that is a note."""
    if a.config == b.config or a.is_adapter != b.is_adapter:
        return
    if not (a.config and b.config):
        yield one_sided("config", ADAPTER_CONFIG if a.is_adapter else MODEL_CONFIG, bool(a.config))
        return
    first, second = read_settings(a.config), read_settings(b.config)
    # Each version of a class writes derived keys of its own, and drops those that it no longer reads.
    is_resaved = first.is_known_type and a.config.get("transformers_version") != b.config.get("transformers_version")
    for key in dict.fromkeys([*first.stated, *second.stated]):
        old, new = (None if (value := side.lookup(key)) is UNSET else value for side in (first, second))
        if are_equal(old, new) or (is_resaved and key.endswith(".model_type")):
            continue
        if "quantization" in key:  # the weights show what it did
            if old is not None and new is not None:
                yield changed("config", key, old, new, is_note=True)
        elif _are_both_known(key, first, second):
            # A class may fill in a key that was left unset.
            is_filled_in = is_resaved and None in (old, new) and not (first.states(key) and second.states(key))
            yield changed("config", key, old, new, is_note=is_filled_in and not _ALWAYS_MEANT.search(key))
        elif (old or new) and not is_resaved:
            yield changed("config", key, old, new, is_note=True)


def _are_both_known(key: str, a: ConfigSettings, b: ConfigSettings) -> bool:
    """Whether both values in force are known. The parameters of one kind of rope scaling are unset in another."""
    section, in_rope, _ = key.partition("rope_scaling.")
    if in_rope and a.lookup(section + ROPE_TYPE) != b.lookup(section + ROPE_TYPE):
        return True
    return a.lookup(key) is not UNSET and b.lookup(key) is not UNSET


def generation_changes(a: Component, b: Component) -> Iterator[SettingChange]:
    """Yields the settings of `generate` that differ, whether a file of their own or the config holds them."""
    if any(side.config and side.folder is None for side in (a, b)):  # a live model, which has no files to compare
        return
    files = read_generation_config(a), read_generation_config(b)
    inline = _within_config(a.config), _within_config(b.config)
    if files == (None, None):
        first, second = inline if a.config and b.config else ({}, {})
    elif any(file is None and not own for file, own in zip(files, inline, strict=True)):
        yield one_sided("generation config", GENERATION_CONFIG, files[0] is not None)
        return
    else:
        first, second = (
            effective({key: side.config.get(key) for key in _TOKEN_IDS} | own if file is None else file)
            for side, file, own in zip((a, b), files, inline, strict=True)
        )
    for key in dict.fromkeys([*first, *second]):
        old, new = (GENERATION_DEFAULTS.get(key) if side.get(key) is None else side[key] for side in (first, second))
        if not are_equal(old, new) and not {repr(old), repr(new)} <= {"None", "False", "[]"}:
            yield changed("generation config", key, old, new)


def _within_config(config: dict[str, Any]) -> dict[str, Any]:
    return {key: config[key] for key, usual in GENERATION_DEFAULTS.items() if config.get(key) not in (None, usual)}
