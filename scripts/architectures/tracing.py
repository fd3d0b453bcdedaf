"""Builds a model of transformers on the meta device, and traces how its config decides its tensors."""

import inspect
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.initialization import no_init_weights

Config = dict[str, Any]


@dataclass
class Trace:
    """What building one model did with its config."""

    read: set[str] = field(default_factory=set)
    """The keys that the model read, without their sections."""
    missed: set[tuple[type, str]] = field(default_factory=set)
    """The keys that the model's own code looked for in vain, each with the class of its section."""
    compared: dict[str, set[Any]] = field(default_factory=lambda: defaultdict(set))
    """What each dotted key was compared with."""
    formulas: dict[int, tuple[torch.Tensor, tuple[str, ...]]] = field(default_factory=dict)
    """Each new tensor and the formula of its shape, by its storage."""

    def formulas_of(self, tensor: torch.Tensor) -> tuple[str, ...]:
        made, formulas = self.formulas.get(tensor.untyped_storage()._cdata, (None, ()))
        return formulas if made is not None and made.shape == tensor.shape else ("",) * tensor.ndim


class _Traced:
    """A value of the config that knows its formula, and notes what it is compared with."""

    formula: str
    trace: Trace

    @classmethod
    def of(cls, value: Any, formula: str, trace: Trace) -> Self:
        traced = cls(value)  # type: ignore[call-arg]
        traced.formula, traced.trace = formula, trace
        return traced

    def __deepcopy__(self, _: object) -> Self:
        return self

    def note(self, other: Any) -> None:
        if isinstance(other, int | str):
            self.trace.compared[self.formula].add(plain(other))


class Word(_Traced, str):
    __hash__ = str.__hash__


class Size(_Traced, int):
    __hash__ = int.__hash__

    def __bool__(self) -> bool:
        self.note(0)
        return plain(self) != 0


def plain(value: Any) -> Any:
    if isinstance(value, _Traced):
        return int.__add__(value, 0) if isinstance(value, int) else "".join(value)  # type: ignore[call-overload]
    return value


def formula_of(size: object) -> str:
    return size.formula if isinstance(size, Size) else ""


def _comparison(compare: Callable[[Any, Any], bool]) -> Callable[[Any, Any], bool]:
    def method(self: Any, other: Any) -> bool:
        self.note(other)
        if isinstance(other, _Traced):
            other.note(self)
        return compare(plain(self), plain(other))

    return method


def _arithmetic(apply: Callable[[Any, Any], Any], sign: str, *, is_reflected: bool) -> Callable[[Size, Any], Any]:
    def text(size: int, binds_tighter: str) -> str:
        formula = formula_of(size) or str(int(size))
        return f"({formula})" if any(mark in formula for mark in binds_tighter) else formula

    def method(self: Size, other: Any) -> Any:
        left, right = (other, self) if is_reflected else (self, other)
        value = apply(plain(left), plain(right))
        if not isinstance(other, int):
            return value
        sides = {"+": ("", ""), "-": ("", "+-"), "*": ("+-", "+-/"), "//": ("+-", "+-*/")}[sign]
        return Size.of(value, f"{text(left, sides[0])}{sign}{text(right, sides[1])}", self.trace)

    return method


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    for _class in (Size, Word):
        setattr(_class, f"__{_name}__", _comparison(getattr(operator, _name)))
for _name, _sign in {"add": "+", "sub": "-", "mul": "*", "floordiv": "//"}.items():
    setattr(Size, f"__{_name}__", _arithmetic(getattr(operator, _name), _sign, is_reflected=False))
    setattr(Size, f"__r{_name}__", _arithmetic(getattr(operator, _name), _sign, is_reflected=True))


def _traced(value: Any, key: str, trace: Trace) -> Any:
    if isinstance(value, dict):
        return {name: _traced(item, f"{key}.{name}".lstrip("."), trace) for name, item in value.items()}
    if isinstance(value, list):  # a formula cannot name an item
        return [Word.of(item, key, trace) if isinstance(item, str) else item for item in value]
    if type(value) is int and all(word.isidentifier() for word in key.split(".")):
        return Size.of(value, key, trace)
    return Word.of(value, key, trace) if type(value) is str else value


class _ShapeRecorder(TorchFunctionMode):
    """Notes the formula of each new tensor's shape."""

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self._trace = trace

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function in (torch.empty, torch.zeros, torch.ones, torch.randn, torch.rand, torch.full) and args:
            sizes = args[0] if isinstance(args[0], tuple | list) else args
            if len(sizes) == result.ndim:
                self._trace.formulas[result.untyped_storage()._cdata] = (result, tuple(map(formula_of, sizes)))
        return result


@contextmanager
def _noting_reads(trace: Trace) -> Iterator[None]:
    original = PreTrainedConfig.__getattribute__

    def noting(config: PreTrainedConfig, key: str) -> Any:
        trace.read.add(type(config).attribute_map.get(key, key))
        try:
            return original(config, key)
        except AttributeError:
            if not key.startswith("_") and _reading_module().startswith("transformers.models."):
                trace.missed.add((type(config), key))
            raise

    PreTrainedConfig.__getattribute__ = noting  # type: ignore[method-assign]
    try:
        yield
    finally:
        PreTrainedConfig.__getattribute__ = original  # type: ignore[method-assign]


def _reading_module() -> str:
    """Returns the name of the module whose code is reading a key."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name in ("_reading_module", "noting", "__getattribute__"):
        frame = frame.f_back
    return frame.f_globals["__name__"] if frame else ""


def traced_config(model_class: type[PreTrainedModel], values: Config, trace: Trace) -> PreTrainedConfig:
    return model_class.config_class(**_traced(values, "", trace))


def build(model_class: type[PreTrainedModel], values: Config) -> tuple[PreTrainedModel, Trace]:
    """Builds the model that a config.json of these values describes. Raises whatever the library does."""
    trace = Trace()
    config = traced_config(model_class, values, trace)
    with torch.device("meta"), no_init_weights(), _ShapeRecorder(trace), _noting_reads(trace):
        return model_class(config), trace
