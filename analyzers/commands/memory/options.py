"""The options of `memory`."""

from dataclasses import dataclass
from typing import Literal

from tfdebug.analyzers.core.options import KEY_HELP, READING_PANEL, Selection, argument, flag
from tfdebug.loaders.types import Weights

TrainingDtype = Literal["float32", "float16", "bfloat16"]
OptimizerKind = Literal["adam", "adamw", "amsgrad", "sgd", "momentum", "rmsprop", "adafactor"]

_ESTIMATE = "Estimate, for a checkpoint"


@dataclass(frozen=True, kw_only=True)
class MemoryOptions(Selection):
    """`source` is a CUDA memory snapshot, a trace or weights. The keywords are for weights, and shape the estimate."""

    not_offered = ("include", "exclude")

    source: Weights = argument("A CUDA memory snapshot, a profiler trace or a checkpoint.", "PATH")
    # Unlike the shared flag, this may be repeated, and the last one holds.
    key: str | None = flag(None, KEY_HELP, "KEY", READING_PANEL)
    dtype: TrainingDtype | None = flag(
        None,
        "The dtype of weights and gradients: float32, bfloat16 or float16. By default, as stored.",
        "DTYPE",
        _ESTIMATE,
    )
    optimizer: OptimizerKind = flag(
        "adamw", "The optimizer: adam, adamw, amsgrad, sgd, momentum, rmsprop or adafactor.", "NAME", _ESTIMATE
    )
    master_weights: bool = flag(False, "Count a float32 copy of the weights for the optimizer.", panel=_ESTIMATE)
    shards: int = flag(1, "The number of devices that share the state.", "N", _ESTIMATE, low=1, high=2**31 - 1)
    zero_stage: int = flag(
        3,
        "The ZeRO stage: 1 shards the optimizer's state, 2 also the gradients, and 3 also the weights, as FSDP does.",
        "STAGE",
        _ESTIMATE,
        low=1,
        high=3,
    )
