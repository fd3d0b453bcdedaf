"""Loads the model of accelerate's sharded FSDP save. Its optimizer lies beside it, in `optimizer_0/`."""

import os

from tfdebug.loaders.formats.distributed import dcp
from tfdebug.loaders.tensors.checkpoint import Checkpoint

_FIRST_MODEL = "pytorch_model_fsdp_0"


def load(folder: str) -> Checkpoint:
    return dcp.load(os.path.join(folder, _FIRST_MODEL))
