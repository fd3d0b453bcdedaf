"""Times `export` and `fix` against a synced copy, and against the converters of torch and DeepSpeed."""

import os
import shutil
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import inputs
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.fsdp import fully_shard

Race = Callable[..., list[tuple[float, float]]]

RANKS = 2
WIDTH = 2048


def layers(count: int) -> torch.nn.Module:
    torch.manual_seed(0)
    return torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(count)))


def write_dcp(folder: Path) -> None:
    """400 million float32 parameters under FSDP2."""
    dcp.save(fully_shard(layers(96)).state_dict(), checkpoint_id=folder)


def write_zero(folder: Path) -> None:
    """134 million parameters under ZeRO stage 3, after one step of Adam."""
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # only a shortcut, and slow to compile
    model = layers(32)
    zero = {"stage": 3, "reduce_bucket_size": WIDTH**2}
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero}
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.Adam(model.parameters()), config=config)
    engine.backward(engine(torch.randn(1, WIDTH)).sum())
    engine.step()
    engine.save_checkpoint(folder)


def saved_by_ranks(name: str, write: Callable[[Path], None]) -> Path:
    def spawn(folder: Path) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            torch.multiprocessing.spawn(run_rank, (write, folder, Path(scratch, "store")), RANKS)

    return inputs.cached(name, spawn)


def run_rank(rank: int, write: Callable[[Path], None], folder: Path, store: Path) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS), GLOO_SOCKET_IFNAME="lo")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # DeepSpeed logs to stdout, where the tables go
    warnings.simplefilter("ignore", FutureWarning)  # which it causes in torch, once for each layer
    dist.init_process_group("gloo", store.as_uri(), rank=rank, world_size=RANKS)
    write(folder)
    dist.barrier()
    dist.destroy_process_group()


def empty(folder: Path) -> None:
    """Also waits for the disk, so that no command pays for what the one before it left unwritten."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    os.sync()


def against_a_copy(tfdebug: str, race: Race, scratch: Path) -> None:
    source, target = inputs.large(), scratch / "ours"
    works = [["export"], ["export", "--dtype", "float16"], ["fix"]]
    copy = ["dd", f"if={source}", f"of={scratch / 'copy'}", "bs=16M", "conv=fsync", "status=none"]
    commands = ([tfdebug, *work, source, target] for work in works)
    (copied, _), *results = race(copy, *commands, before=partial(empty, scratch))
    print(f"\n| {source.stat().st_size / 1e9:.1f} GB bfloat16 | tfdebug | Synced copy | Ratio | Peak memory |")
    print("|---|---|---|---|---|")
    for work, (ours, peak) in zip(works, results, strict=True):
        print(
            f"| `{' '.join(work)}` | {ours:.2f} s | {copied:.2f} s | {ours / copied:.2f} | {peak:.0f} MiB |", flush=True
        )


def against_converters(tfdebug: str, race: Race, scratch: Path) -> None:
    """Each converter's output must equal tfdebug's, bit for bit."""
    sharded, zero = saved_by_ranks("dcp", write_dcp), saved_by_ranks("zero", write_zero)
    ours, theirs = scratch / "ours", scratch / "pytorch_model.bin"
    rivals = {
        "dcp_to_torch_save": (sharded, ["-m", "torch.distributed.checkpoint.format_utils", "dcp_to_torch"], theirs),
        "zero_to_fp32": (zero, [zero / "zero_to_fp32.py"], scratch),
    }
    print("\n| `export` against | Save | tfdebug | Theirs | Faster by | Peak memory (theirs) |")
    print("|---|---|---|---|---|---|")
    for name, (source, script, output) in rivals.items():
        export, rival = [tfdebug, "export", source, ours], [sys.executable, *script, source, output]
        (seconds, peak), (their_seconds, their_peak) = race(export, rival, before=partial(empty, scratch))
        size = sum(path.stat().st_size for path in source.rglob("*"))
        times = f"{seconds:.2f} s | {their_seconds:.1f} s | {their_seconds / seconds:.1f}x"
        print(f"| `{name}` | {size / 1e9:.1f} GB | {times} | {peak:.0f} MiB ({their_peak:,.0f}) |", flush=True)
        subprocess.run(export, check=True, stdout=subprocess.DEVNULL)  # the rival ran last, in an emptied folder
        if not are_identical(load_file(ours / "model.safetensors"), torch.load(theirs, mmap=True)):
            sys.exit(f"tfdebug and {name} disagree")


def are_identical(ours: inputs.Tensors, theirs: inputs.Tensors) -> bool:
    return ours.keys() == theirs.keys() and all(
        torch.equal(tensor.view(torch.uint8), theirs[name].view(torch.uint8)) for name, tensor in ours.items()
    )


def print_tables(tfdebug: str, race: Race) -> None:
    scratch = inputs.FOLDER / "exported"
    try:
        against_a_copy(tfdebug, race, scratch)
        against_converters(tfdebug, race, scratch)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
