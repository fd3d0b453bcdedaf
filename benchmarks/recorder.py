"""What `tfdebug.record` adds to a training step, with its defaults. Needs tfdebug, torch and transformers."""

import argparse
import contextlib
import statistics
import tempfile
import time

import torch
from transformers import AutoModelForCausalLM

import tfdebug

SUMMARY_INTERVAL = 100
"""The default's."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="EleutherAI/pythia-70m")
    parser.add_argument("--shape", type=int, nargs=2, default=(4, 128), metavar=("BATCH", "TOKENS"))
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, in place of the wall clock")
    options = parser.parse_args()
    clock = time.process_time if options.cpu_time else time.perf_counter

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    tokens = torch.randint(model.config.vocab_size, options.shape)

    def timed(step: int | None) -> float:
        """One step, recorded under this number, if any. Setting up the hooks and the folder counts against it."""
        with tempfile.TemporaryDirectory() as folder:
            start = clock()
            with (
                tfdebug.record(model, folder, optimizer=optimizer, first_step=step)
                if step
                else contextlib.nullcontext()
            ):
                model(input_ids=tokens, labels=tokens).loss.backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
            return clock() - start

    timed(SUMMARY_INTERVAL)
    # Each recorded step is held against the plain ones on either side of it, which cancels the machine's drift.
    plain, added = [timed(None)], {2: [], SUMMARY_INTERVAL: []}
    for step in [2] * options.rounds + [SUMMARY_INTERVAL] * max(options.rounds // 5, 1):
        recorded = timed(step)
        plain.append(timed(None))
        added[step].append(recorded / statistics.mean(plain[-2:]) - 1)
    usual, summarised = map(statistics.median, added.values())
    overall = usual + (summarised - usual) / SUMMARY_INTERVAL
    low, _, high = statistics.quantiles(added[2], n=4)
    print(
        "| Model | Plain step | A usual step adds (quartiles) | One with summaries | Overall |\n|---|---|---|---|---|"
    )
    print(
        f"| {options.model}, {' × '.join(map(str, options.shape))} tokens | {statistics.median(plain):.2f} s "
        f"| {usual:.1%} ({low:.1%} to {high:.1%}) | {summarised:.0%} | {overall:.1%} |"
    )


if __name__ == "__main__":
    main()
