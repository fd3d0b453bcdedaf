"""Made-up output folders of training jobs."""

import json

import numpy as np
import torch
from training_logs import falling, norms, rows_of

from support import decoder, save

STEPS = (100, 200, 300, 400)


def trajectory(steps=STEPS, frozen=(), pace=0.004):
    """Weights on a random walk. `frozen` maps the start of a name to the step after which it stands still."""
    weights, rng = decoder(layers=4, width=32, vocabulary=64), np.random.default_rng(5)
    for step in steps:
        weights = {
            name: value
            if any(name.startswith(start) and step > last for start, last in dict(frozen).items())
            else value + rng.normal(0, pace, value.shape).astype(np.float32)
            for name, value in weights.items()
        }
        yield step, weights


def adam_state(weights, step):
    moments = [torch.full(value.shape, 1e-3) for value in weights.values()]
    state = {
        index: {"step": torch.tensor(float(step)), "exp_avg": 0.1 * moment, "exp_avg_sq": moment**2}
        for index, moment in enumerate(moments)
    }
    group = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "params": list(state)}
    return {"state": state, "param_groups": [group]}


def tensors(weights):
    return {name: torch.from_numpy(value) for name, value in weights.items()}


def healthy_rows(count=400, **changes):
    return rows_of(
        **{"loss": falling(count), "grad_norm": norms(count), "learning_rate": np.full(count, 1e-3)} | changes
    )


def write_checkpoint(folder, step, weights, rows, count=None):
    path = folder / f"checkpoint-{step}"
    save(path, weights, trainer_state={"global_step": step, "log_history": [r for r in rows if r["step"] <= step]})
    torch.save(adam_state(weights, step if count is None else count), path / "optimizer.pt")
    return path


def trainer_run(folder, rows=None, course=None, change=lambda step, weights: weights, count=lambda step: step):
    """As the Trainer lays it out. `change` alters what is saved, and `count` the optimizer's step."""
    rows = healthy_rows() if rows is None else rows
    for step, weights in trajectory() if course is None else course:
        write_checkpoint(folder, step, change(step, dict(weights)), rows, count(step))
    return folder


def poisoned_from(first, name="model.layers.1.mlp.up_proj.weight"):
    def poison(step, weights):
        spoilt = weights[name].copy()
        spoilt.flat[3] = np.nan
        return weights | ({name: spoilt} if step >= first else {})

    return poison


def from_step(first, values, replacement):
    return np.where(np.arange(1, len(values) + 1) >= first, replacement, values)


def write_jsonl(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def states(report):
    return [checkpoint.state for checkpoint in report.checkpoints]
