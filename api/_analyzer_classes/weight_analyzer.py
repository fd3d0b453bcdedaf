"""`WeightAnalyzer`: statistics for lists of arrays, in the shape that trustformers-debug gives them."""

import math
import statistics
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import numpy as np
from msgspec import Struct

from tfdebug._calls import with_plain_rows
from tfdebug.analyzers.commands.inspect import analyze as inspect_command
from tfdebug.analyzers.commands.inspect.options import InspectOptions
from tfdebug.analyzers.commands.inspect.report import InspectReport
from tfdebug.analyzers.common.tensor_stats import TensorStats
from tfdebug.analyzers.compute.kernels.records import STATS
from tfdebug.analyzers.compute.measure.pooled_stats import pool_stats
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core.columns import to_optional_list
from tfdebug.analyzers.core.gate import Gate
from tfdebug.analyzers.core.globs import stored_name
from tfdebug.analyzers.core.report import Finding, Policy, Verdict
from tfdebug.analyzers.core.statistics import median
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.tensors.in_memory import describe
from tfdebug.loaders.tensors.reader import Reader
from tfdebug.loaders.tensors.torch_modules import is_module, module_gradients, module_weights
from tfdebug.loaders.types import HasStateDict, type_phrase

Layers = HasStateDict | Mapping[str, Any] | Iterable[Any]
"""Arrays or torch tensors, by name or by position."""
Level = Literal["none", "low", "medium", "high", "critical"]

_LAYER_LEVELS: tuple[tuple[Level, float], ...] = (("critical", 100), ("high", 50), ("medium", 10))
"""Each severity of a layer, with how many times the median of the others its norm must exceed."""
_OVERALL_LEVELS: tuple[tuple[Level, float, float], ...] = (("critical", 0.5, 10), ("high", 0.3, 5), ("medium", 0.1, 2))
"""Each overall severity, with the share of exploding layers or the multiple of the threshold that reaches it."""
_OUTLIER_SIGMAS = 3
_FAR_OUTLIER_SIGMAS = 5
_LISTED_OUTLIERS = 5


class WeightStatistics(Struct):
    """The statistics of a layer or of all layers. They are over the finite values, and None where undefined."""

    count: int
    nan: int
    inf: int
    mean: float | None
    std_dev: float | None
    skewness: float | None
    kurtosis: float | None
    entropy: float | None
    min: float | None
    max: float | None
    zero_fraction: float | None


class LayerAnalysis(Struct):
    """One layer's statistics and findings."""

    layer_index: int
    name: str
    statistics: WeightStatistics
    issues: list[Finding]
    recommendations: list[str]


class WeightOutlier(Struct):
    weight_index: int
    value: float
    z_score: float


class LayerOutliers(Struct):
    """How many of a layer's values lie far from its mean, and the farthest of them."""

    layer_index: int
    beyond_3_sigma: int
    beyond_5_sigma: int
    largest: list[WeightOutlier]


class DistributionHealth(Struct):
    score: int | None
    status: Verdict


class WeightDistributionAnalysis(Struct):
    layer_analyses: list[LayerAnalysis]
    overall_statistics: WeightStatistics
    distribution_health: DistributionHealth
    outlier_detection: list[LayerOutliers]
    report: InspectReport


class ExplodingLayer(Struct):
    layer_index: int
    name: str
    gradient_norm: float
    severity: Level
    recommended_action: str


class GradientExplosionAnalysis(Struct):
    """The layers whose gradients explode. The mean and the deviation are over the layers whose norms are finite."""

    exploding_layers: list[ExplodingLayer]
    max_gradient_norm: float | None
    mean_gradient_norm: float | None
    std_gradient_norm: float | None
    explosion_ratio: float | None
    overall_severity: Level
    mitigation_recommendations: list[str]


class WeightAnalyzer:
    """Analyses arrays with the kernels and rules of `tfdebug.inspect`. It has no state."""

    @staticmethod
    def compute_l2_norm(tensor: Any) -> float:
        """Returns the L2 norm: NaN if the tensor holds one, else infinite if it holds an Inf, and 0 if empty."""
        return _norm(_measure({"tensor": tensor})[0])

    @staticmethod
    def analyze_weight_distribution(weights: Layers) -> WeightDistributionAnalysis:
        """Returns each layer's statistics, findings and outliers, and the statistics of all layers together.

        Names let the rules know each tensor's role and peers, so a mapping is judged better than a list.
        """
        named = _by_name(weights)
        report = _inspect(named, Gate()) if named else InspectReport(inputs=[])
        rows = {row.name: row for row in report.tensors}
        issues: dict[str, list[Finding]] = {}
        for finding in report.findings:
            for name in finding.tensors:
                issues.setdefault(stored_name(name), []).append(finding)
        layers = []
        for index, name in enumerate(named):
            found = issues.get(name, [])
            layers.append(
                LayerAnalysis(
                    layer_index=index,
                    name=name,
                    statistics=_statistics(rows[name]),
                    issues=found,
                    recommendations=[finding.advice for finding in found],
                )
            )
        outliers = [_outliers(index, rows[name], value) for index, (name, value) in enumerate(named.items())]
        return WeightDistributionAnalysis(
            layer_analyses=layers,
            overall_statistics=_overall(list(rows.values())),
            distribution_health=DistributionHealth(report.summary.health_score, report.verdict),
            outlier_detection=[each for each in outliers if each.largest],
            report=report,
        )

    @staticmethod
    def detect_gradient_explosion(gradients: Layers, threshold: float) -> GradientExplosionAnalysis:
        """Finds the layers whose gradient's L2 norm is above `threshold`, or is not finite."""
        if not threshold >= 0:
            raise TfdebugError(f"threshold is {threshold}, and must be a number that is not negative")
        rows = _measure(_by_name(gradients, module_gradients))
        norms = [_norm(row) for row in rows]
        finite = sorted(filter(math.isfinite, norms))
        exploding = [
            _exploding_layer(index, row.name, norm, finite)
            for index, (row, norm) in enumerate(zip(rows, norms, strict=True))
            if not norm <= threshold
        ]
        ratio = len(exploding) / len(norms) if norms else None
        largest = math.nan if any(map(math.isnan, norms)) else max(norms, default=None)
        level: Level = "none"
        if ratio and largest is not None:
            reached = (
                name for name, share, times in _OVERALL_LEVELS if ratio > share or not largest <= times * threshold
            )
            level = next(reached, "low")
        return GradientExplosionAnalysis(
            exploding_layers=exploding,
            max_gradient_norm=largest,
            mean_gradient_norm=statistics.fmean(finite) if finite else None,
            std_gradient_norm=statistics.pstdev(finite) if finite else None,
            explosion_ratio=ratio,
            overall_severity=level,
            mitigation_recommendations=list(dict.fromkeys(layer.recommended_action for layer in exploding)),
        )


def _by_name(layers: Layers, from_module: Callable[[Any], dict[str, Any]] = module_weights) -> dict[str, Any]:
    if is_module(layers):
        return from_module(layers)
    if isinstance(layers, str) or not isinstance(layers, Iterable):
        raise TfdebugError(f"expected a torch.nn.Module, or a list or a mapping of tensors; got {type_phrase(layers)}")
    if isinstance(layers, Mapping):
        return {str(name): value for name, value in layers.items()}
    return {str(index): value for index, value in enumerate(layers)}


def _inspect(named: Mapping[str, Any], gate: Gate) -> InspectReport:
    with Pool() as pool:
        report = inspect_command.analyze(InspectOptions(source=named), gate, pool)
    report = with_plain_rows(report)
    if unread := next((row for row in report.tensors if row.unread), None):
        raise TfdebugError(f"{unread.name}: {unread.unread}")
    return report


def _measure(named: Mapping[str, Any]) -> list[TensorStats]:
    if not named:
        return []
    report = _inspect(named, Gate(Policy(select=("non-finite",))))
    rows = {row.name: row for row in report.tensors}
    return [rows[name] for name in named]


def _norm(row: TensorStats) -> float:
    if row.nan or row.inf:
        return math.nan if row.nan else math.inf
    if row.l2 is not None:
        return row.l2
    return math.inf if row.count else 0.0  # the norm overflowed, or there are no values


def _exploding_layer(index: int, name: str, norm: float, finite: list[float]) -> ExplodingLayer:
    if not math.isfinite(norm):
        return ExplodingLayer(index, name, norm, "critical", "Skip this step, and find the first non-finite value.")
    others = finite.copy()
    others.remove(norm)
    usual = median(others) if others else norm
    level = next((level for level, times in _LAYER_LEVELS if norm > times * usual), None)
    if level is None:
        return ExplodingLayer(index, name, norm, "low", "Clip the global norm, or lower the learning rate.")
    return ExplodingLayer(index, name, norm, level, "Check this layer's initialisation and inputs, and clip gradients.")


def _statistics(row: TensorStats) -> WeightStatistics:
    return WeightStatistics(
        count=row.count,
        nan=row.nan or 0,
        inf=row.inf or 0,
        mean=row.mean,
        std_dev=row.std,
        skewness=row.skewness,
        kurtosis=row.kurtosis,
        entropy=row.entropy,
        min=row.min,
        max=row.max,
        zero_fraction=(row.zeros or 0) / row.count if row.count else None,
    )


def _overall(rows: list[TensorStats]) -> WeightStatistics:
    """Returns the statistics of all the values as one sample. Entropy is left out, since each layer's bins differ."""
    stats = np.zeros(len(rows), STATS)
    for key in ("count", "nan", "inf", "zeros", "min", "max", "mean", "std", "skewness", "kurtosis"):
        stats[key] = [getattr(row, key) or 0 for row in rows]
    stats["n"] = stats["count"] - stats["nan"] - stats["inf"]
    columns = pool_stats(stats, np.zeros(len(rows), np.intp), 1, higher_moments=True)
    pooled = {key: to_optional_list(column)[0] for key, column in columns.items()}
    if pooled["min"] is not None and pooled["min"] == pooled["max"]:  # rounding must not give a constant a spread
        pooled.update(mean=pooled["min"], std=0.0, skewness=None, kurtosis=None)
    return WeightStatistics(
        count=pooled["count"],
        nan=pooled["nan"],
        inf=pooled["inf"],
        mean=pooled["mean"],
        std_dev=pooled["std"],
        skewness=pooled["skewness"],
        kurtosis=pooled["kurtosis"],
        entropy=None,
        min=pooled["min"],
        max=pooled["max"],
        zero_fraction=pooled["zeros"] / pooled["count"] if pooled["count"] else None,
    )


def _outliers(index: int, row: TensorStats, array: Any) -> LayerOutliers:
    found = LayerOutliers(layer_index=index, beyond_3_sigma=0, beyond_5_sigma=0, largest=[])
    if row.std and row.mean is not None:
        with Reader() as reader:
            for start, values in reader.value_blocks(describe(row.name, array)):
                scores = np.abs(np.where(np.isfinite(values), values, row.mean) / row.std - row.mean / row.std)
                beyond = np.flatnonzero(scores > _OUTLIER_SIGMAS)
                found.beyond_3_sigma += len(beyond)
                found.beyond_5_sigma += int(np.count_nonzero(scores[beyond] > _FAR_OUTLIER_SIGMAS))
                top = beyond[np.argsort(-scores[beyond], kind="stable")[:_LISTED_OUTLIERS]].tolist()
                found.largest += [WeightOutlier(start + i, float(values[i]), float(scores[i])) for i in top]
                found.largest = sorted(found.largest, key=lambda outlier: -outlier.z_score)[:_LISTED_OUTLIERS]
    return found
