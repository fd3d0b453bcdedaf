"""Gives a report's lists of records in the forms that `pandas.DataFrame` takes. pandas is never imported."""

from collections.abc import Iterator, Sequence
from dataclasses import make_dataclass
from functools import cache
from types import UnionType
from typing import Any, Union, get_args, get_origin

from msgspec import Struct, structs

from tfdebug.loaders.errors import TfdebugError

FieldPath = tuple[str, ...]

_CURVES = "curves"
"""The table whose records each hold a whole curve. It gets a row for each point."""


def table_names(report: Struct) -> list[str]:
    """Returns the names of a report's tables, including those that are empty."""
    return list(_tables(type(report)))


def table_rows(report: Any, name: str) -> list[dict[str, Any]]:
    """Returns one table as flat dicts. A record within a record gives columns such as `quantiles.p50`."""
    if name not in table_names(report):
        raise TfdebugError(f"this report has no table {name!r}; its tables are {', '.join(report.tables)}")
    report_type: type = type(report)
    path, record_type = _tables(report_type)[name]
    records = _value_at(report, path) or ()
    if name == _CURVES:
        return [
            {"name": curve.name, "kind": curve.kind, "step": step, "value": value}
            for curve in records
            for step, value in zip(curve.steps, curve.values, strict=True)
        ]
    columns = {".".join(path): path for path, _ in _leaves(record_type)}
    return [{column: _value_at(record, path) for column, path in columns.items()} for record in records]


@cache
def _tables(report_type: type[Struct]) -> dict[str, tuple[FieldPath, type[Struct]]]:
    """Finds each list of records. A table has its field's name or, if that is taken, its dotted path."""
    tables: dict[str, tuple[FieldPath, type[Struct]]] = {}
    for path, kind in sorted(_leaves(report_type), key=lambda leaf: len(leaf[0])):
        if get_origin(kind) in (list, Sequence) and _is_struct(item := get_args(kind)[0]):
            tables[".".join(path) if path[-1] in tables else path[-1]] = (path, item)
    return tables


def _leaves(struct: type[Struct], above: FieldPath = ()) -> Iterator[tuple[FieldPath, Any]]:
    """Yields the path and the type of each field, and in place of a nested record its own fields."""
    for field in structs.fields(struct):
        kinds = get_args(field.type) if get_origin(field.type) in (Union, UnionType) else (field.type,)
        if _is_struct(kinds[0]):
            yield from _leaves(kinds[0], (*above, field.name))
        else:
            yield (*above, field.name), kinds[0]


def _is_struct(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, Struct)


def _value_at(value: Any, path: FieldPath) -> Any:
    for name in path:
        value = None if value is None else getattr(value, name)
    return value


def let_pandas_read(report_type: type[Struct]) -> None:
    """Makes `pandas.DataFrame(report.tensors)` give a column for each field, and likewise for the other tables.

    pandas unpacks dataclasses, but would put msgspec's structs into one column. So each type of record gets the two
    attributes by which the `dataclasses` module recognises its own. Nothing else about the records changes.
    """
    for _, record_type in _tables(report_type).values():
        for name in ("__dataclass_fields__", "__dataclass_params__"):
            if name not in vars(record_type):
                setattr(record_type, name, _DataclassAttribute(name))


class _DataclassAttribute:
    """An attribute of the dataclass that has the same fields as its owner. That is built only when it is needed."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, _: object, owner: type[Struct]) -> Any:
        return getattr(_as_dataclass(owner), self._name)


@cache
def _as_dataclass(struct: type[Struct]) -> type:
    return make_dataclass(struct.__name__, [(field.name, field.type) for field in structs.fields(struct)])
