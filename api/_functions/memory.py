"""`memory` as a function."""

from typing import Unpack

from tfdebug._functions.arguments import Gating, gate_for, takes_urls
from tfdebug.analyzers.commands.memory.analyze import analyse_memory
from tfdebug.analyzers.commands.memory.estimate import Recipe
from tfdebug.analyzers.commands.memory.options import MemoryOptions
from tfdebug.analyzers.commands.memory.report import MemoryReport, OptimizerKind, TrainingDtype
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.loaders.types import Weights


@takes_urls
def memory(
    source: Weights,
    *,
    dtype: TrainingDtype | None = None,
    optimizer: OptimizerKind = "adamw",
    master_weights: bool = False,
    shards: int = 1,
    zero_stage: int = 3,
    variant: str | None = None,
    key: str | None = None,
    **gating: Unpack[Gating],
) -> MemoryReport:
    """What holds the memory in a CUDA snapshot or a trace? For weights: what would training them take?"""
    options = MemoryOptions(Recipe(dtype, optimizer, master_weights, shards, zero_stage), variant, key)
    gate = gate_for(gating, source)
    with Pool(1) as pool:
        return analyse_memory(source, options, gate, pool)
