"""Tells recorders of each backward pass and of the loss scaler.

PyTorch has no hook that is given the loss, nor one for a scaler's skipped step. So while a recorder is attached,
`torch.autograd.backward` and two methods of `GradScaler` are wrapped. The wrappers change no argument or result.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any, Protocol

import torch


class Listener(Protocol):
    """Is told of backward passes and of the loss scaler. None of its methods may raise."""

    def on_scale(self, scaler: Any) -> None: ...
    def before_backward(self, roots: Any) -> None: ...
    def after_backward(self, roots: Any) -> None: ...
    def on_scaler_update(self) -> None: ...


_listeners: list[Listener] = []
_wrappers: dict[tuple[Any, str], Any] = {}
_lock = threading.Lock()


def in_backward() -> bool:
    """Whether a backward pass is running.

    Gradient checkpointing runs forward passes, and further backward passes, within it.
    """
    return bool(torch._C._current_graph_task_id() != -1)


def subscribe(listener: Listener) -> None:
    """Adds a listener, and wraps torch's functions if they are not wrapped yet."""
    with _lock:
        _listeners.append(listener)
        for owner, name, replacement in (
            (torch.autograd, "backward", _backward),
            (torch.amp.GradScaler, "scale", _scale),
            (torch.amp.GradScaler, "update", _update),
        ):
            if (owner, name) not in _wrappers:
                _wrappers[owner, name] = _wrapped(getattr(owner, name), replacement)
                setattr(owner, name, _wrappers[owner, name])


def unsubscribe(listener: Listener) -> None:
    """Removes a listener. After the last one, torch's functions are restored."""
    with _lock:
        _listeners[:] = [each for each in _listeners if each is not listener]
        for (owner, name), wrapper in list(_wrappers.items()):
            if not _listeners and getattr(owner, name) is wrapper:  # one that another tool wrapped since must stay
                setattr(owner, name, _wrappers.pop((owner, name)).__wrapped__)


def _wrapped(original: Callable[..., Any], replacement: Callable[..., Any]) -> Any:
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    return wrapper


def _backward(original: Callable[..., None], tensors: Any, *args: Any, **kwargs: Any) -> None:
    listeners = [] if in_backward() else list(_listeners)
    for listener in listeners:
        listener.before_backward(tensors)
    original(tensors, *args, **kwargs)
    for listener in listeners:
        listener.after_backward(tensors)


def _scale(original: Callable[..., Any], scaler: Any, *args: Any, **kwargs: Any) -> Any:
    if scaler.is_enabled():
        for listener in list(_listeners):
            listener.on_scale(scaler)
    return original(scaler, *args, **kwargs)


def _update(original: Callable[..., None], scaler: Any, *args: Any, **kwargs: Any) -> None:
    original(scaler, *args, **kwargs)
    if scaler.is_enabled():
        for listener in list(_listeners):
            listener.on_scaler_update()
