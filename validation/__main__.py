"""Runs the validation, and prints its table. Exits 1 on a new false alarm or miss, and 2 if a case could not be run."""

import argparse
import sys
import warnings
from pathlib import Path

import huggingface_hub
import torch
import transformers

from validation.parts import PARTS, Plan
from validation.record import Record, known_failures


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m validation", description=__doc__)
    parser.add_argument("--part", action="append", choices=PARTS, help="run only this part; may be repeated")
    parser.add_argument("-k", default="", metavar="TEXT", help="run only the models or runs with this in their name")
    parser.add_argument("--seed", type=int, default=0, help="changes the tiny models, the faults and their places")
    parser.add_argument("--all-faults", action="store_true", help="plant every fault in each tiny model, not a sample")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="copy the input of each failed case to this folder")
    options = parser.parse_args(arguments)

    record = Record(known_failures(), options.keep)
    plan = Plan(options.seed, options.k, options.all_faults, _show_progress)
    for name, validate in PARTS.items():
        if name in (options.part or PARTS):
            validate(record, plan)
    _show_progress("")
    print(record.table(), flush=True)
    for line in record.failures() if record.outcomes else [f"No model or run has {options.k!r} in its name."]:
        print(line, file=sys.stderr)
    return record.exit_code


def _show_progress(name: str) -> None:
    if sys.stderr.isatty():
        print(f"\r\x1b[K{name}", end="", file=sys.stderr, flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)  # so that the training runs do not depend on the number of cores
    warnings.filterwarnings("ignore", module="torch|transformers|peft")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    huggingface_hub.utils.disable_progress_bars()
    sys.exit(main())
