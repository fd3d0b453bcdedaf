"""The rule on a config that describes other weights than those beside it."""

from collections.abc import Iterator
from typing import Any

from tfdebug.analyzers.common.measured_model import MeasuredModel, needs_unpartitioned, needs_whole_model
from tfdebug.analyzers.core.fixes import EditConfig
from tfdebug.analyzers.core.rule import Hit, Skip, rule
from tfdebug.analyzers.core.statistics import median_low
from tfdebug.analyzers.core.wording import counted, listed, numbered
from tfdebug.analyzers.model.architectures.fit import Fit
from tfdebug.analyzers.model.architectures.settled_sizes import fix_for_depth, fix_for_shapes
from tfdebug.analyzers.model.config import ModelConfig
from tfdebug.analyzers.model.config_checks import ConfigCheck, config_checks, failed_checks
from tfdebug.analyzers.model.experts import expert_count
from tfdebug.analyzers.model.roles import ADAPTER_FACTORS, MATRICES, Role, names_a_prediction_head, names_a_tower
from tfdebug.loaders.formats.quantized.config import quantization_config, quantization_keys
from tfdebug.loaders.tensors.checkpoint import Component

_ALWAYS_PACKED = ("gptq", "awq", "bitsandbytes", "fp8", "fbgemm_fp8", "mxfp4", "compressed-tensors", "modelopt")
"""The methods whose loaders take a checkpoint that declares them to be quantized already."""
_CODES_RMS = 1.0
"""The RMS from which matrices may be codes that were cast without their scales. Weights are mostly under 0.2."""


@rule(
    "error",
    "warning",
    "info",
    needs=[needs_whole_model, needs_unpartitioned],
    unless=["empty-tensor", "shape-mismatch", "vocab-mismatch"],
    fix="safe",
)
def config_mismatch(model: MeasuredModel) -> Iterator[Hit | Skip]:
    """The config, or a GGUF file's metadata, does not match the sizes or the parts of the weights.

    A loader builds the model from the config. It then fails on a wrong shape, and drops extra blocks, biases that the
    config switches off and stray LoRA factors, with only a warning in its log. This is an error if tfdebug knows the
    architecture's tensors. Otherwise it is a warning, since that architecture may give a key a meaning of its own. A
    `quantization_config` left on unquantized weights is reported too. A multi-token head that is declared but not
    stored is only a note, because transformers loads without it.

    Only `--load` finds a wrong mix of a hybrid model's block types, a size that the library computes with floats or
    leaves at a default, or quantized weights without a `quantization_config`.

    Remedy: restore the config that was saved with these weights.

    Fix: deletes a leftover `quantization_config`, unless the values look like quantized codes. For a known
    architecture, it also corrects a size if the shapes leave no doubt: no other key explains them, and no list in the
    config depends on it. It never changes the number of heads. It changes the width only if every other size is right,
    since the config may otherwise be another model's.
    """
    for component in model.anatomy.components:
        fit = model.anatomy.fit_of(component)
        if isinstance(fit, Fit):
            yield from _against_architecture(model, component, fit)
            yield from _dropped_weights(model, component, fit)
        elif component.config and not component.is_adapter:
            yield Skip(f"{component.prefix and f'in {component.prefix}, '}{fit}")
            yield from _against_common_sizes(model, component)
        if component.follows_config:
            yield from _plain_weights(model, component)
            yield from _absent_parts(model, component, fit)


def _sizes_text(component: Component, checks: list[ConfigCheck]) -> str:
    facts = [f"{each.key} is {each.config:,}, but the weights have {each.weights_text}" for each in checks]
    return f"The {ModelConfig(component.config).noun}'s {'; its '.join(facts)}"


def _evidence(checks: list[ConfigCheck]) -> dict[str, Any]:
    return {each.key: {"config": each.config, "weights": each.weights} for each in checks}


def _advice(component: Component, outcome: str) -> str:
    if ModelConfig(component.config).gguf_architecture:
        return "Convert the model again, from the config that was saved with its weights. llama.cpp refuses this file."
    return f"Restore the config that was saved with these weights. {outcome}"


def _against_architecture(model: MeasuredModel, component: Component, fit: Fit) -> Iterator[Hit]:
    for depth in fit.depths:
        if depth.extra:
            blocks = sorted({each.block or 0 for each in depth.extra})
            checks = failed_checks(component, fit, {depth.key: depth.held})
            yield model.hit(
                [each.index for each in depth.extra],
                f"{_sizes_text(component, checks)}: {numbered('block', blocks)} of {depth.stack} would not be loaded.",
                _advice(component, "A loader drops the extra blocks, and only logs a warning."),
                evidence=_evidence(checks),
                fix=fix_for_depth(component, fit, depth),
            )
    wrong = [each for each in fit.shapes if not each.is_odd]
    if not wrong or fit.has_only_wrong_vocabulary:
        return
    checks = failed_checks(component, fit, fit.wrong_keys)
    cause = (
        _sizes_text(component, checks)
        if checks
        else f"The {ModelConfig(component.config).noun} implies different shapes"
    )
    yield model.hit(
        [each.placed.index for each in wrong],
        f"{cause}: {fit.describe(wrong[0])}.",
        _advice(component, "A loader refuses these shapes; with ignore_mismatched_sizes it leaves them random."),
        evidence=_evidence(checks),
        fix=fix_for_shapes(component, fit),
    )


def _dropped_weights(model: MeasuredModel, component: Component, fit: Fit) -> Iterator[Hit]:
    """Finds stored weights that matter, and that the config leaves no place for."""
    if fit.switched_off:
        first, key = fit.switched_off[0]
        yield model.hit(
            [placed.index for placed, _ in fit.switched_off],
            f"The config's {key} is {str(fit.sizes.values[key]).lower()}, so {fit.name} does not use "
            f"{counted(len(fit.switched_off), 'stored tensor')}, such as {first.tensor.name}.",
            _advice(component, "A loader drops the unused tensors, and only logs a warning."),
        )
    anatomy = model.anatomy
    factors = [each.index for each in fit.strangers if anatomy.group_of(each.index).role in ADAPTER_FACTORS]
    if factors and not fit.renamed:
        yield model.hit(
            factors,
            f"{fit.name} does not use {counted(len(factors), 'LoRA factor')}, such as "
            f"{model.tensors[factors[0]].name}.",
            "A loader drops these factors, so the fine-tuning is lost. Merge the adapter, or save it as an adapter.",
        )
    stated = ModelConfig(component.config).experts
    numbered_experts = (group for group in anatomy.groups_in(component) if group.pattern.count("*") > 1)
    held = {expert_count(anatomy, group.members[0]) or 0 for group in numbered_experts}
    # A multiple has a wrong router too, or else a set of experts for each kind of input.
    if stated and (more := [count for count in held if count > stated and count % stated]):
        message = f"The config gives {stated:,} experts, but the weights have {max(more):,}."
        yield Hit(message=message, advice=_advice(component, "A loader refuses the extra experts."))


def _against_common_sizes(model: MeasuredModel, component: Component) -> Iterator[Hit]:
    """Compares the sizes that most configs give, but for what the rules on shapes and absent tensors say."""
    config = ModelConfig(component.config)
    sizes = model.anatomy.sizes_in(model.anatomy.groups_in(component))
    if config.widths and not config.widths & sizes and model.anatomy.vocabulary_of(component):
        return
    counts = {component.prefix + key for key in config.counting_keys}
    checks = [each for each in config_checks(model.anatomy, component) if not each.agrees]
    checks = [each for each in checks if each.key not in counts or max(each.weights) > each.config]
    if checks:
        yield Hit(
            message=f"{_sizes_text(component, checks)}.",
            advice=_advice(component, "A loader will fail, or drop the extra tensors."),
            severity="warning",
            evidence=_evidence(checks),
        )


def _plain_weights(model: MeasuredModel, component: Component) -> Iterator[Hit]:
    """Finds a `quantization_config` that was left behind when the weights were dequantized or merged."""
    settings = quantization_config(component)
    is_for_other_things = settings.get("format") == "dense" or settings.get("quantization_mode") == "online"
    is_for_other_things |= "config_groups" in settings and not settings["config_groups"]  # the key-value cache alone
    if not settings or is_for_other_things or component.is_adapter:
        return
    groups = list(model.anatomy.groups_in(component))
    matrices = [model.tensors[index] for group in groups if group.role in MATRICES for index in group.members]
    is_packed = any(each.encoding or each.dtype.kind != "float" or each.dtype.bits <= 8 for each in matrices)
    has_scales = any(each.name.endswith("_scale") for each in model.checkpoint.other_tensors)
    if matrices and not (is_packed or has_scales or any(g.role in (Role.QUANTIZED, Role.SCALE) for g in groups)):
        method = str(settings.get("quant_method") or "")[:40]
        dtypes = listed(sorted({each.dtype.name for each in matrices}))
        own = [i for group in groups if group.role in MATRICES for i in group.members if model.measurements.measured[i]]
        are_weights = own and median_low(model.stats["rms"][own]) < _CODES_RMS
        yield Hit(
            message=f"The config says that the model is quantized{method and f' with {method}'}, but all "
            f"{counted(len(matrices), 'matrix', 'matrices')} are plain {dtypes}.",
            advice="Delete quantization_config from config.json. Otherwise a loader looks for quantized weights that "
            "are not there.",
            severity="error" if method.lower() in _ALWAYS_PACKED else "warning",
            evidence={"quant_method": method},
            fix=EditConfig(component.prefix, dict.fromkeys(quantization_keys(component))) if are_weights else None,
        )


def _absent_parts(model: MeasuredModel, component: Component, fit: Fit | str) -> Iterator[Hit]:
    """Finds a tower or a multi-token head that the config describes, and that no tensor belongs to."""
    config = ModelConfig(component.config)
    groups = list(model.anatomy.groups_in(component))
    stacks = {group.stack for group in groups if group.stack}
    if isinstance(fit, str) and len(stacks) == 1 and not config.architecture_is_text_only:
        for tower in config.towers:
            if not any(names_a_tower(group.pattern) for group in groups):
                yield Hit(
                    message=f"The config has a {tower}, but no tensor belongs to that tower.",
                    advice="Only the language model was saved. Copy the tower from the base model, or save again.",
                    severity="warning",
                )
    if config.prediction_layers and stacks and not any(names_a_prediction_head(group.pattern) for group in groups):
        yield Hit(
            message=f"The {config.noun} declares {counted(config.prediction_layers, 'layer')} for multi-token "
            "prediction, but none is stored.",
            advice="The model still loads. If you need these layers for speculative decoding, copy them from the "
            "base model.",
            severity="info",
        )
