import pytest

from tfdebug.loaders.tensors.parameter_names import RESERVED_PREFIX, WRAPPERS, is_parameter_key, without_wrappers


@pytest.mark.parametrize("wrapper", WRAPPERS, ids=lambda wrapper: wrapper.attribute)
def test_a_prefix_is_removed_at_any_depth_and_never_within_a_word(wrapper):
    assert without_wrappers(f"{wrapper.prefix}layers.0.{wrapper.prefix}weight") == "layers.0.weight"
    assert without_wrappers(f"my{wrapper.prefix}weight") == f"my{wrapper.prefix}weight"
    assert bool(RESERVED_PREFIX.search(f"fc.{wrapper.prefix}weight")) == wrapper.is_reserved


def test_a_bare_gamma_may_be_a_setting():
    assert [is_parameter_key(key) for key in ("gamma", "norm.gamma", "W_out")] == [False, True, True]
