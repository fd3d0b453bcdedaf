"""Rules on LoRA adapters."""

from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING

from tfdebug.analyzers.common.measured_model import MeasuredModel, needs_values, needs_whole_model
from tfdebug.analyzers.core.rule import Hit, RunTraits, Skip, rule
from tfdebug.analyzers.core.wording import counted, listed
from tfdebug.analyzers.model.adapters import adapts_experts, ends_with_any, has_own_ranks, ranks_of
from tfdebug.analyzers.model.roles import ADAPTER_FACTORS, leaf_of
from tfdebug.loaders.tensors.checkpoint import Component

if TYPE_CHECKING:
    from tfdebug.analyzers.model.adapter_updates import Update

_FILTERED_ADVICE = (
    "The keys were probably filtered twice on saving; remove any override of state_dict. "
    "Look at the run's intermediate checkpoints before training again: they are often intact."
)
_TASKS_WITH_HEADS = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS")
_TASKS_WITHOUT_HEADS = ("CAUSAL_LM", "SEQ_2_SEQ_LM")
_HEAD_NAMES = {"classifier", "pre_classifier", "score", "qa_outputs"}
"""The task heads that PEFT adds to modules_to_save by itself, whichever of them the model has."""


def _updates(model: MeasuredModel, component: Component) -> "list[Update]":
    """Returns the updates of a component's LoRA modules. Most models have none, and are spared the import."""
    if not any(group.role in ADAPTER_FACTORS for group in model.anatomy.groups_in(component)):
        return []
    from tfdebug.analyzers.model.adapter_updates import find_updates

    return find_updates(model.anatomy, component, model.checkpoint.metadata)


@rule(
    "error",
    "warning",
    needs=[needs_whole_model],
    in_run=RunTraits(
        order=2,
        headline="the adapter does nothing in {checkpoints}",
        spoils="faulty",
        normal="at step 0",
        shows_no_gradient=True,
    ),
)
def dead_adapter(model: MeasuredModel) -> Iterator[Hit | Skip]:
    """An adapter would change nothing: it has no tensors, a factor is absent, alpha is 0, or its B factors are zero.

    B starts at zero, so if it is zero throughout a stack of blocks (a UNet, a text encoder), no gradient reached
    that stack. In AdaLoRA it is E that starts at zero. One zero block is normal where its output is unused. A
    configured target that has no factors, beside others that do, is a warning. An alpha of 0 counts wherever it is
    stated: in the config or its `alpha_pattern`, in `.alpha` tensors, in the metadata, or as MLX's scale.

    Remedy: set alpha to its value in training.
    For an empty file, look for an intact intermediate checkpoint. Zero factors cannot be repaired: check
    `requires_grad`, the optimizer's parameters, and input gradients under gradient checkpointing.
    """
    for component in model.anatomy.components:
        updates = _updates(model, component)
        if component.is_adapter and not any(model.anatomy.groups_in(component)):
            files = [stored.file.path for stored in model.checkpoint.files]
            yield Hit(message="The adapter holds no tensors.", advice=_FILTERED_ADVICE, files=files)
            continue
        for pair in (update.pair for update in updates):
            if len(pair.indices) == 1:
                (present,) = pair.indices
                message = f"{model.tensors[present].name} has no {'B' if pair.b is None else 'A'} factor to go with it."
                yield model.hit(present, message, _FILTERED_ADVICE, plural="LoRA factors are unpaired")
        yield from _unadapted_targets(model, component, updates)
        yield from _zero_alphas(model, updates)
        if updates and (reason := needs_values(model)):
            yield Skip(reason)
        yield from _zero_factors(model, [update.pair.b for update in updates if update.pair.b is not None], "B")
        diagonals = (update.extras["singular_values"] for update in updates if "singular_values" in update.extras)
        yield from _zero_factors(model, [model.anatomy.index_of[tensor.name] for tensor in diagonals], "E")


def _unadapted_targets(model: MeasuredModel, component: Component, updates: "list[Update]") -> Iterator[Hit]:
    targets = component.config.get("target_modules")
    if component.is_adapter and component.config.get("peft_type") == "LORA":
        named = sorted(map(str, targets)) if isinstance(targets, list) else []
        # `all-linear` also lists a head's layers, which PEFT then saves whole.
        whole = [tensor.name.removesuffix(".weight") for tensor in model.tensors if tensor.name.endswith(".weight")]
        modules = [update.module for update in updates] + whole
        absent = [target for target in named if not any(ends_with_any(module, [target]) for module in modules)]
        if not updates:
            yield Hit(
                message="The adapter's config describes a LoRA, but the adapter holds no A and B factors.",
                advice=_FILTERED_ADVICE,
            )
        elif absent:
            yield Hit(
                message=f"The config targets {listed(absent)}, for which the adapter holds no factors.",
                advice="If the base model has these modules, their factors were lost on saving. "
                "If it does not, remove them from target_modules.",
                severity="error" if len(absent) == len(named) else "warning",
                evidence={"targets": absent},
            )


def _zero_alphas(model: MeasuredModel, updates: "list[Update]") -> Iterator[Hit]:
    by_source: dict[str, list[Update]] = defaultdict(list)
    for update in updates:
        if alpha := update.extras.get("alpha"):
            index = model.anatomy.index_of[alpha.name]
            if model.measurements.measured[index] and model.stats["zeros"][index]:
                by_source["the .alpha tensor"].append(update)
        elif update.strength and update.strength.value == 0:
            by_source[update.strength.source].append(update)
    for source, dead in by_source.items():
        yield model.hit(
            [index for update in dead for index in update.pair.indices],
            f"The adapter changes nothing in {len(dead):,} of {counted(len(updates), 'module')}: the update is scaled "
            f"by {source}, which is 0.",
            "Restore the value that was used in training. If that was also 0, no gradient reached the factors, so "
            "train again.",
            evidence={"source": source, "modules": len(dead)},
        )


def _zero_factors(model: MeasuredModel, factors: list[int], letter: str) -> Iterator[Hit]:
    stats = model.stats
    factors = [index for index in factors if stats["count"][index]]
    zero = {index for index in factors if stats["zeros"][index] == stats["count"][index]}
    stacks: dict[str, list[int]] = defaultdict(list)
    for index in factors:
        stacks[model.anatomy.group_of(index).stack or ""].append(index)
    dead = {
        stack: members
        for stack, members in stacks.items()
        if zero.issuperset(members) and len({model.anatomy.block_of(index) for index in members}) > 1
    }
    everywhere = bool(zero) and len(zero) == len(factors) and model.measurements.measured.all()
    indices = factors if everywhere else [index for members in dead.values() for index in members]
    if indices:
        scope = "" if everywhere else f" in {listed(list(dead))}"
        yield model.hit(
            indices,
            f"Every {letter} factor{scope} is still zero ({counted(len(indices), 'tensor')}), so the adapter changes "
            f"nothing{'' if everywhere else ' there'}.",
            "No gradient reached them. Check requires_grad, the optimizer's parameters, and input gradients under "
            "gradient checkpointing; then train again.",
            evidence={"zero": len(indices), "factors": len(factors)},
        )


def unsaved_modules(model: MeasuredModel, component: Component) -> Iterator[Hit]:
    """Finds the task head or the `modules_to_save` that an adapter lacks, for `missing-tensor`."""
    groups = list(model.anatomy.groups_in(component))
    saved = [model.tensors[i].name for group in groups if group.role not in ADAPTER_FACTORS for i in group.members]
    entries = component.config.get("modules_to_save")
    task = component.config.get("task_type")
    wanted = [str(entry) for entry in entries] if isinstance(entries, list) else []
    absent = [entry for entry in wanted if not any(f"{entry}." in name for name in saved)]
    if _HEAD_NAMES.intersection(wanted) - set(absent) or task in _TASKS_WITHOUT_HEADS:
        absent = [entry for entry in absent if entry not in _HEAD_NAMES]
    advice = (
        "The module will be random after loading. List it in modules_to_save, and recover it from a full checkpoint."
    )
    if groups and task in _TASKS_WITH_HEADS and not saved:
        yield Hit(message=f"The adapter's task is {task}, but it holds no head.", advice=advice, tensors=absent)
    elif groups and (absent := [entry for entry in absent if entry not in _HEAD_NAMES or not saved]):
        yield Hit(
            message=f"modules_to_save lists {listed(absent)}, which the adapter lacks.", advice=advice, tensors=absent
        )


@rule("info", "warning", unless=["adapter-mismatch", "will-not-load"])
def adapter_scale(model: MeasuredModel) -> Iterator[Hit]:
    """A LoRA's strength is left to the loader's guess.

    Its update is scaled by alpha over the rank. If no tensor, metadata or config stores alpha, loaders assume that it
    equals the rank, which is a note. It is a warning if the ranks are mixed, since the guess is then wrong for most
    modules, or if the config, the metadata and the factors disagree.

    Remedy: store alpha, and the rank of each module, with the adapter.
    """
    advice = "Store alpha and each module's rank with the adapter, so that every loader applies the same strength."
    for component in model.anatomy.components:
        updates = _updates(model, component)
        pairs = [update.pair for update in updates]
        ranks = {pair.module: set(ranks_of(model.anatomy, pair)) for pair in pairs}
        every_rank = sorted(set().union(*ranks.values()))
        has_alphas = any(leaf_of(group.pattern) == "alpha" for group in model.anatomy.groups_in(component))
        metadata = [text for key, text in model.checkpoint.metadata.items() if "alpha" in key or "lora_alpha" in text]
        alpha = component.config.get("lora_alpha")
        is_stated = has_alphas or metadata or alpha is not None or any(update.strength for update in updates)
        if every_rank and not is_stated:
            yield Hit(
                message=f"The factors have rank {listed(every_rank, most=6)}, but no alpha is stored; a loader will "
                f"{'guess one for all of them' if len(every_rank) > 1 else 'assume a scale of 1'}.",
                advice=advice,
                severity="warning" if len(every_rank) > 1 else "info",
                evidence={"ranks": every_rank},
            )
        stated = [text for text in metadata if text.replace(".", "", 1).isdecimal()]
        if isinstance(alpha, int | float) and any(float(text) != alpha for text in stated):
            yield Hit(
                message=f"The config's alpha is {alpha}, but the file's metadata says {stated[0]}.",
                advice=advice,
                severity="warning",
            )
        rank = None if has_own_ranks(component) else component.config.get("r")
        for update, pair in zip(updates, pairs, strict=True):
            configured = rank if type(rank) is int and not (update.experts or adapts_experts(pair.module)) else None
            if len(ranks[pair.module] | ({configured} if configured else set())) > 1:
                said = f", but the config says {configured}" if configured else ""
                message = f"{pair.module} has factors of rank {listed(sorted(ranks[pair.module]))}{said}."
                plural = "factors have an unexpected rank"
                yield model.hit(pair.indices, message, advice, severity="warning", plural=plural)
