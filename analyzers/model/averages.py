"""Pairs each tensor of an averaged copy, such as an EMA, with the live weight that it follows."""

import re
from collections.abc import Iterator, Sequence

from tfdebug.loaders.tensors.nested import names_an_average
from tfdebug.loaders.tensors.tensor import Shape, Tensor

Pair = tuple[Tensor, Tensor]
"""A live weight, and its average."""

STALE_ADVICE = (
    "Use the live weights instead. Unless averaging is meant to start later, update the average after each optimizer "
    "step, and keep it in float32."
)

_MAX_PREFIX = 3
"""How many leading parts of a live name its average may lack, as `model.` in `model.0.weight`."""
_SEPARATOR = re.compile(r"[./]")


def pair_averages(model: Sequence[Tensor], others: Sequence[Tensor] = ()) -> list[Pair]:
    """Returns the pairs, whether the average lies among the model's tensors or among `others`.

    There are none unless most of what is named as an average has a twin, since some layers are called EMA too.
    """
    averages = [each for each in (*model, *others) if is_average(each.name) and not each.unreadable]
    live = [each for each in (model if averages else ()) if not is_average(each.name) and not each.unreadable]
    pairs = list(_by_name(live, averages)) or list(_by_order(live, averages))
    return pairs if len(pairs) > 1 and 2 * len(pairs) >= len(averages) else []


def is_average(name: str) -> bool:
    """Whether a tensor is named as part of an average. ema-pytorch keeps the live model within its module too."""
    return names_an_average(name) and "online" not in name


def _by_name(live: Sequence[Tensor], averages: Sequence[Tensor]) -> Iterator[Pair]:
    """Pairs names that end alike. Their dots are dropped, as latent diffusion's `LitEma` does."""
    endings: dict[tuple[str, Shape], Tensor] = {}
    for start in range(_MAX_PREFIX + 1):
        for tensor in live:
            if len(parts := _SEPARATOR.split(tensor.name)[start:]) > (1 if start else 0):
                endings.setdefault(("".join(parts), tensor.shape), tensor)
    for average in averages:
        parts = _SEPARATOR.split(average.name)
        keys = (("".join(parts[start:]), average.shape) for start in range(1, len(parts)))
        if original := next((endings[key] for key in keys if key in endings), None):
            yield original, average


def _by_order(live: Sequence[Tensor], averages: Sequence[Tensor]) -> Iterator[Pair]:
    """Pairs a list of nameless tensors, such as `shadow_params`, with the weights of the same shapes in turn."""
    remaining = iter(live)
    for average in averages:
        is_nameless = average.name.rpartition(".")[2].isdecimal()
        if is_nameless and (original := next((each for each in remaining if each.shape == average.shape), None)):
            yield original, average
