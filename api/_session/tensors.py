"""The components that measure live tensors and gradients."""

import math
from collections import Counter, deque
from collections.abc import Mapping
from typing import Any

import numpy as np
from msgspec import Struct, structs

from tfdebug._calls import with_plain_rows
from tfdebug._session.config import DebugConfig
from tfdebug._session_reports import SessionReports
from tfdebug.analyzers.commands.gradients.analyze import judge_series
from tfdebug.analyzers.commands.gradients.report import GradientsReport
from tfdebug.analyzers.commands.gradients.series import GradientSeries, Snapshot
from tfdebug.analyzers.commands.inspect import analyze as inspect_command
from tfdebug.analyzers.commands.inspect.options import InspectOptions
from tfdebug.analyzers.common.tensor_stats import TensorStats
from tfdebug.analyzers.compute.measure.scan import measure
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core.gate import Gate
from tfdebug.analyzers.core.inputs import Inputs
from tfdebug.analyzers.model.anatomy import Anatomy
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.tensors.in_memory import describe
from tfdebug.loaders.tensors.tensor import Tensor
from tfdebug.loaders.types import IN_MEMORY

_STEPS_BETWEEN_ANALYSES = 20
"""How often the gradients are judged while findings are streamed. A NaN is judged at once."""


class TensorInspector:
    """Measures any tensor. It may be an activation, a mask or a batch, so only NaN and Inf are judged."""

    def __init__(self, config: DebugConfig, gate: Gate, reports: SessionReports) -> None:
        self._rate = config.sampling_rate
        self._reports = reports
        self._gate = structs.replace(gate, policy=structs.replace(gate.policy, select=("non-finite",)))
        self._calls: Counter[str] = Counter()

    def inspect_tensor(self, tensor: Any, name: str) -> TensorStats:
        """Measures and judges a tensor, and returns its statistics."""
        with Pool() as pool:
            report = inspect_command.analyze(InspectOptions(source={name: tensor}), self._gate, pool)
        report = structs.replace(with_plain_rows(report), inputs=[name])
        return self._reports.add(report).tensors[0]

    def sample(self, tensor: Any, name: str) -> TensorStats | None:
        """Calls `inspect_tensor` for the calls that `sampling_rate` picks, and returns None for the others."""
        earlier = self._calls[name]
        self._calls[name] += 1
        is_due = math.floor(earlier * self._rate) > math.floor((earlier - 1) * self._rate)
        return self.inspect_tensor(tensor, name) if is_due else None


class _Gradient(Struct, gc=False):
    norm: float
    non_finite: int
    first_non_finite: int


class _Step(Struct):
    number: int
    gradients: dict[str, _Gradient]

    @property
    def is_finite(self) -> bool:
        return not any(gradient.non_finite for gradient in self.gradients.values())


class GradientDebugger:
    """Keeps each gradient's norm and no values, and judges the history with the rules of `gradients`."""

    def __init__(self, config: DebugConfig, gate: Gate, reports: SessionReports) -> None:
        self._gate = gate
        self._reports = reports
        self._steps: deque[_Step] = deque(maxlen=config.max_gradient_history)
        self._first_non_finite_step: _Step | None = None
        self._tensors: dict[str, Tensor] = {}

    @property
    def is_empty(self) -> bool:
        return not self._steps

    def record_gradients(self, gradients: Mapping[str, Any], step: int | None = None) -> None:
        """Measures named gradients, and passes over any that is None.

        Without `step`, a new step begins whenever a name comes again.
        """
        tensors = [describe(name, gradient) for name, gradient in gradients.items() if gradient is not None]
        last = self._steps[-1] if self._steps else None
        if step is None:
            if last is None:
                step = 1
            else:
                is_repeat = any(tensor.name in last.gradients for tensor in tensors)
                step = last.number + 1 if is_repeat else last.number
        if last is None or step != last.number:
            if last and self._reports.is_streaming and last.number % _STEPS_BETWEEN_ANALYSES == 0:
                self.analyze()
            last = _Step(step, {})
            self._steps.append(last)
        with Pool() as pool:
            measured = measure(tensors, pool).stats
        for tensor, stats in zip(tensors, measured, strict=True):
            self._tensors[tensor.name] = structs.replace(tensor, boxes=())
            non_finite = int(stats["nan"] + stats["inf"])
            last.gradients[tensor.name] = _Gradient(float(stats["l2"]), non_finite, int(stats["first_non_finite"]))
        if self._first_non_finite_step is None and not last.is_finite:
            self._first_non_finite_step = last
            if self._reports.is_streaming:
                self.analyze()

    def analyze(self) -> GradientsReport:
        """Judges the recorded steps with the rules of `gradients`."""
        if self.is_empty:
            raise TfdebugError("no gradients have been recorded")
        anatomy = Anatomy(list(self._tensors.values()))
        steps = list(self._steps)
        if self._first_non_finite_step is not None and not any(step is self._first_non_finite_step for step in steps):
            steps.insert(0, self._first_non_finite_step)
        unread = [tensor for tensor in anatomy.tensors if tensor.unreadable]
        inputs = Inputs(["gradients"], self._gate)
        for tensor in unread:
            inputs.mark_unread(f"{tensor.name}: {tensor.unreadable}")
        report = GradientsReport(inputs=inputs.labels)
        with Pool() as pool:
            series = GradientSeries(anatomy, [_snapshot(step, anatomy, unread) for step in steps], pool)
            judge_series(report, series, inputs)
        return self._reports.add(report, replacing=self)


def _snapshot(step: _Step, anatomy: Anatomy, unread: list[Tensor]) -> Snapshot:
    norms = np.full(len(anatomy.tensors), np.nan)
    non_finite = {}
    for name, gradient in step.gradients.items():
        if gradient.non_finite:
            non_finite[anatomy.index_of[name]] = gradient.non_finite, gradient.first_non_finite
        else:
            norms[anatomy.index_of[name]] = gradient.norm
    cosines = np.full(len(norms), np.nan)
    return Snapshot(
        label=IN_MEMORY, step=step.number, norms=norms, cosines=cosines, non_finite=non_finite, unread=unread
    )
