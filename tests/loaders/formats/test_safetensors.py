import os
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import SafetensorError, deserialize

import tfdebug
from tfdebug.analyzers.compute.measure.scan import measure
from tfdebug.analyzers.compute.pool import Pool
from tfdebug.loaders import limits
from tfdebug.loaders.checkpoints.load import load_checkpoint

from support import FIXTURES, entry, normal, only, raw_safetensors, save

EVERY_DTYPE = FIXTURES / "safetensors/dtypes.safetensors"


def inspect_bytes(tmp_path, content, **options):
    (tmp_path / "model.safetensors").write_bytes(content)
    return tfdebug.inspect(tmp_path / "model.safetensors", **options)


def test_every_dtype_that_torch_writes():
    rows = {row.name: row for row in tfdebug.inspect(EVERY_DTYPE).tensors}
    scalar, empty, boolean, four_bit = (rows.pop(name) for name in ("scalar", "empty", "bool", "float4_e2m1fn"))
    assert (scalar.shape, scalar.mean, empty.shape, empty.mean, boolean.mean) == ((), 2.5, (0, 3), None, 1)
    assert (four_bit.shape, four_bit.min, four_bit.max, four_bit.mean) == ((1, 4), -6, 4, 0.25)
    assert len(rows) == 18
    for name, row in rows.items():
        assert (row.dtype, row.shape, row.min, row.max, row.mean) == (name, (2, 2), 1, 8, 3.75)


@pytest.mark.parametrize(("dtype", "largest"), [("F6_E2M3", 7.5), ("F6_E3M2", 28)])
def test_six_bit_floats(tmp_path, dtype, largest):
    data = (0b011111 | 0b111111 << 12).to_bytes(3, "little")
    (row,) = inspect_bytes(tmp_path, raw_safetensors({"w": entry(dtype, [4], 0, 3)}, data)).tensors
    assert (row.min, row.max, row.zeros) == (-largest, largest, 2)


def test_a_truncated_file_says_what_is_missing_and_the_rest_is_checked(tmp_path):
    whole = normal(8, 8)
    path = save(tmp_path / "model.safetensors", {"a": whole, "b": normal(8, 9), "c": normal(8, 10)})
    os.truncate(path, path.stat().st_size - 333)
    report = tfdebug.inspect(path)
    finding = only(report, "damaged-file", "error")
    assert "333 bytes are missing" in finding.message
    assert finding.tensors == ["b", "c"]
    assert [row.max for row in report.tensors] == [whole.max(), None, None]
    assert not report.complete


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"abc", "too few"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 16464\n", "LFS pointer to 16,464 bytes"),
        (b"\n<!DOCTYPE html><html>403 Forbidden</html>", "HTML"),
        (b"Entry not found", "Entry not found"),
        (bytes(4096), "zeros"),
        (struct.pack("<Q", 2**62) + b"{}", "claims a header"),
        (struct.pack("<Q", 5000) + b'{"w":', "within a header"),
        (raw_safetensors(b'{"w": nope}'), "not a JSON object"),
        (raw_safetensors(b'{"\xff": 1}'), "not a JSON object"),
        (raw_safetensors(b'{"w":' + b"[" * 100_000 + b"]" * 100_000 + b"}"), "header"),
        (raw_safetensors({"w": entry("F32", [2**40, 2**40], 0, 16)}, bytes(16)), "impossible shape"),
        (raw_safetensors({"w": entry("F32", [0, 2**70], 0, 0)}), "damaged"),
        (raw_safetensors({"w": entry("F32", [-4], 0, 16)}, bytes(16)), "impossible shape"),
        (raw_safetensors({"w": entry("F32", [4], 16, 0)}, bytes(16)), "impossible offsets"),
        (raw_safetensors({"w": entry("F32", [5], 0, 16)}, bytes(16)), "takes 20 bytes, but is given 16"),
        (raw_safetensors({"w": entry("F4", [3], 0, 2)}, bytes(2)), "takes 1.5 bytes"),
        (raw_safetensors({"w": {"dtype": "F32"}}), "not a valid entry"),
        (raw_safetensors({"a": entry("U8", [8], 0, 8), "b": entry("U8", [8], 4, 12)}, bytes(12)), "a and b overlap"),
        (raw_safetensors({"a": entry("U8", [4], 0, 4), "b": entry("U8", [4], 8, 12)}, bytes(12)), "4 bytes between"),
        (raw_safetensors({"a": entry("U8", [4], 0, 4)}, bytes(9)), "5 bytes after"),
        (raw_safetensors(dict.fromkeys(map(str, range(2000)), 0)), "like 1,000 before it"),
        (raw_safetensors(b"{" + b'"a" :0,' * 600_000 + b'"a":0}'), "describes 0 tensors"),
        (raw_safetensors({"__metadata__": {"step": 3}}), "__metadata__"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_is_named(tmp_path, content, cause):
    report = inspect_bytes(tmp_path, content)
    message = only(report, "damaged-file", "error").message
    assert "model.safetensors" in message
    assert cause in message
    assert report.exit_code == 1


def test_an_unknown_dtype_makes_the_report_incomplete(tmp_path):
    header = {"new": entry("F5_E2M2", [4], 0, 3), "old": entry("U8", [4], 3, 7)}
    content = raw_safetensors(header, bytes(range(7)))
    report = inspect_bytes(tmp_path, content)
    assert (report.verdict, report.exit_code, report.summary.health_score) == ("incomplete", 2, None)
    assert [(row.unread, row.nan, row.max) for row in report.tensors] == [
        ("unknown dtype F5_E2M2", None, None),
        (None, 0, 6),
    ]
    allowed = inspect_bytes(tmp_path, content, allow_incomplete=True)
    assert (allowed.verdict, allowed.exit_code) == ("incomplete", 0)
    assert inspect_bytes(tmp_path, content, exclude="new").verdict == "pass"


def test_ignoring_damage_does_not_make_it_a_pass(tmp_path):
    assert inspect_bytes(tmp_path, b"", ignore="damaged-file").exit_code == 2


def test_a_valid_file_past_a_limit_cannot_be_judged(tmp_path, monkeypatch):
    with pytest.raises(tfdebug.TfdebugError, match="33 dimensions, past the limit"):
        inspect_bytes(tmp_path, raw_safetensors({"w": entry("U8", [1] * 33, 0, 1)}, b"x"))
    monkeypatch.setattr(limits, "MAX_TENSORS", 20)
    with pytest.raises(tfdebug.TfdebugError, match="limit of 20"):
        tfdebug.inspect(EVERY_DTYPE)


def test_a_file_that_shrinks_while_it_is_read(tmp_path):
    path = save(tmp_path / "model.safetensors", {"w": normal(400, 400)})
    tensors = load_checkpoint(path).tensors
    os.truncate(path, 300_000)
    with Pool() as pool, pytest.raises(tfdebug.TfdebugError, match=r"model\.safetensors: the file shrank"):
        measure(tensors, pool)


def test_no_permission(tmp_path, monkeypatch):
    path = save(tmp_path / "model.safetensors", {"w": np.ones(3)})

    def refuse(*_):  # the tests may run as root, whom no file mode stops
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(os, "open", refuse)
    with pytest.raises(tfdebug.TfdebugError, match=r"model\.safetensors: permission denied"):
        tfdebug.inspect(path)


def test_a_pipe_is_refused_and_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "model.safetensors")
    with pytest.raises(tfdebug.TfdebugError, match="not a regular file"):
        tfdebug.inspect(tmp_path)


def check_against_the_library(tmp_path, content):
    """A file that the library refuses never passes, and one that it accepts is never called damaged."""
    try:
        report = inspect_bytes(tmp_path, content)
    except tfdebug.TfdebugError:
        return
    damaged = any(finding.rule == "damaged-file" for finding in report.findings)
    try:
        deserialize(content)
    except SafetensorError:
        assert damaged or not report.complete
    else:
        assert not damaged


NUMBERS = st.integers(-1, 20) | st.sampled_from([2**31, 2**63, 2**64, 1.5, None, "4"])
ENTRIES = st.fixed_dictionaries(
    {
        "dtype": st.sampled_from(["F32", "BF16", "U8", "F4", "F6_E2M3", "C64", "BOOL", "X", 3]),
        "shape": st.lists(NUMBERS, max_size=3),
        "data_offsets": st.lists(NUMBERS, min_size=1, max_size=3),
    }
)


@settings(max_examples=300)
@given(st.dictionaries(st.text(max_size=5), ENTRIES | NUMBERS, max_size=3), st.binary(max_size=24))
def test_invented_headers(tmp_path, header, data):
    check_against_the_library(tmp_path, raw_safetensors(header, data))


@settings(max_examples=300)
@given(st.data())
def test_mutated_and_truncated_files(tmp_path, data):
    content = bytearray(EVERY_DTYPE.read_bytes())
    for _ in range(data.draw(st.integers(0, 3))):
        content[data.draw(st.integers(0, len(content) - 1))] = data.draw(st.sampled_from(b'\x00\xff0189-,"[]{}.e'))
    check_against_the_library(tmp_path, bytes(content[: data.draw(st.none() | st.integers(0, len(content)))]))
