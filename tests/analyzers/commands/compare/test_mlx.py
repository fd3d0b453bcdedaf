import numpy as np
import pytest

import tfdebug
from tfdebug.loaders.checkpoints.load import load_checkpoint
from tfdebug.loaders.tensors.reader import Reader

from support import FIXTURES, problems

MLX = FIXTURES / "quantizers/mlx-experts"


def with_numbered_experts():
    """Returns the MLX model's values, under the names that transformers saves."""
    weights = {}
    with Reader() as reader:
        for tensor in load_checkpoint(MLX).tensors:
            values = reader.values(tensor, 0, tensor.count).reshape(tensor.shape).astype(np.float32)
            if "switch_mlp" in tensor.name:
                weights |= {tensor.name.replace("switch_mlp", f"experts.{n}"): each for n, each in enumerate(values)}
            else:
                weights[tensor.name] = values
    return weights


@pytest.mark.parametrize("order", [1, -1])
def test_numbered_experts_are_paired_with_their_slices(order):
    report = tfdebug.compare(*(with_numbered_experts(), MLX)[::order])
    assert problems(report) == []
    assert [row.relative_l2 for row in report.tensors if row.matched_by == "fusion"] == [0] * 6


def test_a_stack_with_another_number_of_experts_is_not_paired():
    weights = with_numbered_experts()
    del weights["model.layers.0.mlp.experts.1.up_proj.weight"]
    assert ("missing-tensor", "warning") in problems(tfdebug.compare(weights, MLX))


def test_transformers_is_not_said_to_load_it():
    report = tfdebug.inspect(MLX, load=True)
    assert (report.verdict, problems(report)) == ("incomplete", [])
    assert any("only MLX can load" in each.reason for each in report.skipped)
