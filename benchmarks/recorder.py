"""What `tfdebug.record` adds to a training step, with its defaults. Needs tfdebug, torch and transformers."""

import argparse
import contextlib
import statistics
import tempfile
import time

import torch
from transformers import AutoModelForCausalLM

import tfdebug
from tfdebug._recorder.guard import Guard

SUMMARY_INTERVAL = 100
"""The default's."""


class HookClock:
    """Adds up the time within the recorder's guard, under which its hooks and its writes run. Unlike the difference
    between two steps, that does not move with the machine's noise."""

    def __init__(self) -> None:
        self.seconds, self._starts = 0.0, []
        leave = Guard.__exit__
        Guard.__enter__ = lambda _: self._starts.append(time.perf_counter())
        Guard.__exit__ = lambda guard, *error: self._stop() or leave(guard, *error)

    def _stop(self) -> None:
        elapsed = time.perf_counter() - self._starts.pop()
        self.seconds += 0 if self._starts else elapsed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="EleutherAI/pythia-70m")
    parser.add_argument("--shape", type=int, nargs=2, default=(4, 128), metavar=("BATCH", "TOKENS"))
    parser.add_argument("--rounds", type=int, default=20)
    options = parser.parse_args()

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    tokens = torch.randint(model.config.vocab_size, options.shape)

    def timed(step: int | None) -> float:
        """One step, recorded under this number, if any. Setting up the hooks and the folder counts against it."""
        with tempfile.TemporaryDirectory() as folder:
            start = time.perf_counter()
            with (
                tfdebug.record(model, folder, optimizer=optimizer, first_step=step)
                if step
                else contextlib.nullcontext()
            ):
                model(input_ids=tokens, labels=tokens).loss.backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
            return time.perf_counter() - start

    timed(SUMMARY_INTERVAL)
    hooks, plain = HookClock(), [timed(None)]
    print(f"| Step of {options.model}, {' × '.join(map(str, options.shape))} tokens | Within the recorder ", end="")
    print("| Added to the step (quartiles) |\n|---|---|---|")
    for name, step in {"A usual one": 2, f"Every {SUMMARY_INTERVAL}th, with summaries": SUMMARY_INTERVAL}.items():
        within, added = [], []
        for _ in range(options.rounds):
            hooks.seconds = 0
            recorded = timed(step)
            # Held against the plain steps on either side of it, which cancels the machine's drift.
            plain.append(timed(None))
            added.append(recorded / statistics.mean(plain[-2:]) - 1)
            within.append(hooks.seconds / (recorded - hooks.seconds))
        low, middle, high = statistics.quantiles(added, n=4)
        print(f"| {name} | {statistics.median(within):.1%} | {middle:.1%} ({low:.1%} to {high:.1%}) |")
    print(f"\nA plain step takes {statistics.median(plain):.2f} s.")


if __name__ == "__main__":
    main()
