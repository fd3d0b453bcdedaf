"""Adds up the energy of the GPUs in one or more power logs."""

import os
from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from tfdebug.analyzers.commands.energy.integral import Integral, integrate
from tfdebug.analyzers.commands.energy.options import PowerOptions
from tfdebug.analyzers.commands.energy.report import GpuStats
from tfdebug.analyzers.core.report import SourceFile
from tfdebug.analyzers.core.wording import valid_text
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.tensors.dtypes import Floats
from tfdebug.loaders.training.power.load import Gpu, Hints, PowerLog, load_power_log

JOULES_PER_KWH = 3.6e6
_CURVE_POINTS = 40


class MeteredGpu(Struct):
    """One GPU of a power log, with its integrated readings."""

    log: PowerLog
    label: str
    integral: Integral
    stats: GpuStats


class Meter:
    """The energy of all the GPUs in some power logs. It is what the rules of `energy` judge.

    Several logs come from several machines, or from several starts of one job. Either way they add up.
    """

    def __init__(self, paths: Sequence[str], options: PowerOptions) -> None:
        hints = Hints(
            columns=options.columns.split(",") if options.columns else (),
            gpus=options.gpus,
            sample_interval=options.sample_interval,
        )
        self.logs = [load_power_log(path, hints) for path in paths]
        names = [os.path.basename(path) for path in paths]
        self._names = names if len(set(names)) == len(names) else list(paths)
        prefixes = [f"{name} " if len(paths) > 1 else "" for name in self._names]
        self.gpus = [
            each for log, prefix in zip(self.logs, prefixes, strict=True) for each in _integrate_log(log, prefix)
        ]
        _reject_duplicate_gpus(self.gpus)
        self.reporting = [gpu for gpu in self.gpus if gpu.stats.kwh is not None]
        """The GPUs whose readings cover any time."""
        if not self.reporting:
            has_any = any(gpu.stats.readings for gpu in self.gpus)
            cause = "no two readings cover any time" if has_any else "no GPU reports its power"
            raise TfdebugError(f"{paths[0]}: {cause}; --watts gives an estimate without a log")
        self.kwh = sum(gpu.stats.kwh or 0 for gpu in self.reporting)
        self.missing_kwh = (
            sum(gpu.stats.missing_seconds * (gpu.stats.mean_watts or 0) for gpu in self.reporting) / JOULES_PER_KWH
        )
        self.seconds = _seconds_covered([gpu.integral for gpu in self.reporting])

    @property
    def sources(self) -> list[SourceFile]:
        return [SourceFile(valid_text(log.file.path), "power log", log.file.size) for log in self.logs]

    @property
    def remarks(self) -> list[str]:
        if len(self.logs) == 1:
            return list(self.logs[0].remarks)
        by_log = [f"{name}: {each}" for name, log in zip(self._names, self.logs, strict=True) for each in log.remarks]
        return [f"{len(self.logs):,} logs were added up.", *map(valid_text, by_log)]


def _reject_duplicate_gpus(gpus: Sequence[MeteredGpu]) -> None:
    """Raises if two logs hold the same GPU over the same time, which would count its energy twice.

    Each rank of a job may have logged all its machine's GPUs. Only a UUID or an exact copy shows that.
    """
    latest: dict[object, MeteredGpu] = {}
    for gpu in sorted((gpu for gpu in gpus if gpu.stats.kwh), key=lambda gpu: gpu.integral.span):
        is_dated = gpu.log.zone != "elapsed"
        has_uuid = "GPU-" in gpu.label
        key = gpu.label if is_dated and has_uuid else (gpu.label, gpu.integral.span, gpu.stats.kwh)
        other = latest.get(key)
        if other and gpu.integral.span[0] < other.integral.span[1]:
            paths = f"{other.log.file.path} and {gpu.log.file.path}"
            raise TfdebugError(f"{paths} log GPU {gpu.label} over the same time; name one of them")
        latest[key] = gpu


def _integrate_log(log: PowerLog, prefix: str) -> list[MeteredGpu]:
    integrals = list(map(integrate, log.gpus))
    span = min(each.span[0] for each in integrals), max(each.span[1] for each in integrals)
    return [
        MeteredGpu(log, gpu.label, integral, _gpu_stats(f"{prefix}{gpu.label}", log, gpu, integral, span))
        for gpu, integral in zip(log.gpus, integrals, strict=True)
    ]


def _gpu_stats(name: str, log: PowerLog, gpu: Gpu, integral: Integral, span: tuple[float, float]) -> GpuStats:
    """Returns a GPU's row of the report. `span` is the time from the first line of the whole log to its last."""
    joules = float(integral.joules[-1])
    seconds = float(integral.covered[-1])
    ends = (integral.times[0] - span[0], span[1] - integral.times[-1])
    missing = np.diff(integral.times)[integral.gaps].sum() + sum(end for end in ends if end > integral.max_interval)
    periods = zip(*integral.between(np.linspace(*span, _CURVE_POINTS + 1)), strict=True)
    readings = gpu.watts[~np.isnan(gpu.watts)]
    return GpuStats(
        name=valid_text(name),
        file=valid_text(log.file.path),
        model=gpu.model and valid_text(gpu.model),
        readings=len(readings),
        seconds=seconds,
        missing_seconds=float(missing) if seconds else span[1] - span[0],
        kwh=joules / JOULES_PER_KWH if seconds else None,
        mean_watts=joules / seconds if seconds else None,
        peak_watts=float(readings.max()) if len(readings) else None,
        watts=[round(float(energy / time), 2) if time > 0 else None for energy, time in periods],
    )


def _seconds_covered(integrals: Sequence[Integral]) -> float:
    """Returns the time during which any GPU was being read."""
    spans = [_covered_spans(integral) for integral in integrals]
    starts = np.concatenate([each for each, _ in spans])
    stops = np.concatenate([each for _, each in spans])
    order = np.argsort(starts)
    reached = np.maximum.accumulate(stops[order])
    return float((reached - np.maximum(starts[order], np.append(-np.inf, reached[:-1]))).sum())


def _covered_spans(integral: Integral) -> tuple[Floats, Floats]:
    """Returns the start times and the stop times of the spans between a GPU's gaps."""
    gaps = integral.gaps
    return integral.times[np.append(0, gaps + 1)], integral.times[np.append(gaps, -1)]
