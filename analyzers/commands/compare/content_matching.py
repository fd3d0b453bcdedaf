"""Pairs the tensors that names could not: by equal statistics, as ties, as fused parts, and last by resemblance.

Fused parts are found only if they are joined end to end, in a block that has few unpaired tensors. Among very many
tensors of one shape, resemblance also requires a sample to agree in sign, which finds casts but misses some fine-tunes.
"""

import re
import struct
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice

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

_SAMPLE_SIZE = 512
_MIN_VALUES_TO_GUESS = 16
_MIN_CORRELATION = 0.9
"""The correlation from which two samples count as the same weights.

Fine-tuning leaves 0.95 or more, and independent weights give under 0.2.
"""
_MAX_GROUP_SIZE = 2000  # of one shape; resemblance takes quadratic time
_SIGN_COUNT = 24
_MEASURED_AT_ONCE = 16384
_MAX_TIE_CANDIDATES = 16
_MAX_PARTS_IN_A_BLOCK = 256
_PART_ORDER = {"q": 0, "query": 0, "k": 1, "key": 1, "v": 2, "value": 2, "gate": 0, "up": 1}
"""Where nearly every library puts each part of a fused tensor."""
_PART = re.compile(rf"(?<![a-z])w?({'|'.join(_PART_ORDER)})(?![a-z])")

_Candidates = tuple[dict[int, Tensor], dict[int, Tensor]]
"""Tensors of A and of B, by index, any of which might pair with any on the other side."""


def match_by_stats(matching: Matching, pool: Pool) -> None:
    """Pairs tensors whose statistics are equal. Those do not depend on order, so a transposed tensor is found too."""
    sizes = [{matching.tensors[side][index].count for index in matching.free[side]} for side in (0, 1)]
    shared_sizes = sizes[0] & sizes[1]
    varied_a, constant_a = _fingerprints(matching, 0, shared_sizes, pool)
    varied_b, constant_b = _fingerprints(matching, 1, shared_sizes, pool)
    paired = _match_equal(matching, varied_a, varied_b)
    # Any two models hold equal zeros and ones, so those count only once the rest has shown them to be related.
    if 2 * paired > min(len(varied_a), len(varied_b)):
        _match_equal(matching, constant_a, constant_b)


def _match_equal(matching: Matching, fingerprints_a: dict[int, bytes], fingerprints_b: dict[int, bytes]) -> int:
    """Pairs tensors with equal fingerprints, and returns how many it paired.

    Those of one shape pair first, and equal ones pair in the order of their names.
    """
    a, b = matching.tensors
    before = len(matching.pairs)
    for with_shape in (True, False):
        waiting: dict[object, list[int]] = defaultdict(list)
        for index, stats in reversed(fingerprints_b.items()):
            if index in matching.free[1]:
                waiting[stats, b[index].shape if with_shape else None].append(index)
        for index, stats in fingerprints_a.items():
            if index not in matching.free[0]:
                continue
            if equals := waiting.get((stats, a[index].shape if with_shape else None)):
                matching.add(index, equals.pop(), "content")
    return len(matching.pairs) - before


def _fingerprints(
    matching: Matching, side: int, sizes: set[int], pool: Pool
) -> tuple[dict[int, bytes], dict[int, bytes]]:
    """Returns the fingerprints of a side's unpaired tensors of these sizes: the varying ones, and the constant ones."""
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
    """Pairs tensors whose sampled values agree far better with each other than with any other tensor's."""
    for lay_out in (_as_stored, _transposed):
        a = {index: matching.tensors[0][index] for index in matching.free[0]}
        b = {index: view for index in matching.free[1] if a and (view := lay_out(matching.tensors[1][index]))}
        for index, other in similar_tensors(a, b, reader):
            matching.add(index, other, "similarity")


def _as_stored(tensor: Tensor) -> Tensor | None:
    return tensor


def _transposed(tensor: Tensor) -> Tensor | None:
    return views.transposed(tensor) if len(tensor.shape) == 2 and not tensor.unreadable else None


def similar_tensors(a: dict[int, Tensor], b: dict[int, Tensor], reader: Reader) -> Iterator[tuple[int, int]]:
    """Yields the keys of each two tensors of one shape whose samples are clearly each other's nearest."""
    for first, second in _candidate_groups(a, b, reader):
        x, y = (np.array([_sample(tensor, reader) for tensor in side.values()]) for side in (first, second))
        distance = np.maximum(1 - x @ y.T, 1e-12)
        keys_a, keys_b = list(first), list(second)
        for row, column in enumerate(distance.argmin(axis=1).tolist()):
            best = distance[row, column]
            near = np.count_nonzero(distance[row] < 2 * best) + np.count_nonzero(distance[:, column] < 2 * best)
            if best < 1 - _MIN_CORRELATION and near == 2:
                yield keys_a[row], keys_b[column]


def _candidate_groups(a: dict[int, Tensor], b: dict[int, Tensor], reader: Reader) -> Iterator[_Candidates]:
    """Groups the tensors by shape and, where that leaves too many, by the signs of some values, which a cast keeps."""

    def signs(tensor: Tensor) -> bytes:
        middle = tensor.count // 2
        values = reader.values(tensor, middle, min(middle + _SIGN_COUNT, tensor.count))
        return np.packbits(np.signbit(values)).tobytes()

    for same_shape in _grouped((a, b), lambda tensor: tensor.shape):
        groups = _grouped(same_shape, signs) if max(map(len, same_shape)) > _MAX_GROUP_SIZE else [same_shape]
        yield from (group for group in groups if max(map(len, group)) <= _MAX_GROUP_SIZE)


def _grouped(sides: _Candidates, key: Callable[[Tensor], object]) -> Iterator[_Candidates]:
    """Groups the tensors by `key`, and yields the groups that have tensors on both sides."""
    a, b = sides
    members: list[dict[object, list[int]]] = [defaultdict(list), defaultdict(list)]
    for tensors, groups in zip(sides, members, strict=True):
        for index, tensor in tensors.items():
            if tensor.count >= _MIN_VALUES_TO_GUESS and not tensor.unreadable:
                groups[key(tensor)].append(index)
    for shared, indices in members[0].items():
        if shared in members[1]:
            yield {index: a[index] for index in indices}, {index: b[index] for index in members[1][shared]}


def _sample(tensor: Tensor, reader: Reader) -> NDArray[np.float64]:
    """Reads some of a tensor's values, centred and of length 1, so that a dot product is a correlation.

    They come from the middle, past any padding rows.
    """
    start = max(tensor.count // 2 - _SAMPLE_SIZE, 0)
    values = reader.values(tensor, start, min(start + _SAMPLE_SIZE, tensor.count))
    values = np.where(np.isfinite(values), values, 0.0)
    values /= np.abs(values).max() or 1
    values -= values.mean()
    return values / (np.linalg.norm(values) or 1)


def tied_pairs(sides: tuple[ComparedModel, ComparedModel], matching: Matching, pool: Pool) -> Iterator[Pair]:
    """Yields the pairs of tied weights: a tensor that is tied to a paired one of its own model shares its counterpart.

    Shared storage always proves a tie. Equal values do only if there are enough of them, and they are not all zero.
    """
    a_to_b = {a: b for a, (b, _) in matching.pairs.items()}
    b_to_a = {b: a for a, (b, _) in matching.pairs.items()}
    partners = a_to_b, b_to_a
    for own, side in enumerate(sides):
        if not matching.free[own]:
            continue
        tensors = matching.tensors[own]
        numbers = side.anatomy.numbers
        paired: dict[object, list[int]] = defaultdict(list)
        for index in partners[own]:
            if not tensors[index].unreadable:
                paired[tensors[index].boxes].append(index)
                paired[None if numbers[index] else tensors[index].shape].append(index)
        for index in list(matching.free[own]):
            tensor = tensors[index]
            if tensor.unreadable or not tensor.count:
                continue
            candidates = islice(paired.get(tensor.boxes, ()), _MAX_TIE_CANDIDATES)
            twin = next((i for i in candidates if same_values(tensor, tensors[i], pool.workspace)), None)
            if twin is None and not numbers[index] and tensor.count >= _MIN_VALUES_TO_GUESS:
                candidates = islice(paired.get(tensor.shape, ()), _MAX_TIE_CANDIDATES)
                twin = next((i for i in candidates if same_values(tensor, tensors[i], pool.workspace)), None)
                if twin is not None and not _sample(tensor, pool.workspace.reader).any():
                    continue
            if twin is not None:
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
            if not 1 < len(nearby) <= _MAX_PARTS_IN_A_BLOCK:
                continue
            candidates = {i: matching.tensors[other][i] for i in nearby if i in matching.free[other]}
            samples: dict[int, NDArray[np.float64]] = {}
            for index in indices:
                if index not in matching.free[own]:
                    continue
                found = _find_parts(matching.tensors[own][index], candidates, samples, reader)
                if not found:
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
    """Groups the unpaired vectors and matrices by block, with biases apart from weights."""
    blocks: dict[object, list[int]] = defaultdict(list)
    for index in free:
        tensor = side.anatomy.tensors[index]
        if not tensor.unreadable and 0 < len(tensor.shape) <= 2 and tensor.count:
            blocks[side.anatomy.numbers[index], leaf_of(tensor.name).endswith("bias")].append(index)
    return blocks


def _check_order(pairs: list[Pair], parts: list[Tensor]) -> None:
    """Marks the pairs as rearranged if the parts are fused in an unusual order.

    Biases are left out: constant ones fit in any order.
    """
    words = [found[-1] for part in parts if len(part.shape) == 2 and (found := _PART.findall(part.name))]
    usual = sorted(words, key=_PART_ORDER.__getitem__)
    if len(words) == len(parts) and words != usual:
        for pair in pairs:
            pair.is_rearranged = True
            pair.explain(f"the parts are in the order {', '.join(words)}, where {', '.join(usual)} is usual")


def _find_parts(
    fused: Tensor, candidates: dict[int, Tensor], samples: dict[int, NDArray[np.float64]], reader: Reader
) -> tuple[Tensor, int, list[int]] | None:
    """Finds the candidates that a fused tensor is made of, or returns None.

    Returns the fused tensor (transposed, if it must be), the axis that it is joined along, and its parts in order.
    `samples` caches the candidates' samples from one call to the next.
    """
    layouts = [(fused, axis) for axis in range(len(fused.shape))]
    if len(fused.shape) == 2:
        layouts.append((views.transposed(fused), 0))
    shapes = {part.shape for part in candidates.values()}
    for whole, axis in layouts:
        across = _with_size(whole.shape, axis, 0)
        fitting = {
            shape for shape in shapes if _with_size(shape, axis, 0) == across and shape[axis] < whole.shape[axis]
        }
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
            if not scores:
                break
            best = max(scores, key=scores.__getitem__)
            if scores[best] < _MIN_CORRELATION:
                break
            parts.append(best)
            start += candidates[best].shape[axis]
        if start == whole.shape[axis] and len({candidates[index].dtype for index in parts}) == 1:
            return whole, axis, parts
    return None


def _resemblance(x: NDArray[np.float64], y: NDArray[np.float64]) -> float:
    """Returns the correlation of two samples. Two constant ones (zero biases) count as just alike enough."""
    correlation = float(x @ y)
    if correlation or x.any() or y.any():
        return correlation
    return _MIN_CORRELATION


def _with_size(shape: Shape, axis: int, size: int) -> Shape:
    """Returns the shape with `size` in place of one axis."""
    return tuple(size if each == axis else other for each, other in enumerate(shape))


def _slice(whole: Tensor, axis: int, start: int, shape: Shape) -> Tensor:
    return views.window(whole, shape, _with_size((0,) * len(shape), axis, start))


def _joined_pair(side: ComparedModel, index: int, whole: Tensor, axis: int, parts: Sequence[Tensor]) -> Pair:
    """Pairs a fused tensor of A with B's parts, concatenated."""
    stored = side.anatomy.tensors[index]
    joined = views.concatenated(parts, axis)
    pair = pair_of(side, index, stored, joined if whole is stored else views.transposed(joined), "fusion")
    pair.explain(f"B stores it in parts: {listed([part.name for part in parts], most=4)}")
    return pair


def _sliced_pairs(side: ComparedModel, whole: Tensor, axis: int, parts: dict[int, Tensor]) -> Iterator[Pair]:
    """Pairs each of A's parts with its slice of B's fused tensor."""
    start = 0
    for number, (index, part) in enumerate(parts.items(), start=1):
        pair = pair_of(side, index, part, _slice(whole, axis, start, part.shape), "fusion")
        pair.explain(f"B stores it as part {number} of {len(parts)} in {whole.name}")
        start += part.shape[axis]
        yield pair
