"""Reads a model, measures its matrices and updates, and judges them."""

from collections import Counter

from tfdebug.analyzers.commands.spectrum.memory_budget import run_within
from tfdebug.analyzers.commands.spectrum.options import SpectrumOptions
from tfdebug.analyzers.commands.spectrum.plan import Plan
from tfdebug.analyzers.commands.spectrum.report import MatrixStats, SpectrumReport, UpdateStats
from tfdebug.analyzers.commands.spectrum.rules import RULES, Spectra, is_empty_adapter
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core import globs
from tfdebug.analyzers.core.gate import Gate, count_findings
from tfdebug.analyzers.core.inputs import Inputs
from tfdebug.analyzers.core.report import Skipped
from tfdebug.analyzers.core.statistics import median
from tfdebug.analyzers.core.wording import counted, listed, number
from tfdebug.analyzers.model.anatomy import Anatomy
from tfdebug.loaders.errors import DefectKind, TfdebugError
from tfdebug.loaders.io.sources import UnreadableDataError
from tfdebug.loaders.tensors.checkpoint import Checkpoint, Defect
from tfdebug.loaders.tensors.tensor import DAMAGED
from tfdebug.loaders.types import label_of


def analyze(options: SpectrumOptions, gate: Gate, pool: Pool) -> SpectrumReport:
    inputs = Inputs(options.labels, gate)
    checkpoint = inputs.open(options.source, options)
    base = None if options.base is None else inputs.open(options.base)
    plan = _plan(checkpoint, base, options, options.memory << 20)
    if not inputs.may_have_lost_tensors and not is_empty_adapter(checkpoint):
        _reject_empty_plan(inputs, plan, options)
    if plan.other_method and base is not None:
        inputs.mark_unread(_only_lora(plan.other_method))
    _measure(plan, checkpoint, pool)
    for reason, count in Counter(row.unread for row in plan.rows if row.unread).items():
        inputs.mark_unread(f"{_count_matrices(count)} not read: {reason}")

    report = SpectrumReport(
        inputs=inputs.labels,
        matrices=[row for row in plan.rows if isinstance(row, MatrixStats)],
        updates=[row for row in plan.rows if isinstance(row, UpdateStats)],
        skipped=_skipped(plan, options),
    )
    report.summary.memory_mib = options.memory
    subject = Spectra(
        checkpoints=inputs.checkpoints,
        pool=pool,
        matrices=report.matrices,
        updates=report.updates,
        sources=plan.sources,
        is_selection=options.is_filtered,
    )
    inputs.finish(report, RULES, subject)
    _summarise(report)
    return report


def _plan(checkpoint: Checkpoint, base: Checkpoint | None, options: SpectrumOptions, limit: int) -> Plan:
    plan = Plan(Anatomy(checkpoint.tensors, checkpoint.components), limit)
    selected = globs.select([tensor.name for tensor in plan.anatomy.tensors], options.include, options.exclude)
    before = None if base is None else base.tensors
    plan.add_matrices(selected, before, traps=options.traps)
    plan.add_adapters(selected, None if base is None else Anatomy(base.tensors, base.components), checkpoint.metadata)
    return plan


def _reject_empty_plan(inputs: Inputs, plan: Plan, options: SpectrumOptions) -> None:
    label = inputs.labels[0]
    if not plan.rows and options.is_filtered:
        inputs.reject_empty_selection("no matrix")
    has_no_update = options.base is not None and len(plan.unpaired) == len(plan.sources)
    if plan.other_method and (has_no_update or not plan.rows):
        raise TfdebugError(f"{label}: {_only_lora(plan.other_method)}")
    if not plan.rows:
        raise TfdebugError(f"{label}: holds no weight of two or more dimensions; `tfdebug inspect` checks what it has")
    if has_no_update:
        raise TfdebugError(
            f"{label}: no matrix has a counterpart of its name and shape in {label_of(options.base)}; "
            "`tfdebug compare` shows how they differ"
        )


def _only_lora(method: str) -> str:
    return (
        f"this adapter uses {method}, and only a LoRA's update can be computed; "
        "merge it into its base, and give the merged model with --base"
    )


def _measure(plan: Plan, checkpoint: Checkpoint, pool: Pool) -> None:
    """Runs the plan's jobs and fills in its rows. Each file that could not be decoded gets one defect."""
    damaged: dict[str, Defect] = {}
    for place, result in zip(plan.jobs, run_within(list(plan.jobs.values()), plan.limit, pool), strict=True):
        if isinstance(result, UnreadableDataError):
            plan.rows[place].unread = DAMAGED
            damaged.setdefault(
                result.path, Defect(DefectKind.MALFORMED, (result.path,), str(result), (plan.rows[place].name,))
            )
        else:
            plan.rows[place] = result
    checkpoint.defects += damaged.values()


def _skipped(plan: Plan, options: SpectrumOptions) -> list[Skipped]:
    skipped = []
    if plan.other_method and options.base is None:
        skipped.append(Skipped("updates", _only_lora(plan.other_method)))
    if plan.unpaired and not plan.other_method:
        skipped.append(Skipped("updates", f"no weight in the base matches {listed(plan.unpaired)} by name and shape"))
    for caveat, modules in plan.caveats.items():
        skipped.append(Skipped("updates", f"only B·A was measured in {counted(len(modules), 'module')}: {caveat}"))
    if plan.assumption:
        skipped.append(Skipped("update-scale", plan.assumption))
    untried = sum(isinstance(row, MatrixStats) and row.traps is None and row.non_finite == 0 for row in plan.rows)
    if options.traps and untried:
        skipped.append(Skipped("correlation-traps", f"{_count_matrices(untried)} too large to shuffle within --memory"))
    if options.traps and not any(isinstance(row, MatrixStats) for row in plan.rows):
        skipped.append(Skipped("correlation-traps", "traps are counted in weights, and this input holds only updates"))
    return skipped


def _count_matrices(count: int) -> str:
    return counted(count, "matrix", "matrices")


def _summarise(report: SpectrumReport) -> None:
    summary = report.summary
    alphas = [row.power_law.alpha for row in report.matrices if row.power_law]
    ranks = [row.stable_rank for row in report.matrices if row.stable_rank is not None]
    summary.median_alpha = median(alphas) if alphas else None
    summary.median_stable_rank = median(ranks) if ranks else None
    scope = []
    if report.matrices:
        scope.append(_count_matrices(len(report.matrices)))
    if report.updates:
        scope.append(counted(len(report.updates), "update"))
    unread = sum(bool(row.unread) for row in (*report.matrices, *report.updates))
    findings = count_findings(report).capitalize()
    if not scope:
        summary.headline = f"{findings}; no matrix could be checked."
        return
    unchecked = f"; {unread:,} could not be checked" if unread else ""
    summary.headline = f"{findings} in {listed(scope)}{unchecked}."
    if used := [row.rank_99 for row in report.updates if row.rank_99]:
        summary.headline += f" The median update has 99% of its squared norm in {number(median(used))} directions."
    elif report.updates and all(row.frobenius_norm == 0 for row in report.updates):
        summary.headline += " Every update is zero."
