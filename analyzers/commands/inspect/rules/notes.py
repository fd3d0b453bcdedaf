"""Notes on what is common in good models and still worth knowing, as before quantizing or pruning them."""

import os
from collections.abc import Iterator
from typing import Annotated

import numpy as np
from numpy.typing import NDArray

from tfdebug.analyzers.common.measured_model import MeasuredModel, needs_values
from tfdebug.analyzers.common.training_state import SPARSE
from tfdebug.analyzers.core.rule import Hit, rule
from tfdebug.analyzers.core.wording import byte_size, counted, number, percent
from tfdebug.analyzers.model.roles import MATRICES, Role

_FAULTS = ("bad-scale", "non-finite", "outlier-values", "zero-tensor", "zero-run", "scale-outlier")
_AXES = ("rows", "columns")


def _worst_first(model: MeasuredModel, scores: NDArray[np.float64], least: float) -> list[int]:
    """Returns the matrices whose score is at least `least`, highest first."""
    return sorted(model.where(scores >= least, Role.MATRIX), key=lambda index: -scores[index])


@rule("info")
def partial_model(model: MeasuredModel) -> Iterator[Hit]:
    """The file is one shard or one rank's part of a checkpoint, so the verdict covers only that part of the model.

    Faults in the other files are not seen, and missing tensors cannot be detected.

    Remedy: give the folder that holds all the parts, to `inspect` or to `ranks`.
    """
    checkpoint = model.checkpoint
    if len(checkpoint.files) == 1 and (checkpoint.is_partition or checkpoint.part_of is not None):
        path = checkpoint.files[0].file.path
        part = "one rank's file" if checkpoint.is_partition else "one shard"
        yield Hit(
            message=f"{os.path.basename(path)} is only {part} of a larger checkpoint. The other files were not read.",
            advice="To check them all, give the folder to `tfdebug "
            f"{'ranks' if checkpoint.is_partition else 'inspect'}`.",
            files=[path],
        )


@rule("info", needs=[needs_values], unless=_FAULTS)
def dead_units(
    model: MeasuredModel, *, share: Annotated[float, "Of a matrix's rows or columns. A stray one means nothing."] = 0.01
) -> Iterator[Hit]:
    """Rows or columns of a matrix are zero, or under a millionth of the typical norm.

    Weight decay empties the units that a network does not use, and structured pruning does it on purpose.

    Remedy: none is needed. They can be removed to save compute.
    """
    shares = np.array([model.stats[axis]["dead"] / np.maximum(model.stats[axis]["count"], 1) for axis in _AXES])
    for index in _worst_first(model, np.where(model.peak > 0, shares.max(axis=0), 0), share):
        axis = _AXES[int(shares[:, index].argmax())]
        dead, count = int(model.stats[axis]["dead"][index]), int(model.stats[axis]["count"][index])
        yield model.hit(
            index,
            f"{model.tensors[index].name} has {dead:,} dead {axis} of {count:,}.",
            "This is common after weight decay or pruning. They can be removed to save compute.",
            evidence={"axis": axis, "dead": dead, "count": count},
            plural="matrices have dead rows or columns",
        )


@rule("info", needs=[needs_values], unless=_FAULTS)
def outlier_channels(
    model: MeasuredModel, *, ratio: Annotated[float, "A row's or column's norm over the typical one."] = 10
) -> Iterator[Hit]:
    """One row or column of a matrix is much larger than the others.

    Trained transformers lean on a few such channels. They set the range when a whole tensor shares one scale.

    Remedy: none is needed. When quantizing, use a scale for each channel, and do not clip them.
    """
    norms = [model.stats[axis] for axis in _AXES]
    with np.errstate(invalid="ignore"):  # the norms of a huge float64 overflow
        ratios = np.array([axis["largest"] / np.where(axis["typical"] > 0, axis["typical"], np.inf) for axis in norms])
    for index in _worst_first(model, ratios.max(axis=0), ratio):
        which = int(ratios[:, index].argmax())
        axis = _AXES[which].removesuffix("s")
        at = int(norms[which]["largest_at"][index])
        factor = float(ratios[which, index])
        yield model.hit(
            index,
            f"{model.tensors[index].name} has an outlier in {axis} {at}, whose norm is {number(factor)} times the "
            "typical one.",
            "This is common. When quantizing, use a scale for each channel.",
            evidence={"axis": axis, "index": at, "ratio": factor},
            plural="matrices have an outlier channel",
        )


@rule("info", needs=[needs_values], unless=_FAULTS)
def heavy_tails(
    model: MeasuredModel, *, kurtosis: Annotated[float, "Excess kurtosis; a normal distribution has 0."] = 100
) -> Iterator[Hit]:
    """A matrix has far heavier tails than a normal distribution.

    A few large weights are normal after training, and often matter a great deal.

    Remedy: none is needed. Such matrices lose the most when quantized.
    """
    for index in _worst_first(model, model.stats["kurtosis"], kurtosis):
        measured = float(model.stats["kurtosis"][index])
        yield model.hit(
            index,
            f"{model.tensors[index].name} has a kurtosis of {number(measured)}.",
            "This is common. These matrices lose the most when quantized.",
            evidence={"kurtosis": measured},
            plural="matrices have heavy tails",
        )


@rule("info", needs=[needs_values], unless=_FAULTS)
def sparsity(
    model: MeasuredModel,
    *,
    share: Annotated[float, "Of a matrix's values. Training leaves almost no exact zeros."] = SPARSE,
) -> Iterator[Hit]:
    """Many of a matrix's values are exactly zero.

    That comes from pruning, from ternary weights, or from a cast that flushed small values. Quantized weights are left
    out, since few bits round many values to zero.

    Remedy: none is needed, if it was meant.
    """
    shares = model.stats["zeros"] / np.maximum(model.stats["count"], 1)
    for index in _worst_first(model, np.where((shares < 1) & ~model.anatomy.is_decoded, shares, 0), share):
        yield model.hit(
            index,
            f"{model.tensors[index].name} is {percent(shares[index])} zeros.",
            "That is expected after pruning. Otherwise, look for a cast that flushed small values.",
            evidence={"share": float(shares[index])},
            plural="matrices are sparse",
        )


@rule("info", needs=[needs_values])
def wasted_precision(model: MeasuredModel) -> Iterator[Hit]:
    """Matrices are stored in more bits than their values use.

    The low bits of every value are zero, so the weights were once cast down, and widening them restored nothing.

    Remedy: store them in the narrower dtype, at half the size.
    """
    stats = model.stats
    wide = model.where((stats["bits_used"] > 0) & (stats["distinct"] > 16), *MATRICES)
    remaining = [
        index for index in wide if model.tensors[index].dtype.kind == "float" and not model.tensors[index].encoding
    ]
    for stored, unused_bits, fits in (
        ("float32", 16, "bfloat16"),
        ("float32", 13, "float16"),
        ("float64", 29, "float32"),
    ):
        clear = stats["bits_used"] & np.uint64(2**unused_bits - 1) == 0
        if indices := [index for index in remaining if model.tensors[index].dtype.name == stored and clear[index]]:
            remaining = sorted(set(remaining) - set(indices))
            saving = sum(model.tensors[index].nbytes for index in indices) // 2
            yield model.hit(
                indices,
                f"{counted(len(indices), f'{stored} matrix uses', f'{stored} matrices use')} only {fits}'s precision.",
                f"Storing them as {fits} would save {byte_size(saving)}.",
                evidence={"dtype": fits, "bytes": saving},
            )
