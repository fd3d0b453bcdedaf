"""Made-up console output of training jobs, in the forms that real tools print."""

import os
import time

from training_logs import falling

GPU_MEMORY = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
BAD_INDEX = "IndexError: index out of range in self"


def steps(first, last, total=200):
    losses = falling(400)
    out_of = f"/{total}" if total else ""
    return "".join(f"step {step}{out_of} | loss {losses[step - 1]:.4f}\n" for step in range(first, last + 1))


def bar(first, last, total=200):
    draws = (
        f"\r{100 * step // total:3}%|██  | {step}/{total} [00:01<00:02, 9.1it/s]" for step in range(first, last + 1)
    )
    return "".join(draws)


def traceback(error=BAD_INDEX, outermost="<module>", prefix=""):
    lines = [
        "Traceback (most recent call last):",
        f'  File "/home/me/train.py", line 62, in {outermost}',
        "    loss = 0.5 * step(batch)",
        '  File "/home/me/model.py", line 7, in forward',
        "    return self.embed(ids)",
        "           ^^^^^^^^^^^^^^^",
        '  File "/venv/lib/python3.11/site-packages/torch/nn/functional.py", line 2615, in embedding',
        "    return torch.embedding(weight, input)",
        error,
    ]
    return "".join(f"{prefix}{line}\n" for line in lines)


def slurm_stop(reason=" DUE TO TIME LIMIT", hour=12):
    return f"slurmstepd: error: *** JOB 4711 ON node3 CANCELLED AT 2026-05-18T{hour}:04:20{reason} ***\n"


def nccl_timeout(rank):
    return (
        f"[rank{rank}]:[E518 12:04:20.1 ProcessGroupNCCL.cpp:616] [Rank {rank}] Watchdog caught collective operation "
        "timeout: WorkNCCL(SeqNum=18, OpType=ALLREDUCE, Timeout(ms)=600000) ran for 600027 milliseconds.\n"
    )


def torchrun_summary(local_rank, code, rank=None):
    return (
        f"E0518 12:04:21.7 103 torch/distributed/elastic/multiprocessing/api.py:869] failed (exitcode: {code}) "
        f"local_rank: {local_rank} (pid: 105) of binary: /venv/bin/python\n"
        + traceback("torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ").replace("home/me", "bin")
        + "train.py FAILED\nRoot Cause (first observed failure):\n[0]:\n"
        f"  rank      : {local_rank if rank is None else rank} (local_rank: {local_rank})\n"
        f"  exitcode  : {code} (pid: 105)\n"
    )


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder


def backdate(path, seconds):
    """Sets back the date of a file, or of all that a folder holds."""
    then = time.time() - seconds
    for each in (path, *path.rglob("*")):
        os.utime(each, (then, then))
    return path
