"""Recognises a conversion, and checks it. The modules that do the work are imported only if there is one."""

from collections.abc import Sequence
from typing import Protocol

from tfdebug.analyzers.commands.compare.pairs import SAME_VALUES, ComparedModel, Comparison, Conversion, Pair
from tfdebug.analyzers.commands.compare.quantization import FAR_WORSE
from tfdebug.analyzers.compute.tasks import Workspace
from tfdebug.analyzers.core.wording import counted
from tfdebug.analyzers.model.matching import Matching


class Layout(Protocol):
    """Knows how a format lays out a source's tensors."""

    conversion: Conversion

    @property
    def pairs_by_content(self) -> bool:
        """Whether tensors that names left over may be paired by content. Where names are fixed, that hides a fault."""

    def pair_parts(self, matching: Matching) -> list[Pair]:
        """Pairs what the format stores in other pieces, and takes those tensors out of `matching.free`."""

    def apply_conventions(self, pairs: Sequence[Pair]) -> None:
        """Turns each pair's source into what the target should hold, and marks the tensors that are left out."""


def conversion_layout(sides: tuple[ComparedModel, ComparedModel], workspace: Workspace) -> Layout | None:
    """Returns the layout of the side that is GGUF or ONNX, if just one is, or of an ONNX file's quantized copy."""
    a, b = sides
    if a.is_in("gguf") != b.is_in("gguf"):
        from tfdebug.analyzers.commands.compare.conversion.gguf_layout import GgufLayout

        return GgufLayout(Conversion(format="GGUF", sides=sides, source_side=int(a.is_in("gguf"))))
    targets = [side.is_in("onnx") for side in sides]
    if all(targets):
        targets = [bool(side.anatomy.is_decoded.any()) for side in sides]
    if targets[0] != targets[1]:
        from tfdebug.analyzers.commands.compare.conversion.onnx_layout import OnnxLayout

        return OnnxLayout(Conversion(format="ONNX", sides=sides, source_side=int(targets[0])), workspace)
    return None


def why_undecided(comparison: Comparison) -> str | None:
    """Returns why a conversion whose conventions are not known cannot pass; None if it only copied the tensors."""
    conversion = comparison.conversion
    if conversion is None or conversion.is_known or comparison.is_unrelated:
        return None
    if comparison.undecoded or conversion.target.checkpoint.is_damaged:  # which the report gives as the cause
        return None
    if names := [pair.name for index, pair in enumerate(comparison.pairs) if _is_in_doubt(comparison, index)]:
        return (
            f"the conversion to {conversion.format} could not be checked in {counted(len(names), 'tensor')}, "
            f"such as {names[0]}: its conventions are not known"
        )
    return None


def _is_in_doubt(comparison: Comparison, index: int) -> bool:
    """Whether a pair is not known to be the same up to rounding. Pairing by content would hide a swap."""
    pair = comparison.pairs[index]
    if not (pair.a and pair.b):
        return pair.is_learned
    if pair.matched_by in ("content", "fusion", "similarity") or pair.reordering or pair.is_rearranged:
        return True
    if pair.relation in (*SAME_VALUES, "unread") or comparison.is_within_rounding(index):
        return False
    return pair.expected_error is None or not comparison.error(index) <= FAR_WORSE * pair.expected_error


def check_conversion(conversion: Conversion, comparison: Comparison) -> None:
    """Fills in the conversion's faults: those of the weights, and then those of the metadata."""
    from tfdebug.analyzers.commands.compare.conversion.faults import weight_faults
    from tfdebug.analyzers.commands.compare.conversion.metadata import metadata_faults

    conversion.faults += weight_faults(conversion, comparison)
    if conversion.format == "GGUF" and comparison.options.tensor is None:
        conversion.faults += metadata_faults(conversion, comparison.pool.workspace.reader)
