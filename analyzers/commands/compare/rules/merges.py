"""The rule of `compare` on a merged adapter."""

import math
from collections.abc import Iterator

from tfdebug.analyzers.commands.compare.pairs import Comparison, hit
from tfdebug.analyzers.core.rule import Hit, rule
from tfdebug.analyzers.core.wording import number, percent

_MERGE_ADVICE = {
    "not applied": "The merge applied nothing. Keep the adapter, and merge again into an unquantized base.",
    "misscaled": "It was merged twice, or with another alpha or rank. Merge again from the base.",
    "different": "B comes from another base or adapter, or was trained further. Merge again from the base.",
    "no such module": "The adapter was made for another model, or its names need converting.",
}


@rule("error", unless=["damaged-file", "non-finite"])
def merge_mismatch(comparison: Comparison) -> Iterator[Hit]:
    """With `--adapter DIR`: B is not A plus the adapter's update, or differs where the adapter has nothing.

    The update is B·A times alpha over the rank (or its square root, for rsLoRA), and each element must agree to
    within the rounding of a merge in that dtype. Weights that the adapter stores whole are not checked.

    Remedy: keep the adapter, and merge again into an unquantized base whose names match.
    """
    if comparison.merges is None:
        return
    for merge in comparison.merges:
        if merge.outcome != "merged":
            name = merge.pair.name if merge.pair else merge.module
            state = {
                "not applied": "is the same in A and B, although the adapter changes it",
                "misscaled": f"got {number(merge.applied or 0)} times the adapter's update",
                "different": "in B is not A plus the adapter's update",
                "no such module": "is adapted, and A has no such weight",
            }[merge.outcome]
            yield Hit(
                message=f"{name} {state}.",
                advice=_MERGE_ADVICE[merge.outcome],
                tensors=[name],
                evidence={"outcome": merge.outcome, "applied": merge.applied},
                plural="adapted weights are wrong",
            )
    for index in comparison.moved_outside_adapter():
        pair, size = comparison.pairs[index], comparison.relative_l2[index]
        moved = f"moved by {percent(size)}" if math.isfinite(size) else "moved"
        message = f"{pair.name} {moved}, and the adapter does not touch it."
        yield hit(pair, message, _MERGE_ADVICE["different"], plural="tensors moved outside the adapter")
