"""Made-up saves, in the layouts of trainers that write more than one model's weights."""

import json

import numpy as np
import torch
from training_runs import adam_state, healthy_rows, tensors, trajectory, write_checkpoint, write_jsonl

from support import normal, save

STEPS = (100, 200)


def second_model(seed=0, spoilt=False):
    weights = {"head.weight": normal(8, 16, seed=seed), "head.bias": normal(8, seed=seed)}
    if spoilt:
        weights["head.weight"][2, 3] = np.nan
    return weights


def rng_state():
    return {"cpu": torch.get_rng_state(), "numpy": np.random.RandomState(0).get_state()}


def trainer(folder):
    for step, weights in trajectory(STEPS):
        path = write_checkpoint(folder, step, weights, healthy_rows(200))
        torch.save(rng_state(), path / "rng_state.pth")
        torch.save({"last_epoch": step, "best": float("inf")}, path / "scheduler.pt")
        torch.save({"output_dir": "out"}, path / "training_args.bin")
        (path / "tokenizer_config.json").write_text(json.dumps({"model_max_length": 512}, indent=2))
        (path / "README.md").write_text("# A model\n")
    return path


def accelerate(folder):
    for step, weights in trajectory(STEPS):
        path = save(folder / f"checkpoint-{step}", weights)
        save(path / "model_1.safetensors", second_model(step))
        torch.save(adam_state(weights, step), path / "optimizer.bin")
        torch.save(adam_state(second_model(), step), path / "optimizer_1.bin")
        torch.save(rng_state(), path / "random_states_0.pkl")
        torch.save({"shadow_params": list(tensors(second_model(step)).values())}, path / "custom_checkpoint_0.pkl")
    return path


def verl(folder):
    for step, weights in trajectory(STEPS):
        path = folder / f"global_step_{step}"
        for role, own in (("actor", weights), ("critic", second_model(step))):
            (path / role / "huggingface").mkdir(parents=True)
            (path / role / "huggingface/config.json").write_text('{"model_type": "llama"}')
            for rank in range(2):
                part = {name: np.array_split(value, 2)[rank].copy() for name, value in own.items()}
                end = f"world_size_2_rank_{rank}.pt"
                torch.save(tensors(part), path / role / f"model_{end}")
                torch.save(adam_state(part, step), path / role / f"optim_{end}")
                torch.save({"rng": rng_state()}, path / role / f"extra_state_{end}")
        torch.save({"_sampler_iter_state": {"generator": torch.get_rng_state()}}, path / "data.pt")
    return path / "actor"


def diffusers(folder):
    for step, weights in trajectory(STEPS):
        path = folder / f"checkpoint-{step}"
        for name in ("unet", "unet_ema"):
            save(path / name / "diffusion_pytorch_model.safetensors", weights, config={"_class_name": "UNet"})
        torch.save(adam_state(weights, step), path / "optimizer.bin")
    return path / "unet"


def kohya(folder):
    for epoch, (_, weights) in enumerate(trajectory(STEPS), 1):
        save(folder / f"style-{epoch:06}.safetensors", weights)
    return save(folder / "style.safetensors", weights)


def gan(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for step, weights in trajectory(STEPS):
        torch.save({"model": tensors(weights), "optimizer": adam_state(weights, step)}, folder / f"G_{step}.pth")
        own = second_model(step)
        torch.save({"model": tensors(own), "optimizer": adam_state(own, step)}, folder / f"D_{step}.pth")
    torch.save(tensors(second_model()), folder / "projector.pt")
    write_jsonl(folder / "log.jsonl", healthy_rows(200))
    return folder / "G_200.pth"


def own_optimizer(folder):
    """A state in no known layout, and one of torch's with a preconditioner in a list."""
    folder.mkdir(parents=True, exist_ok=True)
    for step, weights in trajectory(STEPS):
        state = adam_state(weights, step)
        state["state"][0]["GG"] = [torch.eye(4), torch.eye(5)]
        own = {"opt_state": {"mu": tensors(second_model())}}
        torch.save({"model": tensors(weights)} | own, folder / f"step_{step}.pt")
        torch.save(state, folder / f"optimizer_{step}.pt")
    return folder / "step_200.pt"


LAYOUTS = {write.__name__: write for write in (trainer, accelerate, verl, diffusers, kohya, gan, own_optimizer)}
"""Each writes a run into a folder, and returns the path of its last model."""
