"""Collects what is measured of a job's ranks, for the rules to judge."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from msgspec import Struct

from tfdebug.analyzers.commands.ranks.replicas import RankTensors, Replicas
from tfdebug.analyzers.commands.ranks.report import Drift
from tfdebug.analyzers.commands.ranks.timing import RankTiming
from tfdebug.analyzers.compute.measure.scan import measure
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core import globs
from tfdebug.analyzers.core.inputs import Inputs
from tfdebug.analyzers.model.roles import is_parameter
from tfdebug.loaders.tensors.checkpoint import Checkpoint
from tfdebug.loaders.tensors.learned import optimizer_tensors
from tfdebug.loaders.training.logs.log import Log
from tfdebug.loaders.training.per_rank import Job, Part, RankLog


class RankFault(Struct):
    """A rank's first NaN or Inf, as one checkpoint or log shows it."""

    rank: str
    step: int | None
    where: str
    path: str
    tensors: Sequence[str] = ()
    may_have_spread: bool = False
    """Whether it may have come from another rank, as a gradient or a weight may once gradients are averaged."""


@dataclass
class RankMeasurements:
    """What the rules of `ranks` judge."""

    job: Job
    pool: Pool
    inputs: Inputs
    replicas: Replicas = field(default_factory=Replicas)
    """The comparison of the latest checkpoint that had any replicas."""
    drifts: dict[str, Drift] = field(default_factory=dict)
    last_equal_step: int | None = None
    """The step of the last checkpoint before any replica drifted."""
    faults: list[RankFault] = field(default_factory=list)
    logs: dict[str, Log] = field(default_factory=dict)
    time_column: str | None = None
    timings: dict[str, RankTiming] = field(default_factory=dict)

    @property
    def checkpoints(self) -> list[Checkpoint]:
        return self.inputs.checkpoints

    def scan(self, part: Part, include: Sequence[str], exclude: Sequence[str]) -> RankTensors:
        """Scans one rank's weights and optimizer state, notes any NaN or Inf, and returns its readable weights."""
        content = part.content
        tensors = content.tensors + content.other_weights + optimizer_tensors(content)
        selected = [i for i in globs.select([t.name for t in tensors], include, exclude) if tensors[i].count]
        scanned = measure(tensors, self.pool, selected)
        self.inputs.record_failures(tensors, scanned.failures)
        self.inputs.mark_tensors_unread(tensors[index] for index in selected if not scanned.measured[index])
        stats = scanned.stats
        read = [index for index in selected if scanned.measured[index]]
        # A mask, or an observer that has seen nothing, holds Inf by design.
        may_hold_inf = {i for i, tensor in enumerate(content.tensors) if not is_parameter(tensor.name)}
        bad = [tensors[i].name for i in read if stats["nan"][i] or (stats["inf"][i] and i not in may_hold_inf)]
        if bad:
            self.faults.append(
                RankFault(part.label, part.step, where=bad[0], path=part.path, tensors=bad, may_have_spread=True)
            )
        weights = {tensors[index].name: index for index in read if index < len(content.tensors)}
        moments = {name: (float(stats["mean"][i]), float(stats["std"][i])) for name, i in weights.items()}
        return RankTensors(part, {name: tensors[index] for name, index in weights.items()}, moments)

    def note_logged_fault(self, source: RankLog) -> None:
        """Notes a rank's first NaN or Inf as the recorder saw it or, failing that, as its logged loss shows it."""
        log = self.logs.get(source.label)
        path = source.path or ""
        if fault := source.fault:
            where = "the loss" if fault.kind == "loss" else f"the {fault.kind} of {fault.name or 'the model'}"
            is_gradient = fault.kind == "gradient"
            self.faults.append(RankFault(source.label, fault.step, where, path, may_have_spread=is_gradient))
        elif log and log.loss:
            bad_steps = log.loss.steps[~np.isfinite(log.loss.values)]
            if len(bad_steps):
                self.faults.append(RankFault(source.label, int(bad_steps[0]), "the loss", path))

    def last_step(self, rank: str) -> int:
        """Returns the last step in a rank's log."""
        return max(int(series.steps[-1]) for series in self.logs[rank].metrics)
