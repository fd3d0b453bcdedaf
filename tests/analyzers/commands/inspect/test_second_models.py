"""A save's further models are held to the rules on values, and its other files are not."""

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

import tfdebug

from support import decoder, only, problems, save

NAME = "model.layers.2.mlp.up_proj.weight"


def save_with(folder, file, factor):
    weights = decoder(seed=1)
    weights[NAME] = weights[NAME] * np.float32(factor)
    save(folder, decoder())
    (folder / file).parent.mkdir(exist_ok=True)
    save_file(weights, folder / file)
    return folder


@pytest.mark.parametrize("file", ["model_1.safetensors", "critic/model.safetensors", "discriminator.safetensors"])
@pytest.mark.parametrize(("factor", "rule"), [(0, "zero-tensor"), (1000, "scale-outlier"), (np.nan, "non-finite")])
def test_a_fault_in_a_second_model_spoils_its_save(tmp_path, file, factor, rule):
    save_with(tmp_path / "checkpoint-10", file, 1)
    broken = save_with(tmp_path / "checkpoint-20", file, factor)
    assert only(tfdebug.inspect(broken), rule, "error").tensors == [f"{file}/{NAME}"]
    report = tfdebug.run(tmp_path, ignore="stalled-weights")
    assert (problems(report), report.last_good_checkpoint) == ([(rule, "error")], "checkpoint-10")


def test_other_weights_are_only_held_to_be_finite(tmp_path):
    assert problems(tfdebug.inspect(save_with(tmp_path / "checkpoint-10", "fisher.safetensors", 0))) == []


@pytest.mark.parametrize(("file", "expected"), [("model_rank_0.pt", []), ("lora.pt", [("wrapper-prefix", "warning")])])
def test_a_trainers_own_save_may_hold_an_unmerged_adapter(tmp_path, file, expected):
    weights = {name.replace("up_proj", "up_proj.base_layer"): torch.tensor(each) for name, each in decoder().items()}
    torch.save(weights, tmp_path / file)
    assert problems(tfdebug.inspect(tmp_path / file)) == expected


@pytest.mark.parametrize("names", [("netG", "netD"), ("generator", "discriminator"), ("G", "D"), ("actor", "critic")])
@pytest.mark.parametrize("broken", [0, 1])
def test_a_save_of_two_named_models_is_judged_on_both(tmp_path, names, broken):
    for step in (10, 20):
        (tmp_path / f"step_{step}").mkdir()
        for place, name in enumerate(names):
            weights = {key: torch.tensor(value) * (1 + step / 1000) for key, value in decoder(seed=place).items()}
            weights[NAME] *= (step, place) != (20, broken)
            torch.save(weights, tmp_path / f"step_{step}/{name}.pth")
    report = tfdebug.run(tmp_path)
    assert (problems(report), report.last_good_checkpoint) == ([("zero-tensor", "error")], "step_10")
    assert report.findings[0].tensors == [f"{names[1]}.pth/{NAME}" if broken else NAME]
