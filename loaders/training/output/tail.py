"""Reads the last bytes of an output as text, and splits it into lines without their processes' prefixes."""

import re
from collections import deque
from collections.abc import Iterator

from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.io import fs
from tfdebug.loaders.io.sources import read_bytes
from tfdebug.loaders.io.text import detect_encoding
from tfdebug.loaders.training.logs.lines import without_escapes
from tfdebug.loaders.training.logs.streams import open_log

MAX_GZIPPED_BYTES = 2**30
"""How much of a gzipped file is unpacked to reach its end."""
_BLOCK = 2**14
_MAX_LINES = 200_000
_MAX_LINE = 4096

_PREFIX = re.compile(
    r"(?:\d{4}-\d\d-\d\dT[\d:.]+Z )?"  # Kubernetes, CI
    r"(?: {0,4}(?P<task>\d{1,5}): |\[\d+,(?P<mpi>\d{1,6})\]<std\w+>: ?|\([\w.: ]{0,80}pid=\d+[^)]{0,40}\) )?"
    r"(?:\[default(?P<local>\d{1,4})\]:)?(?:\[rank(?P<rank>\d{1,6})\]: ?)?"
)
"""What srun, MPI, Ray, torchrun and PyTorch put before each line of a process."""
_HOST_NAME = re.compile(r"[\w.-]{1,64}(?:: | +\| )")
"""What pdsh and Docker Compose put there."""
_HOST = re.compile(rf"^({_HOST_NAME.pattern})(?:\[rank\d+\]: )?Traceback \(most", re.MULTILINE)
_RANK = re.compile(r"\d{1,6}")
_STAMP = re.compile(r'^(\[?\d{4}-\d\d-\d\d (?:(?!\[rank|\[default).){1,80}?)  File "', re.MULTILINE)
"""What a logger puts there, if a script sends its errors through one."""
_GLUED = re.compile(r"(?<=\S)(?=\[rank\d+\]: ?(?:Traceback|\[[EF]\d))|(?<=\])(?=Traceback \(most)")
"""Where an error begins in the line of a progress bar."""


def read_tail(path: str, size: int) -> tuple[str, bool]:
    """Returns the text of a file's last bytes, and whether that is all of it."""
    if path.lower().endswith(".gz"):
        head, data, length = _unpacked_tail(path, size)
    else:
        file = fs.file(path)
        length = file.size
        start = max(length - size, 0) // 4 * 4  # on a whole unit of UTF-16 and UTF-32
        data = read_bytes(file, start, length - start)
        head = read_bytes(file, 0, _BLOCK) if length > size else data[:_BLOCK]
    encoding = "utf_8" if head.isascii() and b"\0" not in head else detect_encoding(head)
    if length > size and encoding in ("utf_16", "utf_32"):
        data = head[: 2 if encoding == "utf_16" else 4] + data  # the byte order mark
    return data.decode(encoding, "replace"), length <= size


def _unpacked_tail(path: str, size: int) -> tuple[bytes, bytes, int]:
    """Returns a gzipped file's first and last bytes, and its length."""
    blocks: deque[bytes] = deque(maxlen=size // _BLOCK + 2)
    length = 0
    with fs.open_binary(path) as raw:
        stream = open_log(raw, [])
        while block := stream.read(_BLOCK):
            blocks.append(block)
            if (length := length + len(block)) > MAX_GZIPPED_BYTES:
                raise TfdebugError(f"{path}: unpacks to over {MAX_GZIPPED_BYTES:,} bytes")
    return stream.head[:_BLOCK], b"".join(blocks)[-size:], length


def split_output(text: str) -> Iterator[tuple[str, str, int | None]]:
    """Yields each line without its prefix, then that prefix, and the rank that it names."""
    text = without_escapes(text).replace("\0", "").replace("\r", "\n")
    if "[rank" in text or "]Traceback" in text:
        text = _GLUED.sub("\n", text)
    if stamp := _STAMP.search(text):
        text = re.sub("(?m)^" + re.sub(r"\d", r"\\d", re.escape(stamp[1])), "", text)
    hosts = set(_HOST.findall(text)) if "Traceback" in text else ()
    for line in filter(None, text.rsplit("\n", _MAX_LINES)[-_MAX_LINES:]):
        named = _HOST_NAME.match(line) if hosts else None
        host = named[0] if named and named[0] in hosts else ""
        prefix = _PREFIX.match(line, len(host))
        assert prefix is not None
        rank = prefix["rank"] or prefix["local"] or prefix["mpi"] or prefix["task"] or host.removesuffix(": ")
        process = host + re.sub(r"^\S+Z ", "", prefix[0]).strip() if prefix[0] else host
        yield line[prefix.end() :][:_MAX_LINE].rstrip(), process, int(rank) if _RANK.fullmatch(rank) else None
