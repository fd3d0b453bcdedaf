"""A line for each command that reads values, with its inputs, to be run in each place that tfdebug can read or work."""

import shutil

from recorded_training import recorded
from training_runs import trainer_run

import tfdebug

from support import FIXTURES, cli, decoder, save

READING_VALUES = (
    "inspect @/run/checkpoint-400 --tensor model.embed_tokens.weight",
    "compare @/run/checkpoint-100 @/run/checkpoint-400",
    "gradients @/debug",
    "optimizer @/run/checkpoint-400",
    "run @/run --no-cache",
    "spectrum @/run/checkpoint-400 --base @/run/checkpoint-100",
    "attention @/demo",
    "activations @/debug",
    "saliency @/run/checkpoint-400 --gradients @/run/checkpoint-100",
    "ranks @/job",
)
"""`@` stands for the folder of the inputs."""


def write_inputs(root):
    trainer_run(root / "run")
    shutil.copytree(FIXTURES / "demo", root / "demo")
    shutil.copy(FIXTURES / "onnx/model.onnx", root)
    recorded(root / "debug", range(1, 7), dumps=dict.fromkeys(["gradients", "activations"], tfdebug.Trigger(every=3)))
    (root / "job").mkdir()
    for rank in (0, 1):
        weights = decoder(layers=2)
        weights["model.norm.weight"] += rank
        save(root / f"job/rank_{rank}.safetensors", weights)


def report_of(line, root, *options):
    """The exit code and the JSON, with `@` for the folder."""
    outcome = cli(*(word.replace("@", str(root)) for word in line.split()), "--format", "json", *options)
    assert outcome.code < 2, outcome.err
    return outcome.code, outcome.out.replace(str(root), "@")
