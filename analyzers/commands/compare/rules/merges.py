"""The rule of `compare` on a merged adapter."""

import math
from collections.abc import Iterator
from typing import Annotated

from tfdebug.analyzers.commands.compare.pairs import MAX_ROUNDED_AWAY, Comparison, hit, rounded_away
from tfdebug.analyzers.core.rule import Hit, rule
from tfdebug.analyzers.core.wording import counted, number, percent

_MERGE_ADVICE = {
    "not applied": "The merge applied nothing. Keep the adapter, and merge again into an unquantized base.",
    "misscaled": "The adapter was merged twice, or with a different alpha or rank. Merge again from the base.",
    "no magnitudes": (
        "The adapter was merged as a plain LoRA. Merge again with a tool that supports DoRA, such as PEFT."
    ),
    "not saved": (
        "Merge into the model class that was trained. If the head was trained separately from the embedding, set "
        "tie_word_embeddings to false."
    ),
    "different": "B comes from another base or adapter, or was trained further. Merge again from the base.",
    "no such module": "The adapter was made for another model, or its names need converting.",
}
_STATE_ALPHA = (
    "The merge may be right, since alpha was assumed to equal the rank. Give the adapter's folder, with its "
    "adapter_config.json, and compare again."
)


@rule("error", "warning", unless=["damaged-file", "non-finite"])
def merge_mismatch(
    comparison: Comparison,
    *,
    lost: Annotated[
        float, "The share of the update that rounding may take. More weakens a real adapter noticeably."
    ] = MAX_ROUNDED_AWAY,
) -> Iterator[Hit]:
    """With `--adapter DIR`: B is not A plus the adapter's update, or a weight changed that the adapter does not touch.

    The update is the product of the LoRA factors times alpha over the rank, or its equivalent in rsLoRA, AdaLoRA and
    DoRA. It includes the adapter's biases, trainable tokens and saved modules. Each element must agree to within the
    rounding of a merge in that dtype. `evidence.outcome` names the fault: `not applied`, `misscaled`, `no magnitudes`
    (a DoRA merged as a plain LoRA), `not saved` (a trained head that B lacks), `no such module` or `different`. An
    update that cannot be computed makes the report incomplete, and is never a finding.

    Even a correct merge loses each change that is smaller than half the spacing of the stored dtype. It is a warning
    (`rounded away`) if much of the update is lost in this way, since B is then closer to A than the trained model was.

    Remedy: keep the adapter, and merge again into an unquantized base whose names match. To avoid rounding, merge and
    save in a more precise dtype, or serve the adapter unmerged.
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
                "not saved": "is trained and saved in the adapter, but B has no such weight",
                "different": "in B is not A plus the adapter's update",
                "no such module": "is adapted, but A has no such weight",
            }[merge.outcome]
            is_in_doubt = merge.outcome == "misscaled" and comparison.assumption
            yield Hit(
                message=f"{name} {state}.",
                advice=_STATE_ALPHA if is_in_doubt else _MERGE_ADVICE[merge.outcome],
                tensors=[name],
                evidence={"outcome": merge.outcome, "applied": merge.applied},
                plural="adapted weights are wrong",
            )
    if (share := rounded_away(comparison.merges)) > lost:
        yield _rounding_hit(comparison, share)
    for index in comparison.moved_outside_adapter():
        pair, size = comparison.pairs[index], comparison.relative_l2[index]
        moved = f"changed by {percent(size)}" if math.isfinite(size) else "changed"
        message = f"{pair.name} {moved}, although the adapter does not touch it."
        yield hit(pair, message, _MERGE_ADVICE["different"], plural="tensors changed that the adapter does not touch")


def _rounding_hit(comparison: Comparison, share: float) -> Hit:
    right = (merge for merge in comparison.merges or () if merge.outcome == "merged" and merge.has_factors)
    names = {merge.pair.name for merge in right if merge.pair}
    indices = [index for index, pair in enumerate(comparison.pairs) if pair.name in names]
    records = comparison.differences.records[indices]
    unchanged = 1 - int(records["changed"].sum()) / max(int(records["count"].sum()), 1)
    return hit(
        [comparison.pairs[index] for index in indices],
        f"The merge lost {percent(share)} of the adapter's update to rounding, and left {percent(unchanged)} of the "
        f"elements of {counted(len(indices), 'adapted weight')} unchanged.",
        "Merge in float32 and save in a more precise dtype, or serve the adapter unmerged.",
        severity="warning",
        evidence={"outcome": "rounded away", "applied": 1 - share, "unchanged": unchanged},
    )
