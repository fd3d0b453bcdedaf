"""Chooses the tensors that `--load` offers to each model's library, and collects the answers."""

from collections.abc import Mapping

from msgspec import Struct

from tfdebug.analyzers.commands.inspect.options import InspectOptions
from tfdebug.analyzers.model.anatomy import Anatomy
from tfdebug.analyzers.model.roles import Role, sibling
from tfdebug.loaders.checkpoints.dry_run.load import absent_parts, dry_run, is_named_for_a_library, require_libraries
from tfdebug.loaders.checkpoints.dry_run.messages import Outcome
from tfdebug.loaders.checkpoints.load import load_stored
from tfdebug.loaders.formats.quantized.config import may_be_quantized, quantization_config
from tfdebug.loaders.tensors.checkpoint import Checkpoint, Component
from tfdebug.loaders.tensors.tensor import Tensor


class LoadAttempt(Struct):
    """One model of a checkpoint, and what its library made of it."""

    component: Component
    outcome: Outcome
    tensors: dict[str, Tensor] = {}
    """What the library was offered, by name within the component."""
    is_required: bool = True
    """Whether the report is incomplete without an answer."""

    @property
    def has_own_code(self) -> bool:
        """Whether the config names a model class of the repository, which a user may choose to trust."""
        classes = self.component.config.get("auto_map")
        return isinstance(classes, dict) and any("Model" in name for name in classes)

    @property
    def has_gptq_biases(self) -> bool:
        """Whether GPTQ quantized it and each such layer has a bias, as old AutoGPTQ gave one to those without too."""
        if quantization_config(self.component).get("quant_method") != "gptq":
            return False
        return all(sibling(name, "bias") in self.tensors for name, t in self.tensors.items() if t.quantization)


def attempt_loading(checkpoint: Checkpoint, base: Checkpoint | None, options: InspectOptions) -> list[LoadAttempt]:
    """Has each model of the checkpoint loaded by its library."""
    if not options.load and not is_named_for_a_library(checkpoint):  # a policy covers a team's GGUF and .pt files too
        reason = "this is not a transformers, diffusers or PEFT checkpoint"
        return [LoadAttempt(Component(), Outcome(not_checked=reason), is_required=False)]
    if isinstance(options.source, Mapping):
        reason = "it needs a saved folder; call save_pretrained(), and inspect the folder that it writes"
        return [LoadAttempt(Component(), Outcome(not_checked=reason))]
    require_libraries()
    if why := _why_not_whole(checkpoint):
        return [LoadAttempt(Component(), Outcome(not_checked=why))]
    stored = load_stored(options.source, options.variant) if _is_decoded(checkpoint) else checkpoint
    attempts = [LoadAttempt(Component(), refusal)] if (refusal := absent_parts(checkpoint)) else []
    return attempts + [
        _attempt(checkpoint, stored, each, base, options.labels[0]) for each in checkpoint.components or [Component()]
    ]


def _why_not_whole(checkpoint: Checkpoint) -> str | None:
    if checkpoint.part_of is not None:
        return f"this is one shard; give the folder {checkpoint.part_of}"
    if any(defect.kind.may_lose_tensors for defect in checkpoint.defects):
        return "its files are damaged or incomplete"
    return None


def _is_decoded(checkpoint: Checkpoint) -> bool:
    """Whether the checkpoint's tensors may differ from those that its files list."""
    return bool(checkpoint.other_tensors or checkpoint.wrapper) or may_be_quantized(checkpoint)


def _attempt(
    checkpoint: Checkpoint, stored: Checkpoint, component: Component, base: Checkpoint | None, label: str
) -> LoadAttempt:
    """Offers the tensors as they are stored or, where the config names a quantizer, the weights that they decode to."""
    settings = quantization_config(component)
    if "group_size" in settings and "quant_method" not in settings:
        return LoadAttempt(component, Outcome(not_checked="it was quantized by MLX, so only MLX can load it"))
    is_quantized = bool(settings)
    source = checkpoint if is_quantized else stored
    tensors = [tensor for tensor in source.tensors if tensor.name.startswith(component.prefix)]
    if is_quantized:
        anatomy = Anatomy(tensors, [component])
        if anatomy.undecoded_codes:
            return LoadAttempt(component, Outcome(not_checked="its quantized codes are not decoded"))
        tensors = [
            t for i, t in enumerate(anatomy.tensors) if anatomy.group_of(i).role not in (Role.SCALE, Role.QUANTIZED)
        ]
    outcome = dry_run(checkpoint, component, tensors, base, label)
    attempt = LoadAttempt(component, outcome, {t.name.removeprefix(component.prefix): t for t in tensors})
    if attempt.has_own_code and not outcome.is_clean:  # its own class may well take what the library's does not
        attempt.outcome = Outcome(not_checked="it needs the repository's own code, which is never run")
    return attempt
