"""ONNX Runtime's quantized forms, against its own decoding and against their source."""

import re

import numpy as np
import onnx
import pytest
from format_checks import check_is_judged_or_declined, mutated, tensors_in, values_of
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper

import tfdebug
from tfdebug.loaders.checkpoints.load import load_checkpoint

from support import FIXTURES, normal, only, problems

FOLDER = FIXTURES / "onnxruntime"
FLOAT, SOURCE = FOLDER / "float.onnx", FOLDER / "source.safetensors"
FORMS = [path.stem for path in sorted(FOLDER.glob("*.npz"))]
each_form = pytest.mark.parametrize("form", FORMS)


def former_name(stored):
    return re.sub(r"(_Transposed)?(_quantized|(_DQ)?_Q\d)$", "", stored)


def edited(tmp_path, form, name, change):
    model = onnx.load(FOLDER / f"{form}.onnx")
    (tensor,) = (each for each in model.graph.initializer if re.fullmatch(name, each.name))
    tensor.CopyFrom(numpy_helper.from_array(np.asarray(change(numpy_helper.to_array(tensor))), tensor.name))
    onnx.save(model, path := tmp_path / "m.onnx")
    return path


def graph_of(nodes, constants):
    return helper.make_graph(
        nodes, "g", [], [], [numpy_helper.from_array(np.asarray(v), k) for k, v in constants.items()]
    )


def write(tmp_path, nodes, constants):
    onnx.save(helper.make_model(graph_of(nodes, constants)), path := tmp_path / "m.onnx")
    return path


def codes_of(*shape):
    return np.random.default_rng(0).integers(-127, 128, shape, np.int8)


@each_form
def test_values_and_errors_are_those_of_the_librarys_decoding(form):
    originals = {each.name: numpy_helper.to_array(each) for each in onnx.load(FLOAT).graph.initializer}
    ours = tensors_in(FLOAT)
    tensors, report = tensors_in(path := FOLDER / f"{form}.onnx"), tfdebug.compare(FLOAT, path)
    errors = {row.name: row.relative_l2 for row in report.tensors if row.quantization_b}
    decoded = dict(np.load(FOLDER / f"{form}.npz"))
    assert len(decoded) == len(errors) > 1
    for stored, expected in decoded.items():
        original = originals[former_name(stored)]
        (name,) = (name for name in errors if np.array_equal(values_of(ours[name]), original.ravel()))
        assert tensors[name].shape == expected.shape
        np.testing.assert_array_equal(values_of(tensors[name]), expected.ravel())
        np.testing.assert_array_equal(values_of(tensors[name], 1, 4), expected.ravel()[1:4])
        difference = (expected.T if "_Transposed" in stored else expected) - original
        assert errors[name] == pytest.approx(np.linalg.norm(difference) / np.linalg.norm(original), rel=1e-4)


@each_form
def test_a_sound_copy_has_its_sources_parameters_and_raises_no_alarm(form):
    path = FOLDER / f"{form}.onnx"
    assert tfdebug.inspect(path).verdict == "pass"
    assert tfdebug.architecture(path).summary.parameters == tfdebug.architecture(FLOAT).summary.parameters
    assert tfdebug.compare(FLOAT, path).verdict == tfdebug.compare(path, FLOAT).verdict == "pass"
    report = tfdebug.compare(SOURCE, path, exclude=["lstm.*"])  # the exporter rearranges an LSTM's gates
    assert report.verdict == "pass"
    for row in report.summary.quantization:
        assert row.worst_error < (1.3 * row.worst_expected_error if row.type != "onnx-int32" else 1e-3)


@pytest.mark.parametrize("form", ["dynamic", "dynamic-channel-reduced", "qoperator-channel", "qdq"])
def test_a_wrong_scale_is_a_quantization_error(tmp_path, form):
    path = edited(tmp_path, form, "conv.weight_scale", lambda scale: scale * np.float32(1.05))
    assert "conv.weight" in only(tfdebug.compare(FLOAT, path), "quantization-error", "warning").message


@pytest.mark.parametrize("value", [0, np.nan])
@pytest.mark.parametrize("name", ["conv.weight_scale", "/Relu_output_0_scale"])
def test_a_bad_scale_of_a_weight_or_an_activation(tmp_path, name, value):
    path = edited(tmp_path, "qdq-channel", name, lambda scale: np.full_like(scale, value))
    only(tfdebug.inspect(path), "bad-scale", "error")


def test_scales_that_do_not_fit_leave_the_weight_unread(tmp_path):
    path = edited(tmp_path, "qoperator-channel", "conv.weight_scale", lambda scale: scale[:-1])
    assert tfdebug.inspect(path).verdict == tfdebug.compare(FLOAT, path).verdict == "incomplete"


def test_a_missing_data_file_is_one_finding(tmp_path):
    model = onnx.load(FOLDER / "qdq-channel.onnx")
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    assert problems(tfdebug.compare(FOLDER / "qdq-channel.onnx", tmp_path / "m.onnx", expect_equal=True)) == []
    (tmp_path / "m.data").unlink()
    only(tfdebug.inspect(tmp_path / "m.onnx"), "missing-shard", "error")


@pytest.mark.parametrize(
    ("operator", "inputs"),
    [
        ("DynamicQuantizeMatMul", "x w s z"),
        ("MatMulIntegerToFloat", "x w xs s xz z"),
        ("QAttention", "x w b xs s m xz z"),
    ],
)
def test_operators_that_the_optimizer_fuses(tmp_path, operator, inputs):
    constants = {"w": codes_of(8, 12), "s": 0.01 + abs(normal(12)), "z": codes_of(12)}
    (tensor,) = load_checkpoint(write(tmp_path, [helper.make_node(operator, inputs.split(), ["y"])], constants)).tensors
    expected = (constants["w"].astype(np.float32) - constants["z"]) * constants["s"]
    np.testing.assert_array_equal(values_of(tensor), expected.ravel())


@pytest.mark.parametrize(("scale", "is_decoded"), [(np.float32(0.5), True), (np.arange(1, 9, dtype="f4"), False)])
def test_codes_that_are_transposed_first_need_one_scale_for_all(tmp_path, scale, is_decoded):
    nodes = [helper.make_node("Transpose", ["w_quantized"], ["t"]), helper.make_node("DequantizeLinear", "ts", ["y"])]
    path = write(tmp_path, nodes, {"w_quantized": codes_of(8, 8), "s": scale})
    assert ("w" in tensors_in(path), tfdebug.inspect(path).complete) == (is_decoded, is_decoded)


def test_each_branch_has_its_own_scale(tmp_path):
    def branch(codes, scale):
        return graph_of([helper.make_node("DequantizeLinear", [codes, "s"], ["y"])], {"s": np.float32(scale)})

    choice = helper.make_node("If", ["c"], ["y"], then_branch=branch("a.weight", 2), else_branch=branch("b.weight", 3))
    tensors = load_checkpoint(
        write(tmp_path, [choice], dict.fromkeys(("a.weight", "b.weight"), codes_of(4, 4)))
    ).tensors
    assert [values_of(tensor)[0] / codes_of(4, 4)[0, 0] for tensor in tensors] == [2, 3]


@settings(max_examples=150)
@given(st.data())
def test_mutated_and_truncated_files(tmp_path, data):
    (tmp_path / "m.onnx").write_bytes(
        mutated(data, (FOLDER / f"{data.draw(st.sampled_from(FORMS))}.onnx").read_bytes())
    )
    check_is_judged_or_declined(tmp_path / "m.onnx")
