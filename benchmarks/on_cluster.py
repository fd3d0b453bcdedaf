"""Runs `inspect` on a local cluster, and prints as JSON what each side spent. It needs tfdebug's own environment."""

import json
import os
import sys
import time

from tfdebug.analyzers.compute.cluster import connection
from tfdebug.analyzers.compute.cluster.serialize import pack
from tfdebug.cli.error_boundary import run

EMPTY_TASKS = 500


def usage() -> tuple[float, float]:
    """This process's CPU seconds, and its peak MiB, which `getrusage` would start from its parent's."""
    with open("/proc/self/status") as status:
        return time.process_time(), next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024


def count_replies() -> list[int]:
    sizes, wait_for = [], connection.Connection._wait_for

    def counted(self: connection.Connection, future: object) -> tuple[str, str, bytes]:
        sizes.append(len((reply := wait_for(self, future))[2]))
        return reply

    connection.Connection._wait_for = counted
    return sizes


def task_seconds(cluster: connection.Connection) -> float:
    """To send, place, run and collect a bundle that holds no work."""
    start = time.perf_counter()
    for future in [cluster.send(pack([])) for _ in range(EMPTY_TASKS)]:
        cluster.receive(future)
    return (time.perf_counter() - start) / EMPTY_TASKS


def main(path: str) -> None:
    start = time.perf_counter()
    with connection.connect("local", None) as cluster:
        start_up, client = time.perf_counter() - start, cluster.client
        task_seconds(cluster)  # the workers import tfdebug
        stats = {"start_up": start_up, "task": task_seconds(cluster), "threads": cluster.count_threads()}
        replies, before, (own_before, _), start = count_replies(), client.run(usage), usage(), time.perf_counter()
        if run(["inspect", path, "-q", "--format", "json", "-o", os.devnull, "--cluster", client.scheduler.address]):
            sys.exit("inspect failed")
        seconds, (own, peak), after = time.perf_counter() - start, usage(), client.run(usage)
    stats |= {"seconds": seconds, "bundles": len(replies), "returned": sum(replies)}
    stats |= {"client_cpu": own - own_before, "client_peak": peak}
    stats["worker_cpu"] = sum(cpu - before[worker][0] for worker, (cpu, _) in after.items())
    stats["worker_peak"] = max(peak for _, peak in after.values())
    print(json.dumps(stats))


if __name__ == "__main__":
    main(sys.argv[1])
