"""What the tests of GGUF, ONNX, Flax and Orbax share."""

import pickle
from contextlib import suppress

import gguf
from hypothesis import strategies as st

import tfdebug
from tfdebug.loaders.checkpoints.load import load_checkpoint
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.tensors.reader import Reader


def write_gguf(path, tensors, prepare=lambda writer: None, **options):
    """A tensor is an array, or the bytes of its blocks and their type."""
    writer = gguf.GGUFWriter(path, "test", **options)
    prepare(writer)
    for name, tensor in tensors.items():
        array, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, array, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def values_of(tensor, start=0, stop=None):
    """Flat, and through a pickled copy of the descriptor."""
    with Reader() as reader:
        return reader.values(pickle.loads(pickle.dumps(tensor)), start, tensor.count if stop is None else stop)


def tensors_in(path):
    checkpoint = load_checkpoint(path)
    return {tensor.name: tensor for tensor in checkpoint.tensors + checkpoint.other_tensors}


def relations(a, b):
    return {row.name: row.relation for row in tfdebug.compare(a, b).tensors}


def mutated(data, content, within=None):
    """A few bytes changed, among the first `within`; and perhaps cut short."""
    content = bytearray(content)
    for _ in range(data.draw(st.integers(0, 3))):
        at = data.draw(st.integers(0, min(within or len(content), len(content)) - 1))
        content[at] = data.draw(st.sampled_from(b"\x00\x01\x7f\x80\xff") | st.integers(0, 255))
    return bytes(content[: data.draw(st.none() | st.integers(0, len(content)))])


def check_is_judged_or_declined(path):
    with suppress(TfdebugError):
        report = tfdebug.inspect(path)
        assert report.complete or report.findings or report.skipped
