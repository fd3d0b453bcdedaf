"""The options of `lint`."""

from collections.abc import Sequence
from dataclasses import dataclass

from tfdebug.analyzers.core.options import Options, argument


@dataclass(frozen=True, kw_only=True)
class LintOptions(Options):
    """Each path is a Python script, a notebook, or a folder of them."""

    paths: Sequence[str] = argument("Python scripts, notebooks, or folders of them.", "PATH...", first_name="path")
