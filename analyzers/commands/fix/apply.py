"""Applies the fixes that rules attach to their hits."""

from collections.abc import Mapping, Sequence

import numpy as np
from msgspec import structs

from tfdebug.analyzers.commands.fix.donor import Donor
from tfdebug.analyzers.common.export.draft import Draft, stored_parts
from tfdebug.analyzers.common.export.prepare import note_config
from tfdebug.analyzers.core.fixes import EditConfig, Rename, Renumber, Restore, Rewrite, Untie
from tfdebug.analyzers.core.rule import Hit
from tfdebug.analyzers.core.wording import counted
from tfdebug.loaders.tensors.in_memory import load_arrays

Fixable = tuple[str, Hit]
"""A rule's name, and one of its hits that carries a fix."""


def apply_fixes(draft: Draft, fixable: Sequence[Fixable], donor: Donor | None) -> bool:
    """Applies one kind of fix, the first of which there is any. Returns whether the draft changed.

    Each kind may explain the findings of those after it, as wrong names make tensors seem to be missing.
    """
    if donor is not None:  # a config is never made to fit what the donor gave
        fixable = [
            (rule, hit)
            for rule, hit in fixable
            if not isinstance(hit.fix, EditConfig) or donor.restored.isdisjoint(hit.tensors)
        ]
    for kind in (Rewrite, Rename, EditConfig, Untie, Renumber):
        if sum(_apply(draft, rule, hit) for rule, hit in fixable if isinstance(hit.fix, kind)):
            return True
    return donor is not None and donor.restore(draft, [each for each in fixable if isinstance(each[1].fix, Restore)])


def _apply(draft: Draft, rule: str, hit: Hit) -> bool:
    match hit.fix:
        case Rewrite(outcome, defect) if draft.settle(defect, hit.tensors):
            draft.note("rewritten", outcome, rule=rule)
        case Rename(names, removed):
            renamed = _with_parts(draft, {name: names[name] for name in hit.tensors})
            draft.rename(renamed)
            example = f"{hit.tensors[0]} is now {names[hit.tensors[0]]}"
            message = f"Removed {removed} from {counted(len(renamed), 'name')}: {example}."
            draft.note("renamed", message, renamed.values(), rule)
            return bool(renamed)
        case EditConfig(prefix, values):
            return note_config(draft, prefix, dict(values), rule)
        case Untie(prefix, keys, copies):
            for name, original in copies.items():
                draft.tensors[name] = structs.replace(draft.tensors[original], name=name)
                draft.note("tied", f"Stored {name}, a copy of {original}, since no tie fills it now.", [name], rule)
            return note_config(draft, prefix, dict.fromkeys(keys, False), rule)
        case Renumber(first):
            (name,) = hit.tensors
            old = draft.tensors[name]
            (ids,) = load_arrays({name: np.arange(first, first + old.count, dtype=np.int64).reshape(old.shape)}).tensors
            draft.tensors[name] = structs.replace(ids, path=old.path)
            draft.note("renumbered", f"Set {name} to the integers {first} to {first + old.count - 1}.", [name], rule)
        case _:
            return False
    return True


def _with_parts(draft: Draft, names: Mapping[str, str]) -> dict[str, str]:
    """Returns the new names of the stored tensors, where a quantized weight's codes and scales follow its own."""
    parts = stored_parts(draft.tensors, draft.decoded())
    return {
        part: new.removesuffix(".weight") + part.removeprefix(old.removesuffix(".weight"))
        for old, new in names.items()
        for part in parts[old]
    }
