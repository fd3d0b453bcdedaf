"""Rules that compare a tensor with the others of its model."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Annotated

import numpy as np
from numpy.typing import NDArray

from tfdebug.analyzers.commands.inspect.rules.slices import equal_slices, slices_apart
from tfdebug.analyzers.common.measured_model import MeasuredModel, needs_values
from tfdebug.analyzers.compute.measure.equality import SameValues, same_values, share_storage
from tfdebug.analyzers.core.fixes import Restore, Untie
from tfdebug.analyzers.core.globs import stored_name
from tfdebug.analyzers.core.rule import Hit, RunTraits, Stage, rule
from tfdebug.analyzers.core.statistics import MIN_PEERS, median_low
from tfdebug.analyzers.core.wording import counted, listed, number
from tfdebug.analyzers.model.anatomy import Group
from tfdebug.analyzers.model.architectures.fit import Fit
from tfdebug.analyzers.model.architectures.table import flat_config
from tfdebug.analyzers.model.config import ModelConfig
from tfdebug.analyzers.model.experts import expert_count
from tfdebug.analyzers.model.roles import ADAPTER_FACTORS, MATRICES, Role
from tfdebug.loaders.tensors.checkpoint import Component
from tfdebug.loaders.tensors.dtypes import Array, Record
from tfdebug.loaders.tensors.tensor import Shape, Tensor

_TOO_LARGE = (
    "A conversion or merge applied a wrong scale, or the layer blew up in training. Compare with an earlier checkpoint."
)
_TOO_SMALL = (
    "A conversion or merge applied a wrong scale, or the layer decayed in training. Compare with an earlier checkpoint."
)

_MIN_DUPLICATE_SIZE = 64
"""The fewest values that count as a duplicate. Less can be equal by design: a fixed blur kernel, an identity."""

_ONCE_TIED = 0.9
"""The cosine above which two matrices began as one. Independent heads stay far below it."""

_TIE_KEY = "tie_word_embeddings"
_T5_KEYS = {"d_kv", "relative_attention_num_buckets"}


@rule(
    "error",
    "warning",
    needs=[needs_values],
    unless=["bad-scale", "non-finite", "outlier-values", "zero-run", "shape-mismatch"],
    in_run=RunTraits(stage=Stage.CONSEQUENCE, normal="at step 0"),
    fix="donor",
)
def scale_outlier(
    model: MeasuredModel,
    *,
    above: Annotated[float, "A matrix's RMS over its peers' median, for an error. Good models reach 5."] = 50,
    below: Annotated[float, "That median over its RMS, for a warning. Good models reach 8."] = 50,
    loose: Annotated[float, "Replaces `above` for norm gains, adapter factors and matrices without peers."] = 300,
) -> Iterator[Hit]:
    """A tensor is far larger (an error) or far smaller (a warning) than the same tensor in the other blocks.

    Size means the RMS of the non-zero values, so pruning does not change it. No absolute size fits all models. If a
    matrix has no counterpart in other blocks, or all of its kind are too large, it is compared with the model's other
    matrices. Biases vary too much to check. Layers or experts that are stacked in one tensor are checked one by one.

    Remedy: compare with an earlier checkpoint or the original, to see whether training or a conversion did it.

    Fix: `--from` takes a tensor that is far too large from another checkpoint.
    """
    rms = _rms_of_non_zero(model.stats)
    slices = list(_off_scale_slices(model, above, below, loose))
    yield from slices
    # One slice that blew up makes its whole tensor large.
    rms[[model.anatomy.index_of[stored_name(hit.tensors[0])] for hit in slices]] = 0
    groups = list(model.anatomy.by_group(model.where(rms > 0, *MATRICES, *ADAPTER_FACTORS, Role.NORM_GAIN)))
    levels = [median_low(rms[members]) for _, members in groups]
    for (group, members), level in zip(groups, levels, strict=True):
        if len(members) >= MIN_PEERS:
            is_matrix = group.role is Role.MATRIX
            reference = f"the median of its {len(members) - 1:,} peers"
            for index in np.array(members)[rms[members] / (above if is_matrix else loose) >= level].tolist():
                yield _off_scale(model, model.tensors[index], rms[index], level, reference)
            for index in np.array(members)[is_matrix & (rms[members] <= level / below)].tolist():
                yield _off_scale(model, model.tensors[index], rms[index], level, reference)
    for component in model.anatomy.components:
        roles = [
            (level, group, members)
            for (group, members), level in zip(groups, levels, strict=True)
            if group.component is component and group.role in MATRICES
        ]
        yield from _above_other_roles(model, roles, rms, loose)


def _rms_of_non_zero(stats: Array | Record) -> NDArray[np.float64]:
    rms: NDArray[np.float64] = stats["rms"] * np.sqrt(stats["n"] / np.maximum(stats["n"] - stats["zeros"], 1))
    return rms


def _off_scale_slices(model: MeasuredModel, above: float, below: float, loose: float) -> Iterator[Hit]:
    for each in slices_apart(model, lambda share: (share >= min(above, loose)) | (share <= 1 / below)):
        rms, is_matrix = float(_rms_of_non_zero(each.stats)), each.role is Role.MATRIX
        is_large = each.stats["rms"] >= each.level * (above if is_matrix else loose)
        if each.peers >= MIN_PEERS and (is_large or (is_matrix and 0 < rms <= each.level / below)):
            yield _off_scale(model, each.tensor, rms, each.level, f"the median of its {each.peers - 1:,} peers")


def _above_other_roles(
    model: MeasuredModel, roles: list[tuple[float, Group, list[int]]], rms: NDArray[np.float64], ratio: float
) -> Iterator[Hit]:
    """Finds the matrices whose whole role, or which without peers, are `ratio` times larger than other roles."""
    if len(roles) <= MIN_PEERS:
        return
    levels = sorted(level for level, _, _ in roles)
    for level, group, members in roles:
        # Tables often start 100 times wider than matrices, so they are held against the widest other role.
        usual = levels[len(levels) // 2] if group.role is Role.MATRIX else levels[-2]
        if level / ratio >= usual or (len(members) < MIN_PEERS and rms[members].max() / ratio >= usual):
            for index in np.array(members)[rms[members] / ratio >= usual].tolist():
                yield _off_scale(model, model.tensors[index], rms[index], usual, "that of the model's other matrices")


def _off_scale(model: MeasuredModel, tensor: Tensor, rms: float, usual: float, reference: str) -> Hit:
    rms, usual = float(rms), float(usual)
    factor = f"{number(rms / usual)} times" if rms > usual else f"1/{number(usual / rms)} of"
    return model.hit(
        [tensor],
        f"{tensor.name} has an RMS of {number(rms)}, {factor} {reference} ({number(usual)}).",
        _TOO_LARGE if rms > usual else _TOO_SMALL,
        severity="error" if rms > usual else "warning",
        evidence={"rms": rms, "peer_rms": usual},
        plural=f"tensors are far {'larger' if rms > usual else 'smaller'} than their peers",
        fix=Restore() if rms > usual else None,
    )


@rule("warning", "info", needs=[needs_values], unless=["bad-scale", "non-finite"], in_run=RunTraits(normal="early on"))
def duplicate_tensor(model: MeasuredModel) -> Iterator[Hit]:
    """Two matrices in one stack of blocks are equal, value for value.

    This happens when a conversion script reads the wrong key, or when each rank saves its experts under local indices.
    Deliberate sharing is only a note: every block or expert is the same (shared layers, an upcycled dense model), or
    the copies are in different parts of the model. Tied embeddings, masks and vectors are not checked. Stacked layers
    are compared only within their own tensor.

    Remedy: check the mapping of names in the script that converted or merged the model.
    """
    sets = [
        ([model.tensors[index] for index in copies], _shared_by_design(model, copies)) for copies in _equal_sets(model)
    ]
    for copies, are_all in equal_slices(model):
        index = model.anatomy.index_of[stored_name(copies[0].name)]
        sets.append((copies, are_all or model.condition(model.anatomy.group_of(index).component).is_fresh))
    for copies, by_design in sets:
        advice = "That is normal for shared layers and at step 0; after training, they should differ."
        if not by_design:
            advice = "A conversion or merge probably wrote one weight under two names. Check how it maps tensor names."
            if expert_count(model.anatomy, model.anatomy.index_of[stored_name(copies[0].name)]):
                advice = "Each rank may have saved its experts under local indices. Return to an earlier checkpoint."
        names = [tensor.name for tensor in copies]
        yield model.hit(
            copies,
            f"{listed(names[1:])} {'is a copy' if len(copies) == 2 else 'are copies'} of {names[0]}.",
            advice,
            severity="info" if by_design else "warning",
            plural="tensors have exact duplicates",
        )


def _equal_sets(model: MeasuredModel) -> Iterator[list[int]]:
    """Finds the sets of equal matrices. Equal statistics pick the candidates, and the bytes then confirm them."""
    stats = model.stats
    varied = (stats["std"] > 0) & (stats["count"] >= _MIN_DUPLICATE_SIZE) & (stats["zeros"] < stats["n"] - 8)
    indices = model.where(varied, Role.MATRIX)
    fingerprints = list(zip(*(stats[name][indices].tolist() for name in ("mean", "std", "max_at")), strict=True))
    counts = Counter(fingerprints)
    sets: dict[object, list[int]] = {}
    for index, fingerprint in zip(indices, fingerprints, strict=True):
        if counts[fingerprint] > 1:
            sets.setdefault((fingerprint, model.tensors[index].shape), []).append(index)
    checks = {
        index: SameValues(model.tensors[first], model.tensors[index])
        for first, *others in sets.values()
        for index in others
        if not share_storage(model.tensors[first], model.tensors[index])
    }
    model.pool.expect(sum(check.nbytes for check in checks.values()))
    is_copy = dict(zip(checks, model.pool.map(checks.values()), strict=True))
    for first, *others in sets.values():
        if copies := [index for index in others if is_copy.get(index)]:
            yield [first, *copies]


def _shared_by_design(model: MeasuredModel, copies: Sequence[int]) -> bool:
    """Returns whether equal matrices look like shared layers, an upcycled model or a fresh one."""
    anatomy = model.anatomy
    stacks = Counter(anatomy.group_of(index).stack for index in copies)
    if all(count == 1 or stack is None for stack, count in stacks.items()):
        return True
    for group, members in anatomy.by_group(copies):
        family = anatomy.numbers[members[0]][:-1]
        if len(members) > 2 and len(members) >= anatomy.family_size(group, family):
            return True
    return model.condition(anatomy.group_of(copies[0]).component).is_fresh


@rule(
    "warning",
    needs=[needs_values],
    unless=["stale-ema"],
    in_run=RunTraits(
        follows={"lost-updates": "same tensors", "unchanged-tensors": "same tensors"},
        normal="early on",
        shows_no_gradient=True,
    ),
)
def untrained_norms(
    model: MeasuredModel,
    *,
    share: Annotated[float, "Of the norm gains. A few frozen or unused norms are common."] = 0.6,
) -> Iterator[Hit]:
    """The norm gains are still exactly as initialised, although the matrices have been trained.

    Near 1.0, bfloat16 rounds away any step under 0.002, so without float32 master weights the gains never move.
    Matrices count as trained once their mean, skew or tails are more than an initialiser would give. Gains that were
    folded into the next layer on purpose look the same.

    Remedy: train with float32 master weights, or with compensated or stochastic rounding.
    """
    for component in model.anatomy.components:
        condition = model.condition(component)
        stuck = condition.gains_at_init
        total = len(condition.gains)
        if condition.matrices_trained and len(stuck) >= max(share * total, 2):
            levels = listed(sorted({f"{level:g}" for level in model.stats["max"][stuck]}))
            yield model.hit(
                stuck,
                f"{len(stuck):,} of {counted(total, 'norm gain')} are still exactly {levels}, "
                "although the matrices look trained.",
                "Their updates were probably rounded away, as in pure bfloat16. Train with float32 master weights.",
                evidence={"at_init": len(stuck), "gains": total},
            )


@rule(
    "warning",
    needs=[needs_values],
    unless=["bad-scale", "non-finite", "outlier-values", "zero-tensor", "zero-run", "scale-outlier"],
    fix="safe",
)
def tied_mismatch(model: MeasuredModel) -> Iterator[Hit]:
    """The head and the embedding should be one matrix, but the file holds two that differ.

    On loading, one of them is discarded, so the model is not the one that was trained. If no config says whether they
    are tied, as in an adapter, two matrices that are nearly but not quite equal are reported too.

    Remedy: set `tie_word_embeddings` to false before loading.

    Fix: sets it to false, which keeps both matrices, and stores any other tensors that relied on the tie. There is no
    fix for T5 and its relatives, where that setting also rescales the outputs.
    """
    anatomy, measured = model.anatomy, model.measurements.measured
    # A table that is non-finite or zero differs from the head for a reason that is already reported.
    sound = measured & (model.stats["n"] == model.stats["count"]) & (model.peak > 0)
    candidates: dict[tuple[str, Shape], list[int]] = defaultdict(list)
    for index in (index for index in anatomy.token_tables if sound[index]):
        candidates[anatomy.group_of(index).component.prefix, model.tensors[index].shape].append(index)
    for head in anatomy.heads:
        component = anatomy.group_of(head).component
        stored = model.tensors[head]
        tied = ModelConfig(component.config).ties_embeddings
        tables = candidates[component.prefix, stored.shape]
        if tied is False or not tables or not measured[head]:
            continue
        table = model.tensors[tables[0]]
        if not tied and not _begin_alike(model, stored, table):
            continue
        if not any(same_values(stored, model.tensors[index], model.pool.workspace) for index in tables):
            reason = "the config ties them" if tied else "they are so alike that they must once have been tied"
            yield model.hit(
                head,
                f"{stored.name} differs from {table.name}, although {reason}.",
                "Loading may discard one of them. Set tie_word_embeddings to false to keep both.",
                fix=_untying(component, anatomy.fit_of(component), stored),
            )


def _untying(component: Component, fit: Fit | str, head: Tensor) -> Untie | None:
    values = flat_config(component.config)
    if component.is_adapter or "model_type" not in values or values.keys() >= _T5_KEYS:
        return None
    if isinstance(fit, str) and not ModelConfig(component.config).architecture_is_text_only:
        return None  # it may have further ties, which would be lost
    keys = [_TIE_KEY, *(key for key, value in values.items() if key.endswith(f".{_TIE_KEY}") and value is True)]
    return Untie(component.prefix, keys, fit.filled_by_ties(head) if isinstance(fit, Fit) else {})


def _begin_alike(model: MeasuredModel, a: Tensor, b: Tensor) -> bool:
    """Returns whether the first values of two tensors are so alike that they must once have been tied."""
    count = min(a.count, model.reader.block_count(a))
    x, y = (np.nan_to_num(model.reader.values(tensor, 0, count)).clip(-1e30, 1e30) for tensor in (a, b))
    return bool(np.sum(x * y) > _ONCE_TIED * np.sqrt(np.sum(x * x) * np.sum(y * y)))
