"""Keeps what is secret in a URL apart from the path that is shown.

The command line and the public functions pass their arguments through `redact_secrets`. All other code sees only paths
without a user, a password or a query string, so no report, error or cache entry can hold one.
"""

import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any, NamedTuple

from tfdebug.loaders.errors import RemoteError, TfdebugError

_SCHEME = r"[a-zA-Z][a-zA-Z0-9+]+://"
_STARTS_AS_URL = re.compile(_SCHEME)
# A password may hold an unescaped slash, which a port cannot.
_URL = re.compile(
    rf"(?P<option>--[\w-]+=)?(?P<scheme>{_SCHEME})(?:(?P<user>[^/?]*|[^/?@:\[]+:(?![0-9]+[/?])[^@]*)@)?"
    r"(?P<host>[^/?]*)(?P<rest>[^?]*)(?:\?(?P<query>[^#]*).*)?",
    re.DOTALL,
)


class Secret(NamedTuple):
    """The credentials in a URL: its `user:password`, and its query string."""

    user: str = ""
    query: str = ""

    def __repr__(self) -> str:
        return "Secret(...)"


cleanup_callbacks: list[Callable[[], None]] = []
"""Functions to call when a command that was given a URL ends."""

_secrets: dict[str, Secret] = {}
_paths_in_use: list[str] = []  # calls on several threads may share a path
_was_any_given = False
_lock = threading.Lock()


def is_url(path: object) -> bool:
    return isinstance(path, str) and bool(_STARTS_AS_URL.match(path))


@contextmanager
def redact_secrets(arguments: Sequence[Any]) -> Iterator[list[Any]]:
    """Gives the arguments without the credentials in their URLs. Within the block, `secret_of` has those."""
    registered: list[str] = []
    try:
        with _lock:
            shown = [_redact(argument, registered) for argument in arguments]
        yield shown
    except RemoteError as error:
        raise TfdebugError(str(error)) from None
    finally:
        with _lock:
            for path in registered:
                _paths_in_use.remove(path)
                if path not in _paths_in_use:
                    del _secrets[path]
        if registered:
            for callback in cleanup_callbacks:
                callback()


def _redact(argument: Any, registered: list[str]) -> Any:
    """Returns one argument without credentials, stores them, and adds their path to `registered`."""
    global _was_any_given
    if type(argument) is list:
        return [_redact(each, registered) for each in argument]
    if not isinstance(argument, str) or not (url := _URL.fullmatch(argument)):
        return argument
    secret = Secret(url["user"] or "", url["query"] or "")
    # Two URLs may differ only in their queries, as two versions of an object do. The second is then `host#2/path`.
    marks = (f"#{number}" if number > 1 else "" for number in count(1))
    paths = (f"{url['scheme'].lower()}{url['host']}{mark}{url['rest']}" for mark in marks)
    path = next(path for path in paths if _secrets.setdefault(path.rstrip("/"), secret) == secret)
    registered.append(path.rstrip("/"))
    _paths_in_use.append(path.rstrip("/"))
    _was_any_given = True
    return (url["option"] or "") + path


def is_given(path: str) -> bool:
    """Whether the user passed this very URL."""
    return path in _secrets


def have_commands_ended() -> bool:
    """Whether all commands that were given a URL have ended. Never true on a worker, which runs only their tasks."""
    return _was_any_given and not _paths_in_use


def secret_of(path: str) -> Secret:
    """Returns the credentials for `path`, taken from the closest URL that the user passed.

    That is the path itself, a folder above it, or else a file beside it.
    """
    if path.startswith("http") and (url := _URL.fullmatch(path)) and (url["user"] or url["query"]):
        shown = url["scheme"] + url["host"] + url["rest"]
        raise RemoteError(f"{shown}: only the commands and their functions take a URL with a user or a query string")
    with _lock:
        above = [given for given in _secrets if f"{path}/".startswith(f"{given}/")]
        parents = {given: given.rpartition("/")[0] for given in _secrets if given.count("/") > 2}
        beside = [given for given, parent in parents.items() if f"{path}/".startswith(f"{parent}/")]
        return _secrets[max(above or beside, key=len)] if above or beside else Secret()


def address_of(path: str) -> str:
    """Returns the URL to request: `path` without the `#2` that tells two URLs apart."""
    return re.sub(rf"^({_SCHEME}[^/#]*)#[0-9]+", r"\1", path)
