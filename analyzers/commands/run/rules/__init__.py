"""The rules of `run` itself. It also reports what `inspect`, `optimizer`, `gradients` and `dynamics` find."""

from tfdebug.analyzers.commands.run.rules.averages import ema_reset, stale_ema
from tfdebug.analyzers.commands.run.rules.ending import crashed, unfinished
from tfdebug.analyzers.commands.run.rules.failures import damaged_file, gradient_spike, non_finite
from tfdebug.analyzers.commands.run.rules.learning import logit_growth, not_learning, suspicious_loss
from tfdebug.analyzers.commands.run.rules.resume import optimizer_changed, optimizer_reset, runs_part
from tfdebug.analyzers.commands.run.rules.weights import stalled_weights, unchanged_tensors, weight_growth

RULES = (
    non_finite,
    damaged_file,
    optimizer_reset,
    optimizer_changed,
    stalled_weights,
    unchanged_tensors,
    weight_growth,
    ema_reset,
    stale_ema,
    gradient_spike,
    runs_part,
    not_learning,
    suspicious_loss,
    logit_growth,
    crashed,
    unfinished,
)
