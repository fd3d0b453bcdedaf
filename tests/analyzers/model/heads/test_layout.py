"""Holds the slices against what live modules do when one head's slice is changed."""

import json
import pickle

import gguf
import numpy as np
import pytest
import torch
import transformers
from live_heads import layers_of

from tfdebug import TfdebugError, attention
from tfdebug.analyzers.commands.attention.head_weights import MeasureHeads

from support import normal, save

SMALL = {"hidden_size": 24, "num_attention_heads": 4, "num_hidden_layers": 1, "vocab_size": 30}
FAMILIES = {
    "llama": ({"num_key_value_heads": 2, "head_dim": 8, "intermediate_size": 16}, None),
    "bert": ({"intermediate_size": 16}, None),
    "gpt2": ({}, None),
    "gpt_neox": ({"intermediate_size": 16, "rotary_pct": 1}, "interleaved"),
    "falcon": ({"new_decoder_architecture": True, "num_kv_heads": 2}, "interleaved"),
    "gpt_bigcode": ({"multi_query": True}, None),
    "phi3": ({"num_key_value_heads": 2, "intermediate_size": 16, "pad_token_id": 0}, "contiguous"),
    "t5": ({"d_kv": 5, "d_ff": 16, "num_decoder_layers": 1}, None),
    "bart": ({"decoder_attention_heads": 3, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}, None),
}


def run_without(model, forward, projection=None, heads=()):
    original = {name: value.clone() for name, value in model.state_dict().items()}
    if projection:
        lines = torch.tensor(projection.lines[list(heads)].ravel())
        model.state_dict()[projection.tensor.name].index_fill_(projection.axis, lines, 0)
    with torch.no_grad():
        result = forward()
    model.load_state_dict(original)
    return result


def check_slices(model, layer, forward):
    """`forward` gives the output and the layer's maps."""
    output, maps = run_without(model, forward)

    def changed(projection, head):
        return (run_without(model, forward, projection, [head])[1] != maps).flatten(2).any(2).any(0).tolist()

    last = len(layer.k.starts) - 1
    users = layer.kv_of == last
    assert changed(layer.q, 1) == [head == 1 for head in range(maps.shape[1])]
    assert changed(layer.k, last) == users.tolist()
    assert not any(changed(layer.v, last))
    without_values = run_without(model, forward, layer.v, [last])[0]
    assert torch.allclose(without_values, run_without(model, forward, layer.o, np.flatnonzero(users))[0], atol=1e-6)
    assert not torch.allclose(without_values, output, atol=1e-6)


@pytest.mark.parametrize("family", FAMILIES)
def test_slices_are_the_heads_of_the_live_model(family, tmp_path):
    extra, order = FAMILIES[family]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SMALL, **extra)
    model = transformers.AutoModel.from_config(config, attn_implementation="eager").eval()
    tensors = {name: value.numpy() for name, value in model.state_dict().items()}
    found = layers_of(save(tmp_path, tensors, config=json.loads(config.to_json_string())), qkv_order=order)
    assert not found.unknown
    assert len(found.known) == (3 if config.is_encoder_decoder else 1)
    ids = torch.arange(3, 9)[None]
    inputs = {"input_ids": ids} | ({"decoder_input_ids": ids[:, :4]} if config.is_encoder_decoder else {})
    for layer in found.known:
        kind = "attentions"
        if config.is_encoder_decoder:
            is_cross = layer.name.endswith(("EncDecAttention", "encoder_attn"))
            kind = f"{'cross' if is_cross else layer.name.split('.')[0]}_attentions"

        def forward(kind=kind):
            result = model(**inputs, output_attentions=True)
            return result.last_hidden_state, result[kind][0]

        check_slices(model, layer, forward)


@pytest.mark.parametrize("other_width", [24, 10])
def test_slices_of_multihead_attention(other_width):
    torch.manual_seed(0)
    module = torch.nn.MultiheadAttention(24, 4, kdim=other_width, vdim=other_width, batch_first=True)
    (layer,) = layers_of(module.state_dict(), heads=4).known
    queries, keys = torch.randn(1, 5, 24), torch.randn(1, 7, other_width)
    check_slices(module, layer, lambda: module(queries, keys, keys, average_attn_weights=False))
    assert pickle.loads(pickle.dumps(MeasureHeads(layer))).layer.heads == 4


def fused(order, spread=0.5, layers=4, heads=8, size=8, width=64):
    """Each of Q, K and V favours its own inputs, as after training."""
    rng, tensors = np.random.default_rng(0), {}
    for layer in range(layers):
        parts = rng.normal(size=(3, heads, size, width)) * np.exp(rng.normal(0, spread, (3, 1, 1, width)))
        tensors[f"h.{layer}.attn.qkv.weight"] = order(parts).reshape(-1, width)
        tensors[f"h.{layer}.attn.proj.weight"] = rng.normal(size=(width, width))
    return tensors


@pytest.mark.parametrize(("name", "order"), [("contiguous", lambda p: p), ("interleaved", lambda p: p.swapaxes(0, 1))])
def test_trained_values_show_the_fused_order(name, order):
    report = attention(fused(order), heads=8)
    assert {(layer.layout, layer.layout_is_inferred) for layer in report.summary.layers} == {(name, True)}


@pytest.mark.parametrize(
    "tensors",
    [
        fused(lambda parts: parts, spread=0),
        fused(lambda parts: parts, layers=1),
        fused(lambda parts: parts[[0, 2, 1]].reshape(3, 4, -1).swapaxes(0, 1)),
    ],
    ids=["untrained", "too few heads", "in shards"],
)
def test_an_order_that_does_not_show_is_asked_for(tensors):
    with pytest.raises(TfdebugError, match="qkv_order="):
        attention(tensors, heads=8)
    assert not attention(tensors, heads=8, qkv_order="interleaved").summary.layers[0].layout_is_inferred


def separate(prefix, width=24):
    return {f"{prefix}.attn.{part}_proj.weight": normal(width, width, seed=ord(part)) for part in "qkvo"}


def test_each_tower_and_stage_has_its_own_head_count(tmp_path):
    config = {
        "text_config": {"hidden_size": 24, "num_attention_heads": 2},
        "vision_config": {"depths": [1, 1], "num_heads": [3, 6]},
        "audio_config": {},
    }
    names = ("audio.0", "language_model.0", "visual.0", "visual.1")
    tensors = {name: value for prefix in names for name, value in separate(prefix).items()}
    report = attention(save(tmp_path, tensors, config=config))
    assert [layer.heads for layer in report.summary.layers] == [2, 3, 6]
    assert (report.verdict, report.exit_code) == ("incomplete", 2)
    assert "audio.0.attn" in report.skipped[0].reason


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({}, "heads="),
        ({"hidden_size": 48, "num_heads": 4}, "heads="),
        ({"num_heads": 5}, "do not fit 5 heads"),
        ({"num_heads": 4, "head_dim": 3}, "do not fit"),
        ({"num_heads": 4, "num_key_value_heads": 2}, "do not fit"),
    ],
)
def test_a_head_count_that_is_missing_or_does_not_fit_is_refused(config, words, tmp_path):
    with pytest.raises(TfdebugError, match=words):
        attention(save(tmp_path, separate("h.0"), config=config))


def test_kernels_with_an_axis_of_heads_need_no_config():
    tensors = {f"mha/{name}/kernel": normal(12, 3, 5, seed=len(name)) for name in ("query", "key", "value")}
    tensors["mha/attention_output/kernel"] = output = normal(3, 5, 12)
    heads = attention(tensors).heads
    assert [h.k_norm for h in heads] == pytest.approx(np.linalg.norm(tensors["mha/key/kernel"], axis=(0, 2)))
    assert [h.o_norm for h in heads] == pytest.approx(np.linalg.norm(output, axis=(1, 2)))


def test_latent_attention_under_unknown_names_is_unread():
    tensors = {f"h.0.self_attn.{part}_proj.weight": normal(8, 8) for part in ("q_a", "q_b", "kv_a", "kv_b", "o")}
    with pytest.raises(TfdebugError, match=r"h\.0\.self_attn cannot be told"):
        attention(tensors, heads=2)


@pytest.mark.parametrize(
    ("norms", "config", "is_folded"),
    [
        (["h.0.ln_1", "ln_f"], {}, True),
        (["h.0.ln_1"], {}, False),
        (["h.0.self_attn_layer_norm"], {}, False),
        (["h.0.input_layernorm"], {"query_pre_attn_scalar": 6}, False),
    ],
)
def test_a_gain_is_folded_in_only_if_it_plainly_feeds_the_layer(norms, config, is_folded, tmp_path):
    tensors = separate("h.0") | {f"{name}.weight": normal(24) for name in norms}
    assert bool(attention(save(tmp_path, tensors, config=config), heads=4).summary.layers[0].gain) == is_folded


def test_a_gguf_file_gives_its_own_head_count(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "llama")
    writer.add_head_count(4)
    for part, rows in {"q": 24, "k": 12, "v": 12, "output": 24}.items():
        writer.add_tensor(f"blk.0.attn_{part}.weight", normal(rows, 24))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    heads = attention(tmp_path / "model.gguf").heads
    assert [h.v_norm for h in heads] == pytest.approx(np.linalg.norm(normal(12, 24).reshape(2, -1), axis=1).repeat(2))
