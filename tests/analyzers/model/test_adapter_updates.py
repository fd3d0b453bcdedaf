import contextlib
import random
import re
from itertools import permutations

import numpy as np
import pytest

import tfdebug
from tfdebug.analyzers.model import adapter_settings
from tfdebug.analyzers.model.adapter_settings import AdapterSettings, is_left_out
from tfdebug.loaders.tensors.checkpoint import Component

from support import save

MODULE = "model.layers.12.self_attn.q_proj"
LEAVES = "alpha lora_E lora_magnitude_vector m lora_B.bias base_layer.weight base_layer.bias trainable_tokens_delta"
KEYS = """r lora_alpha alpha_pattern rank_pattern use_rslora use_dora init_r peft_type target_parameters target_modules
    trainable_token_indices fan_in_fan_out lora_parameters init_lora_weights"""
VALUES = [None, True, 0, -1, 1, 2, 2.5, 10**18, "", "ADALORA", "(", [], [0, 3], [-1, 9], ["down_proj"], {"up": 0}]


@pytest.mark.parametrize(
    "pattern",
    ["q_proj", "proj", "^q_proj", r"\d{2}\.\w+\.[qk]_proj", r"1\..*", r"(?!k)._proj", "k_proj|q_proj", "q_proj$", "q*"],
)
def test_a_pattern_applies_where_peft_applies_it(pattern):
    assert alphas({pattern: 2}, [MODULE]) == [1 + bool(re.match(rf"(.*\.)?({pattern})$", MODULE))]


def alphas(patterns, modules):
    config = {"lora_alpha": 1, "alpha_pattern": patterns}
    settings = AdapterSettings(Component("", config=config), {})
    return [settings.strength(config, module).value for module in modules]


def test_the_first_pattern_decides_among_names_and_expressions():
    patterns = ["q.proj", "2.self_attn.q_proj", "1..self_attn.q_proj", MODULE, f"x.{MODULE}", ".q_proj", "[kq]_proj"]
    for chosen in permutations(patterns, 3):
        matching = (alpha for alpha, each in enumerate(chosen, 2) if re.match(rf"(.*\.)?({each})$", MODULE))
        assert alphas({each: alpha for alpha, each in enumerate(chosen, 2)}, [MODULE]) == [next(matching, 1)]


def test_a_pattern_for_each_module_is_not_tried_on_every_other(monkeypatch):
    monkeypatch.delattr(adapter_settings, "_matches")
    patterns = {f"layers.{n // 128}.mlp.experts.{n % 128}.up_proj": n for n in range(6000)}
    assert alphas(patterns, [f"model.{name}" for name in patterns]) == list(range(6000))


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"target_modules": r".*\.[qv]_proj"}, False),
        ({"target_modules": "q_proj"}, True),
        ({"target_modules": "all-linear"}, False),
        ({"target_modules": ["q_proj"], "exclude_modules": r".*\.1\d\..*"}, True),
        ({"target_modules": "(.*)*x"}, False),
    ],
)
def test_targets_as_regular_expressions(config, expected):
    assert is_left_out(config, MODULE) == expected


@pytest.mark.parametrize("seed", range(60))
def test_any_shapes_and_settings_give_a_report_or_a_plain_error(tmp_path, seed):
    rng = random.Random(seed)

    def tensor(*usual):
        shape = usual if rng.random() < 0.75 else rng.choices([0, 1, 2, 4, 8], k=rng.randrange(5))
        return np.full(shape, rng.choice([0, 0.5, 1, 1, 1, np.inf])).astype(rng.choice(["f4"] * 8 + ["f2", "?"]))

    base = {"up.weight": (8, 4), "up.bias": (8,), "embed_tokens.weight": (8, 4), "mlp.experts.down_proj": (2, 8, 4)}
    adapter = {}
    for module in rng.sample(["up", "embed_tokens", "mlp.experts", "mlp.experts.1.down_proj"], 2):
        a, b = rng.choice([("lora_A.weight", "lora_B.weight")] * 4 + [("lora_a", "lora_b")])
        adapter |= {f"{module}.{a}": tensor(2, 4), f"{module}.{b}": tensor(8, 2)}
        for leaf in rng.sample(LEAVES.split(), rng.randrange(3)):
            adapter[f"{module}.{leaf}"] = tensor(*rng.choice([(8,), (8, 4), (2, 4), (2, 1), ()]))
    config = {"r": rng.choice([1, 2]), "trainable_token_indices": [0, 3]}
    save(tmp_path, adapter, adapter_config=config | {key: rng.choice(VALUES) for key in rng.sample(KEYS.split(), 2)})
    old, new = ({name: tensor(*shape) for name, shape in base.items()} for _ in range(2))
    for run in (
        lambda: tfdebug.compare(old, new, adapter=tmp_path),
        lambda: tfdebug.spectrum(tmp_path, base=old),
        lambda: tfdebug.inspect(tmp_path, base=old),
    ):
        with contextlib.suppress(tfdebug.TfdebugError):
            assert run().summary.headline
