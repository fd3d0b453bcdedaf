"""The compiled kernels in the package. `make kernels` writes them, and they serve only the source they came from."""

import ctypes
import sys
from functools import cache
from hashlib import sha256
from pathlib import Path

import msgspec
import numpy as np

_COMPUTE = Path(__file__).parent.parent
FOLDER = _COMPUTE / "jit" / "compiled"
STAMP_FILE = "stamp.json"
LIBRARY_FILE = "kernels-linux-x86_64.so"
LIBRARY_CPU = "x86-64-v3"
"""The CPU that the library is for: any with AVX2, which Intel's have had since 2013 and AMD's since 2015."""


class Stamp(msgspec.Struct, frozen=True):
    """What the files were made from, and with."""

    sources: str
    python: str
    numba: str
    llvm: int
    linker: str


@cache
def sources_digest() -> str:
    """Returns a hash of the kernels' source and of this package's."""
    paths = sorted(path for folder in ("jit", "kernels") for path in (_COMPUTE / folder).glob("*.py"))
    return sha256("".join(path.read_text("utf-8") for path in paths).encode()).hexdigest()


@cache
def current_stamp() -> Stamp | None:
    """Returns the stamp, or None if a kernel has been edited since, or this machine lays memory out in another way."""
    if not (FOLDER / STAMP_FILE).is_file():
        return None
    stamp = msgspec.json.decode((FOLDER / STAMP_FILE).read_bytes(), type=Stamp)
    has_same_layout = sys.byteorder == "little" and sys.maxsize == 2**63 - 1
    return stamp if stamp.sources == sources_digest() and has_same_layout else None


@cache
def library() -> ctypes.CDLL | None:
    """Returns the shared library of all kernels, or None if it is outdated or this machine cannot run it."""
    extensions = np.show_config("dicts").get("SIMD Extensions", {})
    available = {*extensions.get("baseline", ()), *extensions.get("found", ())}
    is_library_cpu = "X86_V3" in available or {"AVX2", "FMA3"} <= available  # NumPy 2.4 renamed them
    if sys.platform != "linux" or not is_library_cpu or not current_stamp():
        return None
    try:
        return ctypes.CDLL(str(FOLDER / LIBRARY_FILE))
    except OSError:  # some packagers remove the binaries that they did not build
        return None


def bitcode_file(kernel: str) -> str:
    return f"{kernel}.bc"


def has_bitcode(kernel: str, llvm: int) -> bool:
    """Whether a kernel's bitcode is there and current, and this version of LLVM reads it. None reads a newer one's."""
    stamp = current_stamp()
    return stamp is not None and stamp.llvm <= llvm and (FOLDER / bitcode_file(kernel)).is_file()


def read_bitcode(kernel: str) -> bytes:
    return (FOLDER / bitcode_file(kernel)).read_bytes()
