"""A model against its export to ONNX."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import tfdebug

from support import decoder, normal, only, problems

QUERY, KEY = (f"model.layers.1.self_attn.{part}_proj.weight" for part in "qk")
TABLE = "model.embed_tokens.weight"


def is_linear(name):
    return name.endswith(("proj.weight", "head.weight"))


def transposed(tensors):
    return {name: value.T if is_linear(name) else value for name, value in tensors.items()}


@pytest.fixture
def compare(tmp_path):
    """Compares a source with a graph that takes some tensors, named as torch names them, in both orders."""

    def run(source, tensors, operator="MatMul", attributes=None, has_scopes=True, copies=None, **options):
        nodes = [helper.make_node("Identity", [stored], [name]) for name, stored in (copies or {}).items()]
        constants = []
        for number, (name, value) in enumerate(tensors.items()):
            stored = f"onnx::MatMul_{number}" if is_linear(name) else name
            constants.append(numpy_helper.from_array(np.ascontiguousarray(value), stored))
            scope = f"/{name.removesuffix('.weight')}/{operator}" if has_scopes else ""
            kind, more = (operator, attributes or {}) if is_linear(name) else ("Add", {})
            nodes.append(helper.make_node(kind, ["x", stored], [f"y{number}"], scope, **more))
        onnx.save(helper.make_model(helper.make_graph(nodes, "g", [], [], constants)), path := tmp_path / "m.onnx")
        report, backward = tfdebug.compare(source, path, **options), tfdebug.compare(path, source, **options)
        assert problems(backward) == problems(report)
        return report

    return run


def test_transposes_a_tied_head_and_an_unused_pooler_are_equal(compare):
    source = decoder() | {"pooler.dense.weight": normal(64, 64)}
    report = compare(source, transposed(decoder() | {"lm_head.weight": source[TABLE]}), expect_equal=True)
    assert (problems(report), report.summary.model.relative_l2, report.skipped) == ([], 0, [])
    assert report.summary.conversion.conventions == {"the transposition": 37, "left out by design": 1}


def test_the_graph_says_whether_a_matrix_is_transposed(compare):
    gemm = {"operator": "Gemm", "attributes": {"transB": 1}}
    assert problems(compare(decoder(), decoder(), **gemm, expect_equal=True)) == []
    finding = only(compare(decoder(), decoder() | {QUERY: decoder()[QUERY].T}, **gemm), "conversion-error", "error")
    assert f"the transposition was wrongly applied to {QUERY}" in finding.message


def test_a_source_may_store_inputs_first_as_gpt2_does(compare):
    assert problems(compare(transposed(decoder()), transposed(decoder()), expect_equal=True)) == []


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (lambda t: {QUERY: t[QUERY].T}, f"the transposition is missing from {QUERY}"),
        (lambda t: {QUERY: t[KEY], KEY: t[QUERY]}, f"{KEY} and {QUERY} are swapped"),
        (lambda t: {QUERY: normal(64, 64)}, f"the values bear no resemblance to the source in {QUERY}"),
    ],
)
def test_each_mistake_is_one_finding(compare, change, fault, dtype):
    right = transposed(decoder())
    report = compare(decoder(), {name: value.astype(dtype) for name, value in (right | change(right)).items()})
    assert only(report, "conversion-error", "error").evidence["faults"] == [fault]


def test_a_folded_scale_is_no_error(compare):
    assert problems(compare(decoder(), transposed(decoder() | {QUERY: decoder()[QUERY] / 4}))) == []


def test_equal_weights_are_stored_once(compare):
    first, second = (f"model.layers.{layer}.input_layernorm.weight" for layer in (0, 1))
    source = decoder() | {second: decoder()[first]}
    stored = {name: value for name, value in transposed(source).items() if name != second}
    assert problems(compare(source, stored, copies={second: first}, expect_equal=True)) == []


def test_matrices_without_names_are_said_to_be_partly_checked(compare):
    report = compare(decoder(), transposed(decoder()), has_scopes=False, expect_equal=True)
    assert problems(report) == []
    assert report.summary.headline.endswith("the conversion is only partly checked.")


def test_a_computed_constant_is_no_added_weight(compare):
    assert problems(compare(decoder(), transposed(decoder()) | {"val_7": normal(1, 8, 8)}, expect_equal=True)) == []


def test_folded_batch_norms_are_not_checked(compare):
    report = compare(decoder() | {"stem.bn.running_mean": normal(64)}, transposed(decoder()))
    assert "batch norms seem to be folded" in report.summary.conversion.not_checked[0]
