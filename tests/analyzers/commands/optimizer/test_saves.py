"""Finding every optimizer of a save, and the model that each trains."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from accelerate import Accelerator
from safetensors.torch import save_file

import tfdebug
from tfdebug.loaders.checkpoints.optimizers import optimizer_paths

from support import only, problems

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:Detected an existing checkpoint")


def trained(width=6, scale=1.0, steps=12):
    model = torch.nn.Sequential(torch.nn.Linear(5, width), torch.nn.Linear(width, 3))
    model[0].weight.data *= scale
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(4, 5)).square().mean().backward()
        optimizer.step()
    return model, optimizer


def weight_sizes(report):
    """Returns the RMS of the first weight that each optimizer was set against."""
    return [row.update_rms / row.update_ratio for row in report.parameters[::4]]


def sizes_of(*models):
    return pytest.approx([float(model[0].weight.detach().square().mean().sqrt()) for model in models], 1e-5)


def accelerate_save(folder, *parts):
    accelerator = Accelerator(cpu=True)
    accelerator.prepare(*parts)
    accelerator.save_state(folder)
    return folder


def test_accelerates_twin_models_each_get_their_own_optimizer(tmp_path):
    (actor, first), (critic, second) = trained(), trained(scale=3)
    report = tfdebug.optimizer(accelerate_save(tmp_path, actor, critic, first, second))
    assert (problems(report), weight_sizes(report)) == ([], sizes_of(actor, critic))
    assert [row.name for row in report.parameters[::4]] == ["0.weight", "model_1.safetensors/0.weight"]
    assert (report.summary.other_weights, len(optimizer_paths(str(tmp_path)))) == ([], 2)
    assert weight_sizes(tfdebug.optimizer(tmp_path / "optimizer_1.bin")) == sizes_of(critic)
    assert weight_sizes(tfdebug.optimizer(tmp_path, weights=tmp_path)) == sizes_of(actor, critic)
    second.state[critic[1].bias]["exp_avg"][0] = torch.nan
    torch.save(second.state_dict(), tmp_path / "optimizer_1.bin")
    assert only(tfdebug.optimizer(tmp_path), "non-finite", "error").tensors == ["model_1.safetensors/1.bias"]


def test_shapes_outrank_numbers_when_a_frozen_model_comes_first(tmp_path):
    (teacher, _), (student, optimizer) = trained(9), trained()
    report = tfdebug.optimizer(accelerate_save(tmp_path, teacher, student, optimizer))
    assert (problems(report), weight_sizes(report)) == ([], sizes_of(student))


def test_an_optimizer_whose_model_was_not_saved_is_no_misfit(tmp_path):
    (model, first), (_, second) = trained(), trained(9)
    report = tfdebug.optimizer(accelerate_save(tmp_path, model, first, second))
    assert (problems(report), [row.name for row in report.parameters[4:]]) == ([], [None] * 4)
    assert "update-ratio" in [each.check for each in report.skipped]
    only(tfdebug.optimizer(tmp_path / "optimizer_1.bin", weights=tmp_path), "invalid-optimizer-state", "error")


@pytest.mark.parametrize(("epoch", "is_reset"), [(12, False), (8 * 12, False), (2, False), (50, True)])
def test_accelerates_scheduler(tmp_path, epoch, is_reset):
    model, optimizer = trained()
    scheduler = torch.optim.lr_scheduler.ConstantLR(optimizer, 1)
    scheduler.last_epoch = epoch
    report = tfdebug.optimizer(accelerate_save(tmp_path, model, optimizer, scheduler))
    assert (report.summary.scheduler_step, bool(problems(report))) == (epoch, is_reset)


def test_a_model_in_a_folder_of_its_own_as_diffusers_saves_it(tmp_path):
    model, optimizer = trained()
    for name, own in (("unet", model), ("unet_ema", trained(scale=2)[0])):
        (tmp_path / name).mkdir()
        save_file(own.state_dict(), tmp_path / name / "diffusion_pytorch_model.safetensors")
    torch.save(optimizer.state_dict(), tmp_path / "optimizer.bin")
    assert weight_sizes(tfdebug.optimizer(tmp_path)) == sizes_of(model)


@pytest.mark.parametrize("name", ["opt_small.pt", "unet_opt.pth"])
def test_weights_that_are_named_like_state_add_no_optimizer(tmp_path, name):
    model, optimizer = trained()
    torch.save(model.state_dict(), tmp_path / name)
    torch.save(optimizer.state_dict(), tmp_path / "optimizer.pt")
    report = tfdebug.optimizer(tmp_path)
    assert (report.verdict, len(report.parameters)) == ("pass", len(model.state_dict()))


@pytest.mark.parametrize(
    "names",
    [
        ("netG", "netD", "optimizer_G", "optimizer_D"),
        ("netG", "netD", "optimizerG", "optimizerD"),
        ("model", "critic", "optimizer", "critic_optim"),
        ("model", "disc", "optimizer", "disc_opt"),
    ],
)
def test_twin_models_are_told_apart_by_name_in_one_file_or_in_four(tmp_path, names):
    (one, first), (other, second) = trained(), trained(scale=3)
    parts = {name: part.state_dict() for name, part in zip(names, (one, other, first, second), strict=True)}
    torch.save(parts, tmp_path / "all.pt")
    assert weight_sizes(tfdebug.optimizer(tmp_path / "all.pt")) == sizes_of(one, other)
    (folder := tmp_path / "apart").mkdir()
    for name, part in parts.items():
        torch.save(part, folder / f"{name}.pt")
    assert sorted(weight_sizes(tfdebug.optimizer(folder))) == sizes_of(one, other)


def test_twins_that_nothing_tells_apart_get_no_names(tmp_path):
    (one, first), (other, second) = trained(), trained()
    parts = {"a": one.state_dict(), "b": other.state_dict(), "optimizers": [first.state_dict(), second.state_dict()]}
    torch.save(parts, tmp_path / "all.pt")
    assert {row.name for row in tfdebug.optimizer(tmp_path / "all.pt").parameters} == {None}


def test_a_series_of_states_is_not_a_save_with_several(tmp_path):
    for name in ("optimizer.pt", "optimizer_1.pt", "optimizer_200.bin", "optimizer_config.pt"):
        torch.save(trained(steps=1)[1].state_dict(), tmp_path / name)
    assert optimizer_paths(str(tmp_path)) == [str(tmp_path / "optimizer.pt")]


def test_accelerates_sharded_folders(tmp_path):
    models = []
    for number in range(2):
        model, optimizer = trained(scale=number + 1)
        named = {name: optimizer.state[weight] for name, weight in model.named_parameters()}
        state = {"state": named, "param_groups": [optimizer.param_groups[0] | {"params": list(named)}]}
        dcp.save({"model": model.state_dict()}, checkpoint_id=tmp_path / f"pytorch_model_fsdp_{number}")
        dcp.save({"optimizer": state}, checkpoint_id=tmp_path / f"optimizer_{number}")
        models.append(model)
    report = tfdebug.optimizer(tmp_path)
    assert (problems(report), weight_sizes(report)) == ([], sizes_of(*models))


def test_verls_actor_and_critic(tmp_path):
    step, models = tmp_path / "global_step_3", []
    for role, scale in (("actor", 1), ("critic", 3)):
        model, optimizer = trained(scale=scale)
        (step / role).mkdir(parents=True)
        torch.save(model.state_dict(), step / role / "model_world_size_1_rank_0.pt")
        torch.save(optimizer.state_dict(), step / role / "optim_world_size_1_rank_0.pt")
        models.append(model)
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("3")
    for path in (tmp_path, step):
        report = tfdebug.optimizer(path)
        assert (problems(report), [row.update_rms is not None for row in report.parameters]) == ([], [True] * 8)
    assert len(tfdebug.optimizer(step / "critic").parameters) == 4


@pytest.fixture
def megatron(tmp_path):
    """Writes Megatron's layout with torch's own writer. Returns the report, and that on the plain state."""
    model, optimizer = trained()

    def write(change=lambda slot, tensor: tensor, rates=(1e-3, 1e-3), iteration=12):
        tensors = {}
        for name, weight in model.named_parameters():
            tensors[f"decoder.{name}"] = weight.detach().bfloat16()
            slots = {key: optimizer.state[weight][key] for key in ("exp_avg", "exp_avg_sq")}
            for slot, tensor in (slots | {"fp32_param": weight.detach()}).items():
                tensors[f"optimizer.state.{slot}.decoder.{name}"] = change(slot, tensor.clone())
        dcp.save(tensors, checkpoint_id=tmp_path)
        shared = {"betas": (0.9, 0.999), "eps": 1e-8, "bias_correction": True, "step": 12}
        groups = [shared | {"lr": lr, "wd_mult": float(place)} for place, lr in enumerate(rates)]
        if groups:
            common = {"optimizer": {"optimizer": {"param_groups": groups}}, "iteration": iteration}
            torch.save(common, tmp_path / "common.pt")
        return tfdebug.optimizer(tmp_path)

    return write, tfdebug.optimizer(optimizer.state_dict())


def test_megatron(megatron):
    write, plain = megatron
    assert ({row.update_rms for row in write(rates=()).parameters}, problems(write(rates=()))) == ({None}, [])
    report = write()
    assert (problems(report), report.summary.trainer_step, report.parameters[0].name) == ([], 12, "decoder.0.weight")
    assert [row.update_rms for row in report.parameters] == pytest.approx([row.update_rms for row in plain.parameters])
    assert all(row.update_ratio for row in report.parameters)
    assert {row.update_rms for row in write(rates=(1e-3, 1e-2)).parameters} == {None}
    assert problems(write(lambda _, tensor: tensor.reshape(1, -1))) == []


def test_damage_to_megatrons_state(megatron):
    write, _ = megatron
    broken = write(lambda slot, tensor: tensor.fill_(torch.nan) if slot == "fp32_param" else tensor)
    assert "fp32_param" in only(broken, "non-finite", "error").message
    only(write(lambda slot, tensor: -tensor), "invalid-optimizer-state", "error")
    assert only(write(iteration=112), "optimizer-reset", "warning").step == 101
