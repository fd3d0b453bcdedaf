import json
import os
import shutil
import zipfile
import zlib

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mutation import assert_report_or_plain_error, damaged

import tfdebug
from tfdebug.loaders.checkpoints.load import load_checkpoint
from tfdebug.loaders.io import isolation
from tfdebug.loaders.io.sources import read_bytes
from tfdebug.loaders.tensors.reader import Reader

from support import FIXTURES, normal, only, problems

KERAS = FIXTURES / "keras3"
FORMS = [
    *(f"keras3/{name}" for name in ("full.h5", "model.keras", "model.weights.h5", "sharded/model.weights.json")),
    *(f"keras2/{name}" for name in ("full.h5", "model.keras", "weights.h5")),
]
WEIGHTS = [
    "tokens/embeddings",
    "mix/kernel",
    "mix/bias",
    *(f"steady/{leaf}" for leaf in ("gamma", "beta", "moving_mean", "moving_variance")),
    *(f"look/{part}/{leaf}" for part in ("query", "key", "value", "attention_output") for leaf in ("kernel", "bias")),
    *(f"recall/lstm_cell/{leaf}" for leaf in ("kernel", "recurrent_kernel", "bias")),
    *(f"inner/{name}" for name in ("widen/kernel", "widen/bias", "level/gamma", "level/beta")),
    "answer/kernel",
]
"""In the order of `model.get_weights()`, which reference.npz holds."""


@pytest.fixture
def index(tmp_path):
    return shutil.copytree(KERAS / "sharded", tmp_path / "sharded") / "model.weights.json"


def values_of(tensor):
    with Reader() as reader:
        return reader.read(tensor, 0, tensor.count).reshape(tensor.shape).tolist()


def names_of(tmp_path, layers, layer_names=()):
    """Of the weights and the other tensors, in a Keras 3 file with these variables."""
    with h5py.File(tmp_path / "a.weights.h5", "w") as file:
        for path, variables in layers.items():
            file.create_group(f"{path}/vars").update({str(at): array for at, array in enumerate(variables)})
        for path, name in dict(layer_names).items():
            file[f"{path}/vars"].attrs["name"] = name
    checkpoint = load_checkpoint(tmp_path / "a.weights.h5")
    return [tensor.name for tensor in checkpoint.tensors], [tensor.name for tensor in checkpoint.other_tensors]


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_weights_that_keras_has_under_the_same_names(form):
    with np.load(FIXTURES / form.split("/")[0] / "reference.npz") as saved:
        reference = dict(zip(WEIGHTS, saved.values(), strict=True))
    checkpoint = load_checkpoint(FIXTURES / form)
    assert {t.name: values_of(t) for t in checkpoint.tensors} == {n: a.tolist() for n, a in reference.items()}
    assert all(tensor.plain_box for tensor in checkpoint.tensors)
    assert all(tensor.name.startswith("optimizer/") for tensor in checkpoint.other_tensors)
    assert {row.relation for row in tfdebug.compare(reference, FIXTURES / form).tensors} == {"identical"}
    assert problems(tfdebug.inspect(FIXTURES / form)) == []


def test_roles_follow_from_the_names():
    roles = {row.name: row.role for row in tfdebug.inspect(KERAS / "model.keras").tensors}
    expected = ["embedding", "matrix", "bias", "norm-gain", "bias", "running-mean", "running-variance"]
    assert [roles[name] for name in WEIGHTS[:7]] == expected


@pytest.mark.parametrize("name", ["adam.h5", "adam.keras"])
def test_optimizer_variables_keep_their_order(name):
    with np.load(KERAS / "adam.npz") as saved:
        assert [values_of(t) for t in load_checkpoint(KERAS / name).other_tensors] == [
            a.tolist() for a in saved.values()
        ]


@pytest.mark.parametrize(("mode", "verdict"), [("int8", "incomplete"), ("int4", "incomplete"), ("float8", "pass")])
def test_quantized_layers_keep_their_names_and_codes_never_pass(mode, verdict):
    report = tfdebug.inspect(KERAS / "quantized" / f"{mode}.weights.h5")
    assert {row.name for row in report.tensors} == {"spread/kernel", "spread/bias", "answer/kernel"}
    assert (report.verdict, problems(report)) == (verdict, [])


def test_a_nan_in_a_quantized_layers_scale(tmp_path):
    path = shutil.copy(KERAS / "quantized" / "int8.weights.h5", tmp_path)
    with h5py.File(path, "r+") as file:
        file["layers/dense/vars/1"][0] = np.nan
    only(tfdebug.inspect(path), "non-finite", "error")


def test_bfloat16_is_no_guess_where_keras_labels_it():
    (row,) = tfdebug.inspect(KERAS / "bfloat16.weights.h5").tensors
    assert (row.name, row.dtype, row.mean) == ("half/kernel", "bfloat16", 3.75)
    assert load_checkpoint(KERAS / "bfloat16.weights.h5").tensors[0].encoding is None


@pytest.mark.parametrize(
    ("kind", "variables", "leaves"),
    [
        ("batch_normalization_2", [normal(4)] * 3, "variable_0 moving_mean moving_variance"),
        ("layer_normalization", [normal(4)], "variable_0"),
        ("dense", [np.ones((4, 4), "i1"), normal(4), normal(4)], "kernel bias"),
        ("dense", [np.ones((4, 4), "i1"), normal(4)], "kernel"),
        ("dense", [normal(4), np.ones((4, 2), "u1"), normal(1, 4), np.ones((1, 4), "u1"), normal(4)], "bias kernel"),
        ("dense", [np.ones((4, 2), "u1"), normal(1, 4), np.ones((1, 4), "u1"), normal(4), normal(4)], "kernel"),
        ("ternary_dense", [normal(4, 4), normal(4)], "kernel bias"),
        ("reversible_embedding", [normal(8, 4), normal(4, 8)], "embeddings reverse_embeddings"),
        (
            "batch_normalization",
            [normal(4)] * 7,
            "gamma beta moving_mean moving_variance moving_stddev renorm_mean renorm_stddev",
        ),
        ("dense", [normal(4), normal(4, 4)], "variable_0 variable_1"),
        ("my_layer", [normal(4, 4), normal(4)], "variable_0 variable_1"),
    ],
)
def test_a_variable_is_named_only_where_that_is_certain(tmp_path, kind, variables, leaves):
    assert names_of(tmp_path, {f"layers/{kind}": variables})[0] == [f"{kind}/{leaf}" for leaf in leaves.split()]


def test_a_model_of_the_users_own_class(tmp_path):
    matrix, state = [normal(4, 4)], [np.int64(3), normal(4, 4)]
    layers = {"head": matrix, "blocks/dense": matrix, "d_optimizer": state, "opt": state, "loss_tracker": [1.0]}
    weights, others = names_of(tmp_path, layers, {"head": "dense_7", "blocks/dense": "first", "opt": "adam"})
    assert weights == ["first/kernel", "dense_7/kernel"]
    assert others == [f"optimizer/{n}" for n in ("d_optimizer/0", "d_optimizer/1", "loss_tracker/0", "opt/0", "opt/1")]


def test_attention_within_a_block_of_the_users_own(tmp_path):
    layers = {"att": [], "att/query_dense": [normal(4, 2, 2), normal(2, 2)]}
    names = {"att": "look", "att/query_dense": "query"}
    assert names_of(tmp_path, layers, names)[0] == ["look/query/kernel", "look/query/bias"]


def test_layers_that_share_a_name_keep_their_paths(tmp_path):
    layers = {"layers/dense": [normal(4, 4)], "layers/dense_1": [normal(4, 4)]}
    assert names_of(tmp_path, layers, dict.fromkeys(layers, "same"))[0] == [f"{path}/vars/0" for path in layers]


def test_a_long_list_of_layers_is_split_over_attributes(tmp_path):
    with h5py.File(path := shutil.copy(FIXTURES / "keras2/weights.h5", tmp_path), "a") as file:
        names = np.array(file.attrs.pop("layer_names"), "S")
        file.attrs.update(layer_names0=names[:3], layer_names1=names[3:])
    assert [tensor.name for tensor in load_checkpoint(path).tensors] == WEIGHTS


@pytest.mark.parametrize(("removed", "name"), [("mix/mix/bias:0", "mix/bias"), ("steady", "steady")])
def test_what_a_file_lists_and_lacks_is_damage(tmp_path, removed, name):
    with h5py.File(path := shutil.copy(FIXTURES / "keras2/weights.h5", tmp_path), "a") as file:
        del file[removed]
    assert only(tfdebug.inspect(path), "damaged-file", "error").tensors == [name]


def test_an_archive_that_was_zipped_again_with_compression(tmp_path):
    path = tmp_path / "a.keras"
    with zipfile.ZipFile(KERAS / "model.keras") as old, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(f"model/{name}", old.read(name))
    assert [row.relation for row in tfdebug.compare(KERAS / "full.h5", path).tensors] == ["identical"] * len(WEIGHTS)
    checksums = load_checkpoint(path).checksums
    assert [zlib.crc32(read_bytes(c.source, c.offset, c.size)) == c.crc32 for c in checksums] == [True] * 3


def test_a_missing_shard(index):
    index.with_name("model_00001.weights.h5").unlink()
    report = tfdebug.inspect(index)
    assert "model_00001.weights.h5" in only(report, "missing-shard", "error").message
    assert 0 < len(report.tensors) < len(WEIGHTS)


def test_a_shard_that_is_an_lfs_pointer(index):
    index.with_name("model_00001.weights.h5").write_text("version https://git-lfs.github.com/spec/v1\nsize 12\n")
    assert "LFS" in only(tfdebug.inspect(index), "damaged-file", "error").message


def test_half_of_a_batch_norm_in_a_lone_shard_is_not_taken_for_its_statistics(tmp_path):
    names_of(tmp_path, {"layers/batch_normalization": [normal(4), normal(4)]})
    shard = (tmp_path / "a.weights.h5").rename(tmp_path / "a_00000.weights.h5")
    assert not any("moving" in tensor.name for tensor in load_checkpoint(shard).tensors)


@pytest.mark.parametrize(
    ("shard", "words"), [("../outside.h5", "outside"), ("model_00000.weights.h5", "does not hold")]
)
def test_an_index_that_is_wrong(index, shard, words):
    shutil.copy(KERAS / "model.weights.h5", index.parent.parent / "outside.h5")
    content = json.loads(index.read_text())
    content["weight_map"]["/layers/dense_9/vars"] = shard
    index.write_text(json.dumps(content))
    assert words in only(tfdebug.inspect(index), "index-mismatch", "error").message


@pytest.mark.parametrize("name", ["adam.h5", "adam.keras", "bfloat16.weights.h5", "sharded/model.weights.json"])
@settings(max_examples=20)
@given(data=st.data())
def test_damage_gives_a_report_or_a_plain_error(index, monkeypatch, name, data):
    monkeypatch.setattr(isolation, "MAX_STEP_SECONDS", 0.3)
    path = index.with_name(os.path.basename(name))
    path.write_bytes(data.draw(damaged((KERAS / name).read_bytes())))
    assert_report_or_plain_error(path)
