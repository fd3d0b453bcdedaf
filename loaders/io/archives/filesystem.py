"""An open archive as a `FileSystem`, in which the archive's own path is the top folder."""

import errno
import io
import os
import posixpath
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from tfdebug.loaders import limits
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.io import fs
from tfdebug.loaders.io.archives.listing import Listing
from tfdebug.loaders.io.source_stream import SourceIO
from tfdebug.loaders.io.sources import Bytes, Checksum, File, Status, Stream, UnreadableDataError
from tfdebug.loaders.io.zip_archive import Member


@dataclass(frozen=True)
class MemberFile:
    """A member of an archive, as a file."""

    path: str
    member: Member
    outer: File
    archive: "Archive | None" = field(default=None, compare=False, repr=False)
    """Keeps the archive open for as long as a tensor refers to this file. It stays behind when a task is pickled."""

    def __reduce__(self) -> tuple[Any, ...]:
        return MemberFile, (self.path, self.member, self.outer)

    def __hash__(self) -> int:
        return hash(self.path)

    @property
    def size(self) -> int:
        return self.member.size

    @property
    def sequential(self) -> bool:
        return self.member.source.sequential

    @property
    def checksums(self) -> list[Checksum]:
        """The CRC-32 that a zip records for it, if any."""
        return [Checksum(self.member.name, self, 0, self.size, self.member.crc32)] if self.member.crc32 else []

    def open(self) -> Stream:
        return _MemberStream(self)

    def check_unchanged(self) -> None:
        self.outer.check_unchanged()


class _MemberStream:
    def __init__(self, file: MemberFile) -> None:
        self._path, self._start, self._size = file.path, file.member.offset, file.size
        self._stream = file.member.source.open()

    def read_into(self, offset: int, out: Bytes) -> None:
        if len(out) and offset + len(out) > self._size:
            raise TfdebugError(f"{self._path}: the file ends before byte {offset + len(out):,}")
        try:
            self._stream.read_into(self._start + offset, out)
        except UnreadableDataError as error:
            raise UnreadableDataError(self._path, error.detail) from error

    def close(self) -> None:
        self._stream.close()


class Archive:
    """The folder that an archive would unpack to. If all that it holds lies in one folder, it is that folder."""

    def __init__(self, file: File, listing: Listing) -> None:
        self.outer, self.listing = file, listing
        self.misnamed: list[str] = []
        """The members that no folder could hold under their names, such as `../model.pt`."""
        self._root = fs.absolute(file.path)
        self._files: dict[str, str] = {}
        self._folders: dict[str, set[str]] = defaultdict(set, {"": set()})
        for stored in (*listing.members, *listing.unreadable):
            self._add(stored)
        self.misnamed += [self._files.pop(name) for name in self._folders if name in self._files]
        self._top = ""
        while len(shown := self._shown_in(self._top)) == 1 and posixpath.join(self._top, shown[0]) in self._folders:
            self._top = posixpath.join(self._top, shown[0])

    def _add(self, stored: str) -> None:
        name = posixpath.normpath(stored).lstrip("/")
        if len(name) > limits.MAX_NAME_LENGTH or name.partition("/")[0] in ("", ".", "..") or name in self._files:
            self.misnamed.append(stored)
            return
        if name.partition("/")[0] == "__MACOSX":  # the Finder's notes on the other members
            return
        self._files[name] = stored
        while name:
            name, _, last = name.rpartition("/")
            self._folders[name].add(last)
        if len(self._folders) > limits.MAX_ARCHIVE_MEMBERS:
            raise TfdebugError(f"{self.outer.path}: holds folders past the limit of {limits.MAX_ARCHIVE_MEMBERS:,}")

    def _shown_in(self, folder: str) -> list[str]:
        return [name for name in self._folders[folder] if not name.startswith("._")]  # macOS adds those to a tar

    def _name_of(self, path: str) -> str:
        below = fs.absolute(path).removeprefix(self._root).replace(os.sep, "/")
        return (self._top + below).strip("/")

    def is_folder(self, path: str) -> bool:
        return self._name_of(path) in self._folders

    def is_file(self, path: str) -> bool:
        return self._name_of(path) in self._files

    def exists(self, path: str) -> bool:
        return self.is_file(path) or self.is_folder(path)

    def status(self, path: str) -> Status:
        self._require(path)
        member = self.listing.members.get(self._files.get(self._name_of(path), ""))
        return fs.holder_of(self._root).status(self._root)._replace(size=member.size if member else 0)

    def names(self, folder: str) -> list[str]:
        self._require(folder)
        if not self.is_folder(folder):
            raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), folder)
        return list(self._folders[self._name_of(folder)])

    def shows_all(self, folder: str) -> bool:
        return True

    def file(self, path: str) -> File:
        """Returns a member. The archive's own path still gives the archive."""
        if fs.absolute(path) == self._root:
            return fs.holder_of(self._root).file(path)
        if (stored := self._files.get(self._name_of(path))) is None:
            raise TfdebugError(f"{path}: {'not a regular file' if self.is_folder(path) else 'not in the archive'}")
        if stored in self.listing.unreadable:
            raise TfdebugError(f"{path}: it is {self.listing.unreadable[stored]}")
        return MemberFile(path, self.listing.members[stored], self.outer, self)

    def open(self, path: str) -> BinaryIO:
        self._require(path)
        file = self.file(path)
        return io.BufferedReader(SourceIO(file, 0, file.size))

    def forget(self) -> None:
        pass

    def _require(self, path: str) -> None:
        if not self.exists(path):
            raise FileNotFoundError(errno.ENOENT, "not in the archive", path)
