"""Reads a model, measures its matrices and updates, and judges them."""

from collections import Counter
from statistics import median

from tfdebug.analyzers.commands.spectrum.memory_budget import run_within
from tfdebug.analyzers.commands.spectrum.options import SpectrumOptions
from tfdebug.analyzers.commands.spectrum.plan import Plan
from tfdebug.analyzers.commands.spectrum.report import MatrixStats, SpectrumReport, UpdateStats
from tfdebug.analyzers.commands.spectrum.rules import RULES, Spectra, is_empty_adapter
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core import globs
from tfdebug.analyzers.core.coverage import loses_tensors, source_files, unread_reasons
from tfdebug.analyzers.core.gate import Gate, count_findings
from tfdebug.analyzers.core.report import UNREAD, Skipped
from tfdebug.analyzers.core.wording import counted, listed, number, valid_text
from tfdebug.analyzers.model.anatomy import Anatomy
from tfdebug.loaders.checkpoints.load import load_checkpoint
from tfdebug.loaders.errors import DefectKind, TfdebugError
from tfdebug.loaders.io.sources import UnreadableDataError
from tfdebug.loaders.tensors.checkpoint import Checkpoint, Defect
from tfdebug.loaders.tensors.tensor import DAMAGED
from tfdebug.loaders.types import Weights, label_of

DEFAULT_MEMORY_MIB = 1024
"""Enough to be exact where the short side is under 7,500."""
_LEAST_MEMORY_MIB = 32


def analyse_spectrum(source: Weights, options: SpectrumOptions, gate: Gate, pool: Pool) -> SpectrumReport:
    memory = DEFAULT_MEMORY_MIB if options.memory is None else options.memory
    if memory < _LEAST_MEMORY_MIB:
        raise TfdebugError(f"--memory must be at least {_LEAST_MEMORY_MIB} (MiB), not {memory}")
    checkpoint = load_checkpoint(source, options.variant, options.key)
    base = None if options.base is None else load_checkpoint(options.base)
    checkpoints = [checkpoint] if base is None else [checkpoint, base]
    plan = _plan(checkpoint, base, options, memory << 20, pool)
    is_whole = not any(map(loses_tensors, checkpoints))
    if is_whole and not is_empty_adapter(checkpoint):
        _refuse_if_empty(label_of(source), plan, options)
    _measure(plan, checkpoint, pool)

    report = SpectrumReport(
        inputs=[valid_text(label_of(each)) for each in (source, options.base) if each is not None],
        sources=[file for each in checkpoints for file in source_files(each)],
        matrices=[row for row in plan.rows if isinstance(row, MatrixStats)],
        updates=[row for row in plan.rows if isinstance(row, UpdateStats)],
        skipped=[*(reason for each in checkpoints for reason in unread_reasons(each, ())), *_left_out(plan, options)],
    )
    report.summary.memory_mib = memory
    report.summary.other_weights = [valid_text(path) for path in checkpoint.passed_over]
    is_selection = bool(options.include or options.exclude)
    subject = Spectra(checkpoints, pool, report.matrices, report.updates, plan.sources, is_selection)
    gate.judge(report, RULES, subject, complete=is_whole and not any(row.unread for row in plan.rows))
    _summarise(report)
    for each in checkpoints:
        each.check_unchanged()
    return report


def _plan(checkpoint: Checkpoint, base: Checkpoint | None, options: SpectrumOptions, limit: int, pool: Pool) -> Plan:
    plan = Plan(Anatomy(checkpoint.tensors, checkpoint.components), limit)
    selected = globs.select([tensor.name for tensor in plan.anatomy.tensors], options.include, options.exclude)
    before = None if base is None else base.tensors
    plan.add_matrices(selected, before, traps=options.traps)
    plan.add_adapters(selected, before, pool.workspace.reader)
    return plan


def _refuse_if_empty(label: str, plan: Plan, options: SpectrumOptions) -> None:
    if not plan.rows:
        if options.include or options.exclude:
            raise TfdebugError(f"{label}: --include and --exclude select no matrix")
        raise TfdebugError(f"{label}: holds no weight of two or more dimensions; `tfdebug inspect` checks what it has")
    if len(plan.unpaired) == len(plan.sources) and options.base is not None:
        raise TfdebugError(
            f"{label}: no matrix has a counterpart of its name and shape in {label_of(options.base)}; "
            "`tfdebug compare` shows how they differ"
        )


def _measure(plan: Plan, checkpoint: Checkpoint, pool: Pool) -> None:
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


def _left_out(plan: Plan, options: SpectrumOptions) -> list[Skipped]:
    unread = Counter(row.unread for row in plan.rows if row.unread)
    skipped = [Skipped(UNREAD, f"{_matrices(count)} not read: {reason}") for reason, count in unread.items()]
    if plan.unpaired:
        skipped.append(Skipped("updates", f"the base has nothing of the name and shape of {listed(plan.unpaired)}"))
    untried = sum(isinstance(row, MatrixStats) and row.traps is None and row.non_finite == 0 for row in plan.rows)
    if options.traps and untried:
        skipped.append(Skipped("correlation-traps", f"{_matrices(untried)} too large to shuffle within --memory"))
    if options.traps and not any(isinstance(row, MatrixStats) for row in plan.rows):
        skipped.append(Skipped("correlation-traps", "they are counted in weights, and these are only updates"))
    return skipped


def _matrices(count: int) -> str:
    return counted(count, "matrix", "matrices")


def _summarise(report: SpectrumReport) -> None:
    summary = report.summary
    alphas = [row.power_law.alpha for row in report.matrices if row.power_law]
    ranks = [row.stable_rank for row in report.matrices if row.stable_rank is not None]
    summary.median_alpha, summary.median_stable_rank = (median(each) if each else None for each in (alphas, ranks))
    scope = [_matrices(len(report.matrices))] if report.matrices else []
    scope += [counted(len(report.updates), "update")] if report.updates else []
    unread = sum(bool(row.unread) for row in (*report.matrices, *report.updates))
    findings = count_findings(report).capitalize()
    if not scope:
        summary.headline = f"{findings}; no matrix could be checked."
        return
    summary.headline = f"{findings} in {listed(scope)}{f'; {unread:,} could not be checked' * bool(unread)}."
    if used := [row.rank_99 for row in report.updates if row.rank_99]:
        summary.headline += f" At the median, {number(median(used))} directions hold 99% of an update."
    elif report.updates and all(row.frobenius_norm == 0 for row in report.updates):
        summary.headline += " Every update is zero."
