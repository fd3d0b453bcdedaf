"""Names the numbers in a printed line, from the text around them.

Lines that differ only in their numbers have one shape, which is worked out once.
"""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from tfdebug.loaders.training.logs import column_names

NUMBER = re.compile(
    r"""(?=[-+.\dnNiI]) (?: (?<![\w.@]) | (?<=[Ee]poch) | (?<=[Ss]tep|[Ii]ter|[Rr]ank) | (?<=default) )
    (?<![A-Za-z]-) (?<![A-Za-z]\d\d-)                                  # no part of top1, Acc@5, top-1 or mAP50-95
    (?!\de-\d\)[:=])                                                   # nor a unit, as in lr(1e-4):
    ([-+]?1\.\#(?:[QS]NAN|IND|INF)\d* | (?<=[:=])nan(?=[a-z_]{2,}[:=])  # as Windows prints it; glued to a name
    | [-+]?(?: \d++ (?: (?:,\d{3})++(?!\d) | ,\d++(?![.,]\d) )? (?:\.\d++|\.(?=[eE]))? | \.\d++ ) (?:[eE][-+]?\d++)?
    | (?<!of[ ]) [-+]?(?i:nan|inf(?:inity)?)\b)""",
    re.VERBOSE,
)

STEP, BATCH, EPOCH = "step", "batch", "epoch"
"""The names of a line's counters. A batch counter is one that has no name, or is named for batches."""
STEP_TOTAL, BATCH_TOTAL = "step total", "batch total"
RANK = "rank"
_NOT_METRICS = (STEP, BATCH, EPOCH, STEP_TOTAL, BATCH_TOTAL, RANK)

_UNIT = re.compile(r"[^\W\d][\w/]*+(?!\s*[:=])|%|\s+(?i:[mnu]?s|secs?|seconds|min|[kmg]i?b|[a-z]+/s(ec)?|s/it)\s")
_WRAPPER = re.compile(r"(?i)(\s(is|of|was|value)[\s:=]*)?(\b\w*(tensor|array|float\d*)\(\[?)?$")
_BEFORE_VALUE = " \t:\uff1a=\"'([|│>"
_NAME_START = re.compile(r"""[|│,;:=\uff0c\uff1a\[\]{}"'\t<>*#\n━]|\s\s|(?<!\S)-++\s|\.\s|\b(INFO|DEBUG|WARNING)\b""")
_OUT_OF = re.compile(r"\s*(/|of)\s*")
_BAR = re.compile(r"%\s?\||\[[=>.]{4}|━|█")
_PATH_OR_HOST = re.compile(r"\S*(/\w|\.py)\S*|\w+(-[a-z]\w*)+")
_RANK = re.compile(r"(?i)(rank[ _:=]*|\[default)$")
_SECONDS = re.compile(r"\s?(m?s|sec|min)\b")
_NO_METRIC = frozenset({"pid", "ip", "rank", "line", "v_num", "eta"})
_MAX_NAME_WORDS = 6
_MAX_TEXT = 400
"""How much of the text before a number is looked at."""


class Kind(NamedTuple):
    """What the lines have in common that print the same things."""

    names: tuple[str, ...]
    """Of its metrics, and of the counters and the rank that it has."""
    is_bar: bool = False
    """Whether it is a progress bar, which draws a step several times."""
    is_open: bool = False
    """Whether it is a dict that lacks its end."""
    has_means: bool = False
    """Whether it is an evaluation's, and gives the means of its batches so far, as in `Loss: 0.8 (1.3)`."""

    @property
    def metrics(self) -> list[str]:
        return [name for name in self.names if name not in _NOT_METRICS]

    @property
    def counters(self) -> tuple[str, ...]:
        return tuple(name for name in (STEP, BATCH, EPOCH) if name in self.names)


class Fields(NamedTuple):
    kind: Kind
    places: tuple[int, ...]
    """For each name, which of the line's numbers it has."""


class _Number(NamedTuple):
    place: int
    name: str
    label: str
    """The text before it that is not its name."""
    has_total: bool


@lru_cache(maxsize=4096)
def fields_of(texts: tuple[str, ...]) -> Fields:
    """Names a line's numbers, given the texts before, between and after them."""
    numbers = list(_numbers(texts))
    places = _counters(numbers, texts)
    for name, counter in ((STEP_TOTAL, STEP), (BATCH_TOTAL, BATCH)):
        if any(each.place == places.get(counter) and each.has_total for each in numbers):
            places[name] = places[counter] + 1
    if (rank := next((place for place, text in enumerate(texts[:-1]) if _RANK.search(text[-20:])), None)) is not None:
        places[RANK] = rank
    metrics = _metrics(numbers, set(places.values()))
    means = {name: place + 1 for name, place in metrics.items() if _has_mean(place, texts)}
    has_means = bool(means) and all(map(column_names.is_held_out, metrics))
    places |= means if has_means else metrics
    text = "".join(texts)
    is_open = text.count("{") > text.count("}")
    return Fields(Kind(tuple(places), bool(_BAR.search(text)), is_open, has_means), tuple(places.values()))


def _has_mean(place: int, texts: Sequence[str]) -> bool:
    return place + 2 < len(texts) and texts[place + 1].strip() == "(" and texts[place + 2].startswith(")")


def _numbers(texts: Sequence[str]) -> Iterator[_Number]:
    """Yields the numbers that are neither a total, nor a part of a date or a time, nor a bar's percentage."""
    after = [*texts[1:], "", ""]
    for place, text in enumerate(texts[:-1]):
        has_total = place + 2 < len(texts) and bool(_OUT_OF.fullmatch(after[place]))
        is_time = after[place] in (":", "-") or (place > 0 and text in (":", "-"))
        is_date = has_total and (after[place + 1] == "/" or after[place + 1 : place + 3] == [" ", ":"])
        if place and (unit := _UNIT.match(text)):
            text = text[unit.end() :]
        name, label = _split_name(text[-_MAX_TEXT:])
        is_time |= name.casefold() == "cost" and bool(_SECONDS.match(after[place]))
        if is_time or is_date or _BAR.match(after[place]) or (place and _OUT_OF.fullmatch(texts[place])):
            yield _Number(-1, "", text, False)
        else:
            yield _Number(place, name, label, has_total)


def _split_name(text: str) -> tuple[str, str]:
    """Returns the name that a text ends on, which may be empty, and the text before it."""
    text = _WRAPPER.sub("", text, count=1).rstrip(_BEFORE_VALUE)
    start = max((found.end() for found in _NAME_START.finditer(text)), default=0)
    name = text[start:]
    if name.count("(") != name.count(")"):
        name = re.split(r"[()]", name)[-1]
    words = name.strip(" -+.").split()[-_MAX_NAME_WORDS:]
    if words and _is_counter(words[-1]) and "per" not in words:  # as in "finished step 10"
        words = words[-2:] if _is_counter(" ".join(words[-2:])) else words[-1:]
    if not words or not re.search(r"[^\W\d]", words[-1]):
        return "", text
    name = " ".join(words)
    return name, text[: max(text.rfind(name), 0)]


def _is_counter(name: str) -> bool:
    return bool(column_names.step_columns([name])) or column_names.is_epoch(name) or column_names.is_batch_index(name)


def _counters(numbers: Sequence[_Number], texts: Sequence[str]) -> dict[str, int]:
    """Returns the places of the step, the batch and the epoch, as far as the line has them."""
    first_places = {each.name: each.place for each in reversed(numbers)}
    names = [name for name in reversed(first_places) if name]
    named = {
        STEP: column_names.step_columns(names) or [name for name in names if name == "s"],
        BATCH: list(filter(column_names.is_batch_index, names)),
        EPOCH: list(filter(column_names.is_epoch, names)),
    }
    found = {counter: first_places[own[0]] for counter, own in named.items() if own}
    others = [each for each in numbers if each.place >= 0 and each.place not in found.values()]
    others = [each for each in others if not each.name or column_names.is_phase(each.name) or each.has_total]
    unnamed = [each for each in others if each.has_total]
    if not unnamed and STEP not in found:  # as in "[2, 400] loss" and "400: loss"
        unnamed = [each for each in others if _stands_as_counter(each.place, texts)]
    if unnamed and BATCH not in found:
        batch = unnamed[:2][-1]
        found[BATCH] = batch.place
        # As in "[2/9][50/400]" and "Train: 2 [50/400]".
        before = [each for each in others if each.place < batch.place and (each in unnamed or each.name)]
        if before:
            found.setdefault(EPOCH, before[-1].place)
    return found


def _stands_as_counter(place: int, texts: Sequence[str]) -> bool:
    before, after = texts[place].strip(), texts[place + 1].strip()
    if place == 0 and not before:
        return True
    return (before.endswith("[") or (before == "," and texts[place - 1].endswith("["))) and after.startswith(("]", ","))


def _metrics(numbers: Sequence[_Number], taken: set[int]) -> dict[str, int]:
    """Returns the place of each metric. A word such as `val` before it, in the line, becomes a part of its name."""
    is_training = column_names.best_match(column_names.LEARNING_RATE, [each.name for each in numbers]) is not None
    metrics: dict[str, int] = {}
    phase = named_phase = ""
    for each in numbers:
        is_metric = bool(each.name) and each.place not in taken and not _is_counter(each.name)
        is_metric = is_metric and each.name.casefold() not in _NO_METRIC and not column_names.is_phase(each.name)
        if metrics or not is_training:  # before a learning rate, "test" is a part of some name
            phase = _last_phase(_PATH_OR_HOST.sub("", each.label) + " " + ("" if is_metric else each.name)) or phase
        if not is_metric:
            continue
        named_phase = (own_phase := _last_phase(each.name)) or named_phase
        prefix = named_phase if each.name in metrics and not column_names.is_held_out(phase) else phase
        is_prefixed = not own_phase and column_names.is_held_out(prefix)
        metrics.setdefault(f"{prefix}/{each.name}" if is_prefixed else each.name, each.place)
    return {name: place for name, place in metrics.items() if name not in _NOT_METRICS}


def _last_phase(text: str) -> str:
    return next(filter(column_names.is_phase, reversed(re.findall(r"[a-z]+", text.casefold()))), "")
