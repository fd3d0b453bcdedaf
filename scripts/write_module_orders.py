"""Prints, for each model of transformers and diffusers, the order in which its modules define their children.

An optimizer numbers parameters in that order, and safetensors does not keep it. Each model is built on the meta device.
"""

import json
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

import diffusers
import torch
import transformers
from transformers.models.auto import modeling_auto

_TASKS = (
    "CAUSAL_LM",
    "MASKED_LM",
    "SEQ_TO_SEQ_CAUSAL_LM",
    "SEQUENCE_CLASSIFICATION",
    "IMAGE_CLASSIFICATION",
    "IMAGE_TEXT_TO_TEXT",
    "SPEECH_SEQ_2_SEQ",
    "CTC",
)
_DEPTH = 6
"""Enough blocks to meet each kind in most hybrids. A kind that is not met leaves its parameters unnamed."""


def orders_in(model: torch.nn.Module) -> set[str]:
    """Returns `parent: first second ...` for each module. Numbers are left out, since they give their own order."""
    children: dict[tuple[str, ...], dict[str, None]] = defaultdict(dict)
    for name, _ in model.named_parameters(remove_duplicate=False):
        words = name.split(".")
        for depth, word in enumerate(words):
            if not word.isdecimal():
                children[tuple(words[:depth])][word] = None
    return {
        f"{next((word for word in reversed(path) if not word.isdecimal()), '')}: {' '.join(words)}"
        for path, words in children.items()
        if list(words) not in (["weight"], ["bias"], ["weight", "bias"])
    }


def _shallow_model(name: str) -> torch.nn.Module:
    model_class = getattr(transformers, name)
    config = model_class.config_class()
    for section in (config, *(getattr(config, key, None) for key in config.sub_configs)):
        with suppress(AttributeError, TypeError, NotImplementedError, ValueError):
            section.num_hidden_layers = min(section.num_hidden_layers, _DEPTH)
    return model_class(config)


def _builders() -> Iterator[tuple[str, Callable[[], torch.nn.Module]]]:
    """Yields transformers' classes under their `model_type`, and diffusers' under their own name."""
    with_head = set()
    for task in _TASKS:
        for model_type, names in getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES").items():
            with_head.add(model_type)
            yield model_type, partial(_shallow_model, names if isinstance(names, str) else names[0])
    for model_type, names in modeling_auto.MODEL_MAPPING_NAMES.items():
        if model_type not in with_head:
            yield model_type, partial(_shallow_model, names if isinstance(names, str) else names[0])
    for name in dir(diffusers.models):
        if name.startswith(("UNet", "Autoencoder")) or name.endswith(("DModel", "ControlNetModel")):
            yield name, lambda name=name: getattr(diffusers.models, name)()


def main() -> None:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    table: dict[str, set[str]] = defaultdict(set)
    for key, build in _builders():
        with suppress(Exception), torch.device("meta"):  # it needs another package, or has no usable defaults
            orders = orders_in(build())
            table[key] |= orders
    rows = (f"{json.dumps(key)}:{json.dumps(sorted(table[key]), separators=(',', ':'))}" for key in sorted(table))
    print("{\n" + ",\n".join(rows) + "\n}")


if __name__ == "__main__":
    main()
