"""Inputs for `gradients`, `optimizer` and `dynamics`, each with the `inspect` that it is held against."""

import json
from collections.abc import Iterator
from pathlib import Path

import inputs
import numpy as np
import torch
from safetensors.torch import save_file

STEPS = 1_000_000


def decoder(dtype: torch.dtype, std: float) -> inputs.Tensors:
    """0.5 GB of matrices."""
    names = [
        f"model.layers.{layer}.self_attn.{part}_proj.weight" for layer in range(16 // dtype.itemsize) for part in "qkvo"
    ]
    return {name: torch.empty(2880, 2880).normal_(0, std).to(dtype) for name in names}


def dump(dtype: torch.dtype, step: int) -> Path:
    def write(path: Path) -> None:
        torch.manual_seed(step)
        save_file(decoder(dtype, 0.02), path)

    return inputs.cached(f"{str(dtype).removeprefix('torch.')}-grads-{step}.safetensors", write)


def adam(dtype: torch.dtype) -> Path:
    """Weights and both moments, which are as many bytes as three dumps."""

    def write(path: Path) -> None:
        weights, first, second = decoder(dtype, 0.02), decoder(dtype, 1e-4), decoder(dtype, 1e-4)
        state = {
            id: {"step": 1000, "exp_avg": first[name], "exp_avg_sq": second[name] ** 2 + first[name] ** 2}
            for id, name in enumerate(weights)
        }
        group = {"params": list(state), "lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8}
        torch.save({"model": weights, "optimizer": {"state": state, "param_groups": [group]}}, path)

    return inputs.cached(f"{str(dtype).removeprefix('torch.')}-adam.pt", write)


def scans() -> Iterator[tuple[str, list[object], list[object]]]:
    """A name, the arguments, and those of an `inspect` of as many bytes."""
    for dtype in (torch.bfloat16, torch.float32):
        dumps, name = [dump(dtype, step) for step in (1, 2, 3)], str(dtype).removeprefix("torch.")
        yield f"`gradients`, 0.5 GB {name}", ["gradients", dumps[0]], ["inspect", dumps[0]]
        yield f"`gradients`, 3 × 0.5 GB {name}", ["gradients", *dumps], ["inspect", *dumps]
        yield f"`optimizer`, 1.6 GB {name}", ["optimizer", adam(dtype)], ["inspect", *dumps]


def log(suffix: str) -> Path:
    """A healthy run of a million steps, as `csv`, `jsonl` or the Trainer's `json`."""

    def write(path: Path) -> None:
        progress, noise = np.linspace(0, 1, STEPS), np.exp(np.random.default_rng(0).normal(0, 0.03, (2, STEPS)))
        columns = {
            "step": np.arange(1, STEPS + 1),
            "loss": ((2 + 4 * np.exp(-12 * progress)) * noise[0]).round(4),
            "grad_norm": noise[1],
            "learning_rate": 5e-4 * (1 + np.cos(np.pi * progress)),
        }
        rows = zip(*(column.tolist() for column in columns.values()), strict=True)
        if suffix == "csv":
            path.write_text("".join(",".join(map(str, row)) + "\n" for row in (columns, *rows)))
            return
        records = [dict(zip(columns, row, strict=True)) for row in rows]
        if suffix == "json":
            path.write_text(json.dumps({"global_step": STEPS, "log_history": records}, indent=2))
        else:
            path.write_text("".join(json.dumps(record) + "\n" for record in records))

    return inputs.cached(f"million-steps.{suffix}", write)


def printed(steps: int, other_lines: int) -> Path:
    """What a job printed: a line for each step, and before each so many lines without a metric."""
    chatter = [
        "node3:{0} [3] NCCL INFO Channel 02/0 : 3[{0:x}] -> 4 via P2P/IPC/read comm 0x7f3a{0:08x}\n",
        "[2025-01-01 10:00:00,123] [INFO] [accelerate.checkpointing] Loading shard model_global_{0}, returned ok\n",
        "\r 34%|███▍      | {0}/100000 [00:01<00:02, 31.2it/s]",
        "\x1b[36m(Worker pid={0})\x1b[0m torch/module.py:71: UserWarning: the default will change in future\n",
    ]

    def write(path: Path) -> None:
        losses = (2 + 4 * np.exp(-12 * np.linspace(0, 1, steps))) * np.random.default_rng(0).normal(1, 0.03, steps)
        with path.open("w") as file:
            for step, loss in enumerate(losses, 1):
                file.writelines(chatter[line % 4].format(step + line) for line in range(other_lines))
                file.write(f"\niter {step}: loss {loss:.4f}, lr 3.0e-4, grad_norm {loss / 3:.3f}, time 31.2ms\n")

    return inputs.cached(f"printed-{steps}-{other_lines}.log", write)
