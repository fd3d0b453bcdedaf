"""What the names in one script stand for, as far as that file shows: the subject of the rules."""

import ast
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from functools import cache

from msgspec import Struct

from tfdebug.analyzers.commands.lint.syntax_tree import (
    Function,
    PastLimitError,
    Tree,
    argument,
    callee,
    dotted,
    precedes,
    receiver,
)

MAX_TRAINING_CALLS = 1000
"""The rules set these against each other in pairs. A training script has under 20."""
_TRAINING_CALLS = ("backward", "step", "state_dict", "cross_entropy", "clip_grad_norm_", "clip_grad_value_")
_MOST_ORIGINS = 64
"""Expressions that are followed for one name. It bounds the time that a generated file can take."""
_SAME_OBJECT = frozenset({"to", "cuda", "cpu", "float", "half", "bfloat16", "double", "train", "eval"})


class Binding(Struct):
    at: ast.AST
    value: ast.expr | None
    """None where it cannot be told, as for a loop's variable."""


class Script(Tree):
    def __init__(self, module: ast.Module) -> None:
        super().__init__(module)
        self.calls = [node for node in self.nodes if isinstance(node, ast.Call)]
        self.calls_in: dict[ast.AST, list[ast.Call]] = defaultdict(list)
        """By scope."""
        self.calls_named: dict[str, list[ast.Call]] = defaultdict(list)
        for call in self.calls:
            self.calls_in[self.scope(call)].append(call)
            self.calls_named[callee(call)].append(call)
        if sum(len(self.calls_named[name]) for name in _TRAINING_CALLS) > MAX_TRAINING_CALLS:
            raise PastLimitError(f"{MAX_TRAINING_CALLS:,} calls such as backward and step")
        self.functions: dict[str, list[Function]] = defaultdict(list)
        self.classes: dict[str, ast.ClassDef] = {}
        self.imports: dict[str, str] = {}
        self._starred: list[str] = []
        self._bindings: dict[tuple[ast.AST, str], list[Binding]] = defaultdict(list)
        self.origins = cache(self._origins)
        for node in self.nodes:
            self._note(node)

    def is_call_of(self, node: ast.AST, *names: str) -> bool:
        return isinstance(node, ast.Call) and not self.meanings(node.func).isdisjoint(names)

    def meanings(self, node: ast.expr) -> set[str]:
        """Its full names through imports and aliases: `F.softmax` is `torch.nn.functional.softmax`."""
        head, dot, rest = dotted(node).partition(".")
        root = next((each for each in ast.walk(node) if isinstance(each, ast.Name)), None) if head else None
        if root is None or head in self.imports:
            return {self.imports[head] + dot + rest} if root else set()
        aliases = [dotted(each).partition(".") for each in self.origins(root)]
        found = {self.imports.get(first, first) + point + tail + dot + rest for first, point, tail in aliases if first}
        return found | {f"{module}.{head}{dot}{rest}" for module in self._starred if head not in self.functions}

    def bindings(self, node: ast.expr) -> list[Binding]:
        """The assignments that may have given a name its value at this place."""
        name, scope = dotted(node), self.scope(node)
        found = []
        own = self._bindings.get((scope, name), [])
        count = bisect_left(own, True, key=lambda each: not precedes(each.at, node))
        for binding in reversed(own[max(count - _MOST_ORIGINS, 0) : count]):
            if self.may_run_before(binding.at, node):
                found.append(binding)
                if self.always_runs_before(binding.at, node):
                    return found
        if name.startswith("self."):
            owner = self.class_around(node)
            shared = self._bindings.get((owner, name), [])[-_MOST_ORIGINS:] if owner else []
            elsewhere = (each for each in shared if self.scope(each.at) is not scope)
            return found + [each for each in elsewhere if not self._runs_only_before(scope, each.at)]
        while not found and scope is not self.module:
            scope = self.scope(scope)
            found = self._bindings.get((scope, name), [])[-_MOST_ORIGINS:]
        return found

    def calls_of(self, function: ast.AST) -> list[ast.Call]:
        """By name. `model.train()` is no call of a plain function `train`."""
        if not isinstance(function, Function):
            return []
        owner, _ = next(self.holders(function))
        name = owner.name if isinstance(owner, ast.ClassDef) and function.name == "__init__" else function.name
        is_method = isinstance(owner, ast.ClassDef) and name == function.name
        return [call for call in self.calls_named.get(name, ()) if is_method == (receiver(call) is not None)]

    def _runs_only_before(self, method: ast.AST, node: ast.AST) -> bool:
        calls = self.calls_of(method)
        return bool(calls) and all(self.scope(call) is self.scope(node) and precedes(call, node) for call in calls)

    def all_bindings(self, scope: ast.AST, name: str) -> list[Binding]:
        return self._bindings.get((scope, name), [])

    def class_around(self, node: ast.AST) -> ast.ClassDef | None:
        return next((holder for holder, _ in self.holders(node) if isinstance(holder, ast.ClassDef)), None)

    def _origins(self, node: ast.expr) -> list[ast.expr]:
        """The expressions that a value may come from, through names and parameters. A name that is lost stays."""
        found, pending, seen = [], [node], {node}
        while pending:
            current = pending.pop()
            sources = list(self._sources(current)) if len(seen) < _MOST_ORIGINS else []
            found += [current] * (not sources or None in sources)
            fresh = [each for each in sources if each is not None and each not in seen][:_MOST_ORIGINS]
            seen.update(fresh)
            pending += fresh
        return found

    def _sources(self, node: ast.expr) -> Iterator[ast.expr | None]:
        if isinstance(node, ast.IfExp):
            yield from (node.body, node.orelse)
        elif isinstance(node, ast.Call) and callee(node) in _SAME_OBJECT and receiver(node):
            yield receiver(node)
        elif dotted(node):
            for binding in self.bindings(node):
                yield from self._arguments_for(binding.at) if isinstance(binding.at, ast.arg) else [binding.value]

    def _arguments_for(self, parameter: ast.arg) -> list[ast.expr | None]:
        """What this file's own calls pass for it."""
        function = self.scope(parameter)
        if not isinstance(function, Function):
            return [None]
        if function.name != "__init__" and len(self.functions[function.name]) > 1:
            return [None]
        positional = [each for each in (*function.args.posonlyargs, *function.args.args) if each.arg != "self"]
        place = positional.index(parameter) if parameter in positional else None
        return [argument(call, place, parameter.arg) for call in self.calls_of(function)] or [None]

    def _note(self, node: ast.AST) -> None:
        if isinstance(node, ast.Import):
            for alias in node.names:
                root = alias.name.partition(".")[0]
                self.imports[alias.asname or root] = alias.name if alias.asname else root
        elif isinstance(node, ast.ImportFrom):
            module = "." * node.level + (node.module or "")
            self._starred += [module for alias in node.names if alias.name == "*"]
            self.imports |= {alias.asname or alias.name: f"{module}.{alias.name}" for alias in node.names}
        elif isinstance(node, Function):
            self.functions[node.name].append(node)
        elif isinstance(node, ast.ClassDef):
            self.classes[node.name] = node
        elif isinstance(node, ast.arg):
            self._bindings[self.scope(node), node.arg].append(Binding(node, None))
        elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
            self._bind(node)

    def _bind(self, target: ast.expr) -> None:
        parent, _ = next(self.holders(target))
        statement = self.statement(target)
        is_plain = isinstance(parent, ast.Assign | ast.AnnAssign | ast.NamedExpr)
        at = parent if is_plain else statement if isinstance(statement, ast.Assign | ast.AugAssign) else target
        binding = Binding(at, getattr(parent, "value", None) if is_plain else _paired(target, parent, statement))
        name, owner = dotted(target), self.class_around(target)
        self._bindings[self.scope(target), name].append(binding)
        if owner and name.startswith("self."):
            self._bindings[owner, name].append(binding)


def _paired(target: ast.expr, parent: ast.AST, statement: ast.stmt) -> ast.expr | None:
    """Its value in `a, b = x, y`."""
    if isinstance(statement, ast.Assign) and isinstance(parent, ast.Tuple) and parent in statement.targets:
        values = statement.value.elts if isinstance(statement.value, ast.Tuple) else []
        return values[parent.elts.index(target)] if len(values) == len(parent.elts) else None
    return None
