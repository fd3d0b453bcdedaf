"""Trains a small language model in a plain loop, with and without faults, and puts each folder to `run`."""

import json
import math
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import nn
from torch.nn.functional import cross_entropy

import tfdebug
from validation.record import Record

ROW = "Small training runs"
REPEATS = 5
_STEPS, _WARMUP, _FAULT_STEP = 300, 20, 170
_TOKENS, _CONTEXT, _WIDTH, _BATCH = 64, 4, 48, 64


@dataclass(frozen=True)
class Scenario:
    name: str
    rule: str | None = None
    """The rule that has to report it, or None for a healthy run."""
    rate: float = 3e-3
    decays: bool = True
    late_rate_factor: float = 1
    """What multiplies the learning rate from `_FAULT_STEP` on."""
    examples: int = _STEPS * _BATCH
    has_nan_batch: bool = False
    has_random_labels: bool = False
    has_masked_labels: bool = False


SCENARIOS = (
    Scenario("healthy, cosine schedule"),
    Scenario("healthy, constant rate", decays=False),
    Scenario("healthy, low rate", rate=1e-3),
    Scenario("a batch that gives NaN", "non-finite", has_nan_batch=True),
    Scenario("rate times 1000 midway", "divergence", late_rate_factor=1000, decays=False),
    Scenario("rate of 0 midway", "lr-zero", late_rate_factor=0),
    Scenario("128 examples", "overfitting", examples=128),
    Scenario("random labels", "not-learning", has_random_labels=True),
    Scenario("every label masked", "not-learning", has_masked_labels=True),
)


def validate(record: Record, scenario: Scenario, seed: int, folder: Path) -> None:
    _train(scenario, seed, folder)
    case, command = f"run with seed {seed}: {scenario.name}", partial(tfdebug.run, folder, cache=False)
    if scenario.rule:
        record.expect_fault(ROW, case, command, folder, [scenario.rule])
    else:
        record.expect_clean(ROW, case, command, folder)


def _markov_text(transitions: torch.Tensor, examples: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns contexts, and the token that follows each."""
    tokens = [torch.randint(_TOKENS, (examples,))]
    for _ in range(_CONTEXT):
        tokens.append(torch.multinomial(transitions[tokens[-1]], 1)[:, 0])
    return torch.stack(tokens[:-1], dim=1), tokens[-1]


def _rate(scenario: Scenario, step: int) -> float:
    decay = (1 + math.cos(math.pi * max(step - _WARMUP, 0) / (_STEPS - _WARMUP))) / 2 if scenario.decays else 1
    return scenario.rate * min(step / _WARMUP, decay) * (scenario.late_rate_factor if step >= _FAULT_STEP else 1)


def _train(scenario: Scenario, seed: int, folder: Path) -> None:
    torch.manual_seed(seed)
    transitions = (3 * torch.randn(_TOKENS, _TOKENS)).softmax(dim=1)
    inputs, labels = _markov_text(transitions, scenario.examples)
    held_out, held_out_labels = _markov_text(transitions, 1024)
    if scenario.has_random_labels:
        labels = torch.randint_like(labels, _TOKENS)
    if scenario.has_masked_labels:
        labels = torch.full_like(labels, -100)
    layers = nn.Linear(_CONTEXT * _WIDTH, _WIDTH), nn.GELU(), nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, _TOKENS)
    model = nn.Sequential(nn.Embedding(_TOKENS, _WIDTH), nn.Flatten(), *layers)
    optimizer = torch.optim.AdamW(model.parameters())
    rows = []
    for step in range(1, _STEPS + 1):
        optimizer.param_groups[0]["lr"] = rate = _rate(scenario, step)
        batch = torch.arange((step - 1) * _BATCH, step * _BATCH) % scenario.examples
        loss = cross_entropy(model(inputs[batch]), labels[batch], reduction="sum") / _BATCH
        if scenario.has_nan_batch and step == _FAULT_STEP:
            loss = loss * torch.nan
        optimizer.zero_grad()
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        rows.append({"step": step, "loss": loss.item(), "lr": rate, "grad_norm": norm.item()})
        if step % 20 == 0:
            rows[-1]["eval_loss"] = cross_entropy(model(held_out), held_out_labels).item()
        if step % 75 == 0:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
            torch.save(state, folder / f"step_{step}.pt")
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
