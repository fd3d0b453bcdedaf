"""Callbacks for the Hugging Face Trainer and Lightning. Each class gets its framework's base only when asked for."""

import os
import sys
from importlib import import_module
from importlib.util import find_spec
from numbers import Real
from typing import Any

from torch import Tensor

from tfdebug._recorder.recorder import Recorder
from tfdebug._recorder.settings import Settings
from tfdebug.loaders.errors import TfdebugError

_LIGHTNINGS = ("lightning.pytorch", "pytorch_lightning")
_MEASURED = frozenset({"loss", "learning_rate", "grad_norm"})


class _Callback:
    def __init__(self, folder: str | os.PathLike[str], settings: Settings) -> None:
        self._folder, self._settings = os.path.abspath(folder), settings
        self.recorder: Recorder | None = None

    def _start(self, model: Any, optimizer: Any, steps_done: int, *, follow_optimizer: bool) -> None:
        if self.recorder:  # the Trainer tells no callback of a run that crashed
            self.recorder.detach()
        self.recorder = Recorder(model, self._folder, self._settings, optimizer=optimizer, first_step=steps_done + 1)
        self.recorder.attach(follow_optimizer=follow_optimizer)

    def _stop(self, error: BaseException | None = None) -> None:
        if self.recorder:
            self.recorder.finish(error)
            self.recorder = None

    def _log(self, metrics: dict[str, Any]) -> None:
        numbers = {
            k: v for k, v in metrics.items() if isinstance(v, Real) or (isinstance(v, Tensor) and v.numel() == 1)
        }
        if self.recorder:
            self.recorder.log({name: value for name, value in numbers.items() if name not in _MEASURED})


class _TrainerEvents(_Callback):
    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._start(parts["model"], parts["optimizer"], state.global_step, follow_optimizer=False)

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if self.recorder:
            self.recorder.step()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if "train_runtime" not in logs:  # the closing summary is of no step
            self._log(logs)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._stop()


class _LightningEvents(_Callback):
    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._start(module, list(trainer.optimizers), trainer.global_step, follow_optimizer=True)

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, batch_idx: int) -> None:
        if self.recorder:
            self.recorder.see_batch(batch)

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        # Reading the metrics can synchronise the ranks, so every rank does it.
        self._log({name: value for name, value in trainer.callback_metrics.items() if "val" in name.lower()})

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self._stop()

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self._stop(exception)

    def __reduce__(self) -> tuple[Any, ...]:
        """Makes the callback picklable, for the strategies that spawn processes."""
        return for_lightning, (self._folder, self._settings)


def for_trainer(folder: str | os.PathLike[str], settings: Settings) -> Any:
    """Returns a callback for the Hugging Face Trainer."""
    if not find_spec("transformers"):
        raise TfdebugError("trainer_callback needs transformers, which is not installed")
    base = import_module("transformers").TrainerCallback
    return type("TfdebugCallback", (_TrainerEvents, base), {})(folder, settings)


def for_lightning(folder: str | os.PathLike[str], settings: Settings) -> Any:
    """Returns a callback for Lightning, which comes under two names that each accept only their own callbacks."""
    installed = [name for name in _LIGHTNINGS if find_spec(name.partition(".")[0])]
    if not installed:
        raise TfdebugError("lightning_callback needs lightning, which is not installed")
    imported = [name for name in installed if name in sys.modules]
    bases = [import_module(name).Callback for name in imported or installed]
    return type("TfdebugCallback", (_LightningEvents, *bases), {})(folder, settings)
