"""The files beside a model's own are checked, scanned or reported as unread, and ordinary ones make no noise."""

import json
import os
import shutil

import numpy as np
import pytest
import saves
import torch
from saves import second_model
from training_runs import healthy_rows, states, tensors, write_jsonl

import tfdebug

from support import FIXTURES, cli, decoder, normal, note, only, problems, save

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5000\n"
SENTENCEPIECE = b"\n\x05\n\x03<s>" * 40 + b"\x12\x82\x01" + bytes(130) + b"\x1a\x02\n\x00"


@pytest.fixture
def model(tmp_path):
    return save(tmp_path / "model", decoder(layers=2))


@pytest.mark.parametrize("layout", saves.LAYOUTS)
def test_a_healthy_run_has_nothing_unread(tmp_path, layout):
    saves.LAYOUTS[layout](tmp_path)
    report = tfdebug.run(tmp_path, cache=False)
    assert (report.verdict, set(states(report))) == ("pass", {"good"})


@pytest.mark.parametrize("name", ["model.safetensors", "model_1.safetensors", "optimizer.bin", "optimizer_1.bin"])
def test_one_of_accelerates_models_or_optimizers_does_not_stand_in_for_another(tmp_path, name):
    (saves.accelerate(tmp_path) / name).unlink()
    report = tfdebug.run(tmp_path, cache=False)
    assert [each.evidence["lacks"] for each in report.findings if each.rule == "damaged-file"] == [[name]]
    assert states(report)[-1] == "damaged"


def test_a_published_folder_passes_whatever_its_variants_and_extras_hold(model):
    variants = ["pytorch_model.bin", "tf_model.h5", "model.fp16.safetensors", "model.onnx", "consolidated.safetensors"]
    extras = ["training_args.bin", "rust_model.ot", "q4.gguf", "original/consolidated.00.pth", "checkpoint-5/a.pt"]
    for name in variants + extras:
        (model / name).parent.mkdir(exist_ok=True)
        (model / name).write_text(POINTER)
    (model / "train.bin").write_bytes(np.arange(999, dtype=np.uint16).tobytes())
    np.savez(model / "predictions.npz", scores=np.full(9, np.nan))
    (model / "generation_config.json").write_text('{"temperature": NaN, "top_k": -Infinity}', "utf-16")
    (model / "tokenizer.model").write_bytes(SENTENCEPIECE)
    report = tfdebug.inspect(model)
    assert (report.verdict, len(report.sources)) == ("pass", 1)


@pytest.mark.parametrize("name", ["model_1", "value_head", "ema", "adapter_model", "2_Dense/model"])
def test_further_weights_are_scanned(model, name):
    save(model / f"{name}.safetensors", second_model())
    assert tfdebug.inspect(model).verdict == "pass"
    save(model / f"{name}.safetensors", second_model(spoilt=True))
    found = only(tfdebug.inspect(model), "non-finite", "error")
    assert found.message == f"{name}.safetensors/head.weight holds 1 NaN, at [2, 3]."
    assert tfdebug.inspect(model, exclude="*head*").verdict == "pass"
    assert tfdebug.inspect(model / "model.safetensors").verdict == "pass"


def test_weights_that_were_only_scanned_are_named_so(model):
    save(model / "model_1.safetensors", second_model())
    assert "Checked only for damage, NaN and Inf: model_1.safetensors" in cli("inspect", model).out


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("tokenizer.json", b'{"model": {"vocab": {"a": 1}'),
        ("tokenizer.json", POINTER.encode()),
        ("generation_config.json", b""),
        ("tokenizer.model", SENTENCEPIECE[:100]),
        ("tokenizer.model", SENTENCEPIECE[:70]),
        ("vocab.txt", b"<!DOCTYPE html><html>"),
    ],
)
@pytest.mark.parametrize("within", ["", "model.safetensors"])
def test_a_config_or_a_tokenizer_is_whole_or_damaged(model, name, content, within):
    (model / name).write_bytes(content)
    report = tfdebug.inspect(model / within)
    assert only(report, "damaged-file", "error").files == [str(model / name)]
    assert "missing-tensor" not in [each.check for each in report.skipped if "damaged" in each.reason]


@pytest.mark.parametrize("name", ["tokenizer.json", "config.json", "model.safetensors", "model_1.safetensors"])
def test_a_link_to_nothing_is_damaged(model, name):
    (model / name).unlink(missing_ok=True)
    (model / name).symlink_to("../../blobs/0a1b")
    assert "link to ../../blobs/0a1b" in only(tfdebug.inspect(model), "damaged-file", "error").message


def test_a_save_with_a_file_of_no_known_kind_is_never_good(tmp_path):
    last = saves.trainer(tmp_path)
    for name, content in {"sample.png": b"\x89PNG\0", "done": b"", "notes": b"step 200\n"}.items():
        (last / name).write_bytes(content)
    assert tfdebug.run(tmp_path, cache=False).verdict == "pass"
    (last / "critic.pdparams").write_bytes(bytes(range(256)))
    report = tfdebug.run(tmp_path, cache=False)
    assert (report.verdict, states(report)) == ("incomplete", ["good", "unread"])
    assert report.last_good_checkpoint == "checkpoint-100"
    assert report.unread[0].startswith(f"{last / 'critic.pdparams'}: not a format")


def test_a_scripts_own_files_in_a_save_make_no_noise(tmp_path):
    last = saves.trainer(tmp_path)
    (last / "args.json").write_text("{'lr': 1e-4, 'betas': (0.9, 0.99), 'resume': None}")
    (last / "done.json").write_text("")
    (last / "profiler_trace.json").write_text('[{"name": "step"},')
    (last / "code").mkdir()
    (last / "code/kernel.so").write_bytes(bytes(range(256)))
    np.save(last / "iou_per_class.npy", np.full(9, np.nan))
    assert tfdebug.run(tmp_path, cache=False).verdict == "pass"
    (last / "args.json").write_text("{'lr': 1e-4, 'betas': (0.9,")
    assert states(tfdebug.run(tmp_path, cache=False)) == ["good", "damaged"]


@pytest.mark.parametrize("name", ["0/shard.pt", "target/model.pt", "rng_head.pt", "consolidated.00.pth"])
def test_weights_anywhere_in_a_save_are_scanned(tmp_path, name):
    path = saves.trainer(tmp_path) / name
    path.parent.mkdir(exist_ok=True)
    torch.save(tensors(second_model(spoilt=True)), path)
    report = tfdebug.run(tmp_path, cache=False)
    assert states(report) == ["good", "non-finite"]
    assert "log" not in only(report, "non-finite", "error").message


def test_a_data_loaders_state_is_not_taken_for_the_model(tmp_path):
    actor = saves.verl(tmp_path)
    assert tfdebug.run(tmp_path, cache=False).checkpoints[1].change > 0
    torch.save(tensors(second_model(spoilt=True)), actor.parent / "critic/model_world_size_2_rank_1.pt")
    report = tfdebug.run(tmp_path, cache=False)
    assert (states(report), report.last_good_checkpoint) == (["good", "non-finite"], "global_step_100")
    assert only(tfdebug.inspect(actor.parent), "non-finite", "error").tensors == ["critic/rank_01/head.weight"]
    (actor / "model_world_size_2_rank_1.pt").unlink()
    assert "model_world_size_2_rank_1.pt is missing" in only(tfdebug.inspect(actor), "missing-shard", "error").message


def test_a_second_series_counts_against_the_checkpoint_of_its_step(tmp_path):
    saves.gan(tmp_path)
    torch.save(tensors(second_model(spoilt=True)), tmp_path / "D_200.pth")
    assert states(tfdebug.run(tmp_path, cache=False)) == ["good", "non-finite"]


def test_a_stray_file_fails_the_run_and_spoils_no_checkpoint(tmp_path):
    saves.trainer(tmp_path)
    np.savez(tmp_path / "predictions.npz", scores=np.full(9, np.nan))
    (tmp_path / "val.bin").write_bytes(np.arange(999, dtype=np.uint16).tobytes())
    assert tfdebug.run(tmp_path, cache=False).verdict == "pass"
    save(tmp_path / "export/mine.safetensors", second_model(spoilt=True))
    report = tfdebug.run(tmp_path, cache=False)
    assert "export/mine.safetensors" in only(report, "non-finite", "error").message
    assert states(report) == ["good", "good"]


@pytest.mark.parametrize("name", ["ema_weights.npy", "cache/final_model.npz"])
def test_a_stray_is_known_by_its_name(tmp_path, name):
    saves.trainer(tmp_path)
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (np.save if name.endswith("npy") else np.savez)(tmp_path / name, np.full((4, 4), np.nan))
    assert name in only(tfdebug.run(tmp_path, cache=False), "non-finite", "error").message


def test_state_in_an_unknown_layout_is_scanned_and_said_to_be(tmp_path):
    torch.save({"model": tensors(decoder(layers=2)), "opt_state": {"mu": torch.ones(4, 4)}}, tmp_path / "step_1.pt")
    reasons = {each.check: each.reason for each in tfdebug.run(tmp_path, cache=False).skipped}
    assert reasons["optimizer"] == "its state was only checked for NaN and Inf"


def test_optimizer_scans_the_state_that_is_in_no_slot(tmp_path):
    saves.own_optimizer(tmp_path)
    state = torch.load(tmp_path / "optimizer_200.pt")
    state["state"][0]["GG"][1][0, 0] = torch.nan
    torch.save(state, tmp_path / "optimizer_200.pt")
    assert only(tfdebug.optimizer(tmp_path / "optimizer_200.pt"), "non-finite", "error").tensors == ["state.0.GG.1"]


@pytest.mark.parametrize("name", ["train.log", "slurm-1.out", "job.err"])
def test_a_printed_log_is_read_or_makes_a_run_incomplete(tmp_path, name):
    saves.kohya(tmp_path)
    (tmp_path / name).write_text("loaded 5 files\nloss_weight: 0.5\n")
    assert tfdebug.run(tmp_path, cache=False).verdict == "pass"
    (tmp_path / name).write_text("".join(f"iter {step}: loss 2.{step}, time 3ms\n" for step in range(9)))
    assert tfdebug.run(tmp_path, cache=False).summary.log.endswith(name)
    (tmp_path / name).write_text("".join(f"loss2.{step}\n" for step in range(9)))
    report = tfdebug.run(tmp_path, cache=False)
    assert (report.verdict, name in report.unread[0]) == ("incomplete", True)
    write_jsonl(tmp_path / "metrics.jsonl", healthy_rows())  # of which the printed lines are then a copy
    assert tfdebug.run(tmp_path, cache=False).verdict == "pass"
    (tmp_path / name).write_text("".join(f"iter {step}: loss nan, time 3ms\n" for step in range(9)))
    assert "ends on a loss of NaN" in tfdebug.run(tmp_path, cache=False).unread[0]


@pytest.mark.parametrize("name", ["wandb/run-1/run-a.wandb", "mlflow.db", "train.log.gz"])
def test_so_does_a_store_that_cannot_be_read(tmp_path, name):
    saves.kohya(tmp_path)
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_bytes(b"\0\1")
    assert name in tfdebug.run(tmp_path, cache=False).unread[0]


def test_a_second_log_may_not_hide_a_nan_or_damage(tmp_path):
    write_jsonl(tmp_path / "train.jsonl", healthy_rows())
    (tmp_path / "val.csv").write_text("step,val_loss\n100,2.5\n200,2.4\n")
    assert tfdebug.run(tmp_path, cache=False).verdict == "pass"
    (tmp_path / "val.csv").write_text("step,val_loss\n100,2.5\n200,nan\n")
    assert "val_loss holds NaN" in tfdebug.run(tmp_path, cache=False).unread[0]
    saves.trainer(tmp_path)
    (tmp_path / "trainer_state.json").write_text(json.dumps({"log_history": healthy_rows()})[:-40])
    assert "trainer_state.json is damaged" in tfdebug.run(tmp_path, cache=False).unread[0]


@pytest.mark.parametrize(
    "parts",
    [
        {"weight": (np.uint32, 7), "scales": (np.float32, 5), "biases": (np.float32, 5)},
        {"_weight_qdata": (np.int8, 64), "_weight_scale": (np.float32, 1)},
        {"weight": (np.uint8, 32), "weight_scale": (np.float32, 4), "weight_scale_2": (np.float32, 1)},
        {"weight": (np.int8, 64), "qscale_weight": (np.float32, 1)},
    ],
    ids=["mlx of no known width", "torchao", "modelopt", "mistral"],
)
def test_codes_that_are_not_decoded_are_unread_and_get_no_statistics(parts):
    report = tfdebug.inspect({f"fc.{leaf}": np.ones((16, width), dtype) for leaf, (dtype, width) in parts.items()})
    codes = next(row for row in report.tensors if row.name == f"fc.{next(iter(parts))}")
    assert (report.verdict, report.exit_code, codes.rms, codes.zeros) == ("incomplete", 2, None, None)
    assert report.unread == ["1 tensor not read: its quantized codes are not decoded"]


def test_floats_that_are_named_like_codes_are_read():
    assert tfdebug.inspect({"fc.oft_blocks": normal(4, 8, 8), "fc.zero_point": np.zeros(8, np.int8)}).verdict == "pass"


def test_one_ranks_file_alone_is_said_to_be_a_part(tmp_path):
    actor = saves.verl(tmp_path)
    report = tfdebug.inspect(actor / "model_world_size_2_rank_0.pt")
    assert (problems(report), "of a larger checkpoint" in note(report, "partial-model").message) == ([], True)
    assert "partial-model" not in [finding.rule for finding in tfdebug.inspect(actor).findings]


@pytest.mark.parametrize("name", ["jax/folders-zarr", "safetensors/sharded", "megatron/torch_dist", "onnx/external"])
def test_a_fifo_in_place_of_any_file_neither_hangs_nor_passes(tmp_path, name):
    folder = shutil.copytree(FIXTURES / name, tmp_path / "model")
    for path in [path for path in folder.rglob("*") if path.is_file()]:
        path.rename(tmp_path / "kept")
        os.mkfifo(path)
        assert cli("inspect", folder).code in (1, 2), path
        os.replace(tmp_path / "kept", path)
