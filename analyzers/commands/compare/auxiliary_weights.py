"""Compares the weights stored beside the two models, such as their EMA copies. They are paired by name only."""

import re

from msgspec import structs

from tfdebug.analyzers.commands.compare.options import CompareOptions
from tfdebug.analyzers.commands.compare.pairs import ComparedModel, Comparison, Pair, closeness_of, pair_of
from tfdebug.analyzers.commands.compare.relations import measure_and_explain
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core import globs
from tfdebug.analyzers.core.report import UNPAIRED, Skipped
from tfdebug.analyzers.core.wording import listed, valid_text
from tfdebug.analyzers.model.anatomy import Anatomy


def other_weights(side: ComparedModel, options: CompareOptions) -> ComparedModel:
    """Returns a side's selected auxiliary weights, as a model of their own."""
    tensors = [] if options.tensor is not None else side.checkpoint.other_weights
    chosen = globs.select([tensor.name for tensor in tensors], options.include, options.exclude)
    return structs.replace(side, anatomy=Anatomy([tensors[index] for index in chosen]))


def compare_shared(a: ComparedModel, b: ComparedModel, options: CompareOptions, pool: Pool) -> Comparison | None:
    """Compares the sets of auxiliary weights that both checkpoints hold. Returns None if they share none."""
    shared = set(_top_keys(a)) & set(_top_keys(b))
    pairs: list[Pair] = []
    for index, tensor in enumerate(a.anatomy.tensors):
        if (other := b.anatomy.index_of.get(tensor.name)) is not None:
            pairs.append(pair_of(a, index, tensor, b.anatomy.tensors[other], "name"))
        elif top_key(tensor.name) in shared:
            pairs.append(pair_of(a, index, tensor, None))
    for index, tensor in enumerate(b.anatomy.tensors):
        if tensor.name not in a.anatomy.index_of and top_key(tensor.name) in shared:
            pairs.append(pair_of(b, index, None, tensor))
    if not pairs:
        return None
    differences = measure_and_explain(pairs, pool, closeness_of(options))
    return Comparison(a=a, b=b, pairs=pairs, differences=differences, options=options, pool=pool)


def unpaired_notes(a: ComparedModel, b: ComparedModel) -> list[Skipped]:
    """Returns a note on the sets of auxiliary weights that only one side holds."""
    notes = []
    for letter, side, other in (("A", a, b), ("B", b, a)):
        theirs = set(_top_keys(other))
        if keys := [key for key in _top_keys(side) if key not in theirs]:
            notes.append(Skipped(UNPAIRED, valid_text(f"{listed(keys)}, extra weights that only {letter} has")))
    return notes


def top_key(name: str) -> str:
    """Returns the first part of a name, which says what set of weights it belongs to."""
    return re.split(r"[./]", name, maxsplit=1)[0]


def _top_keys(side: ComparedModel) -> list[str]:
    return list(dict.fromkeys(top_key(tensor.name) for tensor in side.anatomy.tensors))
