"""The bitcode that ships with the package. `make kernels` writes it, and it serves only the source it came from."""

import sys
from functools import cache
from hashlib import sha256
from pathlib import Path

import msgspec

_COMPUTE = Path(__file__).parent.parent
FOLDER = _COMPUTE / "jit" / "bitcode"
STAMP_FILE = "stamp.json"


class Stamp(msgspec.Struct, frozen=True):
    """What the bitcode was made from, and with."""

    sources: str
    python: str
    numba: str
    llvm: int


@cache
def sources_digest() -> str:
    """Returns a hash of the kernels' source and of this package's."""
    paths = sorted(path for folder in ("jit", "kernels") for path in (_COMPUTE / folder).glob("*.py"))
    return sha256("".join(path.read_text("utf-8") for path in paths).encode()).hexdigest()


@cache
def usable_stamp(llvm: int) -> Stamp | None:
    """Returns the stamp, or None if a kernel has been edited since or this machine cannot use the bitcode."""
    stamp = msgspec.json.decode((FOLDER / STAMP_FILE).read_bytes(), type=Stamp)
    has_same_layout = sys.byteorder == "little" and sys.maxsize == 2**63 - 1
    return stamp if stamp.sources == sources_digest() and stamp.llvm <= llvm and has_same_layout else None


def file_name(kernel: str) -> str:
    return f"{kernel}.bc"


def read(kernel: str) -> bytes:
    return (FOLDER / file_name(kernel)).read_bytes()
