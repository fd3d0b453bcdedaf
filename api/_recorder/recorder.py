"""Follows a training loop, step by step."""

import math
import os
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from tfdebug._recorder import backward_hooks, ending, non_finite
from tfdebug._recorder.forward_hooks import ForwardHooks
from tfdebug._recorder.guard import LOG, Guard
from tfdebug._recorder.names import modules_of, tensors_of
from tfdebug._recorder.sampling import Sampler
from tfdebug._recorder.settings import NameFilter, Settings
from tfdebug._recorder.stats import global_norm, tensors_in
from tfdebug._recorder.store import Store
from tfdebug.analyzers.core.version import VERSION
from tfdebug.loaders.errors import TfdebugError
from tfdebug.loaders.training.recording_format import Attempt, FirstFault

_MIN_LOSS_SCALE = 1.0
"""The lowest loss scale at which an overflow is blamed on the scaler. Below it, the gradients are at fault."""


class Recorder:
    """Records between `attach` and `detach`, or within a `with` block.

    Gradients are measured as each backward pass returns. That is after ranks have averaged them and before anything
    clips them; with accumulation, the step's last pass stands. An overflow that a `GradScaler` skips is a fault only if
    the loss is not finite either, or the scale has fallen below 1.

    The end of the job is noted as the `with` block is left. After `attach`, call `finish` to note it, or `detach` to
    note none. A process that is killed notes nothing.
    """

    def __init__(
        self,
        model: Any,
        folder: str | os.PathLike[str],
        settings: Settings,
        *,
        optimizer: Any = None,
        first_step: int | None = None,
    ) -> None:
        self._optimizers = _optimizers_in(optimizer)
        if not isinstance(model, torch.nn.Module):
            raise TfdebugError(f"the model is a {type(model).__name__}, and must be a torch.nn.Module")
        if first_step is not None and first_step < 1:
            raise TfdebugError(f"first_step is {first_step}, and steps are counted from 1")
        self.folder = os.path.abspath(folder)
        self.first_fault: FirstFault | None = None
        self._step = first_step or _steps_taken(self._optimizers) + 1

        rank, world_size = _rank_and_world_size()
        attempt = Attempt(self._step, world_size, VERSION, str(torch.__version__))
        self._store = Store(Path(self.folder), rank, attempt, settings.format, settings.max_bytes)
        self._guard = Guard(self.folder, self._store.note_gap)
        modules = modules_of(model)
        names = NameFilter(settings.include, settings.exclude)
        self._parameters = tensors_of(modules)
        if not any(name in names for name in (*modules, *self._parameters)):
            raise TfdebugError("include and exclude select none of the model's modules and parameters")
        self._forward = ForwardHooks(modules, names, self._guard, settings.max_bytes)
        self._sampler = Sampler(settings, modules, names, self._forward, self._store, self._guard)
        self._events = _Events(self)
        self._handles: list[Any] = []
        self._scaler: Any = None
        self._reached: dict[str, None] = {}
        self._measured: dict[str, float] = {}
        self._logged: dict[str, float] = {}
        self._step_began = self._backward_began = 0.0

    def attach(self, *, follow_optimizer: bool = True) -> Self:
        """Starts recording. Without `follow_optimizer`, only `step` ends a step."""
        if not self._handles:
            self._events.ends_steps = follow_optimizer and bool(self._optimizers)
            with self._guard:
                self._handles += self._forward.attach()
            if follow_optimizer:
                for optimizer in self._optimizers:
                    self._handles.append(optimizer.register_step_post_hook(lambda *_: self.step()))
            self._hooked: set[str] = set()
            backward_hooks.subscribe(self._events)
            ending.subscribe(self._events)
            self._begin_step()
        return self

    def detach(self) -> None:
        """Stops recording.

        A step that was cut short after its backward pass is written too: it may be why the job ended.
        """
        if self._measured:
            self.step()
        backward_hooks.unsubscribe(self._events)
        ending.unsubscribe(self._events)
        while self._handles:
            self._handles.pop().remove()
        self._forward.reset((), summaries=False)

    def __enter__(self) -> Self:
        return self.attach()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.finish(error)

    def finish(self, error: BaseException | None = None) -> None:
        """Stops recording, and notes that the training came to its end, or the exception that ended it."""
        self.detach()
        if not isinstance(error, SystemExit) or error.code:  # a plain exit may be the end, or the answer to a signal
            with self._guard:
                self._store.write_ending(ending.describe(self._step - 1, error))

    def log(self, metrics: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        """Adds numbers to the step under way; between two steps, to the one that has just ended."""
        row = {}
        for name, value in {**(metrics or {}), **more}.items():
            try:
                row[str(name)] = float(value.item() if hasattr(value, "item") else value)
            except (TypeError, ValueError, RuntimeError):
                self._guard.report(f"the metric {name!r} is not one number, and is left out")
        row.pop("step", None)
        if self._measured or self._forward.has_begun:
            self._logged |= row
        elif row:
            with self._guard:
                self._store.add_metrics({"step": self._step - 1, **row})

    def step(self) -> None:
        """Ends a step, and writes it."""
        if self._measured or self._logged:
            self._measured["step_time"] = time.perf_counter() - self._step_began
            with self._guard:
                self._store.add_metrics(self._metrics())
        self._sampler.write(self._step)
        self._step += 1
        self._begin_step()

    def see_batch(self, batch: Any) -> None:
        """Checks a batch for NaN and Inf, so that one in it is blamed on the data.

        This is for a loop that hands its batch to the model's parts.
        """
        with self._guard:
            self._forward.check_inputs({"batch": batch})

    def _metrics(self) -> dict[str, float]:
        return {"step": self._step, **self._measured, **self._logged}

    def _begin_step(self) -> None:
        self._measured, self._logged = {}, {}
        self._scaler = None
        self._sampler.prepare(self._step)
        self._step_began = time.perf_counter()

    def _before_backward(self, roots: Any) -> None:
        self._backward_began = time.perf_counter()
        self._reached.clear()
        for name, parameter in self._parameters.items():
            if parameter.requires_grad and name not in self._hooked:  # it may have been frozen until now
                self._hooked.add(name)
                self._handles.append(parameter.register_post_accumulate_grad_hook(partial(self._on_gradient, name)))
        self._sampler.before_backward([root for _, root in tensors_in(roots)])

    def _on_gradient(self, name: str, _: Tensor) -> None:
        self._reached[name] = None

    def _after_backward(self, roots: Any) -> None:
        if not self._reached:  # another model's pass
            return
        scale = 1.0 if self._scaler is None else self._scaler.get_scale()
        gradients = {name: p.grad for name, p in self._parameters.items() if p.grad is not None}
        measured = self._measured
        losses = [root.item() for _, root in tensors_in(roots) if root.numel() == 1]
        if losses and scale:
            measured["loss"] = measured.get("loss", 0.0) + sum(losses) / scale
        rates = [group["lr"] for each in self._optimizers for group in each.param_groups if group.get("lr") is not None]
        if rates:
            measured["learning_rate"] = float(rates[0])
        measured["grad_norm"] = global_norm(list(gradients.values())) / (scale or math.nan)
        measured.setdefault("forward_time", self._backward_began - self._step_began)

        loss_is_finite, norm_is_finite = (math.isfinite(measured.get(name, 0)) for name in ("loss", "grad_norm"))
        overflowed = self._scaler is not None and loss_is_finite and not norm_is_finite and scale >= _MIN_LOSS_SCALE
        if self._scaler is not None:
            measured |= {"loss_scale": scale, "overflow": int(overflowed)}
        is_first_fault = not (self.first_fault or overflowed or (loss_is_finite and norm_is_finite))
        if is_first_fault:
            self._report_fault(gradients)
        elif norm_is_finite:
            self._forward.probes.mark_harmless()
        if overflowed:
            del measured["grad_norm"]
        self._sampler.after_backward(self._metrics(), {} if overflowed else gradients, scale or 1.0, is_first_fault)

    def _report_fault(self, gradients: Mapping[str, Tensor]) -> None:
        with self._guard:
            in_order = {name: gradients[name] for name in (*self._reached, *gradients) if name in gradients}
            loss = self._measured.get("loss")
            self.first_fault = non_finite.locate(self._step, loss, self._forward.probes, self._parameters, in_order)
            self._forward.is_probing = False
            LOG.warning("tfdebug: %s: %s.", self.folder, non_finite.describe(self.first_fault))
            self._store.write_fault(self.first_fault)


class _Events:
    """What a recorder listens with, kept apart so that its users see none of these methods."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.ends_steps = False

    def on_scale(self, scaler: Any) -> None:
        self._recorder._scaler = scaler

    def before_backward(self, roots: Any) -> None:
        with self._recorder._guard:
            self._recorder._before_backward(roots)

    def after_backward(self, roots: Any) -> None:
        with self._recorder._guard, torch.no_grad():
            self._recorder._after_backward(roots)

    def on_uncaught(self, error: BaseException) -> None:
        self._recorder.finish(error)

    def on_scaler_update(self) -> None:
        if self.ends_steps and "loss_scale" in self._recorder._measured:  # the scaler skipped the optimizer's step
            self._recorder.step()


def _optimizers_in(given: Any) -> list[Any]:
    """Returns the given optimizers, unwrapped. Accelerate and Lightning wrap one, and only the inner one runs hooks."""
    if given is None:
        return []
    optimizers = []
    for each in given if isinstance(given, list | tuple) else [given]:
        while isinstance(getattr(each, "optimizer", None), torch.optim.Optimizer):
            each = each.optimizer
        if not hasattr(each, "param_groups"):
            raise TfdebugError(f"the optimizer is a {type(each).__name__}, and must be a torch.optim.Optimizer")
        optimizers.append(each)
    return optimizers


def _steps_taken(optimizers: list[Any]) -> int:
    return sum(max((int(state.get("step", 0)) for state in each.state.values()), default=0) for each in optimizers)


def _rank_and_world_size() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return (int(rank), int(size)) if rank.isdecimal() and size.isdecimal() else (0, 1)
