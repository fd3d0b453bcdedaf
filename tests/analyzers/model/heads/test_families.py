"""Today's families are read without a flag, and each head's figures follow from the live module's own weights."""

import json
from functools import cache

import numpy as np
import pytest
import torch
from live_heads import check_layer, layers_of, tiny_model
from safetensors.numpy import load_file

from tfdebug import TfdebugError, attention, saliency
from tfdebug.analyzers.commands.attention.analyze import largest_logit_scale
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.model.anatomy import Anatomy
from tfdebug.loaders.checkpoints.load import load_checkpoint

from support import normal, only, save

LATENT = {"num_key_value_heads": 4, "head_dim": 4}
SHARED = {"num_hidden_layers": 6, "layer_types": ["sliding_attention", "full_attention"] * 3, "num_kv_shared_layers": 2}
GEMMA_4 = SHARED | {"global_head_dim": 16, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
ROTARY = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 2, 2]}}
MODELS = {
    "gated": ("qwen3_next", {"layer_types": ["linear_attention", "full_attention"]}),
    "latent": ("deepseek_v3", LATENT),
    "latent keys only": ("deepseek_v3", LATENT | {"q_lora_rank": None}),
    "gemma 3n": ("gemma3n_text", SHARED | {"intermediate_size": 32, "activation_sparsity_pattern": [0.0] * 6}),
    "gemma 4": ("gemma4_text", GEMMA_4),
    "phi3": ("phi3", {}),
    "modernbert": ("modernbert", {}),
    "qwen2.5-vl": ("qwen2_5_vl", {"text_config": ROTARY, "vision_config": {"num_heads": 3}}),
    "llava-onevision": ("llava_onevision1_5", {"vision_config": {"num_heads": 3}}),
    "llava": ("llava", {"vision_config": {"num_attention_heads": 3}}),
    "gemma": ("gemma", {}),
    "nemotron": ("nemotron", {"head_dim": 16, "num_key_value_heads": 2}),
    "nomic": ("nomic_bert", {}),
    "neox": ("gpt_neox", {"hidden_size": 64}),
    "bloom": ("bloom", {}),
    "nanochat": ("nanochat", {}),
    "llama4": ("llama4_text", {}),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def build(name):
        family, changes = MODELS[name]
        model, folder = tiny_model(family, **changes), tmp_path_factory.mktemp("model")
        model.save_pretrained(folder)
        return model, folder

    return build


def array(parameter):
    return parameter.detach().double().numpy()


def assert_figures(heads, q, k, v, o, scales=None):
    """Q, K and V are heads × size × inputs, and O is the whole matrix."""
    o = o.reshape(len(o), len(q), -1).transpose(1, 0, 2)
    k, v = (each.repeat(len(q) // len(each), axis=0) for each in (k, v))
    norms = np.array([np.linalg.norm(each, axis=(1, 2)) for each in (q, k, v, o, o @ v)]).T
    assert np.array([[h.q_norm, h.k_norm, h.v_norm, h.o_norm, h.ov_norm] for h in heads]) == pytest.approx(norms, 1e-9)
    assert [h.logit_scale for h in heads] == ([None] * len(q) if scales is None else pytest.approx(scales, 1e-9))


def scales_of(q, k):
    k = k.repeat(len(q) // len(k), axis=0)
    return np.linalg.norm(q.transpose(0, 2, 1) @ k, 2, axis=(1, 2)) / np.sqrt(q.shape[1])


def heads_of(folder, layer):
    report = attention(folder)
    assert (report.findings, report.complete) == ([], True)
    return [head for head in report.heads if head.layer.endswith(layer)]


@pytest.mark.parametrize("name", MODELS)
def test_rows_are_the_heads_of_the_live_model(name, saved):
    model, folder = saved(name)
    layers = layers_of(folder)
    forwards = [lambda: model(input_ids=torch.arange(3, 10)[None])[0]]
    image = torch.from_numpy(normal(1, 3, 32, 32, std=1))
    if hasattr(model, "visual"):
        patches = torch.from_numpy(normal(16, model.visual.patch_embed.proj.weight[0].numel(), std=1))
        forwards.append(lambda: model.visual(patches, torch.tensor([[1, 4, 4]]))[0])
    if hasattr(model, "vision_tower"):
        forwards.append(lambda: model.vision_tower(image)[0])
    assert (bool(layers.known), layers.reasons, layers.inferred) == (True, [], set())
    for layer in layers.known[::-3]:
        assert any(check_layer(model, forward, layer, layers.known) for forward in forwards), layer.name


def test_gated_queries(saved):
    model, folder = saved("gated")
    module = model.layers[1].self_attn
    q, _gate = np.split(array(module.q_proj.weight).reshape(4, 24, -1), 2, axis=1)
    k, v = (array(each.weight).reshape(2, 12, -1) for each in (module.k_proj, module.v_proj))
    assert_figures(heads_of(folder, "self_attn"), q, k, v, array(module.o_proj.weight))
    assert "linear-attention" in [each.check for each in attention(folder).skipped]


@pytest.mark.parametrize("name", ["latent", "latent keys only"])
def test_latent_attention(name, saved):
    model, folder = saved(name)
    block = model.layers[1]
    module, gain = block.self_attn, array(block.input_layernorm.weight)
    q = array((module.q_proj or module.q_b_proj).weight).reshape(4, 12, -1)
    k, v = np.split(array(module.kv_b_proj.weight).reshape(4, 14, 16), [8], axis=1)
    # The module's own keys, for each unit vector of the latent and then of the input.
    latents = np.vstack([np.diag(array(module.kv_a_layernorm.weight)), np.zeros((48, 16))])
    rotary = np.vstack([np.zeros((16, 4)), (array(module.kv_a_proj_with_mqa.weight)[16:] * gain).T])
    keys, _ = module.expand_kv(*(torch.tensor(each).float()[None, None] for each in (latents, rotary)))
    q_gain = gain if module.q_proj else array(module.q_a_layernorm.weight)
    heads = heads_of(folder, "layers.1.self_attn")
    assert [h.logit_scale for h in heads] == pytest.approx(scales_of(q * q_gain, array(keys[0].mT)), 1e-6)
    assert_figures(heads, q, k, v, array(module.o_proj.weight), [h.logit_scale for h in heads])
    checkpoint = load_checkpoint(folder)
    with Pool(1) as pool:
        largest = largest_logit_scale(checkpoint, Anatomy(checkpoint.tensors, checkpoint.components), {}, pool)
    assert largest.scale == max(head.logit_scale for head in attention(folder).heads)


@pytest.mark.parametrize("name", ["gemma 3n", "gemma 4"])
def test_layers_that_borrow_keys_and_values(name, saved):
    model, folder = saved(name)
    for block, lender in enumerate([0, 1, 2, 3, 2, 3]):
        own, other = model.layers[block].self_attn, model.layers[lender].self_attn
        projections = own.q_proj, other.k_proj, other.v_proj or other.k_proj
        q, k, v = (array(each.weight).reshape(-1, own.head_dim, 48) for each in projections)
        assert_figures(heads_of(folder, f"layers.{block}.self_attn"), q, k, v, array(own.o_proj.weight))


def test_gemma_4_with_an_earlier_config_and_unused_keys(saved, tmp_path):
    _, folder = saved("gemma 4")
    config = json.loads((folder / "config.json").read_text()) | GEMMA_4
    del config["per_layer_config"]
    tensors = load_file(folder / "model.safetensors")
    tensors |= {f"layers.4.self_attn.{part}_proj.weight": np.zeros((24, 48), "f4") for part in "kv"}
    assert attention(save(tmp_path, tensors, config=config)).heads == attention(folder).heads


def test_importance_does_not_count_borrowed_rows_twice(saved):
    _, folder = saved("gemma 4")
    report = saliency(folder, gradients=load_file(folder / "model.safetensors"))
    assert {head.layer for head in report.heads} == {"layers.0.self_attn", "layers.2.self_attn"}
    assert "importance-by-head" in [each.check for each in report.skipped]


@pytest.mark.parametrize(
    ("name", "layer", "parts", "heads", "norm"),
    [
        ("phi3", "layers.1.self_attn", ("qkv_proj", "o_proj"), (4, 2), "layers.1.input_layernorm"),
        ("modernbert", "layers.1.attn", ("Wqkv", "Wo"), (4, 4), "layers.1.attn_norm"),
        ("qwen2.5-vl", "visual.blocks.1.attn", ("qkv", "proj"), (3, 3), "visual.blocks.1.norm1"),
    ],
)
def test_the_fused_order_of_a_known_family(name, layer, parts, heads, norm, saved):
    model, folder = saved(name)
    fused, o, gain = (array(model.get_submodule(each).weight) for each in (*(f"{layer}.{p}" for p in parts), norm))
    q, k, v = np.split(fused.reshape(heads[0] + 2 * heads[1], -1, 48), [heads[0], sum(heads)])
    assert_figures(heads_of(folder, layer), q, k, v, o, scales_of(q * gain, k * gain))
    assert "interleaved" in {each.layout for each in attention(folder, qkv_order="interleaved").summary.layers}


def test_the_towers_of_gemma_4(tmp_path):
    audio = {"num_attention_heads": 2, "subsampling_conv_channels": [8, 4], "model_type": "gemma4_audio"}
    vision = {"num_attention_heads": 3, "num_key_value_heads": 3, "head_dim": 8, "position_embedding_size": 8}
    small = {"hidden_size": 48, "num_hidden_layers": 1, "intermediate_size": 8}
    model = tiny_model("gemma4", text_config=GEMMA_4, vision_config=small | vision, audio_config=small | audio)
    model.save_pretrained(tmp_path)
    for layer, count, output in (("vision_tower.encoder.layers.0", 3, "o_proj"), ("audio_tower.layers.0", 2, "post")):
        module = model.get_submodule(f"{layer}.self_attn")
        q, k, v = (array(getattr(module, f"{part}_proj").linear.weight).reshape(count, -1, 48) for part in "qkv")
        scales = scales_of(q, k) if output == "post" else None
        assert_figures(
            heads_of(tmp_path, f"{layer}.self_attn"), q, k, v, array(getattr(module, output).linear.weight), scales
        )


def test_the_towers_of_gemma_3n(tmp_path):
    """The vision tower is timm's, of 1×1 convolutions with one key and value head."""
    shapes = {"query": (24, 10), "key": (8, 10), "value": (6, 10), "output": (10, 18)}
    vision, audio = "vision_tower.timm_model.blocks.2.1.attn", "audio_tower.conformer.0.attention"
    tensors = {f"{vision}.{part}.proj.weight": normal(*shape, 1, 1) for part, shape in shapes.items()}
    parts = "attn.q_proj", "attn.k_proj", "attn.v_proj", "post"
    tensors |= {f"{audio}.{part}.weight": normal(12, 12, seed=seed) for seed, part in enumerate(parts)}
    config = {"vision_config": {"hidden_size": 99}, "audio_config": {"hidden_size": 12, "conf_num_attention_heads": 2}}
    folder = save(tmp_path, tensors, config=config)
    q, k, v, o = (normal(*shape, 1, 1)[..., 0, 0].astype(float) for shape in shapes.values())
    q = q.reshape(3, 8, 10)
    assert_figures(heads_of(folder, vision), q, k[None], v[None], o, scales_of(q, k[None]))
    assert len(heads_of(folder, f"{audio}.attn")) == 2


@pytest.mark.parametrize(
    ("name", "tensor", "row"),
    [("gated", "q_proj", 12), ("gated", "q_proj", 0), ("latent", "q_a_proj", 0), ("latent", "kv_a_proj_with_mqa", -1)],
)
def test_nan_is_found_in_rows_of_no_head_too(name, tensor, row, saved, tmp_path):
    _, folder = saved(name)
    tensors = load_file(folder / "model.safetensors")
    tensors[key := f"layers.1.self_attn.{tensor}.weight"][row, 0] = np.nan
    report = attention(save(tmp_path, tensors, config=json.loads((folder / "config.json").read_text())))
    assert only(report, "non-finite", "error").tensors == [key]


@pytest.mark.parametrize(("family", "words"), [("codegen", "fused in shards"), ("diffllama", "differential")])
def test_heads_that_are_laid_out_otherwise_are_refused(family, words, tmp_path):
    tiny_model(family).save_pretrained(tmp_path)
    with pytest.raises(TfdebugError, match=words):
        attention(tmp_path, qkv_order="contiguous")
