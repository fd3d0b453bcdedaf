"""Parses Python scripts and notebooks. Nothing in them is imported or run."""

import ast
import io
import json
import os
import re
import tokenize
import warnings
from bisect import bisect_right
from collections.abc import Iterator

import msgspec
from msgspec import Struct, field

from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.io import fs
from tfdebug.loaders.io.sources import File, read_bytes
from tfdebug.loaders.io.text import decode_text

MAX_CODE_BYTES = 2**21
"""The size of one file's code, whose syntax tree takes a hundred times as much.

The longest hand-written modules take a quarter of this.
"""
MAX_NOTEBOOK_BYTES = 2**27
"""The size of a notebook. Nearly all of a large one is pictures."""
MAX_FILES = 100_000
MAX_FOLDER_DEPTH = 32

SUFFIXES = (".py", ".pyw", ".ipynb")
_NOT_OWN_CODE = ("__pycache__", "node_modules", "site-packages", "dist-packages")
_ENVIRONMENT_MARKS = {"pyvenv.cfg", "conda-meta"}
_MAGIC = re.compile(
    r"^([ \t]*+)(?:(?:\w++ *= *)?(?:%[%\w]|!(?!=))(?:.*\\\n)*.*|\?.*|[\w.]+\?\??|pip install .*)$", re.M
)
_PYTHON_CELL = re.compile(r"\s*(?!%%|\s)|\s*%%(time|timeit|capture|writefile\s+\S+\.py)\b")


class Cell(Struct):
    """Where a notebook's code cell lies."""

    number: int
    """Its number among all the notebook's cells, from 1."""
    first_line: int
    """Its first line in the joined code."""


class Code(Struct):
    """A parsed script, or the joined code cells of a notebook."""

    file: File
    text: str
    tree: ast.Module
    notebook: str | None = None
    cells: list[Cell] = field(default_factory=list)

    def locate(self, line: int) -> tuple[str, int]:
        """Returns where a line of the code is, as a label for a person and as a line number of the file."""
        if self.notebook is None:
            return f"{self.file.path}:{line}", line
        cell = self.cells[bisect_right(self.cells, line, key=lambda each: each.first_line) - 1]
        starts = [found.start() for found in re.finditer(r'(?<!\\)"cell_type"\s*:', self.notebook)]
        start = starts[cell.number - 1] if cell.number <= len(starts) else 0
        written = json.dumps(self.text.split("\n")[line - 1], ensure_ascii=False)[:-1]
        position = max(self.notebook.find(written, start), start)
        label = f"{self.file.path}, cell {cell.number}, line {line - cell.first_line + 1}"
        return label, self.notebook.count("\n", 0, position) + 1


class _NotebookCell(Struct):
    cell_type: str
    source: str | list[str] = ""


class _Notebook(Struct):
    cells: list[_NotebookCell]


def find_scripts(path: str, failures: list[str]) -> list[str]:
    """Returns the script at `path`, or those below it. A folder that cannot be listed is added to `failures`."""
    if not fs.is_folder(path):
        fs.file(path)
        if os.path.splitext(path)[1].lower() not in (*SUFFIXES, ""):
            raise TfdebugError(f"{path}: not a Python script or a notebook (.py, .ipynb)")
        return [path]
    found = []
    for each in _scripts_below(path, MAX_FOLDER_DEPTH, failures):
        found.append(each.removeprefix("./"))
        if len(found) > MAX_FILES:
            raise TfdebugError(f"{path}: past the limit of {MAX_FILES:,} scripts; give a folder within it")
    return found


def _scripts_below(folder: str, depth: int, failures: list[str]) -> Iterator[str]:
    try:
        names = fs.names(folder)
    except OSError as error:
        failures.append(str(TfdebugError.from_os_error(folder, error)))
        return
    if depth < MAX_FOLDER_DEPTH and not _ENVIRONMENT_MARKS.isdisjoint(names):
        return
    for name in (name for name in names if not name.startswith(".") and name not in _NOT_OWN_CODE):
        path = os.path.join(folder, name)
        if not fs.is_folder(path):
            if name.endswith(SUFFIXES):
                yield path
        elif not depth:
            failures.append(f"{path}: past the limit of {MAX_FOLDER_DEPTH} folders deep")
        elif not os.path.islink(path):
            yield from _scripts_below(path, depth - 1, failures)


def load_code(path: str) -> Code:
    """Reads and parses a script or a notebook."""
    file = fs.file(path)
    is_notebook = path.lower().endswith(".ipynb")
    limit = MAX_NOTEBOOK_BYTES if is_notebook else MAX_CODE_BYTES
    if file.size > limit:
        raise TfdebugError(f"{path}: past the limit of {limit:,} bytes")
    try:
        data = read_bytes(file, 0, file.size)
        return _parse_notebook(file, decode_text(data)) if is_notebook else _parse_script(file, data)
    except OSError as error:
        raise TfdebugError.from_os_error(path, error) from error
    except SyntaxError as error:
        line = f"line {error.lineno}: " if error.lineno else ""
        raise TfdebugError(f"{path}: cannot be parsed ({line}{error.msg})") from error
    except (ValueError, LookupError, msgspec.MsgspecError) as error:
        raise TfdebugError(f"{path}: cannot be parsed ({error})") from error
    except (RecursionError, MemoryError) as error:  # the parser raises the second for its own stack
        raise TfdebugError(f"{path}: nested more deeply than Python can parse") from error


def _parse_script(file: File, data: bytes) -> Code:
    encoding, _ = tokenize.detect_encoding(io.BytesIO(data).readline)  # Python source declares its own (PEP 263)
    text = _unix_lines(data.decode(encoding))
    return Code(file, text, _parse(text))


def _parse_notebook(file: File, notebook: str) -> Code:
    """Parses the code cells, in the file's order, as one script."""
    cells, texts = [], []
    line = 1
    size = 0
    for number, cell in enumerate(msgspec.json.decode(notebook, type=_Notebook).cells, 1):
        source = _unix_lines("".join(cell.source))
        if cell.cell_type == "code" and _PYTHON_CELL.match(source):
            size += len(source)
            if size > MAX_CODE_BYTES:
                raise TfdebugError(f"{file.path}: past the limit of {MAX_CODE_BYTES:,} bytes of code")
            cells.append(Cell(number, line))
            texts.append(_without_magic_lines(source, number))
            line += source.count("\n") + 1
    text = "\n".join(texts)
    return Code(file, text, _parse(text), notebook, cells)


def _without_magic_lines(source: str, number: int) -> str:
    """Returns a cell as valid Python, with `pass` for IPython's own lines, such as `%cd` and `!pip`."""
    without_magic = _MAGIC.sub(lambda found: f"{found[1]}pass" + "\n" * found[0].count("\n"), source)
    for text in (source, without_magic, re.sub(r"\A(\n*)[ \t]+", r"\1", without_magic)):
        try:
            _parse(text)
        except SyntaxError as error:
            problem = f"cell {number}, line {error.lineno}: {error.msg}"
        else:
            return text
    raise ValueError(problem)


def _unix_lines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _parse(text: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):  # such as for an invalid escape
        return ast.parse(text)
