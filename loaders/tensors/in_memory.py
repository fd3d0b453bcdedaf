"""NumPy arrays and torch tensors that are already in memory. torch is never imported."""

import json
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from msgspec import structs
from numpy.lib.stride_tricks import as_strided

from tfdebug.loaders import limits
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.io.sources import Memory
from tfdebug.loaders.tensors.checkpoint import Checkpoint, Component
from tfdebug.loaders.tensors.dtypes import DTYPES, DType, unknown_dtype
from tfdebug.loaders.tensors.nested import Tree, select_model
from tfdebug.loaders.tensors.tensor import Box, Tensor, strides_unless_c_order
from tfdebug.loaders.tensors.torch_modules import is_module, module_weights
from tfdebug.loaders.types import IN_MEMORY, LORA_METADATA, ModuleWeights


def load_arrays(arrays: Mapping[str, Any]) -> Checkpoint:
    """Returns named arrays or torch tensors as a checkpoint. In nested dicts, the model is picked as in a file."""
    if isinstance(arrays, ModuleWeights):
        component = Component(is_adapter=arrays.is_adapter, config=arrays.config, follows_config=bool(arrays.config))
        metadata = {LORA_METADATA: json.dumps(arrays.adapter_config)} if arrays.adapter_config else {}
        return Checkpoint(tensors=list(_describe_with_ties(arrays)), components=[component], metadata=metadata)
    if any(isinstance(value, Mapping) or is_module(value) for value in arrays.values()):  # as `torch.load` gives
        return structs.replace(select_model(describe_live(arrays), IN_MEMORY), components=[Component()])
    return Checkpoint(tensors=[describe(str(name), value) for name, value in arrays.items()], components=[Component()])


def describe_live(value: Any, depth: int = 0) -> Tree:
    """Replaces the arrays in nested dicts and lists, such as an optimizer's `state_dict()`, with tensor descriptors."""
    if depth > limits.MAX_DEPTH:
        raise TfdebugError(f"{IN_MEMORY}: is nested more than {limits.MAX_DEPTH} levels deep")
    if isinstance(value, Mapping):
        return {str(key): describe_live(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [describe_live(item, depth + 1) for item in value]
    if is_module(value):
        return describe_live(module_weights(value), depth)
    return describe("", value) if hasattr(value, "shape") else value


def _describe_with_ties(weights: ModuleWeights) -> Iterator[Tensor]:
    """Describes a module's tensors. Tied ones share their boxes, as they do in a file that torch saved."""
    torch = sys.modules["torch"]
    described: dict[object, Tensor] = {}
    for name, value in weights.items():
        has_address = type(value) is torch.Tensor and value.layout is torch.strided and value.data_ptr()
        place = (value.device, value.data_ptr(), value.dtype, value.shape, value.stride()) if has_address else name
        if place not in described:
            described[place] = describe(name, value)
        yield structs.replace(described[place], name=name)


def describe(name: str, value: Any) -> Tensor:
    """Returns a `Tensor` for an array or a torch tensor. It shares the memory wherever the layout allows."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        return _describe_torch(name, value, torch)
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TfdebugError(f"{name}: not an array ({error})") from error
    if array.dtype.name not in DTYPES:
        return _unreadable(name, array.dtype.name, array.shape, f"unknown dtype {array.dtype.name}")
    return describe_array(name, array, DTYPES[array.dtype.name])


def describe_array(name: str, array: np.ndarray[Any, Any], dtype: DType, path: str = IN_MEMORY) -> Tensor:
    """Returns a `Tensor` of `dtype` over an array's memory.

    `array` has one item for each element, of the size that `dtype` takes once read.
    """
    if any(stride < 0 or stride % array.itemsize for stride in array.strides):
        array = array.copy()
    strides = tuple(stride // array.itemsize for stride in array.strides)
    last = sum((size - 1) * stride for size, stride in zip(array.shape, strides, strict=True))
    span = last + 1 if array.size else 0
    items = array.view(f"V{array.itemsize}")
    memory = Memory(as_strided(items, (span,), (array.itemsize,)).view(np.uint8), path)
    box_strides = strides_unless_c_order(array.shape, strides)
    box = Box(memory, 0, array.shape, strides=box_strides, byteswapped=not array.dtype.isnative)
    return Tensor(name, dtype, array.shape, (box,), path)


def _describe_torch(name: str, value: Any, torch: Any) -> Tensor:
    if torch.nn.parameter.is_lazy(value):
        return _unreadable(name, "float32", (), "a lazy parameter holds no values before the first forward pass")
    value = value.detach()
    if value.is_quantized:
        value = value.dequantize()
    dtype_name, shape = str(value.dtype).removeprefix("torch."), tuple(value.shape)
    if dtype_name not in DTYPES:
        return _unreadable(name, dtype_name, shape, f"unknown dtype {dtype_name}")
    if value.is_meta:
        return _unreadable(name, dtype_name, shape, "a meta tensor holds no values")
    if type(value) is not torch.Tensor:
        return _unreadable(name, dtype_name, shape, f"a {type(value).__name__} is not a plain tensor")
    dtype = DTYPES[dtype_name]
    value = value.to_dense().cpu().resolve_conj().resolve_neg()
    if dtype.minifloat:
        value = value.view(torch.int16 if dtype.bits == 16 else torch.uint8)
    return describe_array(name, value.numpy(), dtype)


def _unreadable(name: str, dtype: str, shape: tuple[int, ...], reason: str) -> Tensor:
    return Tensor(name, DTYPES.get(dtype) or unknown_dtype(dtype), shape, (), IN_MEMORY, reason)
