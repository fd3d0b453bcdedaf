"""The report of `export`."""

from tfdebug.analyzers.common.export.report import WriteReport


class ExportReport(WriteReport, kw_only=True, tag="export"):
    """Its findings are on the source's files. No value is judged."""
