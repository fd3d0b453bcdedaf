"""Decides which library each model of a checkpoint belongs to, and asks it in the worker."""

import os
from collections.abc import Iterable

from tfdebug.loaders import extras
from tfdebug.loaders.checkpoints import folders
from tfdebug.loaders.checkpoints.configs import PIPELINE_INDEX, read_generation_config
from tfdebug.loaders.checkpoints.dry_run.messages import Blueprint, Library, Outcome
from tfdebug.loaders.checkpoints.pipeline_parts import Pipeline, read_pipeline
from tfdebug.loaders.checkpoints.shards import INDEX_NAME
from tfdebug.loaders.errors import DamagedFileError, TfdebugError
from tfdebug.loaders.io import isolation
from tfdebug.loaders.io.isolation_worker import Profile
from tfdebug.loaders.tensors.checkpoint import Checkpoint, Component
from tfdebug.loaders.tensors.tensor import Tensor

WORKER = Profile(
    max_bytes=8 * 2**30,  # a build of torch for CUDA reserves several GiB on import
    max_call_seconds=300,  # the first call also imports the libraries, perhaps from a slow disk
    environment=(
        ("HF_HUB_OFFLINE", "1"),
        ("USE_HUB_KERNELS", "0"),
        ("HF_DEACTIVATE_ASYNC_LOAD", "1"),
        ("HF_HUB_DISABLE_PROGRESS_BARS", "1"),
        ("TRANSFORMERS_VERBOSITY", "critical"),
        ("CUDA_VISIBLE_DEVICES", ""),
        ("OMP_NUM_THREADS", "1"),
        ("PYTHONWARNINGS", "ignore"),
    ),
)
_FILE_STEMS: dict[Library, str] = {
    "transformers": "model",
    "diffusers": "diffusion_pytorch_model",
    "peft": "adapter_model",
}


class _NotCheckedError(Exception):
    """No library can be asked about this model. The message says why."""


def require_libraries(*libraries: str) -> None:
    extras.require_installed("torch", "transformers", "accelerate", *libraries, extra="load", needed_by="--load")


def is_named_for_a_library(checkpoint: Checkpoint) -> bool:
    """Whether its files are named as transformers, diffusers or PEFT name theirs, or lie beside their configs."""
    names = (folders.split_name(os.path.basename(each.file.path)) for each in checkpoint.files)
    sets = [found for found in names if found and found.suffix in (".safetensors", ".bin")]
    has_config = any(_library_of(component) for component in checkpoint.components)
    return any(has_config or found.stem in (*_FILE_STEMS.values(), "pytorch_model") for found in sets)


def dry_run(
    checkpoint: Checkpoint, component: Component, tensors: list[Tensor], base: Checkpoint | None, label: str
) -> Outcome:
    """Returns what a component's library makes of its `tensors`. `base` is the model that an adapter adapts."""
    try:
        blueprint = _blueprint(component, base, read_pipeline(checkpoint))
        if refusal := _why_not_found(checkpoint, component, blueprint.library):
            return Outcome(loader=blueprint.library, refusal=refusal)
    except _NotCheckedError as error:
        return Outcome(not_checked=str(error))
    require_libraries(blueprint.library, (blueprint.base or blueprint).library)
    headers = {t.name.removeprefix(component.prefix): (t.dtype.name, t.shape) for t in tensors}
    try:
        return isolation.call(
            "checkpoints.dry_run.libraries:load",
            blueprint,
            headers,
            returns=Outcome,
            library=blueprint.library,
            path=label,
            profile=WORKER,
        )
    except DamagedFileError as error:
        raise TfdebugError(f"{label}: --load got no answer: {error}") from error


def absent_parts(checkpoint: Checkpoint) -> Outcome | None:
    """Returns diffusers' refusal of a pipeline that lacks a part which its index names, or None."""
    parts = (read_pipeline(checkpoint) or Pipeline()).parts
    if absent := [f"{name}/{part.config_name}" for name, part in parts.items() if part.is_absent]:
        return Outcome(loader="diffusers", refusal=f"{PIPELINE_INDEX} calls for {', '.join(absent)}, which it lacks")
    return None


def _library_of(component: Component) -> Library | None:
    config = component.config
    if component.is_adapter:
        return "peft" if "peft_type" in config else None
    if "_class_name" in config:
        return "diffusers"
    return "transformers" if "model_type" in config or "architectures" in config else None


def _blueprint(component: Component, base: Checkpoint | None, pipeline: Pipeline | None) -> Blueprint:
    if (library := _library_of(component)) is None:
        if component.is_adapter:
            raise _NotCheckedError("only PEFT's adapters are loaded; --base alone checks this one")
        raise _NotCheckedError("these weights have no transformers, diffusers or PEFT config")
    if library == "peft":
        return Blueprint(library, component.config, base=_blueprint_of_base(base))
    blueprint = Blueprint(library, component.config, generation_config=read_generation_config(component))
    if pipeline and (part := pipeline.parts.get(component.prefix.removesuffix("/"))):  # which names the class to load
        module, blueprint.class_name = part.module, part.class_name
        if module in _FILE_STEMS:
            blueprint.library = "diffusers" if module == "diffusers" else "transformers"
        else:
            blueprint.pipeline_module = module
    return blueprint


def _blueprint_of_base(base: Checkpoint | None) -> Blueprint:
    if base is None:
        raise _NotCheckedError("an adapter needs a base model to load; name one with --base")
    if len(base.components) > 1:
        raise _NotCheckedError("PEFT adapts one model; give --base the folder of that part of the pipeline")
    if _library_of(base.components[0]) not in ("transformers", "diffusers"):
        raise _NotCheckedError("the base model has no transformers or diffusers config")
    return _blueprint(base.components[0], None, read_pipeline(base))


def _why_not_found(checkpoint: Checkpoint, component: Component, library: Library) -> str | None:
    """Returns why the library would find no weights in the folder. Raises if it would read others than safetensors."""

    def names_within(paths: Iterable[str]) -> list[str]:
        return [
            os.path.basename(path)
            for path in paths
            if not component.prefix or os.path.dirname(path) == component.folder
        ]

    names = names_within(each.file.path for each in checkpoint.files)
    index = next(filter(INDEX_NAME.fullmatch, names), None)
    found = folders.split_name(name := index or next(iter(names), "the folder"))
    if found is None or found.suffix != ".safetensors":
        raise _NotCheckedError(f"{name} is not safetensors, and --load opens no pickle or other format")
    stem = _FILE_STEMS[library]
    is_picked = found.stem == stem or component.config.get("transformers_weights") == name
    if is_picked and (index or not found.sharded):
        return None
    if names_within(checkpoint.passed_over):
        raise _NotCheckedError(f"{library} would load a different file from this folder, not {name}")
    return f"it looks for {stem}.safetensors or {stem}.safetensors.index.json, but the folder has {name}"
