import copy
import json
import math
import os
import pickle
import resource
import subprocess
import sys

import pytest
import recorded_training
import torch
from recorded_training import Net, arming, batch, only_rank, recorded, rows, train
from safetensors.torch import load_file

import tfdebug
from tfdebug import TfdebugError, Trigger
from tfdebug.loaders.training.logs.load import load_log
from tfdebug.loaders.training.recording import open_recording

ALWAYS = Trigger(every=1)
EVERYTHING = {"summaries": ALWAYS, "dumps": dict.fromkeys(["gradients", "weights", "activations", "graph"], ALWAYS)}


def steps_of(rank, kind):
    return [dump.step for dump in rank.dumps(kind)]


@pytest.mark.parametrize(
    ("accumulate", "reentrant", "scaled"), [(1, None, 0), (3, True, 0), (2, False, 0), (2, None, 1)]
)
def test_training_is_bit_identical_and_the_figures_are_the_loops_own(accumulate, reentrant, scaled):
    def run(folder):
        model, scaler = Net(reentrant), torch.amp.GradScaler("cpu", init_scale=64, enabled=bool(scaled))
        seen = recorded(folder, range(1, 4), model, {"accumulate": accumulate, "scaler": scaler}, **EVERYTHING)
        return seen, [*model.state_dict().values(), torch.get_rng_state()]

    (seen, plain), (_, watched), rank = run(None), run("debug"), only_rank("debug")
    assert all(map(torch.equal, plain, watched))
    assert (rank.first_fault, rank.gaps) == (None, [])
    for step, row, summaries, dump in zip(
        seen, rows(rank), rank.summaries("gradients"), rank.dumps("gradients"), strict=True
    ):
        loss, norm, gradients = seen[step]
        assert norm > 0.1  # so clipping did change them
        assert (row["step"], summaries.step, dump.step, row["learning_rate"]) == (step, step, step, 0.01)
        assert (row["loss"], row["grad_norm"]) == pytest.approx((loss, norm), rel=1e-5)
        assert 0 < row["forward_time"] < row["step_time"]
        torch.testing.assert_close(load_file(dump.path), gradients, rtol=0, atol=0)
        for summary, values in zip(summaries.tensors, (each.double() for each in gradients.values()), strict=True):
            stats = (values.norm(), values.mean(), values.abs().max(), (values == 0).sum())
            assert (summary.l2, summary.mean, summary.max_abs, summary.zeros) == pytest.approx(list(map(float, stats)))
    names = [summary.name for summary in next(rank.summaries("activations")).tensors]
    assert names == [f"blocks.{n}{part}" for n in range(3) for part in (".0", ".1", ".2", ".3", ".4", "")] + [
        "head",
        "(model)",
    ]


@pytest.mark.parametrize("reentrant", [None, True, False])
@pytest.mark.parametrize(
    ("how", "kind", "names", "nan"),
    [("forward", "output", ["blocks.1.2"], 16), ("backward", "gradient", ["blocks.1.1.weight", "blocks.1.1.bias"], 8)],
)
def test_the_first_bad_module_or_gradient_is_named(how, kind, names, nan, reentrant, caplog):
    model = Net(reentrant)
    recorded("debug", range(1, 6), model, arming(model, how, 3))
    rank = only_rank("debug")
    fault = rank.first_fault
    assert (fault.step, fault.kind, fault.nan, fault.name in names) == (3, kind, nan, True)
    assert f"step 3, in the {kind} of {fault.name}" in caplog.text
    assert steps_of(rank, "gradients") == [3]
    if how == "backward":
        assert fault.bad_gradients == 8
        assert load_file(rank.dumps("gradients")[0].path)["head.weight"].isfinite().all()
    for report in (tfdebug.gradients("debug"), tfdebug.dynamics("debug")):
        assert (report.findings[0].rule, report.findings[0].step) == ("non-finite", 3)


@pytest.mark.parametrize(("kind", "name"), [("weight", "head.bias"), ("input", "args.0"), ("loss", "loss")])
def test_other_sources_of_a_fault_are_told_apart_and_survive_a_crash(kind, name):
    model, (x, y) = Net(), batch(0)
    {"weight": model.head.bias.data, "input": x, "loss": y}[kind].view(-1)[0] = math.inf
    with tfdebug.record(model, "debug"):
        (model(x) - y).square().mean().backward()
        fault = only_rank("debug").first_fault
    assert (fault.step, fault.kind, fault.name, fault.inf) == (1, kind, name, 1)
    assert [row["step"] for row in rows(only_rank("debug"))] == [1]


def test_a_mask_of_infinities_is_not_blamed():
    model = Net()
    model.mask = torch.nn.Identity()
    model.blocks[0].register_forward_pre_hook(lambda _, x: (model.mask(torch.tensor(-math.inf)), x)[1])
    recorded("debug", range(1, 3), model, arming(model, "forward", 2))
    assert only_rank("debug").first_fault.name == "blocks.1.2"


def test_overflows_that_a_scaler_skips_are_no_fault_but_count_as_steps():
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**18)
    seen = recorded("debug", range(1, 13), loop={"scaler": scaler}, summaries=ALWAYS)
    rank, skipped = only_rank("debug"), [step for step, (_, norm, _) in seen.items() if not math.isfinite(norm)]
    assert 0 < len(skipped) < 12
    assert [row["step"] for row in rows(rank)] == list(seen)
    assert [row["step"] for row in rows(rank) if row["overflow"]] == skipped
    assert load_log("debug").loss_scale.values[:2].tolist() == [2**18, 2**17]
    assert rank.first_fault is None
    assert tfdebug.gradients("debug").exit_code == tfdebug.dynamics("debug").exit_code == 0


def test_a_nan_that_no_loss_scale_cures_is_a_fault():
    model = Net()
    model.blocks[1][2].armed = "backward"
    recorded("debug", range(1, 6), model, {"scaler": torch.amp.GradScaler("cpu", init_scale=4)})
    assert only_rank("debug").first_fault.step == 4


@pytest.mark.parametrize("format", ["safetensors", "hdf5"])
def test_triggers_and_filters_choose_what_is_dumped(format):
    dumps = {"weights": Trigger(every=3, steps=(1, 2)), "gradients": Trigger(when=lambda row: row["step"] == 4)}
    recorded("debug", range(1, 7), dumps=dumps, include="blocks.1", exclude=["*.bias"], format=format)
    rank = only_rank("debug")
    assert (steps_of(rank, "weights"), steps_of(rank, "gradients")) == ([1, 2, 3, 6], [4])
    weights = {row.name: row for row in tfdebug.inspect(rank.dumps("weights")[0].path).tensors}
    assert weights["blocks.1.0.weight"].l2 == pytest.approx(Net().blocks[1][0].weight.norm().item())
    assert "blocks.1.1.running_var" in weights
    report = tfdebug.gradients("debug")
    assert {row.name for row in report.tensors} == {"blocks.1.0.weight", "blocks.1.1.weight"}
    assert [dump.step for dump in report.summary.dumps] == [1, 4]


def test_summaries_give_the_report_that_dumps_give():
    recorded("light", range(1, 5), summaries=ALWAYS)
    recorded("full", range(1, 5), dumps={"gradients": ALWAYS})
    light, full = (tfdebug.gradients(folder, exclude=["head.*"]) for folder in ("light", "full"))
    assert light.complete
    assert light.summary.global_norm == pytest.approx(full.summary.global_norm)
    for a, b in zip(*(sorted(each.tensors, key=lambda row: row.name) for each in (light, full)), strict=True):
        assert [a.l2, a.rms, a.zeros, *a.norms] == pytest.approx([b.l2, b.rms, b.zeros, *b.norms])
        assert a.kurtosis is a.min is a.rows is None


def test_a_resume_keeps_every_file_and_replaces_the_steps_that_it_repeats():
    model = Net()
    optimizer, saved = torch.optim.AdamW(model.parameters()), None
    with tfdebug.record(model, "debug", optimizer=optimizer, summaries=ALWAYS):
        train(model, optimizer, [1, 2])
        saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
        train(model, optimizer, [3, 4, 5], **arming(model, "forward", 4))
    first = only_rank("debug")
    for path in (first.metrics, f"{first.attempts[0].folder}/summaries.jsonl"):
        os.truncate(path, os.path.getsize(path) - 9)
    model.load_state_dict(saved[0])
    optimizer.load_state_dict(saved[1])
    with tfdebug.record(model, "debug", optimizer=optimizer, summaries=ALWAYS) as recorder:
        train(model, optimizer, [3, 4])
        recorder.log(eval_loss=torch.tensor(0.5), note="text")
    rank, log = only_rank("debug"), load_log("debug")
    assert (rank.first_fault, rank.attempts[0].fault.step) == (None, 4)
    assert (steps_of(rank, "gradients"), len(os.listdir(f"{rank.attempts[0].folder}/gradients"))) == ([], 1)
    assert [row.step for row in rank.summaries("gradients")] == log.loss.steps.tolist() == [1, 2, 3, 4]
    assert (log.resumed_at, log.eval_losses[0].steps.tolist()) == ([3], [4])


def test_the_size_cap_stops_dumps_before_summaries():
    recorded(
        "debug", range(1, 9), dumps={"weights": ALWAYS}, summaries=Trigger(every=8), include="*.0", max_bytes=20_000
    )
    rank = only_rank("debug")
    assert 0 < len(rank.dumps("weights")) < 8 == len(rows(rank))
    assert sum(os.path.getsize(dump.path) for dump in rank.dumps("weights")) < 20_000
    assert "max_bytes" in tfdebug.gradients("debug").skipped[0].reason


def test_a_folder_that_cannot_be_made_is_reported_once(tmp_path, caplog):
    (tmp_path / "file").touch()
    assert len(recorded(tmp_path / "file" / "debug", range(1, 4), **EVERYTHING)) == 3
    assert caplog.text.count("could not be written") == 1


@pytest.mark.parametrize("format", ["safetensors", "hdf5"])
def test_writes_that_run_out_of_room_leave_no_part_of_a_file(format, tmp_path):
    recorded(None, [1])  # lazy imports write too
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        seen = recorded(tmp_path, range(1, 13), dumps={"weights": ALWAYS}, format=format)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    rank = only_rank(tmp_path)
    assert 0 < len(rows(rank)) < len(seen) == 12
    assert rank.dumps("weights") == list(tmp_path.rglob(".*")) == []
    assert 0 < len(rank.gaps) < 4


def test_a_condition_that_raises_is_dropped_and_the_rest_goes_on(caplog):
    recorded("debug", range(1, 5), dumps={"weights": Trigger(every=4, when=lambda row: row["nothing"])})
    assert caplog.text.count("KeyError('nothing')") == 1
    assert steps_of(only_rank("debug"), "weights") == [4]


def test_detaching_leaves_nothing_behind_and_copies_are_not_recorded():
    model, originals = Net(), (torch.autograd.backward, torch.amp.GradScaler.scale)
    with tfdebug.record(model, "debug"):
        for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            other(batch(0)[0] * math.nan).sum().backward()
    assert not os.path.exists("debug")
    assert (torch.autograd.backward, torch.amp.GradScaler.scale) == originals
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    assert not any(parameter._post_accumulate_grad_hooks for parameter in model.parameters())


def test_a_compiled_model_keeps_its_names_and_its_one_graph():
    def run(folder):
        torch.compiler.reset()
        return recorded(folder, [1, 2], torch.compile(Net(), backend="eager", fullgraph=True))

    assert run("debug")[2][:2] == run(None)[2][:2]
    rank = only_rank("debug")
    assert [summary.name for summary in next(rank.summaries("gradients")).tensors] == list(
        dict(Net().named_parameters())
    )
    assert rank.gaps == []


def test_two_ranks_each_get_a_folder_and_the_one_at_fault_is_found(tmp_path):
    command, environment = [sys.executable, recorded_training.__file__], os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    jobs = [subprocess.Popen([*command, rank, tmp_path], stdout=subprocess.PIPE, env=environment) for rank in "01"]
    try:
        seen = [json.loads(job.communicate(timeout=120)[0]) for job in jobs]
    finally:
        for job in jobs:
            job.kill()
    recording = open_recording(str(tmp_path / "debug"))
    for rank, own in zip(recording.ranks, seen, strict=True):
        assert [[row["loss"], row["grad_norm"]] for row in rows(rank)[:2]] == list(map(pytest.approx, own))
    assert [rank.first_fault.kind for rank in recording.ranks] == ["gradient", "output"]
    assert (recording.most_relevant_rank.rank, recording.most_relevant_rank.first_fault.name) == (1, "blocks.1.2")


@pytest.mark.parametrize(
    "options",
    [
        {"dumps": {"grads": ALWAYS}},
        {"summaries": 5},
        {"format": "npz"},
        {"max_bytes": 0},
        {"include": "nothing"},
        {"first_step": 0},
        {"optimizer": "adam"},
    ],
)
def test_bad_options_are_refused_before_training(options):
    with pytest.raises(TfdebugError, match=next(iter(options))):
        tfdebug.record(Net(), "debug", **options)


@pytest.mark.parametrize("terms", [{"every": 0}, {"steps": (3, 2)}, {"steps": 3}, {"when": True}])
def test_bad_triggers_are_refused(terms):
    with pytest.raises(TfdebugError, match=next(iter(terms))):
        Trigger(**terms)


def test_the_public_names_load_without_torch():
    script = "import sys; sys.modules['torch'] = None; from tfdebug import *; Trigger(every=2); record(0, 'debug')"
    assert "its extra `torch`" in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
