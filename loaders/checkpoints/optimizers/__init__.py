"""Finds the optimizers of a save, with the models that they train, and says what each tensor of their state is."""

from tfdebug.loaders.checkpoints.optimizers.files import optimizer_paths
from tfdebug.loaders.checkpoints.optimizers.load import NoStateError, load_optimizer
from tfdebug.loaders.checkpoints.optimizers.megatron import holds_megatron_state

__all__ = ["NoStateError", "holds_megatron_state", "load_optimizer", "optimizer_paths"]
