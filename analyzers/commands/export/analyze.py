"""Checks that a source can be read whole, and writes it."""

from collections.abc import Sequence

from msgspec import Struct, structs

from tfdebug.analyzers.commands.export.options import ExportOptions
from tfdebug.analyzers.commands.export.report import ExportReport
from tfdebug.analyzers.common.export.draft import Draft
from tfdebug.analyzers.common.export.prepare import open_draft
from tfdebug.analyzers.common.export.target import check_target, write_target
from tfdebug.analyzers.common.rules.files import FILE_RULES
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core.fixes import Rewrite
from tfdebug.analyzers.core.gate import Gate
from tfdebug.analyzers.core.inputs import Inputs
from tfdebug.analyzers.core.report import Finding, Report, Skipped
from tfdebug.analyzers.core.rule import Hit
from tfdebug.loaders.tensors.checkpoint import Checkpoint


class _Files(Struct):
    checkpoints: list[Checkpoint]
    pool: Pool


def analyze(options: ExportOptions, gate: Gate, pool: Pool) -> ExportReport:
    check_target(options)
    draft = open_draft(options)

    def settle(finding: Finding, hits: Sequence[Hit]) -> None:
        """Any export leaves a stale index or a pickle's code behind, so those are changes and no errors."""
        for hit in hits:
            if isinstance(hit.fix, Rewrite) and draft.settle(hit.fix.defect, hit.tensors):
                draft.note("rewritten", hit.fix.outcome, rule=finding.rule)

    _judge_files(draft, structs.replace(gate, on_fixable=settle), pool)
    return write_target(ExportReport, draft, _judge_files(draft, gate, pool), options, pool)


def _judge_files(draft: Draft, gate: Gate, pool: Pool) -> Report:
    checkpoint, inputs = draft.decoded(), Inputs([draft.label], gate)
    inputs.consult(checkpoint)
    inputs.mark_tensors_unread(tensor for tensor in draft.tensors.values() if tensor.unreadable)
    report = Report(inputs=inputs.labels, skipped=[Skipped("health", "`tfdebug inspect` judges the weights")])
    inputs.finish(report, FILE_RULES, _Files([checkpoint], pool))
    return report
