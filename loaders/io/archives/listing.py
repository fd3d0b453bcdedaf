"""Lists the members of a tar, a zip or a gzip, and where the bytes of each lie."""

import os
import posixpath
import tarfile

from msgspec import Struct, field

from tfdebug.loaders import limits
from tfdebug.loaders.errors import DamagedFileError, DefectKind, TfdebugError, bytes_are_missing, bytes_are_unlisted
from tfdebug.loaders.io import zip_archive
from tfdebug.loaders.io.archives import is_tar
from tfdebug.loaders.io.archives.gzip_file import Gunzipped, check_unpacked_size
from tfdebug.loaders.io.scratch import Seekable
from tfdebug.loaders.io.source_stream import SourceIO
from tfdebug.loaders.io.sources import File, Source, Stream, read_bytes
from tfdebug.loaders.io.zip_archive import Member

_MAX_TAR_HEADER_BYTES = 2**20  # an extended header holds a long name, or a file's attributes
_MAX_TAR_PADDING_BYTES = 2**24
_MAX_LINKS_FOLLOWED = 8
_MAX_STREAMED_BYTES = 2**19  # a deflated member this small is inflated again sooner than it is copied


class Listing(Struct):
    """What an archive holds, by the names that it gives."""

    members: dict[str, Member] = field(default_factory=dict)
    unreadable: dict[str, str] = field(default_factory=dict)
    """The members that have no bytes to read, each with what it is instead."""
    damage: DamagedFileError | None = None
    copies: list[Stream] = field(default_factory=list)
    """The decompressed copies that members are read from, which last as long as they are held."""
    is_one_file: bool = False
    """Whether it is a gzip of one file, and so stands for that file and not for a folder."""


def list_tar(file: File) -> Listing:
    return _list_tar(file, file.size)


def list_gzip(file: File) -> Listing:
    """Lists the tar within a gzip, or else the one file that it holds."""
    source = Gunzipped(file)
    copy, damage = source.decompress()
    if is_tar(read_bytes(source, 0, min(copy.size, tarfile.BLOCKSIZE))):
        listing = _list_tar(source, copy.size)
    else:
        name = os.path.basename(file.path)
        name = name[: -len(".gz")] if name.lower().endswith(".gz") and name[:-3].strip(".") else name
        listing = Listing({name: Member(name, source, 0, copy.size, 0)} if copy.size else {}, is_one_file=True)
    listing.damage = damage or listing.damage
    listing.copies.append(copy)
    return listing


def list_zip(file: File) -> Listing:
    try:
        members = zip_archive.read_archive(file, 0, file.size)
    except DamagedFileError as error:
        return Listing(damage=error)
    _check_count(file, len(members))
    check_unpacked_size(file, sum(member.size for member in members.values()))
    listing = Listing()
    for name, member in members.items():
        source = member.source
        if source.sequential and member.size > _MAX_STREAMED_BYTES:
            source = Seekable(source, member.size)
            listing.copies.append(source.open())  # nothing is copied before the first read
        # Some writers on Windows part folders with a backslash.
        listing.members[name.replace("\\", "/")] = Member(name, source, member.offset, member.size, member.crc32)
    if unlisted := zip_archive.unlisted_bytes(file, 0, file.size):
        listing.damage = DamagedFileError(bytes_are_unlisted(unlisted, "its zip directory"))
    return listing


class _HeaderIO(SourceIO):
    """A tar as `tarfile` reads it, which would take in a header of whatever size it claims."""

    def read(self, size: int | None = -1) -> bytes:
        if size is None or not 0 <= size <= _MAX_TAR_HEADER_BYTES:
            raise tarfile.ReadError("a header is too long")
        return super().read(size)


def _list_tar(source: Source, size: int) -> Listing:
    """Lists a tar. As when it is unpacked, a later member replaces an earlier one of its name."""
    entries: dict[str, tarfile.TarInfo] = {}
    end = count = 0
    with _HeaderIO(source, 0, size) as stream:
        try:
            archive = tarfile.TarFile(fileobj=stream)
            while (entry := archive.next()) and archive.offset > end:
                entries[posixpath.normpath(entry.name)], end, count = entry, archive.offset, count + 1
                entry.pax_headers = {}
                _check_count(source, count)
        except (tarfile.TarError, OSError, ValueError, OverflowError, IndexError, RecursionError):
            pass  # tarfile also stops at a bad header without a word, so what follows the last member is judged below
    listing = Listing(damage=_damage_at_end(source, end, size))
    for name, entry in entries.items():
        if (target := _follow_links(name, entries)) is None:
            listing.unreadable[name] = f"a link to {entry.linkname[:200]}, which the archive does not hold"
        elif target.isreg() and not target.issparse():
            stored = max(min(target.size, size - target.offset_data), 0)
            listing.members[name] = Member(name, source, target.offset_data, stored, 0)
        elif not entry.isdir():
            listing.unreadable[name] = "a sparse file, a device or a link to a folder; unpack the archive to read it"
    return listing


def _damage_at_end(source: Source, end: int, size: int) -> DamagedFileError | None:
    """Judges what follows a tar's last member, which should be a block or more of zeros."""
    if end > size:
        return DamagedFileError(
            f"it ends within a member, of which {bytes_are_missing(end - size)}", DefectKind.TRUNCATED
        )
    if size - end < tarfile.BLOCKSIZE:
        return DamagedFileError("it lacks a tar's closing blocks, so members may be missing", DefectKind.TRUNCATED)
    if size - end > _MAX_TAR_PADDING_BYTES or read_bytes(source, end, size - end).strip(b"\0"):
        return DamagedFileError(f"it has no valid tar header at byte {end:,}, so the members from there on are lost")
    return None


def _follow_links(name: str, entries: dict[str, tarfile.TarInfo]) -> tarfile.TarInfo | None:
    """Returns the member that a name stands for. A link is only ever followed to another member."""
    for _ in range(_MAX_LINKS_FOLLOWED):
        entry = entries.get(name)
        if entry is None or not (entry.issym() or entry.islnk()):
            return entry
        name = posixpath.normpath(posixpath.join(posixpath.dirname(name) if entry.issym() else "", entry.linkname))
    return None


def _check_count(archive: Source, count: int) -> None:
    if count > limits.MAX_ARCHIVE_MEMBERS:
        raise TfdebugError(f"{archive.path}: holds members past the limit of {limits.MAX_ARCHIVE_MEMBERS:,}")
