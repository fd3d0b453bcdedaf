"""The report of `fix`."""

from tfdebug.analyzers.common.export.report import WriteReport


class FixReport(WriteReport, kw_only=True, tag="fix"):
    """Its findings are those that remain: in the target, or in what would have been written."""
