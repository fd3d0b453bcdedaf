"""Writes one rank's files. A file appears whole or not at all, and so does a line."""

import io
import json
import math
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

import msgspec
import torch
from safetensors.torch import save_file
from torch import Tensor

from tfdebug._recorder.settings import FileFormat
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.io.atomic import atomic_path
from tfdebug.loaders.training import recording_format as layout
from tfdebug.loaders.training.recording import numbered, read_manifest
from tfdebug.loaders.training.recording_format import (
    Attempt,
    DumpKind,
    Ended,
    FirstFault,
    Graph,
    Manifest,
    StepSummaries,
)

_DUMPS_SHARE = 0.9
"""The share of the size cap that dumps may take. The rest is kept for summaries, which say more for their size."""
_HEADER_BYTES = 512
"""An allowance for each tensor's entry in a file."""


class Store:
    """Writes one attempt of one rank.

    It touches the disk only once there is something to write, so a job that takes no step replaces nothing.
    """

    def __init__(self, top: Path, rank: int, attempt: Attempt, format: FileFormat, max_bytes: int) -> None:
        self._top, self._rank, self._attempt = top, rank, attempt
        self._format, self._max_bytes = format, max_bytes
        self._rank_folder = top / f"{layout.RANK_PREFIX}{rank}"
        self._folder: Path | None = None
        self._used_bytes = 0

    def add_metrics(self, row: Mapping[str, float]) -> None:
        self._open()
        strict = {name: value if math.isfinite(value) else str(value) for name, value in row.items()}
        _append(self._rank_folder / layout.METRICS, msgspec.json.encode(strict) + b"\n")

    def add_summaries(self, summaries: StepSummaries) -> None:
        line = msgspec.json.encode(summaries) + b"\n"
        self._require_room(len(line), self._max_bytes, "summaries")
        _append(self._open() / layout.SUMMARIES, line)
        self._used_bytes += len(line)

    def write_fault(self, fault: FirstFault) -> None:
        _write_json(self._open() / layout.FAULT, fault)

    def write_ending(self, ended: Ended) -> None:
        """Records how the attempt ended. One without a step does so only if it failed, and replaces no other."""
        if self._folder or (ended.error and not self._rank_folder.exists()):
            _write_json(self._open() / layout.ENDED, ended)

    def require_room(self, kind: DumpKind, tensors: Mapping[str, Tensor]) -> None:
        """Raises `TfdebugError` if a dump of these tensors would pass the size cap."""
        size = sum(tensor.numel() * tensor.element_size() + _HEADER_BYTES for tensor in tensors.values())
        self._require_room(size, _DUMPS_SHARE * self._max_bytes, f"dumps of {kind}")

    def write_dump(self, kind: DumpKind, step: int, content: Mapping[str, Tensor] | Graph) -> None:
        if isinstance(content, Graph):
            data = msgspec.json.encode(content)
            self._require_room(len(data), _DUMPS_SHARE * self._max_bytes, "graphs")
            self._write_step(kind, step, ".json", lambda path: path.write_bytes(data))
            return
        self.require_room(kind, content)
        metadata = {"step": str(step), "kind": kind, layout.ORDER_KEY: json.dumps(list(content))}
        if self._format == "hdf5":
            self._write_step(kind, step, ".h5", lambda path: _save_hdf5(content, path, metadata))
        else:
            self._write_step(kind, step, ".safetensors", lambda path: save_file(dict(content), path, metadata))

    def note_gap(self, reason: str) -> None:
        """Records why something that was asked for is missing."""
        self._attempt.gaps.append(reason)
        with suppress(OSError, TfdebugError):  # the gap may be just this
            _write_json(self._open() / layout.ATTEMPT, self._attempt)

    def _write_step(self, kind: str, step: int, suffix: str, write: Callable[[Path], object]) -> None:
        path = self._open() / kind / f"{layout.STEP_PREFIX}{step}{suffix}"
        _write(path, write)
        self._used_bytes += path.stat().st_size

    def _require_room(self, size: int, limit: float, what: str) -> None:
        self._open()
        if self._used_bytes + size > limit:
            raise TfdebugError(f"{what} that would pass max_bytes ({self._max_bytes:,}) are left out")

    def _open(self) -> Path:
        """Returns this attempt's folder, and creates it on first use."""
        if self._folder is None:
            for folder, rank in ((self._top, None), (self._rank_folder, self._rank)):
                if (folder / layout.MANIFEST).exists():
                    read_manifest(str(folder))
                else:
                    _write_json(folder / layout.MANIFEST, Manifest(layout.FORMAT, layout.VERSION, rank))
            _drop_cut_line(self._rank_folder / layout.METRICS)
            earlier = numbered(str(self._rank_folder), layout.ATTEMPT_PREFIX)
            self._used_bytes = sum(file.stat().st_size for _, path in earlier for file in Path(path).rglob("*.*"))
            number = max((number for number, path in earlier if Path(path, layout.ATTEMPT).exists()), default=0) + 1
            folder = self._rank_folder / f"{layout.ATTEMPT_PREFIX}{number}"
            _write_json(folder / layout.ATTEMPT, self._attempt)
            self._folder = folder
        return self._folder


def _write(path: Path, write: Callable[[Path], object]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_path(path) as draft:
        write(draft)


def _write_json(path: Path, record: object) -> None:
    _write(path, lambda draft: draft.write_bytes(msgspec.json.encode(record) + b"\n"))


def _append(path: Path, line: bytes) -> None:
    """Appends a line whole, or not at all."""
    with path.open("ab", buffering=0) as stream:
        end = stream.tell()
        rest = line
        try:
            while rest:
                rest = rest[stream.write(rest) :]
        except OSError:
            stream.truncate(end)
            raise


def _drop_cut_line(path: Path, max_line_bytes: int = 2**20) -> None:
    """Removes the half line that a killed job left at the end of a file."""
    with suppress(FileNotFoundError), path.open("r+b") as stream:
        size = stream.seek(0, os.SEEK_END)
        start = stream.seek(max(size - max_line_bytes, 0))
        stream.truncate(start + stream.read().rfind(b"\n") + 1)


def _save_hdf5(tensors: Mapping[str, Tensor], path: Path, metadata: Mapping[str, str]) -> None:
    import h5py

    # Built in memory, since the library cannot close a file on a full disk.
    with h5py.File(image := io.BytesIO(), "w") as file:
        file.attrs.update(metadata)
        for name, tensor in tensors.items():
            lacks_type = tensor.is_floating_point() and tensor.element_size() < 4 and tensor.dtype is not torch.float16
            file[name] = (tensor.float() if lacks_type else tensor).numpy()
    path.write_bytes(image.getbuffer())
