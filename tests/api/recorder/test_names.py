import pytest
import torch

from tfdebug._recorder.names import modules_of, tensors_of


@pytest.mark.parametrize(("attribute", "prefix"), [("_orig_mod", ""), ("_forward_module", ""), ("module", "module.")])
def test_only_a_wrappers_attribute_is_left_out_of_the_names(attribute, prefix):
    model = torch.nn.ModuleDict({attribute: torch.nn.ModuleDict({"fc": torch.nn.Linear(2, 2)})})
    assert list(tensors_of(modules_of(model))) == [f"{prefix}fc.weight", f"{prefix}fc.bias"]
