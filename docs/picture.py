"""Trains the example, and saves what `tfdebug run` says of it as an SVG picture of a terminal."""

import io
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from rich.console import Console
from rich.terminal_theme import MONOKAI
from rich.text import Text

EXAMPLE = Path(__file__).resolve().parent.parent / "examples/naive_cross_entropy.py"
WIDTH = 118
TERMINAL = {"COLUMNS": str(WIDTH), "FORCE_COLOR": "1", "TERM": "xterm-256color", "LC_ALL": "C.UTF-8", "NO_COLOR": ""}


def diagnosis() -> str:
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run([sys.executable, EXAMPLE, "out"], cwd=scratch, check=True)
        command = [sys.executable, "-m", "tfdebug", "run", "out", "--no-cache"]
        done = subprocess.run(command, cwd=scratch, env=os.environ | TERMINAL, capture_output=True, encoding="utf-8")
    if done.returncode != 1:
        sys.exit(f"tfdebug was to find a fault, but exited with {done.returncode}: {done.stderr}")
    return done.stdout.rstrip()


def picture(output: str) -> str:
    console = Console(file=io.StringIO(), width=WIDTH, record=True)
    console.print(Text("$ tfdebug run out", "bold"), Text.from_ansi(output), sep="\n")
    svg = console.export_svg(title="", theme=MONOKAI, unique_id="run")
    return re.sub(r"@font-face \{.*?\}", "", svg, flags=re.DOTALL)  # so that it loads nothing from elsewhere


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(picture(diagnosis()), encoding="utf-8")
