"""State from torch's own optimizers; the step that they really took is the oracle."""

import copy
import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch_versions import needs_muon

import tfdebug
from tfdebug.analyzers.compute.kernels.records import TILE
from tfdebug.analyzers.compute.measure import tasks

from support import FIXTURES, cli, only, problems


def train(make=torch.optim.Adam, dtype=torch.float32, steps=30, **settings):
    """Returns the model, the optimizer, and the last step that each parameter took."""
    torch.manual_seed(0)
    layers = [torch.nn.Linear(20, 2000), torch.nn.Tanh(), torch.nn.Linear(2000, 9), torch.nn.LayerNorm(9)]
    model = torch.nn.Sequential(*layers).to(dtype)
    optimizer = make(model.parameters(), **{"lr": 1e-4} | settings)
    for _ in range(steps):
        before = [p.detach().clone() for p in model.parameters()]
        optimizer.zero_grad()
        (model(torch.randn(8, 20, dtype=dtype)) - torch.randn(8, 9, dtype=dtype)).square().mean().backward()
        optimizer.step()
    return model, optimizer, [p.detach() - old for p, old in zip(model.parameters(), before, strict=True)]


def judged(model, optimizer, damage=lambda state: None, **options):
    state = copy.deepcopy(optimizer.state_dict())
    damage(state)
    return tfdebug.optimizer(state, weights=model.state_dict(), **options)


@pytest.fixture(scope="module")
def adam():
    return train()[:2]


@pytest.mark.parametrize(
    ("make", "settings", "algorithm"),
    [
        (torch.optim.Adam, {}, "adam"),
        (torch.optim.AdamW, {"weight_decay": 0, "amsgrad": True, "betas": (0.8, 0.9), "eps": 1e-5}, "adam"),
        (torch.optim.RAdam, {"eps": 1e-4}, "radam"),
        (torch.optim.RAdam, {"steps": 4}, "radam"),
        (torch.optim.SGD, {"momentum": 0.9}, "sgd"),
        (torch.optim.RMSprop, {"momentum": 0.5}, "rmsprop"),
    ],
)
def test_the_update_is_the_step_that_torch_took(monkeypatch, make, settings, algorithm):
    monkeypatch.setattr(tasks, "PIECE", 4 * TILE)
    model, optimizer, steps = train(make, torch.float64, **settings)
    report = judged(model, optimizer)
    assert (report.summary.algorithms, problems(report)) == ([algorithm], [])
    for row, step, (name, weight) in zip(report.parameters, steps, model.state_dict().items(), strict=True):
        assert (row.name, row.name_is_inferred) == (name, True)
        assert (row.update_rms, row.update_ratio) == pytest.approx(
            (float(step.square().mean().sqrt()), float(step.norm() / weight.norm()))
        )


def test_settings_may_be_tensors(adam):
    tensors = {"lr": torch.tensor(1e-4).double(), "betas": tuple(torch.tensor([0.9, 0.999], dtype=torch.float64))}
    rows = judged(*adam, lambda s: s["param_groups"][0].update(tensors)).parameters
    assert [row.update_rms for row in rows] == pytest.approx([row.update_rms for row in judged(*adam).parameters])


def test_shares_against_torch():
    model, optimizer, _ = train(dtype=torch.bfloat16, eps=1e-2, lr=3e-4)
    for row, weight in zip(judged(model, optimizer).parameters, model.parameters(), strict=True):
        m, v = (optimizer.state[weight][key].double() for key in ("exp_avg", "exp_avg_sq"))
        root, weight = (v / (1 - 0.999**30)).sqrt(), weight.detach()
        update = 3e-4 * m / (1 - 0.9**30) / (root + 1e-2)
        assert row.epsilon_share == pytest.approx(float((root < 1e-2).double().mean()))
        assert row.lost_share == pytest.approx(
            float(((weight.double() - update).bfloat16() == weight)[update != 0].double().mean()), abs=1e-4
        )


def test_damage_to_adafactor():
    model, adafactor, _ = train(torch.optim.Adafactor)
    report = judged(model, adafactor)
    assert (report.summary.algorithms, report.verdict, report.parameters[0].name) == (["adafactor"], "pass", "0.weight")
    only(judged(model, adafactor, lambda s: s["state"][0]["row_var"].mul_(-1)), "invalid-optimizer-state", "error")


@needs_muon
def test_damage_to_muon():
    model, muon, _ = train(lambda params, lr: torch.optim.Muon([p for p in params if p.ndim == 2], lr), steps=2)
    assert (judged(model, muon).summary.algorithms, judged(model, muon).verdict) == (["muon"], "pass")
    only(judged(model, muon, lambda s: s["state"][1]["momentum_buffer"][0].fill_(torch.nan)), "non-finite", "error")


def test_lion_and_8_bit_state():
    group = {"params": [0], "lr": 0.01, "betas": (0.9, 0.99), "eps": 0.0}
    (row,) = tfdebug.optimizer(
        {"state": {0: {"exp_avg": torch.tensor([3.0, -1, 0, 0])}}, "param_groups": [group]}
    ).parameters
    assert (row.algorithm, row.update_rms) == ("lion", pytest.approx(0.01 * 0.5**0.5))
    codes, table, scales = (
        torch.randint(1, 256, (5000,), dtype=torch.uint8),
        torch.linspace(0, 1, 256),
        torch.rand(20) + 1,
    )
    packed = {"state1": codes, "state2": codes, "qmap1": table, "qmap2": table, "absmax1": scales, "absmax2": scales}
    value = table[codes.long()] * scales.repeat_interleave(256)[:5000]
    report = tfdebug.optimizer({"state": {0: {"step": 9000, **packed}}, "param_groups": [group]})
    assert report.parameters[0].update_rms == pytest.approx(0.01 * float(value.mean().sqrt()))
    report = tfdebug.optimizer({"state": {0: {"step": 9, "state1": codes, "state2": codes}}, "param_groups": [group]})
    assert (report.verdict, report.exit_code) == ("incomplete", 2)


def scale_all(state, first, second):
    for own in state["state"].values():
        own["exp_avg"] *= first
        own["exp_avg_sq"] *= second


@pytest.mark.parametrize(
    ("damage", "rule", "severity", "words"),
    [
        (lambda s: s["state"][0]["exp_avg"][1900, 3].fill_(torch.inf), "non-finite", "error", "[1900, 3]"),
        (lambda s: s["state"][2]["exp_avg_sq"][4, 5].fill_(-1e-9), "invalid-optimizer-state", "error", "[4, 5]"),
        (
            lambda s: s["state"][2]["exp_avg_sq"].zero_(),
            "invalid-optimizer-state",
            "error",
            "too large for its second moment",
        ),
        (lambda s: s["state"][2].update(exp_avg=torch.ones(3)), "invalid-optimizer-state", "error", "different shapes"),
        (
            lambda s: s["state"][2].update(exp_avg=torch.ones(3, 4), exp_avg_sq=torch.ones(3, 4)),
            "invalid-optimizer-state",
            "error",
            "no weight has",
        ),
        (lambda s: s["param_groups"][0]["params"].pop(), "invalid-optimizer-state", "error", "no group lists"),
        (lambda s: s["param_groups"][0].update(lr=torch.nan), "invalid-optimizer-state", "error", "rate of nan"),
        (lambda s: scale_all(s, 0, 0), "optimizer-reset", "warning", "Every moment is zero"),
        (lambda s: scale_all(s, 1e-8, 1e-16), "epsilon-dominated", "warning", "1e-08"),
        (lambda s: s["param_groups"][0].update(lr=0.5), "update-ratio", "warning", "of its norm"),
    ],
)
def test_damage(adam, damage, rule, severity, words):
    assert problems(judged(*adam)) == []
    assert words in only(judged(*adam, damage), rule, severity).message


def test_updates_that_bfloat16_rounds_away():
    model, optimizer, _ = train(dtype=torch.bfloat16, lr=3e-4)
    assert "3.weight" in only(judged(model, optimizer), "lost-updates", "warning").tensors
    assert problems(judged(model, optimizer, lambda s: s["param_groups"][0].update(lr=1e-9, initial_lr=3e-4))) == []
    master, optimizer, _ = train(lr=3e-4)
    assert problems(judged(master.bfloat16(), optimizer)) == []


@pytest.fixture
def checkpoint(tmp_path, adam):
    def write(trainer=30, scheduler=30):
        save_file(adam[0].state_dict(), tmp_path / "model.safetensors")
        torch.save(adam[1].state_dict(), tmp_path / "optimizer.pt")
        torch.save({"last_epoch": scheduler}, tmp_path / "scheduler.pt")
        (tmp_path / "trainer_state.json").write_text(json.dumps({"global_step": trainer}))
        return tmp_path

    return write


def test_step_counts(checkpoint):
    assert problems(tfdebug.optimizer(checkpoint())) == problems(tfdebug.optimizer(checkpoint(scheduler=8 * 30))) == []
    assert only(tfdebug.optimizer(checkpoint(130, 130)), "optimizer-reset", "warning").step == 101
    assert (
        "the scheduler is at 4"
        in only(tfdebug.optimizer(checkpoint(scheduler=4)), "optimizer-reset", "warning").message
    )
    torch.save({"scale": 1024.0}, checkpoint(36, 30) / "scaler.pt")
    assert problems(tfdebug.optimizer(checkpoint(36, 30))) == []


@pytest.mark.parametrize(
    "setting",
    [
        "optimizer-reset]\nlag = 0.9",
        "epsilon-dominated]\nshare = 2",
        "lost-updates]\nshare = 1e-9",
        "update-ratio]\nabove = 1e-9",
        "update-ratio]\nbelow = 0.1",
    ],
)
def test_thresholds_change_the_result(checkpoint, setting):
    folder = checkpoint(40)
    state = torch.load(folder / "optimizer.pt")
    state["state"][0]["exp_avg"] *= 1e-8
    state["state"][0]["exp_avg_sq"] *= 1e-16
    state["state"][2]["exp_avg"][0] *= 1e-9
    torch.save(state, folder / "optimizer.pt")
    (folder / "policy.toml").write_text(f"[rules.{setting}")
    assert problems(tfdebug.optimizer(folder, config=folder / "policy.toml")) != problems(tfdebug.optimizer(folder))


def test_names_are_inferred_only_where_they_are_certain():
    """The torch shards keep the model's order, which the safetensors copy has lost."""
    ordered = {k: v for file in sorted((FIXTURES / "torch/sharded").glob("*.bin")) for k, v in torch.load(file).items()}

    def names(trained, weights):
        groups = [[name for name in trained if ("norm" in name) == is_norm] for is_norm in (False, True)]
        optimizer = torch.optim.AdamW([{"params": [ordered[name] for name in group]} for group in groups])
        for name in trained:
            ordered[name].grad = torch.ones_like(ordered[name])
        optimizer.step()
        rows = tfdebug.optimizer(optimizer.state_dict(), weights=weights).parameters
        assert all(row.name in (None, truth) for row, truth in zip(rows, groups[0] + groups[1], strict=True))
        return [row.name for row in rows if row.name]

    assert len(names(list(ordered), FIXTURES / "safetensors/sharded")) == 39
    partly_frozen = [name for name in ordered if "layers.1." not in name]
    assert "lm_head.weight" in names(partly_frozen, FIXTURES / "safetensors/sharded")
    assert not [name for name in names(partly_frozen, FIXTURES / "torch/sharded") if "layers" in name]


def test_an_unknown_layout_in_safetensors_gives_no_guesses(tmp_path):
    weights = {"b.weight": torch.randn(4, 4), "a.weight": torch.randn(4, 4), "c.weight": torch.randn(4, 5)}
    save_file(weights, tmp_path / "model.safetensors")
    state = {index: {"momentum_buffer": weight} for index, weight in enumerate(weights.values())}
    report = tfdebug.optimizer({"state": state, "param_groups": [{"params": [0, 1, 2], "lr": 0.01}]}, weights=tmp_path)
    assert load_file(tmp_path / "model.safetensors").keys() == weights.keys()
    assert [row.name for row in report.parameters] == [None, None, "c.weight"]


def test_counters_that_count_something_else(checkpoint, adam):
    folder = checkpoint()
    torch.save({"last_epoch": 3, "patience": 10}, folder / "scheduler.pt")
    assert problems(tfdebug.optimizer(folder)) == []
    batches = {"optimizer": adam[1].state_dict(), "iteration": 4 * 30}
    assert problems(tfdebug.optimizer(batches)) == []
    assert only(tfdebug.optimizer(batches | {"iteration": 130}), "optimizer-reset", "warning").step == 101


def test_a_second_model_in_the_checkpoint_has_its_own_optimizer(tmp_path, adam):
    critic = torch.nn.Linear(9, 7)
    critic(torch.ones(9)).sum().backward()
    (own := torch.optim.Adam(critic.parameters())).step()
    parts = {"model": adam[0], "critic": critic, "optimizer": adam[1], "critic_optimizer": own}
    torch.save({key: part.state_dict() for key, part in parts.items()}, tmp_path / "last.pt")
    report = tfdebug.optimizer(tmp_path / "last.pt")
    assert (problems(report), [row.name for row in report.parameters[-2:]]) == ([], ["critic.weight", "critic.bias"])
    assert all(row.update_ratio for row in report.parameters)


def test_input_without_state(tmp_path):
    outcome = cli("optimizer", FIXTURES / "demo")
    assert (outcome.code, "holds no optimizer state" in outcome.err) == (2, True)
    (tmp_path / "optimizer.pt").write_bytes(b"")
    only(tfdebug.optimizer(tmp_path), "damaged-file", "error")


@pytest.mark.parametrize("format", ["table", "json", "markdown", "junit", "github", "html"])
def test_every_format_works_live_and_from_a_saved_report(checkpoint, format):
    folder = checkpoint(130)
    cli("optimizer", folder, "-o", folder / "saved.json")
    live = cli("optimizer", folder, "--format", format)
    assert (live.code, "optimizer-reset" in live.out) == (0, True)
    assert cli("report", folder / "saved.json", "--format", format).out == live.out
