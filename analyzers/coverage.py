"""What was read, and what was not."""

from collections import Counter
from collections.abc import Iterable

from tfdebug.analyzers.gate import valid_text
from tfdebug.analyzers.report import Skipped, SourceFile
from tfdebug.analyzers.wording import counted
from tfdebug.loaders.checkpoint import Checkpoint, Flaw
from tfdebug.loaders.tensor import Tensor

HEADERS_ONLY = "only headers were read"

UNREAD = "values"
"""The `check` under which a report lists the tensors that went unread."""


def source_files(checkpoint: Checkpoint) -> list[SourceFile]:
    return [SourceFile(valid_text(each.file.path), each.format, each.file.size) for each in checkpoint.files]


def loses_tensors(checkpoint: Checkpoint) -> bool:
    """Whether a damaged or missing file may hold tensors that were never even listed."""
    listed = {tensor.path for tensor in checkpoint.tensors}
    return any(
        defect.flaw not in (Flaw.NO_INDEX, Flaw.STALE_INDEX) and not listed.issuperset(defect.paths)
        for defect in checkpoint.defects
    )


def why_unread(tensor: Tensor) -> str:
    return tensor.unreadable or HEADERS_ONLY


def unread_reasons(tensors: Iterable[Tensor]) -> list[Skipped]:
    unread = Counter(map(why_unread, tensors))
    return [Skipped(UNREAD, f"{counted(count, 'tensor')} not read: {reason}") for reason, count in unread.items()]
