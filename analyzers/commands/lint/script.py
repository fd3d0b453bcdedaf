"""The subject of the rules: what the names in one script stand for, as far as that file shows.

It follows import aliases, assignments, `self` attributes and arguments, but not `**kwargs`, `partial` or a dict.
"""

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
"""The limit on calls such as `backward` and `step`, which the rules compare in pairs.

A training script has under 20.
"""
_TRAINING_CALLS = ("backward", "step", "state_dict", "cross_entropy", "clip_grad_norm_", "clip_grad_value_")
_MAX_ORIGINS = 64
"""The expressions that are followed for one name. It bounds the time that a generated file can take."""
_SAME_OBJECT = frozenset({"to", "cuda", "cpu", "float", "half", "bfloat16", "double", "train", "eval"})
"""Methods whose result stands for the object that they are called on."""


class Binding(Struct):
    """One assignment to a name, at the node `at`."""

    at: ast.AST
    value: ast.expr | None
    """The assigned expression; None where it cannot be told, as for a loop's variable."""


class Script(Tree):
    """A syntax tree with its calls, functions, classes, imports and assignments indexed."""

    def __init__(self, module: ast.Module) -> None:
        super().__init__(module)
        self.calls = [node for node in self.nodes if isinstance(node, ast.Call)]
        self.calls_in: dict[ast.AST, list[ast.Call]] = defaultdict(list)
        """The calls, by their scope."""
        self.calls_named: dict[str, list[ast.Call]] = defaultdict(list)
        """The calls, by the last part of the called name."""
        for call in self.calls:
            self.calls_in[self.scope(call)].append(call)
            self.calls_named[callee(call)].append(call)
        if sum(len(self.calls_named[name]) for name in _TRAINING_CALLS) > MAX_TRAINING_CALLS:
            raise PastLimitError(f"{MAX_TRAINING_CALLS:,} calls such as backward and step")
        self.functions: dict[str, list[Function]] = defaultdict(list)
        self.classes: dict[str, ast.ClassDef] = {}
        self.imports: dict[str, str] = {}
        """The full name behind each imported name."""
        self._starred: list[str] = []
        self._bindings: dict[tuple[ast.AST, str], list[Binding]] = defaultdict(list)
        self.origins = cache(self._origins)
        for node in self.nodes:
            self._index_node(node)

    def is_call_of(self, node: ast.AST, *names: str) -> bool:
        """Whether a node calls one of these full names, under any import or alias."""
        return isinstance(node, ast.Call) and not self.full_names(node.func).isdisjoint(names)

    def full_names(self, node: ast.expr) -> set[str]:
        """Resolves a name through imports and aliases: `F.softmax` gives `torch.nn.functional.softmax`."""
        head, dot, rest = dotted(node).partition(".")
        root = next((each for each in ast.walk(node) if isinstance(each, ast.Name)), None) if head else None
        if root is None:
            return set()
        if head in self.imports:
            return {self.imports[head] + dot + rest}
        aliases = [dotted(each).partition(".") for each in self.origins(root)]
        found = {self.imports.get(first, first) + point + tail + dot + rest for first, point, tail in aliases if first}
        return found | {f"{module}.{head}{dot}{rest}" for module in self._starred if head not in self.functions}

    def bindings(self, node: ast.expr) -> list[Binding]:
        """Returns the assignments that may have given a name its value at this place."""
        name = dotted(node)
        scope = self.scope(node)
        found = []
        own = self._bindings.get((scope, name), [])
        count = bisect_left(own, True, key=lambda each: not precedes(each.at, node))
        for binding in reversed(own[max(count - _MAX_ORIGINS, 0) : count]):
            if self.may_run_before(binding.at, node):
                found.append(binding)
                if self.always_runs_before(binding.at, node):
                    return found
        if name.startswith("self."):
            owner = self.class_around(node)
            shared = self._bindings.get((owner, name), [])[-_MAX_ORIGINS:] if owner else []
            elsewhere = (each for each in shared if self.scope(each.at) is not scope)
            return found + [each for each in elsewhere if not self._runs_only_before(scope, each.at)]
        while not found and scope is not self.module:
            scope = self.scope(scope)
            found = self._bindings.get((scope, name), [])[-_MAX_ORIGINS:]
        return found

    def calls_of(self, function: ast.AST) -> list[ast.Call]:
        """Returns the calls of a function, found by name. `model.train()` is no call of a plain function `train`."""
        if not isinstance(function, Function):
            return []
        owner, _ = next(self.parents(function))
        name = owner.name if isinstance(owner, ast.ClassDef) and function.name == "__init__" else function.name
        is_method = isinstance(owner, ast.ClassDef) and name == function.name
        return [call for call in self.calls_named.get(name, ()) if is_method == (receiver(call) is not None)]

    def _runs_only_before(self, method: ast.AST, node: ast.AST) -> bool:
        """Whether a method is called, and only ahead of `node` in the same scope."""
        calls = self.calls_of(method)
        return bool(calls) and all(self.scope(call) is self.scope(node) and precedes(call, node) for call in calls)

    def all_bindings(self, scope: ast.AST, name: str) -> list[Binding]:
        """Returns every assignment to a name in a scope, wherever it stands."""
        return self._bindings.get((scope, name), [])

    def class_around(self, node: ast.AST) -> ast.ClassDef | None:
        return next((parent for parent, _ in self.parents(node) if isinstance(parent, ast.ClassDef)), None)

    def _origins(self, node: ast.expr) -> list[ast.expr]:
        """Returns the expressions that a value may come from, through names and parameters.

        A name that cannot be followed is returned itself.
        """
        found = []
        pending = [node]
        seen = {node}
        while pending:
            current = pending.pop()
            sources = list(self._sources(current)) if len(seen) < _MAX_ORIGINS else []
            if not sources or None in sources:
                found.append(current)
            fresh = [each for each in sources if each is not None and each not in seen][:_MAX_ORIGINS]
            seen.update(fresh)
            pending += fresh
        return found

    def _sources(self, node: ast.expr) -> Iterator[ast.expr | None]:
        """Yields the expressions one step behind a value, with None for one that is unknown."""
        if isinstance(node, ast.IfExp):
            yield from (node.body, node.orelse)
        elif isinstance(node, ast.Call) and callee(node) in _SAME_OBJECT and receiver(node):
            yield receiver(node)
        elif dotted(node):
            for binding in self.bindings(node):
                if isinstance(binding.at, ast.arg):
                    yield from self._arguments_for(binding.at)
                else:
                    yield binding.value

    def _arguments_for(self, parameter: ast.arg) -> list[ast.expr | None]:
        """Returns the arguments that this file's own calls pass for a parameter, with None for an unknown one."""
        function = self.scope(parameter)
        if not isinstance(function, Function):
            return [None]
        if function.name != "__init__" and len(self.functions[function.name]) > 1:
            return [None]
        positional = [each for each in (*function.args.posonlyargs, *function.args.args) if each.arg != "self"]
        place = positional.index(parameter) if parameter in positional else None
        return [argument(call, place, parameter.arg) for call in self.calls_of(function)] or [None]

    def _index_node(self, node: ast.AST) -> None:
        """Records a node if it is an import, a definition or an assignment."""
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
        parent, _ = next(self.parents(target))
        statement = self.statement(target)
        if isinstance(parent, ast.Assign | ast.AnnAssign | ast.NamedExpr):
            binding = Binding(parent, parent.value)
        else:
            at = statement if isinstance(statement, ast.Assign | ast.AugAssign) else target
            binding = Binding(at, _unpacked_value(target, parent, statement))
        name = dotted(target)
        owner = self.class_around(target)
        self._bindings[self.scope(target), name].append(binding)
        if owner and name.startswith("self."):
            self._bindings[owner, name].append(binding)


def _unpacked_value(target: ast.expr, parent: ast.AST, statement: ast.stmt) -> ast.expr | None:
    """Returns a target's value in `a, b = x, y`, or None for any other assignment."""
    if isinstance(statement, ast.Assign) and isinstance(parent, ast.Tuple) and parent in statement.targets:
        values = statement.value.elts if isinstance(statement.value, ast.Tuple) else []
        return values[parent.elts.index(target)] if len(values) == len(parent.elts) else None
    return None
