import pickle
import tracemalloc

import ml_dtypes
import msgspec
import numpy as np
import pytest

from tfdebug import spectrum
from tfdebug.analyzers.compute.tasks import Attempt
from tfdebug.loaders.errors import TfdebugError

from support import FIXTURES, cli, decoder, normal, note, only, problems, save

UP = "model.layers.2.mlp.up_proj.weight"


def singular(matrix):
    return np.linalg.svd(np.asarray(matrix, np.float64), compute_uv=False)


def heavy(*shape):
    """Student's t gives the eigenvalues a power-law tail."""
    return (0.02 * np.random.default_rng(shape).standard_t(3, shape)).astype(np.float32)


def best_fit(eigenvalues):
    fits = []
    for start in range(len(eigenvalues) - 1):
        tail = eigenvalues[start:]
        alpha = 1 + len(tail) / np.log(tail / tail[0]).sum()
        distance = np.abs(1 - (tail / tail[0]) ** (1 - alpha) - np.arange(len(tail)) / len(tail)).max()
        fits.append((distance, alpha, (alpha - 1) / len(tail) ** 0.5, len(tail)))
    return min(fits)


def rounding_error(matrix, steps, group):
    parts = np.split(matrix, range(group, matrix.shape[1], group), axis=1)
    scales = [np.abs(part).max(axis=1, keepdims=True) / steps for part in parts]
    rounded = np.hstack([np.round(part / scale) * scale for part, scale in zip(parts, scales, strict=True)])
    return np.linalg.norm(rounded - matrix) / np.linalg.norm(matrix)


@pytest.mark.parametrize("shape", [(300, 200), (90, 300), (20_000, 60), (60, 20_000)])
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_figures_match_an_svd(tmp_path, shape, dtype):
    stored = heavy(*shape).astype(dtype)
    (row,) = spectrum(save(tmp_path, {"fc.weight": stored})).matrices
    matrix, sigma = stored.astype(np.float64), singular(stored)
    shares, fit = sigma / sigma.sum(), row.power_law
    assert (row.spectral_norm, row.stable_rank) == pytest.approx((sigma[0], (sigma**2).sum() / sigma[0] ** 2), 1e-9)
    assert row.effective_rank == pytest.approx(np.prod(shares**-shares), 1e-9)
    assert (sigma[: row.rank_90 - 1] ** 2).sum() < 0.9 * (sigma**2).sum() <= (sigma[: row.rank_90] ** 2).sum()
    assert (fit.ks_distance, fit.alpha, fit.error, fit.tail) == pytest.approx(best_fit(sigma[::-1] ** 2), 1e-7)
    errors = rounding_error(matrix, 127, shape[1]), rounding_error(matrix, 7, 128)
    assert (row.int8_error, row.int4_error) == pytest.approx(errors, 1e-9)
    assert not row.approximate


def test_kernels_are_flattened_and_experts_are_taken_apart():
    conv, experts = normal(32, 8, 3, 3), normal(3, 24, 40)
    tensors = {"conv.weight": conv, "keras/kernel": conv.transpose(2, 3, 1, 0), "moe.experts.up_proj": experts}
    tensors |= {"attn.bias": np.tril(np.ones((1, 1, 16, 16), np.float32)), "norm.weight": normal(8)}
    expected = dict.fromkeys(("conv.weight", "keras/kernel"), singular(conv.reshape(32, -1))[0])
    expected |= {f"moe.experts.up_proj[{number}]": singular(each)[0] for number, each in enumerate(experts)}
    assert {row.label: row.spectral_norm for row in spectrum(tensors).matrices} == pytest.approx(expected)


def test_a_flat_or_short_spectrum_has_no_alpha():
    rows = spectrum({"a.weight": np.eye(64, dtype=np.float32), "b.weight": normal(4, 64)}).matrices
    assert [row.power_law for row in rows] == [None, None]
    assert (rows[0].stable_rank, rows[0].effective_rank, rows[0].rank) == pytest.approx((64, 64, 64))


@pytest.mark.parametrize("shape", [(1500, 1100), (1100, 1500)])
def test_a_large_matrix_is_estimated_within_the_limit(tmp_path, shape):
    path = save(tmp_path, {f"{name}.weight": heavy(*shape) for name in "ab"})
    exact = spectrum(path, include="a.*").matrices[0]
    tracemalloc.start()
    try:
        first, second = spectrum(path, memory=32, threads=4).matrices
        assert tracemalloc.get_traced_memory()[1] < 32 << 20
    finally:
        tracemalloc.stop()
    assert first.approximate
    assert first.effective_rank == second.effective_rank
    assert (first.spectral_norm, first.stable_rank) == pytest.approx((exact.spectral_norm, exact.stable_rank), 1e-4)
    assert (first.effective_rank, first.rank_90) == pytest.approx((exact.effective_rank, exact.rank_90), 0.03)


def test_an_estimate_of_low_rank_is_labelled(tmp_path):
    path = save(tmp_path, {"fc.weight": normal(1200, 3) @ normal(3, 1200)})
    assert spectrum(path, memory=32).matrices[0].rank_99 == 3
    assert "1 approximate" in cli("spectrum", path, "--memory", 32).out


def repickled(value):
    return pickle.loads(pickle.dumps(value))


def test_threads_and_pickling_change_nothing(tmp_path, monkeypatch):
    path = save(tmp_path, decoder() | {"wide.weight": heavy(300, 4000)})
    alone = msgspec.json.encode(spectrum(path, base=path, traps=True, threads=1))
    run = Attempt.run
    monkeypatch.setattr(Attempt, "run", lambda task, workspace: repickled(run(repickled(task), workspace)))
    assert msgspec.json.encode(spectrum(path, base=path, traps=True, threads=5)) == alone


def test_rank_collapse():
    tensors = decoder()
    assert problems(spectrum(tensors)) == []
    low = normal(256, 2) @ normal(2, 64) * 100
    assert only(spectrum(tensors | {UP: low + normal(256, 64, std=1e-3)}), "rank-collapse", "warning").tensors == [UP]
    assert "all zeros" in only(spectrum(tensors | {UP: 0 * low}), "rank-collapse", "warning").message
    assert note(spectrum(tensors | {UP: low + normal(256, 64, std=0.012)}), "rank-collapse").tensors == [UP]


@pytest.mark.parametrize(
    ("alpha", "notes"), [(1.7, [{"below": 1, "above": 0}]), (3, []), (8, [{"below": 0, "above": 1}])]
)
def test_a_planted_alpha_is_recovered(alpha, notes):
    eigenvalues = (np.arange(1, 201) / 200) ** (-1 / (alpha - 1))
    report = spectrum({"fc.weight": np.linalg.qr(normal(300, 200)).Q * np.sqrt(eigenvalues)})
    assert report.matrices[0].power_law.alpha == pytest.approx(alpha, 0.03)
    assert [finding.evidence for finding in report.findings] == notes


def test_traps_are_large_values_and_not_learned_directions():
    learned = normal(400, 200) + 10 * normal(400, 2) @ normal(2, 200)
    spiked = learned.copy()
    spiked[3, 4], spiked[50, 60] = 2, -3
    report = spectrum({"a.weight": learned, "b.weight": spiked}, traps=True)
    assert [row.traps for row in report.matrices] == [0, 2]
    assert note(report, "correlation-traps").tensors == ["b.weight"]


def test_non_finite():
    tensors = decoder(layers=3)
    tensors[UP][1, 2:4] = np.nan, np.inf
    assert only(spectrum(tensors), "non-finite", "error").evidence == {"count": 2}
    assert "in the base" in only(spectrum(decoder(layers=3), base=tensors), "non-finite", "error").message


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_the_rank_of_an_update_is_seen_through_rounding(tmp_path, dtype):
    before = normal(200, 300).astype(dtype)
    after = (before.astype(np.float32) + normal(200, 5) @ normal(5, 300)).astype(dtype)
    base = save(tmp_path / "base", {"body.fc.weight": before, "same.weight": before})
    tuned = save(tmp_path / "tuned", {"body.fc.weight": after, "same.weight": before, "new.weight": normal(9, 9)})
    report = spectrum(tuned, base=base)
    moved, same = report.updates
    change = after.astype(np.float64) - before.astype(np.float64)
    assert (moved.rank, same.rank) == (5, 0)
    assert moved.spectral_norm == pytest.approx(singular(change)[0])
    assert moved.relative_l2 == pytest.approx(np.linalg.norm(change) / np.linalg.norm(before.astype(np.float64)))
    assert any("new.weight" in each.reason for each in report.skipped)


def lora(folder, b):
    module = "base_model.model.model.layers.2.mlp.up_proj"
    folder.mkdir()
    save(
        folder / "adapter_model.safetensors",
        {f"{module}.lora_A.weight": normal(8, 64), f"{module}.lora_B.weight": b},
        adapter_config={"r": 8, "lora_alpha": 16},
    )
    return folder


def test_the_used_rank_of_a_lora(tmp_path):
    base, b = decoder(layers=3), normal(256, 2) @ normal(2, 8)
    report = spectrum(lora(tmp_path / "low", b), base=base)
    (row,), product = report.updates, 2 * b @ normal(8, 64)
    assert (row.lora_rank, row.rank_99, row.shape) == (8, 2, (256, 64))
    assert row.spectral_norm == pytest.approx(singular(product)[0])
    assert row.relative_l2 == pytest.approx(np.linalg.norm(product) / np.linalg.norm(base[UP]), 1e-5)
    assert note(report, "unused-rank")
    assert spectrum(lora(tmp_path / "full", normal(256, 8))).findings == []
    assert only(spectrum(lora(tmp_path / "dead", 0 * b)), "dead-adapter", "error")
    assert only(spectrum(lora(tmp_path / "nan", np.nan * b)), "non-finite", "error")
    assert only(spectrum(save(tmp_path / "adapter_model.safetensors", {})), "dead-adapter", "error")
    assert spectrum(lora(tmp_path / "misfit", normal(256, 4))).exit_code == 2


def test_quantized_weights_are_decoded_or_left_incomplete():
    report = spectrum(FIXTURES / "quantized/ct-int8", base=FIXTURES / "quantized/gptq-8")
    assert 0 < report.updates[0].relative_l2 < 0.05
    assert spectrum(FIXTURES / "quantized/awq-gemv").exit_code == 2


@pytest.mark.parametrize(
    ("tensors", "options", "message"),
    [
        ({"norm.weight": normal(8)}, {}, "holds no weight of two"),
        ({"fc.weight": normal(8, 8)}, {"include": "x"}, "select no matrix"),
        ({"fc.weight": normal(8, 8)}, {"base": {"fc.weight": normal(9, 8)}}, "no matrix has a counterpart"),
        ({"fc.weight": normal(8, 8)}, {"memory": 1}, "at least 32"),
    ],
)
def test_unusable_input(tensors, options, message):
    with pytest.raises(TfdebugError, match=message):
        spectrum(tensors, **options)


def test_a_truncated_file_is_a_finding(tmp_path):
    path = save(tmp_path / "cut.safetensors", decoder(layers=3))
    path.write_bytes(path.read_bytes()[:-5000])
    assert only(spectrum(path), "damaged-file", "error")


@pytest.mark.parametrize(
    "flags", [[], ["--sort", "-alpha", "--top", 3], ["--format", "html"], ["--format", "markdown"]]
)
def test_views(tmp_path, flags):
    outcome = cli(
        "spectrum", save(tmp_path / "a", decoder(3)), "--base", save(tmp_path / "b", decoder(3, seed=1)), *flags
    )
    assert outcome.code == 0
    assert "Updates" in outcome.out
    assert "Alpha" in outcome.out


def test_what_was_not_measured_is_said(tmp_path):
    (file := tmp_path / "model.safetensors").write_bytes(b"\xff" * 100)
    assert spectrum(file).summary.headline == "1 error; no matrix could be checked."
    report = spectrum(lora(tmp_path / "adapter", normal(256, 8)), traps=True)
    assert [each.check for each in report.skipped] == ["correlation-traps"]


def test_updates_of_zero_are_said_and_not_drawn(tmp_path):
    folder = save(tmp_path, decoder(layers=3, vocabulary=100))
    shown = cli("spectrum", folder, "--base", folder, "--format", "html").out
    assert ("Every update is zero" in shown, "Stable rank" in shown, "Directions" in shown) == (True, True, False)


def loha(module="model.layers.2.mlp.up_proj"):
    return {f"{module}.hada_w{half}_{side}": normal(8, 8, seed=half) for half in (1, 2) for side in "ab"}


def test_an_adapter_that_is_no_lora_is_named_as_such(tmp_path):
    with pytest.raises(TfdebugError, match=r"uses LoHa, .* merge it"):
        spectrum(loha(), base=decoder())
    assert any("uses LoHa" in each.reason for each in spectrum(loha()).skipped)
    save(tmp_path / "adapter_model.safetensors", {"base_model.model.q_proj.ia3_l": normal(8, 1)})
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "IA3"}')
    with pytest.raises(TfdebugError, match="uses IA3"):
        spectrum(tmp_path, base=decoder())


def test_a_loha_beside_a_saved_module_leaves_the_updates_incomplete():
    report = spectrum(loha() | {UP: decoder()[UP] * 2}, base=decoder())
    assert (report.verdict, len(report.updates)) == ("incomplete", 1)
