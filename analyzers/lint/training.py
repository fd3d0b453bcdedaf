"""Recognises the parts of a training step: the backward pass, and the steps of the optimizer and the scheduler."""

import ast
import re
from collections.abc import Callable

from tfdebug.analyzers.lint.script import Script
from tfdebug.analyzers.lint.tree import argument, callee, dotted, receiver

_OPTIMIZER = re.compile(r"(?i)optim|(?<![a-z])opt(?![a-z])|(?-i:opt[A-Z])")
_SCHEDULER = re.compile(r"(?i)sched")
_RESET = re.compile(r"(?i)(zero|clear|reset)_?grad")


def loss_of_backward(call: ast.Call) -> ast.expr | None:
    """For `loss.backward()`, `scaler.scale(loss).backward()` and `accelerator.backward(loss)`."""
    if callee(call) != "backward" or (owner := receiver(call)) is None:
        return None
    if is_scaled_backward(call) and isinstance(owner, ast.Call):
        return argument(owner, 0, "outputs")
    return call.args[0] if call.args and "loss" not in dotted(owner).lower() else owner


def is_scaled_backward(call: ast.Call) -> bool:
    owner = receiver(call)
    return callee(call) == "backward" and isinstance(owner, ast.Call) and callee(owner) == "scale"


def stepped_optimizer(script: Script, call: ast.Call) -> ast.expr | None:
    """For `optimizer.step()` and `scaler.step(optimizer)`."""
    if callee(call) != "step" or is_scheduler_step(script, call):
        return None
    candidates = filter(None, (receiver(call), argument(call, 0, "optimizer")))
    return next((each for each in candidates if _is_optimizer(script, each)), None)


def is_scheduler_step(script: Script, call: ast.Call) -> bool:
    """Of any scheduler: one of noise, in a diffusion model, is told by its arguments."""
    owner = receiver(call) if callee(call) == "step" else None
    return owner is not None and bool(_is_named(owner, _SCHEDULER) or _is_made_by(script, owner, "lr_scheduler"))


def _is_optimizer(script: Script, node: ast.expr) -> bool:
    return _is_named(node, _OPTIMIZER) or _is_made_by(script, node, "torch.optim.")


def _is_named(node: ast.expr, pattern: re.Pattern[str]) -> bool:
    return bool(pattern.search(dotted(node).rpartition(".")[2]))


def _is_made_by(script: Script, node: ast.expr, module: str) -> bool:
    makers = (origin.func for origin in script.origins(node) if isinstance(origin, ast.Call))
    return any(module in name for maker in makers for name in script.meanings(maker))


def resets_gradients(node: ast.AST) -> bool:
    """A call such as `zero_grad()`, `p.grad.zero_()` or `p.grad = None`."""
    if isinstance(node, ast.Call):
        return bool(_RESET.search(callee(node))) or callee(node) in ("zero_", "_foreach_zero_")
    return isinstance(node, ast.Attribute) and node.attr == "grad" and not isinstance(node.ctx, ast.Load)


def nodes_that(script: Script, does: Callable[[ast.AST], object]) -> set[ast.AST]:
    """Those that do something, and the calls that lead to one through the file's own functions."""
    pending = [node for node in script.nodes if does(node)]
    found, scopes = set(pending), set[ast.AST]()
    while pending:
        if (scope := script.scope(pending.pop())) not in scopes:
            scopes.add(scope)
            pending += (calls := script.calls_of(scope))
            found.update(calls)
    return found
