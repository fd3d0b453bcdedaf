"""The files that the benchmarks read: generated once, or downloaded from huggingface.co."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import h5py
import numpy as np
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file

FOLDER = Path(os.environ.get("TFDEBUG_BENCH_DIR") or Path(tempfile.gettempdir(), "tfdebug-bench"))
Tensors = dict[str, torch.Tensor]


def cached(name: str, write: Callable[[Path], object]) -> Path:
    path = FOLDER / name
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        torch.manual_seed(0)
        write(draft := path.with_stem("draft"))
        draft.rename(path)
    return path


def noise(*shape: int, std: float = 0.02) -> torch.Tensor:
    return torch.empty(shape).normal_(0, std).bfloat16()


def large() -> Path:
    """2.1 billion parameters in the shapes of a decoder."""
    width, inner = 2560, 6912
    shapes = {f"self_attn.{part}_proj": (width, width) for part in "qkvo"}
    shapes |= {"mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width), "mlp.down_proj": (width, inner)}
    named = {f"model.layers.{layer}.{part}.weight": shape for layer in range(26) for part, shape in shapes.items()}
    named["model.embed_tokens.weight"] = (32000, width)
    return cached("large.safetensors", lambda path: save_file({k: noise(*shape) for k, shape in named.items()}, path))


def experts(count: int) -> Path:
    names = [f"model.layers.{index // 2000}.mlp.experts.{index % 2000}.up_proj.weight" for index in range(count)]
    return cached(f"experts-{count}.safetensors", lambda path: save_file({k: noise(16, 32) for k in names}, path))


def nudged(original: Path) -> Path:
    """A copy in which nearly every value has moved, as after a fine-tune."""

    def write(path: Path) -> None:
        save_file({k: v + noise(*v.shape, std=0.001) for k, v in load_file(original).items()}, path)

    return cached(f"nudged-{original.name}", write)


def published(model: str) -> Path:
    return Path(hf_hub_download(model, "model.safetensors"))


def published_folder(model: str) -> Path:
    """With its config, so that transformers can load it."""
    hf_hub_download(model, "config.json")
    return published(model).parent


def in_format(original: Path, name: str) -> Path:
    """The same tensors, in the format that the name stands for."""

    def write(path: Path) -> None:
        tensors = load_file(original)
        arrays = {key: tensor.numpy() for key, tensor in tensors.items()}
        if path.suffix == ".pt":
            torch.save({key: tensor.clone() for key, tensor in tensors.items()}, path)
        elif path.suffix == ".npz":
            (np.savez_compressed if "compressed" in name else np.savez)(path, **arrays)
        else:
            with h5py.File(path, "w") as file:
                for key, array in arrays.items():
                    file.create_dataset(key, data=array, compression="gzip" if "compressed" in name else None)

    return cached(name, write)
