"""Infers the order of a fused QKV matrix's rows, where the config names no family that is known to fix it.

Training gives value rows other magnitudes, input by input, than query and key rows. So under the right order, each slab
(one head's rows) can be classified as a value head or not from the other slabs. Under a wrong order it cannot.
"""

import math
from collections import defaultdict
from typing import get_args

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from tfdebug.analyzers.compute.matrix_tasks import attempt_all
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.compute.tasks import Workspace
from tfdebug.analyzers.core.options import FusedOrder, HeadOptions
from tfdebug.analyzers.model.anatomy import Anatomy
from tfdebug.analyzers.model.heads.find import find_layers
from tfdebug.analyzers.model.heads.layout import Layer, Projection, UnknownLayer
from tfdebug.loaders.io.sources import UnreadableDataError
from tfdebug.loaders.tensors.checkpoint import Checkpoint

_MAX_SAMPLED_LAYERS = 8
_MIN_VALUE_HEADS = 16
"""The value heads needed over all sampled layers. With fewer, chance could favour an order."""
_MIN_ACCURACY = 0.8
"""The share of slabs that an order must classify correctly. Chance classifies half.

On 15 stacks of published models, the right order scored from 0.83 and a wrong one up to 0.74.
"""
_MIN_MARGIN = 0.15
"""How far the better order's accuracy must exceed the other's."""


class Layers(Struct):
    """A model's attention layers, split by whether their heads could be located."""

    known: list[Layer]
    unknown: list[UnknownLayer]
    inferred: set[str]
    """The names of the layers whose QKV order was inferred from their values."""

    @property
    def reasons(self) -> list[str]:
        """Why heads could not be located: one sentence for each cause."""
        names: dict[str, list[str]] = defaultdict(list)
        for each in self.unknown:
            names[each.reason].append(each.name or "the model")
        reasons = []
        for reason, (first, *rest) in names.items():
            more = f" and {len(rest):,} more" if rest else ""
            reasons.append(f"the heads of {first}{more} cannot be told: {reason}")
        return reasons


class ScoreOrders(Struct, frozen=True):
    """A task that returns, for each `FusedOrder`, how well it separates one layer's value heads from the rest."""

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
        return [_balanced_accuracy(profiles, np.isin(slabs.starts, each.v.starts)) for each in orders]


def _balanced_accuracy(profiles: NDArray[np.float64], is_value: NDArray[np.bool_]) -> float:
    """Returns the balanced share of slabs that are nearer, on average, to the other slabs of their own kind."""
    profiles = profiles - profiles.mean(axis=1, keepdims=True)
    profiles -= profiles.mean(axis=0)
    similarity = profiles @ profiles.T
    np.fill_diagonal(similarity, 0)
    to_values, to_rest = (similarity[:, kind].sum(axis=1) / (kind.sum() - kind) for kind in (is_value, ~is_value))
    return float(np.mean((to_values > to_rest)[is_value]) + np.mean((to_values < to_rest)[~is_value])) / 2


def locate_heads(
    checkpoint: Checkpoint, anatomy: Anatomy, options: HeadOptions, pool: Pool, *, with_shared_rows: bool = False
) -> Layers:
    """Finds each attention layer's heads. A fused QKV's order is inferred, unless the options or the config give it.

    Layers that reuse rows are only located `with_shared_rows`, since a sum over heads would count those rows twice.
    """
    found = list(find_layers(checkpoint, anatomy, options.heads))
    unordered_stacks: dict[str, list[Layer]] = defaultdict(list)
    for each in found:
        if isinstance(each, Layer) and each.layout is None:
            unordered_stacks[each.stack].append(each)
    orders = {
        stack: options.qkv_order or members[0].stated_order or _infer_order(members, pool)
        for stack, members in unordered_stacks.items()
    }
    layers = Layers(known=[], unknown=[], inferred=set())
    for each in found:
        if isinstance(each, UnknownLayer):
            layers.unknown.append(each)
        elif each.shares_rows and not with_shared_rows:
            reason = "its keys or values come from rows that serve another purpose too"
            layers.unknown.append(UnknownLayer(each.name, each.tensors, reason))
        elif each.layout is not None:
            layers.known.append(each)
        elif order := orders[each.stack]:
            layers.known.append(each.in_order(order))
            if not (options.qkv_order or each.stated_order):
                layers.inferred.add(each.name)
        else:
            reason = (
                "the files do not show the order of its fused Q, K and V; give --qkv-order contiguous or interleaved"
            )
            layers.unknown.append(UnknownLayer(each.name, each.tensors, reason))
    return layers


def _infer_order(layers: list[Layer], pool: Pool) -> FusedOrder | None:
    """Returns the order that a sample of one stack's layers clearly favours, or None."""
    stride = math.ceil(len(layers) / _MAX_SAMPLED_LAYERS)
    sample = [layer for layer in layers[::stride] if not layer.q.tensor.unreadable]
    outcomes = zip(sample, attempt_all([ScoreOrders(layer) for layer in sample], pool), strict=True)
    scored = [(len(layer.v.starts), each) for layer, each in outcomes if not isinstance(each, UnreadableDataError)]
    if sum(count for count, _ in scored) < _MIN_VALUE_HEADS:
        return None
    scores = np.mean([each for _, each in scored], axis=0)
    best: FusedOrder = get_args(FusedOrder)[scores.argmax()]
    return best if scores.max() >= _MIN_ACCURACY and scores.max() - scores.min() >= _MIN_MARGIN else None
