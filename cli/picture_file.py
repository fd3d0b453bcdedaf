"""The file that `--draw` names."""

from collections.abc import Iterable
from typing import Literal

from typer import BadParameter

from tfdebug.cli.destination import open_destination, reject_overwriting_inputs


class PictureFile:
    """Made before the analysis, so that a bad name costs no time."""

    def __init__(self, path: str, inputs: Iterable[str]) -> None:
        if not path.lower().endswith((".svg", ".dot")):
            raise BadParameter(f"--draw {path}: the name must end in .svg or .dot")
        reject_overwriting_inputs(path, inputs)
        self._path = path
        self.format: Literal["svg", "dot"] = "svg" if path.lower().endswith(".svg") else "dot"

    def write(self, text: str) -> None:
        with open_destination(self._path) as stream:
            stream.write(text)
