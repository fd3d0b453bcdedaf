"""Scans tensors that no other rule judges for NaN and Inf: an EMA copy, a second model, loose optimizer state."""

from collections.abc import Sequence

from tfdebug.analyzers.compute.measure.scan import measure
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core.inputs import Inputs
from tfdebug.analyzers.core.report import Facts
from tfdebug.analyzers.core.rule import Hit
from tfdebug.analyzers.core.wording import listed, position
from tfdebug.analyzers.model.roles import Role, role_from_header
from tfdebug.loaders.tensors.dtypes import Record
from tfdebug.loaders.tensors.tensor import Tensor
from tfdebug.loaders.types import IN_MEMORY


def measure_beside_model(inputs: Inputs, tensors: Sequence[Tensor], pool: Pool) -> list[tuple[Tensor, Record]]:
    """Returns each tensor with its statistics, and marks it as judged."""
    if not tensors:
        return []
    tensors = list(tensors)
    measurements = measure(tensors, pool)
    inputs.record_failures(tensors, measurements.failures)
    inputs.mark_judged(tensors)
    return list(zip(tensors, measurements.stats, strict=True))


def has_unexplained_non_finite(tensor: Tensor, stats: Record) -> bool:
    """Whether a tensor holds NaN, or an Inf that is neither a mask's nor a bound that starts at Inf."""
    is_a_bound = stats["distinct"] <= 1 and len(tensor.shape) <= 1
    return bool(
        stats["nan"] or (stats["inf"] and not is_a_bound and role_from_header(tensor.name, tensor) is not Role.MASK)
    )


def non_finite_hit(tensor: Tensor, stats: Record, advice: str) -> Hit:
    """Returns the hit that counts a tensor's NaN and Inf, and places the first."""
    nan, inf = int(stats["nan"]), int(stats["inf"])
    first = position(stats["first_non_finite"], tensor.shape)
    counts = listed([f"{count:,} {kind}" for count, kind in ((nan, "NaN"), (inf, "Inf")) if count])
    place = f", {'at' if nan + inf == 1 else 'starting at'} {first}" if first else ""
    return Hit(
        message=f"{tensor.name} holds {counts}{place}.",
        advice=advice,
        tensors=[tensor.name],
        files=[] if tensor.path == IN_MEMORY else [tensor.path],
        evidence={"nan": nan, "inf": inf, "first_index": first},
        facts=Facts(nan=nan, inf=inf),
        plural="tensors hold NaN or Inf",
    )
