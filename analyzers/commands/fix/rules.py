"""The rules of `fix`, which also reports what the rules of `inspect` still find."""

from collections.abc import Iterator, Sequence
from statistics import median
from typing import Annotated

from msgspec import Struct

from tfdebug.analyzers.common.export.target import cast_overflow
from tfdebug.analyzers.core.rule import Hit, rule
from tfdebug.analyzers.core.wording import counted


class Donation(Struct):
    """A donor that gave tensors, and how alike the two checkpoints are in some of the others."""

    label: str
    cosines: Sequence[float]


@rule("warning")
def unrelated_donor(
    donation: Donation,
    *,
    cosine: Annotated[float, "Matrices of independent runs are near 0, and those of a fine-tune near 1."] = 0.2,
) -> Iterator[Hit]:
    """Tensors were restored from a checkpoint that has nothing else in common with the model.

    They fit in name and shape, so the model loads, but its other layers never learned to work with them. The check is
    the median cosine over the first values of a few matrices that both hold.

    Remedy: take them from an earlier checkpoint of the same run, or from its base model.
    """
    if donation.cosines and (found := median(donation.cosines)) < cosine:
        yield Hit(
            message=f"{donation.label} looks unrelated to the model: the median cosine of "
            f"{counted(len(donation.cosines), 'matrix', 'matrices')} that both hold is {found:.2f}.",
            advice="The restored tensors will act as noise. Take them from the same run, or from its base model.",
            evidence={"cosine": found},
        )


RULES = (cast_overflow, unrelated_donor)
