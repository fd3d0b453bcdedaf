"""The error for input that cannot be judged at all."""

from typing import Self


class TfdebugError(Exception):
    """tfdebug could not judge its input. The message names the path or the option, and the cause."""

    @classmethod
    def from_os_error(cls, path: object, error: OSError) -> Self:
        cause = error.strerror or str(error)
        return cls(f"{path}: {cause[:1].lower()}{cause[1:]}")


def bytes_are_missing(count: int) -> str:
    return "1 byte is missing" if count == 1 else f"{count:,} bytes are missing"
