"""Checks files against the checksums that are known for them, for `--verify`."""

import hashlib
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import closing, suppress

import numpy as np
from msgspec import Struct

from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.compute.tasks import Workspace
from tfdebug.analyzers.core.report import Skipped
from tfdebug.analyzers.core.wording import listed
from tfdebug.loaders.errors import DefectKind
from tfdebug.loaders.io.sources import Checksum, File, Source, UnreadableDataError
from tfdebug.loaders.tensors.checkpoint import Checkpoint, Defect

_BLOB = re.compile(r"(?:^|.*/)blobs/([0-9a-f]{64})")


def _chunks(source: Source, offset: int, size: int, workspace: Workspace) -> Iterator[memoryview]:
    buffer = np.empty(min(workspace.reader.block_bytes, size) or 1, np.uint8)
    with closing(source.open()) as stream:
        for done in range(0, size, len(buffer)):
            stream.read_into(offset + done, block := buffer[: size - done])
            yield block.data


class _Sha256(Struct, frozen=True):
    """A task that checks a whole file's sha256."""

    file: File
    expected: str

    @property
    def nbytes(self) -> int:
        return self.file.size

    def run(self, workspace: Workspace) -> tuple[str, str] | None:
        """Returns the path and what is wrong; None if the file is intact."""
        digest = hashlib.sha256()
        for chunk in _chunks(self.file, 0, self.file.size, workspace):
            digest.update(chunk)
        problem = f"its sha256 starts {digest.hexdigest()[:12]}, and the cache expects {self.expected[:12]}"
        return None if digest.hexdigest() == self.expected else (self.file.path, problem)


class _Crc32(Struct, frozen=True):
    """A task that checks the CRC of one part of a file."""

    checksum: Checksum

    @property
    def nbytes(self) -> int:
        return self.checksum.size

    def run(self, workspace: Workspace) -> tuple[str, str] | None:
        crc = 0
        part = self.checksum
        with suppress(UnreadableDataError):
            for chunk in _chunks(part.source, part.offset, part.size, workspace):
                crc = zlib.crc32(chunk, crc)
        return None if crc == part.crc32 else (part.source.path, f"{part.part} fails its CRC")


def verify(checkpoint: Checkpoint, pool: Pool) -> list[Skipped]:
    """Adds a defect for each file that fails, and returns what could not be verified."""
    damaged = {path for defect in checkpoint.defects if defect.kind.may_lose_tensors for path in defect.paths}
    holders = {box.source.path for tensor in checkpoint.tensors for box in tensor.boxes} - damaged
    hashes = {each.file: _cached_sha256(each.file.path) for each in checkpoint.files if each.file.path in holders}
    tasks: list[_Sha256 | _Crc32] = [_Sha256(file, expected) for file, expected in hashes.items() if expected]
    hashed = {file.path for file, expected in hashes.items() if expected}
    skipped = hashed | damaged
    tasks += [_Crc32(each) for each in checkpoint.checksums if each.source.path not in skipped]
    pool.expect(sum(task.nbytes for task in tasks))
    problems: dict[str, list[str]] = {}
    for path, problem in filter(None, pool.map(tasks)):
        problems.setdefault(path, []).append(problem)
    for path, own in problems.items():
        checkpoint.defects.append(
            Defect(DefectKind.CHECKSUM, (path,), f"{os.path.basename(path)} is corrupt: {listed(own)}")
        )
    covered = hashed | {each.source.path for each in checkpoint.checksums}
    unknown = [os.path.basename(file.path) for file in hashes if file.path not in covered]
    return [Skipped("checksum", f"no checksum is known for {listed(unknown)}")] if unknown else []


def _cached_sha256(path: str) -> str | None:
    """Returns the sha256 that the Hugging Face cache expects of a file, if the file lies in that cache.

    The cache links a large file to a blob named for its sha256. Later links use other hashes.
    """
    for _ in range(8):
        if found := _BLOB.fullmatch(path):
            return found[1]
        if not os.path.islink(path):
            break
        path = os.path.join(os.path.dirname(path), os.readlink(path))
    return None
