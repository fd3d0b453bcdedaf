"""Finds why tensors of a conversion differ from their source, by measuring each likely mistake."""

from collections import defaultdict
from collections.abc import Iterator

from tfdebug.analyzers.commands.compare.content_matching import similar_tensors
from tfdebug.analyzers.commands.compare.conversion import conventions
from tfdebug.analyzers.commands.compare.conversion.gguf_layout import has_a_source, is_converted
from tfdebug.analyzers.commands.compare.layouts import likely_rotaries
from tfdebug.analyzers.commands.compare.pairs import (
    LOST_COSINE,
    MOVED,
    SAME_VALUES,
    Comparison,
    Conversion,
    Fault,
    Pair,
)
from tfdebug.analyzers.commands.compare.quantization import FAR_WORSE
from tfdebug.analyzers.compute.measure.differences import measure_differences
from tfdebug.analyzers.core.wording import counted, listed, numbered, percent
from tfdebug.loaders.tensors import views
from tfdebug.loaders.tensors.tensor import Tensor

_ROUNDING = 2.0**-8
"""The relative error that any chain of casts between 16- and 32-bit floats stays under."""
_MAX_QUANTIZATION_ERROR = 0.7
"""The error up to which a tensor may be a quantized copy. One bit gives about 0.5, and rows out of place 1.4."""
_TRAINED_SHARE = 0.2
_TRAINED_COSINE = 0.9

_NAMES_REMEDY = "Correct the converter's name mapping, and convert again."
_SOURCE_REMEDY = "Check that the file was made from this source, and convert again."


def weight_faults(conversion: Conversion, comparison: Comparison) -> list[Fault]:
    """Returns the faults of the weights, those with a known cause first."""
    diagnosis = _Diagnosis(conversion, comparison)
    return [*diagnosis.wrong_layouts(), *diagnosis.misplaced(), *diagnosis.absent(), *diagnosis.unexplained()]


class _Diagnosis:
    """Each step takes the pairs that it explains out of `_open`."""

    def __init__(self, conversion: Conversion, comparison: Comparison) -> None:
        self._conversion, self._comparison, self._pairs = conversion, comparison, comparison.pairs
        self._open = {index: None for index, pair in enumerate(self._pairs) if self._is_suspect(index, pair)}

    def _is_suspect(self, index: int, pair: Pair) -> bool:
        if pair.relation in (*SAME_VALUES, "unread") or pair.is_left_out or pair.matched_by == "similarity":
            return False
        if pair.relation not in MOVED or pair.reordering or pair.is_rearranged or not self._has_same_shape(pair):
            return True
        return self._comparison.error(index) > _tolerance(pair)

    def wrong_layouts(self) -> Iterator[Fault]:
        """Yields a fault for each convention that is absent, wrongly applied, or applied where it does not belong."""
        found: dict[tuple[str, str], list[int]] = defaultdict(list)
        by_module: dict[str, tuple[str, str]] = {}
        for index in self._open:
            if mistake := self._mistake_in(self._pairs[index]):
                found[mistake].append(index)
                by_module[_module(self._pairs[index].name)] = mistake
        explained = {index for indices in found.values() for index in indices}
        for index in self._open.keys() - explained:  # a bias is too short to probe, and goes as its weight does
            if mistake := by_module.get(_module(self._pairs[index].name)):
                found[mistake].append(index)
        for (words, remedy), indices in found.items():
            pairs = self._close(indices)
            yield Fault(f"{words} {_tensors(pairs)}", remedy, pairs)

    def _mistake_in(self, pair: Pair) -> tuple[str, str] | None:
        """Returns the words for a wrong layout that turns the stored source into the target, and its remedy."""
        source, target = self._conversion.ordered(*(pair.stored or (pair.a, pair.b)))
        if source is None or target is None or source.count != target.count or not source.count:
            return None
        runtime = f"llama.cpp's {self._conversion.architecture}" if self._conversion.architecture else "the graph"
        if pair.convention and self._matches(pair, views.reshaped(source, target.shape), target):
            return (
                f"{pair.convention.name} is missing from",
                f"Convert again with {pair.convention.name}, which {runtime} expects.",
            )
        undo = f"Convert again without that step: {runtime} expects these tensors as the source stores them."
        if len(source.shape) == 1 and self._matches(pair, conventions.plus_one(source), target):
            return f"{conventions.PLUS_ONE.name} was wrongly applied to", undo
        if len(source.shape) != 2:
            return None
        if self._matches(pair, views.transposed(source), target):
            return f"{conventions.TRANSPOSED.name} was wrongly applied to", undo
        probed = (
            likely_rotaries(source, target, self._comparison.pool.workspace) if source.shape == target.shape else ()
        )
        for rotary in probed:
            if self._matches(pair, source, rotary.undo(target)):
                if pair.convention is not conventions.ROTARY:
                    return f"{conventions.ROTARY.name} was wrongly applied to", undo
                how = (
                    f"made for {counted(rotary.heads, 'head')} of {rotary.head_size}"
                    if rotary.interleaves
                    else "inverted"
                )
                remedy = (
                    "Convert again: queries are permuted by the number of heads, and keys by the number of key-value "
                    "heads."
                )
                return f"{conventions.ROTARY.name} is wrong ({how}) in", remedy
        return None

    def misplaced(self) -> Iterator[Fault]:
        """Yields a fault for the tensors that hold the values of others."""
        moves = self._moves()
        if not moves:
            return
        pairs = self._pairs
        holder, origin = next(iter(moves.items()))
        example = f"{_name(self._target(pairs[holder]))} holds the values of {_name(self._source(pairs[origin]))}"
        involved = {*moves, *moves.values()}
        are_mutual = all(moves.get(j, i) == i and self._target(pairs[j]) for i, j in moves.items())
        verb = "swapped" if are_mutual else "out of place"
        blocks = {(pairs[i].numbers[:1], pairs[j].numbers[:1]) for i, j in moves.items()}
        if all(own and other and own != other for own, other in blocks):
            numbers = sorted({number for both in blocks for (number,) in both})
            involved |= {i for i in self._open if pairs[i].numbers and pairs[i].numbers[0] in numbers}
            whole = sum(bool(pair.numbers) and pair.numbers[0] in numbers for pair in pairs)
            what = (
                numbered("block", numbers) if 2 * len(involved) > whole else f"tensors of {numbered('block', numbers)}"
            )
            found = self._close(sorted(involved))
        else:
            found = self._close(sorted(involved))
            what = _tensors(found)
        yield Fault(f"{what} are {verb}", _NAMES_REMEDY, found, example)

    def _moves(self) -> dict[int, int]:
        """Maps each pair whose target holds another pair's source, converted or as stored, to that other pair."""
        pairs, reader = self._pairs, self._comparison.pool.workspace.reader
        targets = {index: tensor for index in self._open if (tensor := self._target(pairs[index]))}
        converted = {index: tensor for index in self._open if (tensor := self._source(pairs[index]))}
        stored = {index: self._conversion.ordered(*both)[0] for index in self._open if (both := pairs[index].stored)}
        moves: dict[int, int] = {}
        for sources in (converted, stored):
            for origin, holder in similar_tensors(sources, targets, reader):
                loosest = max(pairs[origin], pairs[holder], key=_tolerance)
                if origin != holder and self._matches(loosest, sources[origin], targets[holder]):
                    moves.setdefault(holder, origin)
        return dict(sorted(moves.items()))

    def absent(self) -> Iterator[Fault]:
        """Yields a fault for the tensors that GGUF needs and lacks, and one for those that have no source."""
        conversion = self._conversion
        if conversion.format != "GGUF" or any(s.may_hide_tensors or s.checkpoint.part_of for s in conversion.sides):
            return
        alone = [
            (index, self._pairs[index]) for index in self._open if not (self._pairs[index].a and self._pairs[index].b)
        ]
        if lost := self._close([i for i, pair in alone if self._source(pair) and is_converted(pair.name)]):
            yield Fault(f"there is no counterpart of {_tensors(lost)}", _NAMES_REMEDY, lost)
        if extra := self._close([i for i, pair in alone if self._target(pair) and has_a_source(pair.name)]):
            yield Fault(f"there is no source for {_tensors(extra)}", _SOURCE_REMEDY, extra)

    def unexplained(self) -> Iterator[Fault]:
        """Yields faults for the rest. An ONNX exporter may fold weights, so there only a lost matrix counts."""
        comparison, is_gguf = self._comparison, self._conversion.format == "GGUF"
        is_sole_fault = len(self._open) == sum(self._is_suspect(*each) for each in enumerate(self._pairs))
        kinds: dict[str, list[int]] = defaultdict(list)
        for index in self._open:
            pair = self._pairs[index]
            if (
                pair.a is None
                or pair.b is None
                or not (is_gguf or (len(pair.a.shape) == 2 and self._has_same_shape(pair)))
            ):
                continue
            if not self._has_same_shape(pair):
                kinds["shape"].append(index)
            elif pair.reordering or pair.is_rearranged:
                kinds["order"].append(index)
            elif not comparison.cosine[index] >= LOST_COSINE:
                kinds["lost"].append(index)
            elif is_gguf and not pair.is_quantized:
                kinds["changed"].append(index)
        if list(kinds) == ["changed"] and is_sole_fault and self._seems_trained(kinds["changed"]):
            self._conversion.has_other_weights = True
            count = counted(len(kinds["changed"]), "tensor")
            yield Fault(f"{count} differ from the source, as if another checkpoint had been converted", _SOURCE_REMEDY)
            return
        for kind, indices in kinds.items():
            pairs, worst = self._close(indices), max(indices, key=comparison.error)
            source, target = self._conversion.ordered(pairs[0].a, pairs[0].b)
            assert source is not None and target is not None  # noqa: PT018
            words, example = {
                "shape": ("the shape is wrong in", f"{target.name} is {list(target.shape)}, not {list(source.shape)}"),
                "order": ("the values are in another order in", pairs[0].explanation),
                "lost": ("the values bear no resemblance to the source in", None),
                "changed": ("the values differ from the source in", f"by up to {percent(comparison.error(worst))}"),
            }[kind]
            yield Fault(f"{words} {_tensors(pairs)}", _SOURCE_REMEDY, pairs, example)

    def _seems_trained(self, indices: list[int]) -> bool:
        plain = sum(pair.operands is not None and not pair.is_quantized for pair in self._pairs)
        trained = [
            i for i in indices if self._comparison.seems_trained(i) and self._comparison.cosine[i] > _TRAINED_COSINE
        ]
        return len(trained) >= max(2, _TRAINED_SHARE * plain)

    def _matches(self, pair: Pair, source: Tensor, target: Tensor) -> bool:
        if source.shape != target.shape:
            return False
        return bool(measure_differences([(source, target)], self._comparison.pool).relative_l2[0] <= _tolerance(pair))

    def _close(self, indices: list[int]) -> list[Pair]:
        for index in indices:
            del self._open[index]
        return [self._pairs[index] for index in sorted(indices)]

    def _source(self, pair: Pair) -> Tensor | None:
        return self._conversion.ordered(pair.a, pair.b)[0]

    def _target(self, pair: Pair) -> Tensor | None:
        return self._conversion.ordered(pair.a, pair.b)[1]

    @staticmethod
    def _has_same_shape(pair: Pair) -> bool:
        return pair.a is not None and pair.b is not None and pair.a.shape == pair.b.shape


def _tolerance(pair: Pair) -> float:
    """Returns the relative error up to which the target counts as the source, rounded or quantized."""
    if not any(tensor and tensor.quantization for tensor in (pair.a, pair.b)):
        return _ROUNDING
    return min(FAR_WORSE * (pair.expected_error or 1), _MAX_QUANTIZATION_ERROR)


def _name(tensor: Tensor | None) -> str:
    return tensor.name if tensor else ""


def _module(name: str) -> str:
    return name.partition("[")[0].removesuffix(".weight").removesuffix(".bias")


def _tensors(pairs: list[Pair]) -> str:
    """Names a few tensors, or counts many and names their kinds."""
    if len(pairs) <= 2:
        return listed([pair.name for pair in pairs])
    kinds = dict.fromkeys(_module(pair.name).rpartition(".")[2] for pair in pairs)
    return f"{len(pairs):,} tensors ({listed(list(kinds))})"
