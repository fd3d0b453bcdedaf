"""Finds where the first NaN or Inf arose."""

import math
import weakref
from collections.abc import Mapping
from typing import Literal

import torch
from msgspec import Struct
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


class Probes:
    """A sum of each input and output of a forward pass, which is finite if all its values are."""

    def __init__(self) -> None:
        self._taken: list[_Probe] = []
        self._seen: dict[int, tuple[weakref.ref[Tensor], int]] = {}
        self._harmless: set[tuple[str, str]] = set()

    def take(self, kind: Place, name: str, tensor: Tensor) -> None:
        """Probes a tensor, unless it was probed before and has not changed since."""
        earlier, version = self._seen.get(id(tensor), (None, 0))
        is_passed_on = version == tensor._version and earlier is not None and earlier() is tensor
        if is_passed_on or max(len(self._seen), len(self._taken)) >= _MAX_PROBES:
            return
        self._seen[id(tensor)] = weakref.ref(tensor), tensor._version
        values = tensor.detach()
        total = values.sum(dtype=torch.float32 if values.dtype is torch.float16 else None)
        if not values.is_cpu:  # to look now would make the accelerator wait, so its values go uncounted
            self._taken.append(_Probe(kind, name, values.numel(), total))
        elif not math.isfinite(total.item()):
            found = summarise(name, values)
            if found.first_non_finite is not None:
                self._taken.append(_Probe(kind, name, values.numel(), total, found.nan, found.inf))

    def first_bad(self, step: int) -> FirstFault | None:
        """Returns the first input or output that is not finite, unless it is known to be harmless."""
        bad = (probe for key, probe in self._non_finite() if key not in self._harmless)
        return next((FirstFault(step, each.kind, each.name, each.nan, each.inf, each.count) for each in bad), None)

    def mark_harmless(self) -> None:
        """Notes what is not finite in a healthy pass, such as a mask of −Inf, so that it is not blamed later."""
        self._harmless.update(key for key, _ in self._non_finite())

    def clear(self) -> None:
        self._taken.clear()
        self._seen.clear()

    def _non_finite(self) -> list[tuple[tuple[str, str], _Probe]]:
        totals = zip(self._taken, floats([probe.total for probe in self._taken]), strict=True)
        return [((probe.name, str(total)), probe) for probe, total in totals if not math.isfinite(total)]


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
    return f"the first NaN or Inf is at step {fault.step:,}, in {fault.place}"
