"""The rule on names that a wrapper has changed."""

from collections import Counter
from collections.abc import Iterator

from tfdebug.analyzers.common.measured_model import MeasuredModel
from tfdebug.analyzers.core.rule import Hit, rule
from tfdebug.analyzers.core.wording import counted, listed
from tfdebug.analyzers.model.roles import ADAPTER_FACTORS, Role
from tfdebug.loaders.tensors.parameter_names import DATA_PARALLEL, PEFT_LAYER, PEFT_MODEL, RESERVED_PREFIX


@rule("warning")
def wrapper_prefix(model: MeasuredModel) -> Iterator[Hit]:
    """The names carry a wrapper's prefix: torch.compile, DDP, FSDP, a doubled `model.`, or an unmerged PEFT model.

    A strict load fails on every key. A lenient one matches none, and leaves the model random.

    Remedy: remove the prefix, or save the inner module. A PEFT model has to be merged, not renamed.
    """
    for component in model.anatomy.components:
        groups = list(model.anatomy.groups_in(component))
        names = {index: model.tensors[index].name.removeprefix(component.prefix) for g in groups for index in g.members}
        unmerged = (g for g in groups if f".{PEFT_LAYER.prefix}" in g.pattern and g.role is Role.MATRIX and g.stack)
        if wrapped := [index for group in unmerged for index in group.members]:
            yield model.hit(
                wrapped,
                f"A PEFT model was saved unmerged, with {counted(len(wrapped), 'weight')} under base_layer, "
                f"such as {names[wrapped[0]]}.",
                "Renaming would drop the adapter. Call merge_and_unload() and save again.",
            )
            continue
        patterns = [group.pattern.removeprefix(component.prefix) for group in groups]
        parts = list(dict.fromkeys(part for pattern in patterns for part in RESERVED_PREFIX.findall(pattern)))
        inner = [RESERVED_PREFIX.sub("", pattern) for pattern in patterns]
        has_adapter = component.is_adapter or any(group.role in ADAPTER_FACTORS for group in groups)
        lead = _leading_wrapper(inner, has_adapter)
        if parts or lead:
            renamed = {index: RESERVED_PREFIX.sub("", name).removeprefix(lead) for index, name in names.items()}
            changed = [index for index in sorted(names) if renamed[index] != names[index]]
            clash = next((name for name, count in Counter(renamed.values()).items() if count > 1), None)
            removed = [repr(part) for part in parts]
            if lead:
                removed.append(f"the leading {lead!r}")
            removal = listed(removed)
            if clash:
                advice = f"Removing {removal} would give two tensors the name {clash}. Save the inner module instead."
            else:
                advice = f"Remove {removal} from the names; no two of them then collide."
            yield model.hit(
                changed,
                f"A wrapper's prefix is in {counted(len(changed), 'name')}: "
                f"{names[changed[0]]} should be {renamed[changed[0]]}.",
                advice,
                evidence={"remove": [*parts, lead] if lead else parts, "collides": clash is not None},
            )


def _leading_wrapper(patterns: list[str], has_adapter: bool) -> str:
    """Returns the prefix that a wrapper of the whole model put on every name; empty if there is none."""

    def all_start_with(prefix: str) -> bool:
        return bool(patterns) and all(pattern.startswith(prefix) for pattern in patterns)

    if all_start_with(DATA_PARALLEL.prefix):
        return DATA_PARALLEL.prefix
    if all_start_with(PEFT_MODEL.prefix) and not has_adapter:
        return PEFT_MODEL.prefix
    is_doubled = all_start_with("model.") and any(pattern.startswith("model.model.") for pattern in patterns)
    return "model." if is_doubled else ""
