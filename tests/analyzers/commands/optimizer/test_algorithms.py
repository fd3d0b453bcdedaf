"""Each formula is used for its own algorithm only. The oracle is the step that the optimizer really took last."""

import json
from contextlib import suppress

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mutation import damaged
from safetensors.numpy import load_file
from torch_versions import needs_muon
from transformers.optimization import Adafactor

import tfdebug
from tfdebug.analyzers.commands.optimizer import estimates
from tfdebug.loaders.checkpoints.optimizers import load_optimizer
from tfdebug.loaders.tensors.reader import Reader

from support import FIXTURES, only, problems

SAVED = FIXTURES / "optimizers"
STEPS = json.loads((SAVED / "steps.json").read_text())
TOLERANCES = {
    "bnb-adam": 0.02,  # its state is rounded to 8 bits after the step
    "bnb-lion": 0.02,
    **dict.fromkeys(["timm-adamw", "timm-lion", "timm-rmsproptf", "timm-rmsproptf-rate-outside"], 1e-3),
}


def stepped(make, shapes=((40, 24), (24, 64)), gradient=torch.randn_like):
    """Returns the report on 30 steps, and the RMS of each weight's last."""
    torch.manual_seed(0)
    weights = {f"w{place}": torch.randn(shape).requires_grad_() for place, shape in enumerate(shapes)}
    optimizer = make(list(weights.values()))
    for _ in range(30):
        before = [weight.detach().clone() for weight in weights.values()]
        for weight in weights.values():
            weight.grad = gradient(weight)
        optimizer.step()
    steps = [float((w.detach() - old).square().mean().sqrt()) for w, old in zip(weights.values(), before, strict=True)]
    return tfdebug.optimizer(optimizer.state_dict(), weights={k: w.detach() for k, w in weights.items()}), steps


def updates(report):
    return [row.update_rms for row in report.parameters]


@pytest.mark.parametrize("name", sorted(STEPS.keys() - {"timm-adafactor"}))
def test_other_libraries_get_their_real_step_or_no_figure(name):
    report = tfdebug.optimizer(SAVED / f"{name}.pt")
    assert (problems(report), report.complete) == ([], True)
    if name in TOLERANCES:
        assert {row.name: row.update_rms for row in report.parameters} == pytest.approx(STEPS[name], TOLERANCES[name])
    else:
        assert updates(report) == [None] * 3
        assert "updates" in [each.check for each in report.skipped]


@pytest.mark.parametrize("name", ["timm-lamb", "timm-novograd", "prodigy"])
def test_an_unknown_algorithm_is_checked_for_nan_alone(name):
    saved = torch.load(SAVED / f"{name}.pt")
    saved["optimizer"]["state"][0]["exp_avg_sq"].fill_(-1)
    assert problems(tfdebug.optimizer(saved["optimizer"], weights=saved["model"])) == []
    saved["optimizer"]["state"][0]["exp_avg_sq"].fill_(torch.nan)
    only(tfdebug.optimizer(saved["optimizer"]), "non-finite", "error")


@pytest.mark.parametrize("name", ["bnb-adam", "bnb-ademamix"])
def test_8_bit_state_decodes_as_bitsandbytes_does(name):
    slots = load_optimizer(SAVED / f"{name}.pt", None).parameters[0].slots
    with Reader() as reader:
        for key, slot in slots.items():
            expected = load_file(SAVED / "decoded.safetensors")[f"{name}/{key}"].ravel()
            for start, stop in ((0, slot.count), (255, 513), (slot.count - 590, slot.count - 1)):
                np.testing.assert_allclose(reader.values(slot, start, stop), expected[start:stop], rtol=1e-6)


@pytest.mark.parametrize("name", ["ASGD", "Adadelta", "Adagrad", "Adamax", "NAdam", "RMSprop", "Rprop"])
def test_a_step_that_needs_the_last_gradient_has_no_figure(name):
    report, _ = stepped(getattr(torch.optim, name))
    assert (updates(report), problems(report)) == ([None, None], [])


@pytest.mark.parametrize("gradient", [torch.randn_like, torch.ones_like])
@pytest.mark.parametrize("momentum", [0.5, 0.9, 0.99])
def test_nesterovs_step_is_estimated(momentum, gradient):
    report, steps = stepped(lambda weights: torch.optim.SGD(weights, 1e-3, momentum, nesterov=True), gradient=gradient)
    assert updates(report) == pytest.approx(steps, 0.26 if momentum == 0.5 else 0.16)
    assert all(row.update_is_estimated for row in report.parameters)


class ScriptsAdam(torch.optim.Adam):
    def state_dict(self):
        saved = super().state_dict()
        groups = [{key: group[key] for key in ("params", *self.kept)} for group in saved["param_groups"]]
        return {"state": {id: own | {"step": 30} for id, own in saved["state"].items()}, "param_groups": groups}


@pytest.mark.parametrize(
    ("beta2", "decay", "is_estimated"),
    [(0.85, ["weight_decay"], True), (0.999, [], False), (0.999, ["weight_decay"], None)],
)
def test_a_scripts_adam_has_a_figure_unless_radams_would_be_another(monkeypatch, beta2, decay, is_estimated):
    monkeypatch.setattr(ScriptsAdam, "kept", ["lr", "betas", "eps", *decay], raising=False)
    report, steps = stepped(lambda weights: ScriptsAdam(weights, 0.01, (0.9, beta2)))
    assert updates(report) == ([None, None] if is_estimated is None else pytest.approx(steps, 1e-3))
    assert (report.summary.algorithms, report.parameters[0].update_is_estimated) == (["adam"], bool(is_estimated))


def test_keys_that_a_script_adds_to_a_group_change_nothing():
    report, steps = stepped(lambda weights: torch.optim.Adam([{"params": weights, "layer_id": 3, "tag": "body"}], 0.01))
    assert updates(report) == pytest.approx(steps, 1e-3)


def test_groups_that_name_no_algorithm_say_what_was_assumed():
    saved = torch.load(SAVED / "timm-radam.pt")["optimizer"]
    assert "no update is computed for early steps" in tfdebug.optimizer(saved).skipped[0].reason
    for own in saved["state"].values():
        own["step"] = torch.tensor(30.0)
    report = tfdebug.optimizer(saved)
    assert (report.summary.algorithms, "Adam was assumed" in report.skipped[0].reason) == (["adam"], True)


@pytest.mark.parametrize("name", ["bnb-ademamix", "timm-adafactor"])
@given(data=st.data())
def test_damaged_state_gives_a_report_or_a_plain_error(tmp_path_factory, name, data):
    path = tmp_path_factory.getbasetemp() / f"damaged-{name}.pt"
    path.write_bytes(data.draw(damaged((SAVED / f"{name}.pt").read_bytes())))
    with suppress(tfdebug.TfdebugError):
        report = tfdebug.optimizer(path, threads=1)
        assert report.parameters or report.findings


def muon(weights):
    return torch.optim.Muon(weights)


@pytest.mark.parametrize("value", [None, -1, 0, 10**400, 1e308, torch.nan, "x", [], [[], {}, 1], True])
@pytest.mark.parametrize(
    "make", [pytest.param(muon, marks=needs_muon), torch.optim.Adafactor, torch.optim.RAdam, Adafactor]
)
def test_any_value_of_a_setting_gives_a_report(make, value):
    weight = torch.ones(4, 3, requires_grad=True)
    weight.grad, optimizer = torch.eye(4, 3), make([weight])
    optimizer.step()
    saved = optimizer.state_dict()
    for key in saved["param_groups"][0].keys() - {"params"}:
        changed = saved | {"param_groups": [saved["param_groups"][0] | {key: value}]}
        (row,) = tfdebug.optimizer(changed, weights={"w": weight.detach()}, threads=1).parameters
        assert row.update_rms is None or 0 <= row.update_rms < torch.inf


def of_low_rank(weight):
    return torch.randn(len(weight), 3) @ torch.eye(3, weight.shape[1])


@needs_muon
@pytest.mark.parametrize("gradient", [torch.randn_like, of_low_rank])
@pytest.mark.parametrize("settings", [{}, {"nesterov": False, "adjust_lr_fn": "match_rms_adamw", "ns_steps": 3}])
def test_muon(monkeypatch, settings, gradient):
    monkeypatch.setattr(estimates, "_BLOCK", 500)
    report, steps = stepped(lambda weights: torch.optim.Muon(weights, 0.01, 0, **settings), gradient=gradient)
    assert updates(report) == pytest.approx(steps, 0.02 if settings else 0.2)
    assert [row.update_is_estimated for row in report.parameters] == [not settings] * 2
    assert (problems(report), all(row.update_ratio for row in report.parameters)) == ([], True)


@needs_muon
def test_muon_extrapolates_from_a_part_of_a_large_matrix(monkeypatch):
    monkeypatch.setattr(estimates, "_MAX_SIDE", 32)
    report, steps = stepped(lambda weights: torch.optim.Muon(weights, 0.01, 0, nesterov=False), [(96, 200), (200, 96)])
    assert updates(report) == pytest.approx(steps, 0.1)
    assert all(row.update_is_estimated for row in report.parameters)


@pytest.mark.parametrize(
    "make",
    [
        torch.optim.Adafactor,
        Adafactor,
        lambda weights: Adafactor(weights, 0.01, scale_parameter=False, relative_step=False, clip_threshold=0.5),
    ],
)
def test_adafactor_is_estimated_from_its_rate_and_the_rows_that_have_gradients(make):
    def gradient(weight):
        return torch.randn_like(weight).index_fill(0, torch.arange(len(weight) // 2), 0)

    report, steps = stepped(make, [(40, 24), (600,)], gradient)
    assert updates(report) == pytest.approx(steps, 0.3 if make.__name__ == "<lambda>" else 0.08)
    assert (problems(report), all(row.update_is_estimated for row in report.parameters)) == ([], True)


def test_adafactors_estimate_is_too_high_while_gradients_shrink():
    report = tfdebug.optimizer(SAVED / "timm-adafactor.pt")
    ratios = {row.name: row.update_rms / STEPS["timm-adafactor"][row.name] for row in report.parameters}
    assert min(ratios.values()) > 0.999
    assert max(ratios["0.weight"], ratios["2.weight"]) < 1.25
    assert any("is an estimate" in each.reason for each in report.skipped)


def test_adafactor_with_momentum_saves_its_update():
    report, steps = stepped(lambda weights: Adafactor(weights, beta1=0.9), [(40, 24), (600,)])
    assert updates(report) == pytest.approx(steps, 1e-3)
    assert not any(row.update_is_estimated for row in report.parameters)
