import math

import numpy as np
import pytest

from tfdebug import TfdebugError, attention
from tfdebug.analyzers.commands.attention import maps as measuring

from support import normal, note, only, save

LENGTH = 32
CAUSAL = np.tri(LENGTH, dtype=bool)


def softmax(logits, visible=True):
    weights = np.exp(np.where(visible, logits, -1e9) - np.where(visible, logits, -1e9).max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def by_hand(maps, mask, is_causal):
    rows = []
    for own, kept in zip(maps, mask, strict=True):
        for i in np.flatnonzero(kept):
            keys = [j for j in np.flatnonzero(kept) if j <= i or not is_causal]
            if len(keys) > 1:
                entropy = -sum(own[i, j] * math.log(own[i, j]) for j in keys)
                previous, near = own[i, i - 1] if i else 0, sum(own[i, j] for j in keys if abs(i - j) <= 3)
                rows.append([entropy, entropy / math.log(len(keys)), own[i, keys[0]], previous, near])
    return [len(rows), *np.mean(rows, axis=0)]


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(("side", "saves_mask"), [(1, True), (-1, True), (1, False)])
def test_figures_match_a_loop_over_rows(is_causal, side, saves_mask, monkeypatch):
    monkeypatch.setattr(measuring, "_CHUNK_VALUES", 200)
    mask = (np.arange(LENGTH) < [[LENGTH], [20]])[:, ::side]
    maps = softmax(normal(2, 3, LENGTH, LENGTH, std=2).astype(float), mask[:, None, None] & (CAUSAL | (not is_causal)))
    report = attention({"h.0.attn": maps} | ({"attention_mask": mask.astype(np.int64)} if saves_mask else {}))
    assert (report.findings, report.summary.sequences, len(report.maps)) == ([], 2, 3)
    for h in report.maps:
        stats = [h.rows, h.entropy, h.relative_entropy, h.first_token, h.previous_token, h.local]
        assert stats == pytest.approx(by_hand(maps[:, h.head], mask, is_causal))


def test_patterns_are_named_and_even_attention_has_none():
    behind = np.subtract.outer(np.arange(LENGTH), np.arange(LENGTH))
    logits = 9.0 * np.array([behind == 1, behind == np.arange(LENGTH)[:, None], behind <= 3, behind * 0])
    heads = attention({"attn": softmax(logits, CAUSAL)[None]}).maps
    assert [head.pattern for head in heads] == ["previous-token", "first-token", "local", None]
    assert heads[3].relative_entropy == pytest.approx(1)
    assert attention({"attn": np.full((1, 1, 4, 4), 0.25)}).maps[0].pattern is None


def test_an_encoders_mask_hides_only_keys_of_cross_attention():
    mask, even = np.arange(LENGTH) < 20, np.zeros((1, 1, LENGTH, LENGTH))
    tensors = {"decoder.cross_attn": softmax(even, mask), "decoder.self_attn": softmax(even, CAUSAL)}
    cross, own = attention(tensors | {"attention_mask": mask[None]}).maps
    assert (cross.rows, cross.entropy, cross.local) == (LENGTH, pytest.approx(math.log(20)), None)
    assert (own.rows, own.relative_entropy) == (LENGTH - 1, pytest.approx(1))


def test_collapse_onto_one_token_is_not_taken_for_padding():
    maps = np.zeros((1, 2, LENGTH, LENGTH))
    maps[..., 0] = 1
    assert note(attention({"attn": maps}), "attention-collapse").tensors == ["attn"]


def test_nan_counts_except_in_rows_of_padding():
    mask = np.arange(LENGTH) >= 4
    maps = softmax(np.zeros((1, 1, LENGTH, LENGTH)), CAUSAL & mask)
    maps[..., :4, :] = np.nan
    assert attention({"attn": maps, "attention_mask": mask[None]}).findings == []
    maps[..., 9, :] = np.nan
    assert only(attention({"attn": maps, "attention_mask": mask[None]}), "non-finite", "error").evidence == {"rows": 1}


def test_dropout_is_pointed_out():
    maps = np.random.default_rng(0).binomial(1, 0.9, (1, 2, LENGTH, LENGTH)) / (0.9 * LENGTH)
    assert "exact-maps" in [each.check for each in attention({"attn": maps}).skipped]


def test_steps_within_one_file(tmp_path):
    steps = {f"step_{size}/attn": np.full((1, 1, size, size), 1 / size) for size in (4, 8)}
    file = save(tmp_path / "maps.safetensors", steps)
    assert [attention(file, step=step).maps[0].rows for step in (None, 4)] == [8, 4]
    with pytest.raises(TfdebugError, match="steps 4 and 8"):
        attention(file, step=5)


@pytest.mark.parametrize("call", ["", "#2"])
def test_maps_that_a_module_hands_on_count_once(call):
    maps, others = (softmax(normal(1, 2, 8, 8, std=2, seed=seed)) for seed in (0, 1))
    outer, inner = f"layer.0.attention{call}", f"layer.0.attention.self{call}"
    assert [head.layer for head in attention({outer: maps, inner: maps}).maps] == [inner] * 2
    assert len(attention({outer: others, inner: maps, "layer.1.attention": maps}).maps) == 6


def test_logits_are_not_maps():
    with pytest.raises(TfdebugError, match="rows that sum to 1"):
        attention({"attn": normal(1, 2, 8, 8)})
