"""The report of `dynamics`."""

from tfdebug.analyzers.report import Report


class DynamicsReport(Report, kw_only=True, tag="dynamics"):
    pass
