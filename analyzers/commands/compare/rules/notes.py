"""Notes that explain a change."""

from collections import defaultdict
from collections.abc import Iterator

from tfdebug.analyzers.commands.compare.pairs import Comparison, Pair, hit, related
from tfdebug.analyzers.commands.compare.report import ChangedElement
from tfdebug.analyzers.core.rule import Hit, rule
from tfdebug.analyzers.core.wording import counted, listed, percent
from tfdebug.loaders.checkpoints.tokenizer import tokenizer_or_reason


@rule("info", unless=["non-finite", "conversion-error"])
def isolated_changes(comparison: Comparison) -> Iterator[Hit]:
    """Only a few elements of a tensor changed, or only a few rows of an embedding.

    Single flipped bits point to faulty memory or storage. A few changed rows are the tokens that were trained.

    Remedy: for flipped bits, copy the file again and check the hardware.
    """
    for pair in comparison.pairs:
        if pair.elements:
            flips = any(element.flipped_bit is not None for element in pair.elements)
            yield hit(
                pair,
                f"{pair.name} differs in {counted(len(pair.elements), 'element')}: "
                f"{listed([_describe(element) for element in pair.elements])}.",
                "Single flipped bits point to faulty memory or storage. Copy the file again."
                if flips
                else "If nothing was meant to change them, copy the file again.",
                plural="tensors differ in a few elements",
            )
        elif pair.rows:
            tokenizer = None
            if comparison.embeds_tokens(pair):
                found = (tokenizer_or_reason(side.anatomy.components[0]) for side in (comparison.b, comparison.a))
                tokenizer = next((each for each in found if not isinstance(each, str)), None)
            rows = [tokenizer.describe(row) if tokenizer else row for row in pair.rows]
            message = f"{pair.name} differs only in {counted(len(rows), 'row')}: {listed(rows, most=8)}."
            yield hit(
                pair,
                message,
                "That is expected if only these rows were trained or added.",
                evidence={"rows": pair.rows},
            )


def _describe(element: ChangedElement) -> str:
    old, new = ("NaN or Inf" if value is None else f"{value:.9g}" for value in (element.a, element.b))
    bit = "" if element.flipped_bit is None else f" (bit {element.flipped_bit} flipped)"
    return f"{element.index} from {old} to {new}{bit}"


@rule("info", unless=["conversion-error", "unchanged-tensors"])
def scaled_tensors(comparison: Comparison) -> Iterator[Hit]:
    """A tensor in B is A's times one number, to within rounding.

    Conversions fold constants such as an attention scale into weights, and merges weight their inputs.

    Remedy: check that the code that loads B does not apply the same factor again.
    """
    for pair in (comparison.pairs[index] for index in comparison.having("scaled")):
        advice = "If a conversion folded a constant in, check that B's code does not apply it again."
        yield hit(
            pair,
            f"{pair.name}: {pair.explanation}.",
            advice,
            evidence={"scale": pair.scale},
            plural="tensors are scaled",
        )


@rule("info")
def cast_losses(comparison: Comparison) -> Iterator[Hit]:
    """A cast flushed small values to zero, or took large ones past the dtype's range.

    An overflow that gave Inf or NaN is also `non-finite`.

    Remedy: if those values matter, keep their tensors in a wider dtype.
    """
    records = comparison.differences.records

    def lost(index: int) -> int:
        return int(records["overflowed"][index] + records["flushed"][index])

    lossy = [index for index in comparison.having("cast") if records["changed"][index] and lost(index)]
    if lossy:
        overflowed, flushed = (int(records[key][lossy].sum()) for key in ("overflowed", "flushed"))
        worst = max(lossy, key=lambda index: lost(index) / records["count"][index])
        share = lost(worst) / records["count"][worst]
        yield hit(
            [comparison.pairs[index] for index in lossy],
            f"In the cast, {flushed:,} values flushed to zero and {overflowed:,} overflowed; "
            f"{comparison.pairs[worst].name} lost the most ({percent(share)} of its values).",
            "If those values matter, keep their tensors in a wider dtype.",
            evidence={"flushed": flushed, "overflowed": overflowed},
        )


_HOW = {
    "prefix": "by ignoring wrapper prefixes and legacy names",
    "rename": "by --rename or by llama.cpp's names",
    "content": "by content",
    "similarity": "by similar values, which is a guess",
    "tie": "as tied weights that one side stores once",
    "fusion": "as the parts of a fused tensor",
}


@rule("info", needs=[related])
def renamed_tensors(comparison: Comparison) -> Iterator[Hit]:
    """Tensors were paired although their names differ.

    The note says how they were paired, and so does each tensor's `matched_by`: without wrapper prefixes (`prefix`),
    through `--rename` or llama.cpp's names (`rename`), by equal values (`content`), as tied weights (`tie`), as the
    parts of a fused tensor (`fusion`), or by similar values, which is a guess (`similarity`).

    Remedy: none is needed. To replace a guess, give `--rename`.
    """
    by_method: dict[str, list[Pair]] = defaultdict(list)
    for pair in comparison.pairs:
        if pair.matched_by in _HOW:
            by_method[pair.matched_by].append(pair)
    for method, pairs in by_method.items():
        first = pairs[0]
        how = "by llama.cpp's names" if method == "rename" and not comparison.options.rename else _HOW[method]
        example = f"{first.name} ({first.explanation})" if method in ("tie", "fusion") else " with ".join(first.names)
        yield hit(
            pairs,
            f"{counted(len(pairs), 'tensor was', 'tensors were')} paired {how}, such as {example}.",
            "Check the guesses under --all, or replace them with --rename."
            if method == "similarity"
            else "Nothing to do.",
            evidence={"matched_by": method},
        )
