"""Rejects formats that are recognised and not read. Each error says what to do instead."""

from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.formats.registry import SUFFIXES
from tfdebug.loaders.io.sources import File
from tfdebug.loaders.io.zip_archive import read_archive
from tfdebug.loaders.tensors.checkpoint import Checkpoint


def gzip(file: File) -> Checkpoint:
    raise TfdebugError(f"{file.path}: compressed with gzip. Unpack it with gunzip, and name the file that this gives")


def export(file: File) -> Checkpoint:
    raise TfdebugError(
        f"{file.path}: a torch.export archive, which is not read. "
        "Save its weights with torch.save(torch.export.load(PATH).state_dict, 'weights.pt')"
    )


def archive(file: File) -> Checkpoint:
    members = [member for member in read_archive(file, 0, file.size).values() if member.name.endswith(SUFFIXES)]
    best = max(members, key=lambda member: ("optimizer" not in member.name, member.size))
    raise TfdebugError(f"{file.path}: a zip that holds {best.name[:200]}. Unzip it, and name that file")
