"""Settles how a fused QKV matrix is ordered, which neither its name, its shape nor the config says.

Training gives value rows other magnitudes, input by input, than query and key rows. So under the right order a
head-sized slab can be told for a value's or not from the other slabs, and under a wrong one it cannot.
"""

from collections import defaultdict
from typing import get_args

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from tfdebug.analyzers.compute.matrix_tasks import attempt_all
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.compute.tasks import Workspace
from tfdebug.analyzers.core.options import HeadOptions
from tfdebug.analyzers.model.anatomy import Anatomy
from tfdebug.analyzers.model.heads.layout import FusedOrder, Layer, Projection, Unknown, find_layers
from tfdebug.loaders.io.sources import UnreadableDataError
from tfdebug.loaders.tensors.checkpoint import Checkpoint

_MOST_SAMPLED = 8
_FEWEST_VALUE_HEADS = 16
"""With fewer in all, chance could favour an order."""
_SURE, _LEAD = 0.8, 0.15
"""The share of slabs that the order must place rightly, and its lead on the other. Chance places half.

On 15 stacks of published models, the right order placed from 0.83 and a wrong one up to 0.74.
"""


class Layers(Struct):
    known: list[Layer]
    unknown: list[Unknown]
    inferred: set[str]
    """The layers whose order was told from their values."""

    @property
    def reasons(self) -> list[str]:
        """One for each cause."""
        names: dict[str, list[str]] = defaultdict(list)
        for each in self.unknown:
            names[each.reason].append(each.name or "the model")
        return [
            f"the heads of {first}{f' and {len(rest):,} more' * bool(rest)} cannot be told: {reason}"
            for reason, (first, *rest) in names.items()
        ]


class ScoreOrders(Struct, frozen=True):
    layer: Layer

    @property
    def nbytes(self) -> int:
        return self.layer.q.tensor.nbytes

    def run(self, workspace: Workspace) -> list[float]:
        q = self.layer.q
        slabs = Projection(q.tensor, q.axis, tuple(range(0, q.tensor.shape[q.axis], q.size)), q.size)
        with np.errstate(all="ignore"):
            energy = np.hstack([np.square(chunk).mean(axis=1) for _, chunk in slabs.chunks(workspace.reader)])
            profiles = np.nan_to_num(np.log(energy), posinf=0, neginf=0)
        orders = (self.layer.in_order(order) for order in get_args(FusedOrder))
        return [_told_apart(profiles, np.isin(slabs.starts, each.v.starts)) for each in orders]


def _told_apart(profiles: NDArray[np.float64], is_value: NDArray[np.bool_]) -> float:
    """The balanced share of slabs that are nearer, on average, to the others of their own kind."""
    profiles = profiles - profiles.mean(axis=1, keepdims=True)
    profiles -= profiles.mean(axis=0)
    likeness = profiles @ profiles.T
    np.fill_diagonal(likeness, 0)
    to_values, to_rest = (likeness[:, kind].sum(axis=1) / (kind.sum() - kind) for kind in (is_value, ~is_value))
    return float(np.mean((to_values > to_rest)[is_value]) + np.mean((to_values < to_rest)[~is_value])) / 2


def locate_heads(checkpoint: Checkpoint, anatomy: Anatomy, options: HeadOptions, pool: Pool) -> Layers:
    found = list(find_layers(checkpoint, anatomy, options.heads))
    open_stacks: dict[str, list[Layer]] = defaultdict(list)
    for each in found:
        if isinstance(each, Layer) and each.layout is None:
            open_stacks[each.stack].append(each)
    orders = {stack: options.qkv_order or _infer(members, pool) for stack, members in open_stacks.items()}
    layers = Layers([], [], set())
    for each in found:
        if isinstance(each, Unknown):
            layers.unknown.append(each)
        elif each.layout is not None:
            layers.known.append(each)
        elif order := orders[each.stack]:
            layers.known.append(each.in_order(order))
            layers.inferred.update([] if options.qkv_order else [each.name])
        else:
            reason = (
                "the files do not show the order of its fused Q, K and V; give --qkv-order contiguous or interleaved"
            )
            layers.unknown.append(Unknown(each.name, each.tensors, reason))
    return layers


def _infer(layers: list[Layer], pool: Pool) -> FusedOrder | None:
    sample = [layer for layer in layers[:: -(-len(layers) // _MOST_SAMPLED)] if not layer.q.tensor.unreadable]
    outcomes = zip(sample, attempt_all([ScoreOrders(layer) for layer in sample], pool), strict=True)
    scored = [(len(layer.v.starts), each) for layer, each in outcomes if not isinstance(each, UnreadableDataError)]
    if sum(count for count, _ in scored) < _FEWEST_VALUE_HEADS:
        return None
    scores = np.mean([each for _, each in scored], axis=0)
    best: FusedOrder = get_args(FusedOrder)[scores.argmax()]
    return best if scores.max() >= _SURE and scores.max() - scores.min() >= _LEAD else None
