"""What state a model is in as a whole. Much that is a fault after training is normal before it, or after pruning."""

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from tfdebug.analyzers.compute.measure.scan import Measurements
from tfdebug.analyzers.model.anatomy import Anatomy
from tfdebug.analyzers.model.roles import Role, is_parameter
from tfdebug.loaders.tensors.checkpoint import Component
from tfdebug.loaders.tensors.dtypes import Array

SPARSE = 0.1
"""Training leaves almost no exact zeros, so a matrix with this share of them was pruned."""

_STANDARD_ERRORS = 6
"""How far a moment may stray from an initialiser's before chance no longer explains it."""

_MAJORITY = 0.8
"""The share of tensors that speaks for a model; a few always have an initialiser of their own."""


class TrainingState(Struct, frozen=True):
    """Whether a model looks freshly initialised, trained or pruned."""

    gains: list[int]
    """The norm gains that were measured."""
    gains_at_init: list[int]
    """Those that hold only 1, or only 0 (a zero-initialised branch, or a norm that adds the 1 itself)."""
    matrices_trained: bool
    """Whether the matrices show that they are no longer as an initialiser drew them."""
    is_fresh: bool
    """Whether the matrices look untrained, and the gains or the biases are still exactly as they began."""
    is_pruned: bool


def training_state_of(anatomy: Anatomy, measurements: Measurements, component: Component) -> TrainingState:
    """Judges one component's state from the statistics of its tensors."""
    stats = measurements.stats
    inside = np.array([group.component is component for group in anatomy.groups], np.bool_)[anatomy.group_index]
    inside &= stats["n"] > 1
    gains = inside & anatomy.having(Role.NORM_GAIN)
    at_init = gains & (stats["min"] == stats["max"]) & ((stats["max"] == 1) | (stats["max"] == 0))
    matrices = inside & anatomy.having(Role.MATRIX) & (stats["std"] > 0)
    dense = matrices & (stats["zeros"] < SPARSE * stats["count"])
    # A layer's weight starts centred on zero; other matrices, such as decay rates, need not.
    layers = np.array([is_parameter(group.pattern) for group in anatomy.groups], np.bool_)[anatomy.group_index]
    judged = dense & layers if np.any(dense & layers) else dense
    trained = np.count_nonzero(judged & ~_looks_initialised(stats)) > (1 - _MAJORITY) * np.count_nonzero(judged)
    biases = inside & anatomy.having(Role.BIAS)
    zero_biases = np.count_nonzero(biases & (stats["zeros"] == stats["count"]))
    vectors_at_init = at_init.sum() > _MAJORITY * gains.sum() or zero_biases > max(_MAJORITY * biases.sum(), 2)
    stored = matrices & ~anatomy.is_decoded  # few bits round many values to zero
    return TrainingState(
        gains=np.flatnonzero(gains).tolist(),
        gains_at_init=np.flatnonzero(at_init).tolist(),
        matrices_trained=bool(trained),
        is_fresh=bool(matrices.any() and not trained and vectors_at_init),
        is_pruned=bool(2 * np.count_nonzero(dense & stored) < np.count_nonzero(stored)),
    )


def _looks_initialised(stats: Array) -> NDArray[np.bool_]:
    """Returns, for each tensor, whether its moments fit a random initialiser.

    Normal, truncated and uniform initialisers are centred, symmetric and no heavier in the tails than a normal.
    """
    error = _STANDARD_ERRORS / np.sqrt(np.maximum(stats["n"], 1))
    rounding = 0.02  # of a sample drawn in 16 bits
    drawn: NDArray[np.bool_] = (
        (np.abs(stats["mean"]) <= (error + rounding) * stats["std"])
        & (np.abs(stats["skewness"]) <= error * 6**0.5 + rounding)
        & (stats["kurtosis"] <= error * 24**0.5 + rounding)
    )
    return drawn
