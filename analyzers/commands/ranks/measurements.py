"""Everything that was measured of a job's ranks, for the rules to judge."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from msgspec import Struct

from tfdebug.analyzers.commands.ranks.replicas import Holding, Replicas
from tfdebug.analyzers.commands.ranks.report import Drift
from tfdebug.analyzers.commands.ranks.timing import Pace
from tfdebug.analyzers.compute.measure.scan import measure
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core import globs
from tfdebug.analyzers.core.inputs import Inputs
from tfdebug.analyzers.model.roles import is_parameter
from tfdebug.loaders.tensors.checkpoint import Checkpoint
from tfdebug.loaders.training.logs.log import Log
from tfdebug.loaders.training.per_rank import Job, Part, RankLog


class Fault(Struct):
    """A rank's first NaN or Inf, by one witness."""

    rank: str
    step: int | None
    where: str
    path: str
    tensors: Sequence[str] = ()
    may_have_spread: bool = False
    """Ranks average their gradients, so a bad gradient or weight may have come from another."""


@dataclass
class RankMeasurements:
    job: Job
    pool: Pool
    inputs: Inputs
    replicas: Replicas = field(default_factory=Replicas)
    """Of the latest save that had any."""
    drifts: dict[str, Drift] = field(default_factory=dict)
    last_equal_step: int | None = None
    faults: list[Fault] = field(default_factory=list)
    logs: dict[str, Log] = field(default_factory=dict)
    time_column: str | None = None
    paces: dict[str, Pace] = field(default_factory=dict)

    @property
    def checkpoints(self) -> list[Checkpoint]:
        return self.inputs.checkpoints

    def scan(self, part: Part, include: Sequence[str], exclude: Sequence[str]) -> Holding:
        """Reads a part's weights and optimizer state, and notes its NaN and Inf."""
        content, weights = part.content, {tensor.name for tensor in part.content.other_weights}
        state = [t for t in content.other_tensors if t.dtype.kind == "float" and (t.name in weights or "opt" in t.name)]
        tensors = content.tensors + state
        chosen = [i for i in globs.select([t.name for t in tensors], include, exclude) if tensors[i].count]
        found = measure(tensors, self.pool, chosen)
        self.inputs.record_failures(tensors, found.failures)
        self.inputs.mark_tensors_unread(tensors[index] for index in chosen if not found.measured[index])
        stats, read = found.stats, [index for index in chosen if found.measured[index]]
        # A mask, or an observer that has seen nothing, holds Inf by design.
        may_hold_inf = {i for i, tensor in enumerate(content.tensors) if not is_parameter(tensor.name)}
        if bad := [tensors[i].name for i in read if stats["nan"][i] or (stats["inf"][i] and i not in may_hold_inf)]:
            self.faults.append(Fault(part.label, part.step, bad[0], part.path, bad, may_have_spread=True))
        own = {tensors[index].name: index for index in read if index < len(content.tensors)}
        moments = {name: (float(stats["mean"][i]), float(stats["std"][i])) for name, i in own.items()}
        return Holding(part, {name: tensors[index] for name, index in own.items()}, moments)

    def note_logged_fault(self, source: RankLog) -> None:
        log, path = self.logs.get(source.label), source.path or ""
        if fault := source.fault:
            where = "the loss" if fault.kind == "loss" else f"the {fault.kind} of {fault.name or 'the model'}"
            self.faults.append(Fault(source.label, fault.step, where, path, (), fault.kind == "gradient"))
        elif log and log.loss and len(steps := log.loss.steps[~np.isfinite(log.loss.values)]):
            self.faults.append(Fault(source.label, int(steps[0]), "the loss", path))

    def last_step(self, rank: str) -> int:
        return max(int(series.steps[-1]) for series in self.logs[rank].metrics)
