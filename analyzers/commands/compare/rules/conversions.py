"""Rules on a converted or quantized copy."""

import re
from collections.abc import Iterator
from typing import Annotated

from tfdebug.analyzers.commands.compare.pairs import MOVED, Comparison, hit
from tfdebug.analyzers.commands.compare.quantization import FAR_WORSE, quantized_pairs, type_of
from tfdebug.analyzers.core.rule import Hit, Skip, rule
from tfdebug.analyzers.core.wording import listed, percent, valid_text
from tfdebug.analyzers.model.roles import Role

_MAX_LISTED_FAULTS = 5
_MAY_BE_CALIBRATED = re.compile(r"gptq|awq|ct-int|(nv|mx)fp4")
"""Matches the types whose quantizer may move weights from their nearest levels, to keep a layer's outputs."""
_RESCALED_SHARE = 0.2
"""The share of changed norms from which the weights were rescaled or trained. AWQ changes a third or more."""


@rule("error", "warning")
def conversion_error(comparison: Comparison) -> Iterator[Hit | Skip]:
    """A GGUF or ONNX file does not hold its source's weights in the layout that the format requires.

    Such a file loads and runs, but gives worse results. A required step may be missing or wrongly applied, such as the
    rotary permutation of queries and keys. Tensors or layers may be swapped. In GGUF, a tensor may be missing, or the
    metadata or vocabulary may disagree with the source; a key that the file lacks counts as llama.cpp's default. ONNX
    exporters fold weights together, so a missing or slightly changed tensor there is left to the other rules.

    If a fifth or more of the unquantized tensors differ as they would after fine-tuning, the file was made from another
    checkpoint, and this is only a warning. If tfdebug does not know the GGUF architecture, the report is incomplete
    unless the tensors were simply copied or quantized; `--ignore conversion-error` accepts that.

    Remedy: convert again from this source, with a current converter, and correct the step that the finding names.
    """
    if (conversion := comparison.conversion) is None or comparison.is_unrelated:
        return
    yield from (Skip(valid_text(reason)) for reason in conversion.not_checked)
    if faults := conversion.faults:
        sentences = [f"{fault.cause}{f': {fault.example}' if fault.example else ''}" for fault in faults]
        if len(faults) > _MAX_LISTED_FAULTS:
            sentences[_MAX_LISTED_FAULTS:] = [f"and {len(faults) - _MAX_LISTED_FAULTS:,} more"]
        # A warning names no tensor, so that it cannot stand in for the error of --expect-equal.
        pairs = [] if conversion.has_other_weights else [pair for fault in faults for pair in fault.pairs]
        yield Hit(
            message=f"In the {conversion.format} file, {'; '.join(sentences)}.",
            advice=faults[0].remedy,
            tensors=[pair.name for pair in pairs],
            files=[each.file.path for each in conversion.target.checkpoint.files],
            severity="warning" if conversion.has_other_weights else "error",
            evidence={"faults": [valid_text(fault.cause) for fault in faults]},
        )


@rule("warning", "error", unless=["non-finite", "conversion-error"])
def quantization_error(
    comparison: Comparison,
    *,
    ratio: Annotated[
        float, "To the expected error. llama-quantize stays under 1.4, with an importance matrix too."
    ] = FAR_WORSE,
    calibrated_ratio: Annotated[
        float, "The same for formats that GPTQ writes. It reaches 2.9 on purpose; a zero point off by one gives 3.6."
    ] = 3.25,
) -> Iterator[Hit | Skip]:
    """A quantized tensor has far more error than expected for its type, or an error is above `--max-error`.

    The expected error comes from rounding the original's own values to the same type. If both sides are quantized,
    their expected errors add in quadrature. If the norms changed too, the weights were trained or rescaled first, as by
    AWQ or SmoothQuant, and only `--max-error` is checked. Exceeding `--max-error` is an error, and the rest is a
    warning.

    Remedy: quantize again from this source. If the error is as expected and still too large, use a wider type.
    """
    pairs, limit = comparison.pairs, comparison.options.max_error
    measured = [] if limit is None else [index for index, pair in enumerate(pairs) if pair.operands]
    over = [index for index in measured if limit is not None and comparison.error(index) > limit]
    for index in sorted(over, key=comparison.error, reverse=True):
        message = f"{_describe(comparison, index)}, above the limit of {percent(limit or 0)}."
        advice = "Keep these tensors in a wider type, or check that the copy was made from this source."
        evidence = _evidence(comparison, index) | {"max_error": limit}
        yield hit(
            pairs[index], message, advice, severity="error", evidence=evidence, plural="tensors are over the limit"
        )

    quantized = sorted(set(quantized_pairs(comparison)) - set(over))
    if not quantized or comparison.options.weights_only or comparison.is_unrelated:
        return
    if _have_norms_changed(comparison):
        yield Skip("the norms changed too, so the weights were rescaled or trained before they were quantized")
        return
    if any(pair.name.endswith(".scale") and not (pair.a and pair.b) for pair in pairs):
        yield Skip("one side keeps scales in tensors of their own, which are not applied")
        return
    if unknown := sorted({type_of(pairs[index]) for index in quantized if pairs[index].expected_error is None}):
        yield Skip(f"the expected error of {listed(unknown)} is not known")
    ratios = {
        index: comparison.error(index) / expected for index in quantized if (expected := pairs[index].expected_error)
    }
    for index in sorted(ratios, key=ratios.__getitem__, reverse=True):
        is_explained = comparison.has_lost_resemblance(index) or pairs[index].is_rearranged  # by other rules
        most = calibrated_ratio if _MAY_BE_CALIBRATED.search(type_of(pairs[index])) else ratio
        if ratios[index] > most and not is_explained:
            yield hit(
                pairs[index],
                f"{_describe(comparison, index)}.",
                "Rounding does not explain that. Check the scales, and that the copy was made from this source.",
                evidence=_evidence(comparison, index),
                plural="tensors have far more quantization error than expected",
            )


def _have_norms_changed(comparison: Comparison) -> bool:
    norms = [index for index, pair in enumerate(comparison.pairs) if pair.group.role is Role.NORM_GAIN]
    norms = [index for index in norms if not comparison.pairs[index].is_quantized]  # static ONNX rounds them too
    changed = sum(comparison.pairs[i].relation in MOVED and not comparison.is_within_rounding(i) for i in norms)
    return changed > max(1, _RESCALED_SHARE * len(norms))


def _describe(comparison: Comparison, index: int) -> str:
    pair = comparison.pairs[index]
    usual = f" ({percent(pair.expected_error)} is expected for {type_of(pair)})" if pair.expected_error else ""
    return f"{pair.name} has an error of {percent(comparison.error(index))}{usual}"


def _evidence(comparison: Comparison, index: int) -> dict[str, object]:
    pair = comparison.pairs[index]
    return {"type": type_of(pair) or None, "error": comparison.error(index), "expected_error": pair.expected_error}
