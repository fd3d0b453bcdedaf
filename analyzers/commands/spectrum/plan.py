"""Decides which matrices and updates to measure."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tfdebug.analyzers.commands.spectrum.matrix import Matrix, as_matrix, matrix_shape
from tfdebug.analyzers.commands.spectrum.report import MatrixStats, Spectrum, UpdateStats
from tfdebug.analyzers.commands.spectrum.tasks import AdapterTask, DoraTask, Job, MatrixTask
from tfdebug.analyzers.model.adapter_placement import Placed, Placement, block_of, place_updates
from tfdebug.analyzers.model.adapter_targets import BaseModel
from tfdebug.analyzers.model.adapter_updates import Update, alpha_assumption, find_updates
from tfdebug.analyzers.model.anatomy import Anatomy
from tfdebug.analyzers.model.experts import is_expert_stack
from tfdebug.analyzers.model.matching import match_names
from tfdebug.analyzers.model.roles import ADAPTER_FACTORS, MATRICES, Role, leaf_of
from tfdebug.loaders.tensors.tensor import Tensor

_UNDECODED = "its quantized codes are not decoded"
_TOO_LARGE = "it does not fit in --memory even as an estimate"
_DORA_ALONE = "DoRA also rescales its weights, which is measured only against a --base that has them"
_MAX_STACKED_EXPERTS = 2**14
_LYCORIS_FACTOR = re.compile(r"\.(hada|lokr|oft)_")
_LYCORIS_METHODS = {"hada": "LoHa", "lokr": "LoKr", "oft": "OFT"}


@dataclass
class Plan:
    """The report's rows, and the job that fills in each."""

    anatomy: Anatomy
    limit: int
    """The limit on working memory, in bytes."""
    rows: list[Spectrum] = field(default_factory=list)
    jobs: dict[int, Job] = field(default_factory=dict)
    """The jobs, by the index of their row. A row without one is unread."""
    sources: dict[str, list[Tensor]] = field(default_factory=dict)
    """For a row's name, the model's tensors behind it."""
    unpaired: list[str] = field(default_factory=list)
    """The names of the weights that have no counterpart of their shape in the base."""
    caveats: dict[str, list[str]] = field(default_factory=dict)
    """Each reason for which a LoRA's B·A is not its whole update, with the modules that it applies to."""
    assumption: str | None = None
    """What had to be assumed to scale a LoRA's update."""
    other_method: str | None = None
    """The method of an adapter whose selected tensors are not all a LoRA's, such as `LoHa`."""

    def add_matrices(self, selected: Sequence[int], base: Sequence[Tensor] | None, *, traps: bool) -> None:
        """Adds a row for each selected matrix or expert, and one for its update if the base has a counterpart."""
        counterparts = _counterparts(self.anatomy.tensors, base or ())
        for index in selected:
            tensor = self.anatomy.tensors[index]
            group = self.anatomy.group_of(index)
            is_codes = group.role is Role.QUANTIZED and "zero" not in leaf_of(tensor.name)
            if not (group.role in MATRICES or is_codes) or not tensor.count or len(tensor.shape) < 2:
                continue
            is_stack = is_expert_stack(group, tensor) or self.anatomy.layer_axes.get(group.pattern) == 0
            is_stack &= len(tensor.shape) == 3 and tensor.shape[0] <= _MAX_STACKED_EXPERTS
            shape = matrix_shape(tensor, is_stack=is_stack)
            if (min(shape) < 2 and not is_codes) or _is_bias(tensor):
                continue
            self.sources[tensor.name] = [tensor]
            reason = _UNDECODED if is_codes else _why_unmeasurable(tensor)
            before = counterparts.get(index)
            if before and before.shape != tensor.shape:
                before = None
            if base is not None and not before:
                self.unpaired.append(tensor.name)
            experts = range(tensor.shape[0]) if is_stack and not reason else [None]
            for expert in experts:
                fields = self._identifying_fields(index, tensor.name, group.pattern, shape, expert)
                stats = MatrixStats(**fields, unread=reason)
                self.rows.append(stats)
                if not stats.unread:
                    self._schedule(MatrixTask(stats, Matrix(as_matrix(tensor, shape, expert)), traps=traps))
                if before:
                    update = UpdateStats(**fields, unread=reason or _why_unmeasurable(before))
                    self.rows.append(update)
                    if not update.unread:
                        difference = Matrix(as_matrix(tensor, shape, expert), as_matrix(before, shape, expert))
                        self._schedule(MatrixTask(update, difference))

    def add_adapters(self, selected: Sequence[int], base: Anatomy | None, metadata: Mapping[str, str]) -> None:
        """Adds a row for the update of each LoRA module with a selected factor, or for each of its experts."""
        chosen = set(selected)
        factors = (_LYCORIS_FACTOR.search(self.anatomy.tensors[index].name) for index in selected)
        self.other_method = next((_LYCORIS_METHODS[found[1]] for found in factors if found), None)
        for component in self.anatomy.components:
            updates = find_updates(self.anatomy, component, metadata)
            if not updates and (method := component.config.get("peft_type")) not in (None, "LORA"):
                self.other_method = self.other_method or str(method)
            updates = [each for each in updates if each.stacked or each.why_unknown]  # training pruned the others
            self.assumption = self.assumption or alpha_assumption(updates)
            placed = [Placed(update, []) for update in updates]
            if base and updates:
                placed = place_updates(updates, component, BaseModel(base))
            for each in placed:
                if not chosen.isdisjoint(each.update.pair.indices):
                    self._add_adapter(each, base)

    def _add_adapter(self, placed: Placed, base: Anatomy | None) -> None:
        update = placed.update
        self.sources[update.module] = [self.anatomy.tensors[index] for index in reversed(update.pair.indices)]
        if update.stacked is None or (update.experts or 0) > _MAX_STACKED_EXPERTS:
            self._add_update_row(update, None).unread = update.why_unknown or "it has too many experts"
            return
        blocks: dict[int | None, list[tuple[Placement, Tensor]]] = {}
        for each in placed.placements:
            if base and not _why_unmeasurable(weight := base.tensors[each.weight]):
                block = block_of(weight, each.layer, each.origin, each.product.shape)
                blocks.setdefault(each.expert, []).append((each, block))
        if base and not blocks:
            self.unpaired.append(update.module)
        is_whole_dora = update.stacked.magnitude is not None and bool(blocks) and not (update.doubt or placed.doubt)
        caveat = _DORA_ALONE if update.stacked.magnitude and not is_whole_dora else None
        if caveat := update.doubt or caveat:
            self.caveats.setdefault(caveat, []).append(update.module)
        for expert in range(update.experts) if update.experts else [None]:
            stats, own = self._add_update_row(update, expert), blocks.get(expert, [])
            if is_whole_dora:
                ((placement, block),) = own
                self._schedule(DoraTask(MatrixTask(stats, Matrix(block, block)), placement.product))
            else:
                self._schedule(AdapterTask(stats, update.product(expert or 0), [Matrix(block) for _, block in own]))

    def _add_update_row(self, update: Update, expert: int | None) -> UpdateStats:
        index = update.pair.indices[-1]
        pattern = self.anatomy.group_of(index).pattern
        pattern = pattern[: pattern.lower().rindex("lora")].rstrip("._")
        shape = update.product().shape if update.stacked else (0, 0)
        stats = UpdateStats(
            **self._identifying_fields(index, update.module, pattern, shape, expert), lora_rank=update.rank or None
        )
        self.rows.append(stats)
        return stats

    def _identifying_fields(
        self, index: int, name: str, pattern: str, shape: tuple[int, int], expert: int | None = None
    ) -> dict[str, Any]:
        """Returns the fields that say which matrix a row is about."""
        block = self.anatomy.block_of(index)
        if pattern in self.anatomy.layer_axes:
            block = expert
        role = self.anatomy.group_of(index).role
        role = Role.MATRIX if role in ADAPTER_FACTORS else role
        return {"name": name, "expert": expert, "shape": shape, "role": role, "group": pattern, "block": block}

    def _schedule(self, job: Job) -> None:
        """Gives the latest row the best variant of its job that fits the limit, or marks it unread."""
        if fitting := next((each for each in job.variants() if each.working_bytes <= self.limit), None):
            self.jobs[len(self.rows) - 1] = fitting
        else:
            job.stats.unread = _TOO_LARGE


def _is_bias(tensor: Tensor) -> bool:
    """Whether a matrix is named as a bias: a causal mask, or the biases of a stack of experts."""
    return leaf_of(tensor.name).endswith("bias")


def _why_unmeasurable(tensor: Tensor) -> str | None:
    """Returns why a tensor cannot be measured, or None."""
    if tensor.unreadable:
        return tensor.unreadable
    return None if tensor.dtype.kind == "float" else f"it is {tensor.dtype.name}, not a real float"


def _counterparts(tensors: Sequence[Tensor], base: Sequence[Tensor]) -> dict[int, Tensor]:
    """Returns each tensor's counterpart in the base, by index.

    A pair that only llama.cpp's names make is left out, since its converter reorders rows.
    """
    pairs = match_names(tensors, base).pairs if base else {}
    return {index: base[other] for index, (other, how) in pairs.items() if how != "rename"}
