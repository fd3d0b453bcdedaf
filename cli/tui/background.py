"""Runs jobs in the background, where each new job cancels the one before."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tfdebug.analyzers.compute.pool import Pool, Progress
from tfdebug.loaders.errors import RemoteError, TfdebugError

T = TypeVar("T")

NewPool = Callable[[Progress], Pool]
Post = Callable[[Callable[[], None]], object]
"""Has the screen's thread call a function."""


class _CancelledError(Exception):
    """Ends a scan at its next task."""


class BackgroundWorker:
    """Runs one job at a time. Textual's thread workers are not used, since quitting would wait for them."""

    def __init__(self, new_pool: NewPool, post: Post) -> None:
        self._new_pool = new_pool
        self._post = post
        self._thread = ThreadPoolExecutor(1, "browse")
        self._current_job: object = None
        self.read_bytes = self.planned_bytes = 0

    @property
    def is_busy(self) -> bool:
        return self._current_job is not None

    def cancel(self) -> None:
        self._current_job = None

    def close(self) -> None:
        self.cancel()
        self._thread.shutdown(wait=False)

    def start(self, job: Callable[[Pool], T], done: Callable[[T], object], failed: Callable[[str], object]) -> None:
        """Cancels the running job, and starts this one.

        `done` or `failed` is called on the screen's thread, where a bug is raised too.
        """
        self._current_job = job_id = object()
        self.read_bytes = self.planned_bytes = 0

        def progress(read: int, planned: int) -> None:
            if self._current_job is not job_id:
                raise _CancelledError
            self.read_bytes, self.planned_bytes = read, planned

        def work() -> T:
            progress(0, 0)
            with self._new_pool(progress) as pool:
                return job(pool)

        def deliver() -> None:
            if self._current_job is not job_id:
                return
            self._current_job = None
            try:
                result = future.result()
            except (TfdebugError, RemoteError) as error:
                failed(str(error))
            else:
                done(result)

        def post_result(_: object) -> None:
            if self._current_job is job_id:
                self._post(deliver)

        future = self._thread.submit(work)
        future.add_done_callback(post_result)
