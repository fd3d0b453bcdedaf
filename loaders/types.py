"""What a caller may give as an input. This imports nothing slow, since `--help` needs it."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

from tfdebug.loaders.errors import TfdebugError

PathLike = str | os.PathLike[str]


IN_MEMORY = "<memory>"


Weights = str | os.PathLike[str] | Mapping[str, Any]
"""A path, or names mapped to NumPy arrays or torch tensors."""


class HasStateDict(Protocol):
    """A `torch.nn.Module` or an optimizer."""

    def state_dict(self) -> Mapping[str, Any]: ...


TensorSource = Weights | HasStateDict
"""What the Python functions take for tensors. They turn it into `Weights`."""


class ModuleWeights(dict[str, Any]):
    """The tensors of a `torch.nn.Module` by name, with what else the module says about them."""

    label: str
    config: dict[str, Any]
    has_adapter: bool
    adapter_config: dict[str, Any]
    """The adapter_config.json of the adapter within a whole model, if it has exactly one."""
    is_adapter: bool = False
    """Whether these are the tensors and the config of its adapter alone."""


LogSource = PathLike | Iterable[Any]
"""A path, a data frame, a mapping of lists, a list of losses, or a list of rows."""

ROWS = "<rows>"

LORA_METADATA = "lora_adapter_metadata"
"""The key of a checkpoint's metadata that holds a PEFT config as JSON, as diffusers saves it."""


def label_of(source: object) -> str:
    """Returns what reports and errors call an input: its path, or a placeholder for data in memory."""
    if isinstance(source, str | os.PathLike):
        return os.fsdecode(source)
    if isinstance(source, ModuleWeights):
        return source.label
    return IN_MEMORY if isinstance(source, Mapping) else ROWS


def is_path(value: object) -> bool:
    return isinstance(value, str) or (isinstance(value, os.PathLike) and isinstance(os.fspath(value), str))


def checked_path(value: Any, name: str = "path") -> str:
    """Returns an argument that must be a path, as a string."""
    if not is_path(value):
        raise TfdebugError(f"{name} must be a string or a pathlib.Path; got {type_phrase(value)}")
    if "\0" in (path := str(os.fspath(value))):
        raise TfdebugError(f"{name} contains a NUL character, which no path can")
    return path


def type_phrase(value: object) -> str:
    """Returns what an error calls an argument of the wrong type, such as `ndarray of shape (3, 4)`."""
    name = "None" if value is None else type(value).__name__
    return f"{name} of shape {tuple(shape)}" if isinstance(shape := getattr(value, "shape", None), tuple) else name
