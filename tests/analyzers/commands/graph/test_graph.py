import sys
from functools import partial
from xml.etree import ElementTree

import onnx
import pytest
import torch
from recorded_training import Net
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import tfdebug
from tfdebug import graph

from support import FIXTURES, cli, note, only, problems

MODEL = """
<ir_version: 8, opset_import: ["" : 13]>
model (float[batch, 2, 3] x) => (float[batch, 2] y)
<float[6, 2] w = {1,2,3,4,5,6,7,8,9,10,11,12}, float[2] b = {1, 2}, float[1] spare = {1}, int64[1] first = {0},
 int64[1] rest = {-1}>
{
    sizes = Shape(x)
    rows = Gather(sizes, first)
    target = Concat<axis = 0>(rows, rest)
    flat = Reshape(x, target)
    product = MatMul(flat, w)
    sum = Add(product, b)
    y = Relu(sum)
    lost = Neg(spare)
}
"""


def written(folder, text=MODEL):
    onnx.save(onnx.parser.parse_model(text), path := folder / "model.onnx")
    return path


def test_figures_of_a_graph_that_computes_its_shapes(tmp_path):
    report = graph(written(tmp_path), dim={"batch": 5})
    summary = report.summary
    assert (summary.flops, summary.activation_bytes, summary.peak_activation_bytes) == (2 * 5 * 6 * 2, 3 * 40, 2 * 40)
    assert [report.nodes[place].operator for place in summary.longest_path] == ["Reshape", "MatMul", "Add", "Relu"]
    assert (summary.fusable, problems(report)) == ({"product and bias": 1}, [])
    assert note(report, "unused-weights").tensors == ["spare"]
    assert "lost" in note(report, "unused-nodes").message


def test_an_old_opset_computes_shapes_by_its_own_rules(tmp_path):
    old = MODEL.replace(": 13", ": 11").replace("int64[1] first", "int64 first")
    old = old.replace("rows = Gather(sizes, first)", "size = Gather(sizes, first) rows = Unsqueeze<axes = [0]>(size)")
    assert graph(written(tmp_path, old), dim={"batch": 5}).summary.flops == 2 * 5 * 6 * 2


def test_the_flops_of_a_function_are_unknown_and_not_zero(tmp_path):
    function = '<domain: "own", opset_import: ["" : 13]> Layer (a, b) => (c) { c = MatMul(a, b) }'
    path = written(tmp_path, MODEL.replace("MatMul", "own.Layer") + function)
    assert graph(path, dim={"batch": 5}).summary.flops is None


def test_unknown_shapes_say_how_to_get_them(tmp_path, monkeypatch):
    report = graph(path := written(tmp_path))
    assert report.summary.flops is None
    assert "--dim batch=N" in report.skipped[0].reason
    assert cli("graph", path, "--dim", "other=1").code == 2
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert "extra `onnx`" in graph(path, dim={"batch": 1}).skipped[0].reason


@pytest.mark.parametrize("operand", ["y", "nowhere"])
def test_a_cycle_or_a_loose_end_is_damage(tmp_path, operand):
    only(graph(written(tmp_path, MODEL.replace("Add(product", f"Add({operand}"))), "damaged-file", "error")


def test_a_value_that_two_nodes_give_out_is_damage(tmp_path):
    only(graph(written(tmp_path, MODEL.replace("lost =", "sum ="))), "damaged-file", "error")


def test_a_recorded_graph_has_the_flops_that_torch_counts(tmp_path):
    layers = (
        nn.Conv2d(4, 6, 3, groups=2),
        nn.BatchNorm2d(6),
        nn.ReLU(),
        nn.ConvTranspose2d(6, 6, 2, 2),
        nn.Linear(12, 5),
    )
    model, x = nn.Sequential(*layers), torch.randn(2, 4, 8, 8)
    model.spare = nn.Parameter(torch.ones(2))
    report = recorded_graph(tmp_path, model, x)
    assert report.summary.flops == counted_flops(model, x)
    assert report.summary.fusable == {"convolution and batch norm": 1}
    assert only(report, "unused-weights", "warning").tensors == ["spare"]


def test_drawings(tmp_path):
    for name in ("g.svg", "g.dot"):
        assert cli("graph", written(tmp_path), "--dim", "batch=1", "--draw", tmp_path / name).code == 0
    assert len(ElementTree.parse(tmp_path / "g.svg").findall("{*}g")) == 4
    assert (tmp_path / "g.dot").read_text().count("->") == 3


def test_weights_have_no_graph():
    outcome = cli("graph", FIXTURES / "demo")
    assert (outcome.code, "tfdebug architecture" in outcome.err) == (2, True)


def counted_flops(function, *operands):
    with FlopCounterMode(display=False) as counter:
        function(*operands)
    return counter.get_total_flops()


def lstm(x, weights, recurrent):
    return [(row @ weights[0].T, torch.zeros(len(row), recurrent.shape[2]) @ recurrent[0].T) for row in x]


@pytest.mark.parametrize(
    ("operator", "shapes", "function"),
    [
        ("Conv<group = 2, strides = [2, 2]>", [(2, 4, 9, 9), (6, 2, 3, 3)], partial(torch.conv2d, stride=2, groups=2)),
        ("ConvTranspose<strides = [2]>", [(2, 4, 9), (4, 5, 3)], partial(torch.conv_transpose1d, stride=2)),
        ("Gemm<transA = 1, transB = 1>", [(3, 5), (7, 3)], lambda a, b: a.T @ b.T),
        ("MatMul", [(3, 5), (2, 4, 5, 7)], torch.matmul),
        ('Einsum<equation = "bqd, bkd -> bqk">', [(2, 3, 5), (2, 7, 5)], partial(torch.einsum, "bqd,bkd->bqk")),
        ("LSTM<hidden_size = 3>", [(5, 2, 7), (1, 12, 7), (1, 12, 3)], lstm),
    ],
)
def test_each_formula_gives_what_torch_counts(tmp_path, operator, shapes, function):
    names = "abc"[: len(shapes)]
    inputs = ", ".join(f"float{list(shape)} {name}" for name, shape in zip(names, shapes, strict=True))
    text = f'<ir_version: 8, opset_import: ["" : 17]> model ({inputs}) => (y) {{ y = {operator}({", ".join(names)}) }}'
    report = graph(written(tmp_path, text))
    assert (report.summary.flops, report.findings) == (counted_flops(function, *map(torch.ones, shapes)), [])


def recorded_graph(folder, model, x):
    with tfdebug.record(model, folder, dumps={"graph": tfdebug.Trigger(every=1)}):
        model(x).sum().backward()
    return graph(folder)


@pytest.mark.parametrize("layer", [nn.ConvTranspose1d(4, 4, 3, 2, 1), nn.Conv1d(4, 4, 4, padding=3, groups=4)])
def test_a_recorded_convolution_that_widens_is_told_from_a_transposed_one(tmp_path, layer):
    x = torch.ones(2, 4, 3 + 2 * layer.transposed, requires_grad=True)
    report = recorded_graph(tmp_path, layer, x)
    assert (report.summary.flops, report.findings) == (counted_flops(layer, x), [])


def test_fused_attention_costs_what_its_products_do(tmp_path):
    layer, x = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True), torch.randn(2, 5, 16)
    report = recorded_graph(tmp_path, layer, x)
    assert any(node.operator.startswith("ScaledDotProduct") for node in report.nodes)
    with sdpa_kernel(SDPBackend.MATH):
        assert report.summary.flops == counted_flops(layer, x)


def test_a_checkpointed_block_hides_its_flops_and_its_weights(tmp_path):
    report = recorded_graph(tmp_path, Net(reentrant=True), torch.randn(4, 8))
    assert (report.summary.flops, problems(report)) == (None, [])
    assert report.skipped[0].reason.endswith("(CheckpointFunction): no formula is known")


def test_an_einsum_that_broadcasts_has_no_formula(tmp_path):
    text = MODEL.replace("MatMul", 'Einsum<equation = "...i,ij->...j">')
    assert graph(written(tmp_path, text), dim={"batch": 5}).skipped[0].reason.endswith("no formula is known")


def test_findings_reach_the_session(tmp_path):
    with tfdebug.DebugSession() as session:
        session.computation_graph_analyzer.analyze(written(tmp_path), dim={"batch": 1})
    assert note(session.report, "unused-weights").tensors == ["spare"]
