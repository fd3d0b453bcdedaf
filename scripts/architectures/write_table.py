"""Writes the table of architectures from the installed transformers. It downloads nothing.

The table covers the classes for text, multimodal generation, speech recognition and image classification, with their
base models. Each class is built on the meta device, and `tracing` finds the config keys that give each axis. `probing`
then changes one key at a time, to the values that the code compares it with or that its documentation names. `summary`
keeps what held every time: the tensors that are always there, those that come together, those that one switch decides,
and the formulas for their shapes.

A class is left out if it cannot be built from its default config, needs another package, or takes too long to probe.
"""

import gc
import hashlib
import multiprocessing
import os
import signal
import sys
import warnings
from collections import defaultdict
from contextlib import suppress

import msgspec
import torch
import transformers
from probing import ConfigProbe, Probed
from summary import summarise
from transformers.models.auto import modeling_auto
from undeclared import with_undeclared_keys

from tfdebug.analyzers.model.architectures.table import Architecture

_TASKS = (
    *("CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "MULTIMODAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "MASKED_LM"),
    *("SEQUENCE_CLASSIFICATION", "TOKEN_CLASSIFICATION", "QUESTION_ANSWERING", "TEXT_ENCODING", "CTC"),
    *("IMAGE_CLASSIFICATION", "ZERO_SHOT_IMAGE_CLASSIFICATION"),
)
"""The classes for these tasks are probed, with their base models."""
_MAX_SECONDS = 60
"""The processor time for one model type. Most take under five seconds, and a few would take an hour."""


def classes_by_model_type() -> dict[str, list[str]]:
    """Returns the names of each model type's classes, its base model last."""
    found: dict[str, list[str]] = defaultdict(list)
    for task in _TASKS:
        for model_type, names in getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES").items():
            found[model_type] += _listed(names)
    bases = modeling_auto.MODEL_MAPPING_NAMES
    return {kind: list(dict.fromkeys([*found[kind], *_listed(bases.get(kind, ()))])) for kind in sorted(found)}


def _listed(names: str | tuple[str, ...]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def probe(names: list[str]) -> dict[str, Probed]:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)
    gc.freeze()  # walking the libraries' objects again and again takes much of the time
    by_config = defaultdict(list)
    for name in names:
        with suppress(ImportError, AttributeError):  # it needs another package, such as timm
            model_class = getattr(transformers, name)
            by_config[model_class.config_class].append(model_class)
    signal.signal(signal.SIGVTALRM, _give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, _MAX_SECONDS)
    try:
        return dict(each for classes in by_config.values() for each in ConfigProbe(classes).probe_all())
    except _TooSlow:
        print(f"left out, since it is slow to build: {names[0]}", file=sys.stderr)
        return {}
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


class _TooSlow(BaseException):
    """No `Exception`, which the probe would take for the library refusing a setting."""


def _give_up(*_: object) -> None:
    raise _TooSlow


def summarise_all(probed: dict[str, Probed]) -> dict[str, Architecture]:
    bases = {name for names in modeling_auto.MODEL_MAPPING_NAMES.values() for name in _listed(names)}
    base = next((each for name, each in probed.items() if name in bases), None)
    return {
        name: with_undeclared_keys(summarise(name, each, base), getattr(transformers, name), each.config)
        for name, each in probed.items()
    }


def architectures_of(names: list[str]) -> dict[str, Architecture]:
    return summarise_all(probe(names))


def table_text(architectures: dict[str, Architecture]) -> str:
    """Returns the table as JSON, with an entry a line so that a new release of transformers gives a readable diff."""
    sections: dict[str, dict[str, str]] = {"base_classes": {}, "classes": {}, "namings": {}, "stacks": {}}
    for model_type, base in modeling_auto.MODEL_MAPPING_NAMES.items():
        if base in architectures:
            sections["base_classes"][model_type] = f'"{base}"'

    def shared(section: str, value: object) -> str:
        text = msgspec.json.encode(value)
        key = hashlib.sha256(text).hexdigest()[:8]
        assert sections[section].setdefault(key, text.decode()) == text.decode()
        return key

    for name, architecture in architectures.items():
        entry = msgspec.to_builtins(architecture)
        entry["naming"] = shared("namings", entry["naming"])
        entry["layouts"] = [{key: shared("stacks", stack) for key, stack in each.items()} for each in entry["layouts"]]
        sections["classes"][name] = msgspec.json.encode(entry).decode()
    blocks = [
        f'"{name}":{{\n' + ",\n".join(f'"{key}":{text}' for key, text in sorted(entries.items())) + "\n}"
        for name, entries in sections.items()
    ]
    return f'{{"transformers":"{transformers.__version__}",\n' + ",\n".join(blocks) + "}\n"


if __name__ == "__main__":
    os.environ["HF_HUB_OFFLINE"] = "1"  # some classes would fetch a kernel or the config of a backbone
    with multiprocessing.get_context("spawn").Pool() as pool:
        parts = pool.map(architectures_of, classes_by_model_type().values(), chunksize=1)
    sys.stdout.write(table_text({name: each for part in parts for name, each in part.items()}))
