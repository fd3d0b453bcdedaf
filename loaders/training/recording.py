"""Reads what `tfdebug.record` wrote: a folder for each rank, and in it one for each start of the job."""

import math
import os
import re
from collections.abc import Iterator
from typing import TypeVar

import msgspec
from msgspec import Struct

from tfdebug.loaders import limits
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.io import fs
from tfdebug.loaders.training import recording_format as layout
from tfdebug.loaders.training.recording_format import (
    Attempt,
    DumpKind,
    Ended,
    FirstFault,
    Graph,
    Manifest,
    StepSummaries,
    SummaryKind,
)

__all__ = ["Dump", "FirstFault", "RankRecording", "Recording", "is_recording", "open_recording", "read_graph"]

Record = TypeVar("Record")


class Dump(Struct, frozen=True):
    """A file of tensors that were saved at a step."""

    step: int
    path: str


class RecordedAttempt(Struct, frozen=True):
    """What one start of the job recorded."""

    folder: str
    facts: Attempt
    fault: FirstFault | None
    replaced_from: float
    """The step from which a later attempt replaces this one; infinite if none does."""
    ended: Ended | None = None


class RankEnding(Struct, frozen=True):
    """How a rank's last attempt left its loop."""

    rank: int | None
    """None in a job of one rank."""
    path: str
    ended: Ended


class RankRecording(Struct, frozen=True):
    """What one rank recorded. As in a log, what a resume went back over is left out; `attempts` still has it."""

    rank: int
    folder: str
    metrics: str | None
    """The path of its log, for `load_log`; None until a step has been recorded."""
    attempts: list[RecordedAttempt]

    @property
    def first_fault(self) -> FirstFault | None:
        """The first NaN or Inf that no resume went back over."""
        for attempt in self.attempts:
            if attempt.fault and attempt.fault.step < attempt.replaced_from:
                return attempt.fault
        return None

    @property
    def gaps(self) -> list[str]:
        """The reasons why some of what was asked for is not there."""
        return list(dict.fromkeys(gap for attempt in self.attempts for gap in attempt.facts.gaps))

    def dumps(self, kind: DumpKind) -> list[Dump]:
        """Returns the dumps of one kind, in the order of their steps."""
        return [
            Dump(step, path)
            for attempt in self.attempts
            for step, path in numbered(os.path.join(attempt.folder, kind), layout.STEP_PREFIX)
            if step < attempt.replaced_from
        ]

    def summaries(self, kind: SummaryKind) -> Iterator[StepSummaries]:
        """Yields the summaries of one kind, in the order of their steps."""
        for attempt in self.attempts:
            for row in _read_summaries(os.path.join(attempt.folder, layout.SUMMARIES)):
                if row.kind == kind and row.step < attempt.replaced_from:
                    yield row


class Recording(Struct, frozen=True):
    """What all the ranks of a job recorded."""

    folder: str
    ranks: list[RankRecording]
    """The ranks in order; empty if the job ended before it recorded anything."""

    @property
    def endings(self) -> list[RankEnding]:
        """How the ranks' last attempts ended, the first first. A rank that was killed, or still runs, has none."""
        endings = [
            RankEnding(
                rank.rank if last.facts.world_size > 1 else None, os.path.join(last.folder, layout.ENDED), last.ended
            )
            for rank in self.ranks
            for last in rank.attempts[-1:]
            if last.ended
        ]
        return sorted(endings, key=lambda each: each.ended.time)

    @property
    def most_relevant_rank(self) -> RankRecording:
        """The rank where the first fault began, or else the lowest. A bad gradient may have come from another."""
        if not self.ranks:
            raise TfdebugError(f"{self.folder}: the recording holds no step")

        def fault_order(rank: RankRecording) -> tuple[float, bool]:
            fault = rank.first_fault
            return (fault.step, fault.kind == "gradient") if fault else (math.inf, True)

        return min(self.ranks, key=fault_order)


def is_recording(folder: str) -> bool:
    """Whether a folder is a recording, even one that is too new to open."""
    try:
        return _read(os.path.join(folder, layout.MANIFEST), Manifest).format == layout.FORMAT
    except TfdebugError:
        return False


def open_recording(folder: str) -> Recording:
    """Opens a recording, given its top folder or one rank's."""
    if (rank := read_manifest(folder).rank) is not None:
        return Recording(folder, [_open_rank(rank, folder)])
    return Recording(folder, [_open_rank(rank, path) for rank, path in numbered(folder, layout.RANK_PREFIX)])


def read_manifest(folder: str) -> Manifest:
    """Returns a folder's manifest, or raises an error if it is not tfdebug's or is too new."""
    manifest = _read(os.path.join(folder, layout.MANIFEST), Manifest)
    if manifest.format != layout.FORMAT:
        raise TfdebugError(f"{folder}: its {layout.MANIFEST} is not tfdebug's")
    if manifest.version > layout.VERSION:
        raise TfdebugError(
            f"{folder}: a recording of format {manifest.version}, and this tfdebug reads up to {layout.VERSION}; "
            "upgrade tfdebug"
        )
    return manifest


def read_graph(path: str) -> Graph:
    return _read(path, Graph)


def numbered(folder: str, prefix: str) -> list[tuple[int, str]]:
    """Returns the number and path of each entry that is named by `prefix` and a number, in order.

    A file that is being written starts with a dot, and so is left out.
    """
    pattern = re.compile(re.escape(prefix) + r"([0-9]{1,15})(\.safetensors|\.h5|\.json)?")
    try:
        names = fs.names(folder)
    except FileNotFoundError:
        return []
    except OSError as error:
        raise TfdebugError.from_os_error(folder, error) from error
    return sorted((int(found[1]), os.path.join(folder, name)) for name in names if (found := pattern.fullmatch(name)))


def _open_rank(rank: int, folder: str) -> RankRecording:
    attempts: list[RecordedAttempt] = []
    replaced_from = math.inf
    for _, path in reversed(numbered(folder, layout.ATTEMPT_PREFIX)):
        facts_path = os.path.join(path, layout.ATTEMPT)
        if not fs.exists(facts_path):  # killed as it began
            continue
        facts = _read(facts_path, Attempt)
        fault_path = os.path.join(path, layout.FAULT)
        fault = _read(fault_path, FirstFault) if fs.exists(fault_path) else None
        ended_path = os.path.join(path, layout.ENDED)
        ended = _read(ended_path, Ended) if fs.exists(ended_path) else None
        attempts.append(RecordedAttempt(path, facts, fault, replaced_from, ended))
        replaced_from = min(replaced_from, facts.first_step)
    metrics = os.path.join(folder, layout.METRICS)
    has_metrics = fs.is_file(metrics) and fs.status(metrics).size > 0
    return RankRecording(rank, folder, metrics if has_metrics else None, attempts[::-1])


def _read(path: str, kind: type[Record]) -> Record:
    try:
        if fs.exists(path) and not fs.is_file(path):
            raise TfdebugError(f"{path}: not a regular file")
        with fs.open_binary(path) as stream:
            if (size := fs.status(path).size) > limits.MAX_JSON_BYTES:
                raise TfdebugError(f"{path}: {size:,} bytes, past the limit of {limits.MAX_JSON_BYTES:,}")
            return _decode(stream.read(), kind, path)
    except OSError as error:
        raise TfdebugError.from_os_error(path, error) from error


def _read_summaries(path: str) -> Iterator[StepSummaries]:
    if not fs.is_file(path):
        return
    try:
        with fs.open_binary(path) as stream:
            for number, line in enumerate(iter(lambda: stream.readline(limits.MAX_JSON_BYTES), b""), 1):
                if not line.endswith(b"\n") and len(line) < limits.MAX_JSON_BYTES:  # the job died in this line
                    return
                yield _decode(line, StepSummaries, f"{path}, line {number:,},")
    except OSError as error:
        raise TfdebugError.from_os_error(path, error) from error


def _decode(data: bytes, kind: type[Record], where: str) -> Record:
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise TfdebugError(f"{where} is damaged: {error}") from error
