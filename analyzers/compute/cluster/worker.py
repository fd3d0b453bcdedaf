"""What runs on a worker."""

import pickle
import threading
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any

from tfdebug.analyzers.compute.blas import one_blas_thread
from tfdebug.analyzers.compute.cluster.serialize import FileNotSharedError, unpack
from tfdebug.analyzers.compute.jit.kernel import compile_listeners
from tfdebug.analyzers.compute.read_ahead import reading_ahead
from tfdebug.analyzers.compute.tasks import Workspace
from tfdebug.analyzers.core.version import VERSION
from tfdebug.loaders.errors import RemoteError, TfdebugError

COMPILING = "tfdebug-compiling"
"""The topic of the event that a worker sends when it compiles a kernel."""


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.workspace = Workspace(_worker().state.nthreads)


@cache
def build() -> str:
    """Returns the version with a hash of the source, which tells apart two checkouts of one version."""
    package = Path(__file__).parents[3]
    sources = sorted(path for layer in ("analyzers", "loaders") for path in (package / layer).rglob("*.py"))
    return f"{VERSION} (source {sha256(b''.join(map(Path.read_bytes, sources))).hexdigest()[:8]})"


def run_parcel(expected_build: str, payload: bytes) -> tuple[str, str, bytes]:
    """Runs packed tasks, and returns the worker's address, its build, and the pickled results or error.

    Every version must keep this name and signature, and the reply's first two items: they are how a mismatch is told.
    """
    outcome = pickle.dumps(_outcome(payload), pickle.HIGHEST_PROTOCOL) if build() == expected_build else b""
    return _worker().address, build(), outcome


def _outcome(payload: bytes) -> list[Any] | Exception:
    workspace = _set_up().workspace
    try:
        with one_blas_thread():
            return list(reading_ahead(unpack(payload), lambda tasks: (task.run(workspace) for task in tasks)))
    except (TfdebugError, RemoteError, FileNotSharedError, OSError) as error:
        return error  # raised through Dask, an OSError would pass for a lost scheduler
    finally:
        workspace.close()  # a worker outlives the scan, and an open checkpoint would hold its disk space


@cache
def _set_up() -> _PerThread:
    compile_listeners.append(lambda message: _worker().log_event(COMPILING, message))
    return _PerThread()


def _worker() -> Any:
    from distributed import get_worker

    return get_worker()
