"""Turns a pickle's inert records into a tree of dicts, lists, plain values and tensor descriptors."""

from collections.abc import Callable
from typing import Any

from msgspec import structs

from tfdebug.loaders import limits
from tfdebug.loaders.errors import DamagedFileError, TfdebugError
from tfdebug.loaders.formats.pickles.arrays import as_bytes, numpy_value, objects_in
from tfdebug.loaders.formats.pickles.machine import Global, Opaque, Persistent, Record
from tfdebug.loaders.formats.torch import tensors
from tfdebug.loaders.formats.torch.tensors import Storage
from tfdebug.loaders.io.sources import Memory
from tfdebug.loaders.tensors.dtypes import DTYPES
from tfdebug.loaders.tensors.nested import MODULE_ATTRIBUTES_KEY, Tree
from tfdebug.loaders.tensors.tensor import DAMAGED, Tensor

_PASS_THROUGH = ("_rebuild_parameter", "_rebuild_device_tensor", "build_", "restore_type_tag")
"""The starts of the names of functions that return their first argument, as far as values go."""
_SEQUENCES = ("torch.Size", "builtins.set", "builtins.frozenset", "builtins.list", "builtins.tuple")
_ABSENT = Storage(Memory.of(b""), 0, 0, unreadable=DAMAGED)


class Resolver:
    """Converts the records of one pickle, each only once."""

    def __init__(
        self, path: str, storages: Callable[[str], Storage | None], read_nested: Callable[[bytes], Tree]
    ) -> None:
        self._path, self._storages, self._read_nested = path, storages, read_nested
        self._done: dict[int, tuple[Any, Tree]] = {}
        self._depth = 0
        self.has_local_shards = False

    def resolve(self, value: Any) -> Tree:
        """Returns the tree for a value.

        An object becomes a dict of its attributes. A reference back to an enclosing one becomes None.
        """
        if not isinstance(value, Record | Persistent | dict | list | tuple):
            return value.name if isinstance(value, Global) else value
        if id(value) not in self._done:
            self._done[id(value)] = value, None  # the value is held so that its id stays its own
            self._depth += 1
            if self._depth > limits.MAX_DEPTH:
                raise TfdebugError(f"{self._path}: nested past the limit of {limits.MAX_DEPTH} levels")
            try:
                self._done[id(value)] = value, self._convert(value)
            except (TypeError, ValueError, IndexError, KeyError, AttributeError, OverflowError) as error:
                raise DamagedFileError(f"its pickle describes a tensor wrongly ({str(error)[:100]})") from error
            self._depth -= 1
        return self._done[id(value)][1]

    def _convert(self, value: Any) -> Tree:
        if isinstance(value, Persistent):
            return self._storage(value.id) if value.id[0] == "storage" else None
        if isinstance(value, Record):
            return self._record(value)
        if isinstance(value, list | tuple):
            return [self.resolve(item) for item in value]
        entries: dict[str, Tree] = {}
        for place, (key, item) in enumerate(value.items()):
            name = f"<key {place}>" if isinstance(key, Opaque) else str(key)
            entries[name if name not in entries else f"{name} <key {place}>"] = self.resolve(item)
        return entries

    def _storage(self, reference: tuple[Any, ...]) -> Storage:
        _, kind, key, _device, _count, *view = reference
        found = self._storages(str(key)) if isinstance(key, str | int) else None
        storage = structs.replace(found or _ABSENT, dtype=tensors.storage_type(kind))
        if view and view[0]:  # the oldest files can refer to a part of a storage
            skipped = storage.dtype.itemsize * max(int(view[0][1]), 0)
            return structs.replace(storage, offset=storage.offset + skipped, nbytes=storage.nbytes - skipped)
        return storage

    def _record(self, record: Record) -> Tree:
        module, _, function = record.kind.rpartition(".")
        if module in ("torch._utils", "torch._tensor", "torch.jit._pickle"):
            return self._rebuild(function, record.args)
        if record.kind == "torch.storage._load_from_bytes":
            return self._read_nested(as_bytes(record.args[0]))
        if record.kind in _SEQUENCES:
            return self.resolve(record.args[0]) if record.args else []
        if (array := numpy_value(record, self._path)) is not None:
            return array
        if (objects := objects_in(record)) is not None:
            return self.resolve(objects)
        state = record.state[1] if _is_slots_pair(record.state) else record.state
        attributes = self.resolve(state)
        if isinstance(attributes, dict) and isinstance(attributes.get("_parameters"), dict):
            return _state_dict(attributes)
        if isinstance(attributes, dict) and record.kind.startswith("__torch__."):
            return _script_state_dict(attributes)
        self.has_local_shards |= function == "ShardedTensor" or any(_is_sharded_tensor(arg) for arg in record.args)
        if record.kind == "collections.OrderedDict":  # its own attributes are only _metadata
            pairs = self.resolve(record.args[0]) if record.args else []
            return {
                **{str(key): item for key, item in pairs if isinstance(key, str | int)},
                **self.resolve(record.entries),
            }
        own = {"args": self.resolve(record.args), "items": self.resolve(record.items), "state": attributes}
        parts = {**self.resolve(record.entries), **(own.pop("state") if isinstance(attributes, dict) else {})}
        return {key: part for key, part in own.items() if part is not None and part != []} | parts

    def _rebuild(self, function: str, args: tuple[Any, ...]) -> Tree:
        path = self._path
        values = self.resolve(args)
        if function.startswith(_PASS_THROUGH):
            return values[0]
        if function.startswith("_rebuild_from_type"):  # a subclass, or a tensor with attributes
            inner = self.resolve(Record(args[0], args[2]))
            states = values[3] if isinstance(values[3], list) else [values[3]]
            local = next((s["_local_tensor"] for s in states if isinstance(s, dict) and "_local_tensor" in s), None)
            is_sharded_tensor = _is_sharded_tensor(args[1])
            if (isinstance(local, Tensor) or is_sharded_tensor) and isinstance(inner, Tensor):
                from tfdebug.loaders.formats.torch.dtensors import from_dtensor, from_sharded_tensor

                self.has_local_shards = True
                if isinstance(local, Tensor):
                    return from_dtensor(inner, local, args[3], self.resolve)
                return from_sharded_tensor(inner, values[3])
            if isinstance(values[1], str) and values[1].startswith("torchao.") and isinstance(inner, Tensor):
                from tfdebug.loaders.formats.quantized.torchao import from_subclass

                attributes = {key: each for state in states if isinstance(state, dict) for key, each in state.items()}
                return from_subclass(values[1], inner, attributes)
            return inner
        if function in ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3", "_rebuild_qtensor"):
            dtype = tensors.named_dtype(args[6]) if function.endswith("v3") else values[0].dtype
            tensor = tensors.strided(values[0], values[1], values[2], values[3], dtype, path)
            if function == "_rebuild_qtensor":
                return tensors.quantized(tensor, *values[4][1:4])
            if len(values) > 6 and isinstance(values[-1], dict) and any(values[-1].values()):
                return structs.replace(
                    tensor, boxes=(), unreadable="a lazily negated or conjugated view is not decoded"
                )
            return tensor
        if function == "_rebuild_sparse_tensor":
            return tensors.sparse(str(args[0].args[0])[:40], values[1], path)
        if function == "_rebuild_meta_tensor_no_storage":
            return tensors.without_values(
                tensors.named_dtype(args[0]), values[1], path, "a meta tensor holds no values"
            )
        if function == "_rebuild_wrapper_subclass":
            reason = f"a {str(values[0]).rpartition('.')[2][:80]} is not a plain tensor"
            return tensors.without_values(tensors.named_dtype(args[1]), values[2], path, reason)
        if function == "_rebuild_nested_tensor":
            return values[0]  # the buffer that holds all of its parts
        return Tensor("", DTYPES["uint8"], (), (), path, f"torch's {function[:80]} is not decoded")


def _is_slots_pair(state: Any) -> bool:
    """Whether a state is the pair of its dict and its slots that an object with `__slots__` saves."""
    return isinstance(state, tuple) and len(state) == 2 and not state[0] and isinstance(state[1], dict)


def _is_sharded_tensor(value: Any) -> bool:
    return isinstance(value, Global) and value.name.endswith(".ShardedTensor")


def _script_state_dict(module: dict[str, Tree]) -> dict[str, Tree]:
    """Flattens a TorchScript module, whose children are plain attributes.

    That keeps a child called `model` from being taken for a wrapper.
    """
    entries: dict[str, Tree] = {}
    for name, value in module.items():
        entries |= {f"{name}.{key}": item for key, item in value.items()} if isinstance(value, dict) else {name: value}
        if len(entries) > limits.MAX_TENSORS:
            raise ValueError("a module holds more tensors than the limit")
    return {name: value for name, value in entries.items() if isinstance(value, Tensor | list | dict)}


def _state_dict(module: dict[str, Tree]) -> dict[str, Tree]:
    """Returns what `state_dict()` would give for a module whose children are already state dicts."""
    transient = module.get("_non_persistent_buffers_set") or []
    stored = {**module["_parameters"], **(module.get("_buffers") or {})}
    entries = {name: tensor for name, tensor in stored.items() if tensor is not None and name not in transient}
    beside = {
        name: value for name, value in (stored | module).items() if isinstance(value, Tensor) and name not in entries
    }
    for name, child in (module.get("_modules") or {}).items():
        for key, value in (child or {}).items():
            if key == MODULE_ATTRIBUTES_KEY:
                beside |= {f"{name}.{inner}": tensor for inner, tensor in value.items()}
            else:
                entries[f"{name}.{key}"] = value
        if len(entries) + len(beside) > limits.MAX_TENSORS:
            raise ValueError("a module holds more tensors than the limit")
    return entries | ({MODULE_ATTRIBUTES_KEY: beside} if beside else {})
