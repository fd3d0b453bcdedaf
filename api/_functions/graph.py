"""`graph` as a function."""

import os
from collections.abc import Mapping
from typing import Unpack

from tfdebug._functions.arguments import Gating, gate_for, takes_urls
from tfdebug.analyzers.commands.graph.analyze import analyse_graph
from tfdebug.analyzers.commands.graph.options import GraphOptions
from tfdebug.analyzers.commands.graph.report import GraphReport
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.loaders.types import PathLike


@takes_urls
def graph(
    path: PathLike,
    *,
    dim: Mapping[str, int] | None = None,
    **gating: Unpack[Gating],
) -> GraphReport:
    """What does a forward pass cost? `path` is an ONNX model or a recording, and `dim` sizes symbolic dimensions."""
    gate = gate_for(gating, path)
    with Pool() as pool:
        return analyse_graph(os.fspath(path), GraphOptions(dim or {}), gate, pool)
