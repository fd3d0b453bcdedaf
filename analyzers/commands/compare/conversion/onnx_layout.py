"""Lays a source's tensors out as an ONNX graph takes them.

The graph says whether it takes a matrix as [inputs, outputs]. The source does not say how it stores one, so for a
square matrix the oblong ones in its stack decide.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from msgspec import structs

from tfdebug.analyzers.commands.compare.conversion import conventions
from tfdebug.analyzers.commands.compare.layouts import resembles
from tfdebug.analyzers.commands.compare.pairs import ComparedModel, Conversion, Pair
from tfdebug.analyzers.compute.tasks import Workspace
from tfdebug.analyzers.core.wording import counted
from tfdebug.analyzers.model.matching import Matching
from tfdebug.analyzers.model.roles import LEARNED, RUNNING_STATS, Role
from tfdebug.loaders.formats.onnx.graph import read_graph
from tfdebug.loaders.formats.onnx.quantization import QuantizedGraph
from tfdebug.loaders.formats.onnx.weights import ConstantUses
from tfdebug.loaders.tensors import views
from tfdebug.loaders.tensors.tensor import Tensor

_ALIKE_COSINE = 0.9
_UNUSED = re.compile(r"(.*\.)?pooler\..*")
"""Matches the weights that feed only an output that exports leave out."""
_NEVER_LEFT_OUT = LEARNED | RUNNING_STATS | {Role.QUANTIZED, Role.SCALE}


def _float_graphs(model: ComparedModel) -> Iterator[ConstantUses]:
    """Yields each of a model's graphs, as it was before any quantization."""
    for stored in model.checkpoint.files:
        if stored.format == "onnx":
            graph = QuantizedGraph(read_graph(stored.file))
            yield ConstantUses(graph.as_float(use.codes for use in graph.uses()))


class OnnxLayout:
    """A `Layout` for any model, since it follows the graph."""

    pairs_by_content = True

    def __init__(self, conversion: Conversion, workspace: Workspace) -> None:
        self.conversion, self._workspace = conversion, workspace
        self._inputs_first: dict[str, bool] = {}
        self._inputs_first_in_source: dict[str, bool] = {}
        self._aliases: dict[str, str] = {}
        if any(side.is_in("onnx") and side.checkpoint.is_damaged for side in conversion.sides):
            conversion.give_up("the ONNX file is damaged")
        elif conversion.target.anatomy.undecoded_codes:
            conversion.give_up("the quantized codes in the ONNX file are not decoded")
        else:
            for uses in _float_graphs(conversion.target):
                self._inputs_first |= uses.takes_inputs_first()
                self._aliases |= uses.aliases()
            for uses in _float_graphs(conversion.source):
                self._inputs_first_in_source |= uses.takes_inputs_first()

    def pair_parts(self, matching: Matching) -> list[Pair]:
        return self._stored_once(matching) + self._tied_head(matching) if self.conversion.is_known else []

    def _stored_once(self, matching: Matching) -> list[Pair]:
        """Pairs the source's tensors that the graph gets by copying an equal one."""
        conversion, pairs = self.conversion, []
        free, _ = conversion.ordered(*matching.free)
        source, target = conversion.source.anatomy, conversion.target.anatomy
        for index in list(free):
            tensor = source.tensors[index]
            if (other := target.index_of.get(self._aliases.get(tensor.name, ""))) is not None:
                copy = structs.replace(target.tensors[other], name=tensor.name)
                pairs.append(conversion.pair(index, tensor, other, copy, "tie"))
                pairs[-1].explain(f"equal to {target.tensors[other].name}, and stored once in the graph")
                del free[index]
        return pairs

    def _tied_head(self, matching: Matching) -> list[Pair]:
        """Pairs a head that is the source's embedding, transposed, where the source stores it once."""
        conversion = self.conversion
        in_source, free = conversion.ordered(*matching.free)
        source = conversion.source.anatomy
        for table in () if in_source.keys() & set(source.heads) else source.token_tables:
            embedding = source.tensors[table]
            for index in free:
                head = conversion.target.anatomy.tensors[index]
                if self._inputs_first.get(head.name) and self._is_transposed(embedding, head):
                    pair = conversion.pair(table, structs.replace(embedding, name=head.name), index, head, "tie")
                    pair.explain(f"tied to {embedding.name}, and stored once in the source")
                    del free[index]
                    return [pair]
        return []

    def apply_conventions(self, pairs: Sequence[Pair]) -> None:
        conversion = self.conversion
        if not conversion.is_known:
            return
        matrices: list[tuple[Pair, Tensor, Tensor]] = []
        for pair in pairs:
            source, target = conversion.ordered(pair.a, pair.b)
            if source and target:
                if len(source.shape) == 2 and source.count and not (source.unreadable or target.unreadable):
                    matrices.append((pair, source, target))
            elif source and (pair.group.role not in _NEVER_LEFT_OUT or _UNUSED.fullmatch(source.name)):
                pair.convention = conventions.LEFT_OUT
            elif target and (pair.group.role not in _NEVER_LEFT_OUT or self._is_computed(target)):
                pair.convention = conventions.COMPUTED
        if any(pair.group.role in RUNNING_STATS and not (pair.a and pair.b) for pair in pairs):
            conversion.not_checked.append("batch norms seem to be folded into the weights, which is not undone")
        stored_inputs_first: dict[str | None, set[bool]] = defaultdict(set)
        for pair, source, target in matrices:
            if source.shape != source.shape[::-1] and target.name in self._inputs_first:
                stored_inputs_first[pair.group.stack].add(
                    self._inputs_first[target.name] == (source.shape == target.shape)
                )
        for pair, source, target in matrices:
            if self._needs_transposing(source, target, stored_inputs_first[pair.group.stack]):
                conversion.apply(pair, conventions.TRANSPOSED, views.transposed(source))
        if nameless := sum(pair.matched_by in ("content", "similarity") for pair, _, _ in matrices):
            count = counted(nameless, "matrix", "matrices")
            conversion.not_checked.append(f"the graph does not name {count}, so a swap among them would not show")

    def _is_computed(self, constant: Tensor) -> bool:
        """Whether the exporter worked a constant out, such as a mask: no module's, and no linear layer's."""
        return "." not in constant.name and constant.name not in self._inputs_first

    def _needs_transposing(self, source: Tensor, target: Tensor, peers_inputs_first: set[bool]) -> bool:
        if source.shape != source.shape[::-1]:
            return target.shape == source.shape[::-1]
        if target.name in self._inputs_first and source.name in self._inputs_first_in_source:
            return self._inputs_first[target.name] != self._inputs_first_in_source[source.name]
        if target.name in self._inputs_first and len(peers_inputs_first) == 1 and source.name.endswith(".weight"):
            return self._inputs_first[target.name] not in peers_inputs_first
        return self._is_transposed(source, target) and not resembles(source, target, self._workspace, _ALIKE_COSINE)

    def _is_transposed(self, source: Tensor, target: Tensor) -> bool:
        if source.shape[::-1] != target.shape or source.unreadable or target.unreadable:
            return False
        return resembles(views.transposed(source), target, self._workspace, _ALIKE_COSINE)
