"""Reports that were saved as JSON."""

import os
from typing import Any

import msgspec
from msgspec import structs

from tfdebug.analyzers.core import exit_codes
from tfdebug.analyzers.core.catalogue import AnyReport
from tfdebug.analyzers.core.report import SCHEMA_VERSION, Report
from tfdebug.analyzers.core.session_report import SessionReport
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.io import fs
from tfdebug.loaders.io.text import decode_text

SavedReport = AnyReport | SessionReport

MAX_REPORT_BYTES = 2**30
"""A report on the most tensors that a model may have takes about 800 MB."""


class _Header(msgspec.Struct):
    """The keys that every saved report has. A `Report` has defaults for some, which must not stand in for a result."""

    schema_version: int
    command: str
    verdict: object = None
    complete: object = None
    exit_code: object = None


def read_reports(path: str | os.PathLike[str]) -> list[Report]:
    """Reads a file that holds one report as JSON, or one on each line."""
    try:
        with fs.open_binary(path) as file:
            if fs.status(path).size > MAX_REPORT_BYTES:
                raise TfdebugError(f"{path}: past the limit of {MAX_REPORT_BYTES:,} bytes for a report")
            data = file.read(-1 if fs.is_file(path) else MAX_REPORT_BYTES)  # a device may have no end
    except OSError as error:
        raise TfdebugError.from_os_error(path, error) from error
    try:
        text = decode_text(data)
        headers = msgspec.json.Decoder(_Header).decode_lines(text)
        if (newest := max((header.schema_version for header in headers), default=0)) > SCHEMA_VERSION:
            raise TfdebugError(f"{path}: the report has schema version {newest}; upgrade tfdebug to read it")
        for header in headers:
            if lacking := [key for key, value in structs.asdict(header).items() if value is None]:
                raise TfdebugError(f"{path}: the report lacks {lacking[0]}, so its result is not known")
            if header.exit_code not in (exit_codes.PASSED, exit_codes.FAILED, exit_codes.COULD_NOT_JUDGE):
                raise TfdebugError(f"{path}: the report's exit_code is not one that tfdebug gives")
        reports: list[Report] = [*msgspec.json.Decoder(SavedReport).decode_lines(text)]
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise TfdebugError(f"{path}: not a report from --format json ({error})") from error
    if not reports:
        raise TfdebugError(f"{path}: the file is empty")
    return reports


def report_schema() -> dict[str, Any]:
    header = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "tfdebug report"}
    return header | msgspec.json.schema(SavedReport)
