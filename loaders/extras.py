"""Libraries that only some formats need."""

from importlib import import_module
from typing import Any

from tfdebug.loaders.errors import TfdebugError


def require(module: str, *, extra: str, path: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise TfdebugError(f"{path}: reading it needs {module}; install tfdebug with its extra `{extra}`") from error
