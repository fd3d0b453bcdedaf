"""The view of `memory`: each device's statistics, and the curve and the holders of the fullest; or the estimate."""

import os
from collections.abc import Iterator
from dataclasses import replace
from operator import attrgetter

from tfdebug.analyzers.commands.memory.report import DeviceMemory, MemoryReport, TrainingEstimate
from tfdebug.analyzers.core.wording import byte_size, counted, percent
from tfdebug.cli.options import Listing
from tfdebug.cli.views import Presentation, ranking
from tfdebug.cli.views.sections import Cell, Chart, Column, Facts, Page, Section, Share, Table, Trace

SORT_KEYS: ranking.SortKeys = {key: attrgetter(key) for key in ("bytes", "allocations")}
_TOP_HOLDERS = 6
_MAX_STACKS = 3


def page(report: MemoryReport, presentation: Presentation) -> Page:
    if report.estimate:
        return _estimate(report.estimate)
    is_full = presentation.spacious or ranking.is_asked_for(presentation.listing)
    fullest = max(report.devices, key=lambda device: (bool(device.out_of_memory), device.fullest_bytes), default=None)
    listing = presentation.listing if is_full else Listing(top=_TOP_HOLDERS)
    sections: list[Section] = []
    for device in report.devices:
        name = f"{device.device} in {os.path.basename(device.file)}" if len(report.sources) > 1 else device.device
        sections.append(Facts(name, list(_facts(device))))
        if is_full or device is fullest:
            if len(device.curve) > 1:
                sections.append(_chart(device, is_minor=not is_full))
            if device.holders:
                sections += _holders(device, listing, with_stacks=is_full)
    return Page([], sections)


def _facts(device: DeviceMemory) -> Iterator[tuple[str, Cell]]:
    sizes = {
        "peak": device.peak_bytes,
        "peak reserved": device.peak_reserved_bytes,
        "allocated at the end": device.allocated_bytes,
        "reserved": device.reserved_bytes,
        "largest free block": device.blocks.largest_free_bytes if device.blocks else None,
    }
    yield from ((name, byte_size(size)) for name, size in sizes.items() if size is not None)
    if device.blocks:
        yield "fragmentation", percent(device.blocks.fragmentation)
    if device.growth:
        growth = device.growth.bytes_per_step
        sign = "-" if growth < 0 else ""
        yield "growth per step", f"{sign}{byte_size(round(abs(growth)))}"


def _chart(device: DeviceMemory, *, is_minor: bool) -> Chart:
    scale, unit = (1e9, "GB") if device.fullest_bytes >= 1e9 else (1e6, "MB")
    events = [point.event for point in device.curve]
    traces = [Trace("allocated", events, [point.allocated_bytes / scale for point in device.curve])]
    if device.reserved_bytes is not None and not is_minor:
        traces.append(Trace("reserved", events, [(point.reserved_bytes or 0) / scale for point in device.curve]))
    title = f"{unit} over allocations and releases"
    return Chart(title, (0, events[-1]), traces, is_minor=is_minor, may_be_log=False, unit="event")


def _holders(device: DeviceMemory, listing: Listing, *, with_stacks: bool) -> Iterator[Table]:
    holders = sorted(device.holders, key=attrgetter("site"))
    total = sum(each.bytes for each in holders) or 1
    order, note = ranking.ranked(holders, replace(listing, sort=listing.sort or "bytes"), SORT_KEYS, "bytes")
    shown = [holders[index] for index in order]
    rows: list[list[Cell]] = [[h.site, byte_size(h.bytes), Share(h.bytes / total), h.allocations] for h in shown]
    title = "Held at the end by" if device.peak_bytes is None else "Held at the peak by"
    yield Table("Holders", list(map(Column, (title, "Bytes", "Share", "Allocations"))), rows, note)
    if with_stacks:
        limit = None if listing.all else _MAX_STACKS
        for holder in [each for each in shown if each.stack][:limit]:
            yield Table("Stack", [Column(f"Stack of {holder.site}")], [[frame] for frame in holder.stack])


def _estimate(estimate: TrainingEstimate) -> Page:
    subtitle: list[str] = [estimate.dtype or "dtypes as stored", estimate.optimizer]
    if estimate.master_weights:
        subtitle.append("float32 master weights")
    if estimate.shards > 1:
        subtitle.append(f"ZeRO stage {estimate.zero_stage} on {counted(estimate.shards, 'device')}")
    sizes = {
        "weights": estimate.weight_bytes,
        "gradients": estimate.gradient_bytes,
        "optimizer state": estimate.optimizer_bytes,
        "total": estimate.total_bytes,
    }
    rows: list[list[Cell]] = [[name, byte_size(size)] for name, size in sizes.items()]
    note = "Activations, temporary buffers and the CUDA context come on top, and may be the larger part."
    return Page(subtitle, [Table("Estimate", [Column("Estimate"), Column("Per device")], rows, note)])
