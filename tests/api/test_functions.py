import ml_dtypes
import numpy as np
import pytest
import torch

import tfdebug

from support import normal


def test_every_public_name_resolves():
    assert all(getattr(tfdebug, name) for name in tfdebug.__all__)
    assert not hasattr(tfdebug, "nothing")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float8_e4m3fn", "int64", "bool"])
def test_torch_tensors_are_measured_as_their_values(dtype):
    tensor = (torch.from_numpy(normal(30, 20, std=9))).to(getattr(torch, dtype)).t()[1:]
    (row,) = tfdebug.inspect({"w": tensor}).tensors
    assert (row.dtype, row.shape, row.max) == (dtype, (19, 30), tensor.double().max())
    assert row.rows.largest == pytest.approx(float(tensor.double().norm(dim=1).max()))


def test_a_modules_parameters_and_tensors_without_values():
    layer = torch.nn.Linear(8, 4)
    assert tfdebug.inspect(dict(layer.named_parameters())).verdict == "pass"
    assert tfdebug.inspect({"w": torch.eye(3).to_sparse()}).tensors[0].zeros == 6
    assert tfdebug.inspect(layer.to("meta").state_dict()).verdict == "incomplete"


def test_arrays_are_left_as_they_were():
    array = np.array([1, np.nan, 3], ml_dtypes.bfloat16)
    array.flags.writeable = False
    assert tfdebug.inspect({"w": array}).tensors[0].nan == 1
    assert np.isnan(array[1])


@pytest.mark.parametrize("options", [{"cast": "int8"}, {"fail_on": "always"}, {"threads": 0}, {"ignore": "nope"}])
def test_a_bad_option_raises(options):
    with pytest.raises(tfdebug.TfdebugError):
        tfdebug.inspect({"w": np.ones(3)}, **options)
