"""`--verify`: holds files to the checksums that are known for them."""

import hashlib
import os
import re
from contextlib import closing

import numpy as np
from msgspec import Struct

from tfdebug.analyzers.pool import Pool, Workspace
from tfdebug.analyzers.report import Skipped
from tfdebug.analyzers.wording import listed
from tfdebug.loaders.checkpoint import Checkpoint, Defect, Flaw
from tfdebug.loaders.sources import LocalFile

_BLOB = re.compile(r"(?:^|.*/)blobs/([0-9a-f]{64})")


class _Sha256(Struct, frozen=True):
    file: LocalFile
    expected: str

    @property
    def nbytes(self) -> int:
        return self.file.size

    def run(self, workspace: Workspace) -> Defect | None:
        digest, buffer = hashlib.sha256(), np.empty(workspace.reader.block_bytes, np.uint8)
        with closing(self.file.open()) as stream:
            for offset in range(0, self.file.size, len(buffer)):
                stream.read_into(offset, block := buffer[: self.file.size - offset])
                digest.update(block.data)
        if digest.hexdigest() == self.expected:
            return None
        hashes = f"its sha256 starts {digest.hexdigest()[:12]}, and the cache expects {self.expected[:12]}"
        return Defect(Flaw.CHECKSUM, (self.file.path,), f"{os.path.basename(self.file.path)} is corrupt: {hashes}")


def verify(checkpoint: Checkpoint, pool: Pool) -> list[Skipped]:
    """Adds a defect for each file that fails, and returns what could not be verified."""
    already_damaged = {path for defect in checkpoint.defects for path in defect.paths}
    holders = {tensor.path for tensor in checkpoint.tensors} - already_damaged
    hashes = {each.file: _cached_sha256(each.file.path) for each in checkpoint.files if each.file.path in holders}
    tasks = [_Sha256(file, expected) for file, expected in hashes.items() if expected]
    pool.expect(sum(task.nbytes for task in tasks))
    checkpoint.defects += filter(None, pool.map(tasks))
    unknown = [os.path.basename(file.path) for file, expected in hashes.items() if not expected]
    return [Skipped("checksum", f"no checksum is known for {listed(unknown)}")] if unknown else []


def _cached_sha256(path: str) -> str | None:
    """The Hugging Face cache links a large file to a blob named for its sha256. Later links use other hashes."""
    for _ in range(8):
        if found := _BLOB.fullmatch(path):
            return found[1]
        if not os.path.islink(path):
            break
        path = os.path.join(os.path.dirname(path), os.readlink(path))
    return None
