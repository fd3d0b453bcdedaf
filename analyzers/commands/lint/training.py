"""Recognises the parts of a training step: the model's wrappers, the backward pass, and what is stepped."""

import ast
import re
from collections.abc import Callable

from tfdebug.analyzers.commands.lint.script import Script
from tfdebug.analyzers.commands.lint.syntax_tree import Function, argument, callee, dotted, names_in, receiver
from tfdebug.loaders.tensors.parameter_names import DATA_PARALLEL, TORCH_COMPILE

_OPTIMIZER = re.compile(r"(?i)optim|(?<![a-z])opt(?![a-z])|(?-i:opt[A-Z])")
_SCHEDULER = re.compile(r"(?i)sched")
_RATE_SCHEDULER = re.compile(r"(?i)lr|^_?([a-z]_)?sched")
_RESET = re.compile(r"(?i)(zero|clear|reset)_?grad")
_FILLS = (".grad.fill_", ".grad.data.fill_")

WRAPPERS = {
    TORCH_COMPILE.attribute: ("torch.compile",),
    DATA_PARALLEL.attribute: (
        "torch.nn.DataParallel",
        "torch.nn.parallel.DataParallel",
        "torch.nn.parallel.DistributedDataParallel",
        "torch.nn.parallel.distributed.DistributedDataParallel",
    ),
}
"""The calls that wrap a model, by the attribute under which they keep it, which is the prefix they give its names."""


def wrapping(script: Script, node: ast.expr) -> tuple[str, ast.expr | None]:
    """Returns the kind of wrapper that an expression builds (empty if none), and the model within."""
    for kind, names in WRAPPERS.items():
        if isinstance(node, ast.Call) and script.is_call_of(node, *names):
            return kind, argument(node, 0, "module") or argument(node, None, "model")
    return "", None


def loss_of_backward(call: ast.Call) -> ast.expr | None:
    """Returns the loss in `loss.backward()`, `scaler.scale(loss).backward()` or `accelerator.backward(loss)`."""
    if callee(call) != "backward" or (owner := receiver(call)) is None:
        return None
    if isinstance(owner, ast.Call) and callee(owner) == "scale":
        return argument(owner, 0, "outputs")
    return call.args[0] if call.args and "loss" not in dotted(owner).lower() else owner


def makers(script: Script, node: ast.expr | None) -> list[ast.Call]:
    """Returns the calls that may have made a value."""
    return [origin for origin in script.origins(node) if isinstance(origin, ast.Call)] if node else []


def made_from(script: Script, node: ast.expr | None) -> set[str]:
    """Returns the names in the calls that made a value: the model of an optimizer, or the optimizer of a scheduler."""
    return {name for maker in makers(script, node) for name in names_in(maker)}


def closures(script: Script, step: ast.Call) -> list[Function]:
    """Returns the functions that `optimizer.step(closure)` may be given."""
    return script.functions.get(dotted(argument(step, 0, "closure")), [])


def stepped_optimizer(script: Script, call: ast.Call) -> ast.expr | None:
    """Returns the optimizer in `optimizer.step()` or `scaler.step(optimizer)`; None for any other call."""
    if callee(call) != "step" or _is_scheduler(script, receiver(call)):
        return None
    candidates = filter(None, (receiver(call), argument(call, 0, "optimizer")))
    return next((each for each in candidates if _is_optimizer(script, each)), None)


def is_rate_scheduler(script: Script, node: ast.expr) -> bool:
    """Whether a value is a scheduler of the learning rate.

    A schedule of noise or of temperature may well come before the optimizer's step.
    """
    has_optimizer = any(map(_OPTIMIZER.search, made_from(script, node)))
    is_of_rate = has_optimizer or _is_named(node, _RATE_SCHEDULER) or is_made_by(script, node, "lr_scheduler")
    return is_of_rate and _is_scheduler(script, node)


def _is_scheduler(script: Script, node: ast.expr | None) -> bool:
    return node is not None and (_is_named(node, _SCHEDULER) or is_made_by(script, node, "lr_scheduler"))


def _is_optimizer(script: Script, node: ast.expr) -> bool:
    return _is_named(node, _OPTIMIZER) or is_made_by(script, node, "torch.optim.")


def _is_named(node: ast.expr, pattern: re.Pattern[str]) -> bool:
    return bool(pattern.search(dotted(node).rpartition(".")[2]))


def is_made_by(script: Script, node: ast.expr, module: str) -> bool:
    """Whether a value may come from a call whose full name holds `module`."""
    return any(module in name for maker in makers(script, node) for name in script.full_names(maker.func))


def resets_gradients(node: ast.AST) -> bool:
    """Whether a node resets gradients: `zero_grad()`, `step(zero_grad=True)`, `p.grad.zero_()` or `p.grad = None`."""
    if isinstance(node, ast.Call):
        names = (callee(node), *(word.arg or "" for word in node.keywords))
        is_zeroing = callee(node) in ("zero_", "_foreach_zero_") or dotted(node.func).endswith(_FILLS)
        return is_zeroing or any(map(_RESET.search, names))
    return isinstance(node, ast.Attribute) and node.attr == "grad" and not isinstance(node.ctx, ast.Load)


def nodes_that(script: Script, does: Callable[[ast.AST], object]) -> set[ast.AST]:
    """Returns the nodes for which `does` is true, and the calls that lead to one through the file's own functions."""
    pending = [node for node in script.nodes if does(node)]
    found, scopes = set(pending), set[ast.AST]()
    while pending:
        if (scope := script.scope(pending.pop())) not in scopes:
            scopes.add(scope)
            calls = script.calls_of(scope) + [s for s in script.calls_named["step"] if scope in closures(script, s)]
            pending += calls
            found.update(calls)
    return found
