"""One model, written in each lossless format by that format's library, is identical with its safetensors copy.

Formats whose writers the tests do not install have fixtures instead, each with a copy from the same run.
"""

import h5py
import numpy as np
import onnx
import pytest
import torch
import torch.distributed.checkpoint as dcp
from format_checks import write_gguf

import tfdebug

from support import FIXTURES, decoder, save

MODEL = decoder(layers=2) | {"lm_head.weight": decoder(seed=1)["model.embed_tokens.weight"].astype(np.float16)}
STATE = {name: torch.from_numpy(value) for name, value in MODEL.items()}


def write_hdf5(path, order="<", **options):
    with h5py.File(path, "w") as file:
        for name, value in MODEL.items():
            file.create_dataset(name, data=value, dtype=value.dtype.newbyteorder(order), **options)


def write_arrays(folder):
    folder.mkdir()
    for name, value in MODEL.items():
        np.save(folder / f"{name}.npy", np.asfortranarray(value))


def write_onnx(path, **options):
    initializers = [onnx.numpy_helper.from_array(value, name) for name, value in MODEL.items()]
    onnx.save(onnx.helper.make_model(onnx.helper.make_graph([], "graph", [], [], initializers)), path, **options)


WRITERS = {
    "zip.pt": lambda path: torch.save(STATE, path),
    "legacy.pt": lambda path: torch.save(STATE, path, _use_new_zipfile_serialization=False),
    "nested.ckpt": lambda path: torch.save({"state_dict": STATE, "epoch": 3}, path),
    "distributed": lambda path: dcp.save({"model": STATE}, checkpoint_id=path),
    "plain.h5": write_hdf5,
    "big-endian.h5": lambda path: write_hdf5(path, ">"),
    "compressed.h5": lambda path: write_hdf5(path, compression="gzip", shuffle=True),
    "stored.npz": lambda path: np.savez(path, **MODEL),
    "compressed.npz": lambda path: np.savez_compressed(path, **MODEL),
    "arrays": write_arrays,
    "model.gguf": lambda path: write_gguf(path, MODEL),
    "model.onnx": write_onnx,
    "external.onnx": lambda path: write_onnx(path, save_as_external_data=True, location="weights"),
}
COPIES = {
    "jax/ocdbt-zarr3": "jax/params.safetensors",
    "jax/state.msgpack": "jax/params.safetensors",
    "keras3/model.keras": "keras3/reference.npz",
    "keras2/full.h5": "keras2/reference.npz",
    "deepspeed/stage3": "deepspeed/stage3.safetensors",
    "megatron/torch_dist": "megatron/torch_dist.safetensors",
}


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("name", [*WRITERS, *COPIES])
def test_is_identical_with_its_safetensors_copy(name, tmp_path):
    if name in WRITERS:
        WRITERS[name](path := tmp_path / name)
        copy = save(tmp_path / "copy.safetensors", MODEL)
    else:
        path, copy = FIXTURES / name, FIXTURES / COPIES[name]
        if copy.suffix == ".npz":
            with np.load(copy) as arrays:
                copy = save(tmp_path / "copy.safetensors", arrays)
    report = tfdebug.compare(copy, path, expect_equal=True)
    assert (report.verdict, list(report.summary.relations)) == ("pass", ["identical"])
