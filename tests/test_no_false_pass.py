"""With a NaN in any learned tensor of any file, or with any file cut, no kind of folder passes."""

import os
import random
import re
import shutil
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from saves import LAYOUTS

import tfdebug
from tfdebug.loaders.checkpoints.load import load_stored
from tfdebug.loaders.io.sources import LocalFile

from support import FIXTURES

SEED = int(os.environ.get("TFDEBUG_TEST_SEED", "0"))
TENSORS_A_FILE = int(os.environ.get("TFDEBUG_TEST_TENSORS", "3"))

SAVES = ["dcp/fsdp", "dcp/grid", "dcp/per-rank", "megatron/torch_dist/iter_0000003", "jax/run/20"]
SAVES += [f"deepspeed/stage{stage}/global_step3" for stage in (1, 2, 3)]
MODELS = ["gguf/split", "keras3/sharded", "numpy/arrays", "onnx/external", "megatron/torch_dist"]
MODELS += [f"safetensors/{name}" for name in ("adapter", "merged", "pipeline", "sharded")]
MODELS += [f"quantized/{name}" for name in ("awq", "bnb-nf4", "ct-fp8-static", "gptq-4", "mxfp4")]
MODELS += ["deepspeed/stage2", "jax/folders-zarr", "jax/ocdbt-zarr3"]

NEVER_CHECKED = re.compile(
    r"""README\.md | commit_success\.txt  # no loader reads them
    | .*\.fp16\.safetensors  # a variant that was not chosen
    | log\.jsonl  # a log with a cut last line is a live job's
    | ocdbt\.process_[0-9]+/.*  # Orbax keeps nodes there that it has superseded, beside the values
    """,
    re.VERBOSE,
)
NOT_LEARNED = re.compile(
    r"""_extra_state | rng | (^|[./])(step|count)$ | /Constant_  # a graph's literals
    | (state_dict\.state|flat_groups)\.2\b  # the ZeRO fixtures' group of one value, which is mostly padding
    """,
    re.VERBOSE,
)
OPTIMIZER = re.compile(r"optim|opt_state|exp_avg")
"""`inspect` leaves an optimizer's state to `optimizer` and `run`, and says so."""

CASES = [("inspect", name) for name in SAVES + MODELS] + [("run", name) for name in (*SAVES, *LAYOUTS)]
CASES += [("inspect", "trainer"), ("inspect", "accelerate")]


@pytest.fixture(params=CASES, ids=" ".join)
def case(request, tmp_path):
    """Returns the command, the folder whose files count, and a function that says whether it passes."""
    command, name = request.param
    folder = tmp_path / "out"
    if name in LAYOUTS:
        last = LAYOUTS[name](folder)
        folder = last if command == "inspect" else folder
    else:
        shutil.copytree(FIXTURES / name, folder / "step_3" if command == "run" else folder)

    def passes():
        try:
            report = tfdebug.run(folder, cache=False) if command == "run" else tfdebug.inspect(folder)
        except tfdebug.TfdebugError:
            return False
        return report.verdict == "pass"

    assert passes()
    return command, folder, passes


def checked_files(folder):
    files = (path for path in sorted(folder.rglob("*")) if path.is_file() and path.stat().st_size)
    return [
        p
        for p in files
        if not any(NEVER_CHECKED.fullmatch(each) for each in ("/".join(p.parts[-n:]) for n in (1, 2, 3)))
    ]


@contextmanager
def rewritten(path, content):
    original = path.read_bytes()
    path.write_bytes(content)
    yield
    path.write_bytes(original)


def stored_floats(folder):
    """Returns, for each file, the name, offset and type of each float tensor that lies in it uncompressed."""
    found = defaultdict(dict)
    for path in (folder, *sorted(folder.rglob("*"))):
        try:
            checkpoint = load_stored(path) if path.is_file() or list(path.glob("*.distcp")) else None
        except tfdebug.TfdebugError:
            continue
        for tensor in checkpoint.tensors + checkpoint.other_tensors if checkpoint else ():
            for box in tensor.boxes:
                if tensor.dtype.kind == "float" and isinstance(box.source, LocalFile) and 0 not in box.shape:
                    found[Path(box.source.path)][box.offset] = (tensor.name, tensor.dtype.name)
    return found


def test_a_nan_in_any_learned_tensor_costs_the_pass(case):
    command, folder, passes = case
    rng, files, missed = random.Random(SEED), checked_files(folder), []
    for path, tensors in stored_floats(folder).items():
        learned = [
            (offset, name, dtype)
            for offset, (name, dtype) in tensors.items()
            if path in files and not NOT_LEARNED.search(name)
            if command == "run" or not OPTIMIZER.search(f"{path.name}/{name}")
        ]
        for offset, name, dtype in rng.sample(learned, min(TENSORS_A_FILE, len(learned))):
            nan, content = np.array(np.nan, getattr(ml_dtypes, dtype, dtype)).tobytes(), path.read_bytes()
            with rewritten(path, content[:offset] + nan + content[offset + len(nan) :]):
                missed += [f"{path.name}: {name}"] * passes()
    assert missed == []


def test_any_cut_file_costs_the_pass(case):
    _, folder, passes = case
    rng, missed = random.Random(SEED), []
    files = checked_files(folder)
    for path in rng.sample(files, min(len(files), 8 * TENSORS_A_FILE)):
        content = path.read_bytes().rstrip(b"\n\0")  # a final line break or padding is no loss
        with rewritten(path, content[: rng.randrange(len(content))]):
            missed += [str(path.relative_to(folder))] * passes()
    assert files
    assert missed == []
