"""Opens the archive that a path names or leads into, so that it loads as the folder that it would unpack to.

An archive that merely lies beside a model is never opened here: it may be a data set that takes an hour to decompress.
"""

import os
from collections.abc import Callable, Iterator

from tfdebug.loaders import limits
from tfdebug.loaders.checkpoints import file_kinds
from tfdebug.loaders.errors import DamagedFileError, DefectKind, TfdebugError
from tfdebug.loaders.formats.probe import HEAD_BYTES, Probe, defect_from_error, reject_placeholder_file
from tfdebug.loaders.formats.registry import SUFFIXES, archive_kind, recognise
from tfdebug.loaders.io import fs, zip_archive
from tfdebug.loaders.io.archives import gzip_file, listing
from tfdebug.loaders.io.archives.filesystem import Archive, MemberFile
from tfdebug.loaders.io.archives.listing import Listing
from tfdebug.loaders.io.sources import File, Memory, UnreadableDataError, read_bytes
from tfdebug.loaders.io.zip_archive import Member
from tfdebug.loaders.tensors.checkpoint import Checkpoint, Defect

_LISTERS: dict[str, Callable[[File], Listing]] = {
    "tar": listing.list_tar,
    "gzip": listing.list_gzip,
    "zip": listing.list_zip,
}
_BEFORE_TORCH_0_4 = {"sys_info", "pickle", "tensors", "storages"}


def open_archive(probe: Probe) -> Archive:
    """Lists a file for which `archive_kind` gives a kind. A gzip is decompressed, if it may hold weights."""
    file, kind = probe.file, archive_kind(probe)
    if isinstance(known := fs.mount_of(file.path), Archive) and known.outer == file:
        return known
    if _depth_of(file) >= limits.MAX_ARCHIVE_DEPTH:
        raise TfdebugError(f"{file.path}: is nested past the limit of {limits.MAX_ARCHIVE_DEPTH} archives")
    if kind == "gzip" and not _may_hold_weights(probe):
        raise TfdebugError(f"{file.path}: this gzip holds neither a tar nor a tensor format that tfdebug reads")
    found = _LISTERS[kind](file) if kind in _LISTERS else Listing(damage=_why_no_archive(probe))
    if found.members.keys() >= _BEFORE_TORCH_0_4:
        raise TfdebugError(f"{file.path}: was saved by torch before 0.4. Load it with torch, and save it again")
    return Archive(file, found)


def _depth_of(file: File) -> int:
    return 1 + _depth_of(file.outer) if isinstance(file, MemberFile) else 0


def _may_hold_weights(probe: Probe) -> bool:
    """Judges a gzip by its name and first bytes, so that a log or a trace is refused without being decompressed."""
    name = probe.name.removesuffix(".gz")
    head = gzip_file.read_start(probe.file, HEAD_BYTES)
    start = MemberFile(name, Member(name, Memory.of(head), 0, len(head), 0), probe.file)
    return not head or name.endswith(SUFFIXES) or head.startswith(b"PK") or recognise(Probe(start)) is not None


def _why_no_archive(probe: Probe) -> DamagedFileError:
    try:
        reject_placeholder_file(probe.head)
    except DamagedFileError as error:
        return error
    return DamagedFileError("it does not start as a tar, a zip or a gzip does")


def _corrupt_members(archive: Archive) -> Iterator[DamagedFileError]:
    """Inflates a zip's weights and settings to their end, where the CRC is checked. What is large is kept."""
    for member in archive.listing.members.values():
        name = os.path.basename(member.name)
        is_wanted = name.endswith(".json") or file_kinds.has_tensor_suffix(name) or file_kinds.names_settings(name)
        if is_wanted and member.size and member.source != archive.outer and not file_kinds.names_data(member.name):
            try:
                read_bytes(member.source, member.offset + member.size - 1, 1)
            except UnreadableDataError as error:
                yield DamagedFileError(f"in {member.name[:200]}, {error.detail}")


def load_from(archive: Archive, load: Callable[[], Checkpoint]) -> Checkpoint:
    """Returns what `load` finds in an archive, with the archive's own defects and checksums."""
    path = archive.outer.path
    damage = archive.listing.damage or next(_corrupt_members(archive), None)
    try:
        checkpoint = load()
    except TfdebugError:
        if damage is None:
            raise
        checkpoint = Checkpoint()  # what is missing may lie in the part that is lost
    finally:
        zip_archive.forget()
    if damage:
        checkpoint.defects.insert(0, defect_from_error(path, damage))
    if names := archive.misnamed:
        more = f" and {len(names) - 1:,} more" if len(names) > 1 else ""
        detail = (
            f"{path}: {names[0][:200]!r}{more} went unread, because the name points outside the archive or is used "
            "twice"
        )
        checkpoint.defects.append(Defect(DefectKind.UNREADABLE, (path,), detail))
    members = (each.file for each in checkpoint.files if isinstance(each.file, MemberFile))
    checkpoint.checksums += [checksum for file in members if file.archive is archive for checksum in file.checksums]
    return checkpoint
