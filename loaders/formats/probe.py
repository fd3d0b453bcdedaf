"""Reads the start of a file, to tell its format or that it is only a placeholder."""

import os
import re
from contextlib import suppress

from tfdebug.loaders.errors import DamagedFileError, DefectKind
from tfdebug.loaders.io.sources import File, read_bytes
from tfdebug.loaders.tensors.checkpoint import Defect

HEAD_BYTES = 1024


class Probe:
    """A file with its name in lower case and its first bytes, from which its format is told."""

    def __init__(self, file: File) -> None:
        self.file = file
        self.name = os.path.basename(file.path).lower()
        self.head = read_bytes(file, 0, min(file.size, HEAD_BYTES))

    def holds_at(self, offset: int, magic: bytes) -> bool:
        return 0 <= offset <= self.file.size - len(magic) and read_bytes(self.file, offset, len(magic)) == magic

    def zip_holds(self, *endings: str) -> bool:
        """Whether it is a zip with a member whose name ends so. If the directory is lost, only the first is seen."""
        if not self.head.startswith(b"PK"):
            return False
        from tfdebug.loaders.io.zip_archive import read_archive

        try:
            return any(name.endswith(endings) for name in read_archive(self.file, 0, self.file.size))
        except DamagedFileError:
            first_name = self.head[30:][: int.from_bytes(self.head[26:28], "little")]
            return first_name.decode("latin-1").endswith(endings)

    def unlisted_zip_bytes(self) -> int:
        """Counts the bytes of a zip that its directory does not list. 0 for any other file, and if that is lost."""
        if not self.head.startswith(b"PK"):
            return 0
        from tfdebug.loaders.io.zip_archive import unlisted_bytes

        with suppress(DamagedFileError):
            return unlisted_bytes(self.file, 0, self.file.size)
        return 0

    def forget(self) -> None:
        """Drops a zip's directory, which is cached from recognising the file until it is loaded."""
        if self.head.startswith(b"PK"):
            from tfdebug.loaders.io.zip_archive import forget

            forget()


def defect_from_error(path: str, error: DamagedFileError) -> Defect:
    """Turns the error of a damaged file into a defect that names the file."""
    state = {DefectKind.TRUNCATED: "is truncated", DefectKind.MALFORMED: "is damaged"}.get(
        error.kind, "is a placeholder"
    )
    return Defect(error.kind, (path,), f"{os.path.basename(path)} {state}: {error}")


def reject_dangling_link(path: str) -> None:
    """Raises if the path is a link to nothing, as a copy of a Hugging Face cache's snapshot leaves."""
    if os.path.islink(path) and not os.path.exists(path):
        raise DamagedFileError(f"it is a link to {os.readlink(path)[:200]}, which does not exist")


def reject_placeholder_file(head: bytes, *, expects_text: bool = False) -> None:
    """Raises if a file starts like what a failed download or save commonly leaves in a checkpoint's place."""
    if not head:
        raise DamagedFileError("it is empty (0 bytes)", DefectKind.TRUNCATED)
    if head.startswith(b"version https://git-lfs"):
        size = re.search(rb"^size (\d{1,18})", head, re.MULTILINE)
        target = f" to {int(size[1]):,} bytes" if size else ""
        raise DamagedFileError(f"it is a Git LFS pointer{target}", DefectKind.LFS_POINTER)
    if re.match(rb"(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml|error)", head, re.IGNORECASE):
        raise DamagedFileError("it is an HTML or XML page, probably a server's error page", DefectKind.WEB_PAGE)
    if not expects_text and re.match(rb"[\t\n\r -~]{9,}\Z", head):
        raise DamagedFileError(f"it is text, starting {head[:60].decode()!r}", DefectKind.WEB_PAGE)
    if not any(head):
        raise DamagedFileError("it starts with zeros, like a file that was allocated and never written")
