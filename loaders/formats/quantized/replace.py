"""Puts each quantized weight in the place of the tensors that store it, and reports bad scales."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress

from msgspec import structs

from tfdebug.loaders.errors import DefectKind
from tfdebug.loaders.formats.quantized.affine import affine_of
from tfdebug.loaders.formats.quantized.comfyui import MARKERS
from tfdebug.loaders.formats.quantized.config import TORCHAO, quantization_config
from tfdebug.loaders.formats.quantized.parts import Parts, Weight
from tfdebug.loaders.formats.quantized.recognition import ACTIVATION_PART, Reading, read_payloads
from tfdebug.loaders.formats.quantized.scales import fault_of_divisor, fault_of_weight
from tfdebug.loaders.io.sources import UnreadableDataError
from tfdebug.loaders.tensors.checkpoint import Checkpoint, Defect
from tfdebug.loaders.tensors.decoded import decoded_tensor
from tfdebug.loaders.tensors.dtypes import DTYPES
from tfdebug.loaders.tensors.extents import expecting_all_of
from tfdebug.loaders.tensors.reader import Reader
from tfdebug.loaders.tensors.tensor import Tensor

NO_SCALE = "its scales are missing"

_OPTIONAL = ("scale_weight", "weight_format", "g_idx", "weight_g_idx", "pre_quant_scale")
"""The parts that may be absent, since loaders have a default for them."""

_ZERO_POINT = "weight_zero_point"

_NUMBER = re.compile(r"[0-9]+")
_EXPERT_NUMBER = re.compile(r"(?<=experts\.)[0-9]+")

_Decoded = Sequence[tuple[Parts, Weight]]


def replace_quantized(checkpoint: Checkpoint, *, check_scales: bool = True) -> None:
    """Replaces the stored parts of each quantized weight with one tensor that decodes them.

    What no scheme is sure of stays as it is stored.
    """
    is_whole = checkpoint.part_of is None and not checkpoint.is_damaged and not checkpoint.is_partition
    with Reader() as reader:
        if check_scales:
            checkpoint.defects += _bad_pickled_scales(checkpoint.tensors, reader)
        readings = list(read_payloads(checkpoint, reader))
        _mark_missing_zero_points(readings)
        decoded = [(reading.parts, reading.weight) for reading in readings if reading.weight]
        if not is_whole:
            decoded = _with_all_parts(decoded)
        if not decoded and not any(each.missing for each in readings) and not _is_declared(checkpoint):
            return
        replacements = [(parts, _logical_tensor(parts, weight)) for parts, weight in decoded]
        activations = [tensor for tensor in checkpoint.tensors if _is_for_activations(tensor)]
        if is_whole:
            for parts, missing, placeholder in _without_scales(readings, decoded):
                name = placeholder.name if placeholder else parts.payload.name
                checkpoint.defects.append(
                    _defect(parts.payload, name, f"{name} cannot be decoded: {missing} is missing")
                )
                if placeholder:
                    replacements.append((parts, placeholder))
            checkpoint.defects += _without_codes(checkpoint.tensors, decoded)
            checkpoint.defects += _uncalibrated_experts(decoded, activations)
        if check_scales:
            with expecting_all_of([*(weight.decoder.scales.tensor for _, weight in decoded), *activations]):
                checkpoint.defects += _bad_scales(decoded, activations, reader)
    markers = [tensor for tensor in checkpoint.tensors if tensor.name.rpartition(".")[2] in MARKERS]
    _swap(checkpoint, replacements, activations + markers)


def _is_declared(checkpoint: Checkpoint) -> bool:
    return any(map(quantization_config, checkpoint.components))


def _mark_missing_zero_points(readings: Sequence[Reading]) -> None:
    """Marks a weight's zero point as missing if most of its peers have one, and no config says it is symmetric."""
    peers: dict[object, list[Reading]] = defaultdict(list)
    for reading in readings:
        if reading.weight and not reading.parts.config:
            peers[_NUMBER.sub("*", reading.parts.module), reading.weight.encoding].append(reading)
    for family in peers.values():
        lacking = [reading for reading in family if _ZERO_POINT in reading.parts.absent]
        if 2 * len(lacking) < len(family):
            for reading in lacking:
                reading.weight = None
                reading.missing = reading.parts.module + _ZERO_POINT


def _with_all_parts(decoded: _Decoded) -> list[tuple[Parts, Weight]]:
    """Keeps the weights that have every part that others of their encoding have.

    In part of a model, a zero point or a column order may lie in a file that is not here.
    """
    usual = {(weight.encoding, leaf) for parts, weight in decoded for leaf in parts.found}
    return [(parts, weight) for parts, weight in decoded if not {(weight.encoding, x) for x in parts.absent} & usual]


def _logical_tensor(parts: Parts, weight: Weight) -> Tensor:
    tensor = decoded_tensor(weight.name, weight.shape, weight.decoder, parts.payload.path, weight.encoding)
    reason = next((part.unreadable for part in parts.found.values() if part.unreadable), None)
    return structs.replace(tensor, boxes=(), unreadable=reason) if reason else tensor


def _is_for_activations(tensor: Tensor) -> bool:
    """Whether a tensor is a scale or zero point of activations.

    A vector called `q_scale` or `output_scale` is not, since some models learn those.
    """
    is_vector = len(tensor.shape) == 1 and tensor.count > 1
    leaf = tensor.name.rpartition(".")[2]
    return bool(ACTIVATION_PART.fullmatch(leaf)) and (not is_vector or "input" in leaf or "act" in leaf)


def _without_scales(readings: Sequence[Reading], decoded: _Decoded) -> Iterator[tuple[Parts, str, Tensor | None]]:
    """Yields each payload that lacks a scale, the scale's name, and a placeholder if a peer shows the shape."""

    def kind_of(payload: Tensor) -> object:
        module, _, leaf = payload.name.rpartition(".")
        return _NUMBER.sub("*", module), leaf, payload.dtype, payload.shape

    peers = {kind_of(parts.payload): (parts, weight) for parts, weight in decoded}
    for reading in readings:
        parts, missing = reading.parts, reading.missing
        placeholder = None
        if reading.weight is None and (peer := peers.get(kind_of(parts.payload))):
            lacking = [leaf for leaf in peer[0].found if parts.find(leaf) is None and leaf not in _OPTIONAL]
            missing = missing or next((parts.module + leaf for leaf in lacking), None)
            placeholder = _placeholder(parts, *peer)
        if missing:
            yield parts, missing, placeholder


def _placeholder(parts: Parts, peer: Parts, weight: Weight) -> Tensor | None:
    """Returns a tensor without values under the name of the weight, so that it is not reported as absent too."""
    name = (parts.module + (weight.name + ".").removeprefix(peer.module)).removesuffix(".")
    if name != parts.payload.name and name in parts.tensors:
        return None
    return Tensor(name, DTYPES["float32"], weight.shape, (), parts.payload.path, NO_SCALE, weight.encoding)


def _without_codes(tensors: Sequence[Tensor], decoded: _Decoded) -> Iterator[Defect]:
    """Yields a defect for each module that has the other parts of its peers' weights, and no payload."""
    peers = {
        _NUMBER.sub("*", part.name): (leaf, parts.leaf, weight.name.removeprefix(parts.module))
        for parts, weight in decoded
        for leaf, part in parts.found.items()
        if leaf != parts.leaf
    }
    names = {tensor.name for tensor in tensors}
    used = {part.name for parts, _ in decoded for part in parts.found.values()}
    unused = [(each, peers.get(_NUMBER.sub("*", each.name))) for each in tensors if each.name not in used]
    # A layer of another scheme may have its scales under the same name, and its codes under another.
    with_other_codes = {
        tensor.name.rpartition(".")[0] + "."
        for tensor, peer in unused
        if not peer and len(tensor.shape) > 1 and (tensor.dtype.kind == "int" or tensor.dtype.bits == 8)
    }
    for tensor, peer in unused:
        if peer and tensor.name.endswith(peer[0]):
            module = tensor.name.removesuffix(peer[0])
            payload, name = module + peer[1], module + peer[2]
            if payload not in names and name not in names and module not in with_other_codes:
                names.add(name)
                yield _defect(tensor, name, f"{name} cannot be decoded: {payload}, which holds its codes, is missing")


def _uncalibrated_experts(decoded: _Decoded, activations: Sequence[Tensor]) -> Iterator[Defect]:
    """Yields a defect for each expert that lacks an activation scale that another of its layer has.

    The experts of one layer are quantized alike.
    """
    leaves: dict[str, Counter[str]] = defaultdict(Counter)
    for tensor in activations:
        module, _, leaf = tensor.name.rpartition(".")
        if _EXPERT_NUMBER.search(module) and "scale" in leaf:
            leaves[_EXPERT_NUMBER.sub("*", module) + "."][leaf] += 1
    encodings: dict[str, set[str]] = defaultdict(set)
    for parts, weight in decoded:
        encodings[_EXPERT_NUMBER.sub("*", parts.module)].add(weight.encoding)
    for parts, weight in decoded:
        family = _EXPERT_NUMBER.sub("*", parts.module)
        lacking = [leaf for leaf in leaves.get(family, ()) if parts.module + leaf not in parts.tensors]
        if lacking and len(encodings[family]) == 1:
            detail = f"{weight.name} has no {lacking[0]}, unlike {leaves[family][lacking[0]]:,} of its layer's experts"
            yield _defect(parts.payload, parts.module + lacking[0], detail)


def _bad_pickled_scales(tensors: Sequence[Tensor], reader: Reader) -> Iterator[Defect]:
    """Checks torchao's weights from a pickle, which come from their loader with a decoder."""
    for tensor in tensors:
        if tensor.encoding and tensor.encoding.startswith(TORCHAO) and (decoder := affine_of(tensor)):
            with suppress(UnreadableDataError):
                if fault := fault_of_weight(Weight(tensor.name, tensor.shape, tensor.encoding, decoder), reader):
                    yield _defect(tensor, tensor.name, fault)


def _bad_scales(decoded: _Decoded, activations: Sequence[Tensor], reader: Reader) -> Iterator[Defect]:
    reported = set()
    for parts, weight in decoded:
        if not any(part.unreadable for part in parts.found.values()):
            with suppress(UnreadableDataError):  # measuring the weight meets it again, and reports it
                if fault := fault_of_weight(weight, reader):
                    reported.add(parts.module)
                    yield _defect(weight.decoder.scales.tensor, weight.name, fault)
    for tensor in activations:
        module, dot, leaf = tensor.name.rpartition(".")
        if "scale" in leaf and tensor.dtype.kind == "float" and not tensor.unreadable and module + dot not in reported:
            try:
                if fault := fault_of_divisor(tensor, reader):
                    yield _defect(tensor, tensor.name, f"the activation scale {fault}")
            except UnreadableDataError as error:
                yield Defect(DefectKind.MALFORMED, (tensor.path,), str(error), (tensor.name,))


def _defect(stored: Tensor, name: str, detail: str) -> Defect:
    return Defect(DefectKind.BAD_SCALE, (stored.path,), detail, (name,))


def _swap(checkpoint: Checkpoint, replacements: Sequence[tuple[Parts, Tensor]], aside: Sequence[Tensor]) -> None:
    """Puts the decoded weights among the model's tensors, and moves their parts and `aside` to `other_tensors`."""
    by_payload = {parts.payload.name: tensor for parts, tensor in replacements}
    moved = {part.name: part for parts, _ in replacements for part in parts.found.values()}
    moved |= {tensor.name: tensor for tensor in aside}
    checkpoint.tensors = [
        by_payload.get(tensor.name, tensor)
        for tensor in checkpoint.tensors
        if tensor.name in by_payload or tensor.name not in moved
    ]
    checkpoint.other_tensors += [structs.replace(t, name=checkpoint.wrapper + t.name) for t in moved.values()]
    # A second copy of a part has no tensor of the model left to be compared with.
    for copy in checkpoint.shadowed:
        if copy.name in moved:
            paths = (moved[copy.name].path, copy.path)
            detail = f"{copy.name} is in both {' and '.join(map(os.path.basename, paths))}"
            checkpoint.defects.append(Defect(DefectKind.STALE_INDEX, paths, detail))
    checkpoint.shadowed = [copy for copy in checkpoint.shadowed if copy.name not in moved]
