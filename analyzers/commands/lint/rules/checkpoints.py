"""The rules on loading and saving."""

import ast
import re
from collections.abc import Iterator

from tfdebug.analyzers.commands.lint.script import Script
from tfdebug.analyzers.commands.lint.syntax_tree import argument, callee, dotted, names_in, receiver
from tfdebug.analyzers.commands.lint.training import WRAPPERS, wrapping
from tfdebug.analyzers.core.rule import Hit, rule

_LOADING = re.compile(r"(?i)load(?!er)|resume|restart|restore")
_MOST_LAYERS = 4

Layers = tuple[str, ...]
"""The wrappers around a model, outermost first."""


@rule("warning")
def unsafe_load(script: Script) -> Iterator[Hit]:
    """`torch.load` is called with `weights_only=False`.

    That lets the file run any code as it is read. A call without the keyword is left alone: it is safe by default
    from PyTorch 2.6.

    Remedy: pass `weights_only=True`, and allow the classes that you need with `torch.serialization.safe_globals`.
    """
    for call in script.calls:
        if (flag := argument(call, None, "weights_only")) and script.is_call_of(
            call, "torch.load", "torch.serialization.load"
        ):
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
    if not (saved := list(_saved_models(script))):
        return
    handled = _handled_prefixes(script)
    for model in saved:
        conditions = (getattr(choice, "test", choice) for choice in script.branches(model))
        tested = {kind for each in conditions for kind in WRAPPERS if _tests_for(script, each, kind)}
        layers = max(sorted(_layers(script, model, _MOST_LAYERS)), key=len, default=())
        if layers := tuple(kind for kind in layers if kind not in handled | tested):
            prefix, name = ".".join(layers), dotted(model) or "the model"
            yield Hit(
                message=f"{name} is saved within its wrapper, so each name in the file starts with `{prefix}.`.",
                advice=f"Save the model from before it was wrapped, or {name}.{prefix}.",
                line=model.lineno,
                evidence={"prefix": f"{prefix}."},
            )


def _saved_models(script: Script) -> Iterator[ast.expr]:
    """Those whose state is given to a call named like `save`, at once or within a variable."""
    for call in script.calls_named["state_dict"]:
        saves = [each for each in script.calls_in[script.scope(call)] if "save" in callee(each).lower()]
        statement = script.statement(call)
        holders = names_in(statement.targets[0]) - {"self"} if isinstance(statement, ast.Assign) else set()
        given = {dotted(each) for save in saves for each in _given(save)}
        if (model := receiver(call)) and (holders & given or not set(saves).isdisjoint(script.ancestors(call))):
            yield model


def _given(call: ast.Call) -> list[ast.expr]:
    return [*call.args, *(word.value for word in call.keywords)]


def _layers(script: Script, model: ast.expr, depth: int) -> set[Layers]:
    found: set[Layers] = set()
    origins = script.origins(model) if depth else []
    for origin in origins:
        kind, inner = wrapping(script, origin)
        if kind:
            found |= {(kind, *rest) for rest in (inner and _layers(script, inner, depth - 1)) or {()}}
        elif isinstance(origin, ast.Attribute) and origin.attr in WRAPPERS:
            outer = _layers(script, origin.value, depth - 1)
            found |= {each[each.index(origin.attr) + 1 :] for each in outer if origin.attr in each}
    # In `model.module if distributed else model`, the second way is for a model without that wrapper.
    unwrapped = {origin.attr for origin in origins if isinstance(origin, ast.Attribute)}
    return {each for each in found if unwrapped.isdisjoint(each)} | {()}


def _tests_for(script: Script, condition: ast.AST, kind: str) -> bool:
    """Whether the other side of a condition unwraps the model."""
    choice, _ = next(script.holders(condition))
    is_two_sided = isinstance(choice, ast.If | ast.IfExp) and bool(choice.orelse)
    return is_two_sided and any(isinstance(node, ast.Attribute) and node.attr == kind for node in ast.walk(choice))


def _handled_prefixes(script: Script) -> set[str]:
    texts = {node.value for node in script.nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    handled = {kind for kind in WRAPPERS for text in texts if f"{kind}." in text and " " not in text}
    loaded = list(filter(None, map(receiver, script.calls_named["load_state_dict"])))
    # What a function of this file does with a model shows in its own `load_state_dict`.
    helpers = (call for call in script.calls if _LOADING.search(callee(call)) and callee(call) not in script.functions)
    loaded += [each for call in helpers for each in _given(call)]
    return handled | {kind for model in loaded for each in _layers(script, model, _MOST_LAYERS) for kind in each}
