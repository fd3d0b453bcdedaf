import numpy as np
import pytest

import tfdebug

from support import decoder, normal, only, problems, save

UP = "model.layers.{}.mlp.up_proj.weight"
TABLE = "model.embed_tokens.weight"

CONFIG = {
    "architectures": ["ZorkForCausalLM"],
    "hidden_size": 64,
    "intermediate_size": 256,
    "num_hidden_layers": 6,
    "max_position_embeddings": 128,
    "vocab_size": 1200,
}


@pytest.fixture
def judge(tmp_path):
    return lambda tensors, **config: tfdebug.inspect(save(tmp_path, tensors, config=CONFIG | config))


def without(tensors, *parts):
    return {name: value for name, value in tensors.items() if not any(part in name for part in parts)}


def mixture(experts=4):
    names = [f"model.layers.{b}.experts.{e}.w{w}.weight" for b in range(6) for e in range(experts) for w in (1, 2)]
    return decoder() | {name: normal(32, 64, seed=seed) for seed, name in enumerate(names)}


def cnn(depths=(2, 2, 4)):
    tensors = {}
    for stage, blocks in enumerate(depths):
        for block, part in np.ndindex(blocks, 2):
            stem, width = f"stages.{stage}.layers.{block}.conv{part}", 12 << stage
            tensors[f"{stem}.weight"] = normal(width, 5, 3, 3, seed=len(tensors))
            tensors[f"{stem}.bias"] = normal(width, seed=len(tensors))
    return tensors


@pytest.mark.parametrize("size", [0, 1])
@pytest.mark.parametrize("block", [0, 3])
def test_a_placeholder(judge, size, block):
    tensors = decoder() | {UP.format(block): normal(size)}
    assert only(judge(tensors), "empty-tensor", "error").tensors == [UP.format(block)]


@pytest.mark.parametrize("size", [0, 1])
def test_a_model_of_placeholders_is_one_finding(judge, size):
    only(
        judge({name: normal(size) if value.ndim > 1 else value for name, value in decoder().items()}),
        "empty-tensor",
        "error",
    )


def test_a_flat_embedding_gives_the_world_size(judge):
    assert "world size of 4" in only(judge(decoder() | {TABLE: normal(19200)}), "shape-mismatch", "error").message


@pytest.mark.parametrize(
    ("name", "shape"),
    [(UP.format(0), (128, 64)), (UP.format(3), (4096,)), (UP.format(5), (64, 256)), ("model.norm.weight", (32,))],
)
def test_a_wrong_shape(judge, name, shape):
    assert only(judge(decoder() | {name: normal(*shape)}), "shape-mismatch", "error").tensors == [name]


def test_a_flat_matrix_that_is_not_called_a_weight(judge):
    decays = {f"model.layers.{i}.mixer.zork": normal(*((256,) if i == 5 else (64, 16)), seed=i) for i in range(6)}
    only(judge(decoder() | decays), "shape-mismatch", "error")


def test_a_convolution_with_fewer_rows_than_its_bias():
    tensors, name = cnn(), "stages.2.layers.1.conv0.weight"
    assert problems(tfdebug.inspect(tensors)) == []
    tensors[name] = tensors[name][:24]
    assert only(tfdebug.inspect(tensors), "shape-mismatch", "error").tensors == [name]


def test_a_block_whose_heads_were_removed(judge):
    tensors = decoder() | {"model.layers.2.self_attn.o_proj.weight": normal(64, 32)}
    tensors |= {f"model.layers.2.self_attn.{part}_proj.weight": normal(32, 64, seed=ord(part)) for part in "qkv"}
    assert problems(judge(tensors)) == []


def test_a_config_for_another_width(judge):
    only(judge(decoder(), hidden_size=96), "shape-mismatch", "error")


@pytest.mark.parametrize("block", [0, 3, 5])
def test_a_dropped_matrix_or_block(judge, block):
    name = UP.format(block)
    assert only(judge(without(decoder(), name)), "missing-tensor", "warning").tensors == [name]
    assert name in only(judge(without(decoder(), f"layers.{block}.")), "missing-tensor", "error").tensors


def test_a_table_in_the_first_block_hides_no_gap(judge):
    tensors = decoder() | {"model.layers.0.self_attn.relative_attention_bias.weight": normal(32, 4)}
    assert problems(judge(tensors)) == []
    only(judge(without(tensors, UP.format(0))), "missing-tensor", "warning")


def test_what_every_block_lacks(judge):
    only(judge(without(decoder(), "mlp")), "missing-tensor", "error")


def test_a_hybrid_stack(judge):
    tensors = without(decoder(), "1.self_attn", "4.self_attn")
    tensors |= {f"model.layers.{block}.mixer.in_proj.weight": normal(128, 64, seed=block) for block in (1, 4)}
    assert problems(judge(tensors)) == []


def test_a_head_is_needed_only_if_untied(judge):
    assert problems(judge(decoder())) == problems(judge(decoder(), tie_word_embeddings=True)) == []
    assert only(judge(decoder(), tie_word_embeddings=False), "missing-tensor", "error").tensors == ["lm_head.weight"]


def test_experts(judge):
    assert problems(judge(mixture(), num_experts=4)) == []
    only(judge(mixture(), num_experts=8), "missing-tensor", "error")
    only(judge(without(mixture(), "layers.0.experts.0.w2"), num_experts=4), "missing-tensor", "warning")


def test_experts_in_one_tensor(judge):
    tensors = decoder() | {f"model.layers.{i}.experts.up_proj": normal(4, 64, 32, seed=i) for i in range(6)}
    assert problems(judge(tensors, num_experts=4)) == []
    assert len(only(judge(tensors, num_experts=8), "missing-tensor", "error").tensors) == 6


def test_a_stage_that_lacks_a_block(tmp_path):
    config = {"depths": [2, 2, 4]}
    assert problems(tfdebug.inspect(save(tmp_path, cnn(), config=config))) == []
    finding = only(tfdebug.inspect(save(tmp_path, cnn((2, 2, 3)), config=config)), "missing-tensor", "error")
    assert "stages.2.layers.3.conv0.weight" in finding.tensors


def test_one_tower_does_not_stand_in_for_another(judge):
    vision = {name.replace("model", "vision"): value for name, value in decoder(seed=1).items() if "layers" in name}
    config = {"vision_config": {"num_hidden_layers": 6, "hidden_size": 64}}
    assert problems(judge(decoder() | vision, **config)) == []
    only(judge(decoder(layers=5) | vision, **config), "missing-tensor", "error")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("model.", "_orig_mod.model."),
        ("model.", "module.model."),
        ("model.", "model.model."),
        ("mlp.", "mlp._orig_mod."),
    ],
)
def test_a_wrapper_is_one_finding(judge, old, new):
    tensors = {name.replace(old, new): value for name, value in decoder().items()}
    assert only(tfdebug.inspect(tensors), "wrapper-prefix", "warning").evidence["collides"] is False
    # An architecture that is not known may have a `model` within its `model`.
    only(judge(tensors), "wrapper-prefix", "warning" if new == "model.model." else "error")


def test_a_rename_that_would_collide():
    tensors = {"fc.bias": normal(8), "_orig_mod.fc.bias": normal(8)}
    assert only(tfdebug.inspect(tensors), "wrapper-prefix", "warning").evidence["collides"] is True


def test_an_unmerged_peft_model(judge):
    tensors = {name.replace("q_proj.", "q_proj.base_layer."): value for name, value in decoder().items()}
    assert "merge_and_unload" in only(judge(tensors), "wrapper-prefix", "error").advice
