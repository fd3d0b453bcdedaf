"""The rules of `spectrum`."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from tfdebug.analyzers.commands.spectrum.report import MatrixStats, Spectrum, UpdateStats
from tfdebug.analyzers.common.rules.files import FILE_RULES
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core.rule import Hit, Skip, rule
from tfdebug.analyzers.core.statistics import MIN_PEERS, median, median_high
from tfdebug.analyzers.core.wording import counted, number
from tfdebug.loaders.tensors.checkpoint import Checkpoint
from tfdebug.loaders.tensors.tensor import Tensor


@dataclass(frozen=True)
class Spectra:
    """The subject of the rules: the measured matrices and updates."""

    checkpoints: Sequence[Checkpoint]
    pool: Pool
    matrices: Sequence[MatrixStats]
    updates: Sequence[UpdateStats]
    sources: Mapping[str, Sequence[Tensor]]
    """For a row's name, the tensors behind it."""
    is_selection: bool
    """Whether only some of the tensors were asked for."""

    def hit(self, rows: Sequence[Spectrum], message: str, advice: str, **more: Any) -> Hit:
        """Builds a hit on the tensors behind these rows. `more` are the other fields of `Hit`."""
        tensors = [tensor for row in rows for tensor in self.sources[row.name]]
        files = [tensor.path for tensor in tensors] if self.checkpoints[0].files else []
        return Hit(message=message, advice=advice, tensors=[tensor.name for tensor in tensors], files=files, **more)


@rule("error")
def non_finite(spectra: Spectra) -> Iterator[Hit]:
    """A matrix, its base or an adapter's factor holds NaN or Inf, so it has no singular values.

    Its statistics are null, and it is not counted among its peers. Vectors are not read.

    Remedy: `tfdebug inspect` gives their positions. Go back to the last finite checkpoint.
    """
    reported = set()
    for row in (*spectra.matrices, *spectra.updates):
        if row.non_finite and row.label not in reported:
            reported.add(row.label)
            in_base = isinstance(row, UpdateStats) and row.lora_rank is None
            yield spectra.hit(
                [row],
                f"{row.label} holds {row.non_finite:,} NaN or Inf{' in the base' if in_base else ''}.",
                "`tfdebug inspect` gives their positions. Go back to the last finite checkpoint.",
                evidence={"count": row.non_finite},
                plural="tensors hold NaN or Inf",
            )


@rule("warning", "info")
def rank_collapse(
    spectra: Spectra,
    *,
    ratio: Annotated[float, "Its `rank_99` over its peers' median. Good models go down to 0.45."] = 0.05,
    note_ratio: Annotated[float, "The same for `rank_90`, and only a note: good models go down to 0.13."] = 0.15,
) -> Iterator[Hit | Skip]:
    """A matrix has far fewer directions in use than its peers of the same shape.

    It is a warning if 99% of its squared norm lies in a small fraction of the directions that its peers need: the
    layer passes on almost nothing else. If that is true only of 90%, a few directions dominate and the rest is
    intact, as in a few blocks of some good models, and it is a note.

    Remedy: measure earlier checkpoints to find when it began, and look at the learning rate and weight decay there.
    """
    families: dict[object, list[tuple[MatrixStats, int, int]]] = defaultdict(list)
    for row in spectra.matrices:
        if row.rank_90 is not None and row.rank_99 is not None:
            families[row.group, row.shape].append((row, row.rank_90, row.rank_99))
    peers = [family for family in families.values() if len(family) >= MIN_PEERS]
    if spectra.matrices and not peers:
        yield Skip(f"no {MIN_PEERS} matrices share a role and a shape")
    for family in peers:
        usual_90, usual_99 = median_high(each[1] for each in family), median_high(each[2] for each in family)
        for row, rank_90, rank_99 in family:
            is_collapsed = rank_99 < ratio * usual_99
            if is_collapsed or rank_90 < note_ratio * usual_90:
                share, rank, usual = (99, rank_99, usual_99) if is_collapsed else (90, rank_90, usual_90)
                state = f"has {share}% of its squared norm in {counted(rank, 'direction')}" if rank else "is all zeros"
                yield spectra.hit(
                    [row],
                    f"{row.label} {state}, while similar matrices need {usual:,} of {min(row.shape):,}.",
                    "Measure earlier checkpoints to find when it began, and look at the learning rate and weight "
                    "decay there. If `tfdebug inspect` finds outliers in it, those are the cause.",
                    severity="warning" if is_collapsed else "info",
                    evidence={f"rank_{share}": rank, "peers": usual, "stable_rank": row.stable_rank},
                    plural="tensors use far fewer directions than similar ones",
                )


@rule("info")
def alpha_range(
    spectra: Spectra,
    *,
    low: Annotated[float, "WeightWatcher calls a layer below this over-trained."] = 2.0,
    high: Annotated[float, "WeightWatcher calls a layer above this under-trained."] = 6.0,
) -> Iterator[Hit]:
    """The power-law exponent of a matrix's eigenvalues lies outside the range that WeightWatcher calls well trained.

    Most good models have such layers, and a fit on a short tail is noisy.

    Remedy: none by itself. Compare checkpoints of one run, or models of one family.
    """
    fitted = [(row, row.power_law.alpha) for row in spectra.matrices if row.power_law]
    below = [row for row, alpha in fitted if alpha < low]
    above = [row for row, alpha in fitted if alpha > high]
    if below or above:
        sides = [
            f"{side} in {len(rows):,}" for side, rows in ((f"under {low:g}", below), (f"over {high:g}", above)) if rows
        ]
        yield spectra.hit(
            [*below, *above],
            f"The power-law exponent alpha is {' and '.join(sides)} of "
            f"{counted(len(fitted), 'matrix', 'matrices')}, as in many good models.",
            "Compare checkpoints of one run, or models of one family.",
            evidence={"below": len(below), "above": len(above)},
        )


@rule("info")
def correlation_traps(spectra: Spectra) -> Iterator[Hit]:
    """With `--traps`: a matrix has eigenvalues beyond the random bulk even after its values are shuffled.

    Shuffling destroys what was learned, so what stands out then is a few very large values. Good models have some.

    Remedy: none by itself. They are the values that quantization will serve worst.
    """
    for row in sorted(spectra.matrices, key=lambda row: -(row.traps or 0)):
        if row.traps:
            yield spectra.hit(
                [row],
                f"{row.label} has {counted(row.traps, 'eigenvalue')} beyond the random bulk after shuffling.",
                "`tfdebug inspect --tensor` shows the large values behind them.",
                evidence={"traps": row.traps},
                plural="tensors have correlation traps",
            )


@rule("info")
def unused_rank(
    spectra: Spectra,
    *,
    share: Annotated[float, "The share of the LoRA's rank in use. With half in use, half the size would do."] = 0.5,
) -> Iterator[Hit]:
    """A LoRA's update lies in far fewer directions than its factors have.

    The used rank is the fewest singular values of B·A that hold 99% of its squared norm.

    Remedy: a lower rank would hold the same update. Whether it would learn it is another matter.
    """
    used = [(row, row.rank_99, row.lora_rank) for row in spectra.updates if row.rank_99 and row.lora_rank]
    idle = [(row, rank, lora_rank) for row, rank, lora_rank in used if rank <= share * lora_rank]
    if idle:
        rank = median(each[1] for each in idle)
        lora_rank = median(each[2] for each in idle)
        yield spectra.hit(
            [row for row, _, _ in idle],
            f"In {len(idle):,} of {counted(len(used), 'module')}, 99% of the update lies in a median of {number(rank)} "
            f"of its {number(lora_rank)} directions.",
            "A lower rank would hold the same update.",
            evidence={"used": rank, "rank": lora_rank},
        )


def is_empty_adapter(checkpoint: Checkpoint) -> bool:
    return checkpoint.is_empty and any(component.is_adapter for component in checkpoint.components)


@rule("error")
def dead_adapter(spectra: Spectra) -> Iterator[Hit]:
    """A LoRA holds no tensors, or all its updates are zero, so it has no rank and changes nothing.

    B starts at zero, so no gradient reached it. This is not judged on a selection of its modules.

    Remedy: check `requires_grad`, the optimizer's parameters, and input gradients under gradient checkpointing.
    """
    if is_empty_adapter(spectra.checkpoints[0]):
        yield Hit(message="The adapter holds no tensors.", advice="Look for an intact intermediate checkpoint.")
    adapted = [row for row in spectra.updates if row.lora_rank]
    if adapted and not spectra.is_selection and all(row.frobenius_norm == 0 for row in adapted):
        yield spectra.hit(
            adapted,
            f"B·A is zero in all of {counted(len(adapted), 'module')}, so the adapter changes nothing.",
            "No gradient reached it. `tfdebug inspect` says which factors are zero.",
        )


RULES = (*FILE_RULES, non_finite, dead_adapter, rank_collapse, unused_rank, correlation_traps, alpha_range)
