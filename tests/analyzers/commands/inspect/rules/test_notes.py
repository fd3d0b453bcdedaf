import numpy as np
import pytest

import tfdebug

from support import decoder, note

UP = "model.layers.{}.mlp.up_proj.weight"


def test_a_plain_model_draws_no_note():
    assert tfdebug.inspect(decoder()).findings == []


@pytest.mark.parametrize(
    ("rule", "place", "factor"),
    [
        ("dead-units", np.s_[::16], 0),
        ("outlier-channels", np.s_[:, 7], 30),
        ("heavy-tails", np.s_[7], 30),
        ("sparsity", np.s_[::2, ::2], 0),
    ],
)
def test_a_note_does_not_count(rule, place, factor):
    tensors = decoder()
    tensors[UP.format(2)][place] *= factor
    report = tfdebug.inspect(tensors)
    assert report.verdict == "pass"
    assert note(report, rule).tensors == [UP.format(2)]


@pytest.mark.parametrize(("mask", "fits"), [(0xFFFF0000, "bfloat16"), (0xFFFFE000, "float16")])
def test_wasted_precision(mask, fits):
    tensors = {name: (value.view(np.uint32) & np.uint32(mask)).view(np.float32) for name, value in decoder().items()}
    assert note(tfdebug.inspect(tensors), "wasted-precision").evidence["dtype"] == fits
