"""Where in a program a snapshot's allocation was made."""

import re

from tfdebug.analyzers.gate import valid_text
from tfdebug.analyzers.memory.history import Origin
from tfdebug.loaders.snapshot import Frame, Frames, frames_of

_PYTHON = re.compile(r"\.py$|^<.*>$")
_TORCH = re.compile(r"(^|/)torch/(?!optim/)")
"""Its optimizers are a site of their own, as they hold much and say what it is."""
_BACKWARD = re.compile(r"autograd::generated::(\w+)::apply")
_FRAMES_KEPT = 12


class Origins:
    """Reads each stack once. The snapshot must outlive it."""

    def __init__(self) -> None:
        self._known: dict[int, Origin] = {}

    def of(self, frames: Frames) -> Origin:
        if id(frames) not in self._known:
            self._known[id(frames)] = _origin(list(frames_of(frames)))
        return self._known[id(frames)]


def _origin(frames: list[Frame]) -> Origin:
    python = [Frame(f.filename.replace("\\", "/"), f.line, f.name) for f in frames if _PYTHON.search(f.filename)]
    if python:
        own = [frame for frame in python if not _TORCH.search(frame.filename)] or python
        site = _text(own[0], "/".join(own[0].filename.split("/")[-2:]))
        return Origin(site, [_text(frame, frame.filename) for frame in own[:_FRAMES_KEPT]])
    # On a GPU the backward pass has a thread of its own, where no Python runs.
    if node := next(filter(None, (_BACKWARD.search(frame.name) for frame in frames)), None):
        return Origin(f"(backward pass: {node[1]})", [])
    return Origin("(backward pass)" if any("autograd::Engine" in f.name for f in frames) else "(no stack)", [])


def _text(frame: Frame, filename: str) -> str:
    return valid_text(f"{filename}:{frame.line} in {frame.name}")
