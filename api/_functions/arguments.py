"""Turns the functions' keywords into what the analyzers take."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import wraps
from typing import ParamSpec, TypedDict, TypeVar

from tfdebug.analyzers.core.gate import Gate
from tfdebug.analyzers.core.policy import GateOptions, build_gate
from tfdebug.analyzers.core.report import FailOn
from tfdebug.loaders.io.urls import redact_secrets
from tfdebug.loaders.types import PathLike

Words = str | Sequence[str]
P = ParamSpec("P")
R = TypeVar("R")


class Gating(TypedDict, total=False):
    """The keywords that every function takes; see docs/ci.md."""

    fail_on: FailOn | None
    select: Words
    ignore: Words
    config: PathLike | None
    baseline: PathLike | None
    allow_incomplete: bool


def takes_urls(function: Callable[P, R]) -> Callable[P, R]:
    """Every public function that reads a path has this; see `loaders/urls.py`."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        with redact_secrets([*args, *kwargs.values()]) as shown:
            kwargs.update(zip(list(kwargs), shown[len(args) :], strict=True))
            return function(*shown[: len(args)], **kwargs)

    return call


def words(given: Words) -> Sequence[str]:
    return [given] if isinstance(given, str) else list(given)


def gate_for(gating: Gating, *sources: object) -> Gate:
    if unknown := gating.keys() - Gating.__annotations__:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    given = GateOptions(**gating)
    options = replace(given, select=words(given.select), ignore=words(given.ignore))
    return build_gate(options, [source for source in sources if isinstance(source, str | os.PathLike)])
