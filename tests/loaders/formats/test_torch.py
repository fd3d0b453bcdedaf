"""torch's own writer and reader are the oracle."""

import argparse
import copy
import io
import os
import pickle
import sys
import warnings
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch_versions import needs_mx_dtypes

import tfdebug
from tfdebug.loaders import limits

from support import FIXTURES, cli, note, only, problems

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.fixture
def module():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(12, 20), torch.nn.BatchNorm1d(20), torch.nn.Linear(20, 5)).eval()


def saved(tmp_path, value, name="model.pt", **options):
    torch.save(value, tmp_path / name, **options)
    return tmp_path / name


def assert_holds(path, tensors, **options):
    report = tfdebug.compare(tensors, path, expect_equal=True, **options)
    assert {(row.name, row.name_b, row.changed) for row in report.tensors} == {(name, name, 0) for name in tensors}
    assert problems(report) == []


def rezip(path, change=lambda name, data: data, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path) as archive:
        members = {name: change(name, archive.read(name)) for name in reversed(archive.namelist())}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in members.items():
            if data is not None:
                archive.writestr(name, data)
    return path


@pytest.mark.parametrize("as_zip", [True, False])
@pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5])
def test_both_containers_in_every_protocol(tmp_path, module, as_zip, protocol):
    path = saved(
        tmp_path, module.state_dict(), "no suffix", pickle_protocol=protocol, _use_new_zipfile_serialization=as_zip
    )
    assert_holds(path, module.state_dict())
    assert tfdebug.inspect(path).findings == []


@pytest.mark.parametrize("protocol", [2, 5])
def test_a_plain_pickle_of_tensors_and_arrays(tmp_path, module, protocol):
    values = {**module.state_dict(), "c": np.arange(6.0).reshape(2, 3), "f": np.asfortranarray(np.eye(3, 4, 1, ">i2"))}
    (tmp_path / "model.pkl").write_bytes(
        pickle.dumps({**values, "loss": np.float32(2), "text": np.array(["a"])}, protocol)
    )
    assert_holds(tmp_path / "model.pkl", values)


def test_every_dtype(tmp_path):
    names = "bool uint8 int8 int16 uint16 int32 uint32 int64 float16 bfloat16 float64"
    names += " complex64 complex128 float8_e4m3fn float8_e5m2"
    tensors = {name: torch.arange(6.0).view(2, 3).to(getattr(torch, name)) for name in names.split()}
    assert_holds(saved(tmp_path, tensors), tensors)


@needs_mx_dtypes
def test_packed_fp4(tmp_path):
    packed = torch.tensor([[0x42, 0xF6]], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    assert_holds(saved(tmp_path, {"w": packed}), {"w": np.float32([[1, 2, 4, -6]])})


@pytest.mark.parametrize("prepare", [lambda path: path, rezip])
def test_views_of_one_storage(tmp_path, prepare):
    flat = torch.randn(100_000)
    views = {
        "t": flat[7:60_007].view(200, 300).t(),
        "step": flat[5::3],
        "wide": flat[:4].expand(9, 4),
        "none": flat[:0],
        "one": flat[9],
    }
    assert_holds(prepare(saved(tmp_path, views)), views)


def test_big_endian(tmp_path):
    def swap(name, data):
        return (
            b"big"
            if name.endswith("byteorder")
            else np.frombuffer(data, "f4").byteswap().tobytes()
            if "/data/" in name
            else data
        )

    tensors = {"w": torch.randn(7, 9)}
    path = rezip(saved(tmp_path, tensors), swap, zipfile.ZIP_STORED)
    assert torch.equal(torch.load(path)["w"], tensors["w"])
    assert_holds(path, tensors)


def test_a_whole_module_and_torchscript(tmp_path, module):
    module.register_buffer("cache", torch.ones(3), persistent=False)
    assert_holds(saved(tmp_path, module), module.state_dict())
    assert [other.shape for other in tfdebug.inspect(tmp_path / "model.pt").other_tensors] == [(3,)]
    del module.cache
    torch.jit.script(module).save(tmp_path / "script.pt")
    assert_holds(tmp_path / "script.pt", module.state_dict())
    torch.jit.freeze(torch.jit.script(module)).save(tmp_path / "frozen.pt")
    assert (5, 20) in [row.shape for row in tfdebug.inspect(tmp_path / "frozen.pt").tensors]


def test_sparse_and_quantized_tensors(tmp_path):
    dense = torch.randn(30, 40) * (torch.rand(30, 40) < 0.2)
    tensors = {
        "coo": dense.to_sparse(),
        "hybrid": dense.to_sparse(1),
        "repeats": torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (4,)),
        "nothing": torch.zeros(3, 3).to_sparse(),
        "csr": dense.to_sparse_csr(),
        "csc": dense.to_sparse_csc(),
        "per tensor": torch.quantize_per_tensor(dense, 0.05, 3, torch.qint8),
        "per channel": torch.quantize_per_channel(dense, torch.rand(40) + 0.1, torch.arange(40), 1, torch.quint8),
    }
    assert_holds(saved(tmp_path, tensors), tensors)


def test_the_model_is_picked_from_among_its_neighbours(tmp_path, module):
    optimizer = torch.optim.Adam(module.parameters())
    module(torch.randn(4, 12)).sum().backward()
    optimizer.step()
    ema = copy.deepcopy(module.state_dict())
    ema["0.weight"][1, 2] = torch.nan
    everything = {
        "epoch": 3,
        "best": torch.tensor(torch.inf),
        "rng_state": torch.get_rng_state(),
        "args": argparse.Namespace(a=1),
    }
    path = saved(tmp_path, everything | {"ema": ema, "adam": optimizer.state_dict(), "model": module.state_dict()})
    assert_holds(path, module.state_dict())
    report = tfdebug.inspect(path)
    assert len(report.other_tensors) == 2 + len(ema) + 3 * 6
    assert only(report, "non-finite", "error").tensors == ["ema.0.weight"]
    assert [row.name for row in tfdebug.inspect(path, key="ema").tensors if row.nan] == ["0.weight"]
    assert tfdebug.inspect(path, key="model").verdict == "pass"
    assert tfdebug.compare(path, path, key=["model", "ema"]).summary.relations == {
        "identical": len(ema) - 1,
        "changed": 1,
    }
    with pytest.raises(tfdebug.TfdebugError, match="it has model, best"):
        tfdebug.inspect(path, key="teacher")


@pytest.mark.parametrize(
    ("wrap", "prefixes"),
    [
        (lambda s: {"run": {"state_dict": s}}, [""]),
        (lambda s: {"anything": s, "optimizer": {"x": {"y": torch.ones(2)}}}, [""]),
        (lambda s: {"model": None, "ema": s}, [""]),
        (lambda s: {"generator": s, "critic": s}, ["generator.", "critic."]),
        (lambda s: [s, s], ["0.", "1."]),
    ],
)
def test_names_at_any_nesting(tmp_path, module, wrap, prefixes):
    names = {row.name for row in tfdebug.inspect(saved(tmp_path, wrap(module.state_dict()))).tensors}
    assert names == {prefix + name for prefix in prefixes for name in module.state_dict()}


def test_files_that_lightning_and_torch_wrote():
    folder = FIXTURES / "torch"
    state = torch.load(folder / "lightning.ckpt", weights_only=True)["state_dict"]
    assert_holds(folder / "lightning.ckpt", state)
    for name in ("legacy.pth", "module.pt"):
        assert_holds(folder / name, {key.removeprefix("layers."): value for key, value in state.items()})
    assert tfdebug.compare(FIXTURES / "safetensors/sharded", folder / "sharded").summary.relations == {"identical": 39}


def test_a_trainers_other_files_are_not_taken_for_weights(tmp_path, module):
    saved(tmp_path, module.state_dict(), "weights.pt")
    for name in ("optimizer.pt", "training_args.bin", "rng_state_0.pth"):
        saved(tmp_path, argparse.Namespace(), name)
    assert_holds(tmp_path, module.state_dict())
    with pytest.raises(tfdebug.TfdebugError, match="holds no tensors"):
        tfdebug.inspect(tmp_path / "training_args.bin")


def test_tensors_without_values_leave_the_verdict_incomplete(tmp_path, module):
    with torch.serialization.skip_data():
        hollow = saved(tmp_path, module.state_dict(), "hollow.pt")
    for path in (hollow, saved(tmp_path, module.to("meta").state_dict())):
        assert (tfdebug.inspect(path).verdict, tfdebug.inspect(path).exit_code) == ("incomplete", 2)


def test_verify_checks_the_crcs(tmp_path):
    weight = torch.randn(30, 30)
    path = saved(tmp_path, {"w": weight})
    assert (tfdebug.inspect(path, verify=True).verdict, tfdebug.inspect(path, verify=True).skipped) == ("pass", [])
    content = bytearray(path.read_bytes())
    content[content.index(weight.numpy().tobytes())] ^= 1
    path.write_bytes(content)
    assert tfdebug.inspect(path).verdict == "pass"
    assert "data/0 fails its CRC" in only(tfdebug.inspect(path, verify=True), "damaged-file", "error").message


@pytest.mark.parametrize("as_zip", [True, False])
def test_a_truncated_file_names_the_cause(tmp_path, as_zip):
    path = saved(tmp_path, {"w": torch.randn(99, 99)}, _use_new_zipfile_serialization=as_zip)
    os.truncate(path, 20_000)
    assert "interrupted save" in only(tfdebug.inspect(path), "damaged-file", "error").message


@pytest.mark.parametrize("size", [10, 300])
def test_a_lost_or_corrupt_storage_costs_only_its_tensor(tmp_path, size):
    tensors = {"a": torch.randn(size, size), "b": torch.randn(size, size)}
    path = rezip(saved(tmp_path, tensors), lambda name, data: None if name.endswith("data/0") else data)
    assert only(tfdebug.inspect(path), "damaged-file", "error").tensors == ["a"]
    content = bytearray(rezip(saved(tmp_path, tensors)).read_bytes())
    content[content.index(b"model/data/0") + len("model/data/0")] = 0xFF  # no deflate block starts so
    path.write_bytes(content)
    report = tfdebug.inspect(path)
    assert (only(report, "damaged-file", "error").tensors, report.tensors[1].max) == (["a"], tensors["b"].max())
    assert [row.relation for row in tfdebug.compare(tensors, path).tensors] == ["unread", "identical"]


class Calls:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize(
    "call", [lambda p: (os.mkdir, (p,)), lambda p: (exec, (f"open({p!r}, 'w')",)), lambda p: (open, (p, "w"))]
)
def test_a_dangerous_call_is_named_and_not_run(tmp_path, call, protocol):
    path = saved(tmp_path, {"w": torch.ones(2), "x": Calls(*call(str(tmp_path / "ran")))}, pickle_protocol=protocol)
    report = tfdebug.inspect(path)
    only(report, "unsafe-pickle", "error")
    assert ([row.name for row in report.tensors], (tmp_path / "ran").exists()) == (["w"], False)


def test_a_dangerous_call_before_damage_is_still_named(tmp_path):
    (tmp_path / "model.pt").write_bytes(pickle.dumps(Calls(os.mkdir, ("ran",)), 2)[:-1] + b"\xff")
    assert problems(tfdebug.inspect(tmp_path / "model.pt")) == [("unsafe-pickle", "error"), ("damaged-file", "error")]


def test_an_unknown_class_is_listed_and_not_imported(tmp_path):
    path = saved(tmp_path, {"w": torch.ones(2), "settings": argparse.Namespace(a=1)})
    rezip(path, lambda _, data: data.replace(b"cargparse\nNamespace", b"cantigravity\nSettings"))
    report = tfdebug.inspect(path)
    assert (report.verdict, "antigravity" in sys.modules) == ("pass", False)
    assert "antigravity.Settings" in note(report, "unsafe-pickle").message
    assert "safe to load" not in cli("inspect", path).out


def test_limits(tmp_path, monkeypatch):
    def refuses(value, cause):
        with pytest.raises(tfdebug.TfdebugError, match=cause):
            tfdebug.inspect(saved(tmp_path, value))

    deep = shared = cyclic = [torch.ones(1)]
    for _ in range(160):
        deep = [deep]
    for _ in range(60):
        shared = [shared, shared]
    refuses(deep, "limit of 150 levels")
    refuses({"w": torch.ones(1).expand(2**20, 2**20)}, "limit on expansion")
    monkeypatch.setattr(limits, "MAX_NODES", 10_000)
    refuses(shared, "limit of 10,000 nested values")
    cyclic.append(cyclic)
    assert len(tfdebug.inspect(saved(tmp_path, cyclic)).tensors) == 1
    monkeypatch.setattr(limits, "MAX_OPCODES", 100)
    refuses(list(range(200)), "limit of 100 opcodes")


def assorted_pickle():
    with warnings.catch_warnings(action="ignore"):
        eye = torch.eye(4)
        values = [
            torch.nn.Linear(2, 2),
            eye.to_sparse(),
            eye.to_sparse_csr(),
            eye.to(torch.float8_e5m2),
            np.eye(2),
            eye.t()[1:],
        ]
        values.append(torch.quantize_per_channel(eye, torch.ones(4), torch.zeros(4).long(), 0, torch.qint8))
        torch.save(values, buffer := io.BytesIO())
    return buffer.getvalue()


SAMPLES = [assorted_pickle(), *((FIXTURES / "torch" / name).read_bytes() for name in ("legacy.pth", "lightning.ckpt"))]


@settings(max_examples=600)
@given(st.sampled_from(range(len(SAMPLES))), st.data())
def test_mutated_and_truncated_files_get_a_report_or_a_plain_error(tmp_path, sample, data):
    content = bytearray(SAMPLES[sample])
    places = st.integers(0, 2600) | st.integers(len(content) - 1200, len(content) - 1)
    for _ in range(data.draw(st.integers(1, 3))):
        content[data.draw(places)] = data.draw(st.integers(0, 255) | st.sampled_from(b"\x00\x01\x02KNRhqtu(}])"))
    (tmp_path / "model.pt").write_bytes(content[: data.draw(st.none() | st.none() | st.integers(0, len(content)))])
    outcome = cli("inspect", tmp_path / "model.pt", "--verify", "--format", "json")
    assert outcome.json["exit_code"] == outcome.code if outcome.out else "model.pt" in outcome.err
