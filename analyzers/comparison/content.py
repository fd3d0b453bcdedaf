"""Pairs the tensors that names could not: by equal figures, as ties, as fused parts, and last by resemblance."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from tfdebug.analyzers.comparison.names import Matching
from tfdebug.analyzers.comparison.pairs import Pair, Side, pair_of
from tfdebug.analyzers.measure.equality import same_values
from tfdebug.analyzers.measure.scan import measure
from tfdebug.analyzers.pool import Pool
from tfdebug.analyzers.roles import leaf_of
from tfdebug.analyzers.wording import listed
from tfdebug.loaders import views
from tfdebug.loaders.reader import Reader
from tfdebug.loaders.tensor import Shape, Tensor

_SAMPLE = 512
_FEWEST_TO_GUESS = 16
_ALIKE = 0.9
"""The correlation of two samples. Fine-tuning leaves 0.95 or more, and independent weights give under 0.2."""
_MOST_RIVALS = 2000  # of one shape; resemblance takes quadratic time
_MOST_CANDIDATES = 16


def match_by_figures(matching: Matching, pool: Pool) -> None:
    """The figures used do not depend on order, so a tensor that was also transposed is found too."""
    sizes = [{matching.tensors[side][index].count for index in matching.free[side]} for side in (0, 1)]
    prints = [_fingerprints(matching, side, sizes[0] & sizes[1], pool) for side in (0, 1)]
    varied = [sum(is_varied for _, is_varied in side.values()) for side in prints]
    matched = len(matching.pairs)
    for constants in (False, True):
        # Any two models hold equal zeros and ones, so those count only once the rest has shown a kinship.
        if constants and 2 * (len(matching.pairs) - matched) <= min(varied):
            return
        for with_shape in (True, False):
            waiting: dict[object, deque[int]] = defaultdict(deque)
            for side in (1, 0):
                for index, (figures, is_varied) in prints[side].items():
                    if index in matching.free[side] and is_varied != constants:
                        queue = waiting[figures, with_shape and matching.tensors[side][index].shape]
                        if side == 1:
                            queue.append(index)
                        elif queue:
                            matching.add(index, queue.popleft(), "content")


def _fingerprints(matching: Matching, side: int, sizes: set[int], pool: Pool) -> dict[int, tuple[object, bool]]:
    indices = [index for index in matching.free[side] if matching.tensors[side][index].count in sizes]
    measured = measure([matching.tensors[side][index] for index in indices], pool)
    columns = [measured.figures[name].tolist() for name in ("count", "zeros", "min", "max", "l2", "std")]
    return {
        index: ((count, zeros, low, high, f"{l2:.7g}"), std > 0)
        for index, count, zeros, low, high, l2, std in zip(indices, *columns, strict=True)
        if low <= high
    }


def match_by_resemblance(matching: Matching, reader: Reader) -> None:
    """Pairs tensors of one shape whose first values agree far better with each other than with any rival's."""
    by_shape: dict[Shape, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    for side in (0, 1):
        for index in matching.free[side]:
            if (tensor := matching.tensors[side][index]).count >= _FEWEST_TO_GUESS and not tensor.unreadable:
                by_shape[tensor.shape][side].append(index)
    for rivals in by_shape.values():
        if all(0 < len(side) <= _MOST_RIVALS for side in rivals):
            a, b = (np.array([_sample(matching.tensors[side][i], reader) for i in rivals[side]]) for side in (0, 1))
            distance = 1 - a @ b.T
            for row, column in enumerate(distance.argmin(axis=1).tolist()):
                best = distance[row, column] + 1e-12
                unrivalled = (
                    np.count_nonzero(distance[row] < 2 * best) == np.count_nonzero(distance[:, column] < 2 * best) == 1
                )
                if best < 1 - _ALIKE and unrivalled and rivals[1][column] in matching.free[1]:
                    matching.add(rivals[0][row], rivals[1][column], "similarity")


def _sample(tensor: Tensor, reader: Reader) -> NDArray[np.float64]:
    """From the middle, past any padding rows; centred and of length 1, so that a product is a correlation."""
    start = max(tensor.count // 2 - _SAMPLE, 0)
    values = np.nan_to_num(reader.values(tensor, start, min(start + _SAMPLE, tensor.count)), posinf=0, neginf=0)
    values /= np.abs(values).max() or 1
    values -= values.mean()
    return values / (np.linalg.norm(values) or 1)


def tied_pairs(sides: tuple[Side, Side], matching: Matching, pool: Pool) -> Iterator[Pair]:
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
            candidates = paired.get(tensor.boxes, []) + ([] if numbers[index] else paired.get(tensor.shape, []))
            if tensor.unreadable or tensor.count < _FEWEST_TO_GUESS or not candidates:
                continue
            twin = next(
                (i for i in candidates[:_MOST_CANDIDATES] if same_values(tensor, tensors[i], pool.workspace)), None
            )
            if twin is not None and _sample(tensor, pool.workspace.reader).any():
                other = matching.tensors[1 - own][partners[own][twin]]
                ends = (tensor, other) if own == 0 else (structs.replace(other, name=tensor.name), tensor)
                pair = pair_of(side, index, *ends, "tie")
                pair.explain(f"tied to {tensors[twin].name}, and stored once in {'BA'[own]}")
                del matching.free[own][index]
                yield pair


def fused_pairs(sides: tuple[Side, Side], matching: Matching, reader: Reader) -> Iterator[Pair]:
    """Finds a tensor that is several of the other side's, end to end: a fused QKV, or gate and up together."""
    for own in (0, 1):
        other = 1 - own
        in_block: dict[object, list[int]] = defaultdict(list)
        for index in matching.free[other] if matching.free[own] else ():
            if (
                not (tensor := matching.tensors[other][index]).unreadable
                and 0 < len(tensor.shape) <= 2
                and tensor.count
            ):
                in_block[sides[other].anatomy.numbers[index], leaf_of(tensor.name).endswith("bias")].append(index)
        for index in list(matching.free[own]) if in_block else ():
            fused = matching.tensors[own][index]
            nearby = in_block.get((sides[own].anatomy.numbers[index], leaf_of(fused.name).endswith("bias")), [])
            candidates = {
                i: matching.tensors[other][i] for i in nearby[: 4 * _MOST_CANDIDATES] if i in matching.free[other]
            }
            if fused.unreadable or not (found := _split(fused, candidates, reader)):
                continue
            whole, axis, parts = found
            del matching.free[own][index]
            for part in parts:
                del matching.free[other][part]
            if own == 0:
                yield _joined_pair(sides[0], index, whole, axis, [candidates[part] for part in parts])
            else:
                yield from _sliced_pairs(sides[0], whole, axis, {part: candidates[part] for part in parts})


def _split(fused: Tensor, candidates: dict[int, Tensor], reader: Reader) -> tuple[Tensor, int, list[int]] | None:
    """The fused tensor (transposed, if it must be), the axis that it is joined along, and its parts in order."""
    layouts = [(fused, axis) for axis in range(len(fused.shape))] if len(fused.shape) <= 2 else []
    for whole, axis in layouts + [(views.transposed(fused), 0)] * (len(fused.shape) == 2):
        fitting = {
            index: part
            for index, part in candidates.items()
            if _along(part.shape, axis, 0) == _along(whole.shape, axis, 0) and part.shape[axis] < whole.shape[axis]
        }
        parts: list[int] = []
        start = 0
        while len(fitting) + len(parts) > 1 and start < whole.shape[axis]:
            scores = {
                index: _resemblance(part, _slice(whole, axis, start, part.shape), reader)
                for index, part in fitting.items()
                if start + part.shape[axis] <= whole.shape[axis]
            }
            if not scores or scores[best := max(scores, key=scores.__getitem__)] < _ALIKE:
                break
            parts.append(best)
            start += fitting.pop(best).shape[axis]
        if parts and start == whole.shape[axis] and len({candidates[index].dtype for index in parts}) == 1:
            return whole, axis, parts
    return None


def _resemblance(a: Tensor, b: Tensor, reader: Reader) -> float:
    """Two constant samples (zero biases) have no correlation, and count as just alike enough."""
    x, y = _sample(a, reader), _sample(b, reader)
    return float(x @ y) if x.any() or y.any() else _ALIKE


def _along(shape: Shape, axis: int, size: int) -> Shape:
    return tuple(size if each == axis else other for each, other in enumerate(shape))


def _slice(whole: Tensor, axis: int, start: int, shape: Shape) -> Tensor:
    return views.window(whole, shape, _along((0,) * len(shape), axis, start))


def _joined_pair(side: Side, index: int, whole: Tensor, axis: int, parts: Sequence[Tensor]) -> Pair:
    stored, joined = side.anatomy.tensors[index], views.concatenated(parts, axis)
    pair = pair_of(side, index, stored, joined if whole is stored else views.transposed(joined), "fusion")
    pair.explain(f"B stores it in parts: {listed([part.name for part in parts], most=4)}")
    return pair


def _sliced_pairs(side: Side, whole: Tensor, axis: int, parts: dict[int, Tensor]) -> Iterator[Pair]:
    start = 0
    for number, (index, part) in enumerate(parts.items(), start=1):
        pair = pair_of(side, index, part, _slice(whole, axis, start, part.shape), "fusion")
        pair.explain(f"B stores it as part {number} of {len(parts)} in {whole.name}")
        start += part.shape[axis]
        yield pair
