"""Rules on the values within one tensor."""

from collections.abc import Iterator

from tfdebug.analyzers.roles import Role
from tfdebug.analyzers.rule import Hit, rule
from tfdebug.analyzers.weights.model import Model, values
from tfdebug.analyzers.wording import listed


@rule("error", needs=[values])
def non_finite(model: Model) -> Iterator[Hit]:
    """A tensor holds NaN or Inf.

    One such weight spreads to every output that it touches. An attention mask may hold −Inf, but not NaN.

    Remedy: go back to the last finite checkpoint. If only batch-norm statistics are hit, recompute them.
    """
    figures = model.figures
    faulty = model.where((figures["nan"] > 0) | ((figures["inf"] > 0) & ~model.anatomy.having(Role.MASK)))
    for index in faulty:
        nan, inf = int(figures["nan"][index]), int(figures["inf"][index])
        first = model.position(index, figures["first_non_finite"][index])
        counts = listed([f"{count:,} {kind}" for count, kind in ((nan, "NaN"), (inf, "Inf")) if count])
        place = f", {'at' if nan + inf == 1 else 'starting at'} {first}" if first else ""
        yield model.hit(
            index,
            f"{model.tensors[index].name} holds {counts}{place}.",
            "Go back to the last finite checkpoint, and lower the learning rate or train in bfloat16.",
            evidence={"nan": nan, "inf": inf, "first_index": first},
            plural="tensors hold NaN or Inf",
        )
