import os

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from servers import serve_web
from written import assert_loads_as, assert_same_bits, config_in, edit_json, tiny_llama, weights_in

import tfdebug
from tfdebug.analyzers.common.export import write

from support import cli, entry, only, raw_safetensors

FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def model(tmp_path):
    return tmp_path / "model", tiny_llama(tmp_path / "model")


def hard_values(dtype):
    """Every bit pattern of a narrow type. Of a wide one: random patterns, ties, and values just beside ties."""
    if dtype.itemsize <= 2:
        return torch.arange(256**dtype.itemsize).to(torch.int16 if dtype.itemsize == 2 else torch.uint8).view(dtype)
    bits = np.random.default_rng(0).integers(0, 2**32, 50_000, dtype=np.uint32)
    bits = np.concatenate([bits, bits >> 16 << 16 | 0x8000, bits >> 13 << 13 | 0x1000])
    values = torch.from_numpy(bits.view(np.float32)).to(dtype)
    return torch.cat([values, values * (1 + 2**-40), torch.tensor([torch.inf, -torch.inf, -0.0], dtype=dtype)])


@pytest.mark.parametrize("target", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("source", FLOATS, ids=str)
def test_a_cast_rounds_as_torch_does(source, target, out):
    values, dtype = hard_values(source), getattr(torch, target)
    fits = values.to(dtype).double().isfinite() | ~values.double().isfinite()
    values = values.view(torch.uint8).reshape(len(values), -1)[fits].view(source).flatten()  # torch 2.6 indexes no FP8
    tensors = {"w": values, "ids": torch.arange(70_000), "mask": torch.tensor([True, False])}
    assert tfdebug.export(tensors, out, dtype=target).written
    got, is_nan = weights_in(out), values.double().isnan()
    assert torch.equal(got["w"].isnan(), is_nan)
    assert_same_bits(got | {"w": got["w"][~is_nan]}, tensors | {"w": values.to(dtype)[~is_nan]})


@pytest.mark.parametrize("dry_run", [False, True])
@pytest.mark.parametrize(
    ("source", "value", "target"),
    [(torch.float32, 65520, "float16"), (torch.bfloat16, 1e5, "float16"), (torch.float32, -3.4e38, "bfloat16")],
)
def test_a_cast_that_would_overflow_is_refused_whatever_the_flags(source, value, target, dry_run, out):
    tensor = torch.zeros(4, 5, dtype=source)
    tensor[0, 0], tensor[2, 3] = torch.inf, value
    report = tfdebug.export({"w": tensor}, out, dtype=target, dry_run=dry_run, allow_errors=True, fail_on="never")
    assert only(report, "cast-overflow", "error").evidence["index"] == [2, 3]
    assert (report.exit_code, report.written, os.listdir(out.parent)) == (1, False, [])


def test_the_largest_value_that_rounds_down_is_no_overflow(out):
    assert tfdebug.export({"w": torch.tensor([65519.99])}, out, dtype="float16").written
    assert weights_in(out)["w"].item() == 65504


def test_a_cast_tells_the_config(model, out):
    folder, tensors = model
    report = tfdebug.export(folder, out, dtype="bfloat16")
    assert [change.action for change in report.changes] == ["cast", "config"]
    assert config_in(out) == config_in(folder) | {"dtype": "bfloat16"}
    assert report.summary.unchanged == 0
    assert_loads_as(out, {name: tensor.bfloat16() for name, tensor in tensors.items()})


@pytest.mark.parametrize(
    ("size", "limit"), [("20KB", 20_000), ("20 kib", 20_480), ("0.02MB", 20_000), (19_000, 19_000)]
)
def test_shards_keep_to_their_size_and_have_an_index(size, limit, model, out):
    folder, tensors = model
    report = tfdebug.export(folder, out, max_shard_size=size)
    shards = sorted(out.glob("*.safetensors"))
    assert limit * 0.8 < max(path.stat().st_size for path in shards) <= limit
    assert {file.path: file.bytes for file in report.files} == {p.name: p.stat().st_size for p in out.iterdir()}
    assert config_in(out, "model.safetensors.index.json")["metadata"]["total_size"] == sum(
        t.nbytes for t in tensors.values()
    )
    assert_loads_as(out, tensors)


def test_tensors_of_any_size_and_layout_survive_being_cut_into_tasks(tmp_path, out, monkeypatch):
    monkeypatch.setattr(write, "_TASK_BYTES", 4096)
    torch.manual_seed(0)
    tensors = {"odd": torch.ones(3, dtype=torch.int8), "turned": torch.randn(90, 70).t(), "scalar": torch.tensor(2.5)}
    tensors |= {"none": torch.ones(0, 4), "wide": torch.randn(9000, dtype=torch.float64), "half": torch.randn(5).half()}
    torch.save(tensors, tmp_path / "w.pt")
    assert tfdebug.export(tmp_path / "w.pt", out, threads=3).summary.unchanged == 6
    assert_same_bits(weights_in(out), tensors)


@pytest.mark.parametrize(("code", "count"), [("F4", 24), ("F6_E2M3", 16)])
def test_elements_of_under_a_byte_are_packed_again(code, count, tmp_path, out):
    data = np.random.default_rng(0).bytes(12)
    (tmp_path / "w.safetensors").write_bytes(raw_safetensors({"w": entry(code, [count], 0, 12)}, data))
    tfdebug.export(tmp_path / "w.safetensors", out)
    assert (out / "model.safetensors").read_bytes()[-12:] == data


def test_selection_and_renaming(model, out):
    folder, tensors = model
    tfdebug.export(folder, out, include="*.mlp.*", exclude="*.2.*", rename=[r"^model\.=", r"layers\.(\d)=h\1"])
    kept = {name: t for name, t in tensors.items() if ".mlp." in name and ".2." not in name}
    assert_same_bits(weights_in(out), {name.replace("model.layers.", "h"): t for name, t in kept.items()})


def test_a_key_takes_the_average_and_the_report_says_what_was_left(tmp_path, out):
    live, average = {"a.weight": torch.ones(4, 4)}, {"a.weight": torch.zeros(4, 4)}
    torch.save({"model": live, "ema": average}, tmp_path / "last.pt")
    (change,) = tfdebug.export(tmp_path / "last.pt", tmp_path / "live").changes
    assert "under ema" in change.message
    tfdebug.export(tmp_path / "last.pt", out, key="ema")
    assert_same_bits(weights_in(tmp_path / "live"), live)
    assert_same_bits(weights_in(out), average)


def test_side_files_come_along_and_training_state_does_not(model, out, tmp_path):
    folder, _ = model
    copied = {"tokenizer.model": b"\0", "README.md": b"card", "modeling_x.py": b"", "1_Pooling/config.json": b"{}"}
    left = {"optimizer.pt": b"", "trainer_state.json": b"{}", "data.parquet": b"", "runs/log.txt": b"", ".env": b""}
    for name, content in (copied | left).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
    (tmp_path / "private").write_text("key")
    (folder / "notes.txt").symlink_to(tmp_path / "private")
    report = tfdebug.export(folder, out)
    assert {name: (out / name).read_bytes() for name in copied} == copied
    assert (out / "config.json").read_bytes() == (folder / "config.json").read_bytes()
    assert report.left_behind == ["data.parquet", "notes.txt", "optimizer.pt", "runs/", "trainer_state.json"]
    assert not any((out / name).exists() for name in (*left, "notes.txt"))


def test_metadata_is_kept(tmp_path, out):
    save_file({"w": torch.ones(2)}, tmp_path / "lora.safetensors", {"ss_network_alpha": "8"})
    assert "no config.json" in tfdebug.export(tmp_path / "lora.safetensors", out).summary.headline
    with safe_open(out / "model.safetensors", "pt") as file:
        assert file.metadata() == {"format": "pt", "ss_network_alpha": "8"}


def test_a_head_that_differs_is_kept_although_the_config_ties_it(model, out):
    folder, tensors = model
    edit_json(folder, tie_word_embeddings=True)
    tfdebug.export(folder, out)
    assert_same_bits(weights_in(out), tensors)


def test_a_pickle_is_converted_without_being_run(tmp_path, out):
    class Trap:
        def __reduce__(self):
            return os.system, (f"touch {tmp_path}/ran",)

    torch.save({"w": torch.ones(3, 3), "extra": Trap()}, tmp_path / "w.pt")
    report = tfdebug.export(tmp_path / "w.pt", out)
    assert (report.exit_code, [change.rule for change in report.changes]) == (0, ["unsafe-pickle"])
    assert_same_bits(weights_in(out), {"w": torch.ones(3, 3)})
    assert not (tmp_path / "ran").exists()


def test_a_source_may_be_a_url(model, out, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serve_web(tmp_path) as web:
        assert cli("export", f"{web.url}/model", out).code == 0
    assert_loads_as(out, model[1])


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--max-shard-size", "large"], "--max-shard-size is 'large'"),
        (["--include", "nothing"], "select none"),
        (["--rename", "absent=x"], "changes no name"),
        (["--rename", "(=x"], "--rename"),
        (["--rename", "[qk]_proj=x"], "would both be named model.layers.0.self_attn.x.weight"),
        (["--rename", "^lm_head.weight=__metadata__"], "does not allow"),
        (["--rename", "^lm_head.weight="], "no name"),
    ],
)
def test_a_bad_option_is_one_line_and_writes_nothing(flags, words, model, out):
    outcome = cli("export", model[0], out, *flags)
    assert (outcome.code, len(outcome.err.splitlines())) == (2, 1)
    assert words in outcome.err
    assert os.listdir(out.parent) == ["model"]
