"""transformers, diffusers and PEFT load what `export` writes, wherever the trainer put each file."""

import shutil
import tarfile

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from written import assert_loads_as, assert_same_bits, config_in, edit_json, store, tiny_llama, weights_in

import tfdebug

from support import FIXTURES

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

TOKENS = {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
ENCODER = TOKENS | {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
DECODER = ENCODER | {"num_key_value_heads": 2, "head_dim": 8}
BOTH = TOKENS | {"d_model": 16, "decoder_start_token_id": 1}
BOTH |= {f"{side}coder_{key}": 2 for side in ("en", "de") for key in ("layers", "attention_heads", "ffn_dim")}
CLASSES = {
    "LlamaForCausalLM": DECODER | {"tie_word_embeddings": True},
    "Qwen2ForCausalLM": DECODER | {"tie_word_embeddings": False},
    "Gemma3ForCausalLM": DECODER,
    "GPT2LMHeadModel": TOKENS | {"n_embd": 16, "n_layer": 1, "n_head": 2},
    "BertForMaskedLM": ENCODER,
    "RobertaForMaskedLM": ENCODER,
    "T5ForConditionalGeneration": TOKENS | {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2},
    "BartForConditionalGeneration": BOTH,
    "WhisperForConditionalGeneration": BOTH,
    "MarianMTModel": BOTH,
}


def as_bin(state, folder):
    torch.save(state, folder / "pytorch_model.bin")


def as_fsdp(state, folder):
    dcp.save({"model": state}, checkpoint_id=folder / "pytorch_model_fsdp_0")


def export(source, tmp_path, **options):
    assert tfdebug.export(source, tmp_path / "out", **options).written
    return tmp_path / "out"


def names_in(folder):
    return {path.name for path in folder.iterdir()}


@pytest.fixture
def save(tmp_path):
    """A Trainer's save with a config and a tokenizer, and the weights that each test stores in it."""
    folder = tmp_path / "run/checkpoint-5"
    weights = tiny_llama(folder, tie_word_embeddings=True)
    (folder / "model.safetensors").unlink()
    for name in ("tokenizer.json", "trainer_state.json"):
        (folder / name).write_text("{}")
    return folder, weights | {"lm_head.weight": weights["model.embed_tokens.weight"]}


WHOLE = {"model.safetensors", "config.json", "generation_config.json", "tokenizer.json"}


@pytest.mark.parametrize("write", [as_bin, as_fsdp])
@pytest.mark.parametrize("name", CLASSES)
def test_tied_weights_are_stored_as_transformers_stores_them(name, write, tmp_path):
    kind, source = getattr(transformers, name), tmp_path / "source"
    model = kind(kind.config_class(**CLASSES[name]))
    model.save_pretrained(source)
    theirs = {key: tensor.clone() for key, tensor in weights_in(source).items()}
    (source / "model.safetensors").unlink()
    write(model.state_dict(), source)
    ours = weights_in(export(source, tmp_path))
    assert_same_bits({key: ours[key] for key in ours.keys() - set(model._keys_to_ignore_on_save or ())}, theirs)
    loaded, info = kind.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(info.values())
    assert_same_bits(loaded.state_dict(), model.state_dict())


@pytest.mark.parametrize("is_equal", [True, False])
def test_a_config_without_a_class_still_ties_an_equal_head(is_equal, save, tmp_path):
    folder, weights = save
    edit_json(folder, architectures=None)
    as_fsdp(weights if is_equal else weights | {"lm_head.weight": -weights["lm_head.weight"]}, folder)
    assert ("lm_head.weight" not in weights_in(export(folder, tmp_path))) == is_equal


@pytest.mark.parametrize("within", ["", "pytorch_model_fsdp_0"])
@pytest.mark.parametrize(
    "moved", [[], ["tokenizer.json"], ["tokenizer.json", "config.json", "generation_config.json"]], ids=len
)
def test_the_config_and_tokenizer_come_from_the_save_or_else_from_its_run(within, moved, save, tmp_path):
    folder, weights = save
    as_fsdp(weights, folder)
    for name in moved:
        shutil.move(folder / name, folder.parent)
    assert names_in(export(folder / within, tmp_path)) == WHOLE
    assert_loads_as(tmp_path / "out", weights)


def test_a_saves_own_tokenizer_is_not_mixed_with_its_runs(save, tmp_path):
    folder, weights = save
    as_bin(weights, folder)
    (folder.parent / "vocab.txt").write_text("other")
    assert names_in(export(folder, tmp_path)) == WHOLE


@pytest.mark.parametrize("within", ["", "global_step3"])
def test_a_zero_save_takes_the_trainers_files(within, save, tmp_path, monkeypatch):
    shutil.copytree(FIXTURES / "deepspeed/stage3", save[0], dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    report = tfdebug.export(f"run/checkpoint-5/{within}", "out")
    assert (names_in(tmp_path / "out"), report.left_behind) == (WHOLE, ["latest", "trainer_state.json"])


def test_an_archive_of_a_save(save, tmp_path):
    folder, weights = save
    as_fsdp(weights, folder)
    with tarfile.open(tmp_path / "save.tar.gz", "w:gz") as archive:
        archive.add(folder, folder.name)
    assert names_in(export(tmp_path / "save.tar.gz", tmp_path)) == WHOLE
    assert_loads_as(tmp_path / "out", weights)


def test_an_ema_copy(save, tmp_path):
    folder, weights = save
    averaged = {name: tensor / 2 for name, tensor in weights.items()}
    torch.save({"model": weights, "ema": averaged}, folder / "last.pt")
    assert_loads_as(export(folder / "last.pt", tmp_path, key="ema"), averaged)


@pytest.mark.parametrize("as_linear", [True, False])
def test_dequantized_conv1d_weights_have_their_inputs_first(as_linear, tmp_path):
    """bitsandbytes, GPTQ and AWQ all store GPT-2's layers as Linear ones."""
    source, model = (
        tmp_path / "source",
        transformers.GPT2LMHeadModel(transformers.GPT2Config(**CLASSES["GPT2LMHeadModel"])),
    )
    model.save_pretrained(source)
    wanted = {name: tensor.clone() for name, tensor in weights_in(source).items()}
    stored = dict(wanted)
    for name in (name for name in stored.copy() if ".c_" in name and name.endswith("weight")):
        codes = (64 * wanted[name]).to(torch.float8_e4m3fn)
        stored |= {name: codes.T.contiguous() if as_linear else codes, f"{name}_scale": torch.tensor(1 / 64)}
        wanted[name] = codes.float() / 64
    store(source, stored)
    edit_json(source, quantization_config={"quant_method": "fp8"})
    assert_loads_as(export(source, tmp_path, dequantize=True), wanted)


def test_shards_of_pickles(tmp_path):
    source = shutil.copytree(FIXTURES / "torch/sharded", tmp_path / "source")
    shutil.copy(FIXTURES / "safetensors/sharded/config.json", source)
    assert_loads_as(export(source, tmp_path, max_shard_size="50KB"), weights_in(FIXTURES / "safetensors/sharded"))


@pytest.mark.parametrize("role", ["actor", "critic"])
def test_verls_models(role, tmp_path):
    target = export(FIXTURES / "rank_files/verl/global_step_20" / role, tmp_path)
    _, info = getattr(transformers, *config_in(target)["architectures"]).from_pretrained(
        target, output_loading_info=True
    )
    assert not any(info.values())


@pytest.mark.filterwarnings("ignore")  # those of diffusers' imports
@pytest.mark.parametrize("variant", [None, "fp16"])
def test_a_pipeline(variant, tmp_path):
    from diffusers import DiffusionPipeline

    source = FIXTURES / "safetensors/pipeline"
    ours = DiffusionPipeline.from_pretrained(export(source, tmp_path, variant=variant))
    theirs = DiffusionPipeline.from_pretrained(source, variant=variant)
    for part in ("unet", "vqvae"):
        assert_same_bits(getattr(ours, part).state_dict(), getattr(theirs, part).state_dict())


def test_an_adapter_in_a_pickle(tmp_path):
    from peft import PeftModel

    original, source = FIXTURES / "safetensors/adapter", tmp_path / "source"
    shutil.copytree(original, source, ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(weights_in(original), source / "adapter_model.bin")
    ours, theirs = (
        PeftModel.from_pretrained(transformers.LlamaForCausalLM.from_pretrained(FIXTURES / "safetensors/sharded"), each)
        for each in (export(source, tmp_path, max_shard_size="1KB"), original)
    )
    assert_same_bits(ours.state_dict(), theirs.state_dict())
