"""Checks that the tests of the distributed formats share."""

import shutil

import numpy as np
from hypothesis import strategies as st
from safetensors.numpy import load_file

import tfdebug
from tfdebug.loaders.checkpoints.load import load_checkpoint
from tfdebug.loaders.errors import DefectKind, TfdebugError
from tfdebug.loaders.tensors.reader import Reader

from support import problems

_places = st.integers(0, 2**20)
damages = st.tuples(_places, st.none() | _places, st.lists(st.tuples(_places, st.integers(0, 255)), max_size=4))
"""Which file, where to cut it, and which bytes to change."""


def copy_of(folder, parent):
    return shutil.copytree(folder, parent / folder.name)


def values(tensor):
    with Reader() as reader:
        return reader.values(tensor, 0, tensor.count).reshape(tensor.shape)


def flaws(folder):
    return [defect.kind for defect in load_checkpoint(folder).defects if defect.kind is not DefectKind.UNKNOWN_GLOBALS]


def unread(folder):
    return {tensor.name for tensor in load_checkpoint(folder).tensors if tensor.unreadable}


def assert_identical(reference, folder, added=()):
    relations = {row.name: row.relation for row in tfdebug.compare(reference, folder).tensors}
    assert {name for name, relation in relations.items() if relation != "identical"} == set(added)
    report = tfdebug.inspect(folder)
    assert (problems(report), report.complete) == ([], True)


def assert_moments(optimizer, reference):
    """Of three steps of the fixtures' Adam."""
    state, expected = optimizer["state"], load_file(reference)
    moments = {f"{name}.{key}": each[key] for name, each in state.items() for key in ("exp_avg", "exp_avg_sq")}
    assert moments.keys() == expected.keys()
    for name, tensor in moments.items():
        np.testing.assert_array_equal(values(tensor), expected[name].astype(np.float64), name, strict=True)
    assert {values(each["step"]).item() for each in state.values()} == {3}
    groups = [(group["lr"], group["betas"], group["eps"], set(group["params"])) for group in optimizer["param_groups"]]
    assert groups == [
        (0.01, [0.9, 0.95], 1e-8, {"embed.weight", "up.weight", "down.weight"}),
        (0.02, [0.9, 0.95], 1e-8, {"gain", "up.bias"}),
    ]


def survives(folder, damage):
    """Whether the damaged folder gives a report that owns up to what it left unread, or a plain error."""
    which, cut, changes = damage
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    data = bytearray((file := files[which % len(files)]).read_bytes())
    for place, byte in changes:
        data[place % len(data)] = byte
    file.write_bytes(data if cut is None else data[: cut % len(data)])
    try:
        report = tfdebug.inspect(folder)
    except TfdebugError as error:
        return str(folder) in str(error)
    return not (report.complete and any(row.unread for row in report.tensors))
