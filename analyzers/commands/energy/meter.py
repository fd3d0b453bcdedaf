"""The GPUs of one or more power logs, each integrated."""

import os
from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from tfdebug.analyzers.commands.energy.integral import Floats, Integral, integrate
from tfdebug.analyzers.commands.energy.options import PowerOptions
from tfdebug.analyzers.commands.energy.report import GpuStats
from tfdebug.analyzers.core.report import SourceFile
from tfdebug.analyzers.core.wording import valid_text
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.training.power.load import Gpu, Hints, PowerLog, load_power_log

JOULES_PER_KWH = 3.6e6
_STRETCHES = 40


class Metered(Struct):
    log: PowerLog
    label: str
    integral: Integral
    stats: GpuStats


class Meter:
    """Several logs are those of several machines, or of one job's several starts. Either way they add up."""

    def __init__(self, paths: Sequence[str], options: PowerOptions) -> None:
        hints = Hints(options.columns.split(",") if options.columns else (), options.gpus, options.sample_interval)
        self.logs = [load_power_log(path, hints) for path in paths]
        names = [os.path.basename(path) for path in paths]
        self._names = names if len(set(names)) == len(names) else list(paths)
        prefixes = [f"{name} " * (len(paths) > 1) for name in self._names]
        self.gpus = [each for log, prefix in zip(self.logs, prefixes, strict=True) for each in _metered(log, prefix)]
        _refuse_repeats(self.gpus)
        self.live = [gpu for gpu in self.gpus if gpu.stats.kwh is not None]
        if not self.live:
            has_any = any(gpu.stats.readings for gpu in self.gpus)
            cause = "no two readings cover any time" if has_any else "no GPU reports its power"
            raise TfdebugError(f"{paths[0]}: {cause}; --watts gives an estimate without a log")
        self.kwh = sum(gpu.stats.kwh or 0 for gpu in self.live)
        self.missing_kwh = (
            sum(gpu.stats.missing_seconds * (gpu.stats.mean_watts or 0) for gpu in self.live) / JOULES_PER_KWH
        )
        self.seconds = _seconds_covered([gpu.integral for gpu in self.live])

    @property
    def sources(self) -> list[SourceFile]:
        return [SourceFile(valid_text(log.file.path), "power log", log.file.size) for log in self.logs]

    @property
    def remarks(self) -> list[str]:
        if len(self.logs) == 1:
            return list(self.logs[0].remarks)
        own = [f"{name}: {each}" for name, log in zip(self._names, self.logs, strict=True) for each in log.remarks]
        return [f"{len(self.logs):,} logs were added up.", *map(valid_text, own)]


def _refuse_repeats(gpus: Sequence[Metered]) -> None:
    """Each rank of a job may have logged all its machine's GPUs. Only a UUID or a copy shows that."""
    latest: dict[object, Metered] = {}
    for gpu in sorted((gpu for gpu in gpus if gpu.stats.kwh), key=lambda gpu: gpu.integral.span):
        is_dated, is_unique = gpu.log.zone != "elapsed", "GPU-" in gpu.label
        key = gpu.label if is_dated and is_unique else (gpu.label, gpu.integral.span, gpu.stats.kwh)
        if (other := latest.get(key)) and gpu.integral.span[0] < other.integral.span[1]:
            paths = f"{other.log.file.path} and {gpu.log.file.path}"
            raise TfdebugError(f"{paths} log GPU {gpu.label} over the same time; name one of them")
        latest[key] = gpu


def _metered(log: PowerLog, prefix: str) -> list[Metered]:
    integrals = list(map(integrate, log.gpus))
    span = min(each.span[0] for each in integrals), max(each.span[1] for each in integrals)
    return [
        Metered(log, gpu.label, integral, _figures(f"{prefix}{gpu.label}", log, gpu, integral, span))
        for gpu, integral in zip(log.gpus, integrals, strict=True)
    ]


def _figures(name: str, log: PowerLog, gpu: Gpu, integral: Integral, span: tuple[float, float]) -> GpuStats:
    joules, seconds = float(integral.joules[-1]), float(integral.covered[-1])
    ends = (integral.times[0] - span[0], span[1] - integral.times[-1])
    missing = np.diff(integral.times)[integral.gaps].sum() + sum(end for end in ends if end > integral.longest_wait)
    stretches = zip(*integral.between(np.linspace(*span, _STRETCHES + 1)), strict=True)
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
        watts=[round(float(energy / time), 2) if time > 0 else None for energy, time in stretches],
    )


def _seconds_covered(integrals: Sequence[Integral]) -> float:
    """The time in which any GPU was being read."""
    starts, stops = map(np.concatenate, zip(*map(_unbroken, integrals), strict=True))
    order = np.argsort(starts)
    reached = np.maximum.accumulate(stops[order])
    return float((reached - np.maximum(starts[order], np.append(-np.inf, reached[:-1]))).sum())


def _unbroken(integral: Integral) -> tuple[Floats, Floats]:
    gaps = integral.gaps
    return integral.times[np.append(0, gaps + 1)], integral.times[np.append(gaps, -1)]
