"""Builders and runners that the tests share."""

import contextlib
import io
import json
import re
import struct
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from tfdebug.cli.error_boundary import run

ROOT = Path(__file__).resolve().parents[2]
FIXTURES = ROOT / "fixtures"
COMMAND = [sys.executable, "-m", "tfdebug"]
WITHOUT_LIBRARY = "from tfdebug.analyzers.compute.jit import shipped; shipped.library = lambda: None\n"
"""Code that has the kernels loaded from their bitcode, as they are on any machine but x86-64 Linux."""
WITHOUT_BITCODE = "from tfdebug.analyzers.compute.jit import shipped; shipped.current_stamp = lambda: None\n"
"""Code that has Numba compile the kernels, as it does once one is edited."""
COMPILING_COMMAND = [sys.executable, "-c", f"{WITHOUT_BITCODE}from tfdebug.cli.main import main; main()"]


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        def reject(word):
            raise AssertionError(f"{word} is not JSON")

        return json.loads(self.out, parse_constant=reject)


def cli(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        code = run([str(argument) for argument in arguments])
    return Outcome(code, out.getvalue(), err.getvalue())


def json_at(outcome, place, other):
    """The JSON as if its input lay at another place, without the target that advice suggests for a repair."""
    return json.loads(re.sub(r" \S+-fixed\b", "", outcome.out).replace(str(place), str(other)))


def save(path, tensors, **sidecars):
    """Writes a file, or a model folder with JSON files named by the keywords."""
    file = path if path.suffix == ".safetensors" else path / "model.safetensors"
    file.parent.mkdir(parents=True, exist_ok=True)
    save_file({name: np.array(value, order="C") for name, value in tensors.items()}, file)
    for name, content in sidecars.items():
        (file.parent / f"{name}.json").write_text(json.dumps(content))
    return path


def raw_safetensors(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def entry(dtype, shape, begin, end):
    return {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}


def normal(*shape, std=0.02, seed=None):
    return (np.random.default_rng(seed if seed is not None else [*shape, 1]).normal(0, std, shape)).astype(np.float32)


def decoder(layers=6, width=64, vocabulary=1200, seed=0):
    """A stand-in for a trained Llama-like model."""
    rng = np.random.default_rng(seed)

    def weights(*shape, mean=0.0):
        return rng.normal(mean, 0.05, shape).astype(np.float32)

    tensors = {"model.embed_tokens.weight": weights(vocabulary, width), "model.norm.weight": weights(width, mean=1)}
    for layer in range(layers):
        block = {f"self_attn.{part}_proj.weight": weights(width, width) for part in "qkvo"}
        block |= {"mlp.up_proj.weight": weights(4 * width, width), "mlp.up_proj.bias": weights(4 * width)}
        block |= {"mlp.down_proj.weight": weights(width, 4 * width)}
        block |= {f"{part}_layernorm.weight": weights(width, mean=1) for part in ("input", "post_attention")}
        tensors |= {f"model.layers.{layer}.{name}": value for name, value in block.items()}
    return tensors


def problems(report):
    """The rule and severity of each finding that counts, notes aside."""
    return [(f.rule, f.severity) for f in report.active_findings if f.severity != "info"]


def only(report, rule, severity):
    """Asserts that this is the report's one problem, and returns it."""
    assert problems(report) == [(rule, severity)], [f.message for f in report.findings]
    return report.findings[0]


def note(report, rule):
    (found,) = (f for f in report.findings if f.rule == rule and f.severity == "info")
    return found
