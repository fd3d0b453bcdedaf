"""Boils one checkpoint down to the few kilobytes that the timeline needs."""

import os
from collections.abc import Iterator

from msgspec import Struct, field, structs

from tfdebug.analyzers.defects import FILE_RULES
from tfdebug.analyzers.gate import POLICY_RULES, Gate, valid_text
from tfdebug.analyzers.optimizer.optimizer import OptimizerOptions, analyse_optimizer
from tfdebug.analyzers.pool import Pool
from tfdebug.analyzers.report import Finding, Report, Skipped, SourceFile
from tfdebug.analyzers.roles import MATRICES, Role
from tfdebug.analyzers.run.ema import ema_distance
from tfdebug.analyzers.run.options import Selection
from tfdebug.analyzers.weights.inspect import inspect_checkpoint
from tfdebug.analyzers.weights.model import InspectOptions
from tfdebug.analyzers.weights.records import InspectSummary
from tfdebug.loaders.checkpoint import Checkpoint
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.load import load_checkpoint
from tfdebug.loaders.optimizers import NoStateError
from tfdebug.loaders.runs import saves
from tfdebug.loaders.runs.saves import Save


class OptimizerDigest(Struct):
    step: int | None
    scheduler_step: int | None
    update_ratio: float | None
    shapes: list[tuple[int, ...] | None]
    """Of the parameters, in order. None for one without state."""
    findings: list[Finding]


class Digest(Struct, kw_only=True):
    weights: str | None = None
    """The path of its weights; None if it has none."""
    weights_are_whole: bool = False
    complete: bool = False
    failure: str | None = None
    """Why its weights or its optimizer could not be opened, though they may be sound."""
    findings: list[Finding] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    sources: list[SourceFile] = field(default_factory=list)
    step: int | None = None
    """As the checkpoint itself states it, and so is `epoch`."""
    epoch: int | None = None
    weight_rms: float | None = None
    matrix_sizes: dict[str, float] = field(default_factory=dict)
    """The RMS of each block's matrices, by role."""
    gain_sizes: dict[str, float] = field(default_factory=dict)
    ema_distance: float | None = None
    optimizer: OptimizerDigest | None = None

    @property
    def all_findings(self) -> list[Finding]:
        return self.findings + (self.optimizer.findings if self.optimizer else [])


def digest_save(save: Save, selection: Selection, gate: Gate, pool: Pool) -> Digest:
    """Never raises for a fault of this checkpoint, so that it cannot stop the rest."""
    digest = Digest()
    try:
        if (weights := saves.weights_of(save.path)) is None:
            return structs.replace(digest, complete=True)
        digest.weights = weights
        variant = selection.variant if os.path.isdir(weights) else None
        checkpoint = load_checkpoint(weights, variant, selection.key)
        digest.step, digest.epoch = saves.stated_step(save, checkpoint.tree), saves.count_in(checkpoint.tree, "epoch")
        _add_weights(digest, weights, checkpoint, selection, gate, pool)
        digest.findings += _judge_files(Checkpoint(defects=list(saves.resume_defects(save))), gate, pool)
        if (state := saves.optimizer_of(save)) or (checkpoint.optimizer and checkpoint.optimizer.key is None):
            _add_optimizer(digest, state, weights, variant, gate, pool)
    except TfdebugError as error:
        digest.failure, digest.complete = valid_text(str(error)), False
    return digest


def problems_of(report: Report) -> list[Finding]:
    """Notes on one checkpoint say nothing of a run, and the run's own gate speaks for the policy."""
    own = {rule.name for rule in POLICY_RULES}
    return [finding for finding in report.findings if finding.severity != "info" and finding.rule not in own]


def _add_weights(
    digest: Digest, label: str, checkpoint: Checkpoint, selection: Selection, gate: Gate, pool: Pool
) -> None:
    report = inspect_checkpoint(label, checkpoint, InspectOptions(selection.include, selection.exclude), gate, pool)
    digest.findings, digest.skipped, digest.sources = problems_of(report), report.skipped, report.sources
    digest.complete, summary = report.complete, report.summary
    digest.weights_are_whole = not checkpoint.is_damaged
    digest.weight_rms = summary.model.rms if summary.model else None
    digest.matrix_sizes, digest.gain_sizes = dict(_sizes(summary, *MATRICES)), dict(_sizes(summary, Role.NORM_GAIN))
    digest.ema_distance = ema_distance(checkpoint, pool.workspace.reader)


class _Files(Struct):
    checkpoints: list[Checkpoint]
    pool: Pool


def _judge_files(checkpoint: Checkpoint, gate: Gate, pool: Pool) -> list[Finding]:
    gate.judge(report := Report(inputs=[]), FILE_RULES, _Files([checkpoint], pool), complete=True)
    return problems_of(report)


def _sizes(summary: InspectSummary, *roles: Role) -> Iterator[tuple[str, float]]:
    for group in summary.groups:
        if group.role in roles:
            names = [group.group.replace("*", str(block), 1) for block in group.blocks] or [group.group]
            sizes = group.block_rms or [group.pooled.rms]
            yield from ((name, size) for name, size in zip(names, sizes, strict=True) if size is not None)


def _add_optimizer(
    digest: Digest, state: str | None, weights: str, variant: str | None, gate: Gate, pool: Pool
) -> None:
    # A DeepSpeed folder brings its own master weights, which the copy beside it only rounds.
    is_apart = state is not None and saves.is_optimizer_name(os.path.basename(state))
    options = OptimizerOptions(variant=variant, weights=weights if is_apart else None)
    try:
        report = analyse_optimizer(state or weights, options, gate, pool)
    except NoStateError:
        return
    file_rules = {rule.name for rule in FILE_RULES}
    known = {(f.rule, f.message) for f in digest.findings if f.rule in file_rules}
    summary = report.summary
    digest.optimizer = OptimizerDigest(
        summary.step,
        summary.scheduler_step,
        summary.median_update_ratio,
        [parameter.shape for parameter in report.parameters],
        [finding for finding in problems_of(report) if (finding.rule, finding.message) not in known],
    )
    digest.complete &= report.complete
    digest.skipped = [each for each in digest.skipped if each.check != "optimizer-state"]
    digest.skipped += [each for each in report.skipped if each not in digest.skipped]
    paths = {source.path for source in digest.sources}
    digest.sources += [source for source in report.sources if source.path not in paths]
