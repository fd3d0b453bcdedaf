"""`inspect --load`. All but the tests of a lost worker share one subprocess."""

import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file
from servers import serve_web

import tfdebug
from tfdebug.analyzers.model.renames import guess_renames
from tfdebug.loaders import extras
from tfdebug.loaders.checkpoints.dry_run import load as dry_run
from tfdebug.loaders.io import isolation_worker

from support import COMMAND, FIXTURES, cli, decoder, normal, save

LLAMA, SHARDED, ADAPTER, PIPELINE = (FIXTURES / "safetensors" / n for n in ("merged", "sharded", "adapter", "pipeline"))
CONFIG = json.loads((LLAMA / "config.json").read_text())
WIDTH = CONFIG["hidden_size"]
OUTPUTS = [f"model.layers.{block}.self_attn.o_proj.weight" for block in range(4)]


@pytest.fixture
def weights():
    return load_file(LLAMA / "model.safetensors")


@pytest.fixture
def load(tmp_path):
    def inspect(tensors, **config):
        return tfdebug.inspect(save(tmp_path, tensors, config=CONFIG | config), load=True)

    return inspect


def faults(report):
    return [(f.evidence["cause"], f.severity) for f in report.findings if f.rule == "will-not-load"]


def fault(report, cause, severity="error"):
    assert faults(report) == [(cause, severity)], [f.message for f in report.findings]
    return next(f for f in report.findings if f.rule == "will-not-load")


def assert_not_checked(report, reason):
    assert (report.verdict, report.exit_code, faults(report)) == ("incomplete", 2, [])
    assert reason in report.unread[0]
    assert "was not checked" in report.summary.headline


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    "path", [LLAMA, LLAMA / "model.safetensors", SHARDED, SHARDED / "model.safetensors.index.json", PIPELINE]
)
def test_what_a_library_saved_loads(path):
    report = tfdebug.inspect(path, load=True)
    assert (report.verdict, faults(report), report.policy.load) == ("pass", [], True)
    assert "It loads in" in report.summary.headline


def test_a_model_at_a_url():
    with serve_web(LLAMA.parent) as web:
        assert "It loads in" in tfdebug.inspect(f"{web.url}/{LLAMA.name}", load=True).summary.headline


def test_missing_weights(load, weights):
    report = load({name: value for name, value in weights.items() if name not in OUTPUTS})
    assert fault(report, "missing").tensors == OUTPUTS
    assert "It loads" not in report.summary.headline


def test_a_block_that_the_config_leaves_out(load, weights):
    finding = fault(load(weights, num_hidden_layers=3), "unexpected")
    assert set(finding.tensors) == {name for name in weights if ".3." in name}


def test_a_block_of_a_multi_token_head_is_spare(load, weights):
    config = {"num_hidden_layers": 3, "num_nextn_predict_layers": 1}
    fault(load(weights, **config), "unexpected")
    fault(load(weights | {"model.layers.3.eh_proj.weight": normal(WIDTH, 2 * WIDTH)}, **config), "optional", "info")


def test_another_size(load, weights):
    size = CONFIG["intermediate_size"]
    finding = fault(load(weights, intermediate_size=3 * size), "mismatched")
    assert (finding.evidence["stored"], finding.evidence["expected"]) == ([WIDTH, size], [WIDTH, 3 * size])
    assert "intermediate_size" in finding.advice


@pytest.mark.parametrize(
    ("renames", "expected"),
    [
        ({"o_proj": "wo", "q_proj": "wq"}, {("wo", "o_proj", 4), ("wq", "q_proj", 4)}),
        ({"model.layers": "_orig_mod.model.layers"}, {("_orig_mod", "", 36)}),
    ],
)
def test_renames_are_one_finding(load, weights, renames, expected):
    for old, new in renames.items():
        weights = {name.replace(old, new): value for name, value in weights.items()}
    assert {tuple(each.values()) for each in fault(load(weights), "renamed").evidence["renames"]} == expected


def test_a_config_that_the_library_refuses(load, weights):
    assert "no-such-activation" in fault(load(weights, hidden_act="no-such-activation"), "refused").message
    assert "model_type lama" in fault(load(weights, model_type="lama"), "refused").message


def test_a_spare_task_head_is_a_warning(load, weights):
    fault(load(weights | {"score.weight": normal(2, WIDTH)}), "unexpected", "warning")


def test_a_missing_expert(load, weights):
    tensors = {name: value for name, value in weights.items() if ".mlp." not in name}
    for block in range(4):
        layer = f"model.layers.{block}.block_sparse_moe"
        tensors[f"{layer}.gate.weight"] = normal(2, WIDTH, seed=block)
        shapes = {"w1": (8, WIDTH), "w2": (WIDTH, 8), "w3": (8, WIDTH)}
        tensors |= {f"{layer}.experts.{n}.{w}.weight": normal(*shapes[w]) for n in range(2) for w in shapes}
    mixtral = {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"]}
    mixtral |= {"num_local_experts": 2, "intermediate_size": 8}
    assert faults(load(tensors, **mixtral)) == []
    del tensors["model.layers.1.block_sparse_moe.experts.1.w3.weight"]
    assert fault(load(tensors, **mixtral), "unconverted").tensors == ["model.layers.1.mlp.experts.gate_up_proj"]


def test_experts_are_not_renamed_to_a_dense_layer():
    stored = {"layers.1.mlp.experts.down_proj": None, "net.layers.1.norm.weight": None}
    wanted = {"layers.1.mlp.down_proj.weight": (8, 4), "layers.1.norm.weight": (8,)}
    assert [(each.old, each.new) for each in guess_renames(stored, wanted)] == [("net", "")]


def bert(folder, architecture, tensors, prefix="bert."):
    base = {f"embeddings.{kind}_embeddings.weight": normal(8, 8) for kind in ("word", "position", "token_type")}
    base |= {"embeddings.LayerNorm.gamma": normal(8), "embeddings.LayerNorm.beta": normal(8)}
    sizes = ("vocab_size", "hidden_size", "max_position_embeddings", "type_vocab_size", "num_labels")
    config = dict.fromkeys(sizes, 8) | {"num_hidden_layers": 0, "num_attention_heads": 1}
    config |= {"model_type": "bert", "architectures": [architecture]}
    save(folder, {prefix + name: value for name, value in base.items()} | tensors, config=config)
    return tfdebug.inspect(folder, load=True)


def dense(name):
    return {f"{name}.weight": normal(8, 8), f"{name}.bias": normal(8)}


@pytest.mark.parametrize("architecture", ["BertForMaskedLM", "BertForPreTraining"])
def test_a_pretraining_head_may_be_wholly_missing(tmp_path, architecture):
    fault(bert(tmp_path, architecture, dense("pooler.dense"), prefix=""), "optional", "info")
    assert ("missing", "warning") in faults(bert(tmp_path, architecture, {}))
    assert ("missing", "error") in faults(bert(tmp_path, architecture, dense("cls.predictions.transform.dense")))


def test_only_an_embedder_may_lack_any_head(tmp_path, load, weights):
    headless = {name: value for name, value in weights.items() if name != "lm_head.weight"}
    base = {name.removeprefix("model."): value for name, value in headless.items()}
    fault(load(base, tie_word_embeddings=False), "missing")
    (tmp_path / "modules.json").write_text("[]")
    fault(load(base, tie_word_embeddings=False), "optional", "info")
    fault(load(headless, tie_word_embeddings=False), "missing")


def test_the_auto_classes_go_by_the_model_type(load, weights):
    assert "build Gemma2ForCausalLM" in fault(load(weights, model_type="gemma2"), "other class").message
    fault(load(weights, model_type="mistral"), "other class", "warning")
    assert "no equivalent of LlamaForCausalLM" in fault(load(weights, model_type="vit"), "refused").message


@pytest.mark.parametrize("part", ["vqvae", "scheduler"])
def test_a_pipeline_needs_each_part_that_it_names(tmp_path, part):
    copy = shutil.copytree(PIPELINE, tmp_path / "copy")
    shutil.rmtree(copy / part)
    assert f"{part}/" in fault(tfdebug.inspect(copy, load=True), "refused").message
    edit_json(copy / "model_index.json", **{part: [None, None]})
    assert faults(tfdebug.inspect(copy, load=True)) == []


def test_gptq_may_give_each_layer_a_bias(load, weights):
    layers = [name.removesuffix("weight") for name in OUTPUTS]
    for layer in layers:
        del weights[f"{layer}weight"]
        weights[f"{layer}qweight"] = np.random.default_rng(0).integers(2**31, size=(WIDTH // 8, WIDTH), dtype=np.int32)
        weights[f"{layer}qzeros"] = np.full((1, WIDTH // 8), 0x77777777, np.int32)
        weights[f"{layer}scales"] = np.full((1, WIDTH), 0.01, np.float16)
    settings = {"quant_method": "gptq", "bits": 4, "group_size": WIDTH}
    biases = {f"{layer}bias": np.zeros(WIDTH, np.float16) for layer in layers}
    assert fault(load(weights | biases, quantization_config=settings), "optional", "info").tensors == list(biases)
    biases.popitem()
    fault(load(weights | biases, quantization_config=settings), "unexpected")


@pytest.mark.parametrize(
    ("architecture", "head", "expected"),
    [
        ("BertModel", "cls.predictions.transform.dense", [("optional", "info")]),
        ("BertForSequenceClassification", "classifier", [("missing", "warning")]),
    ],
)
def test_a_pooler_matters_only_to_a_classifier(tmp_path, architecture, head, expected):
    assert faults(bert(tmp_path, architecture, dense(head))) == expected


def test_a_fault_in_one_part_of_a_pipeline(tmp_path):
    file = shutil.copytree(PIPELINE, tmp_path / "copy") / "unet/diffusion_pytorch_model.safetensors"
    save(file, {name: value for name, value in load_file(file).items() if name != "conv_out.bias"})
    assert fault(tfdebug.inspect(tmp_path / "copy", load=True), "missing").tensors == ["unet/conv_out.bias"]


def test_the_variant_is_what_is_loaded(tmp_path, weights):
    save(tmp_path, weights, config=CONFIG)
    save(tmp_path / "model.fp16.safetensors", {n: v.astype(np.float16) for n, v in weights.items() if n != OUTPUTS[0]})
    assert faults(tfdebug.inspect(tmp_path, load=True)) == []
    fault(tfdebug.inspect(tmp_path, load=True, variant="fp16"), "missing")


def test_files_that_the_library_would_not_find(tmp_path, weights):
    save(tmp_path / "named/final.safetensors", weights, config=CONFIG)
    assert "final.safetensors" in fault(tfdebug.inspect(tmp_path / "named", load=True), "refused").message
    (shutil.copytree(SHARDED, tmp_path / "shards") / "model.safetensors.index.json").unlink()
    fault(tfdebug.inspect(tmp_path / "shards", load=True), "refused")


def test_quantized_weights_are_offered_as_they_decode(load, weights):
    for name in OUTPUTS:
        weights[f"{name}_scale"] = np.full((WIDTH, 1), 0.001, np.float32)
        weights[name] = np.rint(weights[name] / 0.001).clip(-127, 127).astype(np.int8)
    scheme = {"weights": {"num_bits": 8, "type": "int", "strategy": "channel", "symmetric": True}}
    settings = {"quant_method": "compressed-tensors", "format": "int-quantized", "config_groups": {"all": scheme}}
    report = load(weights, quantization_config=settings)
    assert faults(report) == []
    assert any(each.check == "will-not-load" and "quantizer" in each.reason for each in report.skipped)
    assert fault(load(weights), "unexpected").tensors == [f"{name}_scale" for name in OUTPUTS]


def test_a_repositorys_code_is_never_run(tmp_path, load, weights):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    own = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    assert_not_checked(load(weights, architectures=["OwnForCausalLM"], model_type="own", **own), "own code")
    assert_not_checked(load(weights | {"model.own.weight": normal(8, 8)}, **own), "own code")
    assert load(weights, **own).verdict == "pass"
    assert not (tmp_path / "ran").exists()


def test_a_config_picks_no_kernel_and_no_other_callable(load, weights):
    assert load(weights, attn_implementation="someone/kernel").verdict == "pass"
    assert_not_checked(load(weights, architectures=["pipeline"]), "does not know pipeline")
    assert "does not know" in load(weights, architectures=["\ud800"]).unread[0]


def test_a_pickle_is_not_checked(tmp_path, weights):
    (tmp_path / "pytorch_model.bin").write_bytes(pickle.dumps(weights))
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    assert_not_checked(tfdebug.inspect(tmp_path, load=True), "opens no pickle")


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (min(SHARDED.glob("*.safetensors")), "one shard"),
        (ADAPTER, "--base"),
        (decoder(), "needs a saved folder"),
    ],
    ids=["shard", "adapter", "arrays"],
)
def test_what_cannot_be_asked_is_no_pass(source, reason):
    assert_not_checked(tfdebug.inspect(source, load=True), reason)
    assert_not_checked(tfdebug.inspect(source, load=True, headers_only=True), reason)
    assert tfdebug.inspect(source, load=True, allow_incomplete=True).exit_code == 0
    assert tfdebug.inspect(source, load=True, ignore=["will-not-load"]).exit_code == 0


def test_an_adapter_on_its_base(tmp_path):
    assert tfdebug.inspect(ADAPTER, base=SHARDED, load=True).verdict == "pass"
    config = shutil.copytree(ADAPTER, tmp_path / "copy") / "adapter_config.json"
    for changes, cause in [
        ({"use_dora": True}, "missing"),
        ({"target_modules": ["q_proj"], "use_dora": False}, "unexpected"),
        ({"target_modules": ["q_proj", "k_proj", "v_proj"]}, "missing"),
        ({"target_modules": ["q_proj", "v_proj"], "r": 3}, "mismatched"),
    ]:
        edit_json(config, **changes)
        report = tfdebug.inspect(config.parent, base=SHARDED, load=True)
        fault(report, cause)
        assert "It fits" not in report.summary.headline
        assert "adapter-mismatch" not in [finding.rule for finding in report.findings]


def test_the_copies_of_a_table_that_peft_saves_are_not_spare(tmp_path):
    config = json.loads((ADAPTER / "adapter_config.json").read_text()) | {"modules_to_save": ["embed_tokens"]}
    factors, table = load_file(ADAPTER / "adapter_model.safetensors"), "base_model.model.model.embed_tokens"

    def inspect(rows):
        copies = {
            f"{table}.{within}weight": normal(rows, WIDTH) for within in ("", "modules_to_save.", "original_module.")
        }
        save(tmp_path / "adapter_model.safetensors", factors | copies, adapter_config=config)
        return tfdebug.inspect(tmp_path, base=SHARDED, load=True)

    assert faults(inspect(CONFIG["vocab_size"])) == []
    assert fault(inspect(CONFIG["vocab_size"] + 8), "mismatched").tensors == [f"{table}.weight"]


def test_an_adapter_brings_its_own_classifier(tmp_path):
    head = {"base_model.model.score.weight": normal(5, WIDTH)}
    config = json.loads((ADAPTER / "adapter_config.json").read_text()) | {"task_type": "SEQ_CLS"}
    factors = load_file(ADAPTER / "adapter_model.safetensors")
    save(tmp_path / "adapter_model.safetensors", factors | head, adapter_config=config)
    assert tfdebug.inspect(tmp_path, base=SHARDED, load=True).verdict == "pass"


def test_the_policy_key_covers_what_is_named_for_a_library(tmp_path, weights):
    Path("tfdebug.toml").write_text("load = true")
    del weights["model.norm.weight"]
    fault(tfdebug.inspect(save(tmp_path / "model", weights, config=CONFIG)), "missing")
    assert_not_checked(
        tfdebug.inspect(save(tmp_path / "no-config", decoder())), "no transformers, diffusers or PEFT config"
    )
    report = tfdebug.inspect(save(tmp_path / "ema.safetensors", decoder()))
    assert report.verdict == "pass"
    assert "will-not-load" in [each.check for each in report.skipped]


def test_several_paths_share_one_worker():
    tfdebug.inspect(LLAMA, load=True)
    worker = isolation_worker.workers[os.getpid(), dry_run.WORKER]
    outcome = cli("inspect", SHARDED, PIPELINE, "--load", "--format", "json")
    assert (outcome.code, len(outcome.out.splitlines())) == (0, 2)
    assert isolation_worker.workers[os.getpid(), dry_run.WORKER] is worker


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(extras, "find_spec", lambda _: None)
    outcome = cli("inspect", LLAMA, "--load")
    assert outcome.code == 2
    assert "tfdebug[load]" in outcome.err


@pytest.mark.parametrize(
    ("torch", "said"), [("import time; time.sleep(60)", "hangs"), ("import os; os.abort()", "crashes")]
)
def test_a_lost_worker_is_an_error(tmp_path, monkeypatch, torch, said):
    (tmp_path / "torch.py").write_text(torch)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    monkeypatch.setattr(dry_run, "WORKER", dry_run.WORKER._replace(max_call_seconds=0.5 if said == "hangs" else 60))
    outcome = cli("inspect", LLAMA, "--load", "--allow-incomplete")
    assert outcome.code == 2
    assert f"--load got no answer: transformers {said} on it" in outcome.err


def test_ctrl_c_ends_the_command_and_its_worker(tmp_path):
    started = tmp_path / "started"
    (tmp_path / "torch.py").write_text(f"import time; open({str(started)!r}, 'w'); time.sleep(600)")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])}
    with subprocess.Popen([*COMMAND, "inspect", LLAMA, "--load"], env=environment) as process:
        while not started.exists() and process.poll() is None:
            time.sleep(0.02)
        (worker,) = psutil.Process(process.pid).children()
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    assert not worker.is_running()
