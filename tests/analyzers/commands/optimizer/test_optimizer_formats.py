"""State as Lightning, DCP, DeepSpeed and Keras save it."""

import json
import shutil
import zipfile

import h5py
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import tfdebug

from support import FIXTURES, normal, only, problems


def rms(values):
    return np.sqrt(np.mean(np.square(values, dtype=np.float64)))


def test_lightning():
    report = tfdebug.optimizer(FIXTURES / "torch/lightning.ckpt")
    assert (report.verdict, report.summary.step, report.summary.trainer_step) == ("pass", 20, 20)
    assert [row.name for row in report.parameters] == list(torch.load(FIXTURES / "torch/lightning.ckpt")["state_dict"])


@pytest.mark.parametrize("name", ["dcp/fsdp", "deepspeed/stage1", "deepspeed/stage2", "deepspeed/stage3"])
def test_sharded_state_against_the_gathered_moments(name):
    report = tfdebug.optimizer(FIXTURES / name)
    moments, weights = (load_file(FIXTURES / f"{name}{end}.safetensors") for end in ("-moments", ""))
    assert (problems(report), report.summary.step, len(report.parameters)) == ([], 3, 5)
    for row in report.parameters:
        m, v = (moments[f"{row.name}.{key}"].numpy() for key in ("exp_avg", "exp_avg_sq"))
        update = rms(row.lr * m / (1 - 0.9**3) / (np.sqrt(v / (1 - 0.95**3)) + 1e-8))
        assert (row.update_rms, row.update_ratio) == pytest.approx(
            (update, update / rms(weights[row.name].numpy())), rel=1e-5
        )


def test_deepspeed_within_a_trainers_checkpoint(tmp_path):
    folder = shutil.copytree(FIXTURES / "deepspeed/stage2", tmp_path / "checkpoint-3")
    shutil.copy(FIXTURES / "deepspeed/stage2.safetensors", folder / "model.safetensors")
    assert tfdebug.optimizer(folder).parameters == tfdebug.optimizer(FIXTURES / "deepspeed/stage2").parameters


@pytest.mark.parametrize("name", ["adam.keras", "adam.h5"])
def test_keras_adam_by_its_own_formula(name):
    step, rate, *slots = np.load(FIXTURES / "keras3/adam.npz").values()
    alpha = rate * np.sqrt(1 - 0.999**step) / (1 - 0.9**step)
    updates = [rms(alpha * m / (np.sqrt(v) + 1e-7)) for m, v in zip(slots[::2], slots[1::2], strict=True)]
    report = tfdebug.optimizer(FIXTURES / "keras3" / name)
    assert [row.update_rms for row in report.parameters] == pytest.approx(updates, rel=1e-5)
    assert [row.name for row in report.parameters] == [
        f"to_{n}/{leaf}" for n in (4, 3, 2) for leaf in ("kernel", "bias")
    ]
    assert (report.verdict, [each.check for each in report.skipped]) == ("pass", ["optimizer-reset"])


def recompiled(folder, optimizer):
    """The Adam fixture's variables, under another optimizer's config."""
    with zipfile.ZipFile(FIXTURES / "keras3/adam.keras") as old, zipfile.ZipFile(folder / "m.keras", "w") as new:
        new.writestr("config.json", json.dumps({"compile_config": {"optimizer": optimizer}}))
        new.writestr("model.weights.h5", old.read("model.weights.h5"))
    return folder / "m.keras"


@pytest.mark.parametrize(
    ("name", "settings", "algorithm"),
    [
        ("Adamax", {}, "unknown"),
        ("Adam", {"use_ema": True}, "unknown"),
        ("Adam", {"amsgrad": True}, "unknown"),
        ("RMSprop", {"momentum": 0.9}, "unknown"),
        ("Custom>AdamW", {"beta_2": "?"}, "adam"),
    ],
)
def test_keras_slots_are_read_only_as_the_config_and_the_shapes_agree(tmp_path, name, settings, algorithm):
    report = tfdebug.optimizer(recompiled(tmp_path, {"class_name": name, "config": {"learning_rate": 1, **settings}}))
    assert (report.summary.algorithms, problems(report)) == ([algorithm], [])


def test_keras_sgd_keeps_the_rate_within_its_buffer(tmp_path):
    config = {"class_name": "SGD", "config": {"learning_rate": 0.001, "momentum": 0.9}}
    row = tfdebug.optimizer(recompiled(tmp_path, config)).parameters[0]
    assert row.update_rms == pytest.approx(rms(np.load(FIXTURES / "keras3/adam.npz")["arr_2"]))


def test_keras_weights_alone_say_what_was_assumed(tmp_path):
    with zipfile.ZipFile(FIXTURES / "keras3/adam.keras") as archive:
        report = tfdebug.optimizer(archive.extract("model.weights.h5", tmp_path))
    assert (report.summary.algorithms, report.skipped[0].check) == (["adam"], "settings")


def test_keras_2_metrics_and_unused_slots_are_not_state():
    report = tfdebug.optimizer(FIXTURES / "keras2/model.keras")
    assert (report.summary.step, {row.lr for row in report.parameters}) == (6, {None})
    with pytest.raises(tfdebug.TfdebugError, match="keeps no state"):
        tfdebug.optimizer(FIXTURES / "keras2/full.h5")


@pytest.mark.parametrize("rows", [30, 3000])
@pytest.mark.parametrize("victim", ["optimizer/vars/3", "layers/dense/vars/0"])
def test_data_that_cannot_be_decoded_is_a_finding(tmp_path, victim, rows):
    path, moment = tmp_path / "model.weights.h5", normal(rows, 40)
    variables = [np.int64(50), np.float32(1e-4), moment, moment**2, moment[0], moment[0] ** 2]
    with h5py.File(path, "w") as file:
        for group, arrays in {"layers/dense": [moment, moment[0]], "optimizer": variables}.items():
            for place, array in enumerate(arrays):
                file.create_dataset(f"{group}/vars/{place}", data=array, compression="gzip" if array.ndim else None)
        file["optimizer/vars"].attrs["name"] = "adam"
        offset = file[victim].id.get_chunk_info(0).byte_offset
    with open(path, "r+b") as stream:
        stream.seek(offset)
        stream.write(b"\xff" * 40)
    report = tfdebug.optimizer(path)
    only(report, "damaged-file", "error")
    assert [row.update_ratio is None for row in report.parameters] == [True, False]
