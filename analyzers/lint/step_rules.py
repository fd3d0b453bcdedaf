"""The rules on the order of a training step's parts."""

import ast
from collections.abc import Iterator

from tfdebug.analyzers.lint.script import Script
from tfdebug.analyzers.lint.training import (
    is_scaled_backward,
    is_scheduler_step,
    loss_of_backward,
    nodes_that,
    resets_gradients,
    stepped_optimizer,
)
from tfdebug.analyzers.lint.tree import callee, dotted, names_in, precedes, receiver
from tfdebug.analyzers.rule import Hit, rule

_CLIPS = tuple(
    f"torch.nn.utils{module}.clip_grad_{kind}" for module in ("", ".clip_grad") for kind in ("norm_", "value_", "norm")
)


@rule("error")
def missing_zero_grad(script: Script) -> Iterator[Hit]:
    """A loop runs a backward pass and steps an optimizer, and never resets the gradients.

    PyTorch adds each backward pass to the gradients that are there, so every step then uses the sum of all batches so
    far. A reset counts anywhere in the loop, or in a function of the same file that the loop calls. A step in a
    function without a loop is reported only if the file calls it from one, and holds no reset at all.

    Remedy: call `optimizer.zero_grad()` after each `optimizer.step()`.
    """
    steps = {call: dotted(each) for call in script.calls_named["step"] if (each := stepped_optimizer(script, call))}
    resets = nodes_that(script, resets_gradients) if steps else set()
    for step, optimizer in steps.items():
        scope = script.scope(step)
        passes = [c for c in script.calls_in[scope] if _accumulates(script, c) and script.may_run_before(c, step)]
        around = {loop for call in passes for loop in script.loops(call)}
        if loop := next((each for each in script.loops(step) if each in around), None):
            others = {name for call, name in steps.items() if loop in script.loops(call)} - {optimizer}
            within = (reset for reset in resets if any(holder is loop for holder, _ in script.holders(reset)))
            is_reset = any(not isinstance(each, ast.Call) or dotted(receiver(each)) not in others for each in within)
            # An optimizer that is made in the loop is most likely for tensors that are made there too.
            is_reset |= any(loop in script.loops(each.at) for each in script.all_bindings(scope, optimizer))
        else:
            is_reset = bool(resets) or not passes or not _is_repeated(script, scope)
        if not is_reset:
            yield Hit(
                message=f"{optimizer} is stepped, and its gradients are never reset in the loop, so they add up.",
                advice=f"Call {optimizer}.zero_grad() after the step, in the same loop.",
                line=step.lineno,
            )


def _accumulates(script: Script, call: ast.Call) -> bool:
    """A wrapped optimizer's own `backward` may not, and distributed autograd keeps gradients apart for each pass."""
    if loss_of_backward(call) is None:
        return callee(call) == "manual_backward"
    return "optim" not in dotted(receiver(call)) and not script.is_call_of(call, "torch.distributed.autograd.backward")


def _is_repeated(script: Script, function: ast.AST) -> bool:
    return getattr(function, "name", "") == "training_step" or any(map(script.loops, script.calls_of(function)))


@rule("error")
def clip_before_unscale(script: Script) -> Iterator[Hit]:
    """Gradients are clipped while a GradScaler still has them scaled.

    They are then some 65,536 times too large, so each batch is clipped, and what the scaler leaves after dividing is
    too small to learn from.

    Remedy: call `scaler.unscale_(optimizer)` between the backward pass and the clipping.
    """
    scaled = list(filter(is_scaled_backward, script.calls_named["backward"]))
    unscaling = nodes_that(script, _unscales) if scaled else set()
    for scope in dict.fromkeys(map(script.scope, scaled)):
        calls = script.calls_in[scope]
        for clip in (call for call in calls if script.is_call_of(call, *_CLIPS)):
            earlier = [call for call in calls if script.may_run_before(call, clip)]
            if not (passes := [call for call in earlier if call in scaled]):
                continue
            scaling = receiver(passes[-1])
            scaler = dotted(receiver(scaling)) if isinstance(scaling, ast.Call) else ""
            since = (call for call in earlier if precedes(passes[-1], call))
            is_handled = any(call in unscaling for call in since)
            steps = (call for call in calls if callee(call) == "step" and dotted(receiver(call)) == scaler)
            if scaler and not is_handled and any(script.may_run_before(clip, step) for step in steps):
                yield Hit(
                    message=f"Gradients are clipped while {scaler} has them scaled, so next to nothing is left.",
                    advice=f"Call {scaler}.unscale_(optimizer) before this line.",
                    line=clip.lineno,
                )


def _unscales(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and ("unscale" in callee(node) or callee(node) == "get_scale")


@rule("warning")
def scheduler_before_optimizer(script: Script) -> Iterator[Hit]:
    """A learning-rate scheduler is stepped before its optimizer.

    Since PyTorch 1.1 that skips the schedule's first value, and shifts every later one by a step or an epoch. A call
    that is given the epoch, or that has a condition of its own, is left alone.

    Remedy: call `scheduler.step()` after `optimizer.step()`, or after the epoch's loop.
    """

    def is_optimizer_step(node: ast.AST) -> bool:
        return isinstance(node, ast.Call) and stepped_optimizer(script, node) is not None

    schedulers = [call for call in script.calls_named["step"] if is_scheduler_step(script, call)]
    stepping = nodes_that(script, is_optimizer_step).difference(schedulers) if schedulers else set()
    for call in (call for call in schedulers if not call.args and not call.keywords):
        scope, name = script.scope(call), dotted(receiver(call))
        steps = [each for each in script.calls_in[scope] if each in stepping]
        loops = script.loops(call)
        later = [each for each in steps if script.may_run_before(call, each) and set(loops) <= set(script.loops(each))]
        is_first = bool(later) and not any(script.may_run_before(each, call) for each in steps)
        if not is_first or not (loops or _is_repeated(script, scope)):
            continue
        conditions = script.branches(call).keys() - script.branches(later[0]).keys()
        if all(isinstance(each, ast.If) and name in names_in(each.test) for each in conditions):
            yield Hit(
                message=f"{name} is stepped before the optimizer, so the schedule's first rate is skipped.",
                advice=f"Move {name}.step() to after the optimizer's step.",
                line=call.lineno,
            )
