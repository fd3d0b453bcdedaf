"""`optimizer` as a function."""

from typing import Unpack

from tfdebug._functions.arguments import Gating, Words, gate_for, takes_urls, words
from tfdebug.analyzers.commands.optimizer.analyze import analyse_optimizer
from tfdebug.analyzers.commands.optimizer.options import OptimizerOptions
from tfdebug.analyzers.commands.optimizer.report import OptimizerReport
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.loaders.types import Weights


@takes_urls
def optimizer(
    source: Weights,
    *,
    include: Words = (),
    exclude: Words = (),
    variant: str | None = None,
    weights: Weights | None = None,
    threads: int | None = None,
    cluster: str | None = None,
    **gating: Unpack[Gating],
) -> OptimizerReport:
    """Is the optimizer state sound, and how large are its updates? `source` is a path, or a `state_dict()`."""
    gate = gate_for(gating, source)
    with Pool(threads, cluster=cluster) as pool:
        return analyse_optimizer(source, OptimizerOptions(words(include), words(exclude), variant, weights), gate, pool)
