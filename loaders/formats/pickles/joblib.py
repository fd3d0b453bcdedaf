"""Reads joblib's pickles, in which each array's bytes follow the opcode that describes it."""

from math import prod
from typing import IO, Any

from tfdebug.loaders import limits
from tfdebug.loaders.formats.pickles.machine import Global, Machine, Record
from tfdebug.loaders.tensors.tensor import checked_shape

_WRAPPER = "joblib.numpy_pickle.NumpyArrayWrapper"
_HOLDS_OBJECTS = 1
"""A flag in a pickled dtype."""


class JoblibMachine(Machine):
    """Reads any pickle, and turns each of joblib's wrappers into the record that NumPy would have written."""

    def load(self, file: IO[bytes]) -> Any:
        self._file = file
        return super().load(file)

    def _build(self, state: Any) -> None:
        super()._build(state)
        if isinstance(target := self._stack[-1], Record) and target.kind.endswith(_WRAPPER):
            array = self._read_objects() if state["dtype"].state[7] & _HOLDS_OBJECTS else self._read_numbers(state)
            target.maker, target.args, target.state = array.maker, array.args, array.state

    def _read_objects(self) -> Any:
        """Reads an array of objects, which is a pickle of its own. It counts towards the same limit."""
        inner = Machine(self.path)
        inner.globals, inner.attributes, inner._opcodes = self.globals, self.attributes, self._opcodes
        array = inner.load(self._file)
        self._opcodes = inner._opcodes
        return array

    def _read_numbers(self, state: dict[str, Any]) -> Record:
        dtype = state["dtype"]
        itemsize = dtype.state[5] if dtype.state[5] >= 0 else int(dtype.args[0][1:])
        size = prod(checked_shape(state["shape"], self.path)) * max(int(itemsize), 0)
        if state.get("numpy_array_alignment_bytes"):
            self._file.read(int.from_bytes(self._file.read(1)))
        if len(data := self._file.read(min(size, limits.MAX_PICKLE_BYTES))) < size:
            raise ValueError("not enough data")
        return Record(Global("numpy.core.numeric._frombuffer"), (data, dtype, state["shape"], state["order"]))
