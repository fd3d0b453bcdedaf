"""Reads back what `export` and `fix` wrote, with the libraries that will load it."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file


def weights_in(folder):
    return {name: t for file in sorted(folder.glob("*.safetensors")) for name, t in load_file(file).items()}


def assert_same_bits(got, wanted):
    assert got.keys() == wanted.keys()
    for name, tensor in wanted.items():
        assert (got[name].dtype, got[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(*(each.reshape(-1).contiguous().view(torch.uint8) for each in (got[name], tensor))), name


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def tiny_llama(folder, seed=0, shard="1GB", **settings):
    """Saves a model of three blocks, and returns its stored tensors."""
    sizes = {"vocab_size": 128, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "tie_word_embeddings": False}
    torch.manual_seed(seed)
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes | settings)).save_pretrained(
        folder, max_shard_size=shard
    )
    return {name: tensor.clone() for name, tensor in weights_in(folder).items()}


def store(folder, tensors):
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def config_in(folder, name="config.json"):
    return json.loads((folder / name).read_text())


def edit_json(folder, name="config.json", **values):
    (folder / name).write_text(json.dumps(config_in(folder, name) | values))


def assert_loads_as(folder, tensors):
    """Asserts that transformers takes every stored tensor, makes up none, and ends with these values."""
    model, info = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values()), info
    assert_same_bits({name: model.state_dict()[name] for name in tensors}, tensors)
