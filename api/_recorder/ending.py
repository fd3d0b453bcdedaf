"""Describes the exception that ended a recording, and catches one that no callback is told of."""

import atexit
import re
import sys
import time
import traceback
import weakref
from typing import Protocol

from tfdebug.analyzers.core.wording import valid_text
from tfdebug.loaders.io.secrets import without_secrets
from tfdebug.loaders.training.output.failures import MAX_ERROR_LENGTH
from tfdebug.loaders.training.output.tracebacks import own_place, wraps_a_traceback
from tfdebug.loaders.training.recording_format import Ended

_LEAVES_A_LOOP = re.compile(r"Stop(?!(Async)?Iteration)|Prune|GeneratorExit")
"""The names of exceptions by which a training ends itself. StopIteration is a loader that ran dry."""


class Listener(Protocol):
    def on_uncaught(self, error: BaseException) -> None: ...


_listeners: weakref.WeakKeyDictionary[Listener, int] = weakref.WeakKeyDictionary()
"""Each with the identity of the last uncaught exception before it, which an interactive session keeps."""


def describe(step: int, error: BaseException | None) -> Ended:
    """Returns the record of a loop that was left after `step`, by an exception or by reaching its end."""
    if error is None or _LEAVES_A_LOOP.search(type(error).__name__):
        return Ended(step, time.time())
    lines = "".join(traceback.format_exception_only(error)).strip().splitlines()
    line = next((each for each in lines if not each.startswith((" ", "File"))), lines[-1])
    frames = reversed(traceback.extract_tb(error.__traceback__))
    place = next(filter(None, (own_place(each.filename, str(each.lineno), each.name) for each in frames)), None)
    text = without_secrets((lines[-1] if wraps_a_traceback(line) else line)[:MAX_ERROR_LENGTH])
    return Ended(step, time.time(), valid_text(text), place and valid_text(place))


def subscribe(listener: Listener) -> None:
    """Tells a listener of an exception that ends the process, unless it has unsubscribed by then."""
    _listeners[listener] = id(getattr(sys, "last_value", None))


def unsubscribe(listener: Listener) -> None:
    _listeners.pop(listener, None)


@atexit.register
def _tell_listeners() -> None:
    if (error := getattr(sys, "last_value", None)) is not None:
        for listener, earlier in list(_listeners.items()):
            if id(error) != earlier:
                listener.on_uncaught(error)
