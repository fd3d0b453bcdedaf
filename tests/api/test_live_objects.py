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


def with_lora(model, **settings):
    config = peft.LoraConfig(r=4, lora_alpha=8, init_lora_weights=False, **settings)
    return peft.get_peft_model(copy.deepcopy(model), config)


def merged(model):
    return copy.deepcopy(model).merge_and_unload()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"use_rslora": True, "alpha_pattern": {"v_proj": 2}},
        {"use_dora": True, "modules_to_save": ["norm"]},
        {"target_modules": ["embed_tokens", "q_proj"]},
    ],
)
def test_a_live_adapter_brings_its_config(settings):
    base = llama()
    model = with_lora(base, **settings)
    report = tfdebug.compare(base, merged(model), adapter=nn.DataParallel(model))
    assert (report.verdict, "assumed" in report.summary.headline) == ("pass", False)
    model.save_pretrained("adapter")
    live, saved = (tfdebug.spectrum(each).updates for each in (model, "adapter"))
    assert [row.frobenius_norm for row in live] == pytest.approx([row.frobenius_norm for row in saved])
    assert "The adapter fits" in tfdebug.inspect(model, base=base).summary.headline


def test_a_merge_at_half_strength_fails_against_the_live_adapter():
    base = llama()
    model = with_lora(base)
    weak = copy.deepcopy(model)
    for layer in weak.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.scale_layer(0.5)
    finding = tfdebug.compare(base, weak.merge_and_unload(), adapter=model).findings[0]
    assert (finding.rule, finding.severity) == ("merge-mismatch", "error")
    assert finding.evidence["applied"] == pytest.approx(0.5)


def test_a_whole_peft_model_states_its_alpha():
    model = with_lora(llama(), rank_pattern={"v_proj": 2})
    assert "adapter-scale" not in [finding.rule for finding in tfdebug.inspect(model).findings]


def test_only_the_active_adapter_counts():
    base = llama()
    model = with_lora(base)
    model.add_adapter("second", peft.LoraConfig(r=2, lora_alpha=6, init_lora_weights=False))
    for name in ("default", "second"):
        model.set_adapter(name)
        assert tfdebug.compare(base, merged(model), adapter=model).verdict == "pass"
    model.base_model.set_adapter(["default", "second"])
    with pytest.raises(tfdebug.TfdebugError, match="2 active adapters"):
        tfdebug.spectrum(model)
    with pytest.raises(tfdebug.TfdebugError, match="no longer holds its adapter"):
        tfdebug.compare(base, model.merge_and_unload(), adapter=model)


def test_an_injected_adapter_brings_its_config():
    model = peft.inject_adapter_in_model(peft.LoraConfig(r=4, lora_alpha=8, init_lora_weights=False), llama())
    layer = model.model.layers[0].self_attn.q_proj
    norm = float(layer.get_delta_weight("default").detach().norm())
    assert tfdebug.spectrum(model).updates[0].frobenius_norm == pytest.approx(norm, rel=1e-4)


def test_a_bare_state_dict_says_that_alpha_is_assumed():
    base = llama()
    model = with_lora(base)
    state = peft.get_peft_model_state_dict(model)
    report = tfdebug.compare(base, merged(model), adapter=state)
    for text in (report.summary.headline, report.findings[0].advice, tfdebug.spectrum(state).skipped[0].reason):
        assert "alpha was assumed to equal the rank" in text


def test_a_tied_bias_of_zeros_is_a_tie():
    model = transformers.BertForMaskedLM(transformers.BertConfig(**SIZES, num_hidden_layers=1))
    model.save_pretrained("saved")
    for sides in (("saved", model), (model, "saved")):
        assert tfdebug.compare(*sides, expect_equal=True).verdict == "pass"


def test_only_shared_storage_ties_a_small_tensor():
    model = nn.Linear(2, 2)
    saved = copy.deepcopy(model)
    model.alias = model.bias
    assert tfdebug.compare(saved, model, expect_equal=True).verdict == "pass"
    model.alias = nn.Parameter(model.bias.detach().clone())
    report = tfdebug.compare(saved, model, expect_equal=True)
    assert (report.verdict, report.summary.headline) == (
        "fail",
        "The 2 shared tensors are identical, but 1 is only in B.",
    )


def stepped(model):
    optimizer = torch.optim.AdamW(backward(model).parameters(), lr=1e-4)
    optimizer.step()
    return optimizer


@pytest.mark.parametrize(("is_frozen", "value"), [(False, torch.nan), (False, torch.inf), (True, torch.nan)])
def test_broken_weights_fail_beside_a_sound_optimizer(is_frozen, value):
    model = llama()
    model.lm_head.requires_grad_(not is_frozen)
    optimizer = stepped(model)
    model.lm_head.weight.data[0, 0] = value
    assert only(tfdebug.optimizer(optimizer, weights=model), "non-finite", "error").tensors == ["lm_head.weight"]


def test_a_fresh_optimizer_is_not_advised_for_broken_weights():
    model = llama()
    model.lm_head.weight.data[0, 0] = torch.nan
    optimizer = stepped(model)
    assert all("would not help" in each.advice for each in tfdebug.optimizer(optimizer, weights=model).findings)
    assert "If the weights are finite" in tfdebug.optimizer(optimizer).findings[0].advice


def test_frozen_parameters_are_not_counted():
    model = with_lora(llama())
    optimizer = stepped(model)
    assert len(tfdebug.optimizer(optimizer).parameters) == 16
    for source in (optimizer, optimizer.state_dict()):
        assert "for 16 parameters" in tfdebug.optimizer(source, weights=model).summary.headline
    assert "median update-to-weight ratio" in tfdebug.optimizer(optimizer, weights=model).summary.headline


def test_hints_for_live_objects_are_in_python():
    model = llama()
    with pytest.raises(tfdebug.TfdebugError, match=r"^the optimizer has no state yet.*optimizer\.step\(\)"):
        tfdebug.optimizer(torch.optim.AdamW(model.parameters()))
    assert any("weights=model" in each.reason for each in tfdebug.optimizer(stepped(model)).skipped)
    (reason,) = tfdebug.inspect(model, load=True).unread
    assert reason.startswith("load= did not check the model: it needs a saved folder")


def test_the_layers_of_a_sequential_have_no_stack():
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(4)))
    model(torch.ones(8)).sum().backward()
    model[0].zero_grad(set_to_none=False)
    report = tfdebug.gradients(model)
    assert only(report, "no-gradient", "warning").message == "No gradient reaches block 0."
    assert "Gradient RMS\n" in str(report)
