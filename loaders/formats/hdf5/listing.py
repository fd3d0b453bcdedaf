"""What libhdf5 says of a file, as plain data that can leave its process."""

from typing import Any, Literal, TypeVar

from msgspec import Struct, field

from tfdebug.loaders.io import isolation
from tfdebug.loaders.io.sources import Source

T = TypeVar("T")


class Container(Struct, frozen=True):
    """An HDF5 file within a source, from its signature on. All addresses count from `start`."""

    source: Source
    start: int
    size: int

    def ask(self, function: str, *arguments: Any, returns: type[T]) -> T:
        """Calls a function of `hdf5.library` on this file, in the worker process."""
        name, path = f"formats.hdf5.library:{function}", self.source.path
        return isolation.call(name, self, *arguments, returns=returns, library="the HDF5 library", path=path)


class Dataset(Struct):
    """Where and how one dataset is stored."""

    key: bytes
    """Its path in the file, which need not be valid text."""
    layout: Literal["contiguous", "chunked", "compact", "unwritten", "external", "damaged"]
    type_code: str = "unknown"
    """The type of its elements, as `numpy_types.element_type` takes it."""
    shape: tuple[int, ...] = ()
    address: int = 0
    chunk_shape: tuple[int, ...] = ()
    chunks: bytes = b""
    """A row of uint64 for each stored chunk: its origin, address, size, and the mask of filters that it skipped."""
    is_located: bool = True
    """Whether the chunks' addresses are known.

    If not, `chunks` holds the origins of the whole grid and nothing else, and only the library can read them.
    """
    filters: tuple[int, ...] = ()
    problem: str | None = None
    """Why its values cannot be read."""


class Listing(Struct):
    """All that a file holds."""

    datasets: list[Dataset] = field(default_factory=list)
    groups: dict[str, dict[str, list[str]]] = field(default_factory=dict)
    """Each group's path ("" for the root), and those of its attributes that Keras writes."""
    external_links: list[str] = field(default_factory=list)
    dangling_links: list[str] = field(default_factory=list)
    """The soft links that lead to nothing within the file."""
    damaged: dict[str, str] = field(default_factory=dict)
    """The paths that could not be opened or listed, and why."""


def as_text(name: bytes | str) -> str:
    """Returns a name as valid text, with escapes for bytes that are not UTF-8."""
    raw = name if isinstance(name, bytes) else name.encode(errors="surrogateescape")
    return raw.decode(errors="backslashreplace")
