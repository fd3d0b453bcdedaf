"""The client's link to a Dask scheduler: tasks go out, results come back, and each failure gets a plain message."""

import asyncio
import logging
import pickle
import re
import time
from collections.abc import Iterator
from concurrent.futures import CancelledError, wait
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from typing import Any
from uuid import uuid4

from tfdebug.analyzers.compute.cluster import worker
from tfdebug.analyzers.compute.cluster.local import local_cluster
from tfdebug.analyzers.compute.cluster.serialize import FileNotSharedError
from tfdebug.analyzers.compute.jit.kernel import compile_listeners
from tfdebug.analyzers.compute.tasks import ClusterError, thread_count
from tfdebug.loaders.errors import RemoteError, TfdebugError
from tfdebug.loaders.extras import how_to_install

_ADDRESS = re.compile(r"((tcp|tls)://)?([\w.-]+|\[[0-9a-fA-F:]+\]):(?P<port>[0-9]{1,5})")
_RECOUNT_SECONDS = 1.0
_CLOSE_SECONDS = 0.5


@contextmanager
def connect(address: str, threads: int | None) -> Iterator["Connection"]:
    """Connects to a scheduler, or for the address `local` starts a cluster of `threads` threads."""
    if address != "local" and not _is_address(address):
        raise TfdebugError(f"--cluster is {address!r}, and must be `local` or an address such as tcp://scheduler:8786")
    if find_spec("distributed") is None:
        raise TfdebugError(f"--cluster needs Dask; {how_to_install('cluster')}")
    with ExitStack() as stack:
        started = stack.enter_context(local_cluster(thread_count(threads))) if address == "local" else None
        import dask  # meanwhile, since it takes a while
        import distributed

        stack.enter_context(_without_logging())
        timeout = dask.utils.parse_timedelta(dask.config.get("distributed.comm.timeouts.connect"))
        try:
            client = distributed.Client(started() if started else address, timeout=timeout, set_as_default=False)
        except (OSError, ValueError, TypeError, RuntimeError, ImportError) as error:
            cause = f"no Dask scheduler answered in {timeout:g} s" if isinstance(error, OSError) else error
            raise TfdebugError(f"--cluster {address}: {cause}") from error
        stack.callback(_close, client)
        client.subscribe_topic(worker.COMPILING, _notify_compile_listeners)
        yield Connection(client, address, timeout)


def _is_address(text: object) -> bool:
    found = _ADDRESS.fullmatch(text) if isinstance(text, str) else None
    return found is not None and 0 < int(found["port"]) < 2**16


def _close(client: Any) -> None:
    """Closes the client, and waits only briefly.

    Ctrl-C must not wait for a scheduler that hangs. The scheduler drops a client's tasks with its connection.
    """
    with suppress(TimeoutError):
        client.close(timeout=_CLOSE_SECONDS)


@contextmanager
def _without_logging() -> Iterator[None]:
    """Silences Dask, which would log tracebacks for the faults that get one line here."""
    levels = {logger: logger.level for logger in map(logging.getLogger, ("distributed", "distributed.client"))}
    for logger in levels:
        logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)


def _notify_compile_listeners(event: tuple[float, str]) -> None:
    _, message = event
    for listener in compile_listeners:
        listener(message)


class _Call:
    """A call that runs its tasks when it is unpickled. So the scheduler, which unpickles its input, sees only bytes."""

    def __init__(self, payload: bytes) -> None:
        self._payload = payload

    def __reduce__(self) -> tuple[Any, ...]:
        return worker.run_parcel, (worker.build(), self._payload)


class Connection:
    """Sends packed tasks to a Dask cluster, and receives their results."""

    def __init__(self, client: Any, name: str, timeout: float) -> None:
        """`timeout` is how many seconds to wait for a worker while there is none."""
        self.client, self._name, self._timeout = client, name, timeout
        self._threads = 0
        self._counted_at = 0.0

    def count_threads(self) -> int:
        """Returns the number of threads of all workers, which may come and go. Waits until there is a worker."""
        asked_at = time.monotonic()
        while not self._threads or asked_at - self._counted_at > _RECOUNT_SECONDS:
            with self._plain_errors():
                self._threads = sum(self.client.nthreads().values())
                self._counted_at = time.monotonic()
            if not self._threads:
                if self._counted_at - asked_at > self._timeout:
                    raise self._error(f"the scheduler has had no worker for {self._timeout:g} s")
                time.sleep(0.1)
        return self._threads

    def send(self, payload: bytes) -> Any:
        """Submits packed tasks. The results wait on the worker for as long as the returned future lives."""
        with self._plain_errors():
            return self.client.submit(pickle.loads, pickle.dumps(_Call(payload)), key=f"tfdebug-{uuid4().hex}")

    def receive(self, future: Any) -> list[Any]:
        """Waits for the results of `send`, and raises what the worker raised."""
        address, build, reply = self._wait_for(future)
        if build != worker.build():
            versions = f"runs tfdebug {build}, and this is {worker.build()}"
            raise self._error(f"the worker {address} {versions}; install the same on each, and restart them")
        outcome: list[Any] | Exception = pickle.loads(reply)
        if isinstance(outcome, FileNotSharedError):
            cause, file = outcome.args
            if file is not None:
                file.check_unchanged()  # if it changed here too, the cluster is not to blame
            raise self._error(f"the worker {address} {cause}; each worker needs the files at the path they have here")
        if isinstance(outcome, RemoteError):  # a worker has credentials and a network of its own
            raise type(outcome)(f"{outcome} (on the worker {address})")
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _wait_for(self, future: Any) -> tuple[str, str, bytes]:
        """Waits on the client's loop, so that this thread can notice when the last worker is gone."""
        with self._plain_errors():
            reply = asyncio.run_coroutine_threadsafe(self._gather(future), self.client.loop.asyncio_loop)
            try:
                while not wait([reply], _RECOUNT_SECONDS).done:
                    self.count_threads()
                return reply.result()
            finally:
                reply.cancel()

    async def _gather(self, future: Any) -> tuple[str, str, bytes]:
        reply: tuple[str, str, bytes] = await self.client.gather(future, asynchronous=True)
        return reply

    @contextmanager
    def _plain_errors(self) -> Iterator[None]:
        """Turns Dask's exceptions into a `ClusterError` that says what happened."""
        from distributed import KilledWorker

        try:
            yield
        except ClusterError:
            raise
        except KilledWorker as error:
            raise self._error("one task killed each worker that tried it; they may have too little memory") from error
        except ImportError as error:
            raise self._error(f"a worker lacks tfdebug {worker.build()} or a library of it: {error}") from error
        except Exception as error:
            if self.client.status != "running" or isinstance(error, CancelledError | OSError):
                raise self._error("the connection to the scheduler was lost") from error
            raise

    def _error(self, cause: str) -> ClusterError:
        return ClusterError(f"--cluster {self._name}: {cause}")
