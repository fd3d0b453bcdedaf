"""Finds where the first NaN or Inf arose."""

import math
import weakref
from collections.abc import Iterable, Mapping
from typing import Literal

import torch
from msgspec import Struct, field
from torch import Tensor

from tfdebug._recorder.stats import floats, summarise
from tfdebug.loaders.training.recording_format import FirstFault

Place = Literal["input", "output"]

_MAX_PROBES = 100_000
"""The cap on probes, for a model that runs forward again and again with no backward pass."""


class _Probe(Struct):
    kind: Place
    name: str
    count: int
    total: Tensor
    nan: int | None = None
    inf: int | None = None
    inputs: list[tuple[Tensor, bool]] = field(default_factory=list)
    """The sum of each input that no module gave out, and whether that input has a gradient."""
    module_before: str | None = None


class Probes:
    """A sum of each input and output of a forward pass, which is finite if all its values are."""

    def __init__(self) -> None:
        self._taken: list[_Probe] = []
        self._seen: dict[int, tuple[weakref.ref[Tensor], int]] = {}
        self._harmless: set[tuple[str, str]] = set()
        self._last_module: str | None = None

    def take(self, kind: Place, name: str, tensor: Tensor, inputs: Iterable[Tensor] = ()) -> None:
        """Probes a tensor, unless it was probed before and has not changed since.

        `inputs` are those of the module that gave it out. They are looked at only if it may not be finite.
        """
        before, self._last_module = self._last_module, name if kind == "output" else None
        if self._is_known(tensor) or max(len(self._seen), len(self._taken)) >= _MAX_PROBES:
            return
        values = tensor.detach()
        probe = _Probe(kind, name, values.numel(), _total(values), module_before=before)
        is_suspect = not values.is_cpu  # to look now would make the accelerator wait, so its values go uncounted
        if values.is_cpu and not math.isfinite(probe.total.item()):
            found = summarise(name, values)
            is_suspect, probe.nan, probe.inf = found.first_non_finite is not None, found.nan, found.inf
        if is_suspect:
            probe.inputs = [(_total(each.detach()), each.requires_grad) for each in inputs if not self._is_known(each)]
            self._taken.append(probe)
        self._seen[id(tensor)] = weakref.ref(tensor), tensor._version

    def _is_known(self, tensor: Tensor) -> bool:
        earlier, version = self._seen.get(id(tensor), (None, 0))
        return version == tensor._version and earlier is not None and earlier() is tensor

    def first_bad(self, step: int) -> FirstFault | None:
        """Returns the first input or output that is not finite, unless it is known to be harmless."""
        probe = next((probe for key, probe in self._non_finite() if key not in self._harmless), None)
        if probe is None:
            return None
        fault = FirstFault(step, probe.kind, probe.name, probe.nan, probe.inf, probe.count)
        for total, has_gradient in probe.inputs:
            is_a_mask = total.item() == -math.inf and not has_gradient
            if not (math.isfinite(total.item()) or is_a_mask):
                fault.was_handed_in, fault.module_before = True, probe.module_before
        return fault

    def mark_harmless(self) -> None:
        """Notes what is not finite in a healthy pass, such as a mask of −Inf, so that it is not blamed later."""
        self._harmless.update(key for key, _ in self._non_finite())

    def clear(self) -> None:
        self._taken.clear()
        self._seen.clear()
        self._last_module = None

    def _non_finite(self) -> list[tuple[tuple[str, str], _Probe]]:
        totals = zip(self._taken, floats([probe.total for probe in self._taken]), strict=True)
        return [((probe.name, str(total)), probe) for probe, total in totals if not math.isfinite(total)]


def _total(values: Tensor) -> Tensor:
    return values.sum(dtype=torch.float32 if values.dtype is torch.float16 else None)


def locate(
    step: int, loss: float | None, probes: Probes, weights: Mapping[str, Tensor], gradients: Mapping[str, Tensor]
) -> FirstFault:
    """Returns the first NaN or Inf: in a weight, else an input or output, else the loss, else a gradient.

    `gradients` are in the order in which backward reached them.
    """
    bad_gradients = _faults_in(step, "gradient", gradients)
    bad_weights = _faults_in(step, "weight", weights)
    fault = bad_weights[0] if bad_weights else probes.first_bad(step)
    if fault is None and loss is not None and not math.isfinite(loss):
        fault = FirstFault(step, "loss", "loss", nan=int(math.isnan(loss)), inf=int(math.isinf(loss)), count=1)
    if fault is None:
        fault = bad_gradients[0]
    fault.bad_gradients = len(bad_gradients)
    return fault


def _faults_in(step: int, kind: Literal["weight", "gradient"], tensors: Mapping[str, Tensor]) -> list[FirstFault]:
    summaries = (summarise(name, tensor) for name, tensor in tensors.items())
    return [FirstFault(step, kind, s.name, s.nan, s.inf, math.prod(s.shape)) for s in summaries if s.nan or s.inf]


def describe(fault: FirstFault) -> str:
    after = f", after {fault.module_before}" if fault.module_before else ""
    return f"the first NaN or Inf is at step {fault.step:,}, in {fault.place}{after}"
