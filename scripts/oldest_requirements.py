"""Prints the requirements of `make test-oldest`: each dependency in pyproject.toml at its lower bound, extras included.

Where one dependency needs a later version of another, as textual does of rich, that is the lowest that resolves.
The test tools and the indirect dependencies keep their pinned versions where they can.
"""

import re
import subprocess
import sys
import tomllib
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).parent.parent


def name_of(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement)[0].lower().replace("_", "-")


def resolve(requirements: Iterable[str], resolution: str, preferred: Iterable[str] = ()) -> list[str]:
    """Returns a pin for each requirement, such that all can be installed together on this Python."""
    wanted = list(requirements)
    with TemporaryDirectory() as folder:
        output = Path(folder, "pins.txt")
        output.write_text("\n".join(preferred))  # uv keeps what it finds in its output, where it can
        command = [sys.executable, "-m", "uv", "pip", "compile", "-", "--python", sys.executable, "--only-binary=:all:"]
        options = ["--resolution", resolution, "--quiet", "--no-header", "--no-annotate", "--output-file", output]
        subprocess.run([*command, *options], input="\n".join(wanted), text=True, check=True)
        names = set(map(name_of, wanted))
        return [pin for pin in output.read_text().splitlines() if name_of(pin) in names]


def main() -> None:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [requirement for extra in project["optional-dependencies"].values() for requirement in extra]
    lowest = resolve([*project["dependencies"], *extras], "lowest-direct")
    lines = [line for path in sorted(ROOT.glob("requirements-*.txt")) for line in path.read_text().splitlines()]
    pinned = [line for line in lines if line and not line.startswith("#")]
    print(*resolve([*lowest, *map(name_of, pinned)], "highest", preferred=pinned), sep="\n")


if __name__ == "__main__":
    main()
