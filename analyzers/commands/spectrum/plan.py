"""Decides which matrices and updates to measure."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from msgspec import structs

from tfdebug.analyzers.commands.spectrum.matrix import Matrix, as_matrix, matrix_shape
from tfdebug.analyzers.commands.spectrum.report import MatrixStats, Spectrum, UpdateStats
from tfdebug.analyzers.commands.spectrum.tasks import AdapterTask, Job, MatrixTask
from tfdebug.analyzers.model.adapters import Strengths, find_pairs, left_and_right, ranks_of
from tfdebug.analyzers.model.anatomy import Anatomy
from tfdebug.analyzers.model.experts import is_expert_stack
from tfdebug.analyzers.model.matching import match_names
from tfdebug.analyzers.model.roles import ADAPTER_FACTORS, MATRICES, Role, leaf_of
from tfdebug.loaders.tensors.reader import Reader
from tfdebug.loaders.tensors.tensor import Tensor

_UNDECODED = "its quantized codes are not decoded"
_TOO_LARGE = "it does not fit in --memory even as an estimate"
_MAX_STACKED_EXPERTS = 2**14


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

    def add_matrices(self, selected: Sequence[int], base: Sequence[Tensor] | None, *, traps: bool) -> None:
        """Adds a row for each selected matrix or expert, and one for its update if the base has a counterpart."""
        counterparts = _counterparts(self.anatomy.tensors, base or ())
        for index in selected:
            tensor = self.anatomy.tensors[index]
            group = self.anatomy.group_of(index)
            is_codes = group.role is Role.QUANTIZED and "zero" not in leaf_of(tensor.name)
            if not (group.role in MATRICES or is_codes) or not tensor.count or len(tensor.shape) < 2:
                continue
            is_stack = (
                is_expert_stack(group, tensor) and len(tensor.shape) == 3 and tensor.shape[0] <= _MAX_STACKED_EXPERTS
            )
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

    def add_adapters(
        self, selected: Sequence[int], base: Sequence[Tensor] | None, metadata: Mapping[str, str], reader: Reader
    ) -> None:
        """Adds a row for the update of each selected LoRA module."""
        adapted = list(self._adapter_jobs(set(selected), metadata, reader))
        targets = [structs.replace(job.left, name=f"{job.stats.name}.weight", shape=job.stats.shape) for job in adapted]
        counterparts = _counterparts(targets, base or ())
        for index, job in enumerate(adapted):
            before = counterparts.get(index)
            if before and before.count == targets[index].count and not _why_unmeasurable(before):
                shape = matrix_shape(before, is_stack=False)
                job = structs.replace(job, base=Matrix(as_matrix(before, shape, None)))
            elif base is not None:
                self.unpaired.append(job.stats.name)
            self.rows.append(job.stats)
            if not job.stats.unread:
                self._schedule(job)

    def _adapter_jobs(self, selected: set[int], metadata: Mapping[str, str], reader: Reader) -> Iterator[AdapterTask]:
        """Yields a job for each LoRA module with a selected factor. One that cannot be measured is marked unread."""
        anatomy = self.anatomy
        for component in anatomy.components:
            strengths = Strengths(anatomy, component, metadata)
            for pair in find_pairs(anatomy, component):
                indices = [index for index in (pair.b, pair.a) if index is not None]
                if selected.isdisjoint(indices):
                    continue
                factors = self.sources[pair.module] = [anatomy.tensors[index] for index in indices]
                left, right = factors[0], factors[-1]
                ranks = list(ranks_of(anatomy, pair))
                if ranks == [0, 0]:
                    continue  # training pruned it
                reason = _why_unmeasurable(left) or _why_unmeasurable(right)
                if not reason and len(ranks) == 2:
                    left, right = left_and_right(right, left)
                fits = len(ranks) == 2 and 0 < left.count == left.shape[0] * right.shape[0] and right.count
                shape = (left.shape[0], right.count // right.shape[0]) if fits else (0, 0)
                pattern = anatomy.group_of(indices[0]).pattern
                pattern = pattern[: pattern.lower().rindex("lora")].rstrip("._")
                stats = UpdateStats(
                    **self._identifying_fields(indices[0], pair.module, pattern, shape),
                    lora_rank=ranks[0] if fits else None,
                    unread=reason or (None if fits else "its LoRA factors do not fit each other"),
                )
                scale = 1.0 if stats.unread else strengths.scale(pair.module, ranks[0], reader)
                yield AdapterTask(stats, left, right, scale)

    def _identifying_fields(
        self, index: int, name: str, pattern: str, shape: tuple[int, int], expert: int | None = None
    ) -> dict[str, Any]:
        """Returns the fields that say which matrix a row is about."""
        block = self.anatomy.block_of(index)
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
