"""Small real training loops for the recorder's tests. Run as a script, it is one rank of a job on two."""

import contextlib
import json
import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import tfdebug
from tfdebug.loaders.training.recording import open_recording


class Fault(nn.Module):
    """Once armed, it spoils the forward pass, or only the backward one."""

    armed = None

    def forward(self, x):
        if self.armed == "forward":
            return x * torch.tensor([float("nan")] + [1] * (x.shape[1] - 1))
        return x + (x - x.detach()).abs().sqrt() if self.armed == "backward" else x


class Net(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), Fault(), nn.ReLU(inplace=True), nn.Dropout(0.1))
            for _ in range(3)
        )
        self.head, self.reentrant = nn.Linear(8, 1), reentrant

    def forward(self, x):
        for place, block in enumerate(self.blocks):
            plain = self.reentrant is None or not place
            x = block(x) if plain else checkpoint(block, x, use_reentrant=self.reentrant)
        return self.head(x)


def batch(seed):
    x = torch.randn(16, 8, generator=torch.Generator().manual_seed(seed))
    return x, x.sum(1, keepdim=True)


def train(model, optimizer, steps, *, accumulate=1, scaler=None, before=None, seed=0):
    """Returns each step's loss, norm and gradients, as the loop itself sees them just before it clips."""
    seen, scaler = {}, scaler or torch.amp.GradScaler("cpu", enabled=False)
    for step in steps:
        if before:
            before(step)
        total = 0
        for part in range(accumulate):
            x, y = batch(seed + 10 * step + part)
            with torch.autocast("cpu", torch.float16, enabled=scaler.is_enabled()):
                loss = (model(x).float() - y).square().mean() / accumulate
            scaler.scale(loss).backward()
            total += loss.item()
        scaler.unscale_(optimizer)
        gradients = {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}
        seen[step] = total, nn.utils.clip_grad_norm_(model.parameters(), 0.1).item(), gradients
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return seen


def recorded(folder, steps, model=None, loop=None, **options):
    """Without a folder, nothing is recorded."""
    model = Net() if model is None else model
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    with tfdebug.record(model, folder, optimizer=optimizer, **options) if folder else contextlib.nullcontext():
        return train(model, optimizer, steps, **loop or {})


def arming(model, how, at):
    return {"before": lambda step: setattr(model.blocks[1][2], "armed", how if step == at else None)}


def only_rank(folder):
    (rank,) = open_recording(str(folder)).ranks
    return rank


def rows(rank):
    return [json.loads(line) for line in Path(rank.metrics).read_text().splitlines()]


if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), Path(sys.argv[2])
    torch.distributed.init_process_group("gloo", init_method=f"file://{folder}/meeting", rank=rank, world_size=2)
    net = Net()
    loop = {"seed": 1000 * rank} | (arming(net, "forward", 3) if rank else {})
    seen = recorded(folder / "debug", range(1, 4), nn.parallel.DistributedDataParallel(net), loop)
    print(json.dumps([seen[step][:2] for step in (1, 2)]))
    torch.distributed.destroy_process_group()
