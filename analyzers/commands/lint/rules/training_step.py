"""The rules on the order of a training step's parts."""

import ast
from collections.abc import Iterator

from tfdebug.analyzers.commands.lint.script import Script
from tfdebug.analyzers.commands.lint.syntax_tree import argument, callee, dotted, names_in, precedes, receiver
from tfdebug.analyzers.commands.lint.training import (
    closures,
    is_made_by,
    is_rate_scheduler,
    loss_of_backward,
    made_from,
    makers,
    nodes_that,
    resets_gradients,
    stepped_optimizer,
)
from tfdebug.analyzers.core.rule import Hit, rule

_CLIPS = tuple(
    f"torch.nn.utils{module}.clip_grad_{kind}" for module in ("", ".clip_grad") for kind in ("norm_", "value_", "norm")
)


@rule("error")
def missing_zero_grad(script: Script) -> Iterator[Hit]:
    """A loop runs a backward pass and steps an optimizer, and never resets the gradients.

    PyTorch adds each backward pass to the gradients that are there, so every step then uses the sum of all batches so
    far. A reset counts anywhere in the loop, or in a function of the same file that the loop calls. A step in a
    function without a loop is reported only if the file calls it from one, and holds no reset for that optimizer.

    Remedy: call `optimizer.zero_grad()` after each `optimizer.step()`.
    """
    steps = {call: each for call in script.calls_named["step"] if (each := stepped_optimizer(script, call))}
    resets = nodes_that(script, resets_gradients) if steps else set()
    for step, optimizer in steps.items():
        scope = script.scope(step)
        name = dotted(optimizer)
        passes = _passes_for(script, step)
        around = {loop for call in passes for loop in script.loops(call)}
        loop = next((each for each in script.loops(step) if each in around), None)
        if not (loop or (passes and _is_repeated(script, scope))):
            continue
        # An optimizer that is made in the loop is most likely for tensors that are made there too.
        if any(loop in script.loops(each.at) for each in script.all_bindings(scope, name)):
            continue
        others = [each for call, each in steps.items() if script.contains(loop or scope, call)]
        foreign = _foreign_names(script, optimizer, others, has_own_pass=len(passes) > 1)
        within = (reset for reset in resets if script.contains(loop or script.module, reset))
        if all(isinstance(each, ast.Call) and dotted(receiver(each)) in foreign for each in within):
            where = "at the start of the closure" if step in passes else "after the step, in the same loop"
            yield Hit(
                message=f"{name} steps in a loop that never resets its gradients, so they accumulate.",
                advice=f"Call {name}.zero_grad() {where}.",
                line=step.lineno,
            )


def _passes_for(script: Script, step: ast.Call) -> list[ast.Call]:
    """Returns the backward passes that come before a step. A step whose closure has one counts as its own pass."""
    inner = (call for closure in closures(script, step) for call in script.calls_in[closure])
    if any(_accumulates(script, call) for call in inner):
        # An optimizer from elsewhere may reset the gradients before it calls the closure.
        return [step] if (owner := receiver(step)) and is_made_by(script, owner, "torch.optim.") else []
    calls = script.calls_in[script.scope(step)]
    return [call for call in calls if _accumulates(script, call) and script.may_run_before(call, step)]


def _foreign_names(script: Script, optimizer: ast.expr, others: list[ast.expr], has_own_pass: bool) -> set[str]:
    """Returns the names of the optimizers and models whose reset does nothing for this optimizer, as in a GAN."""
    name = dotted(optimizer)
    own = made_from(script, optimizer)
    foreign = set()
    for other in others:
        theirs = made_from(script, other)
        is_loop_variable = any(isinstance(script.statement(each.at), ast.For) for each in script.bindings(other))
        if dotted(other) != name and name not in theirs and dotted(other) not in own and not is_loop_variable:
            foreign.add(dotted(other))
            # After a single pass, one model may well be a part of the other.
            if has_own_pass and _models(own):
                foreign |= _models(theirs) - own
    return foreign


def _models(names: set[str]) -> set[str]:
    """Returns the models whose `.parameters` are among the names."""
    return {name.removesuffix(".parameters") for name in names if name.endswith(".parameters")}


def _accumulates(script: Script, call: ast.Call) -> bool:
    """Whether a call is a backward pass that adds to the gradients.

    A wrapped optimizer's own `backward` may not, and distributed autograd keeps gradients apart for each pass.
    """
    if loss_of_backward(call) is None:
        return callee(call) == "manual_backward"
    return "optim" not in dotted(receiver(call)) and not script.is_call_of(call, "torch.distributed.autograd.backward")


def _is_repeated(script: Script, function: ast.AST) -> bool:
    """Whether a function is a `training_step`, or is called from a loop."""
    return getattr(function, "name", "") == "training_step" or any(map(script.loops, script.calls_of(function)))


@rule("error")
def clip_before_unscale(script: Script) -> Iterator[Hit]:
    """Gradients are clipped while a GradScaler still has them scaled.

    They are then some 65,536 times too large, so each batch is clipped, and what the scaler leaves after dividing is
    too small to learn from.

    Remedy: call `scaler.unscale_(optimizer)` between the backward pass and the clipping.
    """
    scaled = {call: scaler for call in script.calls_named["backward"] if (scaler := _scaler_of(script, call))}
    unscaling = nodes_that(script, _unscales) if scaled else set()
    for scope in dict.fromkeys(map(script.scope, scaled)):
        calls = script.calls_in[scope]
        for clip in (call for call in calls if script.is_call_of(call, *_CLIPS) and not _only_measures(call)):
            earlier = [call for call in calls if script.may_run_before(call, clip)]
            passes = [call for call in earlier if call in scaled]
            if not passes:
                continue
            scaler = scaled[passes[-1]]
            since = (call for call in earlier if precedes(passes[-1], call))
            is_handled = any(call in unscaling for call in since)
            steps = (call for call in calls if callee(call) == "step" and dotted(receiver(call)) == scaler)
            if not is_handled and any(script.may_run_before(clip, step) for step in steps):
                yield Hit(
                    message=f"Gradients are clipped while {scaler} has them scaled, so they end up far too small.",
                    advice=f"Call {scaler}.unscale_(optimizer) before this line.",
                    line=clip.lineno,
                )


def _scaler_of(script: Script, backward: ast.Call) -> str:
    """Returns the name of the scaler that scaled a backward pass's loss; empty if there is none, or it is disabled."""
    for scaling in makers(script, receiver(backward)):
        if callee(scaling) == "scale":
            flags = [argument(maker, None, "enabled") for maker in makers(script, receiver(scaling))]
            is_off = flags and all(isinstance(flag, ast.Constant) and not flag.value for flag in flags)
            return "" if is_off else dotted(receiver(scaling))
    return ""


def _only_measures(clip: ast.Call) -> bool:
    """Whether a clip's limit is infinity, which is a way to get the norm."""
    limit = argument(clip, 1, "max_norm")
    if limit is None:
        return False
    return "inf" in (getattr(node, "attr", None) or getattr(node, "value", None) for node in ast.walk(limit))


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

    schedulers = [c for c in script.calls_named["step"] if (each := receiver(c)) and is_rate_scheduler(script, each)]
    stepping = nodes_that(script, is_optimizer_step).difference(schedulers) if schedulers else set()
    for call in (call for call in schedulers if not call.args and not call.keywords):
        scope = script.scope(call)
        name = dotted(receiver(call))
        steps = [each for each in script.calls_in[scope] if each in stepping]
        steps = _of_optimizers(script, steps, made_from(script, receiver(call)))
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


def _of_optimizers(script: Script, steps: list[ast.Call], names: set[str]) -> list[ast.Call]:
    """Leaves out the steps of other optimizers, if any step is of one in `names`.

    A call of a function that steps stays.
    """
    stepped = {step: dotted(stepped_optimizer(script, step)) for step in steps}
    if names.isdisjoint(stepped.values()):
        return steps
    return [step for step in steps if stepped[step] in names or not stepped[step]]
