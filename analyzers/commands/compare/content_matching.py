"""Pairs the tensors that names could not: by equal figures, as ties, as fused parts, and last by resemblance."""

import re
import struct
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from tfdebug.analyzers.commands.compare.pairs import ComparedModel, Pair, pair_of
from tfdebug.analyzers.compute.measure.equality import same_values
from tfdebug.analyzers.compute.measure.scan import measure
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core.wording import listed
from tfdebug.analyzers.model.matching import Matching
from tfdebug.analyzers.model.roles import leaf_of
from tfdebug.loaders.tensors import views
from tfdebug.loaders.tensors.reader import Reader
from tfdebug.loaders.tensors.tensor import Shape, Tensor

_SAMPLE = 512
_FEWEST_TO_GUESS = 16
_ALIKE = 0.9
"""The correlation of two samples. Fine-tuning leaves 0.95 or more, and independent weights give under 0.2."""
_MOST_RIVALS = 2000  # of one shape; resemblance takes quadratic time
_SIGNS = 24
_MEASURED_AT_ONCE = 16384
_MOST_CANDIDATES = 16
_MOST_IN_A_BLOCK = 256
_PLACES = {"q": 0, "query": 0, "k": 1, "key": 1, "v": 2, "value": 2, "gate": 0, "up": 1}
"""Where nearly every library puts each part of a fused tensor."""
_PART = re.compile(rf"(?<![a-z])w?({'|'.join(_PLACES)})(?![a-z])")

_Rivals = tuple[dict[int, Tensor], dict[int, Tensor]]


def match_by_stats(matching: Matching, pool: Pool) -> None:
    """The figures used do not depend on order, so a tensor that was also transposed is found too."""
    sizes = [{matching.tensors[side][index].count for index in matching.free[side]} for side in (0, 1)]
    (varied_a, constant_a), (varied_b, constant_b) = (
        _fingerprints(matching, side, sizes[0] & sizes[1], pool) for side in (0, 1)
    )
    # Any two models hold equal zeros and ones, so those count only once the rest has shown a kinship.
    if 2 * _match_equal(matching, varied_a, varied_b) > min(len(varied_a), len(varied_b)):
        _match_equal(matching, constant_a, constant_b)


def _match_equal(matching: Matching, prints_a: dict[int, bytes], prints_b: dict[int, bytes]) -> int:
    """Those of one shape first, and equal ones in the order of their names. Returns how many it paired."""
    (a, b), before = matching.tensors, len(matching.pairs)
    for with_shape in (True, False):
        waiting: dict[object, list[int]] = defaultdict(list)
        for index, stats in reversed(prints_b.items()):
            if index in matching.free[1]:
                waiting[stats, with_shape and b[index].shape].append(index)
        for index, stats in prints_a.items():
            if index in matching.free[0] and (equals := waiting.get((stats, with_shape and a[index].shape))):
                matching.add(index, equals.pop(), "content")
    return len(matching.pairs) - before


def _fingerprints(
    matching: Matching, side: int, sizes: set[int], pool: Pool
) -> tuple[dict[int, bytes], dict[int, bytes]]:
    """Of the tensors whose values vary, and of the constant ones."""
    indices = [index for index in matching.free[side] if matching.tensors[side][index].count in sizes]
    varied: dict[int, bytes] = {}
    constant: dict[int, bytes] = {}
    for start in range(0, len(indices), _MEASURED_AT_ONCE):
        batch = indices[start : start + _MEASURED_AT_ONCE]
        stats = measure([matching.tensors[side][index] for index in batch], pool).stats
        columns = [stats[name].tolist() for name in ("count", "zeros", "min", "max", "l2", "std")]
        for index, count, zeros, low, high, l2, std in zip(batch, *columns, strict=True):
            if low <= high:  # adding 0 turns −0 into 0
                packed = struct.pack("5d", count, zeros, low + 0.0, high + 0.0, float(f"{l2:.7g}"))
                (varied if std > 0 else constant)[index] = packed
    return varied, constant


def match_by_resemblance(matching: Matching, reader: Reader) -> None:
    """Pairs tensors whose sampled values agree far better with each other than with any rival's."""
    for lay_out in (_as_stored, _transposed):
        a = {index: matching.tensors[0][index] for index in matching.free[0]}
        b = {index: view for index in matching.free[1] if a and (view := lay_out(matching.tensors[1][index]))}
        for index, other in lookalikes(a, b, reader):
            matching.add(index, other, "similarity")


def _as_stored(tensor: Tensor) -> Tensor | None:
    return tensor


def _transposed(tensor: Tensor) -> Tensor | None:
    return views.transposed(tensor) if len(tensor.shape) == 2 and not tensor.unreadable else None


def lookalikes(a: dict[int, Tensor], b: dict[int, Tensor], reader: Reader) -> Iterator[tuple[int, int]]:
    """The keys of the tensors of one shape that are clearly each other's nearest."""
    for first, second in _rivals(a, b, reader):
        x, y = (np.array([_sample(tensor, reader) for tensor in side.values()]) for side in (first, second))
        distance = np.maximum(1 - x @ y.T, 1e-12)
        keys_a, keys_b = list(first), list(second)
        for row, column in enumerate(distance.argmin(axis=1).tolist()):
            best = distance[row, column]
            near = np.count_nonzero(distance[row] < 2 * best) + np.count_nonzero(distance[:, column] < 2 * best)
            if best < 1 - _ALIKE and near == 2:
                yield keys_a[row], keys_b[column]


def _rivals(a: dict[int, Tensor], b: dict[int, Tensor], reader: Reader) -> Iterator[_Rivals]:
    """By shape. Where that leaves too many, also by the signs of some values, which a cast keeps."""

    def signs(tensor: Tensor) -> bytes:
        middle = tensor.count // 2
        values = reader.values(tensor, middle, min(middle + _SIGNS, tensor.count))
        return np.packbits(np.signbit(values)).tobytes()

    for crowd in _grouped((a, b), lambda tensor: tensor.shape):
        groups = _grouped(crowd, signs) if max(map(len, crowd)) > _MOST_RIVALS else [crowd]
        yield from (group for group in groups if max(map(len, group)) <= _MOST_RIVALS)


def _grouped(sides: _Rivals, key: Callable[[Tensor], object]) -> Iterator[_Rivals]:
    """The groups that have tensors on both sides."""
    a, b = sides
    members: list[dict[object, list[int]]] = [defaultdict(list), defaultdict(list)]
    for tensors, groups in zip(sides, members, strict=True):
        for index, tensor in tensors.items():
            if tensor.count >= _FEWEST_TO_GUESS and not tensor.unreadable:
                groups[key(tensor)].append(index)
    for shared, indices in members[0].items():
        if shared in members[1]:
            yield {index: a[index] for index in indices}, {index: b[index] for index in members[1][shared]}


def _sample(tensor: Tensor, reader: Reader) -> NDArray[np.float64]:
    """From the middle, past any padding rows; centred and of length 1, so that a product is a correlation."""
    start = max(tensor.count // 2 - _SAMPLE, 0)
    values = reader.values(tensor, start, min(start + _SAMPLE, tensor.count))
    values = np.where(np.isfinite(values), values, 0.0)
    values /= np.abs(values).max() or 1
    values -= values.mean()
    return values / (np.linalg.norm(values) or 1)


def tied_pairs(sides: tuple[ComparedModel, ComparedModel], matching: Matching, pool: Pool) -> Iterator[Pair]:
    """A tensor that equals a paired one of its own model shares that one's counterpart."""
    partners = {a: b for a, (b, _) in matching.pairs.items()}, {b: a for a, (b, _) in matching.pairs.items()}
    for own, side in enumerate(sides):
        tensors, numbers = matching.tensors[own], side.anatomy.numbers
        paired: dict[object, list[int]] = defaultdict(list)
        for index in partners[own] if matching.free[own] else ():
            if not tensors[index].unreadable:
                paired[tensors[index].boxes].append(index)
                paired[None if numbers[index] else tensors[index].shape].append(index)
        for index in list(matching.free[own]):
            tensor = tensors[index]
            if tensor.unreadable or tensor.count < _FEWEST_TO_GUESS:
                continue
            alike = () if numbers[index] else paired.get(tensor.shape, ())
            candidates = islice(chain(paired.get(tensor.boxes, ()), alike), _MOST_CANDIDATES)
            twin = next((i for i in candidates if same_values(tensor, tensors[i], pool.workspace)), None)
            if twin is not None and _sample(tensor, pool.workspace.reader).any():
                other = matching.tensors[1 - own][partners[own][twin]]
                ends = (tensor, other) if own == 0 else (structs.replace(other, name=tensor.name), tensor)
                pair = pair_of(side, index, *ends, "tie")
                pair.explain(f"tied to {tensors[twin].name}, and stored once in {'BA'[own]}")
                del matching.free[own][index]
                yield pair


def fused_pairs(sides: tuple[ComparedModel, ComparedModel], matching: Matching, reader: Reader) -> Iterator[Pair]:
    """Finds a tensor that is several of the other side's, end to end: a fused QKV, or gate and up together."""
    if not all(matching.free):
        return
    blocks = [_free_by_block(side, free) for side, free in zip(sides, matching.free, strict=True)]
    for own, other in ((0, 1), (1, 0)):
        for block, indices in blocks[own].items():
            nearby = blocks[other].get(block, [])
            if not 1 < len(nearby) <= _MOST_IN_A_BLOCK:
                continue
            candidates = {i: matching.tensors[other][i] for i in nearby if i in matching.free[other]}
            samples: dict[int, NDArray[np.float64]] = {}
            for index in indices:
                if index not in matching.free[own]:
                    continue
                if not (found := _split(matching.tensors[own][index], candidates, samples, reader)):
                    continue
                whole, axis, members = found
                parts = {member: candidates.pop(member) for member in members}
                del matching.free[own][index]
                for member in members:
                    del matching.free[other][member]
                if own == 0:
                    pairs = [_joined_pair(sides[0], index, whole, axis, list(parts.values()))]
                else:
                    pairs = list(_sliced_pairs(sides[0], whole, axis, parts))
                _check_order(pairs, list(parts.values()))
                yield from pairs


def _free_by_block(side: ComparedModel, free: Iterable[int]) -> dict[object, list[int]]:
    """The vectors and matrices, with biases apart from weights."""
    blocks: dict[object, list[int]] = defaultdict(list)
    for index in free:
        tensor = side.anatomy.tensors[index]
        if not tensor.unreadable and 0 < len(tensor.shape) <= 2 and tensor.count:
            blocks[side.anatomy.numbers[index], leaf_of(tensor.name).endswith("bias")].append(index)
    return blocks


def _check_order(pairs: list[Pair], parts: list[Tensor]) -> None:
    """Biases are left out: constant ones fit in any order."""
    words = [found[-1] for part in parts if len(part.shape) == 2 and (found := _PART.findall(part.name))]
    if len(words) == len(parts) and words != (usual := sorted(words, key=_PLACES.__getitem__)):
        for pair in pairs:
            pair.is_rearranged = True
            pair.explain(f"the parts are in the order {', '.join(words)}, where {', '.join(usual)} is usual")


def _split(
    fused: Tensor, candidates: dict[int, Tensor], samples: dict[int, NDArray[np.float64]], reader: Reader
) -> tuple[Tensor, int, list[int]] | None:
    """The fused tensor (transposed, if it must be), the axis that it is joined along, and its parts in order.

    `samples` keeps those of the candidates from one call to the next.
    """
    layouts = [(fused, axis) for axis in range(len(fused.shape))]
    if len(fused.shape) == 2:
        layouts.append((views.transposed(fused), 0))
    shapes = {part.shape for part in candidates.values()}
    for whole, axis in layouts:
        across = _along(whole.shape, axis, 0)
        fitting = {shape for shape in shapes if _along(shape, axis, 0) == across and shape[axis] < whole.shape[axis]}
        parts: list[int] = []
        start = 0
        while fitting := {shape for shape in fitting if start + shape[axis] <= whole.shape[axis]}:
            slices = {shape: _sample(_slice(whole, axis, start, shape), reader) for shape in fitting}
            scores = {}
            for index, part in candidates.items():
                if part.shape in fitting and index not in parts:
                    if index not in samples:
                        samples[index] = _sample(part, reader)
                    scores[index] = _resemblance(samples[index], slices[part.shape])
            if not scores or scores[best := max(scores, key=scores.__getitem__)] < _ALIKE:
                break
            parts.append(best)
            start += candidates[best].shape[axis]
        if start == whole.shape[axis] and len({candidates[index].dtype for index in parts}) == 1:
            return whole, axis, parts
    return None


def _resemblance(x: NDArray[np.float64], y: NDArray[np.float64]) -> float:
    """Two constant samples (zero biases) have no correlation, and count as just alike enough."""
    return float(x @ y) or (0.0 if x.any() or y.any() else _ALIKE)


def _along(shape: Shape, axis: int, size: int) -> Shape:
    return tuple(size if each == axis else other for each, other in enumerate(shape))


def _slice(whole: Tensor, axis: int, start: int, shape: Shape) -> Tensor:
    return views.window(whole, shape, _along((0,) * len(shape), axis, start))


def _joined_pair(side: ComparedModel, index: int, whole: Tensor, axis: int, parts: Sequence[Tensor]) -> Pair:
    stored, joined = side.anatomy.tensors[index], views.concatenated(parts, axis)
    pair = pair_of(side, index, stored, joined if whole is stored else views.transposed(joined), "fusion")
    pair.explain(f"B stores it in parts: {listed([part.name for part in parts], most=4)}")
    return pair


def _sliced_pairs(side: ComparedModel, whole: Tensor, axis: int, parts: dict[int, Tensor]) -> Iterator[Pair]:
    start = 0
    for number, (index, part) in enumerate(parts.items(), start=1):
        pair = pair_of(side, index, part, _slice(whole, axis, start, part.shape), "fusion")
        pair.explain(f"B stores it as part {number} of {len(parts)} in {whole.name}")
        start += part.shape[axis]
        yield pair
