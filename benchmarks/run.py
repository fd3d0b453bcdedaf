"""Times whole processes in turns, and prints the ratios as Markdown."""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import exports
import inputs
import remote
import runs
import scale
import torch
import training

HERE = Path(__file__).parent
ROUNDS = 3

# A child's peak memory starts from its parent's, so a bare interpreter launches each command.
LAUNCHER = """
import os, subprocess, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL).pid, 0)
print(time.perf_counter() - start, usage.ru_maxrss / 1024)
sys.exit(status != 0)
"""


@dataclass
class Case:
    name: str
    command: str
    files: Callable[[], list[Path]]


CASES = [
    Case("4.3 GB bfloat16", "inspect", lambda: [inputs.large()]),
    Case("bart-large-cnn, 1.6 GB float32", "inspect", lambda: [inputs.published("facebook/bart-large-cnn")]),
    Case("SmolLM2-135M, 0.27 GB bfloat16", "inspect", lambda: [inputs.published("HuggingFaceTB/SmolLM2-135M")]),
    Case("10,000 small tensors", "inspect", lambda: [inputs.experts(10_000)]),
    Case("100,000 small tensors", "inspect", lambda: [inputs.experts(100_000)]),
    Case("2 × 4.3 GB bfloat16", "compare", lambda: [inputs.large(), inputs.nudged(inputs.large())]),
    Case(
        "2 × 100,000 small tensors",
        "compare",
        lambda: [inputs.experts(100_000), inputs.nudged(inputs.experts(100_000))],
    ),
]


def timed(*command: object) -> tuple[float, float]:
    """Seconds, and peak resident MiB."""
    launch = [sys.executable, "-S", "-c", LAUNCHER, *map(str, command)]
    seconds, peak = subprocess.run(launch, check=True, stdout=subprocess.PIPE).stdout.split()
    return float(seconds), float(peak)


def race(*commands: list[object], before: Callable[[], object] = lambda: None) -> list[tuple[float, float]]:
    """For each command, its median time and its highest peak.

    The first runs once beforehand, to warm the caches. `before` precedes every run, and may empty one of them.
    """

    def turn(command: list[object]) -> tuple[float, float]:
        before()
        return timed(*command)

    turn(commands[0])
    rounds = [[turn(command) for command in commands] for _ in range(ROUNDS)]
    return [(statistics.median(s for s, _ in own), max(m for _, m in own)) for own in zip(*rounds, strict=True)]


def against_torch(tfdebug: str, cases: list[Case]) -> None:
    print(
        "| Work | tfdebug | torch loop | Faster by | Plain read | Peak memory (torch loop) |\n|---|---|---|---|---|---|"
    )
    for case in cases:
        files = case.files()
        scripts = ([sys.executable, HERE / script, *files] for script in ("torch_loop.py", "plain_read.py"))
        (ours, peak), (loop, loop_peak), (read, _) = race([tfdebug, case.command, *files], *scripts)
        times = f"{ours:.2f} s | {loop:.1f} s | {loop / ours:.1f}x | {read:.2f} s"
        print(f"| `{case.command}` {case.name} | {times} | {peak:.0f} MiB ({loop_peak:,.0f}) |", flush=True)


def on_first_runs(tfdebug: str) -> None:
    """A first run starts with an empty cache folder, as a CI job does."""
    print("\n| Work | First run | Later runs | torch loop | First run faster by |\n|---|---|---|---|---|")
    small, tuned = (inputs.published(f"HuggingFaceTB/SmolLM2-135M{kind}") for kind in ("", "-Instruct"))
    dump = training.dump(torch.bfloat16, 1)
    works: dict[str, list[object]] = {
        "`inspect` SmolLM2-135M, bfloat16": ["inspect", small],
        "`inspect` GPT-2, float32": ["inspect", inputs.published("openai-community/gpt2")],
        "`compare` SmolLM2-135M with its Instruct": ["compare", small, tuned],
        "`gradients`, 0.5 GB bfloat16": ["gradients", dump],
        "`optimizer`, 1.6 GB float32": ["optimizer", training.adam(torch.float32)],
        "`run`, 2 × 0.5 GB bfloat16": ["run", runs.linked("run-short", 2, dump), "--no-cache"],
    }
    with tempfile.TemporaryDirectory() as scratch:
        cache = Path(scratch, "cache")
        for name, (command, *rest) in works.items():
            usual = [tfdebug, command, *rest]
            timed(*usual)
            rivals = [[sys.executable, HERE / "torch_loop.py", *rest]] if command in ("inspect", "compare") else []
            cold = ["env", f"TFDEBUG_CACHE_DIR={cache}", *usual]
            results = race(cold, usual, *rivals, before=partial(shutil.rmtree, cache, ignore_errors=True))
            first, later, *loop = (seconds for seconds, _ in results)
            against = f"{loop[0]:.1f} s | {loop[0] / first:.1f}x" if loop else "|"
            print(f"| {name} | {first:.2f} s | {later:.2f} s | {against} |", flush=True)


def drop_from_page_cache(files: list[Path]) -> None:
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())  # a page that is still to be written would stay
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def from_disk(tfdebug: str) -> None:
    print("\n| From the disk | tfdebug | Plain read | Ratio |\n|---|---|---|---|")
    for case in CASES:
        if "GB" in case.name:
            files = case.files()
            commands = [tfdebug, case.command, *files], [sys.executable, HERE / "plain_read.py", *files]
            (ours, _), (read, _) = race(*commands, before=partial(drop_from_page_cache, files))
            print(f"| `{case.command}` {case.name} | {ours:.2f} s | {read:.2f} s | {ours / read:.2f} |", flush=True)


def across_formats(tfdebug: str) -> None:
    """A plain format is held against the same model in safetensors, and a compressed one against its own library."""
    print("\n| `inspect` on | tfdebug | Against | Ratio | Peak memory |\n|---|---|---|---|---|")
    large, small = inputs.published("facebook/bart-large-cnn"), inputs.published("distilbert/distilbert-base-uncased")
    for name in ("bart.pt", "bart.h5", "bart.npz", "distilbert-compressed.npz", "distilbert-compressed.h5"):
        is_compressed = "compressed" in name
        file = inputs.in_format(small if is_compressed else large, name)
        rival = [sys.executable, HERE / "decompress.py", file] if is_compressed else [tfdebug, "inspect", large]
        (ours, peak), (theirs, _) = race([tfdebug, "inspect", file], rival)
        against = f"{'decompressing' if is_compressed else 'safetensors'}, {theirs:.2f} s"
        print(f"| {name} | {ours:.2f} s | {against} | {ours / theirs:.2f} | {peak:.0f} MiB |", flush=True)


def on_training_files(tfdebug: str) -> None:
    print("\n| Work | tfdebug | `inspect` on as many bytes | Ratio | Peak memory |\n|---|---|---|---|---|")
    for name, arguments, rival in training.scans():
        (ours, peak), (theirs, _) = race([tfdebug, *arguments], [tfdebug, *rival])
        print(f"| {name} | {ours:.2f} s | {theirs:.2f} s | {ours / theirs:.2f} | {peak:.0f} MiB |", flush=True)
    logs = {f"a million steps in {suffix}": training.log(suffix) for suffix in ("csv", "jsonl", "json")}
    logs["a million printed steps"] = training.printed(training.STEPS, 0)
    noisy = training.printed(110_000, 100)
    logs[f"{noisy.stat().st_size / 1e9:.1f} GB printed, a metric in 1% of the lines"] = noisy
    for name, log in logs.items():
        ((ours, peak),) = race([tfdebug, "dynamics", log])
        print(f"| `dynamics`, {name} | {ours:.2f} s | | | {peak:.0f} MiB |", flush=True)


def on_runs(tfdebug: str) -> None:
    print("\n| `run` on | First look | `inspect` on as many bytes | Ratio | Second look | Peak memory |")
    print("|---|---|---|---|---|---|")
    for name, folder, files in runs.looks():
        look = [tfdebug, "run", folder]
        timed(*look)
        (first, peak), (theirs, _), (second, _) = race([*look, "--no-cache"], [tfdebug, "inspect", *files], look)
        times = f"{first:.2f} s | {theirs:.2f} s | {first / theirs:.2f} | {second:.2f} s"
        print(f"| {name} | {times} | {peak:.0f} MiB |", flush=True)


def on_remote_files(tfdebug: str) -> None:
    print("\n| `inspect` over HTTP | Latency | In place | Download, then scan | Ratio | Peak memory |")
    print("|---|---|---|---|---|---|")
    for name, latency, url, download, copy in remote.scans():
        (ours, peak), (fetch, _), (scan, _) = race([tfdebug, "inspect", url], download, [tfdebug, "inspect", copy])
        times = f"{ours:.2f} s | {fetch:.2f} + {scan:.2f} s | {ours / (fetch + scan):.2f}"
        print(f"| {name} | {1000 * latency:.0f} ms | {times} | {peak:.0f} MiB |", flush=True)


def against_weightwatcher(tfdebug: str) -> None:
    """Both read the same model, and their figures must agree."""
    folder = inputs.published_folder("HuggingFaceTB/SmolLM2-135M")
    with tempfile.TemporaryDirectory() as scratch:
        report, details = Path(scratch, "ours.json"), Path(scratch, "theirs.json")
        rival = [sys.executable, HERE / "weight_watcher.py", folder, details]
        (ours, peak), (theirs, their_peak) = race([tfdebug, "spectrum", folder, "-o", report], rival)
        matrices = {row["name"]: row for row in json.loads(report.read_text())["matrices"]}
        layers = json.loads(details.read_text())
    gaps = []
    for layer in layers:
        row = matrices.pop(f"model.{layer['longname']}.weight")
        fit = row["power_law"]
        stats = {"alpha": fit["alpha"], "sigma": fit["error"], "D": fit["ks_distance"]}
        stats |= {"spectral_norm": row["spectral_norm"] ** 2, "stable_rank": row["stable_rank"]}
        gaps += [abs(value / layer[key] - 1) for key, value in stats.items()]
    print("\n| `spectrum` on | tfdebug | WeightWatcher | Faster by | Peak memory (theirs) | Largest relative gap |")
    print("|---|---|---|---|---|---|")
    times = f"{ours:.2f} s | {theirs:.1f} s | {theirs / ours:.1f}x"
    print(f"| SmolLM2-135M, {len(layers)} matrices | {times} | {peak:.0f} MiB ({their_peak:,.0f}) | {max(gaps):.0e} |")
    if matrices or max(gaps) > 1e-6:
        sys.exit("tfdebug and WeightWatcher disagree")


TABLES: dict[str, Callable[[str], None]] = {
    "first": on_first_runs,
    "disk": from_disk,
    "formats": across_formats,
    "spectrum": against_weightwatcher,
    "training": on_training_files,
    "runs": on_runs,
    "export": partial(exports.print_tables, race=race),
    "scale": partial(scale.print_tables, race=race),
    "remote": on_remote_files,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tfdebug", required=True, help="the command to time")
    parser.add_argument("-k", default="", help=f"text in a command or a name, or one of {', '.join(TABLES)}")
    options = parser.parse_args()
    if cases := [case for case in CASES if options.k in f"{case.command} {case.name}"]:
        against_torch(options.tfdebug, cases)
    for name, print_table in TABLES.items():
        if options.k in name:
            print_table(options.tfdebug)


if __name__ == "__main__":
    main()
