"""What is the model, what is other weights, and what is neither."""

import pickle
import zipfile

import h5py
import numpy as np
import pytest
import torch

import tfdebug
from tfdebug.loaders.tensors.nested import names_an_average

from support import cli, only, problems

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning", "ignore::FutureWarning")


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(16, 24), torch.nn.LayerNorm(24), torch.nn.Linear(24, 8))


def with_nan(*shape):
    tensor = torch.randn(shape)
    tensor.view(-1)[0] = torch.nan
    return tensor


GOOD = dict(network().state_dict())
BAD = GOOD | {"0.weight": with_nan(24, 16)}
ARRAYS = {name: tensor.numpy() for name, tensor in GOOD.items()}


def saved(tmp_path, value, name="model.pt"):
    torch.save(value, tmp_path / name)
    return tmp_path / name


def written(path, arrays):
    if path.suffix == ".npz":
        np.savez(path, **arrays)
    else:
        with h5py.File(path, "w") as file:
            file.update(arrays)
    return path


@pytest.fixture(params=["wrapped", "two models", "flat"])
def models(request):
    return {"wrapped": {"model": GOOD}, "two models": {"encoder": GOOD, "decoder": GOOD}, "flat": GOOD}[request.param]


@pytest.mark.parametrize(
    ("extra", "name"),
    [
        ({"soft_prompt": with_nan(4, 8)}, "soft_prompt"),
        ({"ema_weights": with_nan(72)}, "ema_weights"),
        ({"amp": with_nan(8)}, "amp"),
        ({"history": with_nan(8, 8)}, "history"),
        ({"optim_weight": with_nan(8, 8)}, "optim_weight"),
        ({"loss_weights": with_nan(3)}, "loss_weights"),
        ({"log_alpha": with_nan()}, "log_alpha"),
        ({"prompt": torch.full((4, 8), torch.inf)}, "prompt"),
        ({"best": [with_nan(4, 8)]}, "best.0"),
        ({"batch_stats": {"norm": {"var": with_nan(8)}}}, "batch_stats.norm.var"),
        ({"opt": {"attention": {"v": {"kernel": with_nan(4, 8)}}}}, "opt.attention.v.kernel"),
        *(({key: BAD}, f"{key}.0.weight") for key in ("opt", "optimized_model", "amp", "best", "loss", "random")),
    ],
)
def test_weights_are_read_whatever_they_are_called(tmp_path, models, extra, name):
    assert only(tfdebug.inspect(saved(tmp_path, models | extra)), "non-finite", "error").tensors == [name]


@pytest.mark.parametrize(
    "extra",
    [
        {"best_loss": torch.tensor(torch.inf), "bestAcc": with_nan(), "mAP": with_nan(), "best": with_nan()},
        {"val_losses": [with_nan(), torch.tensor(1.0)], "train_loss": with_nan(9), "ema_loss": with_nan(9)},
        {"results": {"per_class_ap": with_nan(9), "confusion": with_nan(4, 4), "other": with_nan(3)}},
        {"history": {"weight_norm": with_nan(9), "gamma": torch.ones(9), "val_loss": with_nan(9)}},
        {"trainer": {"progress": {"val_f1": with_nan(9)}}},
        {"opt_g": {"m": BAD}, "optimizerD": BAD, "opt_state": [{"mu": {"dense": {"kernel": with_nan(4, 4)}}}]},
    ],
)
def test_metrics_and_optimizer_state_are_not_weights(tmp_path, models, extra):
    report = tfdebug.inspect(saved(tmp_path, models | extra))
    assert problems(report) == []
    assert len(report.tensors) == len(tfdebug.inspect(saved(tmp_path, models)).tensors)


@pytest.mark.parametrize("suffix", [".npz", ".h5"])
def test_files_of_arrays_set_their_neighbours_aside(tmp_path, suffix):
    model = {f"model/{name}": array for name, array in ARRAYS.items()}
    extra = {"best_loss": np.inf, "history/val_loss": [np.nan, 1], "optimizer/m": np.zeros((24, 16), "f4")}
    report = tfdebug.inspect(path := written(tmp_path / f"run{suffix}", model | extra))
    assert problems(report) == []
    assert ({row.name for row in report.tensors}, {row.name for row in report.other_tensors}) == ({*model}, {*extra})
    assert [each.reason for each in report.skipped] == ["`--key optimizer` reads it"]
    assert [row.zeros for row in tfdebug.inspect(path, key="optimizer").tensors] == [24 * 16]


@pytest.mark.parametrize("suffix", [".npz", ".h5"])
def test_a_dump_with_a_group_for_each_step_stays_whole(tmp_path, suffix):
    dump = {f"step_{step}/{name}": np.ones(4, "f4") for step in (1, 2) for name in ("amp/gain", "score/u")}
    assert {row.name for row in tfdebug.inspect(written(tmp_path / f"grads{suffix}", dump)).tensors} == {*dump}


def test_a_script_module_with_a_child_called_model(tmp_path):
    module = torch.nn.Module()
    module.model, module.projection = network(), torch.nn.Parameter(with_nan(8, 8))
    torch.jit.script(module).save(tmp_path / "script.pt")
    assert {row.name for row in tfdebug.inspect(tmp_path / "script.pt").tensors} == set(module.state_dict())


def test_optimizer_state_is_listed_as_not_checked(tmp_path):
    optimizer = torch.optim.Adam((module := network()).parameters())
    module(torch.randn(2, 16)).sum().backward()
    optimizer.step()
    [skipped] = tfdebug.inspect(saved(tmp_path, {"model": GOOD, "adam": optimizer.state_dict()})).skipped
    assert (skipped.check, "tfdebug optimizer" in skipped.reason) == ("optimizer-state", True)
    assert tfdebug.inspect(saved(tmp_path, {"model": GOOD, "ema": GOOD})).skipped == []


def test_names_of_averages():
    assert all(map(names_an_average, ("ema", "model_ema.0.weight", "SWA", "averaged_model")))
    assert not any(map(names_an_average, ("schema", "exp_avg", "swap")))


def test_observers_start_at_infinity(tmp_path):
    module = torch.nn.Sequential(torch.ao.quantization.QuantStub(), *network())
    module.qconfig = torch.ao.quantization.get_default_qat_qconfig()
    state = torch.ao.quantization.prepare_qat(module.train()).state_dict()
    report = tfdebug.inspect(path := saved(tmp_path, state))
    assert (problems(report), report.skipped, problems(tfdebug.compare(path, path))) == ([], [], [])
    name = next(name for name in state if name.endswith("max_val"))
    for overflowed in (torch.inf, torch.nan):
        report = tfdebug.inspect(saved(tmp_path, state | {name: torch.tensor(overflowed)}))
        assert only(report, "non-finite", "error").tensors == [name]


def test_a_lone_zero_point_is_no_undecoded_code(tmp_path):
    state = torch.ao.quantization.quantize_dynamic(network(), {torch.nn.Linear}).state_dict()
    assert tfdebug.inspect(saved(tmp_path, state)).skipped == []


def test_compare_pairs_the_weights_beside_the_models(tmp_path):
    a = saved(tmp_path, {"model": GOOD, "ema": GOOD}, "a.pt")
    assert problems(tfdebug.compare(a, a, expect_equal=True)) == []
    b = saved(tmp_path, {"model": GOOD, "ema": GOOD | {"2.bias": GOOD["2.bias"] + 1}}, "b.pt")
    report = tfdebug.compare(a, b, expect_equal=True)
    assert only(report, "not-equal", "error").tensors == ["ema.2.bias"]
    assert report.summary.headline.startswith("Same model")
    assert (report.summary.relations, report.summary.model.moved) == ({"identical": len(GOOD)}, 0)
    assert [row.max_abs_diff for row in report.other_tensors if row.changed] == [pytest.approx(1)]
    assert problems(tfdebug.compare(a, b, expect_equal=True, exclude=["ema.*"])) == []
    b = saved(tmp_path, {"model": GOOD, "ema": BAD}, "b.pt")
    assert only(tfdebug.compare(a, b), "non-finite", "error").tensors == ["ema.0.weight"]
    b = saved(tmp_path, {"model": GOOD, "ema": {name: GOOD[name] for name in GOOD if name != "2.bias"}}, "b.pt")
    assert only(tfdebug.compare(a, b, expect_equal=True), "not-equal", "error").tensors == ["ema.2.bias"]


def test_compare_says_what_it_left_out_and_which_keys_it_used(tmp_path):
    a = saved(tmp_path, {"state_dict": GOOD, "ema": GOOD}, "a.pt")
    b = saved(tmp_path, {"model": GOOD}, "b.pt")
    assert "Not compared: ema, extra weights that only A has" in cli("compare", a, b, "--expect-equal").out
    assert tfdebug.compare(a, b, key="ema").summary.keys == ["ema", "model"]
    assert "A's ema against B's model" in cli("compare", a, b, "--key", "ema").out


@pytest.mark.parametrize(("name", "text"), [("latest", "step_10.pt"), ("latest", None), (".metadata", "x")])
def test_a_stray_marker_does_not_take_over_a_folder(tmp_path, name, text):
    saved(tmp_path, GOOD, "step_10.pt")
    (tmp_path / name).write_text(text) if text else (tmp_path / name).symlink_to("step_10.pt")
    assert tfdebug.inspect(tmp_path).verdict == "pass"


@pytest.mark.parametrize("name", ["params.pkl", "latest"])
def test_a_folder_points_to_weights_under_an_unusual_name(tmp_path, name):
    (tmp_path / name).write_bytes(pickle.dumps(ARRAYS))
    with pytest.raises(tfdebug.TfdebugError, match=f"name the file, such as .*{name}"):
        tfdebug.inspect(tmp_path)


def test_consolidated_files_are_ranks(tmp_path):
    saved(tmp_path, GOOD, "consolidated.00.pth")
    second = saved(tmp_path, BAD, "consolidated.01.pth")
    assert only(tfdebug.inspect(tmp_path), "non-finite", "error").tensors == ["rank_01/0.weight"]
    second.rename(tmp_path / "consolidated.02.pth")
    assert any("consolidated.01.pth is missing" in finding.message for finding in tfdebug.inspect(tmp_path).findings)


def test_a_deflated_member_is_held_to_its_crc(tmp_path):
    weights = np.random.default_rng(0).normal(size=(300, 300)).astype("f4")
    with zipfile.ZipFile(path := tmp_path / "w.npz", "w", zipfile.ZIP_DEFLATED, compresslevel=0) as archive:
        np.save(tmp_path / "w.npy", weights)
        archive.write(tmp_path / "w.npy", "w.npy")
    assert tfdebug.inspect(path).verdict == "pass"
    content = bytearray(path.read_bytes())
    content[content.index(weights[150, :4].tobytes())] ^= 1
    path.write_bytes(content)
    assert "fails its CRC" in only(tfdebug.inspect(path), "damaged-file", "error").message


def test_a_dict_saved_as_npy(tmp_path):
    np.save(tmp_path / "model.npy", {"model": ARRAYS, "epoch": 3})
    assert tfdebug.compare(ARRAYS, tmp_path / "model.npy").summary.matched_by == {"name": len(ARRAYS)}
    assert problems(tfdebug.compare(ARRAYS, tmp_path / "model.npy", expect_equal=True)) == []


def test_an_exported_program_says_what_to_do(tmp_path):
    with zipfile.ZipFile(tmp_path / "model.pt2", "w") as archive:
        archive.write(saved(tmp_path, GOOD), "model/archive_format")
        archive.write(tmp_path / "model.pt", "model/data/weights/model.pt")
    with pytest.raises(tfdebug.TfdebugError, match=r"export\.load"):
        tfdebug.inspect(tmp_path / "model.pt2")


def test_one_missing_byte(tmp_path):
    np.save(path := tmp_path / "w.npy", np.ones(4))
    path.write_bytes(path.read_bytes()[:-1])
    assert "1 byte is missing" in only(tfdebug.inspect(path), "damaged-file", "error").message
