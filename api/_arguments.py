"""Turns the functions' keywords into what the analyzers take."""

import os
from collections.abc import Sequence

from tfdebug.analyzers.gate import Gate
from tfdebug.analyzers.policy import GateOptions, build_gate

Words = str | Sequence[str]


def words(given: Words) -> Sequence[str]:
    return [given] if isinstance(given, str) else list(given)


def gate_for(options: GateOptions, *sources: object) -> Gate:
    return build_gate(options, [source for source in sources if isinstance(source, str | os.PathLike)])
