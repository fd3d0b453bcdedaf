"""Inputs for `run`. Checkpoints are links to two files in turn, so that a long run takes little disk."""

from collections.abc import Iterator
from pathlib import Path

import inputs
import torch
import training


def linked(name: str, count: int, weights: Path, beside: Path | None = None) -> Path:
    def write(folder: Path) -> None:
        turns = (weights.resolve(), inputs.nudged(weights))
        for number in range(1, count + 1):
            (checkpoint := folder / f"checkpoint-{100 * number}").mkdir(parents=True)
            (checkpoint / "model.safetensors").symlink_to(turns[number % 2])
            if beside is not None:
                (checkpoint / "optimizer.pt").symlink_to(beside)

    return inputs.cached(name, write)


def moments() -> Path:
    def write(path: Path) -> None:
        torch.save(torch.load(training.adam(torch.float32))["optimizer"], path)

    return inputs.cached("float32-moments.pt", write)


def looks() -> Iterator[tuple[str, Path, list[Path]]]:
    """A name, the run, and files for `inspect` that are as many bytes."""
    narrow, wide = training.dump(torch.bfloat16, 1), training.dump(torch.float32, 1)
    small = inputs.published("sentence-transformers/all-MiniLM-L6-v2")
    yield "8 × 0.5 GB bfloat16", linked("run-bfloat16", 8, narrow), [narrow] * 8
    yield "8 × 1.6 GB float32, with Adam", linked("run-adam", 8, wide, moments()), [wide] * 24
    yield "200 × all-MiniLM-L6-v2, 91 MB", linked("run-long", 200, small), [small] * 200
