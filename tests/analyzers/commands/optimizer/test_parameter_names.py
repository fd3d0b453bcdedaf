import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from tfdebug.analyzers.commands.optimizer.parameter_names import infer_names
from tfdebug.analyzers.model.anatomy import Anatomy
from tfdebug.loaders.checkpoints.load import load_checkpoint

from support import normal, save


def test_a_head_that_keeps_its_adapters_name_has_a_place_in_the_order(tmp_path):
    names = [f"model.layers.0.self_attn.{layer}_proj.lora_{factor}.default.weight" for layer in "qk" for factor in "AB"]
    names.append("score.modules_to_save.default.weight")
    save(tmp_path / "model.safetensors", {name: normal(4, 4) for name in names})
    weights = load_checkpoint(str(tmp_path / "model.safetensors"))
    (found,) = infer_names([[(4, 4)] * len(names)], weights, Anatomy(weights.tensors))
    assert [tensor.name for tensor in found] == names


def saved_names(folder, model, save=None):
    """Returns the names that are inferred for the Trainer's two groups, and the true ones."""
    save(folder) if save else model.save_pretrained(folder)
    trained = [(name, weight) for name, weight in model.named_parameters() if weight.requires_grad]
    groups = [[each for each in trained if (each[1].ndim == 1) == is_vector] for is_vector in (False, True)]
    weights = load_checkpoint(str(folder))
    shapes = [[tuple(weight.shape) for _, weight in group] for group in groups]
    found = infer_names(shapes, weights, Anatomy(weights.tensors, weights.components))
    return [t and t.name for group in found for t in group], [name for group in groups for name, _ in group]


def tiny(model_type, **more):
    sizes = {"hidden_size": 16, "num_hidden_layers": 11, "num_attention_heads": 2, "vocab_size": 50}
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **sizes | more))


@pytest.mark.parametrize("model_type", ["opt", "gpt_neox", "bloom", "gptj", "xglm", "falcon"])
def test_the_order_of_a_family_comes_from_its_config(tmp_path, model_type):
    found, truth = saved_names(tmp_path, tiny(model_type))
    assert [name.replace("embed_out", "lm_head") for name in found] == [
        n.replace("embed_out", "lm_head") for n in truth
    ]


def test_experts_that_are_saved_one_by_one_leave_the_rest_named(tmp_path):
    model = tiny("mixtral", intermediate_size=24, num_key_value_heads=2, num_local_experts=3, num_hidden_layers=2)
    found, truth = saved_names(tmp_path, model)
    assert found == [None if ".experts." in name else name.replace(".mlp.", ".block_sparse_moe.") for name in truth]


@pytest.mark.parametrize("model_type", ["llama", "xglm", "opt"])
def test_an_adapter_has_the_order_of_its_base(tmp_path, model_type):
    base = tiny(model_type, num_hidden_layers=2)
    base.name_or_path = "runs/base" if model_type == "llama" else f"org/{model_type.upper()}-tiny"
    model = get_peft_model(base, LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))
    found, truth = saved_names(
        tmp_path, model, lambda folder: model.save_pretrained(folder, save_embedding_layers=False)
    )
    assert found == [name.replace(".default", "") for name in truth]


@pytest.mark.parametrize("suffix", ["safetensors", "bin"])
def test_a_scripts_own_blocks_are_named_where_a_shape_has_one_job(tmp_path, suffix):
    def block():
        layers = {"widen": nn.Linear(4, 9), "narrow": nn.Linear(9, 5), "second": nn.LayerNorm(6)}
        return nn.ModuleDict(layers | {"first": nn.BatchNorm1d(6)})

    model = nn.ModuleDict({"blocks": nn.ModuleList(block() for _ in range(11))})
    write = save_file if suffix == "safetensors" else torch.save
    stored = dict(sorted(model.state_dict().items()))
    found, truth = saved_names(tmp_path, model, lambda folder: write(stored, folder / f"model.{suffix}"))
    assert found == [None if "second" in name or "first" in name else name for name in truth]
