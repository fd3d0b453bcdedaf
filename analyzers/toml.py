"""Reads TOML as people's editors save it."""

import tomllib
from pathlib import Path
from typing import Any

from tfdebug.loaders.errors import TfdebugError

MAX_TOML_BYTES = 4 * 2**20


def read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_TOML_BYTES + 1)
    except OSError as error:
        raise TfdebugError.from_os_error(path, error) from error
    if len(data) > MAX_TOML_BYTES:
        raise TfdebugError(f"{path}: past the limit of {MAX_TOML_BYTES:,} bytes for a policy file")
    try:
        return tomllib.loads(data.decode("utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise TfdebugError(f"{path}: not valid TOML ({error})") from error


def tfdebug_table(document: dict[str, Any]) -> object:
    tool = document.get("tool")
    return tool.get("tfdebug") if isinstance(tool, dict) else None


def mentions_tfdebug(pyproject: Path) -> bool:
    """A broken pyproject.toml matters only if it may hold a policy."""
    try:
        return tfdebug_table(read_toml(pyproject)) is not None
    except TfdebugError:
        try:
            with pyproject.open("rb") as file:
                return b"tool.tfdebug" in file.read(MAX_TOML_BYTES)
        except OSError:
            return False
