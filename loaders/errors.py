"""The errors for input that is damaged, or that cannot be judged at all."""

from enum import Enum, auto
from typing import Self

NEEDS_POSIX = "a POSIX system such as Linux is required; on Windows, install and run tfdebug in WSL"


class TfdebugError(Exception):
    """tfdebug could not judge its input. The message names the path or the option, and the cause."""

    @classmethod
    def from_os_error(cls, path: object, error: OSError) -> Self:
        cause = error.strerror or str(error)
        return cls(f"{path}: {cause[:1].lower()}{cause[1:]}")


class RemoteError(Exception):
    """The network or a store failed, which says nothing about the data.

    It is no `TfdebugError`, so code that carries on past a bad file does not carry on past this. `urls.redact_secrets`
    turns it into one on the way out.
    """


class RemoteChangeError(RemoteError):
    """An object was replaced or deleted while it was read."""


def bytes_are_missing(count: int) -> str:
    return "1 byte is missing" if count == 1 else f"{count:,} bytes are missing"


def bytes_are_unlisted(count: int, listing: str) -> str:
    return f"it holds {count:,} {'byte' if count == 1 else 'bytes'} that {listing} does not account for"


class DefectKind(Enum):
    """What is wrong with a file. Rules decide how much it matters, and what to advise."""

    TRUNCATED = auto()
    LFS_POINTER = auto()
    WEB_PAGE = auto()
    MALFORMED = auto()
    CHECKSUM = auto()
    MISSING_SHARD = auto()
    STALE_INDEX = auto()
    """The index is wrong, although the shards may be sound."""
    BAD_SHARD_NAME = auto()
    NO_INDEX = auto()
    UNREADABLE = auto()
    """One file of several could not be opened, though it may be sound."""
    UNSAFE_PICKLE = auto()
    UNKNOWN_GLOBALS = auto()
    EXTERNAL_LINK = auto()
    """The file points to data elsewhere, which is not followed."""
    BAD_SCALE = auto()
    """A quantized weight's scales are missing, zero or not finite."""

    @property
    def may_lose_tensors(self) -> bool:
        """Whether tensors can be missing because of such a defect."""
        return self not in _LOSSLESS


_LOSSLESS = (
    DefectKind.CHECKSUM,
    DefectKind.STALE_INDEX,
    DefectKind.NO_INDEX,
    DefectKind.UNSAFE_PICKLE,
    DefectKind.UNKNOWN_GLOBALS,
    DefectKind.BAD_SCALE,
)


class DamagedFileError(Exception):
    """Raised by a format that cannot salvage anything from a file. `detail` completes "FILE is damaged: ..."."""

    def __init__(self, detail: str, kind: DefectKind = DefectKind.MALFORMED) -> None:
        super().__init__(detail)
        self.kind = kind
