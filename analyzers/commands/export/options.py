"""The options of `export`."""

from dataclasses import dataclass

from tfdebug.analyzers.common.export.options import WriteOptions


@dataclass(frozen=True, kw_only=True)
class ExportOptions(WriteOptions):
    """`source` is anything that `inspect` reads, and `target` a folder that does not exist yet.

    The report's `written` says whether it was made. Damage in the source is a finding, and then nothing is written.
    """
