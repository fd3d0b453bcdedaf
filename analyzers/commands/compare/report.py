"""The report of `compare`. Statistics are over the places where both sides are finite; an undefined one is None."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct, field

from tfdebug.analyzers.core.report import Report, Summary
from tfdebug.analyzers.model.matching import MatchedBy
from tfdebug.analyzers.model.roles import Role

Relation = Literal[
    "identical",
    "cast",
    "transposed",
    "permuted",
    "scaled",
    "changed",
    "reshaped",
    "resized",
    "added",
    "removed",
    "unread",
]
"""How a tensor of B relates to its counterpart in A."""

SettingPart = Literal["config", "generation config", "GGUF metadata", "tokenizer", "chat template"]
SettingValue = bool | int | float | str | None


class SettingChange(Struct):
    """One difference in what lies beside the weights."""

    part: SettingPart
    key: str
    a: SettingValue
    """The value in force, with a list as JSON text and a long text cut short. None if unset, or if `message` says."""
    b: SettingValue
    message: str
    is_note: bool
    """Whether it is not known to change what the model does, as for a file that only one side has."""


class ChangedElement(Struct):
    """One element that differs. A value is None if it is not finite."""

    index: list[int]
    a: float | None
    b: float | None
    flipped_bit: int | None
    """If just one bit differs: its position, from 0 for the least significant."""


class TensorChange(Struct, gc=False):
    """How one tensor differs between A and B.

    Where shapes differ, the statistics are of B laid out as A, or of the part that they share.
    """

    name: str
    """The tensor's name in A, or in B if only B stores it."""
    name_b: str | None
    relation: Relation
    matched_by: MatchedBy | None
    role: Role
    group: str
    block: int | None
    dtype: str | None
    dtype_b: str | None
    shape: tuple[int, ...] | None
    shape_b: tuple[int, ...] | None
    count: int | None
    """How many elements were compared."""
    changed: int | None
    """How many of them differ."""
    max_abs_diff: float | None
    relative_l2: float | None
    """The norm of B − A divided by the norm of A."""
    cosine: float | None
    scale: float | None
    """The factor from A to B, if the relation is `scaled`."""
    explanation: str | None
    elements: list[ChangedElement] | None
    """The changed elements, if only a few changed."""
    rows: list[int] | None
    """The changed rows of an embedding or head, if only a few changed."""
    convention: str | None = None
    """What a conversion must do to this tensor. The statistics are against the source with that done."""
    quantization: str | None = None
    """The type that A's values are decoded from, such as `Q4_K`."""
    quantization_b: str | None = None
    expected_error: float | None = None
    """The `relative_l2` that this quantization gives on such values, if tfdebug knows the type."""


class PooledChange(Struct, gc=False):
    """The differences of several pairs of tensors, taken as one."""

    tensors: int
    moved: int
    """How many of them differ by more than a cast."""
    count: int
    changed: int
    max_abs_diff: float | None
    relative_l2: float | None
    cosine: float | None


class GroupChange(Struct):
    """The differences of a group: the tensors that do the same job in different blocks."""

    group: str
    role: Role
    pooled: PooledChange
    blocks: list[int]
    block_relative_l2: list[float | None]
    """The relative change in each of `blocks`."""


class ChangeDetail(Struct):
    """One pair in depth."""

    name: str
    low: float
    high: float
    histogram_a: list[int]
    """The counts of A's values in equal bins from `low` to `high`. `histogram_b` has the same bins."""
    histogram_b: list[int]
    block_rms: list[list[float | None]]
    """The RMS of B − A in each cell of a grid laid over the rows and columns."""
    block_shape: tuple[int, int]
    """The rows and columns in one cell of that grid."""


class QuantizationType(Struct):
    """The errors of the tensors that are quantized in one way."""

    type: str
    """Such as `Q4_K`, or `Q8_0 to Q4_K` if both sides are quantized."""
    tensors: int
    median_error: float
    median_expected_error: float | None
    worst: str
    """The tensor whose error is largest beside the expected one, or else largest."""
    worst_error: float
    worst_expected_error: float | None


class ConversionSummary(Struct):
    """What the check of a conversion to GGUF or ONNX found."""

    format: Literal["GGUF", "ONNX"]
    source: Literal["A", "B"]
    architecture: str | None
    """The architecture that a GGUF file declares."""
    not_checked: list[str]
    """What could not be checked, and why."""
    conventions: dict[str, int]
    """How many tensors each convention applies to."""
    faults: list[str]
    """What is wrong, cause first."""


class CompareSummary(Summary, kw_only=True):
    keys: list[str] = field(default_factory=list)
    """With `--key`: the key under which each side's weights were found, empty for a file's top level."""
    relations: dict[str, int] = field(default_factory=dict)
    """How many tensors have each relation."""
    matched_by: dict[str, int] = field(default_factory=dict)
    """How many tensors were paired in each way."""
    median_relative_l2: float | None = None
    """The median relative change of the tensors that moved."""
    model: PooledChange | None = None
    """The pooled differences of the learned tensors."""
    by_role: dict[str, PooledChange] = field(default_factory=dict)
    by_block: dict[str, PooledChange] = field(default_factory=dict)
    groups: list[GroupChange] = field(default_factory=list)
    quantization: list[QuantizationType] = field(default_factory=list)
    conversion: ConversionSummary | None = None
    """Set if just one side is GGUF or ONNX."""


class CompareReport(Report, kw_only=True, tag="compare"):
    summary: CompareSummary = field(default_factory=CompareSummary)
    detail: ChangeDetail | None = None
    """With `--tensor`: that pair in depth."""
    other_tensors: list[TensorChange] = field(default_factory=list)
    """The weights that both sides hold beside their models, such as EMA copies. `summary` does not count them."""
    settings: list[SettingChange] = field(default_factory=list)
    """What differs in the configs, the tokenizer, the chat template or GGUF's metadata."""
    tensors: Sequence[TensorChange] = field(default_factory=list)
