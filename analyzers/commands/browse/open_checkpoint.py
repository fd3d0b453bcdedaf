"""One open checkpoint: its headers are read at once, and its statistics as they are asked for."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from msgspec import Struct, structs
from numpy.typing import NDArray

from tfdebug.analyzers.commands.browse.values import Corner, read_window
from tfdebug.analyzers.commands.compare import analyze as compare
from tfdebug.analyzers.commands.compare.options import CompareOptions
from tfdebug.analyzers.commands.compare.report import CompareReport, Relation, TensorChange
from tfdebug.analyzers.commands.inspect.analyze import analyze_checkpoint, measure_detail
from tfdebug.analyzers.commands.inspect.options import InspectOptions
from tfdebug.analyzers.commands.inspect.report import InspectReport, TensorDetail
from tfdebug.analyzers.common.tensor_stats import TensorStats, tensor_records
from tfdebug.analyzers.compute.measure.scan import measure
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core import globs
from tfdebug.analyzers.core.gate import Gate
from tfdebug.analyzers.core.inputs import Inputs
from tfdebug.analyzers.core.options import Selection
from tfdebug.analyzers.core.report import SEVERITY_RANK, Finding
from tfdebug.analyzers.core.wording import position, valid_text
from tfdebug.analyzers.model.anatomy import Anatomy
from tfdebug.analyzers.model.roles import LEARNED
from tfdebug.loaders.checkpoints.load import load_checkpoint
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.tensors.checkpoint import Checkpoint
from tfdebug.loaders.tensors.tensor import Tensor
from tfdebug.loaders.training.runs.saved_checkpoint import SavedCheckpoint, holds_weights, stated_step, weights_of

_CHANGE_RULES = ("missing-tensor", "shape-mismatch", "layout-changed")
"""The rules of `compare` whose findings are shown.

Its others repeat those of `inspect`, or would take early training or frozen layers for a fault.
"""
_SMALL_TENSOR_BYTES = 2**16
"""Below this mean size, tensors are measured so soon that judging their headers first would only delay the verdict."""


class Inspection(Struct):
    """The report of `inspect` on a checkpoint, indexed by tensor name."""

    report: InspectReport
    row_of: dict[str, int]
    unread: set[str]
    """The tensors that were not read, or whose quantized codes were not decoded and so say nothing of the weights."""
    rms: dict[str, float]
    """Each tensor's RMS; infinite for one that holds a NaN or an Inf, so that it ranks first."""
    learned_count: dict[str, int]
    """How many values each learned tensor has. Masks and indices do not count towards a module's RMS."""


class Change(Struct):
    """The report of `compare` against the previous checkpoint, indexed by tensor name."""

    report: CompareReport
    row_of: dict[str, int]
    relation: dict[str, Relation]
    relative_l2: dict[str, float]

    def of(self, name: str) -> TensorChange | None:
        return self.report.tensors[self.row_of[name]] if name in self.row_of else None


class TensorInDepth(Struct):
    """One tensor's statistics, its detail and the index of its most extreme value."""

    stats: TensorStats
    detail: TensorDetail | None
    extreme: list[int] | None
    """The index of its first NaN or Inf, or else of its largest value."""


class OpenCheckpoint:
    """A checkpoint that is measured on demand, and keeps the results.

    `header_report`, `inspection` and `change` are set only once complete, so one thread may read them while another
    measures.
    """

    def __init__(
        self, saved: SavedCheckpoint, previous: SavedCheckpoint | None, selection: Selection, gate: Gate
    ) -> None:
        self.previous = previous
        self._selection = selection
        self._gate = gate
        self._path = _weights_of(saved)
        self._checkpoint = self.load(headers_only=True)
        self.step = saved.step if saved.step is not None else stated_step(saved, self._checkpoint)
        listed = self._checkpoint.tensors
        chosen = self.inputs_of(self._checkpoint).select([tensor.name for tensor in listed], selection)
        self.tensors = {listed[index].name: listed[index] for index in chosen}
        if self._checkpoint.is_empty:
            raise TfdebugError(f"{self._path}: holds no tensors")
        self.header_report: InspectReport | None = None
        self.inspection: Inspection | None = None
        self.change: Change | None = None
        self._last_measured: TensorInDepth | None = None

    def load(self, *, headers_only: bool = False) -> Checkpoint:
        """Loads the checkpoint anew."""
        variant = self._selection.variant
        if variant is not None and not holds_weights(self._path):
            variant = None
        return load_checkpoint(self._path, variant, self._selection.key, headers_only=headers_only)

    def copy_for_measuring(self) -> Checkpoint:
        """Returns a copy to which measuring may add defects.

        Quantized weights are loaded again, since only they have defects that headers do not show.
        """
        return self.load() if any(tensor.quantization for tensor in self._checkpoint.tensors) else self._copy()

    def inputs_of(self, checkpoint: Checkpoint) -> Inputs:
        """Returns a new `Inputs`, which records the gaps in one reading of this checkpoint."""
        inputs = Inputs([self._path], self._gate)
        inputs.consult(checkpoint)
        return inputs

    def _copy(self) -> Checkpoint:
        return structs.replace(self._checkpoint, defects=list(self._checkpoint.defects))

    def find(self, wanted: str) -> Tensor:
        """Finds a tensor by its name, or by a pattern or an ending that only it matches."""
        if wanted not in self.tensors:
            names = list(self.tensors)
            wanted = names[globs.find_tensor(self._path, names, wanted)]
        return self.tensors[wanted]

    @property
    def report(self) -> InspectReport | None:
        """The fullest report of `inspect` so far."""
        return self.inspection.report if self.inspection else self.header_report

    @property
    def findings(self) -> list[Finding]:
        """The findings known so far, the most severe first."""
        report = self.report
        found = list(report.findings) if report else []
        if self.change:
            found += [finding for finding in self.change.report.findings if finding.rule in _CHANGE_RULES]
        return sorted(found, key=lambda finding: (bool(finding.suppressed), -SEVERITY_RANK[finding.severity]))

    def judge_headers(self, pool: Pool) -> None:
        """Sets `header_report`, so that a missing shard, say, shows without a wait for the values."""
        is_small = sum(each.nbytes for each in self.tensors.values()) < _SMALL_TENSOR_BYTES * len(self.tensors)
        if self.report is None and (self._checkpoint.defects or not is_small):
            self.header_report = self._judge(self._copy(), pool, headers_only=True)

    def _judge(self, checkpoint: Checkpoint, pool: Pool, *, headers_only: bool = False) -> InspectReport:
        options = InspectOptions(
            source=self._path,
            include=self._selection.include,
            exclude=self._selection.exclude,
            headers_only=headers_only,
        )
        return analyze_checkpoint(checkpoint, options, self._gate, pool)

    def inspect(self, pool: Pool) -> Inspection:
        """Measures and judges every tensor, on the first call only."""
        if self.inspection is None:
            report = self._judge(self.copy_for_measuring(), pool)
            inspection = Inspection(report=report, row_of={}, unread=set(), rms={}, learned_count={})
            for number, row in enumerate(report.tensors):
                inspection.row_of[row.name] = number
                if row.unread:
                    inspection.unread.add(row.name)
                    continue
                rms = math.inf if row.nan or row.inf else row.rms
                if rms is not None:
                    inspection.rms[row.name] = rms
                    inspection.learned_count[row.name] = row.count if row.role in LEARNED else 0
            self.inspection = inspection
        return self.inspection

    def measure_change(self, pool: Pool) -> Change | None:
        """Returns the change since the previous checkpoint, measured on the first call only; None if there is none."""
        if self.change is None and self.previous is not None:
            self.change = self.compare(pool)
        return self.change

    def compare(self, pool: Pool, include: Sequence[str] = (), tensor: str | None = None) -> Change:
        """Compares with the previous checkpoint: all tensors, those that `include` matches, or one in depth."""
        if self.previous is None:
            raise TfdebugError(f"{self._path}: no checkpoint comes before it")
        options = CompareOptions.of_checkpoints(_weights_of(self.previous), self._path, self._selection)
        options = replace(options, include=include or options.include, tensor=tensor)
        report = compare.analyze(options, self._gate, pool)
        change = Change(report=report, row_of={}, relation={}, relative_l2={})
        for number, row in enumerate(report.tensors):
            if row.relation != "removed":
                name = row.name_b or row.name
                change.row_of[name] = number
                change.relation[name] = row.relation
                if row.relative_l2 is not None:
                    change.relative_l2[name] = row.relative_l2
        return change

    def known_stats(self, name: str) -> TensorStats | None:
        """Returns a tensor's statistics if `inspect` has measured them already."""
        if self.inspection is None or name not in self.inspection.row_of:
            return None
        return self.inspection.report.tensors[self.inspection.row_of[name]]

    def measure_tensor(self, name: str, pool: Pool, *, with_detail: bool = True) -> TensorInDepth:
        """Measures this tensor alone, and so need not wait for `inspect`. An unread one has no detail."""
        if self._last_measured is not None and self._last_measured.stats.name == name:
            return self._last_measured
        alone = Anatomy([self.tensors[name]])
        measurements = measure(alone.tensors, pool)
        self.inputs_of(self._copy()).record_failures(alone.tensors, measurements.failures)
        (row,) = tensor_records(alone, measurements, [0])
        (tensor,) = alone.tensors
        (stats,) = measurements.stats
        if known := self.known_stats(name):
            row.role, row.group, row.block = known.role, known.group, known.block
        else:
            index = self._anatomy.index_of[name]
            group = self._anatomy.group_of(index)
            row.role, row.group, row.block = group.role, group.pattern, self._anatomy.block_of(index)
        detail = measure_detail(tensor, stats, pool) if with_detail and not row.unread else None
        extreme = None
        if row.nan or row.inf:
            extreme = position(stats["first_non_finite"], tensor.shape)
        elif detail and detail.largest:
            extreme = detail.largest[0].index
        self._checkpoint.check_unchanged()
        measured = TensorInDepth(stats=row, detail=detail, extreme=extreme)
        if with_detail:
            self._last_measured = measured
        return measured

    def read_values(self, name: str, corner: Corner, rows: int, columns: int, pool: Pool) -> NDArray[Any]:
        """Returns a window on a tensor's values, whose top left is at `corner`."""
        window = read_window(self.tensors[name], corner, rows, columns, pool.workspace.reader)
        self._checkpoint.check_unchanged()
        return window

    @cached_property
    def _anatomy(self) -> Anatomy:
        """The anatomy of the whole checkpoint, since a tensor's role depends on the others' names."""
        return Anatomy(self._checkpoint.tensors, self._checkpoint.components)


def _weights_of(saved: SavedCheckpoint) -> str:
    """Returns the path from which to load a checkpoint's weights.

    A lone path goes to the loader as it is, which knows more layouts than a run has.
    """
    if saved.name == saved.path:
        return saved.path
    if (path := weights_of(saved.path)) is None:
        raise TfdebugError(f"{valid_text(saved.path)}: holds no weights")
    return path
