"""Decides which tensors of a checkpoint must be equal on which ranks, and measures how far apart they are."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from msgspec import Struct, field

from tfdebug.analyzers.commands.ranks.options import Layout
from tfdebug.analyzers.commands.ranks.report import Drift
from tfdebug.analyzers.compute.measure.differences import measure_differences
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core.statistics import median, median_low
from tfdebug.analyzers.model.anatomy import Anatomy
from tfdebug.analyzers.model.roles import (
    LEARNED,
    MATRICES,
    Role,
    may_name_a_parameter,
    names_a_sliced_norm,
    names_an_expert,
    names_an_unsliced_weight,
    names_local_state,
)
from tfdebug.loaders.tensors.placement import LocalShard
from tfdebug.loaders.tensors.tensor import Tensor
from tfdebug.loaders.training.per_rank import Part

_SAME_SLICE_CORRELATION = 0.5
"""The median correlation from which two ranks' matrices began as copies. Halves of a published model's give 0.01."""
_COPY_CORRELATION = 0.9
"""The correlation from which two norms or experts are taken for copies of one."""
_TABLE_COPY_CORRELATION = 0.99
"""The same for a table outside the blocks. Its halves share their mean row, and reach 0.94 in all-MiniLM-L6-v2."""
_PROBES = 9


class RankTensors(Struct, eq=False):
    """One rank's readable tensors, with the mean and the standard deviation of each."""

    part: Part
    tensors: dict[str, Tensor]
    moments: dict[str, tuple[float, float]]


class Replicas(Struct):
    """What comparing the ranks of one checkpoint found."""

    layout: Layout | None = None
    is_guessed: bool = False
    compared: set[str] = field(default_factory=set)
    drifts: dict[str, Drift] = field(default_factory=dict)


def compare_replicas(ranks: Sequence[RankTensors], layout: Layout | None, pool: Pool) -> Replicas:
    """Compares the tensors that ranks should hold copies of.

    Ranks at different steps differ anyway, and are not compared.
    """
    stages: dict[object, list[RankTensors]] = defaultdict(list)
    for each in ranks:
        if each.part.is_model and each.tensors:
            stages[each.part.stage, each.part.step].append(each)
    result = Replicas()
    for members in stages.values():
        if len(members) > 1:
            _Stage(members, result, pool).compare(layout)
    return result


class _Stage:
    """Compares the ranks of one pipeline stage at one step."""

    def __init__(self, members: list[RankTensors], result: Replicas, pool: Pool) -> None:
        self._members, self._result, self._pool = members, result, pool
        tensors = {name: tensor for each in members for name, tensor in each.tensors.items()}
        self._anatomy = anatomy = Anatomy(list(tensors.values()))
        self._roles = {
            tensor.name: role
            for index, tensor in enumerate(anatomy.tensors)
            if (role := anatomy.group_of(index).role) in LEARNED and not names_local_state(tensor.name)
        }

    def compare(self, layout: Layout | None) -> None:
        declared = {} if layout else {name: found for name in self._roles if (found := self._declared_copies(name))}
        work = [(name, sharing) for name, groups in declared.items() for sharing in groups if len(sharing) > 1]
        if not declared or len(declared) < len(self._roles):
            work += self._likely_copies([name for name in self._roles if name not in declared], layout)
        if declared:
            self._result.layout, self._result.is_guessed = _layout_of(declared, work), False
        self._measure(work)

    def _declared_copies(self, name: str) -> list[list[RankTensors]]:
        """Groups the ranks by the part of a DTensor that they hold. Returns nothing unless all are on one mesh."""
        by_part: dict[object, list[RankTensors]] = defaultdict(list)
        for each in (each for each in self._members if name in each.tensors):
            placement = shard.placement if isinstance(shard := each.tensors[name], LocalShard) else None
            if placement is None or math.prod(placement.mesh) < len(self._members):
                return []
            by_part[each if placement.is_partial else placement.pieces].append(each)
        return list(by_part.values())

    def _likely_copies(self, names: list[str], layout: Layout | None) -> list[tuple[str, list[RankTensors]]]:
        """Returns each of these tensors with the ranks that share it, by the layout that is given or else guessed."""
        slices = [self._members] if layout == "data" else self._slices()
        firsts = [each[0] for each in slices]
        unsliced = self._unsliced()
        is_guessed = layout is None and self._members[0].part.slice is None
        if layout is None:
            correlations = self._correlations(unsliced, *firsts[:2]) if is_guessed and len(firsts) > 1 else []
            has_copies = not is_guessed or (
                correlations and (max(correlations) == 1 or median_low(np.array(correlations)) > _COPY_CORRELATION)
            )
            if len(slices) == 1:
                layout = "data"
            elif has_copies:
                layout = "tensor"
            else:
                layout = "partitioned"
        self._result.layout, self._result.is_guessed = layout, is_guessed
        everywhere = {*unsliced, *self._evident_copies(firsts)} if layout == "tensor" else set()
        work = []
        for name in names:
            groups = [self._members] if name in everywhere else slices
            work += [(name, sharing) for group in groups for sharing in self._sharing(name, group)]
        return work

    def _slices(self) -> list[list[RankTensors]]:
        """Groups the ranks that hold the same slice: by the layout, or else by how alike some weights are."""
        if self._members[0].part.slice is not None:
            by_slice: dict[int | None, list[RankTensors]] = defaultdict(list)
            for each in self._members:
                by_slice[each.part.slice].append(each)
            return list(by_slice.values())
        names = [name for name in self._roles if not names_an_expert(name)]
        names = [name for name in names if self._roles[name] in MATRICES] or names
        probes = names[:: max(len(names) // _PROBES, 1)]
        slices: list[list[RankTensors]] = []
        for each in self._members:
            for known in slices:
                if (correlations := self._correlations(probes, known[0], each)) and median(
                    np.array(correlations)
                ) > _SAME_SLICE_CORRELATION:
                    known.append(each)
                    break
            else:
                slices.append([each])
        return slices

    def _unsliced(self) -> list[str]:
        """Returns what tensor parallelism copies to every rank: the norms over the model's width, and a few weights."""
        sizes = {tensor.name: tensor.count for tensor in self._anatomy.tensors}
        gains = [name for name, role in self._roles.items() if role is Role.NORM_GAIN and not names_a_sliced_norm(name)]
        widths = [size for size, _ in Counter(sizes[name] for name in gains).most_common(1)]
        norms = {name.removesuffix("weight") for name in gains if sizes[name] in widths}
        return [
            name
            for name in self._roles
            if (re.sub("(weight|bias)$", "", name) in norms or names_an_unsliced_weight(name))
            and not names_an_expert(name)
        ]

    def _evident_copies(self, firsts: list[RankTensors]) -> Iterator[str]:
        """Yields the tensors whose values show that every slice holds a copy of them.

        Slices are never equal, so a tensor whose peers are must be a copy. One without peers is judged by its own
        correlation.
        """
        if len(firsts) < 2:
            return
        for group in self._anatomy.groups:
            names = [self._anatomy.tensors[index].name for index in group.members]
            alike = [name for name in names if firsts[0].moments.get(name) == firsts[1].moments.get(name)]
            if 2 * len(alike) > len(names) and 2 * self._correlations(alike, *firsts[:2]).count(1) > len(names):
                yield from names
            elif len(names) == 1 and self._roles.get(names[0]) in MATRICES:
                yield from (
                    names[0] for each in self._correlations(names, *firsts[:2]) if each > _TABLE_COPY_CORRELATION
                )

    def _sharing(self, name: str, group: list[RankTensors]) -> Iterator[list[RankTensors]]:
        """Yields each set of two or more ranks in the group that hold copies of this tensor."""
        by_shape: dict[object, list[RankTensors]] = defaultdict(list)
        for each in group:
            if name in each.tensors:
                by_shape[each.tensors[name].shape].append(each)
        for first, *others in by_shape.values():
            if names_an_expert(name):  # each rank may have experts of its own, under the same names
                others = [
                    each
                    for each in others
                    if max(self._correlations([name], first, each), default=0) > _COPY_CORRELATION
                ]
            if others:
                yield [first, *others]

    def _correlations(self, names: Sequence[str], a: RankTensors, b: RankTensors) -> list[float]:
        """Returns the correlation between two ranks of each named tensor.

        It is exactly 1 for equal tensors, and 0 for different shapes. Constant tensors say nothing, and are left out.
        """
        shared = [name for name in names if all(each.moments.get(name, (0, 0))[1] > 0 for each in (a, b))]
        paired = [name for name in shared if a.tensors[name].shape == b.tensors[name].shape]
        records = measure_differences([(a.tensors[name], b.tensors[name]) for name in paired], self._pool).records
        found = [0.0] * (len(shared) - len(paired))
        for name, record in zip(paired, records, strict=True):
            (mean_a, std_a), (mean_b, std_b) = a.moments[name], b.moments[name]
            correlation = (float(record["ab"]) / int(record["count"]) - mean_a * mean_b) / std_a / std_b
            found.append(min(correlation, math.nextafter(1, 0)) if record["changed"] else 1.0)
        return found

    def _measure(self, work: list[tuple[str, list[RankTensors]]]) -> None:
        for name, sharing in work:  # the commonest copy is the reference, so that the odd rank is the one named
            votes = Counter(each.moments[name] for each in sharing)
            copies = [votes[each.moments[name]] for each in sharing]
            sharing.insert(0, sharing.pop(copies.index(max(copies))))
        pairs = [(name, first, other) for name, (first, *others) in work for other in others]
        found = measure_differences([(a.tensors[name], b.tensors[name]) for name, a, b in pairs], self._pool)
        self._result.compared.update(name for name, _ in work)
        for (name, a, b), record, relative in zip(pairs, found.records, found.relative_l2.tolist(), strict=True):
            if record["changed"]:
                if name not in self._result.drifts:
                    self._result.drifts[name] = Drift(
                        name=name,
                        step=a.part.step,
                        reference=a.part.label,
                        ranks=[],
                        count=int(record["count"]),
                        changed=0,
                        max_abs_diff=None,
                        relative_l2=None,
                    )
                drift = self._result.drifts[name]
                drift.ranks.append(b.part.label)
                if (largest := float(record["largest"])) >= (drift.max_abs_diff or 0):
                    drift.changed, drift.max_abs_diff = int(record["changed"]), largest
                    drift.relative_l2 = relative if math.isfinite(relative) else None


def _layout_of(declared: dict[str, list[list[RankTensors]]], work: list[tuple[str, list[RankTensors]]]) -> Layout:
    """Names the layout that DTensors declare: whether every shard has copies, only some tensors do, or none."""
    if not work:
        return "partitioned"
    return "data" if all(len(sharing) > 1 for groups in declared.values() for sharing in groups) else "tensor"


def may_differ_by_rank(name: str) -> bool:
    """Whether this tensor may rightly differ between ranks.

    A file does not say which tensors are buffers, nor which experts began as copies and were meant to diverge.
    """
    return bool(names_an_expert(name)) or not may_name_a_parameter(name)
