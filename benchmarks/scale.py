"""Times large checkpoints and a cluster. `TFDEBUG_BENCH_SHRINK=10` takes a tenth of each size, to try it out."""

import json
import math
import os
import subprocess
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace

import inputs
import onnx
import torch

SHRINK = int(os.environ.get("TFDEBUG_BENCH_SHRINK", "1"))
GIGABYTES = (4, 10, 20, 40)
SHARD_BYTES = 10**9 // SHRINK
SHIFT_BYTES = 64

PROJECTED_GB, PROJECTED_TENSORS = 1300, 100_000
TYPICAL = (2560, 2560)  # 13 MB, as in the projected checkpoint
SLIGHT = (128, 260)  # just too large to be measured in a batch
WORKERS, THREADS_EACH, STORAGE_GB_A_SECOND = (1, 8, 64), 8, 1.25
LARGEST_BUNDLE_GB = 2**29 / 1e9

Race = Callable[..., list[tuple[float, float]]]


def linked(count: int, shape: tuple[int, int]) -> Path:
    """An ONNX model, since that format lets shards be hard links to one file. Each shard's tensors start a little
    later in it, so that no two tensors are equal."""
    size = 2 * math.prod(shape)

    def write_bytes(path: Path) -> None:
        inputs.noise(SHARD_BYTES // 2 + 2**16).view(torch.int16).numpy().tofile(path)

    def write(folder: Path) -> None:
        folder.mkdir()
        tensors = []
        for index in range(count):
            shard, place = divmod(index, SHARD_BYTES // size)
            if not place:
                (folder / f"shard-{shard}.data").hardlink_to(data)
            where = {"location": f"shard-{shard}.data", "offset": place * size + shard * SHIFT_BYTES, "length": size}
            tensors.append(
                onnx.TensorProto(
                    name=f"model.layers.{index // 100}.mlp.experts.{index % 100}.up_proj.weight",
                    dims=shape,
                    data_type=onnx.TensorProto.BFLOAT16,
                    data_location=onnx.TensorProto.EXTERNAL,
                    external_data=[{"key": key, "value": str(value)} for key, value in where.items()],
                )
            )
        model = onnx.helper.make_model(onnx.helper.make_graph([], "linked", [], [], tensors))
        (folder / "model.onnx").write_bytes(model.SerializeToString())

    data = inputs.cached(f"noise-{SHARD_BYTES}.data", write_bytes)
    return inputs.cached(f"linked-{SHRINK}-{count}x{size}", write) / "model.onnx"


def on_cluster(tfdebug: str, model: Path) -> SimpleNamespace:
    command = [Path(tfdebug).with_name("python"), Path(__file__).with_name("on_cluster.py"), model]
    return SimpleNamespace(**json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout))


def print_tables(tfdebug: str, race: Race) -> None:
    print("\n| Size | Tensors | Threads | For each GB | Peak memory | Cluster | For each GB | Peak of client, worker |")
    print("|---|---|---|---|---|---|---|---|")
    for nominal in GIGABYTES:
        count = round(nominal * 1e9 / SHRINK / (2 * math.prod(TYPICAL)))
        gigabytes, model = count * 2 * math.prod(TYPICAL) / 1e9, linked(count, TYPICAL)
        ((seconds, peak),) = race([tfdebug, "inspect", model])
        large = on_cluster(tfdebug, model)
        here = f"{seconds:.1f} s | {seconds / gigabytes:.2f} s | {peak:.0f} MiB"
        there = f"{large.seconds:.1f} s | {large.seconds / gigabytes:.2f} s"
        peaks = f"{large.client_peak:.0f}, {large.worker_peak:.0f} MiB"
        print(f"| {gigabytes:.1f} GB | {count:,} | {here} | {there} | {peaks} |", flush=True)

    count = PROJECTED_TENSORS // SHRINK
    many = on_cluster(tfdebug, linked(count, SLIGHT))
    huge = on_cluster(tfdebug, linked(1, (SHARD_BYTES // 2 // 8192, 8192)))
    cpu_a_gb, returned_a_gb = large.worker_cpu / gigabytes, large.returned / gigabytes
    print("\n| Cost | Measured |\n|---|---|")
    print(f"| Starting `--cluster local`, with {large.threads} threads | {large.start_up:.1f} s |")
    print(f"| A Dask task: an empty bundle, sent and collected | {large.task * 1e3:.1f} ms |")
    print(f"| Dask tasks for {gigabytes:.1f} GB | {large.bundles} |")
    print(f"| Workers' CPU time for each GB | {cpu_a_gb:.2f} s |")
    print(f"| Returned for each GB | {returned_a_gb / 1e3:.0f} kB |")
    print(f"| The same, of a tensor that is shared among threads | {huge.returned / SHARD_BYTES * 1e3:.1f} MB |")
    print(f"| The client's CPU time for {count:,} tensors, from headers to JSON | {many.client_cpu:.1f} s |")
    print(f"| The client's peak memory for them | {many.client_peak:.0f} MiB |")
    print_projection(cpu_a_gb, returned_a_gb, large.task, many.client_cpu * SHRINK)


def print_projection(cpu_a_gb: float, returned_a_gb: float, task_seconds: float, client_seconds: float) -> None:
    """Adds up parts that partly overlap in practice."""
    serial = client_seconds + math.ceil(PROJECTED_GB / LARGEST_BUNDLE_GB) * task_seconds
    limited = f"Projected at {STORAGE_GB_A_SECOND} GB/s a worker"
    print(f"\n| Workers of {THREADS_EACH} threads | Scan | Client and scheduler | Projected | {limited} | Returned |")
    print("|---|---|---|---|---|---|")
    for workers in WORKERS:
        scan = PROJECTED_GB * cpu_a_gb / (workers * THREADS_EACH)
        fetch = PROJECTED_GB / (workers * STORAGE_GB_A_SECOND)
        times = " | ".join(f"{each:,.0f} s" for each in (scan, serial, serial + scan, serial + max(scan, fetch)))
        print(f"| {workers} | {times} | {PROJECTED_GB * returned_a_gb / 1e6:.0f} MB |")
