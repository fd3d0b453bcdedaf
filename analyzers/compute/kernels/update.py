"""One fused pass over an optimizer's moments and the weights that they move."""

import math
from itertools import product
from typing import Annotated

import numpy as np

from tfdebug.analyzers.compute.jit.declarations import helper, summing_helper
from tfdebug.analyzers.compute.jit.kernel import kernel
from tfdebug.analyzers.compute.kernels.decode import decode
from tfdebug.analyzers.compute.kernels.difference import round_to
from tfdebug.analyzers.compute.kernels.records import TILE, Floats, Integers
from tfdebug.loaders.tensors.dtypes import Array, Record

ADAPTIVE, LINEAR, SIGN = range(3)
"""The forms of an update: rate·m / (√(v·correction) + eps), rate·m, or rate·sign(m)."""

UPDATE_PLAN = np.dtype(
    [
        *((name, "i8") for name in ("count", "form", "mantissa_bits")),  # the weight's; 0 to skip the test of rounding
        *((name, "f8") for name in ("rate", "correction", "eps", "smallest_normal")),
        *((name, "f8") for name in ("bound", "underflow")),  # |m| may be at most √bound·(√v + √underflow)
    ],
    align=True,
)

UPDATE = np.dtype(
    [
        *((name, "i8") for name in ("count", "non_finite", "first_non_finite", "negative", "first_negative")),
        # `active` elements have had a gradient, and `moving` ones get an update; the shares are of those.
        *((name, "f8") for name in ("active", "under_eps", "past_bound", "moving", "lost", "uu", "ww")),
    ],
    align=True,
)


@kernel(
    *(
        {"first": m, "second": v, "weights": w, "tile": np.float32}
        for m, v, w in product((np.uint16, np.uint32), repeat=3)
    ),
    {"first": np.uint64, "second": np.uint64, "weights": np.uint64, "tile": np.float64},
)
def measure_updates(
    encodings: Integers,
    table: Floats,
    tile: Array,
    plans: Annotated[Array, UPDATE_PLAN],
    results: Annotated[Array, UPDATE],
    first: Array,
    second: Array,
    weights: Array,
) -> None:
    """Measures the updates of ranges that lie end to end, one for each result. An empty array stands for zeros."""
    end, size = 0, max(len(first), len(second))
    for index in range(len(plans)):
        plan, result = plans[index], results[index]
        stop = min(end + plan["count"], size)
        for at in range(end, stop, TILE):
            count = min(TILE, stop - at)
            m, v, w = tile[:count], tile[TILE : TILE + count], tile[2 * TILE : 2 * TILE + count]
            _fill(first[at : at + count], encodings[0], table, m)
            _fill(second[at : at + count], encodings[1], table, v)
            _fill(weights[at : at + count], encodings[2], table, w)
            if _has_impossible(m, v):
                _set_impossible_aside(m, v, result)
            _add(m, v, w, plan, result)
            result["count"] += count
        end = stop


@helper
def _fill(bits: Array, encoding: int, table: Array, out: Array) -> None:
    if len(bits):
        decode(bits, encoding, table, out)
    else:
        out[:] = 0


@helper
def _has_impossible(m: Array, v: Array) -> bool:
    """Whether a moment is not finite, or a second moment is negative."""
    sound = np.int32(0)
    for i in range(len(m)):
        sound = np.int32(sound + np.int32((m[i] - m[i] == 0) & (v[i] - v[i] == 0) & (v[i] >= 0)))
    return bool(sound != len(m))


@helper
def _set_impossible_aside(m: Array, v: Array, result: Record) -> None:
    for i in range(len(m)):
        if not (math.isfinite(m[i]) and math.isfinite(v[i])):
            result["first_non_finite"] = result["first_non_finite"] if result["non_finite"] else result["count"] + i
            result["non_finite"] += 1
            m[i] = v[i] = 0
        elif v[i] < 0:
            result["first_negative"] = result["first_negative"] if result["negative"] else result["count"] + i
            result["negative"] += 1
            m[i] = v[i] = 0


@summing_helper
def _add(m: Array, v: Array, w: Array, plan: Record, result: Record) -> None:
    """Adds one tile's updates to the result.

    Roots and quotients take most of the time, so they are worked out in the tile's own type. `m` is overwritten.
    """
    real = m.dtype.type
    form, rate, bits, smallest = plan["form"], plan["rate"], plan["mantissa_bits"], plan["smallest_normal"]
    scale, eps = real(math.sqrt(plan["correction"])), real(plan["eps"])
    bound, underflow = real(math.sqrt(plan["bound"])), real(math.sqrt(plan["underflow"]))
    active = under_eps = past_bound = moving = lost = np.int32(0)
    for i in range(len(m)):
        first, root = m[i], np.sqrt(v[i])
        has_history = (first != 0) | (root != 0)
        active = np.int32(active + np.int32(has_history))
        under_eps = np.int32(under_eps + np.int32(has_history & (root * scale < eps)))
        past_bound = np.int32(past_bound + np.int32(abs(first) > bound * (root + underflow)))
        step = first / (root * scale + eps) if form == ADAPTIVE else first if form == LINEAR else np.sign(first)
        m[i] = step if first != 0 else real(0)
    uu = ww = 0.0
    for i in range(len(m)):
        update, weight = rate * np.float64(m[i]), np.float64(w[i])
        moving = np.int32(moving + np.int32(update != 0))
        lost = np.int32(lost + np.int32((update != 0) & _rounds_away(weight, update, bits, smallest)))
        uu, ww = uu + update * update, ww + weight * weight
    result["active"] += active
    result["under_eps"] += under_eps
    result["past_bound"] += past_bound
    result["moving"] += moving
    result["lost"] += lost
    result["uu"] += uu
    result["ww"] += ww


@helper
def _rounds_away(weight: float, update: float, mantissa_bits: int, smallest_normal: float) -> bool:
    return round_to(weight - update, mantissa_bits, smallest_normal) == weight
