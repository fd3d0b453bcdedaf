"""The scalars of one TensorBoard event file.

TensorBoard's own reader needs gRPC and protobuf, and takes minutes for millions of events. Here only one event of
each layout is parsed, and NumPy decodes all that are like it.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from typing import BinaryIO

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from tfdebug.loaders.errors import DamagedFileError
from tfdebug.loaders.io import fs
from tfdebug.loaders.io.sources import Bytes, File
from tfdebug.loaders.training.logs.assemble import Track
from tfdebug.loaders.training.logs.tensorboard_protobuf import Layout, layout_of

BLOCK = 2**22
"""Bytes that are decoded at a time. A longer event is a graph or a video, and is skipped."""

_HEADER, _FOOTER = 12, 4
_MAX_ALWAYS_CHECKED_BYTES = 128
"""Events up to this size always have their checksum checked.

Longer ones that hold no scalar, such as images, are not worth the time.
"""


def is_event_file(head: bytes) -> bool:
    return len(head) >= _HEADER and _event_length(head[:_HEADER]) is not None


def read_events(file: File, remarks: list[str]) -> dict[str, Track]:
    """Returns the scalars of an event file, by tag."""
    parts: dict[str, list[tuple[NDArray[np.int64], Track]]] = defaultdict(list)
    with fs.open_binary(file.path) as stream:
        for offsets, records in _records(stream, file, remarks):
            for tag, chosen, track in _decode(offsets, records):
                parts[tag].append((chosen, track))
    tracks = {}
    for tag in sorted(parts):
        places, pieces = zip(*parts.pop(tag), strict=True)
        tracks[tag] = concatenate_tracks(list(pieces)).select(np.argsort(np.concatenate(places), kind="stable"))
    return tracks


def concatenate_tracks(tracks: list[Track]) -> Track:
    return Track(
        np.concatenate([track.steps for track in tracks]),
        np.concatenate([track.values for track in tracks]),
        np.concatenate([track.times for track in tracks]),
    )


def _records(stream: BinaryIO, file: File, remarks: list[str]) -> Iterator[tuple[NDArray[np.int64], Bytes]]:
    """Yields the offsets of records of one length, and a matrix with an event and its checksum in each row."""
    sizes: dict[bytes, int] = {}
    offset = 0
    while offset < file.size:
        stream.seek(offset)
        block = stream.read(min(BLOCK, file.size - offset))
        bounds = _bounds(block, sizes, offset)
        if len(bounds) == 1 or offset + bounds[1] > file.size:
            remarks.append(f"The last record of {file.path.rpartition('/')[2]} is cut off, and was skipped.")
            return
        whole = np.array(bounds if bounds[-1] <= len(block) else bounds[:-1])
        starts, lengths = whole[:-1], np.diff(whole)
        for length in np.unique(lengths).tolist():
            chosen = starts[lengths == length]
            windows = sliding_window_view(np.frombuffer(block, np.uint8), length - _HEADER)
            yield offset + chosen, windows[chosen + _HEADER]
        offset += int(whole[-1]) or bounds[1]


def _bounds(block: bytes, sizes: dict[bytes, int], offset: int) -> list[int]:
    """Returns where the block's records start, and where the last one ends. `sizes` caches the checked headers."""
    bounds = [0]
    position, last = 0, len(block) - _HEADER
    while position <= last:
        header = block[position : position + _HEADER]
        if header not in sizes:
            length = _event_length(header)
            if length is None:
                raise DamagedFileError(f"the record at byte {offset + position:,} has a bad length")
            sizes[header] = _HEADER + length + _FOOTER
        position += sizes[header]
        bounds.append(position)
    return bounds


def _event_length(header: bytes) -> int | None:
    """Returns the length in a record's header, or None if it fails its checksum."""
    is_sound = _checksums_hold(np.frombuffer(header, np.uint8)[None])[0]
    return int.from_bytes(header[:8], "little") if is_sound else None


def _decode(offsets: NDArray[np.int64], records: Bytes) -> Iterator[tuple[str, NDArray[np.int64], Track]]:
    """Yields the tag, the offsets and the points of each scalar in records of one length."""
    is_short = records.shape[1] <= _MAX_ALWAYS_CHECKED_BYTES
    if is_short:
        _check(offsets, records)
    while len(records):
        try:
            layout = layout_of(records[0, :-_FOOTER].tobytes())
        except ValueError as error:
            raise DamagedFileError(f"the record at byte {offsets[0]:,} is not a TensorBoard event") from error
        mask = np.frombuffer(layout.mask, np.uint8)
        layout_bytes = np.flatnonzero(mask)
        alike = ~((records[:, layout_bytes] ^ records[0, layout_bytes]) & mask[layout_bytes]).any(axis=1)
        if layout.scalars:
            if not is_short:
                _check(offsets[alike], records[alike])
            yield from _scalars(layout, offsets[alike], records[alike])
        offsets, records = offsets[~alike], records[~alike]


def _scalars(
    layout: Layout, offsets: NDArray[np.int64], events: Bytes
) -> Iterator[tuple[str, NDArray[np.int64], Track]]:
    times = _floats(events[:, layout.time], "<f8") if layout.time else np.zeros(len(events))
    steps = np.zeros(len(events), np.int64)
    if layout.step:
        for index, digits in enumerate(events[:, layout.step].T):
            steps |= (digits & 0x7F).astype(np.int64) << 7 * index
    for scalar in layout.scalars:
        if width := scalar.tag.stop - scalar.tag.start:
            track = Track(steps, _floats(events[:, scalar.value], scalar.dtype), times)
            tags = np.ascontiguousarray(events[:, scalar.tag]).view(f"S{width}")[:, 0]
            order = np.argsort(tags, kind="stable")
            for chosen in np.split(order, np.flatnonzero(tags[order[1:]] != tags[order[:-1]]) + 1):
                yield tags[chosen[0]].decode(errors="replace"), offsets[chosen], track.select(chosen)


def _floats(data: Bytes, dtype: str) -> NDArray[np.float64]:
    with np.errstate(invalid="ignore"):  # Widening a signalling NaN.
        return np.ascontiguousarray(data).view(dtype)[:, 0].astype(np.float64)


def _check(offsets: NDArray[np.int64], records: Bytes) -> None:
    if not (sound := _checksums_hold(records)).all():
        raise DamagedFileError(f"the record at byte {offsets[~sound][0]:,} fails its checksum")


def _checksums_hold(records: Bytes) -> NDArray[np.bool_]:
    """Whether each row ends with the masked CRC-32C of the rest of it."""
    table = _crc_table()
    crc = np.full(len(records), 0xFFFFFFFF, np.uint32)
    for column in np.ascontiguousarray(records[:, :-_FOOTER].T):
        crc = table.take(crc.astype(np.uint8) ^ column) ^ (crc >> 8)
    masked = (~crc >> 15 | ~crc << 17) + np.uint32(0xA282EAD8)
    return np.asarray(masked == np.ascontiguousarray(records[:, -_FOOTER:]).view("<u4")[:, 0])


@cache
def _crc_table() -> NDArray[np.uint32]:
    table = np.arange(256, dtype=np.uint32)
    for _ in range(8):
        table = np.where(table & 1, table >> 1 ^ np.uint32(0x82F63B78), table >> 1)
    return table
