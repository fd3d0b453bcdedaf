"""The rule on names that a wrapper has changed."""

from collections import Counter
from collections.abc import Iterator, Mapping

from tfdebug.analyzers.common.measured_model import MeasuredModel
from tfdebug.analyzers.core.fixes import Rename
from tfdebug.analyzers.core.report import Severity
from tfdebug.analyzers.core.rule import Hit, rule
from tfdebug.analyzers.core.wording import counted, listed
from tfdebug.analyzers.model.adapters import without_adapter_name
from tfdebug.analyzers.model.architectures.fit import Fit
from tfdebug.analyzers.model.config import ModelConfig
from tfdebug.analyzers.model.roles import ADAPTER_FACTORS, Role
from tfdebug.loaders.tensors.checkpoint import Component
from tfdebug.loaders.tensors.parameter_names import DATA_PARALLEL, PEFT_LAYER, PEFT_MODEL, RESERVED_PREFIX

_DOUBLED = "model."


@rule("warning", "error", fix="safe")
def wrapper_prefix(model: MeasuredModel) -> Iterator[Hit]:
    """The names carry a wrapper's prefix: torch.compile, DDP, FSDP, a doubled `model.`, or an unmerged PEFT model.

    A strict load fails on every key. A lenient one matches none, and leaves the model random. This is an error if a
    config declares the architecture or a PEFT adapter, because the names are then fixed. For a known architecture, any
    unexpected prefix is found. A checkpoint that a trainer wrote to resume from may hold an unmerged PEFT model.

    Remedy: remove the prefix, or save the inner module. A PEFT model has to be merged, not renamed.

    Fix: removes the prefixes, and an adapter's name from its keys.
    """
    for component in model.anatomy.components:
        yield from _wrapped_names(model, component)


def _wrapped_names(model: MeasuredModel, component: Component) -> Iterator[Hit]:
    groups = list(model.anatomy.groups_in(component))
    names = {index: model.tensors[index].name.removeprefix(component.prefix) for g in groups for index in g.members}
    is_peft = component.is_adapter and "peft_type" in component.config
    fit = model.anatomy.fit_of(component)
    has_architecture = isinstance(fit, Fit) or ModelConfig(component.config).architecture is not None
    is_declared = component.follows_config and (is_peft or has_architecture)
    severity: Severity = "error" if is_declared else "warning"
    unmerged = (g for g in groups if f".{PEFT_LAYER.prefix}" in g.pattern and g.role is Role.MATRIX and g.stack)
    if wrapped := [index for group in unmerged for index in group.members]:
        if model.is_saved_to_resume:
            return
        yield model.hit(
            wrapped,
            f"A PEFT model was saved unmerged, with {counted(len(wrapped), 'weight')} under base_layer, "
            f"such as {names[wrapped[0]]}.",
            "Renaming would drop the adapter. Call merge_and_unload() and save again.",
            severity="warning" if component.is_adapter else severity,
        )
        return
    patterns = [group.pattern.removeprefix(component.prefix) for group in groups]
    parts = list(dict.fromkeys(part for pattern in patterns for part in RESERVED_PREFIX.findall(pattern)))
    has_adapter = component.is_adapter or any(group.role in ADAPTER_FACTORS for group in groups)
    lead = _leading_wrapper([RESERVED_PREFIX.sub("", pattern) for pattern in patterns], has_adapter)
    if isinstance(fit, Fit) and not fit.renamed and lead == _DOUBLED:
        lead = ""  # the architecture's own
    elif lead == _DOUBLED and isinstance(fit, str):
        severity = "warning"
    if parts or lead:
        renamed = {index: RESERVED_PREFIX.sub("", name).removeprefix(lead) for index, name in names.items()}
        yield _rename_hit(model, names, renamed, parts, lead, severity)
    elif isinstance(fit, Fit) and fit.renamed:
        index = min(fit.renamed)
        lead = names[index].removesuffix(fit.renamed[index]) if names[index].endswith(f".{fit.renamed[index]}") else ""
        parts = [] if lead else _dropped_words(names[index], fit.renamed[index])
        yield _rename_hit(model, names, names | fit.renamed, parts, lead, severity)
    elif is_peft and is_declared:
        factors = [index for group in groups if group.role in ADAPTER_FACTORS for index in group.members]
        renamed = {index: without_adapter_name(name) for index, name in names.items()}
        if named := [index for index in factors if renamed[index] != names[index]]:
            parts = _dropped_words(names[named[0]], renamed[named[0]])
            yield _rename_hit(model, names, renamed, parts, "", "warning")  # only newer PEFT takes them


def _dropped_words(name: str, shorter: str) -> list[str]:
    return [f"{word}." for word in Counter(name.split(".")) - Counter(shorter.split("."))]


def _rename_hit(
    model: MeasuredModel,
    names: Mapping[int, str],
    renamed: Mapping[int, str],
    parts: list[str],
    lead: str,
    severity: Severity,
) -> Hit:
    """Builds the hit on names that lose `parts` at any depth, and `lead` at their start."""
    changed = [index for index in sorted(names) if renamed[index] != names[index]]
    first = changed[0]
    clash = next((name for name, count in Counter(renamed.values()).items() if count > 1), None)
    removal = listed([*(repr(part) for part in parts), *([f"the leading {lead!r}"] if lead else [])])
    if clash:
        advice = f"Removing {removal} would give two tensors the name {clash}. Save the inner module instead."
    else:
        advice = f"Remove {removal} from the names."
    prefix = model.anatomy.group_of(first).component.prefix
    full_names = {prefix + names[index]: prefix + renamed[index] for index in changed}
    return model.hit(
        changed,
        f"{counted(len(changed), 'tensor name has', 'tensor names have')} a wrapper's prefix: {names[first]} should "
        f"be {renamed[first]}.",
        advice,
        severity=severity,
        evidence={"remove": [*parts, lead] if lead else parts, "collides": clash is not None},
        fix=Rename(full_names, removal, collides=clash is not None),
    )


def _leading_wrapper(patterns: list[str], has_adapter: bool) -> str:
    """Returns the prefix that a wrapper of the whole model put on every name; empty if there is none."""

    def all_start_with(prefix: str) -> bool:
        return bool(patterns) and all(pattern.startswith(prefix) for pattern in patterns)

    if all_start_with(DATA_PARALLEL.prefix):
        return DATA_PARALLEL.prefix
    if all_start_with(PEFT_MODEL.prefix * (2 if has_adapter else 1)):
        return PEFT_MODEL.prefix
    is_doubled = all_start_with(_DOUBLED) and any(pattern.startswith(2 * _DOUBLED) for pattern in patterns)
    return _DOUBLED if is_doubled else ""
