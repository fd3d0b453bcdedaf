"""Trains a classifier with a hand-written loss, which works until the model grows confident.

A probability then rounds to 0, its logarithm is -Inf, and 0 × -Inf is NaN.

    python examples/naive_cross_entropy.py out
    tfdebug run out
"""

import sys
from pathlib import Path

import torch
from torch import nn

import tfdebug

out = Path(sys.argv[1])
out.mkdir(parents=True, exist_ok=True)
torch.manual_seed(0)
inputs = torch.randn(2048, 16)
labels = nn.functional.one_hot((inputs @ torch.randn(16, 8)).argmax(1)).float()
model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 8))
optimizer = torch.optim.AdamW(model.parameters(), lr=4e-3)

with tfdebug.record(model, out / "debug", optimizer=optimizer):
    for step in range(1, 601):
        batch = torch.randint(len(inputs), (256,))
        loss = -(labels[batch] * model(inputs[batch]).softmax(1).log()).sum(1).mean()  # use cross_entropy instead
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 100 == 0:
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, out / f"step_{step}.pt")
