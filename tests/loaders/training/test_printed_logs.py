"""Printed logs in the styles of many trainers, written from one known curve."""

# ruff: noqa: E501 - a style is one line

import gzip
import json
import math
import subprocess
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tfdebug
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.training.logs import lines as line_blocks
from tfdebug.loaders.training.logs.load import load_log
from tfdebug.loaders.training.logs.log import LogChoice

from support import COMMAND, cli, only

LOSS = {step: round(1 + 40 / (step + 10) + 0.01 * (step % 3), 4) for step in range(1, 61)}
BAR = "{percent:3d}%|██▍   | {step}/60 [00:{step:02d}<00:10,  1.20it/s"

STYLES = {
    "iter {step}: loss {loss}, time 31.4ms, mfu -100.00%": "loss",
    "s:{step} trl:{loss} lr:0.000600 norm:0.54": "trl",
    " iteration {step:8d}/  60 | learning rate: 6.0E-05 | lm loss: {loss:.6E} | number of nan iterations: 0 |": "lm loss",
    "step {step:4d}/60 | loss {loss} (+0.3z)| norm 1.2 (+nanz)| lr 1.00e-04 | 300.1 ms | 1,234,567 tok/s": "loss",
    "[rank0]:[titan] 2025-01-01 09:00:{step:02d},000 - INFO - \x1b[31mstep: {step}  \x1b[32mloss: {loss}\x1b[39m": "loss",
    "\x1b[36m(TestWorker pid=7)\x1b[0m step:{step} - train/loss:{loss} - train/lr(1e-3):0.010": "train/loss",
    '[2022-08-01 01:27:38,652][inner][INFO] - {{"update": 0.5, "loss": "{loss}", "num_updates": "{step}"}}': "loss",
    "\rsteps: " + BAR + ", avr_loss={loss}]": "avr_loss",
    "\r{step}/60 [=====>....] - ETA: 3s - loss: {loss} - accuracy: 0.5\b\b\b\b": "loss",
    "Epoch: [0][{step:3d}/60]\tTime 0.1 (0.2)\tLoss {loss} (9.9)\tAcc@1 50.0 (50.0)": "Loss",
    "[04/12 13:00:01 d2.utils.events]:  eta: 1 day, 2:03:04  iter: {step}  total_loss: {loss}  loss_cls: 0.1": "total_loss",
    "09/13 04:47:31 - mmengine - INFO - Epoch(train) [1][{step}/60]  lr: 2.0e-05  eta: 1 day, 2:26:19  loss: {loss}": "loss",
    "Finished step {step}, the loss is tensor({loss}, device='cuda:0', grad_fn=<NllLossBackward0>)": "the loss",
    "dev-box root - Epoch{step} loss = {loss}": "loss",
    "Epoch 0 Update {step} Cost {loss} PD 0.42": "Cost",
    "[1, {step:5d}] loss: {loss}": "loss",
    "Epoch {step}/60\n100/100 - 2s - loss: {loss} - 2s/epoch - 20ms/step": "loss",
    "### Learning iteration {step}/60\n  Mean value loss: {loss}\n  Total steps: 49152": "Mean value loss",
    "------\n| loss      | {loss} |\n| samples   | 64 |\n| step      | {step} |\n------": "loss",
    "  Epoch  GPU_mem  box_loss  Size\n  {step}/60  2.1G  9.9  640:  10%|█ | 1/9\r  {step}/60  2.1G  {loss}  640: 100%|█| 9/9": "box_loss",
    "{{'loss': {loss}, 'epoch': 0.{step:02d}}}\n\r" + BAR + "]": "loss",
    "Step {step}/60; acc:  10.88; ppl: 586.20; xent: {loss}; lr: 1.0; 33571/1022 tok/s": "xent",
    "[epoch:  0, iter: {step:,}, lr:(1.000e-03,)] [eta: 20:06:37] l_pix: {loss:.4e} ": "l_pix",
}  # fmt: skip

NOISE = """\
import torch
loss = 0.0
val_loss = 0
best_val_loss = float("inf")
print(f"step {step}: loss {loss.item():.4f}")  # stop if loss is nan
{'optimizer': {'lr': 0.001}, 'loss_weight': 1.0, 'max_steps': 60}
  loss_scale ...................... 12
FutureWarning: `loss_type=None` was set in the config, using the default loss: 2 ways, see line 12
"""


def printed(style, losses=LOSS):
    return [style.format(step=step, loss=loss, percent=step * 100 // 60) for step, loss in losses.items()]


def points(series):
    return dict(zip(series.steps.tolist(), series.values.tolist(), strict=True))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "train.log"


@pytest.fixture
def load(path):
    def load(lines, end="\n", **choice):
        path.write_text("\n".join(lines) + end, newline="")
        return load_log(path, LogChoice(**choice))

    return load


@pytest.mark.parametrize(("style", "name"), STYLES.items(), ids=range(len(STYLES)))
def test_each_style_gives_the_curve_among_other_output(load, style, name, monkeypatch):
    lines = printed(style)
    log = load(
        [NOISE, *lines[:30], NOISE, "Saving to /out/checkpoint-30", *lines[30:], "Done, with a final loss of 1.5"]
    )
    assert (log.loss.name, points(log.loss), log.eval_losses, log.unread) == (name, LOSS, [], [])
    monkeypatch.setattr(line_blocks, "BLOCK", 7)
    assert points(load(["x" * 20_000, *lines, "y" * 17_000]).loss) == LOSS


@pytest.mark.parametrize("style", STYLES, ids=range(len(STYLES)))
def test_each_style_shows_a_nan(load, path, style):
    load(printed(style, {step: loss if step < 40 else math.nan for step, loss in LOSS.items()}))
    assert only(tfdebug.dynamics(path), "non-finite", "error").step == 40


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("end", ["\r\n", "\r"])
def test_a_log_that_was_saved_again(path, encoding, end):
    path.write_bytes(end.join(["Début", *printed("iter {step}: loss {loss}"), ""]).encode(encoding))
    assert points(load_log(path).loss) == LOSS


def test_decimal_commas_and_thousands(load):
    assert points(load(["step 1,000: loss 0,75", "step 2,000: loss 0,5"]).loss) == {1000: 0.75, 2000: 0.5}


@pytest.mark.parametrize(
    ("evaluation", "name"),
    [
        ("step {step}: train loss 9.9, val loss {loss}", "val loss"),
        (" validation loss at iteration {step} | lm loss value: {loss} | lm loss PPL: 99.0 |", "validation/lm loss"),
        ("Evaluating: loss = {loss}", "evaluating/loss"),
        ("s:{step} tel:{loss}", "tel"),
        ("Step {step} | Validation bpb: {loss}", "Validation bpb"),
        ("Test: [0/48] Loss: 9.9 (9.9)\nTest: [48/48] Loss: 8.8 ({loss})", "test/Loss"),
    ],
)
def test_evaluation_lines_join_by_step(load, evaluation, name):
    expected = {step: round(LOSS[step] + 1, 4) for step in (20, 40, 60)}
    lines = printed("iter {step}: loss {loss}")
    for step, line in zip(expected, printed(evaluation, expected), strict=True):
        lines[step - 1] += f"\n{line}"
    log = load(lines)
    assert (points(log.loss), [(each.name, points(each)) for each in log.eval_losses]) == (LOSS, [(name, expected)])
    assert log.lines[0].count == 60


def test_a_name_that_comes_twice_in_a_line_takes_its_phase(load):
    log = load(printed("epoch {step} | train: loss {loss} acc 0.5 | val: loss 7.5 acc 0.25"))
    assert sorted(each.name for each in log.metrics) == ["acc", "epoch", "loss", "val/acc", "val/loss"]
    assert (points(log.loss), set(log.eval_losses[0].values)) == (LOSS, {7.5})


def test_the_ranks_of_one_step_are_averaged_though_one_lags(load):
    first, second = printed("[rank0] step {step} loss {loss}"), printed("[rank1] step {step} loss 3.0")
    log = load([line for pair in zip(["", "", *second], [*first, "", ""], strict=True) for line in reversed(pair)])
    assert (points(log.loss), log.resumed_at) == (pytest.approx({s: (loss + 3) / 2 for s, loss in LOSS.items()}), [])
    assert points(load([line for line in first for _ in range(8)]).loss) == LOSS
    assert math.isnan(points(load([*first, *first[-1:] * 60, "[rank5] step 60 loss nan"]).loss)[60])


@pytest.mark.parametrize(
    "style",
    [
        "Epoch [{epoch}/3], Step [{batch}/20], Loss: {loss}",
        "[{epoch}/3][{batch}/20] loss {loss}",
        "{batch}/20 loss={loss}",
    ],
)
def test_a_counter_that_starts_again_is_numbered_through(load, style):
    lines = [style.format(epoch=(s - 1) // 20 + 1, batch=(s - 1) % 20 + 1, loss=loss) for s, loss in LOSS.items()]
    log = load(lines)
    assert (points(log.loss), log.resumed_at) == (LOSS, [])


def test_a_resume_replaces_what_it_goes_back_over(load):
    style = "iter {step}: loss {loss}"
    log = load([*printed(style)[:30], *printed(style, {31: 50.0, 32: math.nan}), NOISE, *printed(style)[20:]])
    assert (points(log.loss), log.resumed_at) == (LOSS, [21])


@pytest.mark.parametrize(
    "message",
    [
        "Loss is inf, stopping training",
        "ERROR:tensorflow:Model diverged with loss = NaN.",
        "FloatingPointError: Loss became infinite or NaN at iteration=601!",
        "WARNING: non-finite loss, ending training",
        "Batch 601: Invalid loss, terminating training",
    ],
)
def test_a_message_of_nan_counts_if_no_step_follows(load, path, message):
    lines = printed("iter {step}0: loss {loss}")
    load([*lines, message])
    assert only(tfdebug.dynamics(path), "non-finite", "error").step == 601
    load([*lines[:30], message, *lines[30:], NOISE, "loss scale is inf"])
    assert tfdebug.dynamics(path).verdict == "pass"


@pytest.mark.parametrize(
    "later",
    [
        "iter {step}: lr 0.1, loss scale 1",
        "iter {step}: loss None, lr 0.1",
        "iter {step}: loss 1.#QNAN, lr 0.1",
        "iter {step}: loss:nanlr:0.1",
        "finetune epoch {step} | train_loss {loss}",
    ],
)
def test_later_lines_of_another_kind_hide_no_failure(load, path, later):
    lines = printed("iter {step}: loss {loss}, lr 0.1")
    load([*lines, *printed(later, {step: 1.2**step for step in range(61, 80)})])
    assert tfdebug.dynamics(path).exit_code != 0


def test_a_later_loop_that_looks_sound_is_a_remark(load):
    log = load([*printed("iter {step}: loss {loss}"), *printed("finetune epoch {step} | train_loss {loss}")[:20]])
    assert (log.unread, log.remarks) == (
        [],
        ["20 later losses ('train_loss') are printed in a different format, and were not judged."],
    )


def test_ranks_that_write_in_blocks_are_no_resumes(load):
    broken = printed("[rank0] step {step} loss {loss}", {s: loss if s < 50 else math.nan for s, loss in LOSS.items()})
    sound = printed("[rank1] step {step} loss {loss}")
    log = load([line for start in (0, 20, 40) for rank in (broken, sound) for line in rank[start : start + 20]])
    assert (log.resumed_at, log.loss.steps[np.isnan(log.loss.values)].tolist()) == ([], list(range(50, 61)))


def test_a_pattern_that_misses_the_nan_is_no_pass(load):
    lines = [*printed("iter {step}: loss {loss}"), "iter 61: loss nan"]
    assert "NaN or Inf" in load(lines, patterns=(r"iter (?P<step>\d+): loss (?P<loss>[\d.]+)",)).unread[0]


@pytest.mark.parametrize(
    ("judged", "other", "verdict"),
    [
        ("slurm-1.out", "slurm-1.err", "incomplete"),
        ("rank1.log", "rank0.log", "incomplete"),
        ("slurm-2.out", "slurm-1.err", "pass"),
    ],
)
def test_a_failure_in_another_log_of_the_same_job(tmp_path, judged, other, verdict):
    (tmp_path / other).write_text("Loss is nan, stopping training\n")
    (tmp_path / judged).write_text("\n".join([*printed("iter {step}: loss {loss}"), ""]))
    assert tfdebug.dynamics(tmp_path).verdict == tfdebug.run(tmp_path, cache=False).verdict == verdict


def test_a_run_takes_the_printed_log_where_its_table_ends_early(tmp_path):
    (tmp_path / "log.csv").write_text("\n".join(["step,loss", *printed("{step},{loss}")[:30], ""]))
    (tmp_path / "train.log").write_text("\n".join([*printed("iter {step}: loss {loss:.2f}"), ""]))
    assert tfdebug.run(tmp_path, cache=False).summary.dynamics.last_step == 60


def test_a_cut_last_line_is_passed_over(load):
    log = load([*printed("iter {step}: loss {loss}"), "iter 61: loss 1"], end="")
    assert (points(log.loss), log.unread, log.remarks) == (LOSS, [], ["The last line is cut off, and was skipped."])


def test_the_report_says_which_lines_it_used(load, path):
    load(printed("\x1b[1miter {step}:   loss {loss}"))
    assert cli("dynamics", path, "--format", "json").json["summary"]["lines"] == [
        {"count": 60, "example": f"iter 1: loss {LOSS[1]}"}
    ]
    assert "Read from 60 lines like 'iter 1: loss" in cli("dynamics", path).out


def test_loss_and_pattern_settle_the_rest(load):
    with pytest.raises(TfdebugError, match=r"lines such as 'iter 10: loss 2\.31'.*--pattern"):
        load(printed("it {step} energy {loss}"))
    assert points(load(printed("it {step} energy {loss}"), loss="energy").loss) == LOSS
    lines = [*printed("#{step} {loss} avg"), "held out: 2.5"]
    log = load(lines, patterns=(r"#(?P<step>\d+) (?P<loss>\S+)", r"out: (?P<val_loss>\S+)"))
    assert (points(log.loss), points(log.eval_losses[0])) == (LOSS, {60: 2.5})
    for pattern, cause in (
        ("(", "not a valid regular expression"),
        (r"(\d+)", "no named group"),
        ("(?P<loss>z)", "no line matches"),
    ):
        with pytest.raises(TfdebugError, match=cause):
            load(lines, patterns=(pattern,))


@pytest.mark.parametrize(
    "head",
    [json.dumps({"lr": 0.1, "sizes": [1, 2]}, indent=2), '{"lr": 0.1}', "step, loss, and more\n1, 2, 3", "a,b\n1,2"],
)
@pytest.mark.parametrize("filler", [0, 20_000])
def test_a_printed_config_makes_no_other_format_of_it(load, head, filler):
    assert points(load([head, *["loading, please wait"] * filler, *printed("iter {step}: loss {loss}")]).loss) == LOSS


@pytest.mark.parametrize("style", ["iter {step}: loss {loss}", '{{"step": {step}, "loss": {loss}}}'])
def test_gzipped_and_piped(path, style):
    text = "\n".join([*printed(style), ""]).encode()
    path.write_bytes(gzip.compress(text))
    assert points(load_log(path).loss) == LOSS
    for data in (text, gzip.compress(text)):
        done = subprocess.run([*COMMAND, "dynamics", "-", "--format", "json"], input=data, capture_output=True)
        assert (done.returncode, json.loads(done.stdout)["summary"]["points"]) == (0, 60)
    path.write_bytes(gzip.compress(text)[:-20])
    assert "gzipped data is cut off" in tfdebug.dynamics(path).unread[0]


def test_a_folder_gives_its_newest_printed_log(tmp_path):
    for name, count in (("slurm-9.out", 20), ("slurm-10.out.gz", 60)):
        text = "\n".join([*printed("iter {step}: loss {loss}")[:count], ""]).encode()
        (tmp_path / name).write_bytes(gzip.compress(text) if name.endswith(".gz") else text)
    (tmp_path / "slurm-10.err").write_text(NOISE)
    assert tfdebug.dynamics(tmp_path).summary.last_step == 60
    assert tfdebug.run(tmp_path, cache=False).summary.dynamics.last_step == 60


PIECES = [
    "loss",
    "val_loss",
    "step",
    "epoch",
    "reward",
    "lr",
    "Test",
    "nan",
    "inf",
    "-",
    "1e999",
    "0",
    "3",
    "2.5",
    "9" * 30,
]
PIECES += [": ", " ", "=", "/", "|", "\n", "\r", "[", "]", "{", "}", "'", "(", ")", ",", "%|", "\x1b[", "é", "  "]


@settings(max_examples=300)
@given(
    st.lists(st.sampled_from(PIECES), max_size=30),
    st.lists(st.sampled_from(["1", "2", "0", "nan", "1e308", "-7"]), min_size=1),
)
def test_any_text_gives_a_report_or_a_clear_error(tmp_path_factory, pieces, numbers):
    path = tmp_path_factory.getbasetemp() / "fuzzed.log"
    path.write_text("".join("".join(pieces).replace("3", number) + "\n" for number in numbers))
    try:
        said = f"{path}: {tfdebug.dynamics(path).summary.headline}"
    except TfdebugError as error:
        said = str(error)
    assert said.startswith(str(path))


@settings(max_examples=200)
@given(st.sampled_from(list(STYLES)), st.lists(st.tuples(st.integers(0, 3000), st.sampled_from(PIECES)), max_size=8))
def test_a_mangled_log_gives_a_report_or_a_clear_error(tmp_path_factory, style, edits):
    text = "\n".join(printed(style))
    for place, piece in edits:
        text = text[:place] + piece + text[place + 1 :]
    (path := tmp_path_factory.getbasetemp() / "mangled.log").write_text(text)
    with suppress(TfdebugError):
        assert tfdebug.dynamics(path).summary.points
