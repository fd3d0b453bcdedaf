import shutil
import sys

import numpy as np
import onnx
import pytest
from format_checks import check_is_judged_or_declined, mutated, relations, tensors_in, values_of
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

import tfdebug
from tfdebug.loaders.checkpoints.load import load_checkpoint

from support import FIXTURES, normal, note, only, problems

FOLDER = FIXTURES / "onnx"
REAL_TYPES = [name for name in TensorProto.DataType.keys() if name not in ("UNDEFINED", "STRING")]  # noqa: SIM118


def graph_of(initializers=(), nodes=(), **more):
    return helper.make_graph(list(nodes), "graph", [], [], list(initializers), **more)


def write(path, *parts, **more):
    path.write_bytes(helper.make_model(graph_of(*parts, **more)).SerializeToString())
    return path


def constant(name, array):
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(np.asarray(array)))


def external(location):
    tensor = TensorProto(name="fc.weight", dims=[8, 8], data_type=TensorProto.FLOAT, data_location=TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value=str(location))
    return tensor


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(FOLDER / "external", tmp_path / "copy")


@pytest.mark.parametrize("path", [FOLDER / "model.onnx", FOLDER / "external"], ids=["whole", "external"])
def test_an_export_is_healthy_and_holds_its_sources_weights(monkeypatch, path):
    monkeypatch.setitem(sys.modules, "onnx", None)
    report = tfdebug.inspect(path)
    assert (problems(report), report.complete) == ([], True)
    found = relations(FOLDER / "source.safetensors", path)
    assert len(found) == 23
    for name, relation in found.items():
        assert relation == ("transposed" if name.endswith(("up.weight", "down.weight")) else "identical")


def test_the_transposes_of_an_export_are_no_difference():
    pair = FOLDER / "source.safetensors", FOLDER / "model.onnx"
    for report in (tfdebug.compare(*pair, expect_equal=True), tfdebug.compare(*pair[::-1], expect_equal=True)):
        assert (problems(report), report.summary.conversion.conventions) == ([], {"the transposition": 8})


def test_a_transpose_between_two_exports_is_a_warning(tmp_path):
    a, b = (
        write(tmp_path / f"{name}.onnx", [numpy_helper.from_array(value, "fc.weight")])
        for name, value in (("a", normal(32, 32)), ("b", normal(32, 32).T))
    )
    only(tfdebug.compare(a, b), "layout-changed", "warning")


@pytest.mark.parametrize(
    ("name", "operator"),
    [
        ("fc.weight_quantized", "MatMulInteger"),
        ("onnx::MatMul_812_Q4", "MatMulNBits"),
        ("fc.weight_Bnb4", "MatMulBnb4"),
    ],
)
def test_integer_weights_are_reported_as_not_decoded(tmp_path, name, operator):
    codes = numpy_helper.from_array(np.random.default_rng(0).integers(0, 256, (16, 16), np.uint8), name)
    report = tfdebug.inspect(write(tmp_path / "m.onnx", [codes], [helper.make_node(operator, ["x", name], ["y"])]))
    assert [row.role for row in report.tensors] == ["quantized"]
    assert report.verdict == "incomplete"


def test_a_weight_takes_its_name_from_its_bias_where_nodes_have_no_scope(tmp_path):
    model = onnx.load(FOLDER / "model.onnx")
    for number, node in enumerate(model.graph.node):
        node.name = f"{node.op_type}_{number}"
    onnx.save(model, tmp_path / "old.onnx")
    assert "layers.2.up.weight" in tensors_in(tmp_path / "old.onnx")
    assert problems(tfdebug.inspect(tmp_path / "old.onnx")) == []


@pytest.mark.parametrize("raw", [True, False], ids=["raw", "typed"])
@pytest.mark.parametrize("type_name", REAL_TYPES)
def test_every_type_reads_as_the_library_reads_it(tmp_path, type_name, raw):
    data_type = TensorProto.DataType.Value(type_name)
    dtype = helper.tensor_dtype_to_np_dtype(data_type)
    array = (np.arange(1, 16) if "UINT" in type_name or "E8M0" in type_name else np.arange(-7, 8)).astype(dtype)
    if raw:
        proto = numpy_helper.from_array(array.reshape(3, 5), "t")
    else:
        proto = helper.make_tensor("t", data_type, (3, 5), array)
    expected = numpy_helper.to_array(proto).ravel()
    expected = (np.abs(expected) if "COMPLEX" in type_name else expected).astype(np.float64)
    tensor = tensors_in(write(tmp_path / "m.onnx", [proto]))["t"]
    assert tensor.shape == (3, 5)
    np.testing.assert_array_equal(values_of(tensor), expected)
    np.testing.assert_array_equal(values_of(tensor, 3, 10), expected[3:10])


def test_any_range_of_a_long_list_of_varints(tmp_path):
    numbers = np.random.default_rng(0).integers(-(2**40), 2**40, 60_000) >> np.arange(60_000) % 40
    tensor = tensors_in(write(tmp_path / "m.onnx", [helper.make_tensor("t", TensorProto.INT64, [60_000], numbers)]))[
        "t"
    ]
    for start in range(0, 60_000, 4_999):
        np.testing.assert_array_equal(values_of(tensor, start, min(start + 20_000, 60_000)), numbers[start:][:20_000])


def test_constant_nodes_and_subgraphs(tmp_path):
    branches = {
        f"{side}_branch": graph_of([numpy_helper.from_array(normal(8, 8, seed=seed), "fc.weight")])
        for seed, side in enumerate(("else", "then"))
    }
    nodes = [
        constant("conv2d_0.w_0", normal(4, 3, 3, 3)),
        helper.make_node("Conv", ["x", "conv2d_0.w_0"], ["y"]),
        helper.make_node("Constant", [], ["listed"], value_floats=[0.5, -2.0]),
        helper.make_node("If", ["flag"], ["z"], **branches),
    ]
    path = write(tmp_path / "m.onnx", nodes=nodes)
    assert [tensor.name for tensor in load_checkpoint(path).tensors] == ["conv2d_0.w_0", "fc.weight", "fc.weight (2)"]
    tensors = tensors_in(path)
    np.testing.assert_array_equal(values_of(tensors["fc.weight (2)"]), normal(8, 8, seed=1).ravel())
    assert values_of(tensors["listed"]).tolist() == [0.5, -2.0]


@pytest.mark.parametrize(("gain", "expected"), [(1, []), (np.nan, [("non-finite", "error")])])
def test_graph_constants_raise_no_alarm_unless_a_layer_takes_a_nan(tmp_path, gain, expected):
    arrays = {
        "fc.weight": normal(8, 8),
        "fill": np.full(64, -np.inf, np.float32),
        "floor": np.float32(-np.inf),
        "shape": np.zeros(4, np.int64),
    }
    ones, zeros = "/norm/Constant_output_0", "/norm/Constant_1_output_0"
    nodes = [
        helper.make_node("Where", ["mask", "fill", "x"], ["a"]),
        helper.make_node("Mul", ["a", "floor"], ["b"]),
        constant(ones, np.full(32, gain, np.float32)),
        constant(zeros, np.zeros(32, np.float32)),
        helper.make_node("InstanceNormalization", ["b", ones, zeros], ["c"]),
    ]
    initializers = [numpy_helper.from_array(np.asarray(array), name) for name, array in arrays.items()]
    report = tfdebug.inspect(write(tmp_path / "m.onnx", initializers, nodes))
    assert ([row.name for row in report.tensors], len(report.other_tensors)) == (["fc.weight"], 5)
    assert problems(report) == expected


def test_a_nan_in_an_unnamed_weight(tmp_path):
    weight = normal(8, 8)
    weight[2, 3] = np.nan
    nodes = [helper.make_node("MatMul", ["x", "onnx::MatMul_7"], ["y"], "/blocks/blocks.0/fc/MatMul")]
    report = tfdebug.inspect(write(tmp_path / "m.onnx", [numpy_helper.from_array(weight, "onnx::MatMul_7")], nodes))
    assert list(only(report, "non-finite", "error").tensors) == ["blocks.0.fc.weight"]


def test_a_sparse_initializer_is_listed_and_not_checked(tmp_path):
    parts = numpy_helper.from_array(normal(2), "fc.weight"), numpy_helper.from_array(np.array([0, 5]))
    path = write(tmp_path / "m.onnx", sparse_initializer=[helper.make_sparse_tensor(*parts, [4, 4])])
    assert tensors_in(path)["fc.weight"].shape == (4, 4)
    assert not tfdebug.inspect(path).complete


@pytest.mark.parametrize("raw", [True, False], ids=["raw", "typed"])
@pytest.mark.parametrize("rows", [7, 9])
def test_values_that_do_not_fit_their_shape(tmp_path, raw, rows):
    weight = normal(8, 8).astype(np.float16)
    proto = helper.make_tensor("fc.weight", TensorProto.FLOAT16, (8, 8), weight.tobytes() if raw else weight, raw=raw)
    proto.dims[0] = rows
    assert "fc.weight" in only(tfdebug.inspect(write(tmp_path / "m.onnx", [proto])), "damaged-file", "error").message


def test_truncated_model(tmp_path):
    (tmp_path / "m.onnx").write_bytes((FOLDER / "model.onnx").read_bytes()[:5000])
    assert (
        "truncated: it ends after 5,000" in only(tfdebug.inspect(tmp_path / "m.onnx"), "damaged-file", "error").message
    )


def test_truncated_missing_and_unfetched_external_data(copy):
    data = copy / "model.onnx_data"
    data.write_bytes(data.read_bytes()[:-100])
    assert "100 bytes are missing" in only(tfdebug.inspect(copy), "damaged-file", "error").message
    assert sum(bool(tensor.unreadable) for tensor in tensors_in(copy).values()) == 1
    data.write_text("version https://git-lfs.github.com/spec/v1\nsize 14336\n")
    assert "Git LFS pointer" in only(tfdebug.inspect(copy), "damaged-file", "error").message
    data.unlink()
    assert "model.onnx_data" in only(tfdebug.inspect(copy), "missing-shard", "error").message


@pytest.mark.parametrize("location", ["../outside", "{}/outside", "link"])
def test_data_outside_the_folder_is_not_read(tmp_path, location):
    (tmp_path / "outside").write_bytes(normal(8, 8).tobytes())
    (folder := tmp_path / "model").mkdir()
    (folder / "link").symlink_to(tmp_path / "outside")
    report = tfdebug.inspect(write(folder / "m.onnx", [external(location.format(tmp_path))]))
    assert "outside its folder" in note(report, "external-link").message
    assert (report.complete, len(report.sources)) == (False, 1)


def test_links_of_the_hugging_face_cache_are_followed(tmp_path):
    repository = tmp_path / "models--org--name"
    blobs = shutil.copytree(FOLDER / "external", repository / "blobs")
    (snapshot := repository / "snapshots" / "abc" / "onnx").mkdir(parents=True)
    for blob in blobs.iterdir():
        (snapshot / blob.name).symlink_to(f"../../../blobs/{blob.name}")
    assert set(relations(FOLDER / "model.onnx", snapshot / "model.onnx").values()) == {"identical"}


@settings(max_examples=100)
@given(st.data())
def test_mutated_and_truncated_files(tmp_path, data):
    shutil.copy(FOLDER / "external" / "model.onnx_data", tmp_path)
    typed = [helper.make_tensor(f"{code}.weight", code, (2, 3), np.arange(6)) for code in (1, 3, 10, 16, 22, 27)]
    original = data.draw(st.sampled_from([FOLDER / "external" / "model.onnx", write(tmp_path / "typed.onnx", typed)]))
    (tmp_path / "m.onnx").write_bytes(mutated(data, original.read_bytes()))
    check_is_judged_or_declined(tmp_path / "m.onnx")


@pytest.mark.parametrize("name", ["bn.running_var", "bn/moving_variance", "bn/moving_mean"])
def test_a_running_statistic_is_checked_however_small_it_is(tmp_path, name):
    values = numpy_helper.from_array(np.float32([1, 2, 3, np.nan]), name)
    weight = numpy_helper.from_array(normal(8, 8), "fc.weight")
    path = write(tmp_path / "model.onnx", [values, weight], [helper.make_node("Sub", ["x", name], ["y"])])
    assert list(only(tfdebug.inspect(path), "non-finite", "error").tensors) == [name]
