"""Finds the policy file. Most commands meet some pyproject.toml here, so this imports no rules."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.io import posix
from tfdebug.loaders.io.text import decode_text
from tfdebug.loaders.types import PathLike

MAX_TOML_BYTES = 4 * 2**20

_OWN_FILE, _PYPROJECT = "tfdebug.toml", "pyproject.toml"


def find_policy_file(judged: Sequence[PathLike]) -> tuple[Path | None, list[Path]]:
    """Returns the nearest policy file upward from the working directory, and those passed over."""
    folders = [Path(os.path.realpath(path)) for path in judged if os.path.isdir(path)]
    beside_files = [Path(os.path.realpath(Path(path).parent)) for path in judged if os.path.isfile(path)]
    passed_over = [found for folder in folders if (found := _policy_file_in(folder))]
    try:
        here = Path.cwd()
    except OSError:
        return None, passed_over
    for folder in (here, *here.parents):
        if found := _policy_file_in(folder):
            if folder not in beside_files and not any(folder.is_relative_to(inside) for inside in folders):
                return found, list(dict.fromkeys(passed_over))
            passed_over.append(found)
    return None, list(dict.fromkeys(passed_over))


def _policy_file_in(folder: Path) -> Path | None:
    if os.path.isfile(folder / _OWN_FILE):
        return folder / _OWN_FILE
    if os.path.isfile(folder / _PYPROJECT):
        return folder / _PYPROJECT if _mentions_tfdebug(folder / _PYPROJECT) else None
    return None


def read_toml(path: Path) -> dict[str, Any]:
    import tomllib

    try:
        with open(path, "rb", opener=posix.open_without_waiting) as file:
            data = file.read(MAX_TOML_BYTES + 1)
    except OSError as error:
        raise TfdebugError.from_os_error(path, error) from error
    if len(data) > MAX_TOML_BYTES:
        raise TfdebugError(f"{path}: past the limit of {MAX_TOML_BYTES:,} bytes for a policy file")
    try:
        return tomllib.loads(decode_text(data))
    except (ValueError, RecursionError) as error:
        raise TfdebugError(f"{path}: not valid TOML ({error})") from error


def tfdebug_table(document: dict[str, Any]) -> object:
    tool = document.get("tool")
    return tool.get("tfdebug") if isinstance(tool, dict) else None


def _mentions_tfdebug(pyproject: Path) -> bool:
    """Returns whether a pyproject.toml holds a policy or, if it is broken, may hold one."""
    try:
        return tfdebug_table(read_toml(pyproject)) is not None
    except TfdebugError:
        try:
            with pyproject.open("rb") as file:
                return b"tool.tfdebug" in file.read(MAX_TOML_BYTES)
        except OSError:
            return False
