"""Works out what each weight of B should be, if B is A with an adapter merged in."""

import re
from collections.abc import Iterator
from itertools import product as grid

from msgspec import Struct, structs

from tfdebug.analyzers.commands.compare.merge_fit import MeasureFit, TokenRows
from tfdebug.analyzers.commands.compare.pairs import ComparedModel, Comparison, Merge, Pair
from tfdebug.analyzers.compute.measure.equality import same_values
from tfdebug.analyzers.model.adapter_absences import Absences
from tfdebug.analyzers.model.adapter_placement import Placed, Placement, block_of, place_updates
from tfdebug.analyzers.model.adapter_targets import BaseModel, find_targets
from tfdebug.analyzers.model.adapter_updates import Product, Update, as_matrix
from tfdebug.analyzers.model.adapters import bare_module, ends_with_any
from tfdebug.analyzers.model.matching import match_names
from tfdebug.analyzers.model.roles import names_a_task_head, sibling
from tfdebug.loaders.tensors.tensor import Tensor

_TOKEN_ROWS = re.compile(r"(.+?)(?:\.token_adapter)?\.trainable_tokens_delta(?:\.[^.]+)?")
_SAVING_WRAPPER = re.compile(r"\.(?:token_adapter|modules_to_save(?:\.(?!weight$|bias$)[^.]+)?)(?=\.)")
_UNUSED_COPY = ".original_module."


class Expectation(Struct):
    """All that an adapter does to one weight."""

    pair: Pair
    saved: Tensor | None = None
    """The adapter's own copy, which replaces A's."""
    placements: list[Placement] = []
    biases: list[tuple[Tensor, Product]] = []
    tokens: TokenRows | None = None
    doubt: str | None = None
    """Why B may differ from this after a right merge, if so."""
    is_misshapen: bool = False
    """Whether something that the adapter holds for this weight does not fit it."""

    def tasks(self, passed_through: float) -> list[MeasureFit]:
        """Returns a task for each block of the weight; none if the shapes do not fit."""
        pair = self.pair
        before, after = pair.operands if pair.operands and pair.relation != "resized" else (pair.a, pair.b)
        start = self.saved or before
        if self.is_misshapen or not (start and after and _may_grow_into(start, after)):
            return []
        before = before if before and _may_grow_into(before, start) else start
        if self.placements and (self.placements[0].layer is not None or start.count == after.count):
            return list(self._blocks(before, start, after, passed_through))
        if self.placements:
            return []
        views = {id(each): as_matrix(each, each.shape[0] if each.shape else 1) for each in (before, start, after)}
        before, start, after = (views[id(each)] for each in (before, start, after))
        return [MeasureFit(before, start, after, passed_through, biases=self.biases, tokens=self.tokens)]

    def _blocks(self, before: Tensor, start: Tensor, after: Tensor, passed_through: float) -> Iterator[MeasureFit]:
        """Yields a task for each block, also for the experts of a stack that must stay as they were."""
        shape = self.placements[0].product.shape
        products: dict[tuple[int | None, tuple[int, int]], list[Product]] = {}
        if self.placements[0].layer is not None:
            layers, rows, columns = after.shape
            corners = grid(range(layers), range(0, rows, shape[0]), range(0, columns, shape[1]))
            products = {(layer, (row, column)): [] for layer, row, column in corners}
        for each in self.placements:
            products.setdefault((each.layer, each.origin), []).append(each.product)
        for (layer, origin), here in products.items():
            first, last = (block_of(tensor, layer, origin, shape) for tensor in (start, after))
            old = first if before is start or before.shape != start.shape else block_of(before, layer, origin, shape)
            yield MeasureFit(old, first, last, passed_through, here, tokens=self.tokens)


def _may_grow_into(small: Tensor, large: Tensor) -> bool:
    """Whether two tensors have one shape, but for rows that a table gained with new tokens."""
    is_alike = len(small.shape) == len(large.shape) and small.shape[1:] == large.shape[1:]
    return is_alike and small.shape[:1] <= large.shape[:1] and small.count > 0


class MergePlan:
    """What an adapter does to each compared weight, and what of the adapter found no weight."""

    def __init__(self, adapter: ComparedModel, comparison: Comparison) -> None:
        self.expectations: dict[str, Expectation] = {}
        self.unplaced: list[Merge] = []
        self._adapter, self._component = adapter.anatomy, adapter.anatomy.components[0]
        self._a, self._b, pairs = comparison.a.anatomy, comparison.b.anatomy, comparison.pairs
        self._by_a = {pair.a.name: pair for pair in pairs if pair.a}
        ties_first = sorted(pairs, key=lambda pair: pair.matched_by != "tie")  # a tie repeats another pair's tensor
        self._by_b = {pair.b.name: pair for pair in ties_first if pair.b}
        self._has_other_layout = any(pair.matched_by == "fusion" or pair.a is None for pair in pairs)
        self._is_selection = comparison.options.is_filtered or comparison.options.tensor is not None
        self._workspace = comparison.pool.workspace

    def add(self, updates: list[Update]) -> None:
        """Adds the adapter's updates, and then each of its other tensors."""
        used = {tensor.name for update in updates for tensor in update.extras.values()}
        used |= {self._adapter.tensors[index].name for update in updates for index in update.pair.indices}
        unknown = {update.module for update in updates if update.why_unknown}
        rest = [
            each
            for each in self._adapter.tensors
            if each.name not in used
            and _UNUSED_COPY not in each.name
            and each.name.partition(".lora_")[0] not in unknown
        ]
        tokens = {found[1]: each for each in rest if (found := _TOKEN_ROWS.fullmatch(each.name))}
        self._add_saved([each for each in rest if each.count and not _TOKEN_ROWS.fullmatch(each.name)])
        base = self._base_with_saved_shapes()
        placed = place_updates(updates, self._component, base)
        absences = Absences(self._component, base, [each.update.module for each in placed if each.weights])
        for each in placed:
            self._add_update(each, base, absences)
        targets = find_targets(self._component, dict.fromkeys(tokens, ()), base)
        for module, values in tokens.items():
            table = self._a.tensors[targets[module].weights[0]] if module in targets else None
            self._add_tokens(module, values, table)
        self._doubt_ties()

    def _expect(self, pair: Pair) -> Expectation:
        return self.expectations.setdefault(pair.name, Expectation(pair))

    def _leave(self, name: str, why: str) -> None:
        self.unplaced.append(Merge(name, outcome="not checked", why=why))

    def _add_saved(self, tensors: list[Tensor]) -> None:
        """Adds the weights that the adapter saves whole: `modules_to_save`, trained biases and resized tables."""
        by_name = {bare_module(_SAVING_WRAPPER.sub("", each.name) + "."): each for each in tensors}
        saved = [structs.replace(each, name=name.removesuffix(".")) for name, each in by_name.items()]
        matched = match_names(saved, self._b.tensors).pairs
        stored = [saved[index] for index in matched]
        stored += (side.tensors[index] for side in (self._a, self._b) for index in side.token_tables)
        for index, tensor in enumerate(saved):
            if tensor.unreadable:
                self._leave(tensor.name, tensor.unreadable)
            elif index in matched:
                if pair := self._by_b.get(self._b.tensors[matched[index][0]].name):
                    self._expect(pair).saved = tensor
            elif self._is_among(tensor, stored):
                continue  # it is tied to another, and B need not store it twice
            elif names_a_task_head(tensor.name.lower()) and tensor.name.endswith((".weight", ".bias")):
                self.unplaced.append(Merge(tensor.name, outcome="not saved"))
            else:
                kind = self._component.config.get("peft_type")
                is_lora = kind in (None, "LORA", "ADALORA")
                self._leave(tensor.name, f"the update of {'such a tensor' if is_lora else kind} is not computed")

    def _is_among(self, tensor: Tensor, others: list[Tensor]) -> bool:
        alike = (each for each in others if each.shape == tensor.shape and not each.unreadable)
        return any(same_values(each, tensor, self._workspace) for each in alike)

    def _base_with_saved_shapes(self) -> BaseModel:
        """Returns A as it was trained: with the size of each table that the adapter saved after resizing it."""
        base = BaseModel(self._a)
        shapes = {name: each.saved.shape for name, each in self.expectations.items() if each.saved}
        base.shapes |= {self._a.index_of[name]: shape for name, shape in shapes.items() if name in self._a.index_of}
        return base

    def _add_update(self, placed: Placed, base: BaseModel, absences: Absences) -> None:
        update = placed.update
        if not update.stacked and not update.why_unknown:
            return  # training pruned it
        if not placed.weights:
            absence = absences.explain(update.module, update.shape)
            why = update.why_unknown or absence.why_unknown
            if why or not absence.cause:
                self._leave(update.module, why or "A lacks the layer that it adapts")
            else:
                self.unplaced.append(Merge(f"{update.module}.weight"))
            return
        if update.why_unknown or (not placed.placements and len(placed.weights) > 1):
            self._leave(update.module, update.why_unknown or "the base stores its weights in another layout")
            return
        for each in placed.placements:
            if expectation := self._expect_in_a(self._a.tensors[each.weight].name, update.module):
                expectation.doubt = expectation.doubt or update.doubt or placed.doubt
                expectation.placements.append(each)
        name = self._a.tensors[placed.weights[0]].name
        if not placed.placements and (expectation := self._expect_in_a(name, update.module)):
            expectation.is_misshapen = True
        if bias := update.extras.get("bias"):
            name = sibling(name, "bias")
            if name not in self._a.index_of or self._a.tensors[self._a.index_of[name]].shape != bias.shape:
                self._leave(bias.name, "the adapter has a bias, but the base layer has none")
            elif expectation := self._expect_in_a(name, update.module):
                expectation.biases.append((bias, update.product()))

    def _expect_in_a(self, name: str, module: str) -> Expectation | None:
        """Returns what is expected of a weight of A; None if it is not selected, or cannot be checked."""
        pair = self._by_a.get(name)
        if pair and pair.matched_by != "fusion" and (pair.b or not self._has_other_layout):
            return self._expect(pair)
        if pair or (self._has_other_layout and not self._is_selection):
            self._leave(module, "B does not store its weight as A does")
        return None

    def _add_tokens(self, module: str, values: Tensor, table: Tensor | None) -> None:
        config = self._component.config
        indices = config.get("trainable_token_indices") or config.get("token_indices")
        if isinstance(indices, dict):
            indices = next((own for name, own in indices.items() if ends_with_any(module, [name])), None)
        is_list = isinstance(indices, list) and all(type(index) is int for index in indices)
        if values.unreadable or table is None:
            self._leave(
                values.name, values.unreadable or "the base has no embedding for the adapter's trainable tokens"
            )
        elif not (isinstance(indices, list) and is_list and values.shape == (len(indices), *table.shape[1:])):
            self._leave(values.name, "the config does not say which tokens its rows are for")
        elif expectation := self._expect_in_a(table.name, module):
            expectation.tokens = TokenRows(indices, values)
            expectation.is_misshapen |= max(indices, default=0) >= (expectation.pair.b or table).shape[0]

    def _doubt_ties(self) -> None:
        """Marks a token table and its tied head that the adapter changes in several ways, which merges treat apart."""
        names = {self._a.tensors[index].name for index in self._a.token_tables + self._a.heads}
        changed = [each for name, each in self.expectations.items() if name in names]
        is_tied = not self._a.heads or self._a.components[0].config.get("tie_word_embeddings")
        if is_tied and sum(len(each.placements) + bool(each.tokens) for each in changed) > 1:
            for each in changed:
                each.doubt = each.doubt or "the adapter changes both a token embedding and the head that is tied to it"
