from functools import partial

import pytest
import torch

from tfdebug import TfdebugError, memory

from support import cli, decoder, save

OPTIMIZERS = {
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "amsgrad": partial(torch.optim.Adam, amsgrad=True),
    "sgd": torch.optim.SGD,
    "momentum": partial(torch.optim.SGD, momentum=0.9),
    "rmsprop": torch.optim.RMSprop,
    "adafactor": torch.optim.Adafactor,
}


def network():
    """With a tied head, buffers, and a weight of three dimensions."""
    parts = {"embed": torch.nn.Embedding(50, 8), "conv": torch.nn.Conv1d(8, 6, 3), "norm": torch.nn.BatchNorm1d(6)}
    model = torch.nn.ModuleDict(parts | {"lm_head": torch.nn.Linear(8, 50, bias=False)})
    model.lm_head.weight = model.embed.weight
    return model


def state_bytes(name, parameters):
    optimizer = OPTIMIZERS[name](parameters, lr=0.01)
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    return sum(value.nbytes for state in optimizer.state.values() for key, value in state.items() if key != "step")


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_the_bytes_are_those_of_a_real_optimizer(optimizer, dtype):
    model = network()
    torch.save(model.state_dict(), "model.pt")
    estimate = memory("model.pt", optimizer=optimizer, dtype=dtype).estimate
    buffers = sum(buffer.nbytes for buffer in model.buffers())
    parameters = list(model.to(getattr(torch, dtype or "float32")).parameters())
    assert estimate.optimizer_bytes == state_bytes(optimizer, parameters)
    assert estimate.gradient_bytes == sum(parameter.grad.nbytes for parameter in parameters)
    assert estimate.weight_bytes == buffers + sum(parameter.nbytes for parameter in parameters)


@pytest.mark.parametrize(("stage", "per_parameter"), [(1, 2 + 2 + 12 / 4), (2, 2 + 14 / 4), (3, 16 / 4)])
def test_mixed_precision_and_sharding_give_the_usual_bytes_a_parameter(stage, per_parameter):
    weights = decoder()
    estimate = memory(weights, dtype="bfloat16", master_weights=True, shards=4, zero_stage=stage).estimate
    assert estimate.total_bytes == per_parameter * sum(each.size for each in weights.values())


def test_it_is_called_an_estimate(tmp_path):
    outcome = cli("memory", save(tmp_path, decoder()), "--optimizer", "momentum", "--shards", "2")
    assert (outcome.code, outcome.out.startswith("PASS  An estimate")) == (0, True)


def test_a_part_of_a_model_is_incomplete(tmp_path):
    assert memory(save(tmp_path / "rank_0.safetensors", decoder())).verdict == "incomplete"


@pytest.mark.parametrize("options", [{"optimizer": "lamb"}, {"dtype": "int8"}, {"shards": 0}, {"zero_stage": 4}])
def test_a_bad_recipe_is_a_plain_error(options):
    with pytest.raises(TfdebugError, match=next(iter(options))):
        memory(decoder(), **options)
