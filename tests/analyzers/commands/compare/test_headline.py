"""The opening sentence claims no more than the figures show."""

import ml_dtypes
import numpy as np
import pytest

import tfdebug

from support import decoder, normal, problems

EMBEDDING = "model.embed_tokens.weight"


def truncated(values):
    return (values.view(np.uint32) & 0xFFFF0000).view(np.float32).astype(ml_dtypes.bfloat16)


@pytest.mark.parametrize(
    ("change", "words", "rules"),
    [
        (truncated, "Nearly the same weights", []),
        (lambda w: np.nextafter(w, np.float32(9)), "Nearly the same weights", []),
        (lambda w: w * np.nan, "56 tensors have NaN or Inf in B but not in A.", ["non-finite"]),
        (np.zeros_like, "56 tensors are all zeros in B.", ["reinitialized"]),
        (lambda w: np.where(abs(w) < 0.03, 0, w), "set to zero, as by pruning", []),
        (lambda w: w[::-1], "Same values in another layout; 56 permuted.", ["layout-changed"]),
        (lambda w: w.T.astype(np.float16), "cast from float32 to float16; 37 transposed.", ["layout-changed"]),
    ],
)
def test_a_change_to_every_tensor_that_is_no_training(change, words, rules):
    a = decoder()
    report = tfdebug.compare(a, {name: change(value) for name, value in a.items()})
    assert words in report.summary.headline
    assert [rule for rule, _ in problems(report)] == rules


def test_a_model_that_mostly_failed_to_load():
    a, fresh = decoder(), decoder(seed=1)
    report = tfdebug.compare(a, a | {k: v for k, v in fresh.items() if any(f".{i}." in k for i in range(4))})
    assert report.summary.headline.startswith("Far apart")
    assert problems(report) == [("reinitialized", "warning")]


def test_a_selection_does_not_make_the_models_unrelated():
    assert tfdebug.compare(decoder(), decoder(seed=1), include="*.2.*").summary.headline.startswith("Far apart")


def test_same_weights_owns_up_to_exceptions():
    a = decoder()
    assert "where the shapes agree" in tfdebug.compare(a, a | {EMBEDDING: normal(1100, 64)}).summary.headline
    renumbered = {name.replace(".2.", ".9."): value for name, value in a.items()}
    assert "9 of them under other names" in tfdebug.compare(a, renumbered).summary.headline


def test_a_lone_tensor():
    assert tfdebug.compare({"w": np.array(1.0)}, {"w": np.array(2.0)}).summary.headline == "w differs, by 100%."
