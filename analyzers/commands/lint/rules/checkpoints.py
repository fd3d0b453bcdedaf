"""The rules on loading and saving."""

import ast
import re
from collections.abc import Iterator

from tfdebug.analyzers.commands.lint.script import Script
from tfdebug.analyzers.commands.lint.syntax_tree import argument, callee, dotted, names_in, receiver
from tfdebug.analyzers.commands.lint.training import WRAPPERS, wrapping
from tfdebug.analyzers.core.rule import Hit, rule

_LOADING = re.compile(r"(?i)load(?!er)|resume|restart|restore")
_MAX_WRAPPERS = 4

_Wrappers = tuple[str, ...]
"""The wrappers around a model, outermost first."""


@rule("warning")
def unsafe_load(script: Script) -> Iterator[Hit]:
    """`torch.load` is called with `weights_only=False`.

    That lets the file run any code as it is read. A call without the keyword is left alone: it is safe by default
    from PyTorch 2.6.

    Remedy: pass `weights_only=True`, and allow the classes that you need with `torch.serialization.safe_globals`.
    """
    for call in script.calls:
        flag = argument(call, None, "weights_only")
        if flag and script.is_call_of(call, "torch.load", "torch.serialization.load"):
            values = script.origins(flag)
            if values and all(isinstance(each, ast.Constant) and each.value is False for each in values):
                yield Hit(
                    message="torch.load with weights_only=False runs any code that the file holds.",
                    advice="Pass weights_only=True, and allow other classes with torch.serialization.safe_globals.",
                    line=call.lineno,
                )


@rule("warning")
def saved_wrapper(script: Script) -> Iterator[Hit]:
    """The state of a compiled or data-parallel wrapper is saved in place of the model's.

    Every name then starts with `_orig_mod.` or `module.`, and the plain model cannot load the file; with
    `strict=False` it loads nothing, and says nothing. A script that strips the prefix, or that loads its files back
    into the wrapper (or hands that to a function named like `load` or `resume`), is taken to mean it.

    Remedy: keep a name for the model from before it is wrapped, and save that.
    """
    saved = list(_saved_models(script))
    if not saved:
        return
    handled = _handled_prefixes(script)
    for model in saved:
        conditions = (getattr(choice, "test", choice) for choice in script.branches(model))
        tested = {kind for each in conditions for kind in WRAPPERS if _other_branch_unwraps(script, each, kind)}
        wrappers = max(sorted(_wrappers_around(script, model, _MAX_WRAPPERS)), key=len, default=())
        wrappers = tuple(kind for kind in wrappers if kind not in handled | tested)
        if wrappers:
            prefix = ".".join(wrappers)
            name = dotted(model) or "the model"
            yield Hit(
                message=f"{name} is saved with its wrapper, so every name in the file starts with `{prefix}.`.",
                advice=f"Save the model from before it was wrapped, or {name}.{prefix}.",
                line=model.lineno,
                evidence={"prefix": f"{prefix}."},
            )


def _saved_models(script: Script) -> Iterator[ast.expr]:
    """Yields the models whose `state_dict()` is given to a call named like `save`, directly or within a variable."""
    for call in script.calls_named["state_dict"]:
        saves = [each for each in script.calls_in[script.scope(call)] if "save" in callee(each).lower()]
        statement = script.statement(call)
        assigned = names_in(statement.targets[0]) - {"self"} if isinstance(statement, ast.Assign) else set()
        given = {dotted(each) for save in saves for each in _arguments(save)}
        if (model := receiver(call)) and (assigned & given or not set(saves).isdisjoint(script.ancestors(call))):
            yield model


def _arguments(call: ast.Call) -> list[ast.expr]:
    return [*call.args, *(word.value for word in call.keywords)]


def _wrappers_around(script: Script, model: ast.expr, depth: int) -> set[_Wrappers]:
    """Returns each sequence of wrappers that may be around a model. The empty one is always included."""
    found: set[_Wrappers] = set()
    origins = script.origins(model) if depth else []
    for origin in origins:
        kind, inner = wrapping(script, origin)
        if kind:
            within = _wrappers_around(script, inner, depth - 1) if inner else {()}
            found |= {(kind, *rest) for rest in within}
        elif isinstance(origin, ast.Attribute) and origin.attr in WRAPPERS:
            outer = _wrappers_around(script, origin.value, depth - 1)
            found |= {each[each.index(origin.attr) + 1 :] for each in outer if origin.attr in each}
    # In `model.module if distributed else model`, the second way is for a model without that wrapper.
    unwrapped = {origin.attr for origin in origins if isinstance(origin, ast.Attribute)}
    return {each for each in found if unwrapped.isdisjoint(each)} | {()}


def _other_branch_unwraps(script: Script, condition: ast.AST, kind: str) -> bool:
    """Whether the other side of a condition unwraps the model."""
    choice, _ = next(script.parents(condition))
    is_two_sided = isinstance(choice, ast.If | ast.IfExp) and bool(choice.orelse)
    return is_two_sided and any(isinstance(node, ast.Attribute) and node.attr == kind for node in ast.walk(choice))


def _handled_prefixes(script: Script) -> set[str]:
    """Returns the wrappers that the script allows for: it spells out their prefix, or loads a file into them."""
    texts = {node.value for node in script.nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    handled = {kind for kind in WRAPPERS for text in texts if f"{kind}." in text and " " not in text}
    loaded = list(filter(None, map(receiver, script.calls_named["load_state_dict"])))
    # What a function of this file does with a model shows in its own `load_state_dict`.
    helpers = (call for call in script.calls if _LOADING.search(callee(call)) and callee(call) not in script.functions)
    loaded += [each for call in helpers for each in _arguments(call)]
    return handled | {
        kind for model in loaded for each in _wrappers_around(script, model, _MAX_WRAPPERS) for kind in each
    }
