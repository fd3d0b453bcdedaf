"""Tells a snapshot, a trace and a checkpoint apart, and reports on each."""

import os
from collections.abc import Callable, Mapping

from tfdebug.analyzers.commands.memory.estimate import estimate_training
from tfdebug.analyzers.commands.memory.from_snapshot import snapshot_device
from tfdebug.analyzers.commands.memory.from_trace import trace_devices
from tfdebug.analyzers.commands.memory.options import MemoryOptions
from tfdebug.analyzers.commands.memory.report import DeviceMemory, MemoryReport
from tfdebug.analyzers.commands.memory.rules import NO_HISTORY, RULES, Usage
from tfdebug.analyzers.common.rules.files import FILE_RULES
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core.coverage import loses_tensors, source_files, unread_reasons
from tfdebug.analyzers.core.gate import Gate, count_findings
from tfdebug.analyzers.core.report import UNREAD, Skipped
from tfdebug.analyzers.core.wording import byte_size, counted, quantity, valid_text
from tfdebug.loaders.checkpoints.load import load_checkpoint, reject_optimizer_state
from tfdebug.loaders.errors import DamagedFileError, TfdebugError
from tfdebug.loaders.formats.pickles.safety import pickle_defects
from tfdebug.loaders.formats.probe import Probe, defect_from_error
from tfdebug.loaders.io import fs
from tfdebug.loaders.io.sources import File
from tfdebug.loaders.tensors.checkpoint import Checkpoint, StoredFile
from tfdebug.loaders.training import memory_snapshot
from tfdebug.loaders.training.traces import trace
from tfdebug.loaders.types import Weights, label_of


def analyse_memory(source: Weights, options: MemoryOptions, gate: Gate, pool: Pool) -> MemoryReport:
    label = label_of(source)
    report = MemoryReport(inputs=[valid_text(label)])
    if isinstance(source, Mapping) or not (recordings := _recordings(label)):
        checkpoint = load_checkpoint(source, options.variant, options.key, headers_only=True)
        reject_optimizer_state(checkpoint, label, "a model")
        _estimate(report, checkpoint, options, gate, pool)
    elif options != MemoryOptions():
        raise TfdebugError(f"{label}: is a {recordings[0].format}, and the options of an estimate need a checkpoint")
    else:
        _measure(report, Checkpoint(files=recordings), gate, pool)
    return report


def _recordings(path: str) -> list[StoredFile]:
    """The snapshot or the traces at a path."""
    if fs.is_folder(path):
        return [StoredFile(fs.file(each), trace.FORMAT) for each in trace.traces_in(path, depth=0)]
    if not fs.is_file(path):
        return []
    probe = Probe(fs.file(path))
    kinds = ((memory_snapshot.FORMAT, memory_snapshot.is_snapshot), (trace.FORMAT, trace.is_trace))
    return [StoredFile(probe.file, name) for name, recognises in kinds if recognises(probe.name, probe.head)][:1]


def _measure(report: MemoryReport, opened: Checkpoint, gate: Gate, pool: Pool) -> None:
    pool.expect(sum(stored.file.size for stored in opened.files))
    for stored in opened.files:
        try:
            report.devices += _READERS[stored.format](stored.file, opened, pool)
        except DamagedFileError as error:
            opened.defects.append(defect_from_error(stored.file.path, error))
    opened.check_unchanged()
    report.sources = source_files(opened)
    broken = [device.device for device in report.devices if device.events and device.peak_bytes is None]
    report.skipped += [Skipped(UNREAD, f"the history of {name} does not lead to its blocks") for name in broken]
    if report.devices and not any(device.events or device.out_of_memory for device in report.devices):
        report.skipped.append(Skipped("peak", NO_HISTORY))
    usage = Usage([opened], pool, report.devices)
    gate.judge(report, RULES if report.devices else FILE_RULES, usage, complete=not (broken or opened.is_damaged))
    report.summary.headline = _headline(report) if report.devices else "The file could not be read."


def _read_snapshot(file: File, opened: Checkpoint, pool: Pool) -> list[DeviceMemory]:
    machine = memory_snapshot.SnapshotMachine(file.path, pool.advance)
    try:
        devices = memory_snapshot.load_snapshot(file, machine)
    finally:
        opened.defects += pickle_defects(machine)
    if not devices:
        raise TfdebugError(f"{file.path}: the snapshot is empty; it was taken before anything was put on a GPU")
    return [snapshot_device(number, each, valid_text(file.path)) for number, each in devices.items()]


def _read_trace(file: File, _: Checkpoint, pool: Pool) -> list[DeviceMemory]:
    loaded = trace.load_trace(file.path, pool.advance, with_allocations=True)
    if not len(loaded.allocations):
        raise TfdebugError(f"{file.path}: the trace has no memory events; profile with profile_memory=True")
    return list(trace_devices(loaded, valid_text(file.path)))


_READERS: dict[str, Callable[[File, Checkpoint, Pool], list[DeviceMemory]]] = {
    memory_snapshot.FORMAT: _read_snapshot,
    trace.FORMAT: _read_trace,
}


def _headline(report: MemoryReport) -> str:
    top = max(report.devices, key=lambda device: device.fullest_bytes)
    held = f"{'holds' if top.peak_bytes is None else 'peaks at'} {byte_size(top.fullest_bytes)}"
    where = f" in {os.path.basename(top.file)}" * (len(report.sources) > 1)
    return f"{count_findings(report).capitalize()}; {top.device}{where} {held}."


def _estimate(report: MemoryReport, checkpoint: Checkpoint, options: MemoryOptions, gate: Gate, pool: Pool) -> None:
    if checkpoint.is_empty:
        raise TfdebugError(f"{report.inputs[0]}: holds no tensors, and is no memory snapshot")
    report.sources, report.skipped = source_files(checkpoint), unread_reasons(checkpoint, ())
    report.summary.other_weights = [valid_text(path) for path in checkpoint.passed_over]
    if gap := _what_is_lacking(checkpoint):
        report.skipped.append(Skipped(UNREAD, valid_text(gap)))
    if any(component.is_adapter for component in checkpoint.components):
        report.skipped.append(Skipped("base-model", "an adapter does not hold the frozen weights that it needs"))
    gate.judge(report, FILE_RULES, Usage([checkpoint], pool), complete=not (gap or loses_tensors(checkpoint)))
    if not checkpoint.tensors:
        report.summary.headline = "The checkpoint could not be read."
        return
    estimate = report.estimate = estimate_training(checkpoint, options.recipe)
    report.summary.headline = (
        f"An estimate{'' if report.complete else ' for a part of the model'}: training "
        f"{quantity(estimate.trained_parameters)} parameters takes {byte_size(estimate.total_bytes)} a device, "
        "before activations."
    )


def _what_is_lacking(checkpoint: Checkpoint) -> str | None:
    if checkpoint.part_of is not None:
        return f"this is one shard; give the folder {checkpoint.part_of}"
    if checkpoint.is_partition:
        return "this is one rank's part of a model"
    unknown = sum(tensor.dtype.kind == "unknown" for tensor in checkpoint.tensors)
    return f"the dtype of {counted(unknown, 'tensor')} has no known size" if unknown else None
