"""Work in the background, of which only the latest is wanted."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tfdebug.analyzers.compute.pool import Pool, Progress
from tfdebug.loaders.errors import RemoteError, TfdebugError

T = TypeVar("T")

NewPool = Callable[[Progress], Pool]
Post = Callable[[Callable[[], None]], object]
"""Has the screen's thread call a function."""


class _UnwantedError(Exception):
    """Ends a scan at its next task."""


class BackgroundWorker:
    """Runs one job at a time. Textual's thread workers are not used, since quitting would wait for them."""

    def __init__(self, new_pool: NewPool, post: Post) -> None:
        self._new_pool, self._post = new_pool, post
        self._thread = ThreadPoolExecutor(1, "browse")
        self._wanted: object = None
        self.read_bytes = self.planned_bytes = 0

    @property
    def is_busy(self) -> bool:
        return self._wanted is not None

    def cancel(self) -> None:
        self._wanted = None

    def close(self) -> None:
        self.cancel()
        self._thread.shutdown(wait=False)

    def start(self, job: Callable[[Pool], T], done: Callable[[T], object], failed: Callable[[str], object]) -> None:
        """Gives up the job before. `done` or `failed` is called on the screen's thread, where a bug is raised too."""
        self._wanted = ticket = object()
        self.read_bytes = self.planned_bytes = 0

        def progress(read: int, planned: int) -> None:
            if self._wanted is not ticket:
                raise _UnwantedError
            self.read_bytes, self.planned_bytes = read, planned

        def work() -> T:
            progress(0, 0)
            with self._new_pool(progress) as pool:
                return job(pool)

        def deliver() -> None:
            if self._wanted is not ticket:
                return
            self._wanted = None
            try:
                result = future.result()
            except (TfdebugError, RemoteError) as error:
                failed(str(error))
            else:
                done(result)

        future = self._thread.submit(work)
        future.add_done_callback(lambda _: self._wanted is ticket and self._post(deliver))
