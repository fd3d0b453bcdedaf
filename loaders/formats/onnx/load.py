"""Loads ONNX: a protobuf graph, whose constants lie within it or in files beside it.

The onnx package parses a whole file into memory. Walking the wire format gives offsets instead, and needs no library.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence

from msgspec import structs

from tfdebug.loaders.errors import DamagedFileError, DefectKind, bytes_are_missing
from tfdebug.loaders.formats.onnx.graph import Constant, read_graph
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
    graph = read_graph(file)
    locator = Locator(file)
    checkpoint = Checkpoint()
    uses = ConstantUses(graph)
    better_names = uses.better_names()
    copies = Counter[str]()
    lost: dict[MissingData, dict[str, int]] = defaultdict(dict)
    for constant in graph.constants:
        name = better_names.get(constant.name, constant.name) or "tensor"
        while copies[name]:  # the branches of an If may each have their own tensor of one name
            copies[name] += 1
            name = f"{name} ({copies[name]})"
        copies[name] += 1
        tensor = structs.replace(_declared(constant, file), name=name)
        try:
            tensor = tensor if tensor.unreadable else locator.locate(tensor, constant)
        except MissingDataError as error:
            lost[error.cause][name] = error.missing_bytes
            tensor = structs.replace(tensor, unreadable=_REASONS.get(error.cause.kind, DAMAGED))
        kind = uses.kind_of(tensor, constant)
        (checkpoint.tensors if kind is ConstantKind.WEIGHT else checkpoint.other_tensors).append(tensor)
        if kind is ConstantKind.FIXED_OPERAND:
            checkpoint.other_weights.append(tensor)
    checkpoint.defects += _merge_malformed([_defect(cause, tensors) for cause, tensors in lost.items()])
    checkpoint.files += [StoredFile(data, "onnx data") for data in locator.data_files]
    return checkpoint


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
