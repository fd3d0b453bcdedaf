"""The yardstick: the loop that an engineer writes with torch. One file gives statistics, and two give differences."""

import sys

import torch
from safetensors import safe_open


def describe(x: torch.Tensor) -> list[torch.Tensor]:
    return [x.isnan().sum(), x.isinf().sum(), x.count_nonzero(), *x.aminmax(), *torch.std_mean(x), x.norm()]


def contrast(a: torch.Tensor, b: torch.Tensor) -> list[torch.Tensor]:
    difference, size = b - a, a.norm()
    return [difference.count_nonzero(), difference.abs().max(), difference.norm() / size, a.dot(b) / (size * b.norm())]


if __name__ == "__main__":
    files = [safe_open(path, "pt") for path in sys.argv[1:]]
    for name in files[0].offset_keys():
        tensors = [file.get_tensor(name).float().ravel() for file in files]
        print(name, [figure.item() for figure in (describe if len(files) == 1 else contrast)(*tensors)])
