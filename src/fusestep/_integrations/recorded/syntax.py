"""Looks in a function's source for what a rehearsal on only some parameters would hide.

That is a use of a parameter's position or of their number, or a change of a global variable. All branches
count, since one that is not taken now may be at a later step. A false alarm costs only speed.
"""

import ast
import linecache
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, lru_cache
from types import FunctionType
from typing import Any

_COUNTING = frozenset({"enumerate", "len", "range", "index"})
_OF_PARAMETERS = re.compile("param|grad|state|tensor")
# What has the same length in a rehearsal: a shape, the groups, and one parameter's tensors and state.
_ALWAYS_WHOLE = re.compile(
    r"p|param|(\w+\.)?grad|tensor|state|.*(shapes?|size\(\)|dims|param_groups)(\[.*\])?|self\.state\[\w+\]"
)
# With a CUDA build of PyTorch, timm runs its steps on chunks of the lists. That counts tensors, but changes no result.
_ONLY_CHUNKS_LISTS = {("timm.optim._helpers", "_foreach_chunks"), ("timm.optim._helpers", "wrapper")}


def doubt_about(function: FunctionType, names: set[str]) -> str | None:
    """Returns why a function, which uses these names, has to see all parameters, or None."""
    if (function.__globals__.get("__name__"), function.__code__.co_name) in _ONLY_CHUNKS_LISTS:
        return None
    file, line = function.__code__.co_filename, function.__code__.co_firstlineno
    definitions = _definitions_in("".join(linecache.getlines(file, function.__globals__))).get(line)
    if not definitions and names & _COUNTING:
        return f"it may count its parameters, in {function.__name__}, whose source is missing"
    for definition in definitions or ():
        for node, what in _Inspection(definition).findings():
            return f"it {what}, at {file}:{node.lineno}"
    return None


@lru_cache(8)
def _definitions_in(source: str) -> dict[int, list[ast.AST]]:
    """Returns a file's functions, by their first lines."""
    found: dict[int, list[ast.AST]] = {}
    with suppress(SyntaxError):
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.FunctionDef | ast.Lambda):
                first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
                found.setdefault(first, []).append(node)
    return found


class _Inspection:
    """Looks through one function's syntax tree."""

    def __init__(self, definition: ast.AST) -> None:
        self.nodes = list(ast.walk(definition))
        arguments = [node for node in self.nodes if isinstance(node, ast.arg)]
        self.arguments = {x.arg for x in arguments} - {x.arg for x in arguments if not _may_get_tensors(x)}

    @cached_property
    def parents(self) -> dict[ast.AST, ast.AST]:
        return {child: node for node in self.nodes for child in ast.iter_child_nodes(node)}

    def findings(self) -> Iterator[tuple[Any, str]]:
        """Yields each doubtful node, with what it may do."""
        for node in self.nodes:
            if isinstance(node, ast.Global | ast.Nonlocal):
                yield node, "may change a variable outside the optimizer"
            elif self._counts(node):
                yield node, "may go by a parameter's position, or by how many there are"

    def _counts(self, node: ast.AST) -> bool:
        match node:
            case ast.Call(func=ast.Name("enumerate"), args=[items, *_]):
                match getattr(self.parents[node], "target", None):
                    case ast.Tuple([ast.Name(counter), _]) if self._is_harmless_name(counter):
                        return False
                return not _ALWAYS_WHOLE.fullmatch(ast.unparse(items))
            case ast.Call(ast.Name("len"), [items]) | ast.Call(ast.Attribute(items, "__len__")):
                return not self._is_harmless(node, is_length=True) and self._lists_parameters(items)
            case ast.Call(ast.Name("zip"), lists):
                return any(map(_is_counter, lists)) and any(map(self._lists_parameters, lists))
            case ast.Call(func=ast.Attribute(items, "index")):
                return self._lists_parameters(items)
            case ast.Subscript(ast.Subscript(slice=ast.Constant("params")), index):
                return not isinstance(index, ast.Constant)
            case ast.Subscript(ast.Name(name), ast.Slice()):
                return name.endswith(("params", "grads"))
            case ast.Call(ast.Name("sum"), [ast.GeneratorExp(term, [loop, *_]) | ast.ListComp(term, [loop, *_])]):
                return _is_count(term) and self._lists_parameters(loop.iter)
            case ast.AugAssign(ast.Name(name), _, term) | ast.Assign([ast.Name(name)], ast.BinOp(ast.Name(), _, term)):
                is_number = _is_count(term) or isinstance(term, ast.Attribute | ast.Name)
                return is_number and self._is_carried(name, node) and not self._is_harmless_name(name)
        return False

    def _is_harmless_name(self, name: str) -> bool:
        uses = [x for x in self.nodes if isinstance(x, ast.Name) and x.id == name and isinstance(x.ctx, ast.Load)]
        return all(map(self._is_harmless, uses))

    def _is_harmless(self, number: ast.AST, is_length: bool = False) -> bool:
        """Returns whether a position or a length only serves to go through lists, as in `grads[i]`, or is printed."""
        match parent := self.parents[number]:
            case ast.Subscript(ast.Name()) | ast.FormattedValue() | ast.ListComp():
                return True
            case ast.Call(func=ast.Attribute(attr="append")):
                return True
            case ast.Compare(ops=[ast.Gt()], comparators=[ast.Constant(0)]) if not is_length:
                return any(isinstance(x, ast.FormattedValue) for x in ast.walk(self._statement_of(parent)))
            case ast.Compare(comparators=[ast.Constant(0 | 1) | ast.Call(ast.Name("len"))]):
                return is_length  # a shortcut for none, one or all
            case ast.If() | ast.BinOp(ast.List(), ast.Mult()):
                return is_length
            case ast.Call(func=ast.Name("range"), args=[_]):
                counter = getattr(self.parents[parent], "target", None)
                return is_length and isinstance(counter, ast.Name) and self._is_harmless_name(counter.id)
        return False

    def _statement_of(self, node: ast.AST) -> ast.AST:
        while not isinstance(node, ast.stmt) and node in self.parents:
            node = self.parents[node]
        return node

    def _lists_parameters(self, items: ast.AST, followed: frozenset[str] = frozenset()) -> bool:
        """Returns whether a list may have an item for each parameter, by the names in it and in what it is made of."""
        if _ALWAYS_WHOLE.fullmatch(text := ast.unparse(items)):
            return False
        names = {node.id for node in ast.walk(items) if isinstance(node, ast.Name)} - followed
        if _OF_PARAMETERS.search(text) or text in self.arguments:
            return True
        return any(
            self._lists_parameters(source, followed | names) for name in names for source in self._sources_of(name)
        )

    def _sources_of(self, name: str) -> Iterator[ast.AST]:
        """Yields what is assigned or appended to a local variable."""
        for node in self.nodes:
            match node:
                case (
                    ast.Assign([target, *_], value)
                    | ast.AnnAssign(target, _, ast.AST() as value)
                    | ast.For(target, value)
                    | ast.Call(ast.Attribute(target, "append" | "extend"), [value])
                ) if any(getattr(part, "id", None) == name for part in getattr(target, "elts", [target])):
                    yield value

    def _is_carried(self, name: str, update: ast.AST) -> bool:
        """Returns whether a loop over parameters carries a variable from one to the next, as in `lr *= decay`."""
        node = update
        while node in self.parents:
            if isinstance(node := self.parents[node], ast.For) and self._lists_parameters(node.iter):
                stores = [x for x in ast.walk(node) if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)]
                return all(_is_update(self.parents[x], name) for x in stores if x.id == name)
        return False


def _may_get_tensors(argument: ast.arg) -> bool:
    return argument.annotation is None or bool(re.search("Tensor|Param", ast.unparse(argument.annotation)))


def _is_counter(items: ast.AST) -> bool:
    return isinstance(items, ast.Call) and ast.unparse(items.func).endswith(("range", "count", "cycle", "linspace"))


def _is_count(term: ast.AST) -> bool:
    return isinstance(term, ast.Constant) or ast.unparse(term).endswith(".numel()")


def _is_update(statement: ast.AST, name: str) -> bool:
    """Returns whether a statement gives a variable a value that is made of its old one."""
    match statement:
        case ast.Assign(value=ast.BinOp(ast.Name(left))):
            return left == name
    return isinstance(statement, ast.AugAssign)
