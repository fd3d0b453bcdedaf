import numpy as np
import pytest

import tfdebug
from tfdebug.analyzers.model.anatomy import Anatomy
from tfdebug.loaders.checkpoints.load import load_checkpoint
from tfdebug.loaders.io.natural_order import natural_key

from support import decoder, normal, save


def anatomy_of(source):
    checkpoint = load_checkpoint(source, None)
    return Anatomy(checkpoint.tensors, checkpoint.components)


def patterns_of(*names):
    return [group.pattern for group in anatomy_of({name: normal(4, 4) for name in names}).groups]


def roles_of(source):
    return {tensor.name: tensor.role for tensor in tfdebug.inspect(source).tensors}


@pytest.mark.parametrize(
    ("name", "value", "role"),
    [
        ("attn.q_proj.weight", normal(8, 8), "matrix"),
        ("dense/kernel:0", normal(8, 8), "matrix"),
        ("patch_embed.proj.weight", normal(8, 3, 2, 2), "matrix"),
        ("zork.blip", normal(8, 8), "matrix"),
        ("wpe.weight", normal(16, 8), "embedding"),
        ("lm_head.weight", normal(16, 8), "head"),
        ("ln_f.weight", normal(8), "norm-gain"),
        ("LayerNorm.gamma", normal(8), "norm-gain"),
        ("attn.c_attn.bias", normal(8), "bias"),
        ("cls_token", normal(1, 1, 8), "vector"),
        ("q.lora_A.weight", normal(2, 8), "adapter-a"),
        ("q.lora_up.weight", normal(8, 2), "adapter-b"),
        ("embed.lora_embedding_A", normal(2, 8), "adapter-b"),
        ("bn.running_mean", normal(8), "running-mean"),
        ("bn/moving_variance:0", normal(8), "running-variance"),
        ("bn.num_batches_tracked", np.array(7), "index"),
        ("position_ids", np.arange(8.0), "index"),
        ("attn.bias", np.tri(8, dtype=np.float32)[None, None], "mask"),
        ("rotary.inv_freq", normal(8), "constant"),
        ("logit_scale", np.array(4.6), "constant"),
        ("q.qweight", np.ones((8, 8), np.int32), "quantized"),
        ("q.weight_scale", normal(8, 1), "scale"),
    ],
)
def test_role(name, value, role):
    assert roles_of({name: value}) == {name: role}


def test_blocks_are_peers_in_depth_order():
    anatomy = anatomy_of(decoder(layers=12))
    group = anatomy.group_of(anatomy.index_of["model.layers.10.mlp.up_proj.weight"])
    assert (group.pattern, group.stack) == ("model.layers.*.mlp.up_proj.weight", "model.layers.*")
    assert [anatomy.block_of(index) for index in group.members] == list(range(12))
    assert anatomy.block_of(anatomy.index_of["model.norm.weight"]) is None


def test_a_number_within_a_name_tells_parts_apart():
    names = [f"h.{block}.{part}.weight" for block in range(3) for part in ("fc1", "fc2", "mlp.0", "mlp.2")]
    assert patterns_of(*names) == ["h.*.fc1.weight", "h.*.fc2.weight", "h.*.mlp.0.weight", "h.*.mlp.2.weight"]


def test_a_number_that_repeats_is_a_block_in_any_style():
    assert patterns_of(*(f"stage{block}/kernel" for block in range(4))) == ["stage*/kernel"]


def test_experts_are_numbered_within_their_block():
    anatomy = anatomy_of({f"h.{b}.experts.{e}.w1.weight": normal(4, 4) for b in range(2) for e in range(3)})
    (group,) = anatomy.groups
    assert anatomy.numbers[-1] == (1, 2)
    assert anatomy.family_size(group, (1,)) == 3


def test_an_unnamed_vocabulary_is_known_by_its_shape():
    assert roles_of({"zork.weight": normal(400, 8)}) == {"zork.weight": "embedding"}


def test_a_tall_table_far_from_the_configured_size_is_no_vocabulary(tmp_path):
    assert anatomy_of(save(tmp_path, {"zork.weight": normal(400, 8)}, config={"vocab_size": 5000})).token_tables == []


def test_natural_order():
    assert sorted(["h.10", "h.2"], key=natural_key) == ["h.2", "h.10"]


@pytest.mark.parametrize("stem", ["arr_", "tensor_", "dense/Variable_"])
def test_tensors_that_are_only_numbered_are_no_peers(stem):
    names = [f"{stem}{number}" for number in range(6)]
    assert patterns_of(*names) == names
    assert patterns_of(*(f"layer_{number}.{stem}0" for number in range(6))) == [f"layer_*.{stem}0"]
