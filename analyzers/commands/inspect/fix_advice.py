"""Adds to a finding's advice the command that mends it."""

import os
import shlex
from collections.abc import Sequence

from tfdebug.analyzers.commands.inspect.options import InspectOptions
from tfdebug.analyzers.core.report import Finding
from tfdebug.analyzers.core.rule import Hit
from tfdebug.analyzers.core.wording import valid_text
from tfdebug.loaders.formats.registry import SUFFIXES
from tfdebug.loaders.io.urls import is_url
from tfdebug.loaders.tensors.checkpoint import Checkpoint

_FOREIGN_FORMATS = ("gguf", "onnx", "hdf5", "keras")
"""The formats whose own runtimes do not read safetensors, so that a repaired copy would be of no use to them."""


def can_be_exported(checkpoint: Checkpoint) -> bool:
    """Whether this is a whole model that a folder of safetensors can stand for."""
    is_foreign = any(each.format.lower().startswith(_FOREIGN_FORMATS) for each in checkpoint.files)
    return not (is_foreign or checkpoint.part_of or checkpoint.is_partition)


def offer_fix(options: InspectOptions, finding: Finding, hits: Sequence[Hit]) -> None:
    """Marks a finding as one that `tfdebug fix` mends, and gives the command line for a source that is a path."""
    finding.fix = next((hit.fix.kind for hit in hits if hit.fix and hit.fix.kind), None)
    if finding.fix is None or not isinstance(options.source, str):
        return
    words = ["tfdebug", "fix", options.source, _target_for(options.source)]
    for flag, value in (("--variant", options.variant), ("--key", options.key)):
        words += [flag, value] if value else []
    command = valid_text(shlex.join(words))
    if finding.fix == "safe":
        finding.advice += f" To write a repaired copy, run `{command}`."
    else:
        finding.advice += (
            f" To restore the affected tensors from a healthy checkpoint, run `{command} --from CHECKPOINT`."
        )


def _target_for(source: str) -> str:
    """Returns a name beside a source or, for a URL, in the working directory."""
    if is_url(source):
        path = os.path.basename(source.rstrip("/"))
    elif os.path.basename(path := os.path.normpath(source)) in (os.curdir, os.pardir):
        path = os.path.abspath(path)
    stem, suffix = os.path.splitext(path)
    return f"{stem if suffix.lower() in SUFFIXES else path}-fixed"
