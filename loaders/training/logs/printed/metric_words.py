"""Finds the words that name a metric in a block of text, at the speed that a log of gigabytes needs."""

import numpy as np
from numpy.typing import NDArray

_ANYWHERE = (b"loss", b"reward", b"entropy", b"perplexity", b" l_", b" g_gan", b" g_a:")
_WHOLE = tuple(b"cost trl tel nll xent ppl bpb rew return returns score scores acc accuracy map psnr".split())
"""These count only with no letter on either side, since `accelerate` and `returned` are in many lines."""

_STEM = 3
_PADDING = bytes(max(map(len, _ANYWHERE + _WHOLE)) + 1)


def find_metric_words(lower: bytes) -> list[int]:
    """Returns the places of the words in lower-case text, in order.

    One pass finds the first three letters of any of them. A search for each word takes five times as long.
    """
    padded = lower + _PADDING
    text = np.frombuffer(padded, np.uint8)
    stems = np.ndarray(len(lower), "<u4", padded, strides=(1,)) & np.uint32(2 ** (8 * _STEM) - 1)
    is_stem = np.zeros(len(lower), np.bool_)
    for stem in set(map(_stem_of, _ANYWHERE + _WHOLE)):
        is_stem |= stems == stem
    candidates = np.flatnonzero(is_stem)
    stems, found = stems[candidates], []
    for word in _ANYWHERE + _WHOLE:
        places = candidates[stems == _stem_of(word)]
        for offset in range(_STEM, len(word)):
            places = places[text[places + offset] == word[offset]]
        if word in _WHOLE:
            places = places[~(_are_letters(text[places - 1]) | _are_letters(text[places + len(word)]))]
        found.append(places)
    in_order: list[int] = np.sort(np.concatenate(found)).tolist()
    return in_order


def _stem_of(word: bytes) -> int:
    return int.from_bytes(word[:_STEM], "little")


def _are_letters(codes: NDArray[np.uint8]) -> NDArray[np.bool_]:
    return (codes >= ord("a")) & (codes <= ord("z"))
