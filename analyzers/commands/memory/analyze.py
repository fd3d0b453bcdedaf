"""Tells a snapshot, a trace and a checkpoint apart, and reports on each."""

import os
from collections.abc import Callable

from tfdebug.analyzers.commands.memory.estimate import estimate_training
from tfdebug.analyzers.commands.memory.from_snapshot import measure_snapshot
from tfdebug.analyzers.commands.memory.from_trace import measure_trace
from tfdebug.analyzers.commands.memory.options import MemoryOptions
from tfdebug.analyzers.commands.memory.report import DeviceMemory, MemoryReport
from tfdebug.analyzers.commands.memory.rules import NO_HISTORY, RULES, Usage
from tfdebug.analyzers.common.rules.files import FILE_RULES
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core.gate import Gate, count_findings
from tfdebug.analyzers.core.inputs import Inputs
from tfdebug.analyzers.core.report import Skipped
from tfdebug.analyzers.core.wording import byte_size, counted, listed, quantity, valid_text
from tfdebug.loaders.checkpoints.load import reject_optimizer_state
from tfdebug.loaders.errors import DamagedFileError, TfdebugError
from tfdebug.loaders.formats.pickles.safety import pickle_defects
from tfdebug.loaders.formats.probe import Probe, defect_from_error
from tfdebug.loaders.io import fs
from tfdebug.loaders.io.sources import File
from tfdebug.loaders.tensors.checkpoint import Checkpoint, StoredFile
from tfdebug.loaders.training import memory_snapshot
from tfdebug.loaders.training.traces import trace
from tfdebug.loaders.training.traces.recognition import sort_files


class _NoMemoryEventsError(TfdebugError):
    """A sound trace that was made without `profile_memory`."""


def analyze(options: MemoryOptions, gate: Gate, pool: Pool) -> MemoryReport:
    """Measures the memory in a snapshot or a trace, or estimates what training a checkpoint's model takes."""
    inputs = Inputs(options.labels, gate)
    source = options.source
    report = MemoryReport(inputs=inputs.labels)
    files, others = _find_snapshot_or_traces(source) if isinstance(source, str) else ([], [])
    if not files:
        checkpoint = inputs.open(source, options, headers_only=True)
        reject_optimizer_state(checkpoint, inputs.labels[0], "a model")
        _estimate(inputs, report, checkpoint, options, pool)
    elif options != MemoryOptions(source=source):
        raise TfdebugError(f"{source}: is a {files[0].format}; the options for an estimate apply only to a checkpoint")
    else:
        if others:
            report.skipped.append(Skipped("other-files", f"no trace was found in {_names(others)}"))
        _measure(inputs, report, Checkpoint(files=files), pool)
    return report


def _names(paths: list[str]) -> str:
    return listed([os.path.basename(path) for path in paths])


def _find_snapshot_or_traces(path: str) -> tuple[list[StoredFile], list[str]]:
    """Returns the snapshot or the traces at a path, if it holds either, and the other JSON files of a folder."""
    if fs.is_folder(path):
        traces, others = sort_files(list(fs.files_below(path, 0)))
        return [StoredFile(fs.file(each), trace.FORMAT) for each in traces], others
    if not fs.is_file(path):
        return [], []
    probe = Probe(fs.file(path))
    if memory_snapshot.is_snapshot(probe.name, probe.head):
        return [StoredFile(probe.file, memory_snapshot.FORMAT)], []
    if trace.is_trace(probe.name, probe.head):
        return [StoredFile(probe.file, trace.FORMAT)], []
    return [], []


def _measure(inputs: Inputs, report: MemoryReport, opened: Checkpoint, pool: Pool) -> None:
    """Fills in the report from a snapshot or from traces."""
    inputs.add(opened)
    pool.expect(sum(stored.file.size for stored in opened.files))
    errors: dict[str, TfdebugError] = {}
    for stored in opened.files:
        try:
            report.devices += _READERS[stored.format](stored.file, opened, pool)
        except DamagedFileError as error:
            opened.defects.append(defect_from_error(stored.file.path, error))
        except TfdebugError as error:
            errors[stored.file.path] = error
    if len(errors) == len(opened.files):
        raise next(iter(errors.values()))
    if empty := [path for path, failure in errors.items() if isinstance(failure, _NoMemoryEventsError)]:
        report.skipped.append(Skipped("other-traces", f"no memory events were found in {_names(empty)}"))
    for failure in errors.values():
        if not isinstance(failure, _NoMemoryEventsError):
            inputs.mark_unread(str(failure))
    for device in report.devices:
        if device.events and device.peak_bytes is None:
            inputs.mark_unread(f"the history of {device.device} does not add up to its final allocations")
    if report.devices and not any(device.events or device.out_of_memory for device in report.devices):
        report.skipped.append(Skipped("peak", NO_HISTORY))
    usage = Usage([opened], pool, report.devices)
    inputs.finish(report, RULES if report.devices else FILE_RULES, usage)
    report.summary.headline = _headline(report) if report.devices else "The file could not be read."


def _read_snapshot(file: File, opened: Checkpoint, pool: Pool) -> list[DeviceMemory]:
    machine = memory_snapshot.SnapshotMachine(file.path, pool.advance)
    try:
        devices = memory_snapshot.load_snapshot(file, machine)
    finally:
        opened.defects += pickle_defects(machine)
    if not devices:
        raise TfdebugError(f"{file.path}: the snapshot is empty; it was taken before anything was put on a GPU")
    return [measure_snapshot(number, each, valid_text(file.path)) for number, each in devices.items()]


def _read_trace(file: File, _: Checkpoint, pool: Pool) -> list[DeviceMemory]:
    loaded = trace.load_trace(file.path, pool.advance, with_allocations=True)
    if not len(loaded.allocations):
        raise _NoMemoryEventsError(f"{file.path}: the trace has no memory events; profile with profile_memory=True")
    return list(measure_trace(loaded, valid_text(file.path)))


_READERS: dict[str, Callable[[File, Checkpoint, Pool], list[DeviceMemory]]] = {
    memory_snapshot.FORMAT: _read_snapshot,
    trace.FORMAT: _read_trace,
}


def _headline(report: MemoryReport) -> str:
    fullest = max(report.devices, key=lambda device: device.fullest_bytes)
    verb = "holds" if fullest.peak_bytes is None else "peaks at"
    where = f" in {os.path.basename(fullest.file)}" if len(report.sources) > 1 else ""
    return f"{count_findings(report).capitalize()}; {fullest.device}{where} {verb} {byte_size(fullest.fullest_bytes)}."


def _estimate(inputs: Inputs, report: MemoryReport, checkpoint: Checkpoint, options: MemoryOptions, pool: Pool) -> None:
    """Fills in the report from a checkpoint's headers."""
    if checkpoint.is_empty:
        raise TfdebugError(f"{report.inputs[0]}: holds no tensors, and is not a memory snapshot")
    if reason := _why_incomplete(checkpoint):
        inputs.mark_unread(reason)
    if any(component.is_adapter for component in checkpoint.components):
        report.skipped.append(Skipped("base-model", "an adapter does not hold the frozen weights that it needs"))
    inputs.finish(report, FILE_RULES, Usage([checkpoint], pool))
    if not checkpoint.tensors:
        report.summary.headline = "The checkpoint could not be read."
        return
    estimate = report.estimate = estimate_training(checkpoint, options)
    scope = "" if report.complete else " for a part of the model"
    report.summary.headline = (
        f"An estimate{scope}: training "
        f"{quantity(estimate.trained_parameters)} parameters takes {byte_size(estimate.total_bytes)} per device, "
        "before activations."
    )


def _why_incomplete(checkpoint: Checkpoint) -> str | None:
    """Returns why an estimate from this checkpoint would miss a part of the model, or None."""
    if checkpoint.part_of is not None:
        return f"this is one shard; give the folder {checkpoint.part_of}"
    if checkpoint.is_partition:
        return "this is one rank's part of a model"
    unknown = sum(tensor.dtype.kind == "unknown" for tensor in checkpoint.tensors)
    return f"the dtype of {counted(unknown, 'tensor')} has no known size" if unknown else None
