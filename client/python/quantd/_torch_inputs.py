"""Reads a module's `forward`, to find the layers that always get the same input."""

import ast
import collections
import functools
import inspect
import textwrap
from collections.abc import Callable, Iterator

# What can be asked of a tensor without changing it.
_PROPERTIES = {"shape", "size", "dim", "ndim", "dtype", "device"}
# Their parts are not sure to run exactly once.
_CONDITIONAL = (ast.IfExp, ast.BoolOp, ast.Compare, ast.Lambda)
_REPEATED = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_SIMPLE = (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Expr, ast.Return)


@functools.cache
def sharing_an_input(forward: Callable[..., object], layers: frozenset[str]) -> list[list[str]]:
    """Returns the sets of `layers` that are called as `self.layer(x)` with one variable.

    They are in one block, and called nowhere else. Between them, nothing is done with the variable
    that could change it. A function without source has none.
    """
    try:
        function = ast.parse(textwrap.dedent(inspect.getsource(forward))).body[0]
    except (OSError, TypeError, SyntaxError):
        return []
    if not isinstance(function, ast.FunctionDef) or not function.args.args:
        return []
    owner = function.args.args[0].arg
    called = [_callee(node, owner) for node in ast.walk(function)]
    once = {name for name, count in collections.Counter(called).items() if count == 1} & layers
    blocks = (
        getattr(node, part, None) for node in ast.walk(function) for part in ("body", "orelse")
    )
    groups = (g for block in blocks if isinstance(block, list) for g in _groups(block, owner, once))
    return [group for group in groups if len(group) > 1]


def _callee(node: ast.AST, owner: str) -> str | None:
    match node:
        case ast.Call(func=ast.Attribute(value=ast.Name(id=name), attr=layer)) if name == owner:
            return layer
    return None


def _sure_nodes(node: ast.AST) -> Iterator[ast.AST]:
    if not isinstance(node, _CONDITIONAL + _REPEATED):
        yield node
        for child in ast.iter_child_nodes(node):
            yield from _sure_nodes(child)


def _groups(block: list[ast.stmt], owner: str, layers: set[str | None]) -> Iterator[list[str]]:
    open_groups: dict[str, list[str]] = {}
    for statement in block:
        calls: list[tuple[ast.Name, str]] = []
        for node in _sure_nodes(statement) if isinstance(statement, _SIMPLE) else ():
            match node:
                case ast.Call(args=[ast.Name() as x], keywords=[], func=ast.Attribute(attr=layer)):
                    calls += [(x, layer)] if _callee(node, owner) in layers else []
        harmless: list[ast.AST] = [x for x, _ in calls]
        for node in ast.walk(statement):
            if isinstance(node, ast.Attribute) and node.attr in _PROPERTIES:
                harmless.append(node.value)
            elif isinstance(node, ast.BinOp):
                harmless += [node.left, node.right]
        others = [n for n in ast.walk(statement) if isinstance(n, ast.Name) and n not in harmless]

        used = {name.id for name in others if isinstance(name.ctx, ast.Load)}
        for x, layer in calls:
            if x.id not in used:
                open_groups.setdefault(x.id, []).append(layer)
        for name in others:
            yield open_groups.pop(name.id, [])
    yield from open_groups.values()
