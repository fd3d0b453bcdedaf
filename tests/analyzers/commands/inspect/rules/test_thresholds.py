import numpy as np
import pytest

import tfdebug
from tfdebug.analyzers.commands.inspect.rules import RULES

from support import decoder, save

UP = "model.layers.{}.mlp.up_proj.weight"
TABLE = "model.embed_tokens.weight"
MATRIX = UP.format(2)


def scaled(name, place, factor):
    def change(tensors):
        tensors[name][place] *= factor

    return change


def one_large_value(tensors):
    tensors[MATRIX][0, 0] = 10


def a_few_stuck_gains(tensors):
    for name, value in tensors.items():
        if "input_layernorm" in name:
            value[:] = 1
        elif value.ndim == 2:
            value[:] = value**3 * 200


def similar_chat_tokens(tensors):
    tensors[TABLE][1] = tensors[TABLE][2] * 1.01


# Each change is too mild for the default, and enough for the value beside it.
CASES = [
    ("outlier-values", "ratio", 50, one_large_value),
    ("outlier-values", "gap", 20, one_large_value),
    ("zero-run", "kib", 8, lambda tensors: tensors[MATRIX].ravel()[2047:5000].fill(0)),
    ("scale-outlier", "above", 5, scaled(MATRIX, ..., 10)),
    ("scale-outlier", "below", 5, scaled(MATRIX, ..., 0.1)),
    ("scale-outlier", "loose", 50, scaled("model.layers.2.input_layernorm.weight", ..., 100)),
    ("untrained-norms", "share", 0.3, a_few_stuck_gains),
    ("untrained-tokens", "norm", 0.01, scaled(TABLE, 500, 0.001)),
    ("untrained-tokens", "distance", 0.1, similar_chat_tokens),
    ("dead-units", "share", 0.001, scaled(MATRIX, 7, 0)),
    ("outlier-channels", "ratio", 3, scaled(MATRIX, 7, 5)),
    ("heavy-tails", "kurtosis", 1, scaled(MATRIX, 7, 5)),
    ("sparsity", "share", 0.01, scaled(MATRIX, np.s_[::4, ::4], 0)),
]


def test_every_threshold_has_a_case():
    assert {case[:2] for case in CASES} == {(rule.name, each.name) for rule in RULES for each in rule.thresholds}


@pytest.mark.parametrize(("rule", "threshold", "value", "change"), CASES)
def test_a_threshold_changes_the_result(tmp_path, rule, threshold, value, change):
    tensors = decoder()
    change(tensors)
    tokenizer = {
        "model": {"vocab": {f"t{token}": token for token in range(1200)}},
        "added_tokens": [{"id": token, "content": f"<{token}>"} for token in (1, 2)],
    }
    folder = save(tmp_path / "model", tensors, tokenizer=tokenizer, tokenizer_config={"eos_token": "<1>"})
    policy = tmp_path / "policy.toml"
    policy.write_text(f"[rules.{rule}]\n{threshold} = {value}\n")
    assert rule not in [finding.rule for finding in tfdebug.inspect(folder).findings]
    assert rule in [finding.rule for finding in tfdebug.inspect(folder, config=policy).findings]
