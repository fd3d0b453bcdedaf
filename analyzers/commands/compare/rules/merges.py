"""The rule of `compare` on a merged adapter."""

import math
from collections.abc import Iterator
from typing import Annotated

from tfdebug.analyzers.commands.compare.pairs import MAX_ROUNDED_AWAY, Comparison, hit, rounded_away
from tfdebug.analyzers.core.rule import Hit, rule
from tfdebug.analyzers.core.wording import counted, number, percent

_MERGE_ADVICE = {
    "not applied": "The merge applied nothing. Keep the adapter, and merge again into an unquantized base.",
    "misscaled": "It was merged twice, or with another alpha or rank. Merge again from the base.",
    "no magnitudes": "It was merged as a plain LoRA. Merge again with a tool that knows DoRA, such as PEFT.",
    "not saved": "Merge into a model of the class that was trained, and with tie_word_embeddings off if the head "
    "was trained apart from the embedding.",
    "different": "B comes from another base or adapter, or was trained further. Merge again from the base.",
    "no such module": "The adapter was made for another model, or its names need converting.",
}


@rule("error", "warning", unless=["damaged-file", "non-finite"])
def merge_mismatch(
    comparison: Comparison,
    *,
    lost: Annotated[
        float, "The share of the update that rounding may take. More weakens a real adapter noticeably."
    ] = MAX_ROUNDED_AWAY,
) -> Iterator[Hit]:
    """With `--adapter DIR`: B is not A plus the adapter's update, or differs where the adapter has nothing.

    The update is B·A times alpha over the rank, or what rsLoRA, AdaLoRA and DoRA make of that, with the biases,
    trainable tokens and whole weights that the adapter holds. Each element must agree to within the rounding of a merge
    in that dtype. An update that cannot be computed leaves the report incomplete, and is never a finding.

    A right merge into a coarse dtype still drops each change that is under half a step of its weight. It is a warning
    if that takes much of the update, since B is then nearer to A than the trained model was.

    Remedy: keep the adapter, and merge again into an unquantized base whose names match. Against rounding, merge and
    save in a finer dtype, or serve the adapter unmerged.
    """
    if comparison.merges is None:
        return
    for merge in comparison.merges:
        if merge.is_wrong:
            name = merge.pair.name if merge.pair else merge.module
            state = {
                "not applied": "is the same in A and B, although the adapter changes it",
                "misscaled": f"got {number(merge.applied or 0)} times the adapter's update",
                "no magnitudes": "got B·A without DoRA's magnitudes",
                "not saved": "is trained and saved in the adapter, and B has no such weight",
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
    if (share := rounded_away(comparison.merges)) > lost:
        yield _rounding_hit(comparison, share)
    for index in comparison.moved_outside_adapter():
        pair, size = comparison.pairs[index], comparison.relative_l2[index]
        moved = f"moved by {percent(size)}" if math.isfinite(size) else "moved"
        message = f"{pair.name} {moved}, and the adapter does not touch it."
        yield hit(pair, message, _MERGE_ADVICE["different"], plural="tensors moved outside the adapter")


def _rounding_hit(comparison: Comparison, share: float) -> Hit:
    right = (merge for merge in comparison.merges or () if merge.outcome == "merged" and merge.has_factors)
    names = {merge.pair.name for merge in right if merge.pair}
    indices = [index for index, pair in enumerate(comparison.pairs) if pair.name in names]
    records = comparison.differences.records[indices]
    unchanged = 1 - int(records["changed"].sum()) / max(int(records["count"].sum()), 1)
    return hit(
        [comparison.pairs[index] for index in indices],
        f"The merge lost {percent(share)} of the adapter's update to rounding, and left {percent(unchanged)} of the "
        f"elements of {counted(len(indices), 'adapted weight')} as they were.",
        "Load the base in float32, merge, and save in a finer dtype; or serve the adapter unmerged.",
        severity="warning",
        evidence={"outcome": "rounded away", "applied": 1 - share, "unchanged": unchanged},
    )
