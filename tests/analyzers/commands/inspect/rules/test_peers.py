import numpy as np
import pytest

import tfdebug

from support import decoder, normal, note, only, problems, save

UP = "model.layers.{}.mlp.up_proj.weight"
TABLE = "model.embed_tokens.weight"


def experts(seeds):
    return {f"h.0.experts.{expert}.w1.weight": normal(32, 32, seed=seed) for expert, seed in enumerate(seeds)}


def with_gains(level, *, trained):
    tensors = decoder()
    for name, value in tensors.items():
        if name.endswith("norm.weight"):
            value[:] = level
        elif trained and value.ndim == 2:
            value[:] = value**3 * 200
    return tensors


@pytest.mark.parametrize("block", [0, 5])
@pytest.mark.parametrize(("factor", "severity"), [(1000, "error"), (0.001, "warning")])
def test_a_scaled_matrix(block, factor, severity):
    tensors = decoder()
    tensors[UP.format(block)] *= factor
    assert only(tfdebug.inspect(tensors), "scale-outlier", severity).tensors == [UP.format(block)]


def test_blocks_may_differ_severalfold():
    tensors = decoder()
    tensors[UP.format(0)] *= 6
    tensors[UP.format(5)] /= 8
    assert problems(tfdebug.inspect(tensors)) == []


def test_a_whole_role_is_held_against_the_others():
    tensors = decoder()
    for block in range(6):
        tensors[UP.format(block)] *= 1000
    assert len(only(tfdebug.inspect(tensors), "scale-outlier", "error").tensors) == 6


def test_a_copy_of_another_block():
    tensors = decoder()
    tensors[UP.format(5)] = tensors[UP.format(0)].copy()
    assert only(tfdebug.inspect(tensors), "duplicate-tensor", "warning").tensors == [UP.format(0), UP.format(5)]


def test_experts_that_repeat_at_a_stride():
    assert "experts" in only(tfdebug.inspect(experts([0, 1, 2, 3] * 2)), "duplicate-tensor", "warning").advice


def test_experts_upcycled_from_a_dense_model():
    report = tfdebug.inspect(experts([0] * 8))
    assert problems(report) == []
    assert note(report, "duplicate-tensor")


@pytest.mark.parametrize("level", [0, 1])
def test_norms_that_never_moved(level):
    assert problems(tfdebug.inspect(with_gains(level, trained=False))) == []
    only(tfdebug.inspect(with_gains(level, trained=True)), "untrained-norms", "warning")


def test_gains_stored_as_their_distance_from_one():
    assert problems(tfdebug.inspect(with_gains(normal(64), trained=True))) == []


def test_an_uncentred_initialiser_is_not_training():
    extra = {f"model.layers.{i}.r_{p}": abs(normal(64, 64, seed=[i, p])) for i in range(6) for p in range(3)}
    assert problems(tfdebug.inspect(with_gains(1, trained=False) | extra)) == []


@pytest.mark.parametrize(
    ("tied", "noise", "differs"),
    [(True, 0, False), (True, 1, True), (False, 0.01, False), (None, 0.01, True), (None, 1, False)],
)
def test_tied_head(tmp_path, tied, noise, differs):
    tensors = decoder()
    tensors["lm_head.weight"] = tensors[TABLE] + noise * normal(1200, 64, std=0.1)
    report = tfdebug.inspect(save(tmp_path, tensors, config={"tie_word_embeddings": tied}))
    assert problems(report) == [("tied-mismatch", "warning")] * differs


@pytest.mark.parametrize("name", [TABLE, "lm_head.weight"])
@pytest.mark.parametrize(("factor", "rule"), [(np.nan, "non-finite"), (0, "zero-tensor")])
def test_damage_to_one_of_a_tied_pair_is_one_finding(tmp_path, name, factor, rule):
    tensors = decoder()
    tensors["lm_head.weight"] = tensors[TABLE].copy()
    tensors[name] *= factor
    only(tfdebug.inspect(save(tmp_path, tensors, config={"tie_word_embeddings": True})), rule, "error")
