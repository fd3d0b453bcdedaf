import argparse
import enum
import json
import os
import pathlib
import shutil
import sqlite3
from contextlib import closing

import pytest
import torch

from tfdebug.analyzers.commands.run.several.differences import find_differences
from tfdebug.loaders.training.logs.trackers.wandb_messages import CONFIG, RUN, decode_config
from tfdebug.loaders.training.runs.find import find_run
from tfdebug.loaders.training.runs.settings import read_settings
from tfdebug.loaders.training.runs.settings_values import MAX_VALUES, flatten

from support import FIXTURES

WEIGHTS = {"layer.weight": torch.ones(2, 2)}
Schedule = enum.Enum("Schedule", {"COSINE": "cosine"}, module=argparse.__name__)


def settings_in(folder, stored_run=None):
    return read_settings(find_run(str(folder))[0], stored_run)


def test_the_trainers_files_are_read_past_a_save_that_failed(tmp_path, monkeypatch):
    monkeypatch.setattr(argparse, "Schedule", Schedule, raising=False)
    for step in (1, 2):
        (tmp_path / f"checkpoint-{step}").mkdir()
    saved = tmp_path / "checkpoint-1"
    arguments = argparse.Namespace(learning_rate=3e-4, schedule=Schedule.COSINE, data=pathlib.PurePosixPath("/a/b"))
    torch.save(arguments, saved / "training_args.bin")
    (tmp_path / "checkpoint-2/training_args.bin").write_bytes((saved / "training_args.bin").read_bytes()[:100])
    (saved / "adapter_config.json").write_text('{"r": 8, "target_modules": ["v", "q"]}')
    (saved / "trainer_state.json").write_text(json.dumps({"log_history": [{"loss": 1}] * 20_000, "max_steps": 50}))
    assert settings_in(tmp_path) == {
        "learning_rate": 3e-4,
        "schedule": "cosine",
        "data": "/a/b",
        "r": 8,
        "target_modules": "[q, v]",
        "max_steps": 50,
    }


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "hparams.yaml",
            "optim: !!python/object:argparse.Namespace\n  lr: 1e-3\n  betas: !!python/tuple [0.9, 0.95]\n",
        ),
        ("Recipe.YML", "optim:\n  <<: {lr: 0.001}\n  betas: [0.9, 0.95]\n"),
        (".hydra/config.yaml", "optim:\n  lr: 0.001\n  betas:\n  - 0.9\n  - 0.95\n"),
        ("config.toml", "[optim]\nlr = 1e-3\nbetas = [0.9, 0.95]\n"),
        ("train_args.json", '{"optim": {"lr": 0.001,\n"betas": [0.9, 0.95]}}'),
    ],
)
def test_each_kind_of_config_gives_the_same(tmp_path, name, text, encoding):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert settings_in(tmp_path) == {"optim.lr": 0.001, "optim.betas": "[0.9, 0.95]"}


def test_a_checkpoints_own_config_goes_before_its_optimizers(tmp_path):
    optimizer = {"state": {}, "param_groups": [{"lr": 1e-6, "initial_lr": 0.01, "params": [0]}]}
    torch.save({"model": WEIGHTS, "optimizer": optimizer, "model_args": {"n_head": 4}}, tmp_path / "ckpt.pt")
    assert settings_in(tmp_path) == {"n_head": 4, "optimizer.lr": 0.01}
    torch.save({"model": WEIGHTS, "optimizer": optimizer, "hyper_parameters": {"lr": 0.5}}, tmp_path / "ckpt.pt")
    assert settings_in(tmp_path) == {"lr": 0.5}


@pytest.mark.parametrize(
    "data",
    [b"", b"\xff\xfe\x00", b"[" * 5000, b"a: &a [*a]", b"a: [1\nb: }", b"- 1", b"{[1]: 2}", b"a: " + b"1" * 2**19],
    ids=range(8),
)
@pytest.mark.parametrize("name", ["config.yaml", "config.json", "config.toml", "training_args.bin"])
def test_a_bad_file_is_passed_over(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    (tmp_path / "args.json").write_text('{"lr": 1}')
    assert settings_in(tmp_path) == {"lr": 1}


def test_yaml_runs_nothing_and_expands_only_so_far(tmp_path):
    levels = [f"k{n}: &k{n} {{{', '.join(f'{key}: *k{n - 1}' for key in 'abcdefghi')}}}" for n in range(1, 30)]
    call = f"call: !!python/object/apply:os.mkdir ['{tmp_path}/made']"
    (tmp_path / "config.yaml").write_text("\n".join([call, "k0: &k0 1", *levels]))
    assert 0 < len(settings_in(tmp_path)) <= MAX_VALUES
    assert os.listdir(tmp_path) == ["config.yaml"]


def test_secrets_are_left_out_and_a_vocabularys_tokens_are_not():
    secrets = {
        **dict.fromkeys(("hub_token", "HF_TOKEN", "api_key", "apiKey", "password", "openai_key"), "hunter2x"),
        "wandb": {"key": "hunter2x"},
        "db": "postgres://me:hunter2x@host/db",
        "data": ["https://host/a?sig=hunter2x", "https://hunter2x@host/b"],
        "argv": ["--lr", "1", "--token", "hunter2x"],
        "command": "train --api-key=hunter2x",
        "note": "hf_hunter2xhunter2xhunter2x",
    }
    assert "hunter2x" not in str(flatten(secrets))
    ordinary = {"eos_token": "</s>", "max_tokens": 5, "num_key_value_heads": 2, "pad_token_id": 0, "text_key": "body"}
    assert flatten(ordinary) == ordinary


def test_trackers_give_the_settings_of_the_run_that_is_asked_for(tmp_path):
    files, database = tmp_path / "files", tmp_path / "database"
    shutil.copytree(FIXTURES / "trackers/mlruns", files / "mlruns")
    for tag in files.glob("mlruns/*/*/tags/mlflow.runName"):
        (tag.parents[1] / "params").mkdir()
        (tag.parents[1] / "params/warmup").write_text(str(len(tag.read_text())))
    database.mkdir()
    shutil.copy(FIXTURES / "trackers/mlflow.db", database)
    with closing(sqlite3.connect(database / "mlflow.db")) as connection, connection:
        connection.execute("INSERT INTO params SELECT 'warmup', length(name), run_uuid FROM runs")
    for folder in (files, database):
        assert [settings_in(folder, name)["warmup"] for name in ("first", "second")] == [5, 6]


def test_wandbs_config_is_in_its_run_record_or_a_later_one():
    update = b"\x0a\x0a" + b"\x0a\x02lr" + b"\x82\x01\x030.1"
    assert decode_config(CONFIG, update) == decode_config(RUN, b"\x22\x0c" + update) == {"lr": 0.1}


@pytest.mark.parametrize(
    ("one", "other", "names"),
    [
        ({"output_dir": "a", "run_name": "a", "rank": 0}, {"output_dir": "b", "run_name": "b", "rank": -1}, []),
        ({"tag": "x_20260102-1000", "clip": float("nan")}, {"tag": "x_20260103-1130", "clip": float("nan")}, []),
        ({"data_dir": "a", "rank": 4}, {"data_dir": "b", "rank": 8}, ["data_dir", "rank"]),
        ({"lr": 1, "model.learning_rate": 1}, {"lr": 2, "model.learning_rate": 2}, ["lr"]),
        ({"lr": 1}, {"learning_rate": 1.0}, []),
        ({"actor.lr": 1, "critic.lr": 1}, {"actor.lr": 2, "critic.lr": 2}, ["actor.lr", "critic.lr"]),
        ({"save_steps": 1, "seed": 1, "width": 1, "lr": 1}, {"save_steps": 2, "seed": 2, "width": 2, "lr": 2},
         ["lr", "width", "seed", "save_steps"]),
        ({"a": 1, "b": 1, "mixup": 0.2, "fast": False}, {"a": 1, "b": 1}, ["mixup"]),
        ({f"key{n}": 1 for n in range(20)}, {"key0": 1}, []),
    ],
)  # fmt: skip
def test_what_counts_as_a_difference(one, other, names):
    assert find_differences([one, other]).names == names
