"""Decides which matrices and updates to measure."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from msgspec import structs

from tfdebug.analyzers.commands.spectrum.matrix import Matrix, as_matrix, matrix_shape
from tfdebug.analyzers.commands.spectrum.report import MatrixStats, Spectrum, UpdateStats
from tfdebug.analyzers.commands.spectrum.tasks import Decompose, Job, Multiply
from tfdebug.analyzers.model.adapters import find_pairs, ranks_of, scale_of
from tfdebug.analyzers.model.anatomy import Anatomy
from tfdebug.analyzers.model.experts import is_expert_stack
from tfdebug.analyzers.model.matching import match_names
from tfdebug.analyzers.model.roles import ADAPTER_FACTORS, MATRICES, Role, leaf_of
from tfdebug.loaders.tensors import views
from tfdebug.loaders.tensors.reader import Reader
from tfdebug.loaders.tensors.tensor import Tensor

Row = TypeVar("Row", bound=Spectrum)

_UNDECODED = "its quantized codes are not decoded"
_TOO_LARGE = "it does not fit in --memory even as an estimate"
_MOST_STACKED = 2**14


@dataclass
class Plan:
    anatomy: Anatomy
    limit: int
    """On working memory, in bytes."""
    rows: list[Spectrum] = field(default_factory=list)
    jobs: dict[int, Job] = field(default_factory=dict)
    """By the place of its row. A row without one is unread."""
    sources: dict[str, list[Tensor]] = field(default_factory=dict)
    """For a row's name, the model's tensors behind it."""
    unpaired: list[str] = field(default_factory=list)
    """What has no counterpart of its shape in the base."""

    def add_matrices(self, selected: Sequence[int], base: Sequence[Tensor] | None, *, traps: bool) -> None:
        counterparts = _counterparts(self.anatomy.tensors, base or ())
        for index in selected:
            tensor, group = self.anatomy.tensors[index], self.anatomy.group_of(index)
            is_codes = group.role is Role.QUANTIZED and "zero" not in leaf_of(tensor.name)
            if not (group.role in MATRICES or is_codes) or not tensor.count or len(tensor.shape) < 2:
                continue
            is_stack = is_expert_stack(group, tensor) and len(tensor.shape) == 3 and tensor.shape[0] <= _MOST_STACKED
            shape = matrix_shape(tensor, is_stack=is_stack)
            if (min(shape) < 2 and not is_codes) or _is_no_weight(tensor):
                continue
            self.sources[tensor.name] = [tensor]
            reason = _UNDECODED if is_codes else _why_not(tensor)
            before = counterparts.get(index)
            if base is not None and not (before := before if before and before.shape == tensor.shape else None):
                self.unpaired.append(tensor.name)
            for expert in range(tensor.shape[0]) if is_stack and not reason else [None]:
                place = self._place(index, tensor.name, group.pattern, shape, expert)
                if stats := self._row(MatrixStats(**place, unread=reason)):
                    self._schedule(Decompose(stats, Matrix(as_matrix(tensor, shape, expert)), traps=traps))
                if before and (update := self._row(UpdateStats(**place, unread=reason or _why_not(before)))):
                    self._schedule(Decompose(update, Matrix(*(as_matrix(t, shape, expert) for t in (tensor, before)))))

    def add_adapters(self, selected: Sequence[int], base: Sequence[Tensor] | None, reader: Reader) -> None:
        adapted = list(self._adapted(set(selected), reader))
        targets = [structs.replace(job.left, name=f"{job.stats.name}.weight", shape=job.stats.shape) for job in adapted]
        counterparts = _counterparts(targets, base or ())
        for index, job in enumerate(adapted):
            before = counterparts.get(index)
            if before and before.count == targets[index].count and not _why_not(before):
                shape = matrix_shape(before, is_stack=False)
                job = structs.replace(job, base=Matrix(as_matrix(before, shape, None)))
            elif base is not None:
                self.unpaired.append(job.stats.name)
            if self._row(job.stats):
                self._schedule(job)

    def _adapted(self, selected: set[int], reader: Reader) -> Iterator[Multiply]:
        anatomy = self.anatomy
        for component in anatomy.components:
            for pair in find_pairs(anatomy, component):
                if not (indices := [i for i in (pair.b, pair.a) if i is not None]) or selected.isdisjoint(indices):
                    continue
                factors = self.sources[pair.module] = [anatomy.tensors[index] for index in indices]
                left, right, ranks = factors[0], factors[-1], list(ranks_of(anatomy, pair))
                if ranks == [0, 0]:
                    continue  # training pruned it
                reason = _why_not(left) or _why_not(right)
                if not reason and len(ranks) == 2 and "lora_embedding" in left.name:
                    left, right = views.transposed(right), views.transposed(left)
                fits = len(ranks) == 2 and 0 < left.count == left.shape[0] * right.shape[0] and right.count
                shape = (left.shape[0], right.count // right.shape[0]) if fits else (0, 0)
                pattern = anatomy.group_of(indices[0]).pattern
                pattern = pattern[: pattern.lower().rindex("lora")].rstrip("._")
                stats = UpdateStats(
                    **self._place(indices[0], pair.module, pattern, shape),
                    lora_rank=ranks[0] if fits else None,
                    unread=reason or (None if fits else "its LoRA factors do not fit each other"),
                )
                scale = 1.0 if stats.unread else scale_of(anatomy, component, pair.module, ranks[0], reader)
                yield Multiply(stats, left, right, scale)

    def _place(
        self, index: int, name: str, pattern: str, shape: tuple[int, int], expert: int | None = None
    ) -> dict[str, Any]:
        """The fields that say which matrix a row is about."""
        role, block = self.anatomy.group_of(index).role, self.anatomy.block_of(index)
        role = Role.MATRIX if role in ADAPTER_FACTORS else role
        return {"name": name, "expert": expert, "shape": shape, "role": role, "group": pattern, "block": block}

    def _row(self, stats: Row) -> Row | None:
        """Adds the row, and returns it if it can be measured."""
        self.rows.append(stats)
        return None if stats.unread else stats

    def _schedule(self, job: Job) -> None:
        """For the latest row."""
        if fitting := next((each for each in job.variants() if each.working_bytes <= self.limit), None):
            self.jobs[len(self.rows) - 1] = fitting
        else:
            job.stats.unread = _TOO_LARGE


def _is_no_weight(tensor: Tensor) -> bool:
    """A causal mask, or the biases of a stack of experts."""
    return leaf_of(tensor.name).endswith("bias")


def _why_not(tensor: Tensor) -> str | None:
    return tensor.unreadable or (
        None if tensor.dtype.kind == "float" else f"it is {tensor.dtype.name}, not a real float"
    )


def _counterparts(tensors: Sequence[Tensor], base: Sequence[Tensor]) -> dict[int, Tensor]:
    """A pair that only llama.cpp's names make is left out, since its converter reorders rows."""
    pairs = match_names(tensors, base).pairs if base else {}
    return {index: base[other] for index, (other, how) in pairs.items() if how != "rename"}
