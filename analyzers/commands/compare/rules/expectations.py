"""The rules of `compare` that hold it to what the user said to expect."""

from collections.abc import Iterator, Sequence

from tfdebug.analyzers.commands.compare.pairs import SAME_VALUES, Comparison, Pair, closeness_of, hit
from tfdebug.analyzers.core import globs
from tfdebug.analyzers.core.rule import Hit, rule
from tfdebug.analyzers.core.wording import number, position


def matching(pairs: Sequence[Pair], patterns: Sequence[str]) -> list[int]:
    """Returns the indices of the pairs that have a matching name on either side."""
    matches = globs.matcher(patterns)
    return [index for index, pair in enumerate(pairs) if any(map(matches, pair.names))] if patterns else []


def _inequality(comparison: Comparison, index: int) -> str | None:
    """Returns how a pair differs, as words to follow its name, or None if it is equal within the tolerances."""
    pair, record = comparison.pairs[index], comparison.differences.records[index]
    if pair.a is None or pair.b is None:
        return f"is only in {'A' if pair.a else 'B'}"
    if pair.relation == "unread":
        return f"could not be read ({pair.explanation})"
    if pair.a.shape != pair.b.shape:
        return f"is {list(pair.a.shape)} in A and {list(pair.b.shape)} in B{pair.aside}"
    if pair.undone or (pair.is_rearranged and pair.relation == "changed"):  # perhaps measured in another layout
        return f"differs{pair.aside}"
    tolerant = closeness_of(comparison.options) is not None
    if not (count := int(record["not_close" if tolerant else "changed"])):
        return None
    largest = f", by up to {number(record['largest'])} at {position(record['largest_at'], pair.a.shape)}"
    beyond = " beyond the tolerance" if tolerant else ""
    return (
        f"differs{beyond} in {count:,} of {record['count']:,} values{largest if record['largest'] else ''}{pair.aside}"
    )


@rule("error", unless=["damaged-file", "non-finite", "conversion-error"])
def not_equal(comparison: Comparison) -> Iterator[Hit]:
    """With `--expect-equal`: a tensor differs, has no counterpart, or could not be read.

    Names and dtypes may differ, as long as the values are equal. `--rtol` and `--atol` allow what
    `numpy.isclose(a, b)` does, element by element; a lossy cast needs them. Against GGUF or ONNX, what the format
    requires, such as the rotary permutation, is no difference.

    Remedy: if the difference is rounding, give a tolerance. Otherwise the other findings say what kind it is.
    """
    if comparison.options.expect_equal:
        for part in comparison.parts:
            yield from _unequal(part, "`--tensor NAME`" if part is comparison else "`--key KEY`")


def _unequal(comparison: Comparison, detail_flag: str) -> Iterator[Hit]:
    changed = comparison.differences.records["changed"].tolist()
    for index, pair in enumerate(comparison.pairs):
        if pair.is_left_out:
            continue
        if (changed[index] or pair.relation not in SAME_VALUES) and (difference := _inequality(comparison, index)):
            if pair.relation in ("added", "removed") and (comparison.b if pair.a else comparison.a).may_hide_tensors:
                continue
            advice = f"B is not a faithful copy of A. {detail_flag} shows where they differ."
            if pair.relation == "cast":
                advice = (
                    "The cast rounded the values. Allow that with --rtol (bfloat16: 0.004, float16: 0.0005) and --atol."
                )
            yield hit(pair, f"{pair.name} {difference}.", advice, plural="tensors are not equal")


@rule("error", unless=["damaged-file"])
def expectation_failed(comparison: Comparison) -> Iterator[Hit]:
    """With `--expect-frozen GLOB` or `--expect-changed GLOB`: a tensor moved that should not, or did not that should.

    A cast counts as unchanged, and so does a difference within `--rtol` and `--atol`. `--expect-changed` passes over
    masks, indices and other buffers, unless it matches nothing else.

    Remedy: check `requires_grad`, and which parameters the optimizer was given.
    """
    pairs, options = comparison.pairs, comparison.options
    for index in matching(pairs, options.expect_frozen):
        if pairs[index].relation != "cast" and (difference := _inequality(comparison, index)):
            yield hit(
                pairs[index],
                f"{pairs[index].name} should be frozen, but {difference}.",
                "Set requires_grad to false and keep the tensor out of the optimizer, since weight decay also "
                "changes it. Running statistics change unless their layer is in eval mode.",
                plural="tensors should be frozen but changed",
            )
    for glob in options.expect_changed:
        matched = matching(pairs, [glob])
        for index in [index for index in matched if pairs[index].is_learned] or matched:
            pair = pairs[index]
            if pair.relation in ("removed", "unread"):
                state = "is absent from B" if pair.b is None else "could not be read"
            elif pair.relation == "cast" or _inequality(comparison, index) is None:
                state = "has not"
            else:
                continue
            yield hit(
                pair,
                f"{pair.name} should have changed, but {state}.",
                "No update reached it. Check requires_grad, the optimizer's parameters, and any detach() above it.",
                plural="tensors that should have changed have not",
            )
