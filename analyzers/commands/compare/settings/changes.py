"""Builds the records of changed settings, with values that are short enough to show."""

import json
from collections.abc import Iterator, Mapping, Sequence

from tfdebug.analyzers.commands.compare.report import SettingChange, SettingPart, SettingValue
from tfdebug.analyzers.core.wording import counted, valid_text

_MAX_TEXT = 60
_CONTEXT = 15
"""The characters shown before the place where two long texts part."""


def are_equal(a: object, b: object) -> bool:
    return a == b or (a != a and b != b)  # NaN equals NaN


def shown(value: object) -> str:
    """Returns a value as a message gives it."""
    if value is None:
        return "unset"
    text = json.dumps(value, ensure_ascii=False).removesuffix(".0")
    return valid_text(text if len(text) <= _MAX_TEXT else f"{text[:_MAX_TEXT]}...")


def changed(part: SettingPart, key: str, a: object, b: object, *, is_note: bool = False) -> SettingChange:
    """Records that a setting has two values. Of long ones it keeps the place where they part."""
    words = shown(a), shown(b)
    if a is not None and b is not None and max(map(len, words)) > _MAX_TEXT:
        a, b = words = excerpts(json.dumps(a, ensure_ascii=False), json.dumps(b, ensure_ascii=False))
    message = f"{key} is {words[0]} in A and {words[1]} in B"
    return SettingChange(part, valid_text(key), _as_value(a), _as_value(b), valid_text(message), is_note)


def described(part: SettingPart, key: str, message: str, *, is_note: bool = False) -> SettingChange:
    """Records a change that two values do not express."""
    return SettingChange(part, valid_text(key), None, None, valid_text(message), is_note)


def one_sided(part: SettingPart, key: str, in_a: bool, *, is_note: bool = True) -> SettingChange:
    return described(part, key, f"only {'A' if in_a else 'B'} has {key}", is_note=is_note)


def excerpts(a: str, b: str) -> tuple[str, str]:
    """Returns a little of each text, from just before their first difference."""
    shared = next((place for place, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
    start = max(shared - _CONTEXT, 0)
    stop = start + 3 * _CONTEXT
    first, second = (f"{'...' * (start > 0)}{text[start:stop]}{'...' * (stop < len(text))}" for text in (a, b))
    return first, second


def list_change(part: SettingPart, key: str, a: Sequence[object], b: Sequence[object]) -> Iterator[SettingChange]:
    """Yields the change between two long lists, if they differ."""
    places = [index for index, (x, y) in enumerate(zip(a, b, strict=False)) if x != y and not are_equal(x, y)]
    if len(a) != len(b):
        yield described(part, key, f"{key} has {counted(len(a), 'entry', 'entries')} in A and {len(b):,} in B")
    elif places:
        first = f"number {places[0]:,} is {shown(a[places[0]])} in A and {shown(b[places[0]])} in B"
        yield described(part, key, f"{len(places):,} of {len(a):,} entries of {key} differ: {first}")


def token_changes(a: Mapping[int, str], b: Mapping[int, str]) -> Iterator[SettingChange]:
    """Yields a change for the ids that stand for another token, and for those that only one side has."""
    if moved := sorted(token for token, text in a.items() if b.get(token, text) != text):
        first = f"{moved[0]} is {shown(a[moved[0]])} in A and {shown(b[moved[0]])} in B"
        yield described("tokenizer", "token ids", f"the tokens differ at {counted(len(moved), 'id')}: {first}")
    for side, own, other in (("A", a, b), ("B", b, a)):
        if extra := sorted(own.keys() - other.keys()):
            message = (
                f"only {side} has {counted(len(extra), 'token')}, starting with {shown(own[extra[0]])} ({extra[0]})"
            )
            yield described("tokenizer", "vocabulary", message)


def _as_value(value: object) -> SettingValue:
    if isinstance(value, str):
        return valid_text(value[:_MAX_TEXT])
    return value if value is None or isinstance(value, int | float) else shown(value)
