import numpy as np
import pytest

from tfdebug.analyzers.model.adapters import has_adapter_name, without_adapter_name
from tfdebug.analyzers.model.matching import match_live_names
from tfdebug.analyzers.model.roles import names_an_expert
from tfdebug.loaders.tensors.in_memory import describe


@pytest.mark.parametrize(
    ("live", "saved"),
    [
        ("q.lora_A.default.weight", "q.lora_A.weight"),
        ("q.lora_B.french.bias", "q.lora_B.bias"),
        ("q.lora_A.french", "q.lora_A"),
        ("wte.lora_embedding_A.french", "wte.lora_embedding_A"),
        ("score.modules_to_save.french.weight", "score.weight"),
        ("q.lora_magnitude_vector.default.weight", "q.lora_magnitude_vector.weight"),
        ("k.ia3_l.default", "k.ia3_l"),
    ],
)
def test_a_live_parameter_is_matched_without_its_adapters_name(live, saved):
    assert (without_adapter_name(live), has_adapter_name(saved)) == (saved, False)
    assert match_live_names([describe(live, np.ones(2))], [describe(saved, np.ones(2))]) == {0: 0}


@pytest.mark.parametrize("name", ["mlp.experts.0.weight", "mlp/experts/0/kernel", "expert_3.weight"])
def test_an_expert_is_known_under_any_separator(name):
    assert names_an_expert(name)
