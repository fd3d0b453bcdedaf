"""The rules of `lint`. Each is run on one script at a time, and gives the line in its code."""

from tfdebug.analyzers.commands.lint.rules.checkpoints import saved_wrapper, unsafe_load
from tfdebug.analyzers.commands.lint.rules.loss import loss_keeps_graph, softmax_before_loss
from tfdebug.analyzers.commands.lint.rules.training_step import (
    clip_before_unscale,
    missing_zero_grad,
    scheduler_before_optimizer,
)

RULES = (
    missing_zero_grad,
    clip_before_unscale,
    softmax_before_loss,
    loss_keeps_graph,
    scheduler_before_optimizer,
    saved_wrapper,
    unsafe_load,
)
