"""`--cluster local`: a LocalCluster in a process of its own.

There its scheduler does not compete for the client's GIL, Ctrl-C does not reach its workers, and starting them does
not import the user's script again.
"""

import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.io import posix

_LOOPBACK = "127.0.0.1"


@contextmanager
def local_cluster(threads: int) -> Iterator[Callable[[], str]]:
    """Starts the cluster, gives a function that waits for its address, and stops it when the block ends."""
    folder = tempfile.mkdtemp(prefix="tfdebug-cluster-")
    process = posix.start_python(f"from {__name__} import serve; serve({threads}, {folder!r})")

    def address() -> str:
        assert process.stdout
        if line := process.stdout.readline().strip():
            return line.decode()
        raise TfdebugError("--cluster local: Dask's LocalCluster did not start (TFDEBUG_TRACEBACK=1 shows why)")

    try:
        with process:
            try:
                yield address
            finally:
                posix.terminate_group(process)  # the workers hold nothing that is worth a slow, orderly end
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def serve(threads: int, folder: str) -> None:
    """Prints the scheduler's address, and runs until the client's end closes stdin."""
    import dask
    from distributed import LocalCluster
    from distributed.deploy.utils import nprocesses_nthreads

    processes, threads_each = nprocesses_nthreads(threads)
    dask.config.set({"temporary-directory": folder, "distributed.worker.profile.enabled": False})
    # Dask serves HTTP even without a dashboard. Named hosts also keep it from probing the network for its own address.
    http = {"dashboard": False, "dashboard_address": f"{_LOOPBACK}:0"}
    with LocalCluster(
        host=_LOOPBACK, n_workers=processes, threads_per_worker=threads_each, memory_limit=0, scheduler_kwargs=http
    ) as cluster:
        print(cluster.scheduler_address, flush=True)
        sys.stdin.read()
    shutil.rmtree(folder, ignore_errors=True)
