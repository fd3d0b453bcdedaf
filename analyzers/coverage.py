"""What was read, and what was not."""

from collections import Counter
from collections.abc import Iterable

from tfdebug.analyzers.gate import valid_text
from tfdebug.analyzers.report import UNREAD, Skipped, SourceFile
from tfdebug.analyzers.wording import counted
from tfdebug.loaders.checkpoint import Checkpoint, Flaw
from tfdebug.loaders.tensor import Tensor

HEADERS_ONLY = "only headers were read"


def source_files(checkpoint: Checkpoint) -> list[SourceFile]:
    return [SourceFile(valid_text(each.file.path), each.format, each.file.size) for each in checkpoint.files]


def loses_tensors(checkpoint: Checkpoint) -> bool:
    """Whether a damaged or missing file may hold tensors that were never even listed."""
    defects = [defect for defect in checkpoint.defects if defect.flaw.may_lose_tensors]
    if not defects:
        return False
    paths, names = {tensor.path for tensor in checkpoint.tensors}, {tensor.name for tensor in checkpoint.tensors}
    return not all(paths.issuperset(defect.paths) and names.issuperset(defect.tensors) for defect in defects)


def why_unread(tensor: Tensor) -> str:
    return tensor.unreadable or HEADERS_ONLY


def unread_reasons(checkpoint: Checkpoint, tensors: Iterable[Tensor]) -> list[Skipped]:
    unread = Counter(map(why_unread, tensors))
    reasons = [
        valid_text(defect.detail)
        for defect in checkpoint.defects
        if defect.flaw in (Flaw.UNREADABLE, Flaw.EXTERNAL_LINK)
    ]
    reasons += [f"{counted(count, 'tensor')} not read: {reason}" for reason, count in unread.items()]
    return [Skipped(UNREAD, reason) for reason in reasons]
