"""A real Dask scheduler and its worker processes, on loopback."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import cloudpickle
from distributed import Client

LOOPBACK = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard"]

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # workers cannot import the tests


class Cluster:
    """Its processes work in `folder`, which is no test's working directory."""

    def __init__(self, folder):
        self.folder, self.processes, self.workers = folder, [], {}

    def start_scheduler(self):
        announcement = self.folder / "scheduler.json"
        self.scheduler = self._start("dask_scheduler", "--port", "0", "--scheduler-file", announcement)
        wait_until(lambda: announcement.exists() and announcement.read_text().endswith("}"))
        self.address = json.loads(announcement.read_text())["address"]

    def fill(self, count):
        """Starts workers until this many are alive."""
        alive = [process for process in self.processes if process is not self.scheduler and process.poll() is None]
        for _ in range(count - len(alive)):
            self._start("dask_worker", self.address, "--no-nanny", "--nthreads", "1", "--memory-limit", "0")
        with self.client() as client:
            wait_until(lambda: len(client.nthreads()) == count)
            by_id = {process.pid: process for process in self.processes}
            self.workers = {address: by_id[pid] for address, pid in client.run(os.getpid).items()}

    def client(self):
        return Client(self.address, set_as_default=False)

    def run(self, function, *arguments, workers=None):
        with self.client() as client:
            return client.run(function, *arguments, workers=workers)

    @contextmanager
    def losing_a_worker(self):
        """One of two workers is killed as it reads its first tensor."""
        self.fill(2)
        address, victim = next(iter(self.workers.items()))
        self.run(_die_on_reading, workers=[address])
        yield
        assert victim.poll() == -signal.SIGKILL
        del self.workers[address]

    def _start(self, program, *arguments):
        command = [sys.executable, "-m", f"distributed.cli.{program}", *arguments, *LOOPBACK]
        environment = os.environ | {"DASK_TEMPORARY_DIRECTORY": str(self.folder)}
        with open(self.folder / "log", "a") as log:
            self.processes.append(subprocess.Popen(command, cwd=self.folder, env=environment, stdout=log, stderr=log))
        return self.processes[-1]


def _die_on_reading():
    from tfdebug.loaders.tensors.reader import Reader

    Reader.read_into = Reader.read_together = lambda *_: os.kill(os.getpid(), signal.SIGKILL)


@contextmanager
def running_cluster(folder, workers=2):
    cluster = Cluster(folder)
    try:
        cluster.start_scheduler()
        cluster.fill(workers)
        yield cluster
    finally:
        for process in cluster.processes:
            process.kill()
            process.wait()


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
