"""Reduces one checkpoint to the few kilobytes that the timeline needs."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec import Struct, field

from tfdebug.analyzers.commands.attention.analyze import largest_logit_scale
from tfdebug.analyzers.commands.attention.report import LargestLogitScale
from tfdebug.analyzers.commands.inspect.analyze import analyze_checkpoint, analyze_side_files
from tfdebug.analyzers.commands.inspect.options import InspectOptions
from tfdebug.analyzers.commands.inspect.report import InspectSummary
from tfdebug.analyzers.commands.optimizer import analyze as optimizer
from tfdebug.analyzers.commands.optimizer.options import OptimizerOptions
from tfdebug.analyzers.commands.run.average_sample import AverageSample, sample_average
from tfdebug.analyzers.common.rules.files import FILE_RULES
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core.gate import POLICY_RULES, Gate
from tfdebug.analyzers.core.options import Selection
from tfdebug.analyzers.core.report import UNREAD, Finding, Report, Skipped, SourceFile
from tfdebug.analyzers.core.wording import valid_text
from tfdebug.analyzers.model.anatomy import Anatomy
from tfdebug.analyzers.model.outputs import Outputs, find_outputs
from tfdebug.analyzers.model.roles import MATRICES, Role
from tfdebug.loaders.checkpoints.file_kinds import names_optimizer_state
from tfdebug.loaders.checkpoints.load import load_checkpoint
from tfdebug.loaders.checkpoints.optimizers import NoStateError, holds_megatron_state, optimizer_paths
from tfdebug.loaders.checkpoints.side_files import load_side_files, load_stray_files
from tfdebug.loaders.checkpoints.stated_steps import count_in, lightning_batches
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.io import fs
from tfdebug.loaders.tensors.checkpoint import Checkpoint
from tfdebug.loaders.tensors.learned import optimizer_tensors
from tfdebug.loaders.training.runs import saved_checkpoint
from tfdebug.loaders.training.runs.saved_checkpoint import SavedCheckpoint


class OptimizerStateSummary(Struct):
    """What `optimizer` measured and found in one checkpoint."""

    step: int | None
    group_steps: dict[int, int]
    """The highest count of steps in each parameter group, of all optimizers."""
    scheduler_step: int | None
    update_ratio: float | None
    shapes: list[tuple[int, ...] | None]
    """The parameters' shapes, in order. None for a parameter without state."""
    findings: list[Finding]


class CheckpointSummary(Struct, kw_only=True):
    """What `inspect` and `optimizer` measured and found in one checkpoint."""

    weights: str | None = None
    """The path of its weights; None if it has none."""
    weights_are_whole: bool = False
    failure: str | None = None
    """Why its weights or its optimizer could not be opened, though they may be sound."""
    findings: list[Finding] = field(default_factory=list)
    model_findings: int = 0
    """How many of the findings, which come first, are of the model. The rest are of the files beside it."""
    passed_over: list[str] = field(default_factory=list)
    """The paths of the model's other variants, which were not opened."""
    skipped: list[Skipped] = field(default_factory=list)
    sources: list[SourceFile] = field(default_factory=list)
    step: int | None = None
    """The step that the checkpoint itself states. The same goes for `epoch`."""
    epoch: int | None = None
    batches: int | None = None
    """The step by the count of Lightning's loggers."""
    scales_loss: bool = False
    weight_rms: float | None = None
    matrix_sizes: dict[str, float] = field(default_factory=dict)
    """The RMS of each block's matrices, by role."""
    gain_sizes: dict[str, float] = field(default_factory=dict)
    """The RMS of each block's norm gains, by role."""
    average: AverageSample | None = None
    logits: LargestLogitScale | None = None
    outputs: Outputs = Outputs()
    optimizer: OptimizerStateSummary | None = None
    has_other_state: bool = False
    """Whether it has optimizer state in a layout that is not known, which was only scanned for NaN and Inf."""

    @property
    def unread(self) -> list[str]:
        return [each.reason for each in self.skipped if each.check == UNREAD]

    @property
    def complete(self) -> bool:
        return not (self.failure or self.unread)

    @property
    def all_findings(self) -> list[Finding]:
        return self.findings + (self.optimizer.findings if self.optimizer else [])


def summarise_checkpoint(saved: SavedCheckpoint, selection: Selection, gate: Gate, pool: Pool) -> CheckpointSummary:
    """Judges a checkpoint's weights, files and optimizer state.

    It never raises for a fault of this checkpoint, so that one cannot stop the rest.
    """
    summary = CheckpointSummary()
    model = Checkpoint()
    interpreted: list[str] = []
    if not saved.is_stray:
        with _noting_failure(summary):
            if (weights := saved_checkpoint.weights_of(saved.path)) is None:
                return summary
            summary.weights = weights
            variant = selection.variant if fs.is_folder(weights) else None
            model = load_checkpoint(weights, variant, selection.key)
            summary.step = saved_checkpoint.stated_step(saved, model)
            summary.batches = lightning_batches(model.tree)
            summary.scales_loss = saved_checkpoint.holds_a_loss_scaler(saved, model.tree)
            summary.epoch = count_in(model.tree, "epoch")
            _add_weights(summary, weights, model, selection, gate, pool)
            interpreted = _add_optimizers(summary, saved, weights, model, variant, gate, pool)
    with _noting_failure(summary):
        _add_side_files(summary, saved, model, interpreted, selection, gate, pool)
    return summary


@contextmanager
def _noting_failure(summary: CheckpointSummary) -> Iterator[None]:
    try:
        yield
    except TfdebugError as error:
        summary.failure = summary.failure or valid_text(str(error))


def problems_of(report: Report) -> list[Finding]:
    """Returns a report's errors and warnings, without those about the policy.

    Notes on one checkpoint say nothing of a run, and the run's own gate reports on the policy.
    """
    own = {rule.name for rule in POLICY_RULES}
    return [finding for finding in report.findings if finding.severity != "info" and finding.rule not in own]


def _add_weights(
    summary: CheckpointSummary, label: str, checkpoint: Checkpoint, selection: Selection, gate: Gate, pool: Pool
) -> None:
    options = InspectOptions(source=label, include=selection.include, exclude=selection.exclude)
    anatomy = Anatomy(checkpoint.tensors, checkpoint.components)
    report = analyze_checkpoint(checkpoint, options, gate, pool, anatomy=anatomy)
    summary.findings = problems_of(report)
    summary.model_findings = len(summary.findings)
    summary.passed_over = report.summary.other_weights
    summary.skipped = report.skipped
    summary.sources = report.sources
    summary.weights_are_whole = not checkpoint.is_damaged
    summary.weight_rms = report.summary.model.rms if report.summary.model else None
    summary.matrix_sizes = dict(_sizes(report.summary, *MATRICES))
    summary.gain_sizes = dict(_sizes(report.summary, Role.NORM_GAIN))
    summary.outputs = find_outputs(checkpoint, anatomy)
    if summary.weights_are_whole and not (selection.include or selection.exclude):
        summary.logits = largest_logit_scale(checkpoint, anatomy, summary.matrix_sizes, pool)


def _add_side_files(
    summary: CheckpointSummary,
    saved: SavedCheckpoint,
    model: Checkpoint,
    interpreted: list[str],
    selection: Selection,
    gate: Gate,
    pool: Pool,
) -> None:
    """Checks all that is neither the model nor the optimizer's state at `interpreted` for damage, NaN and Inf."""
    if saved.is_stray or (summary.failure and not fs.is_folder(saved.path)):
        paths = [saved.path, *saved.companions] if saved.is_stray else [*filter(fs.exists, saved.companions)]
        side = load_stray_files(paths) if paths else Checkpoint()
    else:
        side = load_side_files(
            saved.path,
            model,
            is_variant=selection.variant is not None,
            is_save=saved.ordinal is not None,
            companions=saved.companions,
            known=interpreted,
        )
    summary.average = sample_average(model, side, pool.workspace.reader)
    is_embedded = interpreted == [summary.weights]
    state = [] if is_embedded or selection.key else optimizer_tensors(model)
    state += [t for t in side.other_tensors if is_embedded or not any(map(Path(t.path).is_relative_to, interpreted))]
    side.other_weights += state
    side.defects = [defect for defect in side.defects if defect.detail != summary.failure]
    options = InspectOptions(source=saved.path, include=selection.include, exclude=selection.exclude)
    report = analyze_side_files(side, options, gate, pool, is_save=not saved.is_stray)
    summary.findings += _new_problems(summary, report)
    summary.has_other_state = bool(state)
    _add_gaps_and_sources(summary, report)


def _new_problems(summary: CheckpointSummary, report: Report) -> list[Finding]:
    """Returns a report's problems, without those of a file that was opened before."""
    file_rules = {rule.name for rule in FILE_RULES}
    known = {(f.rule, tuple(f.files)) for f in summary.all_findings if f.rule in file_rules}
    return [finding for finding in problems_of(report) if (finding.rule, tuple(finding.files)) not in known]


def _add_gaps_and_sources(summary: CheckpointSummary, report: Report) -> None:
    kept = [each for each in summary.skipped if each.check != "optimizer-state"]
    summary.skipped = list(dict.fromkeys(kept + report.skipped))
    paths = {source.path for source in summary.sources}
    summary.sources += [source for source in report.sources if source.path not in paths]


def _sizes(summary: InspectSummary, *roles: Role) -> Iterator[tuple[str, float]]:
    """Yields the name and the RMS of each tensor that has one of the roles."""
    for group in summary.groups:
        if group.role in roles:
            pattern = group.group if "*" in group.group else f"{group.group}[*]"  # the layers are stacked
            names = [pattern.replace("*", str(block), 1) for block in group.blocks] or [group.group]
            sizes = group.block_rms or [group.pooled.rms]
            yield from ((name, size) for name, size in zip(names, sizes, strict=True) if size is not None)


def _add_optimizers(
    summary: CheckpointSummary,
    saved: SavedCheckpoint,
    weights: str,
    model: Checkpoint,
    variant: str | None,
    gate: Gate,
    pool: Pool,
) -> list[str]:
    """Judges all of a save's optimizers, and returns the paths that hold their state."""
    states = optimizer_paths(saved.path) if fs.is_folder(saved.path) else []
    source = saved.path if states else saved_checkpoint.optimizer_of(saved)
    states = states or ([source] if source else [])
    if not (states or (model.optimizer and model.optimizer.key is None) or holds_megatron_state(model)):
        return []
    # A DeepSpeed folder brings its own master weights, which the copy beside it only rounds.
    is_apart = any(names_optimizer_state(os.path.basename(each)) for each in states)
    options = OptimizerOptions(
        source=source or weights, variant=variant, weights=weights if is_apart else None, checks_weights=False
    )
    try:
        report = optimizer.analyze(options, gate, pool)
    except NoStateError:
        return []
    counts = {(row.step, row.group) for row in report.parameters if row.step is not None}
    summary.optimizer = OptimizerStateSummary(
        step=report.summary.step,
        group_steps={group: step for step, group in sorted(counts)},
        scheduler_step=report.summary.scheduler_step,
        update_ratio=report.summary.median_update_ratio,
        shapes=[parameter.shape for parameter in report.parameters],
        findings=_new_problems(summary, report),
    )
    _add_gaps_and_sources(summary, report)
    return states or [weights]
