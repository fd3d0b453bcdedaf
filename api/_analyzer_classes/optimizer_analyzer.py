"""`OptimizerAnalyzer`: follows parameters and their gradients from step to step, after torsh."""

import math
import statistics
from collections import deque
from collections.abc import Iterable, Mapping, Sequence, Sized
from typing import Any

import numpy as np
from msgspec import Struct, structs

from tfdebug.analyzers.commands.gradients.analyze import judge_series
from tfdebug.analyzers.commands.gradients.report import GradientsReport
from tfdebug.analyzers.commands.gradients.series import GradientSeries, Snapshot, snapshot_of
from tfdebug.analyzers.compute.measure.scan import measure
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core.columns import to_optional_list
from tfdebug.analyzers.core.gate import Gate
from tfdebug.analyzers.core.inputs import Inputs
from tfdebug.analyzers.core.report import Finding
from tfdebug.analyzers.model.anatomy import Anatomy
from tfdebug.loaders.checkpoints.dumps import Dump
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.tensors.in_memory import describe
from tfdebug.loaders.tensors.torch_modules import is_module
from tfdebug.loaders.types import IN_MEMORY, type_phrase


class AnalyzerConfig(Struct, frozen=True):
    """The settings of an `OptimizerAnalyzer`."""

    max_history_size: int = 10_000
    """How many steps are kept."""
    moving_average_window: int = 100
    track_parameter_norms: bool = True


class GradientFlowPoint(Struct):
    """The norms at one step.

    Each list has an entry for each parameter, in the order given; None where there is no finite one.
    """

    step: int
    gradient_norms: list[float | None]
    parameter_norms: list[float | None]
    update_norms: list[float | None]
    """The rate times the gradient's norm, which is the update only for plain SGD."""
    loss: float | None


class NormStatistics(Struct):
    """Statistics of a global norm, over the steps where it is finite.

    The mean and the variance are of the moving window.
    """

    norm_history: list[float | None]
    average_norm: float | None
    recent_variance: float | None
    min_norm: float | None
    max_norm: float | None


class ConvergenceTracker(Struct):
    """How the loss has moved, over the steps where it is finite."""

    best_loss: float | None
    steps_since_improvement: int | None
    moving_average: float | None
    loss_slope: float | None
    """The loss's change a step, over the moving window; negative while the loss falls."""


class AnalysisReport(Struct):
    """The result of `OptimizerAnalyzer.generate_report`."""

    total_steps: int
    gradient_stats: NormStatistics
    parameter_stats: NormStatistics
    average_update_ratio: float | None
    convergence_tracker: ConvergenceTracker
    recommendations: list[Finding]


class OptimizerAnalyzer:
    """Follows parameters and gradients from step to step, with the kernels and rules of `tfdebug.gradients`.

    For Adam's real update, use `tfdebug.optimizer`.
    """

    def __init__(self, config: AnalyzerConfig | None = None) -> None:
        self._config = config or AnalyzerConfig()
        self._history: deque[tuple[GradientFlowPoint, Snapshot]] = deque(maxlen=max(self._config.max_history_size, 1))
        self._anatomy: Anatomy | None = None
        self._steps = 0

    def analyze_step(
        self,
        step: int,
        params: Mapping[str, Any] | Iterable[Any],
        learning_rates: Sequence[float],
        loss: float | None = None,
    ) -> None:
        """Measures one step's parameters and gradients.

        Each parameter is a torch tensor with its `.grad`, or a pair of arrays: the weight and its gradient.
        `learning_rates` has one for all, or one for each parameter.
        """
        if not isinstance(params, Iterable) or is_module(params) or not isinstance(learning_rates, Sized):
            raise TfdebugError(
                "analyze_step takes parameters, such as model.parameters(), and a list of learning rates; "
                f"got {type_phrase(params)} and {type_phrase(learning_rates)}"
            )
        named = params.items() if isinstance(params, Mapping) else enumerate(params)
        pairs = {
            str(name): each if isinstance(each, tuple) else (each, getattr(each, "grad", None)) for name, each in named
        }
        if len(learning_rates) not in (1, len(pairs)):
            raise TfdebugError(f"{len(learning_rates)} learning rates were given for {len(pairs)} parameters")
        weights = {name: describe(name, weight) for name, (weight, _) in pairs.items()}
        if self._anatomy is None:
            self._anatomy = Anatomy([structs.replace(each, boxes=()) for each in weights.values()])
        anatomy = self._anatomy
        if {name: each.shape for name, each in weights.items()} != {each.name: each.shape for each in anatomy.tensors}:
            raise TfdebugError(f"step {step}: the parameters are not those of the earlier steps")
        stored = [pairs[each.name][1] for each in anatomy.tensors]
        gradients = [
            each if grad is None else describe(each.name, grad)
            for each, grad in zip(anatomy.tensors, stored, strict=True)
        ]
        with Pool() as pool:
            measured = measure(gradients, pool, [index for index, grad in enumerate(stored) if grad is not None])
            sizes = measure(list(weights.values()), pool, None if self._config.track_parameter_norms else ()).stats
        snapshot = snapshot_of(Dump(IN_MEMORY, step, []), measured, [each for each in gradients if each.unreadable])
        norms = snapshot.norms[[anatomy.index_of[name] for name in pairs]]
        weight_norms = to_optional_list(np.where(sizes["nan"] + sizes["inf"] == 0, sizes["l2"], np.nan))
        updates = to_optional_list(norms * np.array(learning_rates, np.float64))
        point = GradientFlowPoint(
            step=step,
            gradient_norms=to_optional_list(norms),
            parameter_norms=weight_norms,
            update_norms=updates,
            loss=None if loss is None else float(loss),
        )
        self._history.append((point, snapshot))
        self._steps += 1

    def get_gradient_flow_data(self, num_steps: int) -> list[GradientFlowPoint]:
        """Returns the latest steps, newest first."""
        return [point for point, _ in reversed(self._history)][: max(num_steps, 0)]

    def generate_report(self) -> AnalysisReport:
        """Sums up the kept steps, and judges them with the rules of `gradients`."""
        points = [point for point, _ in self._history]
        window = max(self._config.moving_average_window, 1)
        report = GradientsReport(inputs=[IN_MEMORY])
        if self._anatomy is not None and points:
            with Pool() as pool:
                series = GradientSeries(self._anatomy, [snapshot for _, snapshot in self._history], pool)
                judge_series(report, series, Inputs(report.inputs, Gate()))
        sizes = [None if None in p.parameter_norms else math.hypot(*filter(None, p.parameter_norms)) for p in points]
        ratios = [
            math.hypot(*filter(None, p.update_norms)) / size for p, size in zip(points, sizes, strict=True) if size
        ]
        return AnalysisReport(
            total_steps=self._steps,
            gradient_stats=_statistics([snapshot.global_norm for _, snapshot in self._history], window),
            parameter_stats=_statistics(sizes, window),
            average_update_ratio=statistics.fmean(ratios[-window:]) if ratios else None,
            convergence_tracker=_convergence(points, window),
            recommendations=report.findings,
        )


def _statistics(history: list[float | None], window: int) -> NormStatistics:
    known = [norm for norm in history if norm is not None]
    if not known:
        return NormStatistics(history, None, None, None, None)
    recent = known[-window:]
    return NormStatistics(
        norm_history=history,
        average_norm=statistics.fmean(recent),
        recent_variance=statistics.pvariance(recent),
        min_norm=min(known),
        max_norm=max(known),
    )


def _convergence(points: list[GradientFlowPoint], window: int) -> ConvergenceTracker:
    losses = [(point.step, point.loss) for point in points if point.loss is not None and math.isfinite(point.loss)]
    if not losses:
        return ConvergenceTracker(None, None, None, None)
    best_step, best = min(losses, key=lambda pair: pair[1])
    steps, recent = zip(*losses[-window:], strict=True)
    slope = statistics.linear_regression(steps, recent).slope if len(set(steps)) > 1 else None
    return ConvergenceTracker(
        best_loss=best,
        steps_since_improvement=points[-1].step - best_step,
        moving_average=statistics.fmean(recent),
        loss_slope=slope,
    )
