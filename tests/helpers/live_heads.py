"""Builds tiny models of transformers, and holds the heads that tfdebug finds against what those compute.

Every weight has a value of its own, so a head's rows are found in the live model whatever saving renamed or fused.
"""

import numpy as np
import torch
import transformers
from torch.overrides import TorchFunctionMode

from tfdebug.analyzers.common.qkv_order import locate_heads
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.analyzers.core.options import HeadOptions
from tfdebug.analyzers.model.anatomy import Anatomy
from tfdebug.loaders.checkpoints.load import load_checkpoint
from tfdebug.loaders.tensors.reader import Reader

_SIZES = {
    48: "hidden_size d_model n_embd embed_dim dim emb_dim out_hidden_size embedding_size output_proj_dims",
    32: "intermediate_size ffn_dim d_ff encoder_ffn_dim decoder_ffn_dim moe_intermediate_size hidden_dim image_size "
    "shared_expert_intermediate_size ffn_hidden_size projection_dim intermediate_size_mlp expert_ffn_hidden_size",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads num_experts "
    "num_local_experts n_routed_experts rotary_dim hidden_size_per_layer_input laurel_rank qk_rope_head_dim",
    2: "num_hidden_layers n_layer n_layers num_layers depth encoder_layers decoder_layers num_decoder_layers "
    "num_key_value_heads num_experts_per_tok linear_num_key_heads linear_num_value_heads",
    12: "head_dim d_kv qk_head_dim",
    8: "qk_nope_head_dim patch_size linear_key_head_dim linear_value_head_dim",
    6: "v_head_dim",
    20: "q_lora_rank",
    16: "kv_lora_rank",
    1: "n_group topk_group",
    64: "vocab_size vocab_size_per_layer_input",
}
_SIZE_OF = {key: size for size, keys in _SIZES.items() for key in keys.split()}
_DERIVED = ("layer_types", "mlp_layer_types", "no_rope_layers", "moe_layers", "per_layer_config", "kv_sharing_modes")


def _shrunk(settings):
    small = {}
    for key, value in settings.items():
        if isinstance(value, dict) and "model_type" in value:
            small[key] = _shrunk(value)
        elif type(value) is int and key in _SIZE_OF:
            small[key] = _SIZE_OF[key]
        elif type(value) is int and key.endswith(("token_id", "token_index")):
            small[key] = value % 3 + 61
        elif key not in _DERIVED:
            small[key] = value
    return small


def _merged(settings, changes):
    inner = {
        key: _merged(settings[key], new) for key, new in changes.items() if new and isinstance(settings.get(key), dict)
    }
    return settings | changes | inner


def tiny_model(family, **changes):
    """Returns a family's base model with two narrow blocks, random gains and no biases."""
    default = transformers.AutoConfig.for_model(family)
    config = type(default).from_dict(_merged(_shrunk(default.to_dict()), changes))
    with torch.device("meta"):
        assert transformers.AutoModel.from_config(config).num_parameters() < 10**7
    model = transformers.AutoModel.from_config(config, attn_implementation="eager", dtype=torch.float32).eval()
    rng = np.random.default_rng(0)
    values = rng.permutation(np.unique(rng.normal(0, 0.1, 2 * model.num_parameters()).astype(np.float32)))
    for name, parameter in model.named_parameters():
        own, values = np.split(values, [parameter.numel()])
        own = torch.from_numpy(own).reshape(parameter.shape)
        parameter.data = own if parameter.ndim > 1 else own * 0 if "bias" in name else own + 1
    return model


def layers_of(source, **options):
    checkpoint = load_checkpoint(source)
    with Pool(1) as pool:
        anatomy = Anatomy(checkpoint.tensors, checkpoint.components)
        return locate_heads(checkpoint, anatomy, HeadOptions(**options), pool, with_shared_rows=True)


class _Logits(TorchFunctionMode):
    """Keeps what each softmax is given."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if getattr(function, "__name__", "") == "softmax" and arguments[0].ndim > 2:
            logits = arguments[0].detach().double().clamp(min=-1e3)
            self.seen.append(torch.where(logits > -1e3, logits - logits[..., :1], 0))  # a row's offset has no effect
        return function(*arguments, **(keywords or {}))


def _values_of(projection, heads):
    with Reader() as reader:
        whole = reader.values(projection.tensor, 0, projection.tensor.count).reshape(projection.tensor.shape)
    return torch.tensor(whole.take(projection.lines[list(heads)].ravel(), projection.axis)).float().ravel()


def _run(model, forward, factor=1, *values):
    """Returns the logits of each softmax and the output, with these weights multiplied by `factor`."""
    original = {parameter: parameter.data for parameter in model.parameters() if values and parameter.numel() < 10**5}
    for parameter, data in original.items():
        parameter.data = torch.where(torch.isin(data, torch.cat(values)), data * factor, data)
    with torch.no_grad(), _Logits() as logits:
        output = forward()
    for parameter, data in original.items():
        parameter.data = data
    return logits.seen, output


def check_layer(model, forward, layer, all_layers):
    """Asserts that a layer's rows are its heads, by changing their signs. False if `forward` does not reach it."""
    plain, output = _run(model, forward)
    last = layer.heads - 1
    flipped, _ = _run(model, forward, -1, _values_of(layer.q, [last]))
    place = next((at for at, each in enumerate(plain) if not torch.equal(each, flipped[at])), None)
    if place is None:
        return False

    def changed(logits):
        differs = (logits[place] - plain[place]).abs() > 1e-5
        by_head = differs.reshape(-1, differs.shape[-3], differs[..., 0, :, :].shape[-2:].numel())
        return by_head.any(2).any(0).nonzero().ravel().tolist(), by_head.shape[1]

    assert changed(flipped) == ([last], layer.heads), "Q"
    group = layer.kv_of[last]
    users = np.flatnonzero(layer.kv_of == group)
    sharers = [each for each in all_layers if each.k.tensor.name == layer.k.tensor.name]
    keys, values = _values_of(layer.k, [group]), _values_of(layer.v, [group])
    queries, outputs = ([_values_of(getattr(each, part), users) for each in sharers] for part in "qo")
    if layer is sharers[0]:
        assert changed(_run(model, forward, -1, keys)[0])[0] == users.tolist(), "K"
    # Signs cancel in pairs. In latent attention, a part of the key belongs to all heads.
    pairs = [[values, *outputs], *([] if layer.latent else [[keys, *queries]])]
    for pair in [pairs[0] + pairs[1]] if torch.equal(keys, values) else pairs:
        assert torch.allclose(_run(model, forward, -1, *pair)[1], output, atol=1e-4), "signs do not cancel"
    if not layer.normalises_qk:
        doubled, _ = _run(model, forward, 2, _values_of(layer.q, [last]))
        growth, expected = doubled[place] - plain[place], (plain[place] - flipped[place]) / 2
        assert torch.allclose(growth, expected, rtol=0.05, atol=0.02 * expected.abs().max()), "Q is normalised"
    if layer.gain and not layer.normalises_qk:
        _check_gain(model, forward, layer)
    return True


def _check_gain(model, forward, layer):
    """Asserts that what Q is multiplied with is a normalised vector times the gain."""
    with Reader() as reader:
        gain = torch.tensor(reader.values(layer.gain, 0, layer.gain.count)).float()
    first, seen = _values_of(layer.q, [0])[0], []
    owner = next(each for each in model.modules() if any((p == first).any() for p in each.parameters(recurse=False)))
    with owner.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        _run(model, forward)
    assert all(abs((each / gain).square().mean(-1).median() - 1) < 0.005 for each in seen), "the gain does not feed Q"
