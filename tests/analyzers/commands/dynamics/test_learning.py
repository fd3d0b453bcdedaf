"""Logs whose numbers stay finite although the run failed, beside the sound ones that look like them."""

import math

import numpy as np
import pytest
from training_logs import cosine, falling, judged, norms, rows_of, scalar_event, series, warmed

import tfdebug

from support import only, problems


def level(value, count=400, noise=0.002, seed=0):
    return value * np.exp(np.random.default_rng(seed).normal(0, noise, count))


def zero_from(step, values):
    return np.where(np.arange(1, len(values) + 1) >= step, 0, values)


@pytest.mark.parametrize("step", [1, 200])
def test_masked_labels_are_one_finding_though_the_evaluation_is_nan(step):
    evaluation = np.where(np.arange(1, 11) * 40 >= step, np.nan, 3.0)
    report = judged(zero_from(step, falling()), grad_norm=zero_from(step, norms()), evaluation=evaluation)
    found = only(report, "not-learning", "error")
    assert (found.step, "label" in found.advice) == (step, True)


def test_a_zero_loss_is_not_masked_labels_beside_a_gradient_or_a_rising_accuracy():
    assert problems(judged(np.zeros(400), grad_norm=norms())) == []
    assert problems(judged(np.zeros(400), metrics=[series("accuracy", np.linspace(0.1, 0.9, 400))])) == []


@pytest.mark.parametrize(("classes", "phrase"), [(2, "2 classes"), (1000, "1,000 classes"), (50_257, "50,000 tokens")])
def test_a_log_alone_warns_of_a_usual_chance(classes, phrase):
    report = judged(level(math.log(classes), noise=0.0005))
    assert phrase in only(report, "not-learning", "warning").message
    assert len(report.findings) == 1


@pytest.mark.parametrize(
    "columns",
    [
        {"loss": level(0.65)},
        {"loss": level(math.log(10), noise=0.1)},
        {"loss": level(math.log(1000), 40)},
        {"loss": level(math.log(1000)), "learning_rate": np.linspace(0, 1e-3, 400)},
        {"loss": level(math.log(1000)) * np.linspace(1.02, 0.995, 400)},
        {"loss": level(math.log(2)), "metrics": [series("accuracy", np.linspace(0.5, 0.7, 400))]},
    ],
    ids=["under chance", "a noisy fine-tune", "a few steps", "warming up", "a slow fall", "accuracy rises"],
)
def test_a_flat_loss_need_not_be_chance(columns):
    assert problems(judged(**columns)) == []


@pytest.mark.parametrize("name", ["max_attn_logit", "attention/max_logits", "train/qk_max", "max_logit"])
def test_logged_logits_that_grow(name):
    logits = np.geomspace(0.1, 6e4, 400)
    found = only(judged(falling(), metrics=[series(name, logits)]), "logit-growth", "warning")
    assert found.step == np.argmax(logits >= 100) + 1


@pytest.mark.parametrize(
    "metric",
    [
        series("max_attn_logit", np.geomspace(0.1, 90, 400)),
        series("max_attn_logit", level(2e4, noise=0.2)),
        series("max_attn_logit", np.where(np.arange(400) == 200, 5000, 20.0)),
        series("attention_max_memory", np.geomspace(1, 1e9, 400)),
    ],
    ids=["moderate", "large from the start", "one batch", "no logit"],
)
def test_sound_logits(metric):
    assert problems(judged(falling(), metrics=[metric])) == []


def shocked(size, step=300, lasting=False, seed=0):
    since = np.arange(1, 401) - step
    return falling(noise=0.01, seed=seed) + np.where(since >= 0, size * (lasting or np.exp(-abs(since) / 6)), 0)


@pytest.mark.parametrize(("size", "lasting"), [(0.2, False), (1.5, False), (1.0, True)])
def test_a_jump_at_a_resume_blames_lost_state(size, lasting):
    found = only(judged(shocked(size, lasting=lasting), resumed_at=[300]), "resume-jump", "warning")
    assert (found.step, "optimizer" in found.advice) == (300, True)


def test_a_slow_climb_is_a_divergence_wherever_the_job_was_resumed():
    loss = falling(noise=0.01) + 0.006 * np.maximum(np.arange(1, 401) - 250, 0)
    for step in range(235, 255):
        assert problems(judged(loss, resumed_at=[step])) == [("divergence", "warning")]


def test_a_resume_that_begins_again_lost_the_weights():
    loss = np.append(falling(300), falling(300, seed=1)) * np.linspace(1, 0.99, 600)
    assert "weights were loaded" in only(judged(loss, resumed_at=[301]), "resume-jump", "warning").advice


def test_a_jump_elsewhere_is_a_spike_and_a_sound_resume_is_nothing():
    only(judged(shocked(1.5), resumed_at=[150]), "loss-spike", "warning")
    for seed in range(10):
        assert problems(judged(falling(noise=0.2, seed=seed), resumed_at=range(20, 400, 20))) == []


def test_a_resume_that_loses_the_schedule_names_both():
    rate = np.append(warmed(cosine)[:299], warmed(cosine)[:101])
    report = judged(shocked(1.0), learning_rate=rate, resumed_at=[300])
    assert problems(report) == [("lr-discontinuity", "warning"), ("resume-jump", "warning")]


@pytest.mark.parametrize(
    ("line", "rule"),
    [
        ("Resuming training from out/ckpt.pt", "resume-jump"),
        ("INFO Loading the checkpoint from out/step-299", "resume-jump"),
        ("saving checkpoint to out, to resume from", "loss-spike"),
    ],
)
def test_a_printed_log_says_where_it_was_resumed(tmp_path, line, rule):
    lines = [f"iter {step}: loss {loss:.4f}" for step, loss in enumerate(shocked(1.5), 1)]
    (path := tmp_path / "train.log").write_text("\n".join([line, *lines[:299], line, *lines[299:], ""]))
    assert only(tfdebug.dynamics(path), rule, "warning").step == 300


@pytest.mark.parametrize(("second", "rule"), [("node7.4242.0", "resume-jump"), ("node7.100.1", "loss-spike")])
def test_an_event_file_of_a_new_process_is_a_resume(tmp_path, second, rule):
    events = [scalar_event("loss", step, loss) for step, loss in enumerate(shocked(1.5), 1)]
    (tmp_path / "events.out.tfevents.1700000000.node7.100.0").write_bytes(b"".join(events[:299]))
    (tmp_path / f"events.out.tfevents.1700000900.{second}").write_bytes(b"".join(events[299:]))
    assert only(tfdebug.dynamics(tmp_path), rule, "warning").step == 300


def gan(discriminator, generator, noise=0.1):
    """Each side is given as levels, which are spread over the run."""
    sides = (
        np.interp(np.linspace(0, 1, 300), np.linspace(0, 1, len(each)), each) for each in (discriminator, generator)
    )
    d_loss, g_loss = (side * level(1, 300, noise, seed) for seed, side in enumerate(sides))
    return tfdebug.dynamics(rows_of(d_loss=d_loss, g_loss=g_loss))


@pytest.mark.parametrize(
    ("discriminator", "generator", "winner"),
    [
        ([1.3, 0.6, 0.35, 0.2], [0.6, 0.9, 1.3, 1.7], "discriminator"),
        ([1.3, 1.3, 0.001, 0.001], [0.7, 0.7, 8, 9], "discriminator"),
        ([0.01, 0.001], [-0.2, 1.6], "discriminator"),
        ([1.4, 3, 5, 6], [0.7, 0.1, 0.01, 0.001], "generator"),
    ],
)
def test_one_side_of_a_gan_wins(discriminator, generator, winner):
    assert only(gan(discriminator, generator), "adversarial-imbalance", "warning").evidence["winner"] == winner


@pytest.mark.parametrize(
    ("discriminator", "generator"),
    [
        ([1.3, 1.38], [0.6, 0.7]),
        ([0.3, 0.7, 0.6, 0.5], [9, 4, 3, 3.4]),
        ([0.6, 0.5, 0.4, 0.35], [0.8, 1.2, 1.6, 2]),
        ([0.25, 0.15, 0.12], [0.4, 0.45, 0.5]),
        ([0, 0, 0, 1, 0.9], [0.5, 0.1, 0.02, 0.01]),
        ([0, 0], [0.5, 0.1]),
        ([-3, -0.01], [1, 30]),
    ],
    ids=["balanced", "DCGAN", "pix2pix", "least squares", "joins late", "has not joined", "Wasserstein"],
)
def test_sound_gans(discriminator, generator):
    assert problems(gan(discriminator, generator)) == []
