"""Modules and optimizers as the arguments of the functions."""

import copy

import peft
import pytest
import torch
import transformers
from torch import nn

import tfdebug

from support import only, problems

SIZES = {"vocab_size": 128, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}


def llama(**settings):
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, num_hidden_layers=4, **settings))


def backward(model):
    tokens = torch.arange(64).view(2, 32)
    model(tokens, labels=tokens).loss.backward()
    return model


def names(report):
    return [row.name for row in report.tensors]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("is_tied", [False, True])
def test_a_model_is_judged_as_its_saved_folder_is(dtype, is_tied):
    model = llama(tie_word_embeddings=is_tied).to(dtype)
    model.save_pretrained("saved")
    report = tfdebug.inspect(model)
    assert (report.verdict, report.inputs) == ("pass", ["<LlamaForCausalLM>"])
    assert tfdebug.architecture(model).summary.parameters == model.num_parameters()
    same = tfdebug.compare("saved", model, expect_equal=True)
    assert (same.verdict, same.settings) == ("pass", [])


def test_the_config_is_held_against_the_weights():
    model = llama()
    model.config.intermediate_size = 48
    only(tfdebug.inspect(model), "config-mismatch", "error")


def test_a_config_that_names_another_class_is_no_false_alarm():
    model = llama(architectures=["LlamaForCausalLM"])
    assert tfdebug.inspect(model.model).verdict == "pass"


def test_wrappers_leave_the_names_alone():
    model = llama()
    expected = names(tfdebug.inspect(model))
    model.model.layers[1] = torch.compile(model.model.layers[1], backend="eager")
    report = tfdebug.inspect(nn.DataParallel(torch.compile(model, backend="eager")))
    assert (report.verdict, names(report), report.inputs) == ("pass", expected, ["<LlamaForCausalLM>"])


def test_a_submodule_that_is_called_module_keeps_its_name():
    assert names(tfdebug.inspect(nn.ModuleDict({"module": nn.Linear(4, 4, bias=False)}))) == ["module.weight"]


def test_a_peft_model_is_judged_whole_and_is_not_exported_unmerged():
    model = peft.get_peft_model(llama(), peft.LoraConfig(init_lora_weights=False))
    assert tfdebug.inspect(model).verdict == tfdebug.gradients(backward(model)).verdict == "pass"
    with pytest.raises(tfdebug.TfdebugError, match="merge_and_unload"):
        tfdebug.export(model, "out")
    model.get_submodule("model.model.layers.0.self_attn.q_proj").weight.data[0, 0] = torch.nan
    assert only(tfdebug.inspect(model), "non-finite", "error").tensors == ["model.layers.0.self_attn.q_proj.weight"]


def test_a_module_without_values_is_incomplete():
    model = llama().to("meta")
    assert tfdebug.inspect(model).verdict == tfdebug.inspect(nn.LazyLinear(4)).verdict == "incomplete"
    assert tfdebug.architecture(model).verdict == "pass"


def test_a_loaded_training_checkpoint_gives_its_model():
    model = nn.Linear(4, 4)
    for held in (model, model.state_dict()):
        assert sorted(names(tfdebug.inspect({"model": held, "epoch": 3}))) == ["bias", "weight"]


@pytest.mark.parametrize("command", ["architecture", "spectrum", "attention", "memory", "saliency"])
def test_the_deeper_commands_take_a_module(command):
    model = backward(llama())
    report = getattr(tfdebug, command)(model, **({"gradients": model} if command == "saliency" else {}))
    assert (report.exit_code, report.complete) == (0, True)


@pytest.mark.parametrize("command", ["export", "fix"])
def test_a_module_is_written_with_its_config(command):
    model = llama(tie_word_embeddings=True)
    assert getattr(tfdebug, command)(model, "out").written
    assert all(map(torch.equal, type(model).from_pretrained("out").parameters(), model.parameters()))


def test_gradients_are_a_modules_grad():
    model = backward(llama(tie_word_embeddings=True))
    report = tfdebug.gradients(model)
    norm = torch.cat([each.grad.flatten() for each in model.parameters()]).double().norm()
    assert (report.verdict, report.summary.global_norm) == ("pass", pytest.approx(float(norm)))
    assert all(row.weight_ratio for row in report.tensors)
    assert tfdebug.GradientFlowVisualizer().analyze_flow(model).summary.global_norm == report.summary.global_norm


def test_a_frozen_block_is_no_fault_and_one_without_gradients_is():
    model = llama()
    model.model.layers[0].requires_grad_(False)
    assert problems(tfdebug.gradients(backward(model))) == []
    model.model.layers[1].zero_grad()
    assert "model.layers.1.mlp.up_proj.weight" in only(tfdebug.gradients(model), "no-gradient", "warning").tensors


def test_a_module_without_gradients_says_when_to_call():
    with pytest.raises(tfdebug.TfdebugError, match=r"after loss\.backward\(\)"):
        tfdebug.gradients(nn.Linear(2, 2))


def test_an_optimizer_takes_its_names_from_the_model_in_any_order():
    model = backward(llama())
    optimizer = torch.optim.AdamW(list(model.parameters())[::-1], lr=1e-4)
    optimizer.step()
    before = copy.deepcopy(optimizer.state_dict()["param_groups"])
    report = tfdebug.optimizer(optimizer, weights=nn.DataParallel(model))
    assert [row.name for row in report.parameters] == [name for name, _ in model.named_parameters()][::-1]
    assert all(row.update_ratio for row in report.parameters)
    assert tfdebug.optimizer(optimizer).summary.step == 1
    assert optimizer.state_dict()["param_groups"] == before


def test_the_weight_analyzer_takes_a_module():
    model, analyzer = backward(llama()), tfdebug.WeightAnalyzer()
    assert analyzer.analyze_weight_distribution(model).report.verdict == "pass"
    assert analyzer.detect_gradient_explosion(model, 0.0).explosion_ratio == 1


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_torchscript_module_is_taken():
    assert names(tfdebug.inspect(torch.jit.script(nn.Linear(4, 4, bias=False)))) == ["weight"]
