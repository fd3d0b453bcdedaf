"""Inspects a draft and mends it, round by round; then writes it, and checks what it wrote."""

from collections.abc import Sequence
from functools import partial

from msgspec import structs

from tfdebug.analyzers.commands.fix.apply import apply_fixes
from tfdebug.analyzers.commands.fix.donor import Donor
from tfdebug.analyzers.commands.fix.options import FixOptions
from tfdebug.analyzers.commands.fix.report import FixReport
from tfdebug.analyzers.commands.fix.rules import Donation, unrelated_donor
from tfdebug.analyzers.commands.inspect import analyze as inspection
from tfdebug.analyzers.commands.inspect.options import InspectOptions
from tfdebug.analyzers.common.export.draft import Draft
from tfdebug.analyzers.common.export.prepare import open_draft
from tfdebug.analyzers.common.export.target import check_target, write_target
from tfdebug.analyzers.compute.casting import CastOverflowError
from tfdebug.analyzers.compute.measure.equality import SameValues
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core.gate import Gate
from tfdebug.analyzers.core.globs import stored_name
from tfdebug.analyzers.core.inputs import Inputs
from tfdebug.analyzers.core.report import UNREAD, Finding, Report, Skipped
from tfdebug.analyzers.core.rule import Hit
from tfdebug.analyzers.core.wording import counted, number, valid_text
from tfdebug.loaders.checkpoints.dry_run.load import require_libraries
from tfdebug.loaders.checkpoints.load import load_stored
from tfdebug.loaders.errors import TfdebugError

_MAX_ROUNDS = 50
"""A bound on fixes that keep calling for more, as a name of a thousand prefixes would."""


def analyze(options: FixOptions, gate: Gate, pool: Pool) -> FixReport:
    check_target(options)
    if options.load or gate.policy.load:
        require_libraries()
    draft = open_draft(options)
    donor = None if options.donor is None else Donor(options.donor, pool)
    try:
        _mend(draft, donor, gate, pool, headers_only=True)  # most fixes need no value, and so cost no read
        judged = _mend(draft, donor, gate, pool, headers_only=False)
    except CastOverflowError as error:
        raise TfdebugError(
            f"{error.tensor.path}: {error.tensor.name} holds {number(error.value)}, which does not fit the model's "
            f"{error.dtype.name}"
        ) from error
    if options.dry_run and (options.load or options.base is not None):
        judged.skipped.append(Skipped("loading", "a dry run writes nothing to load"))
    if donor is not None and donor.restored:
        own = Report(inputs=[])
        Inputs([], gate).finish(own, [unrelated_donor], Donation(donor.label, donor.cosines(draft)))
        judged.findings += (finding for finding in own.findings if finding.rule == unrelated_donor.name)
    report = write_target(FixReport, draft, judged, options, pool, partial(_verify, draft, donor, options, gate, pool))
    if report.written or report.verdict != "fail":
        report.summary.headline = f"{_mended(report)} {report.summary.headline}{_assurance(report)}"
    return report


def _mend(draft: Draft, donor: Donor | None, gate: Gate, pool: Pool, *, headers_only: bool) -> Report:
    """Inspects the draft and applies fixes until none is left to apply. Returns the last report."""
    options = InspectOptions(source=draft.label, headers_only=headers_only)
    found: list[tuple[Finding, Sequence[Hit]]] = []
    gate = structs.replace(gate, on_fixable=lambda finding, hits: found.append((finding, hits)))
    for _ in range(_MAX_ROUNDS):
        found.clear()
        report = inspection.analyze_checkpoint(draft.decoded(headers_only=headers_only), options, gate, pool)
        if not apply_fixes(draft, [(finding.rule, hit) for finding, hits in found for hit in hits], donor):
            for finding, hits in found:
                _advise(donor, finding, hits)
            return report
    raise TfdebugError(f"{draft.label}: still needs fixes after the limit of {_MAX_ROUNDS} rounds")


def _advise(donor: Donor | None, finding: Finding, hits: Sequence[Hit]) -> None:
    """Adds to a finding that remains what a donor would do for it, or why this one did not."""
    if donor is not None and donor.restored.intersection(finding.tensors):
        finding.advice += valid_text(f" That came from {donor.label}, so --from needs another checkpoint.")
        return
    if not any(hit.fix and hit.fix.kind == "donor" for hit in hits):
        return
    finding.fix = "donor"
    if donor is None:
        finding.advice += " With --from and a sound checkpoint, `fix` takes what is lost from there."
    elif why := next(filter(None, map(donor.refusals.get, finding.tensors or donor.refusals)), None):
        finding.advice += valid_text(f" {donor.label} {why}, so --from needs another checkpoint.")
    elif not finding.tensors:
        finding.advice += valid_text(f" {donor.label} has too few of this model's names to stand in for that file.")


def _verify(
    draft: Draft, donor: Donor | None, options: FixOptions, gate: Gate, pool: Pool, folder: str, planned: Report
) -> Report:
    """Reads every tensor back from the written folder, and inspects that as any other."""
    _read_back(draft, folder, options.target, pool)
    asked = InspectOptions(source=folder, load=options.load, base=options.base)
    report = inspection.analyze(asked, structs.replace(gate, on_fixable=partial(_advise, donor)), pool)
    if donor is not None:
        donor.checkpoint.check_unchanged()
    for finding in report.findings:
        finding.files = [path.replace(folder, options.target) for path in finding.files]
        finding.message = finding.message.replace(folder, options.target)
    # With --allow-errors, the target may look whole where its source was not.
    found = {finding.rule for finding in report.findings}
    report.findings[:0] = [
        each
        for each in planned.active_findings
        if each.severity == "error" and each.rule not in {*found, unrelated_donor.name}
    ]
    report.findings += (each for each in planned.findings if each.rule == unrelated_donor.name)
    skipped = [Skipped(each.check, each.reason.replace(folder, options.target)) for each in report.skipped]
    report.skipped = list(dict.fromkeys([*(each for each in planned.skipped if each.check == UNREAD), *skipped]))
    report.sources = planned.sources
    return report


def _read_back(draft: Draft, folder: str, target: str, pool: Pool) -> None:
    """Raises unless the folder holds every tensor of the draft."""
    written = {tensor.name: tensor for tensor in load_stored(folder).tensors}
    checks = [SameValues(tensor, written[name]) for name, tensor in draft.tensors.items() if name in written]
    pool.expect(sum(check.nbytes for check in checks))
    if len(checks) < len(draft.tensors) or not all(list(pool.map(checks))):
        draft.source.check_unchanged()
        raise TfdebugError(f"{target}: what was read back differs from what was written; check the disk")


def _mended(report: FixReport) -> str:
    if faults := len({change.rule for change in report.changes if change.rule}):
        return f"{'Would mend' if report.dry_run else 'Mended'} {counted(faults, 'fault')}."
    return "Would mend nothing." if report.dry_run else "Mended nothing."


def _assurance(report: FixReport) -> str:
    """Returns the sentences on whose values the target has, and on what was checked after writing."""
    summary = report.summary
    restored = {stored_name(name) for each in report.changes if each.action == "restored" for name in each.tensors}
    text = f" {counted(len(restored), 'tensor has', 'tensors have')} the donor's values." if restored else ""
    if not summary.verified:
        return text
    if summary.unchanged == summary.tensors:
        text += " Every tensor is identical to the source's."
    elif summary.unchanged:
        text += f" {counted(summary.unchanged, 'tensor is', 'tensors are')} identical to the source's."
    loads = report.policy.load and report.verdict in ("pass", "warn") and report.policy.runs(inspection.LOAD_RULE)
    return text + (
        " The copy loads." if loads and all(each.check != inspection.LOAD_RULE for each in report.skipped) else ""
    )
