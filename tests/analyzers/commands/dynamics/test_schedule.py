import numpy as np
import pytest
from training_logs import cosine, falling, judged, warmed

from support import only, problems

SHAPES = [
    ("constant", np.ones_like),
    ("linear", lambda t: 1 - t),
    ("cosine", cosine),
    ("cosine", lambda t: 0.1 + 0.9 * cosine(np.minimum(1.3 * t, 1))),
    ("cosine", lambda t: cosine(0.4 * t)),
    ("cosine", lambda t: cosine(np.floor(19.9 * t) / 20)),
    ("step", lambda t: 0.1 ** np.floor(2.9 * t)),
    ("step", lambda t: 0.5 ** np.floor(7.9 * t)),
    ("exponential", lambda t: 0.01**t),
    ("inverse-sqrt", lambda t: (1 + 19 * t) ** -0.5),
    ("polynomial", lambda t: (1 - t) ** 2),
    ("warmup-stable-decay", lambda t: np.minimum(1, 5 * (1 - t))),
    ("cyclical", lambda t: cosine(3.99 * t % 1)),
    ("cyclical", lambda t: cosine(1.99 * t % 1)),
    ("cyclical", lambda t: 0.1 + 0.9 * np.abs(1 - 8 * t % 2)),
]


@pytest.mark.parametrize("every", [1, 5])
@pytest.mark.parametrize("warmup", [0, 40])
@pytest.mark.parametrize(("shape", "decay"), SHAPES)
def test_usual_schedules_are_named_and_sound(shape, decay, warmup, every):
    rate = warmed(decay, 800, warmup)[::every]
    report = judged(falling(len(rate)), learning_rate=rate)
    assert (report.summary.lr_schedule, problems(report)) == (shape, [])
    assert report.summary.warmup_end == (warmup // every + 1 if warmup else None)


def test_two_rates_have_no_shape():
    assert judged([3, 2], learning_rate=[2, 1]).summary.lr_schedule == "unknown"


def test_a_rate_that_ends_too_soon():
    report = judged(falling(), learning_rate=warmed(lambda t: np.maximum(1 - 2 * t, 0)))
    assert only(report, "lr-zero", "warning").step == 211
    assert (report.summary.lr_schedule, report.summary.convergence) == ("linear", "stalled")


def test_zeros_while_a_scaler_searches_are_sound():
    assert problems(judged(falling(), learning_rate=np.concatenate([np.zeros(10), warmed(cosine, 390)]))) == []


@pytest.mark.parametrize(
    ("kind", "rest"),
    [
        ("second warm-up", warmed(cosine)[:200]),
        ("jump", warmed(cosine, warmup=0)[:200]),
        ("drop", warmed(cosine)[200:] / 8),
        ("freeze", np.full(200, warmed(cosine)[199])),
    ],
)
def test_a_scheduler_that_was_not_restored(kind, rest):
    report = judged(falling(), learning_rate=np.concatenate([warmed(cosine)[:200], rest]), resumed_at=[201])
    found = only(report, "lr-discontinuity", "warning")
    assert (found.step, found.evidence["kind"], report.summary.lr_schedule) == (201, kind, "cosine")


def test_a_jump_in_the_rate_and_what_follows_are_one_finding():
    loss, rate = falling(), warmed(np.ones_like)
    rate[200:] *= 100
    loss[201:204] *= 3
    assert only(judged(loss, learning_rate=rate), "lr-discontinuity", "warning").step == 201
    loss[201:] *= 5
    found = only(judged(loss, learning_rate=rate), "divergence", "error")
    assert found.step == 201
    assert "learning rate jumped" in found.message


def test_the_loss_may_rise_after_a_warm_restart():
    rate = warmed(lambda t: cosine(2.5 * t % 1), warmup=0)
    assert problems(judged(falling(noise=0.01) * (1 + 400 * rate), learning_rate=rate)) == []
