"""Imports the optional libraries that come with an extra."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

from tfdebug.loaders.errors import TfdebugError


def how_to_install(extra: str) -> str:
    return f"install tfdebug with its extra `{extra}`: pip install 'tfdebug[{extra}]'"


def require(module: str, *, extra: str, path: str) -> Any:
    """Imports `module` to read `path`, or raises an error that says which extra to install."""
    try:
        return import_module(module)
    except ImportError as error:
        raise TfdebugError(f"{path}: reading it needs {module}; {how_to_install(extra)}") from error


def require_installed(*modules: str, extra: str, needed_by: str) -> None:
    """Raises an error that says which extra to install, unless these modules exist. It imports none of them."""
    if absent := next((module for module in modules if find_spec(module) is None), None):
        raise TfdebugError(f"{needed_by} needs {absent}; {how_to_install(extra)}")
