"""The faults that are planted in a model folder, each with the rules that may report it.

A fault picks its place at random, without asking tfdebug. It raises `NotApplicable` if the model has no such place.
"""

import json
import os
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any, Literal

import torch

from validation.checkpoint import INDEX, Checkpoint

Kind = Literal["values", "names", "shapes", "config", "files"]
Edit = Callable[[Checkpoint, Random], str | None]
"""Changes the checkpoint, and returns the tensor that a finding has to name, if any."""
Damage = Callable[[list[Path], Random], None]
"""Changes the shards after they are written."""

_BLOCK = re.compile(r"\.\d+\.")
_HOLE_BYTES = 32 * 1024


class NotApplicable(Exception):
    pass


@dataclass(frozen=True)
class Fault:
    name: str
    kind: Kind
    rules: tuple[str, ...]
    edit: Edit | None = None
    damage: Damage | None = None

    def plant(self, healthy: Checkpoint, folder: Path, random: Random) -> str | None:
        """Writes a faulty copy to `folder`, and returns the tensor that a finding has to name, if any."""
        checkpoint = healthy.copy()
        tensor = self.edit(checkpoint, random) if self.edit else None
        files = checkpoint.write(folder, shards=3 if self.damage else 1)
        if self.damage:
            self.damage(files, random)
        return tensor


def _role(name: str) -> str:
    return _BLOCK.sub(".*.", name)


def _pick(names: list[str], random: Random) -> str:
    if not names:
        raise NotApplicable
    return random.choice(sorted(names))


def _block_matrix(checkpoint: Checkpoint, random: Random, min_bytes: int = 1024) -> str:
    """Picks a matrix or a convolution's kernel that is not constant, of a kind that at least three blocks have."""
    roles = Counter(map(_role, checkpoint.tensors))
    names = [
        name
        for name, each in checkpoint.tensors.items()
        if name.endswith("weight") and each.ndim > 1 and roles[_role(name)] >= 3 and each.nbytes >= min_bytes
        if each.is_floating_point() and each.flatten()[:256].unique().numel() > 2
    ]
    return _pick(names, random)


def _in_one_matrix(change: Callable[[torch.Tensor, Random], torch.Tensor], min_bytes: int = 1024) -> Edit:
    def edit(checkpoint: Checkpoint, random: Random) -> str:
        name = _block_matrix(checkpoint, random, min_bytes)
        checkpoint.tensors[name] = change(checkpoint.tensors[name].clone(), random).contiguous()
        return name

    return edit


def _one_value(value: float) -> Edit:
    def change(matrix: torch.Tensor, random: Random) -> torch.Tensor:
        matrix.view(-1)[random.randrange(matrix.numel())] = value
        return matrix

    return _in_one_matrix(change)


def _flip_exponent_bit(matrix: torch.Tensor, random: Random) -> torch.Tensor:
    """Sets the highest bit of one exponent. That makes a value under 1 huge, and leaves it finite."""
    values = matrix.view(-1)
    place = random.choice(torch.nonzero((values.abs() < 1) & (values != 0))[:4096, 0].tolist())
    values.view(torch.uint8)[(place + 1) * matrix.element_size() - 1] |= 0x40
    return matrix


def _punch_hole(matrix: torch.Tensor, random: Random) -> torch.Tensor:
    length = _HOLE_BYTES // matrix.element_size()
    start = random.randrange(matrix.numel() - length)
    matrix.view(-1)[start : start + length] = 0
    return matrix


def _copy_from_another_block(checkpoint: Checkpoint, random: Random) -> str:
    name = _block_matrix(checkpoint, random)
    peers = [
        other
        for other, each in checkpoint.tensors.items()
        if other != name and _role(other) == _role(name) and each.shape == checkpoint.tensors[name].shape
    ]
    checkpoint.tensors[name] = checkpoint.tensors[_pick(peers, random)].clone()
    return name


def _prefix(prefix: str) -> Edit:
    def edit(checkpoint: Checkpoint, _: Random) -> None:
        checkpoint.tensors = {prefix + name: each for name, each in checkpoint.tensors.items()}

    return edit


def _drop_tensor(checkpoint: Checkpoint, random: Random) -> None:
    del checkpoint.tensors[_block_matrix(checkpoint, random)]


def _drop_role(checkpoint: Checkpoint, random: Random) -> None:
    role = _role(_block_matrix(checkpoint, random))
    checkpoint.tensors = {name: each for name, each in checkpoint.tensors.items() if _role(name) != role}


def _drop_block(checkpoint: Checkpoint, random: Random) -> None:
    name = _block_matrix(checkpoint, random)
    block = name[: next(_BLOCK.finditer(name)).end()]
    checkpoint.tensors = {name: each for name, each in checkpoint.tensors.items() if not name.startswith(block)}


def _rename_role(checkpoint: Checkpoint, random: Random) -> None:
    role = _role(_block_matrix(checkpoint, random))
    for name in [name for name in checkpoint.tensors if _role(name) == role]:
        checkpoint.tensors[name.removesuffix("weight") + "kernel"] = checkpoint.tensors.pop(name)


def _transpose(matrix: torch.Tensor, _: Random) -> torch.Tensor:
    if matrix.shape[0] == matrix.shape[1]:  # only a comparison with the original could show that
        raise NotApplicable
    return matrix.transpose(0, 1)


def _setting(pattern: str, change: Callable[[int], int]) -> Edit:
    """Changes one size in the config, or in its text model's section. Lists with an item a block follow the depth."""

    def edit(checkpoint: Checkpoint, random: Random) -> None:
        section: dict[str, Any] = checkpoint.config.get("text_config") or checkpoint.config
        key = _pick([key for key, size in section.items() if re.fullmatch(pattern, key) and type(size) is int], random)
        old, section[key] = section[key], change(section[key])
        for other, items in section.items() if pattern == _DEPTH else ():
            if isinstance(items, list) and len(items) == old:
                section[other] = (items * 2)[: section[key]]

    return edit


def _truncate(files: list[Path], random: Random) -> None:
    file = random.choice(files)
    os.truncate(file, random.randrange(file.stat().st_size))


def _leave_lfs_pointer(files: list[Path], random: Random) -> None:
    file = random.choice(files)
    file.write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize {file.stat().st_size}\n")


def _delete_shard(files: list[Path], random: Random) -> None:
    random.choice(files).unlink()


def _misdirect_index(files: list[Path], random: Random) -> None:
    path = files[0].with_name(INDEX)
    index = json.loads(path.read_text())
    name = _pick(list(index["weight_map"]), random)
    index["weight_map"][name] = _pick([file.name for file in files if file.name != index["weight_map"][name]], random)
    path.write_text(json.dumps(index))


_DEPTH = r"num_hidden_layers|num_layers|n_layers?|decoder_layers"
_WIDTH = r"hidden_size|d_model|n_embd|dim"
_FEED_FORWARD = r"intermediate_size|d_ff|(decoder_)?ffn_dim|hidden_dim"
_SIZE_RULES = ("config-mismatch", "shape-mismatch")

FAULTS = (
    Fault("one NaN", "values", ("non-finite",), _one_value(torch.nan)),
    Fault("one Inf", "values", ("non-finite",), _one_value(torch.inf)),
    Fault("flipped exponent bit", "values", ("outlier-values",), _in_one_matrix(_flip_exponent_bit)),
    Fault("matrix of zeros", "values", ("zero-tensor",), _in_one_matrix(lambda matrix, _: matrix.zero_())),
    Fault("32 KiB of zeros", "values", ("zero-run",), _in_one_matrix(_punch_hole, _HOLE_BYTES + 4096)),
    Fault("matrix times 1000", "values", ("scale-outlier",), _in_one_matrix(lambda matrix, _: matrix * 1000)),
    Fault("matrix over 1000", "values", ("scale-outlier",), _in_one_matrix(lambda matrix, _: matrix / 1000)),
    Fault("matrix from another block", "values", ("duplicate-tensor",), _copy_from_another_block),
    Fault("torch.compile prefix", "names", ("wrapper-prefix",), _prefix("_orig_mod.")),
    Fault("DDP prefix", "names", ("wrapper-prefix",), _prefix("module.")),
    Fault("matrix dropped", "names", ("missing-tensor",), _drop_tensor),
    Fault("matrix dropped from every block", "names", ("missing-tensor",), _drop_role),
    Fault("matrix renamed in every block", "names", ("missing-tensor",), _rename_role),
    Fault("block dropped", "names", ("missing-tensor",), _drop_block),
    Fault("matrix flattened", "shapes", ("shape-mismatch",), _in_one_matrix(lambda matrix, _: matrix.flatten())),
    Fault("matrix halved", "shapes", ("shape-mismatch",), _in_one_matrix(lambda matrix, _: matrix.chunk(2)[0])),
    Fault("matrix transposed", "shapes", ("shape-mismatch",), _in_one_matrix(_transpose)),
    Fault("matrix emptied", "shapes", ("empty-tensor",), _in_one_matrix(lambda matrix, _: matrix.new_empty(0))),
    Fault("config twice as wide", "config", _SIZE_RULES, _setting(_WIDTH, lambda size: size * 2)),
    Fault("config with wider feed-forward", "config", _SIZE_RULES, _setting(_FEED_FORWARD, lambda size: size * 2)),
    Fault("config with a block more", "config", ("missing-tensor",), _setting(_DEPTH, lambda size: size + 1)),
    Fault("config with a block less", "config", ("config-mismatch",), _setting(_DEPTH, lambda size: size - 1)),
    Fault("config with more tokens", "config", ("vocab-mismatch",), _setting("vocab_size", lambda size: size + 8)),
    Fault("shard cut short", "files", ("damaged-file",), damage=_truncate),
    Fault("shard is an LFS pointer", "files", ("damaged-file",), damage=_leave_lfs_pointer),
    Fault("shard deleted", "files", ("missing-shard",), damage=_delete_shard),
    Fault("index names the wrong shard", "files", ("index-mismatch",), damage=_misdirect_index),
)
