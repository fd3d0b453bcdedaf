"""`graph` as a function. Its keywords are the command's flags."""

import os
from collections.abc import Mapping

from tfdebug._arguments import Words, gate_for, takes_urls, words
from tfdebug.analyzers.graph.graph import GraphOptions, analyse_graph
from tfdebug.analyzers.graph.records import GraphReport
from tfdebug.analyzers.policy import GateOptions, PathLike
from tfdebug.analyzers.pool import Pool
from tfdebug.analyzers.report import FailOn


@takes_urls
def graph(
    path: PathLike,
    *,
    dim: Mapping[str, int] | None = None,
    fail_on: FailOn | None = None,
    select: Words = (),
    ignore: Words = (),
    config: PathLike | None = None,
    baseline: PathLike | None = None,
    allow_incomplete: bool = False,
) -> GraphReport:
    """What does a forward pass cost? `path` is an ONNX model or a recording, and `dim` sizes symbolic dimensions."""
    gate = gate_for(GateOptions(fail_on, words(select), words(ignore), config, baseline, allow_incomplete), path)
    with Pool() as pool:
        return analyse_graph(os.fspath(path), GraphOptions(dim or {}), gate, pool)
