"""The rules on how a loss is computed and kept."""

import ast
from collections.abc import Iterator

from tfdebug.analyzers.commands.lint.script import Script
from tfdebug.analyzers.commands.lint.syntax_tree import argument, callee, dotted, names_in, precedes, receiver
from tfdebug.analyzers.commands.lint.training import loss_of_backward, stepped_optimizer, wrapping
from tfdebug.analyzers.core.rule import Hit, rule

_CROSS_ENTROPY = ("torch.nn.CrossEntropyLoss", "torch.nn.modules.loss.CrossEntropyLoss")
_SOFTMAX = ("torch.softmax", "torch.nn.functional.softmax", "torch.special.softmax")
_REARRANGING = frozenset({"view", "reshape", "permute", "transpose", "contiguous", "flatten", "squeeze", "unsqueeze"})
_KEEPING_THE_GRAPH = frozenset({"mean", "sum", "float", "cpu", "to", "clone"})
_MAX_HOPS = 6
"""The calls through which a value is followed. It bounds the time that a generated file can take."""
_MAX_BINDINGS = 64
"""The assignments of a total that are looked at, for the same reason."""


@rule("error")
def softmax_before_loss(script: Script) -> Iterator[Hit]:
    """The output of a softmax is given to cross-entropy, which applies one itself.

    Probabilities lie between 0 and 1, so as logits they can never be confident: the loss stays high and the gradients
    small. The softmax may be in the loop, or the last thing in the `forward` of a model in the same file.
    `log_softmax` is harmless, since a second one changes nothing.

    Remedy: give the loss the logits, and apply softmax only where probabilities are reported.
    """
    if not any(name.startswith("torch") for name in script.imports.values()):
        return
    for call in script.calls:
        logits = argument(call, 0, "input")
        if logits and _is_cross_entropy(script, call) and (softmax := _softmax_behind(script, logits, _MAX_HOPS)):
            yield Hit(
                message=f"Cross-entropy is given the output of {callee(softmax)}, and takes a softmax of it again.",
                advice="Give it the logits, and apply softmax only to report probabilities.",
                line=call.lineno,
            )


def _is_cross_entropy(script: Script, call: ast.Call) -> bool:
    if len(call.args) + len(call.keywords) < 2:
        return False
    if script.is_call_of(call, "torch.nn.functional.cross_entropy"):
        return True
    return all(script.is_call_of(origin, *_CROSS_ENTROPY) for origin in script.origins(call.func) or [call.func])


def _softmax_behind(script: Script, value: ast.expr, hops: int) -> ast.Call | None:
    """Returns the softmax that made a value, if one did on every path to it."""
    origins = script.origins(value) if hops else []
    return _first_if_all(_softmax_in(script, each, hops - 1) for each in origins)


def _softmax_in(script: Script, node: ast.expr, hops: int) -> ast.Call | None:
    """Returns the softmax whose output one origin of a value is, even after a reshape."""
    if not isinstance(node, ast.Call):
        return _first_if_all(_softmax_unpacked(script, each.at, dotted(node), hops) for each in script.bindings(node))
    owner = receiver(node)
    if script.is_call_of(node, *_SOFTMAX) or (callee(node) == "softmax" and owner and dotted(owner) != "self"):
        return node
    if owner and callee(node) in _REARRANGING:
        return _softmax_behind(script, owner, hops)
    return _softmax_ending(script, node.func, hops)


def _softmax_unpacked(script: Script, statement: ast.AST, name: str, hops: int) -> ast.Call | None:
    """Returns the softmax behind one name of an unpacked result, as in `score, label = model(x)`."""
    match statement:
        case ast.Assign(targets=[ast.Tuple(elts=parts)], value=ast.Call(func=model)) if name in map(dotted, parts):
            return _softmax_ending(script, model, hops, list(map(dotted, parts)).index(name))
    return None


def _softmax_ending(script: Script, model: ast.expr, hops: int, part: int | None = None) -> ast.Call | None:
    """Returns the softmax with which a module or a function ends, or with which one `part` of its result does."""

    def ending(origin: ast.expr) -> ast.Call | None:
        if isinstance(origin, ast.Call) and script.is_call_of(origin, "torch.nn.Softmax"):
            return origin
        if isinstance(origin, ast.Call) and script.is_call_of(origin, "torch.nn.Sequential") and origin.args:
            return _softmax_ending(script, origin.args[-1], hops - 1, part)
        if inner := wrapping(script, origin)[1]:
            return _softmax_ending(script, inner, hops - 1, part)
        results = (_part_of(value, part) for value in _returned(script, origin))
        return _first_if_all(_softmax_behind(script, value, hops) if value else None for value in results)

    return _first_if_all(map(ending, script.origins(model))) if hops > 0 else None


def _returned(script: Script, called: ast.expr) -> list[ast.expr | None]:
    """Finds the values that a call returns, for this file's `Net()`, `self`, `self.method` or plain function."""
    head, _, method = dotted(called).partition(".")
    owner: ast.ClassDef | ast.Module | None
    if isinstance(called, ast.Call):
        owner = script.classes.get(dotted(called.func))
        name = "forward"
    elif head == "self":
        owner = script.class_around(called)
        name = method or "forward"
    else:
        owner = None if script.bindings(called) else script.module
        name = dotted(called)
    own = [each for each in script.functions.get(name, ()) if owner and each in owner.body]
    returns = (node for each in own for node in ast.walk(each) if isinstance(node, ast.Return))
    return [node.value for node in returns if script.scope(node) in own]


def _part_of(value: ast.expr | None, part: int | None) -> ast.expr | None:
    if part is None:
        return value
    return value.elts[part] if isinstance(value, ast.Tuple) and part < len(value.elts) else None


def _first_if_all(found: Iterator[ast.Call | None]) -> ast.Call | None:
    """Returns the first call, unless any is None."""
    first = next(found, None)
    return first if first and all(found) else None


@rule("warning")
def loss_keeps_graph(script: Script) -> Iterator[Hit]:
    """A training loss is summed or collected over batches as a tensor, with its graph.

    The total then holds on to every batch's autograd graph, and memory grows until the total is dropped. A sum is
    left alone if it is itself given to a backward pass, or starts anew at each step of the optimizer. So is a loss that
    has no backward pass in the same loop.

    Remedy: add `loss.item()`, or `loss.detach()` to spare the wait for the GPU.
    """
    passes = {call: loss for call in script.calls_named["backward"] if (loss := loss_of_backward(call))}
    for loop in dict.fromkeys(loop for call in passes for loop in script.loops(call)[:1]):
        scope = script.scope(loop)
        own = {call: loss for call, loss in passes.items() if script.scope(call) is scope}
        trained = {name for loss in own.values() for name in _names_feeding(script, loss)}
        losses = {name for call, loss in own.items() if loop in script.loops(call)[:1] for name in _terms(loss)}
        for node in ast.walk(loop):
            total, value = _accumulation(node)
            kept = [term for term in (_tensors(value) if value else ()) if dotted(term) in losses - {total}]
            if not kept or not total or total in trained or not _has_graph(script, kept[0]):
                continue
            if not _is_dropped_each_step(script, total, node, loop):
                name = dotted(kept[0])
                yield Hit(
                    message=f"{total} keeps each batch's {name} with its graph, so memory grows as the loop goes on.",
                    advice=f"Use {name}.item(), or {name}.detach().",
                    line=kept[0].lineno,
                )


def _is_dropped_each_step(script: Script, total: str, addition: ast.AST, loop: ast.AST) -> bool:
    """Whether a total starts anew at each optimizer step, and so holds only one batch, as in gradient accumulation."""
    steps = [call for call in script.calls_named["step"] if stepped_optimizer(script, call)]
    stepping = {each for call in steps for each in script.loops(call)[:1]}
    around = next((each for each in (loop, *script.loops(loop)[:1]) if each in stepping), loop)
    conditions = [script.branches(each).items() for each in (addition, *steps) if script.contains(around, each)]
    bindings = script.all_bindings(script.scope(loop), total)[:_MAX_BINDINGS]
    bound = (each.at for each in bindings if script.contains(around, each.at))
    starts = (at for at in bound if not _accumulation(at)[0] and not isinstance(at, ast.AugAssign))
    return any(script.branches(start).items() <= condition for start in starts for condition in conditions)


def _accumulation(node: ast.AST) -> tuple[str, ast.expr | None]:
    """Returns the total's name and what is added, for `total += x`, `total = total + x` and `total.append(x)`."""
    if isinstance(node, ast.AugAssign) and isinstance(node.op, ast.Add):
        return _container(node.target), node.value
    if isinstance(node, ast.Assign) and isinstance(node.value, ast.BinOp):
        total = dotted(node.targets[0])
        return (total, node.value) if total in _terms(node.value) else ("", None)
    if isinstance(node, ast.Call) and callee(node) == "append" and node.args:
        return _container(receiver(node)), node.args[0]
    return "", None


def _container(node: ast.expr | None) -> str:
    return dotted(node.value if isinstance(node, ast.Subscript) else node)


def _tensors(value: ast.expr) -> Iterator[ast.expr]:
    """Yields the names in an expression whose graphs its result would share."""
    pending = [value]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.BinOp):
            pending += (node.right, node.left)
        elif isinstance(node, ast.List | ast.Tuple | ast.Dict):
            pending += node.values if isinstance(node, ast.Dict) else node.elts
        elif isinstance(node, ast.Call) and callee(node) in _KEEPING_THE_GRAPH and (owner := receiver(node)):
            pending.append(owner)
        elif dotted(node):
            yield node


def _terms(value: ast.expr) -> set[str]:
    """Returns the names of the tensors in an expression, without a divisor as in `(loss / steps).backward()`."""
    while isinstance(value, ast.BinOp) and isinstance(value.op, ast.Div):
        value = value.left
    return set(map(dotted, _tensors(value)))


def _names_feeding(script: Script, loss: ast.expr) -> set[str]:
    """Returns the names that go into a loss, directly or through assignments."""
    found: set[str] = set()
    pending = names_in(loss)
    while pending:
        name = pending.pop()
        found.add(name)
        pending |= {n for each in script.all_bindings(script.scope(loss), name) for n in names_in(each.at)} - found
    return found


def _has_graph(script: Script, loss: ast.expr) -> bool:
    """Whether a loss still has its autograd graph at this use of it."""
    managers = (item for each in script.ancestors(loss) if isinstance(each, ast.With) for item in each.items)
    if any(name.endswith(("no_grad", "inference_mode")) for item in managers for name in names_in(item)):
        return False
    if any(dotted(receiver(call)) == dotted(loss) and precedes(call, loss) for call in script.calls_named["detach_"]):
        return False
    trained = (loss_of_backward(call) for call in script.calls_in[script.scope(loss)])
    backward_uses = (term for each in filter(None, trained) for term in _tensors(each) if dotted(term) == dotted(loss))
    # It may be bound again after the backward pass, as in `loss = loss.item()`.
    latest = [each.at for each in script.bindings(loss)[:1] if not _is_rescaling(each.at, dotted(loss))]
    return any(
        not script.are_exclusive(use, loss) and not any(precedes(use, at) for at in latest) for use in backward_uses
    )


def _is_rescaling(statement: ast.AST, name: str) -> bool:
    """Whether a statement assigns a name from its own tensor, as `loss = loss / steps` does."""
    is_plain = isinstance(statement, ast.Assign) and name in map(dotted, _tensors(statement.value))
    return is_plain or isinstance(statement, ast.AugAssign)
