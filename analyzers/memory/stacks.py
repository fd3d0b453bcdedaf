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
        return Origin(_text(own[0], is_brief=True), [_text(frame) for frame in own[:_FRAMES_KEPT]])
    # On a GPU the backward pass has a thread of its own, where no Python runs.
    if node := next(filter(None, (_BACKWARD.search(frame.name) for frame in frames)), None):
        return Origin(f"(backward pass: {node[1]})", [])
    return Origin("(backward pass)" if any("autograd::Engine" in f.name for f in frames) else "(no stack)", [])


def _text(frame: Frame, *, is_brief: bool = False) -> str:
    """An installed file is named from its package on. Any other is, in brief, its folder and its name."""
    _, is_installed, path = frame.filename.rpartition("-packages/")
    if is_brief and not is_installed:
        path = "/".join(path.split("/")[-2:])
    return valid_text(f"{path}:{frame.line} in {frame.name}")
