"""Finds and loads a computation graph: an ONNX model's, or one that the recorder wrote."""

import os
from collections.abc import Mapping

from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.formats.probe import Probe
from tfdebug.loaders.formats.registry import FORMATS
from tfdebug.loaders.io import fs
from tfdebug.loaders.io.fs import list_folder
from tfdebug.loaders.io.sources import File
from tfdebug.loaders.tensors.checkpoint import StoredFile
from tfdebug.loaders.tensors.dtypes import DTYPES
from tfdebug.loaders.tensors.graph import ComputationGraph, Operator, Value
from tfdebug.loaders.tensors.tensor import checked_shape
from tfdebug.loaders.training.recording import is_recording, open_recording, read_graph


def load_graph(path: str, sizes: Mapping[str, int]) -> ComputationGraph:
    """Loads the graph in a file or a folder. `sizes` are for an ONNX model's symbolic dimensions."""
    if fs.is_folder(path):
        path = _find_graph(path)
    file = fs.file(path)
    probe = Probe(file)
    if probe.name.endswith(".json") and b'"values"' in probe.head:
        if sizes:
            raise TfdebugError(f"{path}: a recorded graph has its real shapes; drop --dim")
        return _load_recorded(file)
    if probe.name.endswith(".onnx") or any(each.name == "onnx" and each.recognises(probe) for each in FORMATS):
        from tfdebug.loaders.formats.onnx.shapes import load_onnx

        return load_onnx(file, sizes)
    raise _no_graph(path)


def _no_graph(path: str) -> TfdebugError:
    return TfdebugError(
        f"{path}: holds no graph; give an .onnx file, or record one with "
        'dumps={"graph": tfdebug.Trigger(steps=(1, 1))}. For weights alone there is `tfdebug architecture`'
    )


def _find_graph(folder: str) -> str:
    if is_recording(folder):
        found = [dump.path for dump in open_recording(folder).most_relevant_rank.dumps("graph")[-1:]]
    else:
        found = [path for own in (folder, os.path.join(folder, "onnx")) for path in _onnx_files(own)]
    if len(found) > 1:
        raise TfdebugError(f"{folder}: holds {len(found):,} graphs; name one, such as {found[0]}")
    if not found:
        raise _no_graph(folder)
    return found[0]


def _onnx_files(folder: str) -> list[str]:
    names = list_folder(folder) if fs.is_folder(folder) else []
    return [os.path.join(folder, name) for name in names if name.endswith(".onnx")]


def _load_recorded(file: File) -> ComputationGraph:
    graph = read_graph(file.path)
    names = {index: value.parameter or f"#{index}" for index, value in enumerate(graph.values)}
    result = ComputationGraph(file=StoredFile(file, "recorded graph"), no_shapes="autograd keeps no frozen operand")
    try:
        for name, value in zip(names.values(), graph.values, strict=True):
            result.values[name] = Value(checked_shape(value.shape, file.path), DTYPES[value.dtype].bits)
        for each in graph.operators:
            inputs = ["" if index is None else names[index] for index in each.inputs]
            outputs = [names[index] for index in each.outputs]
            result.operators.append(Operator(each.module or each.operator, each.operator, inputs, outputs))
        result.outputs = [names[index] for index in graph.outputs]
    except (KeyError, ValueError) as error:
        raise TfdebugError(f"{file.path} is damaged: it refers to {error}") from error
    result.weights = [value.parameter for value in graph.values if value.parameter] + graph.unused_parameters
    known = {*result.weights, *(name for each in result.operators for name in each.outputs)}
    result.inputs = [name for name in names.values() if name not in known]
    return result
