"""Reads a SQLite database without changing its folder, and without holding up a job that writes to it.

SQLite creates two files beside a database in WAL mode even to read it, so such a database is read from a temporary
copy. Any other is read in place, in short queries, because its writer waits for each of them.
"""

import os
import shutil
import sqlite3
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any
from urllib.parse import quote

from tfdebug.loaders.errors import TfdebugError, bytes_are_missing
from tfdebug.loaders.io import fs
from tfdebug.loaders.io.sources import read_bytes
from tfdebug.loaders.io.urls import is_url
from tfdebug.loaders.training.logs.trackers.signatures import SQLITE_MAGIC

LOCK_SECONDS = 20.0
"""How long a query waits for a writer. A commit takes milliseconds, and seconds on a slow network disk."""

MAX_CELL_BYTES = 2**26
"""The size of one value, which is held in memory. A step of 10,000 metrics takes under 1 MB."""

PAGE_ROWS = 4096
"""Rows that one query searches. They take a few milliseconds, for which a writer waits."""

_PAGE_BYTES = 2**23
"""The text at which a query ends sooner, so that wide rows do not fill the memory."""
_COPY_ATTEMPTS = 5
_COPY_PAUSE_SECONDS = 0.05
"""The wait before another attempt, in which a checkpoint can end."""
_HEADER_BYTES = 100
_SIDE_HEADER_BYTES = 32
"""The start of a WAL or a journal. It holds a random number that changes whenever the file starts over."""


class Database:
    """An open database. Its methods raise `TfdebugError`, and no error of SQLite's."""

    def __init__(self, path: str, connection: sqlite3.Connection) -> None:
        self.path = path
        self._connection = connection

    def query(self, sql: str, *values: object) -> list[Any]:
        with _reporting(self.path):
            return self._connection.execute(sql, values).fetchall()

    def columns(self, table: str) -> set[str]:
        """Returns the names of a table's columns, and none for a view, which could compute without end."""
        if not self.query("SELECT 1 FROM sqlite_master WHERE type = 'table' AND rootpage > 0 AND name = ?", table):
            return set()
        return {name for (name,) in self.query("SELECT name FROM pragma_table_info(?)", table)}

    def rows_of_run(self, columns: str, run_column: str, run: object, *, has_text: bool = False) -> Iterator[Any]:
        """Yields a run's rows of the table `metrics` in the order of writing, each with its row id first.

        `has_text` says that the last column is bytes of any length. SQLite has no checksums, so the whole table is
        searched without its index, and must give as many rows as the index lists.
        """
        [(count,)] = self.query(f"SELECT count(*) FROM metrics WHERE {run_column} = ?", run)
        if not count:
            return
        where = f"{run_column} = ? AND rowid BETWEEN ? AND ?"
        sql = f"SELECT rowid, {columns} FROM metrics NOT INDEXED WHERE {where} ORDER BY rowid"
        [(start,)], [(last,)] = (self.query(f"SELECT {end}(rowid) FROM metrics") for end in ("min", "max"))
        found = 0
        while None not in (start, last) and start <= last:
            stop = min(start + PAGE_ROWS - 1, last)
            with _reporting(self.path), closing(self._connection.execute(sql, (run, start, stop))) as cursor:
                page = list(_up_to_a_page(cursor)) if has_text else cursor.fetchall()
            found += len(page)
            yield from page
            done = max(page[-1][0], start) if has_text and page else stop
            [(start,)] = self.query("SELECT min(rowid) FROM metrics WHERE rowid > ?", done)
            if start is not None and start <= done:
                raise TfdebugError(f"{self.path} is damaged: the rows of its table are out of order")
        if found < count:  # There are more if a job has written since they were counted.
            raise TfdebugError(
                f"{self.path} is damaged: its index lists {count:,} rows of the run, and {found:,} exist"
            )


def _up_to_a_page(cursor: sqlite3.Cursor) -> Iterator[Any]:
    size = 0
    for row in cursor:
        yield row
        size += len(row[-1] or b"")
        if size > _PAGE_BYTES:
            return


def open_database(path: str, stack: ExitStack) -> Database:
    """Opens a database for reading. Closing `stack` closes it, and removes any copy."""
    is_wal = _check_header(path)
    with _reporting(path):
        if not is_wal and not is_url(path):
            try:
                return Database(path, _connect(path, "mode=ro", stack))
            except sqlite3.OperationalError as error:
                # A job died within a commit. Only a connection that may write can undo that, so a copy is needed.
                if error.sqlite_errorcode != sqlite3.SQLITE_READONLY_ROLLBACK:
                    raise
        if copy := _copy(path, stack):
            return Database(path, _connect(copy, "mode=rw", stack))
        if is_url(path):
            raise TfdebugError(f"{path}: the database keeps changing; download it, and read the copy")
        # The job writes faster than its database is copied. So it has the two files open, and removes them itself.
        return Database(path, _connect(path, "mode=ro", stack))


@contextmanager
def glance_at(path: str) -> Iterator[Database]:
    """Opens a local database without locks and without its WAL, which is only good for a look at its tables."""
    _check_header(path)
    with ExitStack() as stack, _reporting(path):
        yield Database(path, _connect(path, "immutable=1", stack))


def _check_header(path: str) -> bool:
    """Raises an error unless the file is a database of whole pages. Returns whether it is in WAL mode."""
    file = fs.file(path)
    header = read_bytes(file, 0, min(file.size, _HEADER_BYTES))
    if not header:  # SQLite writes nothing before the first table.
        return False
    if not header.startswith(SQLITE_MAGIC):
        raise TfdebugError(f"{path}: not a SQLite database")
    if len(header) < _HEADER_BYTES:
        raise TfdebugError(f"{path} is damaged: it ends within its header")
    page_bytes = int.from_bytes(header[16:18], "big")
    # SQLite would fill a cut last page with zeros. A writer may be in the middle of one, and then has a side file.
    missing = -file.size % (page_bytes if page_bytes > 1 else 2**16)
    if missing and not any(map(fs.exists, _side_files(path).values())) and fs.file(path).size == file.size:
        raise TfdebugError(f"{path} is damaged: it ends within a page, of which {bytes_are_missing(missing)}")
    return header[18] == 2


def _side_files(path: str) -> dict[str, str]:
    return {suffix: fs.real(path) + suffix for suffix in ("-wal", "-journal")}


def _connect(path: str, mode: str, stack: ExitStack) -> sqlite3.Connection:
    uri = f"file://{quote(os.fsencode(os.path.abspath(path)))}?{mode}"
    connection = stack.enter_context(closing(sqlite3.connect(uri, timeout=LOCK_SECONDS, uri=True)))
    connection.text_factory = lambda data: data.decode(errors="replace")
    connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_CELL_BYTES)
    for setting in ("query_only = ON", "trusted_schema = OFF", "cell_size_check = ON"):
        connection.execute(f"PRAGMA {setting}")
    connection.execute("SELECT count(*) FROM sqlite_master").fetchall()
    return connection


def _copy(path: str, stack: ExitStack) -> str | None:
    """Copies a database with its WAL or journal to a temporary folder. Returns None if it changed in each attempt."""
    for _ in range(_COPY_ATTEMPTS):
        with ExitStack() as attempt:
            try:
                copy = os.path.join(attempt.enter_context(tempfile.TemporaryDirectory(prefix="tfdebug-")), "store.db")
                is_whole = _copy_once(path, copy)
            except OSError as error:
                if error.filename in (path, *_side_files(path).values()):
                    raise
                raise TfdebugError(
                    f"{path}: reading it needs a temporary copy ({error.strerror}); set TMPDIR"
                ) from error
            if is_whole:
                stack.push(attempt.pop_all())
                return copy
        time.sleep(_COPY_PAUSE_SECONDS)
    return None


def _copy_once(path: str, copy: str) -> bool:
    """Copies the files, and returns whether they belong together. A WAL may grow meanwhile, but not start over."""
    before = fs.status(path)
    with ExitStack() as stack:
        sides = {}
        for suffix, side in _side_files(path).items():
            with suppress(FileNotFoundError):  # Opened first, since a writer removes them when it closes.
                if fs.is_file(side):
                    stream = stack.enter_context(fs.open_binary(side))
                    sides[suffix] = stream, stream.read(_SIDE_HEADER_BYTES)
        with fs.open_binary(path) as source, open(copy, "wb") as target:
            shutil.copyfileobj(source, target)
        for suffix, (stream, header) in sides.items():
            stream.seek(0)
            with open(copy + suffix, "wb") as target:
                shutil.copyfileobj(stream, target)
            stream.seek(0)
            if stream.read(_SIDE_HEADER_BYTES) != header:
                return False
    return fs.status(path) == before


@contextmanager
def _reporting(path: str) -> Iterator[None]:
    """Turns SQLite's errors into ours, and calls the file damaged only where SQLite does."""
    try:
        yield
    except UnicodeDecodeError as error:  # SQLite's message quotes a schema that is no text.
        raise TfdebugError(f"{path} is damaged: its list of tables is malformed") from error
    except sqlite3.Error as error:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            raise TfdebugError(f"{path} is damaged: {error}") from error
        if code == sqlite3.SQLITE_BUSY:
            raise TfdebugError(f"{path}: another program kept it locked for {LOCK_SECONDS:g} s; try again") from error
        if code == sqlite3.SQLITE_TOOBIG:
            raise TfdebugError(f"{path}: a value is past the limit of {MAX_CELL_BYTES:,} bytes") from error
        raise TfdebugError(f"{path}: SQLite cannot read it: {error}") from error
