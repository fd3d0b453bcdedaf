"""What was read, and what was not."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping

from msgspec import structs

from tfdebug.analyzers.core.report import UNREAD, Skipped, SourceFile
from tfdebug.analyzers.core.wording import counted, valid_text
from tfdebug.loaders.errors import DefectKind
from tfdebug.loaders.io.sources import UnreadableDataError
from tfdebug.loaders.tensors.checkpoint import Checkpoint, Defect
from tfdebug.loaders.tensors.tensor import DAMAGED, Tensor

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


def record_failures(checkpoint: Checkpoint, tensors: list[Tensor], failures: Mapping[int, UnreadableDataError]) -> None:
    """Marks in `tensors` those whose data could not be decoded, and adds a defect for each file that held one."""
    by_file: dict[str, list[int]] = {}
    for index, error in sorted(failures.items()):
        by_file.setdefault(error.path, []).append(index)
        tensors[index] = structs.replace(tensors[index], boxes=(), unreadable=DAMAGED)
    for path, indices in by_file.items():
        names = tuple(tensors[index].name for index in indices)
        detail = f"{os.path.basename(path)} is damaged: in {names[0]}, {failures[indices[0]].detail}"
        checkpoint.defects.append(Defect(DefectKind.MALFORMED, (path,), detail, names))


def why_unread(tensor: Tensor) -> str:
    return tensor.unreadable or HEADERS_ONLY


def unread_reasons(checkpoint: Checkpoint, tensors: Iterable[Tensor]) -> list[Skipped]:
    unread = Counter(map(why_unread, tensors))
    reasons = [
        valid_text(defect.detail)
        for defect in checkpoint.defects
        if defect.flaw in (DefectKind.UNREADABLE, DefectKind.EXTERNAL_LINK)
    ]
    reasons += [f"{counted(count, 'tensor')} not read: {reason}" for reason, count in unread.items()]
    return [Skipped(UNREAD, reason) for reason in reasons]
