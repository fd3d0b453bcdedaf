"""Lays a draft out as the files of a folder that transformers, diffusers or PEFT loads."""

import json
import os
from collections.abc import Iterator, Sequence

from msgspec import Struct, structs

from tfdebug.analyzers.common.export.draft import Draft
from tfdebug.loaders import limits
from tfdebug.loaders.checkpoints.configs import ADAPTER_CONFIG, MODEL_CONFIG
from tfdebug.loaders.checkpoints.folders import ADAPTER_STEMS, split_name
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.formats import safetensors
from tfdebug.loaders.formats.quantized.config import without_quantization
from tfdebug.loaders.io.sources import Memory, Source
from tfdebug.loaders.tensors.checkpoint import Component
from tfdebug.loaders.tensors.dtypes import DTYPES
from tfdebug.loaders.tensors.tensor import Box, Tensor

_ENTRY_BYTES = 100
"""What a tensor's entry takes in a header, beside its name, at most but for an unusual number of axes."""


class OutputFile(Struct, frozen=True):
    """A file to write. Its header, or all of a file that holds no weights, is a tensor of bytes."""

    path: str
    """Its path within the folder."""
    contents: Sequence[Tensor]
    tensors: int = 0

    @property
    def size(self) -> int:
        return sum(tensor.nbytes for tensor in self.contents)


def lay_out(draft: Draft, shard_bytes: int) -> list[OutputFile]:
    """Returns every file of the target: the weights, an index if they are in shards, and the side files."""
    for tensor in draft.tensors.values():
        if why := safetensors.why_not_storable(tensor):
            raise TfdebugError(f"{draft.label}: {tensor.name} {why}; --exclude leaves it out")
    files = {path: OutputFile(path, [_bytes_of(file, file.size)]) for path, file in draft.side_files.copied.items()}
    weights: list[OutputFile] = []
    for component in draft.components:
        weights += _weight_files(draft, component, shard_bytes)
        if component.prefix in draft.edited_configs:
            path = component.prefix + (ADAPTER_CONFIG if component.is_adapter else MODEL_CONFIG)
            files[path] = _json_file(path, component.config)
    return [*weights, *files.values()]


def _weight_files(draft: Draft, component: Component, shard_bytes: int) -> Iterator[OutputFile]:
    prefix, stem = component.prefix, _stem(draft, component)
    own = (tensor for tensor in draft.tensors.values() if tensor.name.startswith(prefix))
    tensors = [structs.replace(tensor, name=tensor.name.removeprefix(prefix)) for tensor in own]
    # PEFT and diffusers read an adapter from one file.
    shards = [tensors] if component.is_adapter and tensors else list(_shards(tensors, shard_bytes))
    names = [f"{stem}-{number + 1:05}-of-{len(shards):05}.safetensors" for number in range(len(shards))]
    metadata = _metadata(draft)
    for name, shard in zip(names if len(shards) != 1 else [f"{stem}.safetensors"], shards, strict=True):
        shard.sort(key=lambda tensor: -tensor.dtype.bits)  # so that each starts at a multiple of its element's size
        header = safetensors.header_for(shard, metadata)
        yield OutputFile(prefix + name, [_bytes_of(Memory.of(header), len(header)), *shard], len(shard))
    if len(shards) > 1:
        totals = {"total_parameters": sum(t.count for t in tensors), "total_size": sum(t.nbytes for t in tensors)}
        places = {tensor.name: name for name, shard in zip(names, shards, strict=True) for tensor in shard}
        index = {"metadata": totals, "weight_map": dict(sorted(places.items()))}
        yield _json_file(f"{prefix}{stem}.safetensors.index.json", index)


def _stem(draft: Draft, component: Component) -> str:
    """Returns the name under which the component's library looks for weights."""
    paths = (each.file.path for each in draft.source.files)
    own = (path for path in paths if os.path.dirname(path).endswith(component.prefix.rstrip("/")))
    stems = {found.stem for path in own if (found := split_name(os.path.basename(path)))}
    if component.is_adapter:
        return next((stem for stem in ADAPTER_STEMS if stem in stems), ADAPTER_STEMS[0])
    is_of_diffusers = "_class_name" in component.config or "diffusion_pytorch_model" in stems
    return "diffusion_pytorch_model" if is_of_diffusers else "model"


def _shards(tensors: Sequence[Tensor], shard_bytes: int) -> Iterator[list[Tensor]]:
    """Cuts the tensors, in their order, into files within the size. One that is larger has a file to itself."""
    shard: list[Tensor] = []
    data = header = 0
    for tensor in tensors:
        entry = len(tensor.name.encode()) + _ENTRY_BYTES
        is_full = data + header + tensor.nbytes + entry > shard_bytes or header > limits.MAX_HEADER_BYTES // 2
        if shard and is_full:
            yield shard
            shard, data, header = [], 0, 0
        shard.append(tensor)
        data, header = data + tensor.nbytes, header + entry
    if shard:
        yield shard


def _metadata(draft: Draft) -> dict[str, str]:
    """Returns the source's own safetensors metadata, such as a LoRA's settings, and the format that loaders want."""
    is_own = len(draft.components) == 1 and any(each.format == "safetensors" for each in draft.source.files)
    own = draft.source.metadata if is_own else {}
    is_decoded = any(change.action == "dequantized" for change in draft.changes)
    return {"format": "pt"} | (without_quantization(own) if is_decoded else own)


def _json_file(path: str, value: object) -> OutputFile:
    text = (json.dumps(value, indent=2) + "\n").encode()
    return OutputFile(path, [_bytes_of(Memory.of(text), len(text))])


def _bytes_of(source: Source, size: int) -> Tensor:
    return Tensor("", DTYPES["uint8"], (size,), (Box(source, 0, (size,)),), source.path)
