"""Turns the functions' keywords into what the analyzers take."""

import os
from collections.abc import Callable, Sequence
from functools import wraps
from typing import ParamSpec, TypeVar

from tfdebug.analyzers.gate import Gate
from tfdebug.analyzers.policy import GateOptions, build_gate
from tfdebug.loaders.urls import admitted

Words = str | Sequence[str]
P = ParamSpec("P")
R = TypeVar("R")


def takes_urls(function: Callable[P, R]) -> Callable[P, R]:
    """Every public function that reads a path has this; see `loaders/urls.py`."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        with admitted([*args, *kwargs.values()]) as shown:
            kwargs.update(zip(list(kwargs), shown[len(args) :], strict=True))
            return function(*shown[: len(args)], **kwargs)

    return call


def words(given: Words) -> Sequence[str]:
    return [given] if isinstance(given, str) else list(given)


def gate_for(options: GateOptions, *sources: object) -> Gate:
    return build_gate(options, [source for source in sources if isinstance(source, str | os.PathLike)])
