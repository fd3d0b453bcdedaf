import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import tfdebug

from support import normal, note, only, problems, save

CONFIG = {"peft_type": "LORA", "r": 8, "lora_alpha": 16, "target_modules": ["q_proj"], "task_type": "CAUSAL_LM"}


def lora(stack="base_model.model.layers", *, zero=(), ranks=(8,) * 4):
    tensors = {}
    for block, rank in enumerate(ranks):
        tensors[f"{stack}.{block}.q_proj.lora_A.weight"] = normal(rank, 64, seed=block)
        tensors[f"{stack}.{block}.q_proj.lora_B.weight"] = normal(
            64, rank, std=0 if block in zero else 0.002, seed=block
        )
    return tensors


@pytest.fixture
def judge(tmp_path):
    def inspect(tensors, **config):
        save(tmp_path / "adapter_model.safetensors", tensors, adapter_config=CONFIG | config)
        return tfdebug.inspect(tmp_path)

    return inspect


@pytest.mark.parametrize("zero", [(), (3,)], ids=["trained", "last-block-unused"])
def test_a_live_adapter(judge, zero):
    assert problems(judge(lora(zero=zero))) == []


@pytest.mark.parametrize(
    "tensors",
    [{}, lora(zero=range(4)), lora("unet") | lora("text", zero=range(4)), dict(list(lora().items())[1:])],
    ids=["empty", "zero", "one-component-zero", "lone-factor"],
)
def test_a_dead_adapter(judge, tensors):
    only(judge(tensors), "dead-adapter", "error")


def test_a_dead_component_in_underscored_names():
    tensors = {}
    for block in range(4):
        for part, std in (("te_layers", 0), ("unet_blocks", 0.01)):
            stem = f"lora_{part}_{block}_to_q"
            tensors |= {f"{stem}.lora_down.weight": normal(4, 64), f"{stem}.lora_up.weight": normal(64, 4, std=std)}
            tensors[f"{stem}.alpha"] = np.array(4.0)
    assert "lora_te_layers_*" in only(tfdebug.inspect(tensors), "dead-adapter", "error").message


def test_a_target_without_factors(judge):
    finding = only(judge(lora(), target_modules=["q_proj", "v_proj"]), "dead-adapter", "warning")
    assert finding.evidence["targets"] == ["v_proj"]


def test_a_target_that_is_saved_whole(judge):
    head = {"base_model.model.pre_classifier.weight": normal(64, 64)}
    assert problems(judge(lora() | head, target_modules=["q_proj", "pre_classifier"])) == []


def test_a_classifier_needs_its_head(judge):
    config = {"task_type": "SEQ_CLS", "modules_to_save": ["classifier", "score", "pre_classifier"]}
    assert problems(judge(lora() | {"base_model.model.score.weight": normal(2, 64)}, **config)) == []
    only(judge(lora(), **config), "missing-tensor", "error")


def test_a_module_that_was_to_be_saved(judge):
    assert problems(judge(lora(), modules_to_save=["score"])) == []
    assert only(judge(lora(), modules_to_save=["lm_head"]), "missing-tensor", "error").tensors == ["lm_head"]


def test_an_unstored_alpha_matters_with_mixed_ranks():
    assert note(tfdebug.inspect(lora()), "adapter-scale")
    assert only(tfdebug.inspect(lora(ranks=(4, 8))), "adapter-scale", "warning").evidence["ranks"] == [4, 8]


def test_ranks_follow_the_config_unless_training_chose_them(judge):
    only(judge(lora(), r=16), "adapter-scale", "warning")
    assert problems(judge(lora(ranks=(12, 0, 3, 3)), peft_type="ADALORA", init_r=12)) == []


def test_an_alpha_of_zero_in_the_config(judge):
    assert len(only(judge(lora(), lora_alpha=0), "dead-adapter", "error").tensors) == 8
    finding = only(judge(lora(), alpha_pattern={r"layers\.(1|2)\.q_proj": 0}), "dead-adapter", "error")
    assert finding.evidence == {"source": "alpha_pattern in the config", "modules": 2}
    assert problems(judge(lora(), lora_alpha=0, alpha_pattern={"q_proj": 8})) == []


@pytest.mark.parametrize(
    ("metadata", "tensor", "is_dead"),
    [
        ({}, 0.0, True),
        ({"ss_network_alpha": "0"}, 8.0, False),
        ({"ss_network_alpha": "0.0"}, None, True),
        ({"lora_adapter_metadata": json.dumps({"unet.lora_alpha": 0})}, None, True),
        ({"lora_adapter_metadata": json.dumps({"lora_alpha": 0})}, None, True),
        ({"lora_adapter_metadata": json.dumps({"unet.lora_alpha": 8, "text_encoder.lora_alpha": 0})}, None, False),
        ({"lora_adapter_metadata": "[", "lora_alpha": "many"}, None, False),
    ],
)
def test_an_alpha_of_zero_in_the_file(tmp_path, metadata, tensor, is_dead):
    alphas = {} if tensor is None else {f"unet.{block}.q_proj.alpha": np.array(tensor) for block in range(4)}
    save_file(lora("unet") | alphas, tmp_path / "style.safetensors", metadata)
    assert problems(tfdebug.inspect(tmp_path / "style.safetensors")) == [("dead-adapter", "error")] * is_dead


@pytest.mark.parametrize(("scale", "expected"), [(20.0, []), (0, ["dead-adapter"])])
def test_mlx_states_a_scale_and_transposes_its_factors(tmp_path, scale, expected):
    factors = {"layers.0.up_proj.lora_a": normal(64, 8), "layers.0.up_proj.lora_b": normal(8, 256)}
    save(tmp_path / "adapters.safetensors", factors, adapter_config={"lora_parameters": {"rank": 8, "scale": scale}})
    assert [finding.rule for finding in tfdebug.inspect(tmp_path).findings] == expected
