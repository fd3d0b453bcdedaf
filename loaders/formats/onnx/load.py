"""Loads ONNX: a protobuf graph, whose constants lie within it or in files beside it.

The onnx package parses a whole file into memory. Walking the wire format gives offsets instead, and needs no library.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence

from msgspec import structs

from tfdebug.loaders.errors import DamagedFileError, DefectKind, bytes_are_missing
from tfdebug.loaders.formats.onnx.dequantize import bad_scales, dequantized
from tfdebug.loaders.formats.onnx.graph import Constant, Graph, read_graph
from tfdebug.loaders.formats.onnx.quantization import QuantizedGraph
from tfdebug.loaders.formats.onnx.tensors import Locator, MissingData, MissingDataError, declare
from tfdebug.loaders.formats.onnx.weights import ConstantKind, ConstantUses
from tfdebug.loaders.formats.probe import HEAD_BYTES, defect_from_error, reject_placeholder_file
from tfdebug.loaders.io import fs
from tfdebug.loaders.io.sources import File, read_bytes
from tfdebug.loaders.tensors.checkpoint import Checkpoint, Defect, StoredFile
from tfdebug.loaders.tensors.tensor import DAMAGED, Tensor, checked_shape

_REASONS = {
    DefectKind.EXTERNAL_LINK: "its data lies outside the folder",
    DefectKind.MISSING_SHARD: "its data file is missing",
}


def load(file: File) -> Checkpoint:
    graph, locator = read_graph(file), Locator(file)
    stored, errors = _locate(graph, locator, file)
    quantized = QuantizedGraph(graph)
    found = list(quantized.uses())
    decoded = dequantized(found, stored)
    graph = quantized.as_float(decoded)
    uses = ConstantUses(graph)
    names = _distinct_names(graph, uses)
    tensors = [structs.replace(decoded.get(index, each), name=names[index]) for index, each in enumerate(stored)]
    weight_parts = {part for use in found if use.codes in decoded for part in use.parts}
    activation_scales = quantized.activation_scales()
    set_aside = weight_parts.union(activation_scales) - decoded.keys()
    checkpoint = Checkpoint(files=[StoredFile(data, "onnx data") for data in locator.data_files])
    for index, (tensor, constant) in enumerate(zip(tensors, graph.constants, strict=True)):
        kind = ConstantKind.OTHER if index in set_aside else uses.kind_of(tensor, constant)
        (checkpoint.tensors if kind is ConstantKind.WEIGHT else checkpoint.other_tensors).append(tensor)
        if kind is ConstantKind.FIXED_OPERAND:
            checkpoint.other_weights.append(tensor)
    lost: dict[MissingData, dict[str, int]] = defaultdict(dict)
    for index, error in errors.items():
        lost[error.cause][names[index]] = error.missing_bytes
    checkpoint.defects += _merge_malformed([_defect(cause, tensors) for cause, tensors in lost.items()])
    checkpoint.defects += bad_scales([tensors[i] for i in decoded], [tensors[i] for i in activation_scales])
    return checkpoint


def _locate(graph: Graph, locator: Locator, file: File) -> tuple[list[Tensor], dict[int, MissingDataError]]:
    """Returns each constant as it is stored, and by their indices, why some cannot be read."""
    tensors, errors = [], {}
    for index, constant in enumerate(graph.constants):
        tensor = _declared(constant, file)
        try:
            tensors.append(tensor if tensor.unreadable else locator.locate(tensor, constant))
        except MissingDataError as error:
            errors[index] = error
            tensors.append(structs.replace(tensor, unreadable=_REASONS.get(error.cause.kind, DAMAGED)))
    return tensors, errors


def _distinct_names(graph: Graph, uses: ConstantUses) -> list[str]:
    better_names, copies, names = uses.better_names(), Counter[str](), []
    for constant in graph.constants:
        name = better_names.get(constant.name, constant.name) or "tensor"
        while copies[name]:  # the branches of an If may each have their own tensor of one name
            copies[name] += 1
            name = f"{name} ({copies[name]})"
        copies[name] += 1
        names.append(name)
    return names


def _declared(constant: Constant, file: File) -> Tensor:
    try:
        return declare(constant, checked_shape(constant.dims, file.path), file.path)
    except ValueError as error:
        raise DamagedFileError(f"{constant.name} has {error}") from error


def _defect(cause: MissingData, missing_bytes: dict[str, int]) -> Defect:
    """Returns the defect for the tensors that one cause affects, given how many bytes each of them lacks."""
    names = tuple(missing_bytes)
    if cause.kind is not DefectKind.TRUNCATED:
        return Defect(cause.kind, (cause.path,), cause.detail, names)
    cut_off = f"{len(names):,} tensors" if len(names) > 1 else "1 tensor"
    error = DamagedFileError(f"{bytes_are_missing(max(missing_bytes.values()))}, which cuts off {cut_off}", cause.kind)
    data = fs.file(cause.path)
    try:
        reject_placeholder_file(read_bytes(data, 0, min(data.size, HEAD_BYTES)), expects_text=True)
    except DamagedFileError as placeholder:
        if placeholder.kind is not DefectKind.MALFORMED:  # weights may well start with zeros
            error = placeholder
    return structs.replace(defect_from_error(cause.path, error), tensors=names)


def _merge_malformed(defects: Sequence[Defect]) -> list[Defect]:
    malformed = [defect for defect in defects if defect.kind is DefectKind.MALFORMED]
    if len(malformed) > 1:
        detail = f"{malformed[0].detail}; {len(malformed) - 1:,} more are invalid"
        names = tuple(name for defect in malformed for name in defect.tensors)
        malformed = [structs.replace(malformed[0], detail=detail, tensors=names)]
    return malformed + [defect for defect in defects if defect.kind is not DefectKind.MALFORMED]
