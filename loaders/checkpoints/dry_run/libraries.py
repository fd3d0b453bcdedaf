"""Every call of transformers, diffusers and PEFT. They run only in the dry run's worker.

The libraries get a config and empty tensors, and never the model's path. So they find no weights to read, no pickle
to open and no code to import.
"""

import json
import re
import sys
import tempfile
import traceback
from collections.abc import Collection
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from tfdebug.loaders.checkpoints.dry_run.messages import Blueprint, Outcome
from tfdebug.loaders.io.isolation import step
from tfdebug.loaders.tensors.tensor import Shape

_State = dict[str, Any]

_ADAPTER_NAME = "default"
_AUTO_CLASS_OF_TASK = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}
_NEEDS_VALUES = re.compile(r"\bmeta\b", re.IGNORECASE)
"""What torch says when code asks an empty tensor for its values."""
_WRAPPER_OF_SAVED = re.compile(r"\.(modules_to_save|original_module)(?=\.)")
_TASK = re.compile(r"(For[A-Z]\w+|LMHeadModel)$")
_MAX_ERROR_LENGTH = 300


class _CannotSayError(Exception):
    """The library cannot be asked about this model, which says nothing against the model."""


def _refuse_network(event: str, _arguments: object) -> None:
    if event in ("socket.connect", "socket.getaddrinfo"):
        raise OSError("it would use the network")


@cache
def _go_offline() -> None:
    """Refuses every connection from here on. The Hub's offline mode covers only its own client."""
    sys.addaudithook(_refuse_network)


def load(blueprint: Blueprint, tensors: dict[str, tuple[str, Shape]]) -> Outcome:
    """Loads empty tensors of these names, dtypes and shapes into the model that the blueprint describes."""
    step()
    _go_offline()
    outcome = Outcome(loader=blueprint.library)
    state = {
        name: torch.empty(shape, dtype=getattr(torch, dtype, torch.float32), device="meta")
        for name, (dtype, shape) in tensors.items()
    }
    try:
        outcome.loader += f" {import_module(blueprint.library).__version__}"
        _LOADERS[blueprint.library](blueprint, state, outcome)
    except _CannotSayError as error:
        outcome.not_checked = _one_line(str(error))
    except Exception as error:  # whatever a library raises is its answer, unless the dry run itself is the cause
        text = _one_line(f"{type(error).__name__}: {error}")
        if isinstance(error, ImportError | OSError | MemoryError) or _NEEDS_VALUES.search(text):
            outcome.not_checked = f"{outcome.loader} cannot build it here without weights or the network ({text})"
        else:
            outcome.unconverted = _conversion_errors(error)
            outcome.refusal = text
    return outcome


def _one_line(text: str) -> str:
    text = " ".join(text.split()).encode(errors="replace").decode()
    return text[:_MAX_ERROR_LENGTH].rstrip(".: ") + ("…" if len(text) > _MAX_ERROR_LENGTH else "")


def _conversion_errors(error: Exception) -> list[str]:
    """Returns the weights that transformers could not convert. Its error only refers to its log for them."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if names := getattr(frame.f_locals.get("loading_info"), "conversion_errors", None):
            return sorted(names)
    return []


def _load_transformers(blueprint: Blueprint, state: _State, outcome: Outcome) -> None:
    import transformers

    model_class = _transformers_class(blueprint)
    model_type = str(blueprint.config.get("model_type"))
    outcome.class_name = model_class.__name__
    if (picked := _picked_by_auto(model_class, blueprint)) is None:
        outcome.refusal = _one_line(
            f"its Auto classes have no equivalent of {outcome.class_name} for a {model_type} model"
        )
        return
    if picked is not model_class:
        model_class, outcome.saved_as, outcome.class_name = picked, outcome.class_name, picked.__name__
    config = _transformers_config(model_class, blueprint)
    is_known = model_type in transformers.CONFIG_MAPPING or model_type == type(config).model_type
    if not is_known and blueprint.class_name is None:
        outcome.refusal = _one_line(f"its Auto classes do not know the model_type {model_type}")
        return
    if blueprint.generation_config is not None and model_class.can_generate():
        transformers.GenerationConfig.from_dict(blueprint.generation_config)
    outcome.is_saved_as_base = not any(name.startswith(f"{model_class.base_model_prefix}.") for name in state)
    model, faults = model_class.from_pretrained(
        None,
        config=config,
        state_dict=state,
        device_map="meta",
        use_kernels=False,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )
    _note_missing(outcome, model, faults["missing_keys"])
    outcome.missing_head = _missing_head(model, outcome.missing)
    outcome.unexpected = list(faults["unexpected_keys"])
    outcome.mismatched = {name: (tuple(stored), tuple(built)) for name, stored, built in faults["mismatched_keys"]}


def _missing_head(model: Any, missing: Collection[str]) -> frozenset[str]:
    """Returns the missing tensors outside the base model, unless one there was stored. A tied one is the base's."""
    in_base = set(map(id, model.base_model.state_dict(keep_vars=True).values()))
    head = {name: id(tensor) for name, tensor in model.state_dict(keep_vars=True).items() if id(tensor) not in in_base}
    absent = frozenset(name for name in head if name in missing)
    return absent if {head[name] for name in absent} == set(head.values()) else frozenset()


def _picked_by_auto(model_class: Any, blueprint: Blueprint) -> Any:
    """Returns the class that the Auto classes build for this one's task and the config's `model_type`, or None."""
    import transformers
    from transformers.models.auto import modeling_auto

    model_type, own = str(blueprint.config.get("model_type")), model_class.config_class
    if blueprint.class_name or blueprint.config.get("auto_map") or model_type not in transformers.CONFIG_MAPPING:
        return model_class
    stated = transformers.CONFIG_MAPPING[model_type]
    if own is stated or own.model_type == model_type or own in stated.sub_configs.values():  # as for CLIP's one tower
        return model_class

    def names_in(entry: str | tuple[str, ...]) -> tuple[str, ...]:
        return (entry,) if isinstance(entry, str) else entry

    name = model_class.__name__
    tables = (table for key, table in vars(modeling_auto).items() if re.fullmatch(r"MODEL_\w*MAPPING_NAMES", key))
    tasks = [table for table in tables if any(name in names_in(entry) for entry in table.values())]
    others = [other for table in tasks for other in names_in(table.get(model_type, ()))]
    if not tasks or name in others:
        return model_class
    others.sort(key=lambda other: _TASK.findall(other) != _TASK.findall(name))
    return getattr(transformers, others[0]) if others else None


def _transformers_class(blueprint: Blueprint) -> Any:
    """Returns the class that the model was saved from, or the one that an Auto class would pick in its place."""
    import transformers

    config = blueprint.config
    saved_as = config.get("architectures")
    name = blueprint.class_name or (str(saved_as[0]) if isinstance(saved_as, list) and saved_as else None)
    model_type = str(config.get("model_type"))
    names = [name] if name else []
    if model_type in transformers.CONFIG_MAPPING and not config.get("auto_map"):
        family = transformers.CONFIG_MAPPING[model_type].__name__.removesuffix("Config")
        task = _TASK.search(name or "")
        names += [family + task[0]] if task else [] if name else [f"{family}Model"]
    for candidate in names:
        if found := _subclass_in(_module_of(blueprint), candidate, transformers.PreTrainedModel):
            return found
    raise _CannotSayError(f"transformers {transformers.__version__} does not know {name or model_type}")


def _module_of(blueprint: Blueprint) -> Any:
    """Returns the module that has the model's class."""
    if blueprint.pipeline_module is None:
        return import_module(blueprint.library)
    return getattr(import_module("diffusers.pipelines"), blueprint.pipeline_module, None)


def _subclass_in(module: Any, name: str, parent: type) -> Any:
    """Returns the module's class of this name, if it is such a model. A config must not pick any other callable."""
    found = getattr(module, name, None) if name.isidentifier() else None
    if found is not None and getattr(found, "is_dummy", False):
        found.from_pretrained()  # which raises the ImportError that names the library it lacks
    return found if isinstance(found, type) and issubclass(found, parent) else None


def _transformers_config(model_class: Any, blueprint: Blueprint) -> Any:
    """Parses a config as from a file, where the library decodes more than it does in a dict."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(_without_run_time_choices(blueprint.config)))
        return model_class.config_class.from_pretrained(folder)


def _without_run_time_choices(config: Any) -> Any:
    """Drops the choice of kernels and of a quantizer, which import or download code and often need a GPU."""
    if not isinstance(config, dict):
        return config
    dropped = ("attn_implementation", "experts_implementation", "quantization_config", "compression_config")
    return {key: _without_run_time_choices(value) for key, value in config.items() if key.lstrip("_") not in dropped}


def _load_diffusers(blueprint: Blueprint, state: _State, outcome: Outcome) -> None:
    """Takes the steps of diffusers' `from_pretrained`, which accepts no state dict."""
    model = _build_diffusers(blueprint)
    outcome.class_name = type(model).__name__
    model._fix_state_dict_keys_on_load(state)
    _compare(outcome, model, state)
    ignored = model._keys_to_ignore_on_load_unexpected or ()
    outcome.unexpected = [name for name in outcome.unexpected if not any(re.search(each, name) for each in ignored)]


def _build_diffusers(blueprint: Blueprint) -> Any:
    import diffusers
    from accelerate import init_empty_weights

    name = blueprint.class_name or str(blueprint.config.get("_class_name"))
    if (model_class := _subclass_in(_module_of(blueprint), name, diffusers.ModelMixin)) is None:
        raise _CannotSayError(f"diffusers {diffusers.__version__} does not know {name}")
    with init_empty_weights():
        return model_class.from_config(_without_run_time_choices(blueprint.config))


def _load_peft(blueprint: Blueprint, state: _State, outcome: Outcome) -> None:
    import peft

    assert blueprint.base is not None
    if blueprint.config.get("megatron_config") or blueprint.config.get("peft_type") == "XLORA":
        raise _CannotSayError("its config names further code or adapters to load")
    if (kind := str(blueprint.config.get("peft_type"))) not in peft.PEFT_TYPE_TO_CONFIG_MAPPING:
        raise _CannotSayError(f"{outcome.loader} does not know {kind}")
    base = _build_base(blueprint.base, blueprint.config)
    outcome.class_name = type(base).__name__
    settings = blueprint.config | {"inference_mode": True}
    if isinstance(settings.get("init_lora_weights"), str):  # PiSSA and its like would factorise the base's values
        settings |= {"init_lora_weights": True, "loftq_config": {}}
    config = peft.PeftConfig.from_peft_type(**settings)
    if config.is_prompt_learning:
        raise _CannotSayError("it is a learned prompt, which PEFT builds from the base's values")
    model = peft.get_peft_model(base, config, _ADAPTER_NAME, low_cpu_mem_usage=True)

    def compare_and_load_nothing(_model: Any, renamed: _State, *_: Any) -> None:
        _compare(outcome, model, renamed)
        renamed.clear()

    stored = set(state)
    model.register_load_state_dict_pre_hook(compare_and_load_nothing)
    peft.set_peft_model_state_dict(model, state, _ADAPTER_NAME)
    saved = peft.get_peft_model_state_dict(model, adapter_name=_ADAPTER_NAME, save_embedding_layers=False)

    def as_saved(name: str) -> str:
        name = re.sub(rf"(\.modules_to_save)?\.{_ADAPTER_NAME}\b", "", name)
        return name.replace("lora_magnitude_vector.weight", "lora_magnitude_vector")

    def is_a_copy(name: str, among: Collection[str]) -> bool:
        """PEFT saves a resized table, or a head's bias, twice more under the names of its wrapper."""
        return (plain := _WRAPPER_OF_SAVED.sub("", name)) != name and plain in among

    own = (name for name in outcome.missing if name != as_saved(name) and as_saved(name) in saved)
    outcome.missing = {as_saved(name): outcome.missing[name] for name in own}
    outcome.unexpected = [name for name in map(as_saved, outcome.unexpected) if not is_a_copy(name, stored)]
    mismatched = {as_saved(name): shapes for name, shapes in outcome.mismatched.items()}
    outcome.mismatched = {name: shapes for name, shapes in mismatched.items() if not is_a_copy(name, mismatched)}


def _build_base(base: Blueprint, adapter_config: dict[str, Any]) -> Any:
    """Builds an adapter's base as the class that the adapter was trained on, as far as its config tells."""
    import transformers

    if base.library == "diffusers":
        return _build_diffusers(base)
    saved_as = _transformers_class(base)
    model_class = _picked_by_auto(saved_as, base) or saved_as
    config = _transformers_config(model_class, base)
    stated = adapter_config.get("auto_mapping")
    name = str(stated.get("base_model_class")) if isinstance(stated, dict) else ""
    trained_on = _subclass_in(transformers, name, transformers.PreTrainedModel)
    task = _AUTO_CLASS_OF_TASK.get(str(adapter_config.get("task_type")))
    with torch.device("meta"):
        if trained_on and trained_on.config_class is type(config):
            return trained_on(config)
        # CAUSAL_LM is also what people set for a vision-language or a speech model, in the class that it has.
        is_as_saved = task is None or (task.endswith("LM") and model_class.can_generate())
        return (
            model_class(config)
            if is_as_saved
            else getattr(transformers, str(task)).from_config(config, trust_remote_code=False)
        )


def _compare(outcome: Outcome, model: Any, state: _State) -> None:
    built = model.state_dict()
    _note_missing(outcome, model, built.keys() - state.keys())
    outcome.unexpected = list(state.keys() - built.keys())
    shapes = {name: (tuple(state[name].shape), tuple(built[name].shape)) for name in state.keys() & built.keys()}
    outcome.mismatched = {name: pair for name, pair in shapes.items() if pair[0] != pair[1]}


def _note_missing(outcome: Outcome, model: Any, names: set[str]) -> None:
    """Notes the missing tensors. Those that are tied are one tensor, under its first name."""
    built = model.state_dict(keep_vars=True)
    distinct = {id(built[name]): name for name in reversed(built) if name in names}
    outcome.missing = {name: tuple(built[name].shape) for name in distinct.values()}
    outcome.missing_buffers = frozenset(name for name, _ in model.named_buffers() if name in names)


_LOADERS = {"transformers": _load_transformers, "diffusers": _load_diffusers, "peft": _load_peft}
