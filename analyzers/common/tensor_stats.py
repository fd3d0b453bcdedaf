"""The statistics of one tensor as reports list them. They are over the finite values; an undefined one is None."""

from math import prod

from msgspec import Struct

from tfdebug.analyzers.compute.measure.pooled_stats import MEASURES
from tfdebug.analyzers.compute.measure.scan import Measurements
from tfdebug.analyzers.core.columns import to_optional_list
from tfdebug.analyzers.core.inputs import why_unread
from tfdebug.analyzers.model.anatomy import Anatomy
from tfdebug.analyzers.model.roles import Role
from tfdebug.loaders.tensors.dtypes import Array


class Quantiles(Struct, gc=False):
    """As NumPy's inverted_cdf: exact up to 16 bits, and within 1% for wider types."""

    p01: float | None
    p05: float | None
    p25: float | None
    p50: float | None
    p75: float | None
    p95: float | None
    p99: float | None


class Norms(Struct, gc=False):
    """The L2 norms of a matrix's rows, or of its columns."""

    count: int
    dead: int
    """How many are under a millionth of the typical one."""
    largest_at: int
    largest: float | None
    typical: float | None
    """The root mean square of all but the largest."""


class TensorStats(Struct, gc=False):
    name: str
    dtype: str
    shape: tuple[int, ...]
    role: Role
    group: str
    """The name with a star for each number that repeats."""
    block: int | None
    count: int
    nan: int | None
    inf: int | None
    zeros: int | None
    min: float | None
    max: float | None
    mean: float | None
    std: float | None
    l2: float | None
    rms: float | None
    skewness: float | None
    kurtosis: float | None
    entropy: float | None
    quantiles: Quantiles
    rows: Norms | None
    columns: Norms | None
    unread: str | None
    """Why it was not measured."""
    quantization: str | None = None
    """What the values were decoded from, such as `gptq-int4`; `dtype` is then what they were decoded to."""


def tensor_records(anatomy: Anatomy, measurements: Measurements, indices: list[int]) -> list[TensorStats]:
    """Builds the report's records for the tensors at these indices."""
    stats, measured = measurements.stats[indices], measurements.measured[indices]
    tensors = [anatomy.tensors[index] for index in indices]
    groups = [anatomy.groups[number] for number in anatomy.group_index[indices].tolist()]
    records = map(
        TensorStats,
        [tensor.name for tensor in tensors],
        [tensor.dtype.name for tensor in tensors],
        [tensor.shape for tensor in tensors],
        [group.role for group in groups],
        [group.pattern for group in groups],
        map(anatomy.block_of, indices),
        [prod(tensor.shape) for tensor in tensors],
        *(to_optional_list(stats[name], measured) for name in ("nan", "inf", "zeros")),
        *(to_optional_list(stats[name]) for name in (*MEASURES, "skewness", "kurtosis", "entropy")),
        map(Quantiles, *map(to_optional_list, stats["quantiles"].T)),
        _norms(stats["rows"]),
        _norms(stats["columns"]),
        [None if done else why_unread(tensor) for tensor, done in zip(tensors, measured.tolist(), strict=True)],
        [tensor.encoding for tensor in tensors],
    )
    return list(records)


def _norms(columns: Array) -> list[Norms | None]:
    norms = map(Norms, *(to_optional_list(columns[name]) for name in Norms.__struct_fields__))
    return [each if each.count else None for each in norms]
