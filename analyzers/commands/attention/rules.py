"""The rules of `attention`."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, get_args

from tfdebug.analyzers.commands.attention.maps import MeasuredMaps
from tfdebug.analyzers.commands.attention.report import HeadStats, Pattern
from tfdebug.analyzers.common.rules.files import FILE_RULES
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core.rule import Hit, Skip, rule
from tfdebug.analyzers.core.statistics import median
from tfdebug.analyzers.core.wording import counted, listed, number, numbered, percent
from tfdebug.analyzers.model.heads.layout import Layer
from tfdebug.loaders.tensors.checkpoint import Checkpoint


@dataclass(frozen=True)
class Attention:
    """What the rules of `attention` judge."""

    checkpoints: list[Checkpoint]
    pool: Pool
    layers: list[tuple[Layer, list[HeadStats]]]
    maps: list[MeasuredMaps]
    step: int | None
    non_finite_matrices: list[str]
    """Of the matrices with rows of no head, those that hold NaN or Inf."""

    def stack_medians(self, statistic: str) -> dict[str, float]:
        """Returns each stack's median of a field of `HeadStats`, over the heads where it is positive."""
        values: dict[str, list[float]] = defaultdict(list)
        for layer, heads in self.layers:
            values[layer.stack] += filter(None, (getattr(head, statistic) for head in heads))
        return {stack: median(each) if each else 0 for stack, each in values.items()}


def _needs_weights(attention: Attention) -> str | None:
    return None if attention.layers else "no attention weights were read; give them as PATH, and the maps with --maps"


def _needs_maps(attention: Attention) -> str | None:
    return None if attention.maps else "no attention maps were read; give them with --maps"


@rule("error")
def non_finite(attention: Attention) -> Iterator[Hit]:
    """A head's weights or its attention maps hold NaN or Inf.

    Rows of padding are left out. In a map, the usual causes are logits that overflow float16, and a row whose keys
    are all masked.

    Remedy: for weights, go back to an earlier checkpoint. For maps, look at the first such layer's inputs and mask.
    """
    elsewhere = dict.fromkeys(attention.non_finite_matrices)
    for layer, heads in attention.layers:
        for part in "qkvo":
            if bad := [head.head for head in heads if getattr(head, f"{part}_norm") is None]:
                name = getattr(layer, part).tensor.name
                elsewhere.pop(name, None)
                yield Hit(
                    message=f"{name} holds NaN or Inf in the {part.upper()} of {numbered('head', bad)}.",
                    advice="Go back to an earlier checkpoint; `tfdebug inspect` gives the positions.",
                    tensors=[name],
                    evidence={"heads": bad},
                    plural="attention matrices hold NaN or Inf",
                )
    for name in elsewhere:
        yield Hit(
            message=f"{name} holds NaN or Inf, in a gate or in rows that all heads share.",
            advice="Go back to an earlier checkpoint; `tfdebug inspect` gives the positions.",
            tensors=[name],
            plural="attention matrices hold NaN or Inf",
        )
    for maps in attention.maps:
        if maps.non_finite:
            yield Hit(
                message=f"{maps.tensor.name} holds NaN or Inf in {counted(maps.non_finite, 'row')}.",
                advice="Look for logits that overflow float16, and for rows whose keys are all masked.",
                tensors=[maps.tensor.name],
                step=attention.step,
                evidence={"rows": maps.non_finite},
                plural="layers' maps hold NaN or Inf",
            )


@rule("warning", "info", needs=[_needs_weights])
def dead_head(
    attention: Attention,
    *,
    ratio: Annotated[float, "A head's OV norm or logit scale over the median, below which it gets a note."] = 1e-3,
) -> Iterator[Hit]:
    """A head writes nothing, or its weights cannot choose among tokens.

    A head whose V or O is exactly zero is a warning. Weight decay shrinks unused heads in good models too, so one that
    is merely tiny gets a note, as does one whose QK product is next to nothing.

    Remedy: unless it was pruned on purpose, look for a conversion or a merge that left a slice unfilled.
    """
    ov_norms = attention.stack_medians("ov_norm")
    scales = attention.stack_medians("logit_scale")
    for layer, heads in attention.layers:
        zero = [h.head for h in heads if h.ov_norm == 0]
        tiny = [h.head for h in heads if h.ov_norm and h.ov_norm < ratio * ov_norms[layer.stack]]
        flat = [h.head for h in heads if _is_flat(h, ratio * scales[layer.stack])]
        for numbers, parts, problem in (
            (zero, (layer.v, layer.o), "an all-zero V or O"),
            (tiny, (layer.v, layer.o), "almost no output"),
            ([head for head in flat if head not in zero + tiny], (layer.q, layer.k), "a near-zero QK product"),
        ):
            if numbers:
                yield Hit(
                    message=f"{layer.name} has {problem} in {numbered('head', numbers)}.",
                    advice="Unless they were pruned on purpose, look for a conversion that left a slice unfilled."
                    if numbers is zero
                    else "Good models have such heads too. They are the first candidates for pruning.",
                    tensors=[part.tensor.name for part in parts],
                    severity="warning" if numbers is zero else "info",
                    evidence={"layer": layer.name, "heads": numbers},
                    plural=f"matrices belong to layers where heads have {problem}",
                )


def _is_flat(head: HeadStats, least_scale: float) -> bool:
    """Whether a head has next to no QK product. A norm on queries and keys undoes any smallness but zero."""
    return 0 in (head.q_norm, head.k_norm) if head.logit_scale is None else head.logit_scale <= least_scale


@rule("warning", needs=[_needs_weights])
def duplicate_head(
    attention: Attention,
    *,
    cosine: Annotated[float, "The least cosine of Q, K and V from which two heads count as one."] = 0.999,
) -> Iterator[Hit]:
    """Two heads of a layer have the same Q, K and V.

    They compute the same thing. Heads that share a key and a value, as in grouped-query attention, count only if
    their queries match too.

    Remedy: look for a conversion that repeated a slice, or tensor-parallel ranks that were given the same seed.
    """
    for layer, heads in attention.layers:
        pairs = {
            (min(h.head, h.nearest_head), max(h.head, h.nearest_head))
            for h in heads
            if h.nearest_head is not None and (h.similarity or 0) >= cosine
        }
        if pairs:
            yield Hit(
                message=f"In {layer.name}, {listed([f'head {b} repeats head {a}' for a, b in sorted(pairs)])}.",
                advice="Look for a conversion that repeated a slice, or tensor-parallel ranks with the same seed.",
                tensors=[layer.q.tensor.name],
                evidence={"layer": layer.name, "pairs": [list(pair) for pair in sorted(pairs)]},
                plural="layers have heads that repeat each other",
            )


@rule("info", needs=[_needs_weights])
def logit_scale(
    attention: Attention,
    *,
    ratio: Annotated[float, "A multiple of the median head's scale. Good models exceed it too."] = 10,
) -> Iterator[Hit | Skip]:
    """A head's bound on its attention logits is far above that of the others in its stack.

    Logits that keep growing make attention collapse and training diverge (Wortsman et al., arXiv 2309.14322). The
    bound has no agreed healthy range, and says nothing where queries and keys are normalised. It is the largest
    singular value of QᵀK over the square root of the head size, times the gain of the norm before it where that can be
    found. It ignores biases, rotary positions and a model's own scaling.

    Remedy: `tfdebug run` follows it across checkpoints. If it grows, normalise queries and keys, or lower the rate.
    """
    medians = attention.stack_medians("logit_scale")
    high = [
        (head.logit_scale / medians[layer.stack], layer, head)
        for layer, heads in attention.layers
        for head in heads
        if head.logit_scale and head.logit_scale > ratio * medians[layer.stack]
    ]
    if normalised := sum(layer.normalises_qk for layer, _ in attention.layers):
        yield Skip(
            f"queries and keys are normalised in {counted(normalised, 'layer')}, so the weights do not bound the logits"
        )
    if high:
        times, layer, head = max(high, key=lambda each: each[0])
        others = f"; {len(high):,} heads are over {number(ratio)} times the median" if len(high) > 1 else ""
        worst_first = [layer, *(each for _, each, _ in high)]
        yield Hit(
            message=f"Head {head.head} of {layer.name} has a logit scale of {number(head.logit_scale or 0)}, "
            f"{number(times)} times the median head's{others}.",
            advice="That matters only if it keeps growing from one checkpoint to the next.",
            tensors=list(dict.fromkeys(each.q.tensor.name for each in worst_first)),
            evidence={"layer": layer.name, "head": head.head, "ratio": times},
        )


@rule("info", needs=[_needs_maps])
def attention_collapse(
    attention: Attention,
    *,
    entropy: Annotated[float, "The relative entropy below which a row is as good as one-hot."] = 0.02,
) -> Iterator[Hit]:
    """Every head of a layer puts all its attention on one token.

    Single heads do so in good models. Across a layer it goes with unstable training (Zhai et al., arXiv 2303.06296).

    Remedy: look at that layer's logit scale, and check that logits are divided by the square root of the head size.
    """
    for maps in attention.maps:
        known = [head.relative_entropy for head in maps.heads if head.relative_entropy is not None]
        if known and max(known) < entropy:
            yield Hit(
                message=f"No head of {maps.tensor.name} has more than {percent(max(known))} of the maximum entropy.",
                advice="Check its logit scale, and that the logits are divided by the square root of the head size.",
                tensors=[maps.tensor.name],
                step=attention.step,
                evidence={"relative_entropy": max(known)},
                plural="layers attend to one token in every head",
            )


def count_patterns(attention: Attention) -> str:
    """Returns how many heads show each pattern, as a phrase for the headline."""
    found = [head.pattern for maps in attention.maps for head in maps.heads]
    return listed([f"{found.count(kind):,} {kind}" for kind in get_args(Pattern) if kind in found])


RULES = (*FILE_RULES, non_finite, dead_head, duplicate_head, logit_scale, attention_collapse)
