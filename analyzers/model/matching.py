"""Pairs tensors by name: exactly, without wrappers and old spellings, by the user's renames, and by llama.cpp's."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

from msgspec import structs

from tfdebug.analyzers.model import llama_cpp
from tfdebug.analyzers.model.adapters import has_adapter_name, without_adapter_name
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.tensors.parameter_names import without_wrappers
from tfdebug.loaders.tensors.tensor import Tensor

MatchedBy = Literal["name", "prefix", "rename", "content", "similarity", "tie", "fusion"]
"""How two tensors were paired. `similarity` is a guess: the nearest tensor of the same shape."""

_OLD_SPELLINGS = {"gamma": "weight", "beta": "bias"}
_MAX_PREFIX_DEPTH = 3
_MAX_PREFIXES = 4
_MAX_VOTES_PER_NAME = 8

Renamer = Callable[[str], str]


class Matching:
    """Which tensors are paired so far, by their indices on each side."""

    def __init__(self, a: Sequence[Tensor], b: Sequence[Tensor]) -> None:
        self.tensors = a, b
        self.pairs: dict[int, tuple[int, MatchedBy]] = {}
        self.free = dict.fromkeys(range(len(a))), dict.fromkeys(range(len(b)))

    def add(self, a: int, b: int, how: MatchedBy) -> None:
        self.pairs[a] = b, how
        del self.free[0][a], self.free[1][b]

    def join(self, key_a: Renamer, key_b: Renamer, how: MatchedBy) -> None:
        """Pairs the free tensors whose normalised names are equal, unless that is ambiguous on either side."""
        if all(self.free):
            keys_a, keys_b = self._keys(0, key_a), self._keys(1, key_b)
            for key, a in keys_a.items():
                if a is not None and (b := keys_b.get(key)) is not None:
                    self.add(a, b, how)

    def _keys(self, side: int, normalise: Renamer) -> dict[str, int | None]:
        keys: dict[str, int | None] = {}
        for index in self.free[side]:
            key = normalise(self.tensors[side][index].name)
            keys[key] = None if key in keys else index
        return keys


def canonical_name(name: str) -> str:
    """Returns the name without wrapper prefixes, and with `weight` and `bias` for the old `gamma` and `beta`."""
    module, dot, leaf = without_wrappers(name).rpartition(".")
    return module + dot + _OLD_SPELLINGS.get(leaf, leaf)


def canonical_saved_name(name: str) -> str:
    """Returns the canonical name that PEFT would save this parameter under, which lacks the adapter's name."""
    return canonical_name(without_adapter_name(name))


def parse_renames(renames: Sequence[str]) -> Renamer:
    """Returns a function that applies each REGEX=REPLACEMENT to a name in turn."""
    steps = []
    for rename in renames:
        found = re.fullmatch(r"((?:\(\?<?=|[^=])+)=(.*)", rename, re.DOTALL)  # a look-around's = is no separator
        if found is None:
            raise TfdebugError(f"--rename {rename!r}: expected REGEX=REPLACEMENT")
        try:
            re.compile(found[1]).sub(found[2], "")
        except (re.error, IndexError) as error:
            raise TfdebugError(f"--rename {rename!r}: {error}") from error
        steps.append((re.compile(found[1]), found[2]))

    def normalise(name: str) -> str:
        for pattern, replacement in steps:
            name = pattern.sub(replacement, name)
        return name

    return normalise


def match_names(a: Sequence[Tensor], b: Sequence[Tensor], rename: Renamer | None = None) -> Matching:
    """Pairs the tensors of two models by name, from the surest way of matching to the loosest."""
    matching = Matching(a, b)
    matching.join(str, str, "name")
    _join_loosely(matching, canonical_name, canonical_name, "prefix")
    if rename is not None:  # it may have been written for either side
        matching.join(rename, str, "rename")
        matching.join(str, rename, "rename")
        _join_loosely(matching, lambda name: canonical_name(rename(name)), canonical_name, "rename")
        _join_loosely(matching, canonical_name, lambda name: canonical_name(rename(name)), "rename")
    if all(matching.free):
        _join_llama_cpp(matching)
    return matching


def _join_llama_cpp(matching: Matching) -> None:
    a, b = ([canonical_name(tensor.name) for tensor in side] for side in matching.tensors)
    meant = llama_cpp.counterparts(a, b) | llama_cpp.counterparts(b, a)

    def normalise(name: str) -> str:
        return meant.get(canonical_name(name), canonical_name(name))

    if meant:
        matching.join(normalise, normalise, "rename")


def _join_loosely(matching: Matching, key_a: Renamer, key_b: Renamer, how: MatchedBy) -> None:
    """Pairs by normalised names, and then again without the prefixes that keep the most names apart."""
    matching.join(key_a, key_b, how)
    for _ in range(_MAX_PREFIXES):
        if not all(matching.free) or (prefixes := _best_prefixes(matching, key_a, key_b)) is None:
            return
        matching.join(_without_prefix(prefixes[0], key_a, "A"), _without_prefix(prefixes[1], key_b, "B"), how)


def _without_prefix(prefix: str, normalise: Renamer, side: str) -> Renamer:
    """Returns a renamer that strips a prefix. A name without it gets a key that the other side cannot have."""

    def strip(name: str) -> str:
        key = normalise(name)
        return key[len(prefix) :] if key.startswith(prefix) else f"\0{side}{key}"

    return strip


def _best_prefixes(matching: Matching, key_a: Renamer, key_b: Renamer) -> tuple[str, str] | None:
    """Finds the prefix on each side under which the most free names agree.

    For a base model within a task model, they are `bert.` and nothing.
    """
    under: dict[object, list[str]] = defaultdict(list)
    for index in matching.free[1]:
        tensor = matching.tensors[1][index]
        for prefix, rest in _splits(key_b(tensor.name)):
            under[rest, tensor.shape].append(prefix)
    votes = Counter(
        (prefix, other)
        for tensor in (matching.tensors[0][index] for index in matching.free[0])
        for prefix, rest in _splits(key_a(tensor.name))
        for other in under.get((rest, tensor.shape), ())[:_MAX_VOTES_PER_NAME]
        if prefix != other
    )
    for (prefix, other), count in sorted(votes.items(), key=lambda vote: (-vote[1], len("".join(vote[0])))):
        words, other_words = set(prefix.split(".")), set(other.split("."))
        # `encoder.` for `decoder.` would be a guess, unless it accounts for most of a model.
        nested = words <= other_words or other_words <= words
        if 2 * count > min(map(len, matching.free if nested else matching.tensors)) and (nested or count > 2):
            return prefix, other
    return None


def _splits(name: str) -> Iterator[tuple[str, str]]:
    """Yields each way to split a name into a prefix and the rest.

    A prefix holds no block number, and leaves more than `weight`.
    """
    cut = 0
    for _ in range(_MAX_PREFIX_DEPTH + 1):
        yield name[:cut], name[cut:]
        word, dot, rest = name[cut:].partition(".")
        if "." not in rest or word.isdigit() or rest.partition(".")[0].isdigit():
            return
        cut += len(word + dot)


def match_live_names(live: Sequence[Tensor], saved: Sequence[Tensor]) -> dict[int, int]:
    """Maps indices in `live`, named as in a running model, to indices in `saved`, named as in a checkpoint."""
    if not any(has_adapter_name(tensor.name) for tensor in saved):
        live = [structs.replace(tensor, name=without_adapter_name(tensor.name)) for tensor in live]
    return {index: other for index, (other, _) in match_names(live, saved).pairs.items()}
