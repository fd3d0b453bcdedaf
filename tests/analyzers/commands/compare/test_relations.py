"""Each kind of change gets its name, and each way of pairing says so."""

import re

import ml_dtypes
import numpy as np
import pytest

import tfdebug

from support import decoder, normal, note, only, problems, save

Q, K, V = (f"model.layers.2.self_attn.{part}_proj.weight" for part in "qkv")
UP, EMBEDDING = "model.layers.2.mlp.up_proj.weight", "model.embed_tokens.weight"


@pytest.fixture
def a():
    return decoder()


def tuned(tensors, skip=lambda name: False):
    rng = np.random.default_rng(9)
    return {k: v if skip(k) else v + rng.normal(0, 0.002, v.shape).astype(v.dtype) for k, v in tensors.items()}


def rotary(matrix, size):
    return matrix.reshape(-1, 2, size // 2, matrix.shape[1]).swapaxes(1, 2).reshape(matrix.shape)


def differing(report):
    return {row.name: row for row in report.tensors if row.relation != "identical"}


@pytest.mark.parametrize(
    ("change", "relation", "words"),
    [
        (lambda w: w.T, "transposed", "B is A transposed"),
        (lambda w: w.ravel("F").reshape(w.shape), "transposed", "Fortran"),
        (lambda w: w.ravel().reshape(w.shape, order="F"), "transposed", "Fortran"),
        (lambda w: w.T.astype(ml_dtypes.bfloat16), "transposed", "rounded to bfloat16"),
        (lambda w: w.reshape(4, 64, 64), "reshaped", "reshaped"),
        (lambda w: w.reshape(64, 256), "reshaped", "reshaped"),
        (lambda w: w[::-1], "permuted", "rows in another order; 256 of 256"),
        (lambda w: np.roll(w, 1, axis=1), "permuted", "columns"),
        (lambda w: rotary(w, 32), "permuted", "8 heads of 32, from halves to interleaved pairs"),
        (lambda w: rotary(w, 32).astype(np.float16), "permuted", "8 heads of 32"),
        (lambda w: w * np.float32(-1.7), "scaled", "times -1.7"),
        (lambda w: (w * 8).astype(ml_dtypes.bfloat16), "scaled", "times 8"),
        (lambda w: w.astype(np.float64), "cast", None),
        (lambda w: w.astype(ml_dtypes.bfloat16).astype(np.float32), "cast", "B is A rounded to bfloat16"),
        (lambda w: w.astype(ml_dtypes.float8_e4m3fn), "cast", "flushed to zero"),
        (lambda w: np.concatenate([w, w[:9]]), "resized", "the shared part is the same"),
        (lambda w: w[:, :50] + 1, "resized", "changed too"),
        (lambda w: w.ravel()[:100], "resized", None),
        (lambda w: (w + normal(256, 64, std=0.001)).T, "changed", "transposed, and then changed"),
        (lambda w: w + normal(256, 64, std=0.001), "changed", None),
        (lambda w: (w.view(np.uint32) & 0xFFFF0000).view(np.float32).astype(ml_dtypes.bfloat16), "changed", None),
    ],
)
def test_relations(a, change, relation, words):
    (row,) = differing(tfdebug.compare(a, a | {UP: change(a[UP])})).values()
    assert (row.name, row.relation) == (UP, relation)
    assert words in row.explanation if words else row.explanation is None


def test_a_square_transpose_and_a_convolution_in_another_order(a):
    kernel = normal(8, 4, 3, 3)
    report = tfdebug.compare(a | {"conv.weight": kernel}, a | {Q: a[Q].T, "conv.weight": kernel.transpose(2, 3, 1, 0)})
    assert only(report, "layout-changed", "warning").tensors == ["conv.weight", Q]


def test_a_cast_model_in_either_direction(a):
    half = {name: value.astype(ml_dtypes.bfloat16) for name, value in a.items()}
    assert tfdebug.compare(a, half).summary.headline == "Same weights, cast from float32 to bfloat16."
    assert tfdebug.compare(half, a).summary.relations == {"cast": len(a)}
    only(tfdebug.compare(a, half, expect_equal=True), "not-equal", "error")
    assert tfdebug.compare(a, half, expect_equal=True, rtol=0.004).verdict == "pass"


def test_a_cast_that_overflows(a):
    a[UP][3, 4] = 1e6
    with np.errstate(over="ignore"):
        report = tfdebug.compare(a, {name: value.astype(np.float16) for name, value in a.items()})
    assert "[3, 4]; B is A rounded to float16 (1 overflowed" in only(report, "non-finite", "error").message
    assert note(report, "cast-losses").evidence["overflowed"] == 1


@pytest.mark.parametrize(
    "respell",
    [
        lambda name: f"module._orig_mod.{name}",
        lambda name: name.replace("layers.2.", "layers.2._orig_mod."),
        lambda name: "base_model.model." + name.replace("q_proj.", "q_proj.base_layer."),
        lambda name: name.removeprefix("model."),
        lambda name: name.replace("model.", "model.language_model."),
        lambda name: name.replace("model.", "roberta."),
        lambda name: name.replace("norm.weight", "norm.gamma"),
    ],
)
def test_wrappers_and_old_spellings(a, respell):
    report = tfdebug.compare(a, {respell(name): value for name, value in tuned(a).items()})
    assert all(row.name_b == respell(row.name) and row.matched_by in ("name", "prefix") for row in report.tensors)
    assert problems(report) == []


@pytest.mark.parametrize("rename", [r"layers\.(\d+)=blk\1x", r"blk(\d+)x=layers.\1"])
def test_a_rename_may_be_written_for_either_side(a, rename):
    b = {
        ".".join(n.replace("layers.", "blk").split("."))
        .replace(".self", "x.self")
        .replace(".mlp", "x.mlp")
        .replace(".input", "x.input")
        .replace(".post", "x.post"): v
        for n, v in tuned(a).items()
    }
    assert tfdebug.compare(a, b, rename=rename).summary.matched_by == {"rename": len(a) - 2, "name": 2}


def scrambled(tensors):
    return {f"p{number * 37 % 101}": value for number, value in enumerate(tensors.values())}


def test_content_pairs_what_shares_no_name(a):
    report = tfdebug.compare(a, scrambled(a | {UP: a[UP].T}), ignore="layout-changed")
    assert report.summary.matched_by == {"content": len(a)}
    assert (
        report.summary.headline == f"Same weights under other names: {len(a) - 1} tensors are identical; 1 transposed."
    )


def test_a_guess_is_called_one(a):
    report = tfdebug.compare(a, scrambled(tuned(a)))
    truth = dict(zip(a, scrambled(a), strict=True))
    assert {row.name: (row.name_b, row.matched_by) for row in report.tensors} == {
        k: (v, "similarity") for k, v in truth.items()
    }
    assert "guess" in note(report, "renamed-tensors").message


def test_an_encoder_is_not_paired_with_a_decoder(a):
    report = tfdebug.compare(a | {"encoder.fc.weight": normal(9, 9)}, a | {"decoder.fc.weight": normal(9, 9, seed=3)})
    assert {row.relation for row in differing(report).values()} == {"added", "removed"}


def test_a_tied_tensor_that_is_stored_once_is_not_missing(a):
    twice = a | {"lm_head.weight": a[EMBEDDING].copy()}
    for sides in ((a, twice), (twice, a)):
        assert tfdebug.compare(*sides, expect_equal=True).verdict == "pass"
    only(tfdebug.compare(a, a | {"lm_head.weight": normal(1200, 64)}), "missing-tensor", "warning")


@pytest.mark.parametrize(
    "join", [np.concatenate, lambda parts: np.concatenate(parts).T, lambda parts: np.hstack(parts)]
)
def test_a_fused_matrix_against_its_parts(a, join):
    name = "model.layers.2.self_attn.qkv_proj.weight"
    fused = {k: v for k, v in a.items() if k not in (Q, K, V)} | {name: join([a[Q], a[K], a[V]])}
    for sides in ((a, fused), (fused, a)):
        assert tfdebug.compare(*sides, expect_equal=True).verdict == "pass"
    a[K][5, 6] += 1
    assert [(row.name, row.name_b, row.changed) for row in differing(tfdebug.compare(a, fused)).values()] == [
        (K, name, 1)
    ]
    assert [(row.name, row.changed) for row in differing(tfdebug.compare(fused, a)).values()] == [(name, 1)]


@pytest.mark.parametrize("other", [decoder(seed=1), decoder(layers=3, width=32, seed=1), scrambled(decoder(seed=1))])
def test_unrelated_models_get_one_sentence(a, other):
    report = tfdebug.compare(a, other)
    only(report, "unrelated-models", "warning")
    assert report.summary.headline.startswith("Unrelated")


def test_a_fine_tune_names_the_blocks_that_stood_still(a):
    b = tuned(a, skip=lambda name: ".0." in name or ".1." in name)
    report = tfdebug.compare(a, b)
    assert (
        report.summary.headline
        == "Fine-tuned: 38 of 56 tensors changed, by a median of 4%; blocks 0 and 1 did not change."
    )
    assert len(only(report, "unchanged-tensors", "warning").tensors) == 18
    assert problems(tfdebug.compare(a, b, expect_frozen="*.layers.[01].*")) == []
    assert problems(tfdebug.compare(a, tuned(a))) == []


def test_what_else_stands_still(a):
    only(tfdebug.compare(a, tuned(a, skip=lambda name: "norm" in name)), "unchanged-tensors", "warning")
    decayed = tfdebug.compare(a, tuned(a) | {UP: a[UP] * np.float32(0.999)})
    assert "weight decay" in only(decayed, "unchanged-tensors", "warning").message
    assert problems(tfdebug.compare(a, tuned(a, skip=lambda name: "q_proj" not in name and "v_proj" not in name))) == []


@pytest.mark.parametrize("new", [normal(256, 64), np.zeros((256, 64), np.float32)])
def test_reinitialized(a, new):
    assert only(tfdebug.compare(a, tuned(a) | {UP: new}), "reinitialized", "warning").tensors == [UP]


@pytest.mark.parametrize(
    ("setting", "rule"),
    [
        ("[rules.reinitialized]\ncosine = 1e-9", "reinitialized"),
        ("[rules.unchanged-tensors]\nshare = 0.99", "unchanged-tensors"),
    ],
)
def test_thresholds_change_the_result(a, tmp_path, setting, rule):
    b = tuned(a) | {UP: normal(256, 64), Q: a[Q]}
    (tmp_path / "policy.toml").write_text(setting)
    assert (rule, "warning") in problems(tfdebug.compare(a, b))
    assert (rule, "warning") not in problems(tfdebug.compare(a, b, config=tmp_path / "policy.toml"))


def test_a_key_permuted_with_the_wrong_head_count(a):
    def converted(key_head):
        sizes = {"q_proj": 16, "k_proj": key_head}
        return scrambled(
            {k: next((rotary(v, size) for part, size in sizes.items() if part in k), v) for k, v in a.items()}
        )

    assert problems(tfdebug.compare(a, converted(16))) == []
    assert "head sizes differ" in only(tfdebug.compare(a, converted(8)), "layout-changed", "warning").advice


def test_non_finite_values(a):
    broken = a | {UP: a[UP].copy()}
    broken[UP][1, 2] = np.nan
    assert "[1, 2]" in only(tfdebug.compare(a, broken), "non-finite", "error").message
    only(tfdebug.compare(broken, broken, expect_equal=True), "non-finite", "warning")
    assert problems(tfdebug.compare(broken, a)) == []
    grown = a | {EMBEDDING: np.concatenate([a[EMBEDDING], np.full((2, 64), np.nan, np.float32)])}
    assert problems(tfdebug.compare(a, grown)) == [("non-finite", "error"), ("shape-mismatch", "warning")]
    assert ("non-finite", "error") in problems(tfdebug.compare(a, a | {"new.weight": broken[UP] * 2}))


def test_changed_embedding_rows_are_named_by_their_tokens(a, tmp_path):
    b = a | {EMBEDDING: a[EMBEDDING].copy()}
    b[EMBEDDING][[7, 900]] += 0.1
    tokenizer = {"model": {"vocab": {f"word{index}": index for index in range(1200)}}}
    report = tfdebug.compare(a, save(tmp_path, b, tokenizer=tokenizer))
    assert "'word7' (7) and 'word900' (900)" in note(report, "isolated-changes").message


def test_scaled_tensors_get_a_note(a):
    assert note(tfdebug.compare(a, a | {UP: a[UP] * 4}), "scaled-tensors").evidence == {"scale": pytest.approx(4)}


def test_a_rename_with_a_cast_and_a_transpose(a):
    report = tfdebug.compare(a, scrambled({name: value.T.astype(ml_dtypes.bfloat16) for name, value in a.items()}))
    assert (report.summary.matched_by, problems(report)) == ({"content": len(a)}, [])


def test_a_renamed_cast_of_more_tensors_than_can_all_be_rivals():
    values = normal(2100, 32)
    a = {f"a.{index}.w": row for index, row in enumerate(values)}
    b = {f"b{index}x": row for index, row in enumerate(values.astype(np.float16))}
    assert tfdebug.compare(a, b).summary.relations == {"cast": 2100}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda a: {Q: a[K], K: a[Q]}, f"resemble those of {Q}"),
        (lambda a: {Q: tuned(a)[Q].T}, "transposed, and then changed"),
        (lambda a: {UP: a[UP][::-1, ::-1]}, "exactly A's norm"),
    ],
)
def test_values_that_went_elsewhere_were_not_reinitialized(a, change, words):
    b = a | change(a)
    assert words in only(tfdebug.compare(a, b), "layout-changed", "warning").message
    assert tfdebug.compare(a, b, expect_equal=True, atol=0.05).exit_code == 1


def test_dropped_layers_are_traced_in_either_direction(a):
    fewer = {k.replace(".5.", ".4."): v for k, v in a.items() if ".4." not in k}
    for sides in ((a, fewer), (fewer, a)):
        assert {rule for rule, _ in problems(tfdebug.compare(*sides))} == {"missing-tensor", "layout-changed"}


def test_a_fused_matrix_in_an_unusual_order(a):
    fused = {k: v for k, v in a.items() if k not in (Q, K, V)}
    fused["model.layers.2.self_attn.qkv_proj.weight"] = np.concatenate([a[K], a[Q], a[V]])
    for sides in ((a, fused), (fused, a)):
        assert "order k, q, v" in only(tfdebug.compare(*sides), "layout-changed", "warning").message


SPARSE = np.eye(300, 200, 150, np.float32) * normal(300, 200)


@pytest.mark.parametrize(
    ("old", "new", "relation"),
    [
        (SPARSE, SPARSE.T, "transposed"),
        (normal(8, 8), normal(8, 8, 1, 1), "changed"),
        (np.array([1, np.inf]), np.array([1, np.nan]), "changed"),
    ],
)
def test_relations_that_a_first_look_mistakes(old, new, relation):
    assert tfdebug.compare({"w": old}, {"w": new}).summary.relations == {relation: 1}


def test_a_causal_mask_named_bias_is_no_weight(a):
    masks = {f"model.layers.{i}.attn.bias": np.tril(np.ones((1, 1, 256, 256), np.float32)) for i in range(6)}
    assert problems(tfdebug.compare(a | masks, a)) == []
    only(tfdebug.compare(a | masks, decoder(seed=1) | masks), "unrelated-models", "warning")


def test_a_student_of_shifted_layers_was_not_reinitialized(a):
    """Some of its matrices were trained too far to be traced."""
    student = {k: a.get(re.sub(r"\d", lambda found: str(int(found[0]) % 5 + 1), k), v) for k, v in a.items()}
    student |= {k: v for k, v in a.items() if ".0." in k} | {UP: normal(256, 64)}
    assert problems(tfdebug.compare(a, student)) == [("layout-changed", "warning")]
