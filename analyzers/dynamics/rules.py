"""The rules of `dynamics`. Causes come before their effects, since a rule leaves alone what an earlier one explains."""

from tfdebug.analyzers.dynamics.curve_rules import gradient_spike, loss_spike, overfitting, plateau, regression
from tfdebug.analyzers.dynamics.failure_rules import divergence, no_gradient, non_finite
from tfdebug.analyzers.dynamics.rate_rules import batch_size_change, lr_discontinuity, lr_zero

RULES = (
    non_finite,
    divergence,
    no_gradient,
    lr_zero,
    lr_discontinuity,
    loss_spike,
    overfitting,
    regression,
    gradient_spike,
    batch_size_change,
    plateau,
)
