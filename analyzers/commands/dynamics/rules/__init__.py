"""The rules of `dynamics`. Causes come before their effects, since a rule leaves alone what an earlier one explains."""

from tfdebug.analyzers.commands.dynamics.rules.adversarial import adversarial_imbalance
from tfdebug.analyzers.commands.dynamics.rules.against import regression
from tfdebug.analyzers.commands.dynamics.rules.failures import divergence, no_gradient, non_finite
from tfdebug.analyzers.commands.dynamics.rules.learning import logit_growth, not_learning
from tfdebug.analyzers.commands.dynamics.rules.learning_rate import batch_size_change, lr_discontinuity, lr_zero
from tfdebug.analyzers.commands.dynamics.rules.loss_curve import (
    gradient_spike,
    loss_spike,
    overfitting,
    plateau,
    resume_jump,
)
from tfdebug.analyzers.commands.dynamics.rules.reinforcement import policy_collapse, reward_collapse

RULES = (
    not_learning,
    non_finite,
    reward_collapse,
    policy_collapse,
    divergence,
    no_gradient,
    lr_zero,
    lr_discontinuity,
    resume_jump,
    logit_growth,
    adversarial_imbalance,
    loss_spike,
    overfitting,
    regression,
    gradient_spike,
    batch_size_change,
    plateau,
)
