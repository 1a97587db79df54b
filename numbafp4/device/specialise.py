"""Compile-time records for Numba: what templates are to C++.

A kernel's first parameter, like the `self` of a `@device` method, is a frozen dataclass. Before Numba sees
the function, every *static* expression in it is replaced by its value, and branches not taken are dropped.
The source stays plain Python, so the simulator, the instruction models and mypy take it as it is.

An expression is static if it is made of these alone:

- the record, literals, and constants of the module;
- local names that are assigned once, from a static expression of the record;
- calls of `min`, `max`, `abs` and `len`, of cached functions, and of records' and integers' ordinary methods.
"""

import ast
import copy
import functools
import inspect
import linecache
import re
import textwrap
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from types import MethodType, ModuleType
from typing import Any

import numpy as np
from numba.extending import overload

from numbafp4.compat import Function, uninterrupted
from numbafp4.device.intrinsics import allocate_registers, item_at, request_unrolling

_PURE_BUILTINS = {"min": min, "max": max, "abs": abs, "len": len}
_STATIC_NODES = (ast.Name, ast.Constant, ast.Attribute, ast.Subscript, ast.Slice, ast.Tuple, ast.Call)
_STATIC_NODES += (ast.UnaryOp, ast.BinOp, ast.BoolOp, ast.Compare, ast.IfExp)  # type: ignore[assignment]
_STATIC_NODES += (ast.JoinedStr, ast.FormattedValue)  # type: ignore[assignment]


def device(method: Function) -> Function:
    """Mark a record's method as device code. Its other methods and its properties run at compile time."""
    # Read now, since a file that is edited later no longer holds the code that this process imported.
    linecache.checkcache(filename := method.__code__.co_filename)
    vars(method)["source_file"] = linecache.getlines(filename, method.__globals__)
    return method


def inline(function: Function) -> Function:
    """Make a plain function callable from CPU loops and GPU kernels, which always inline it."""
    return _compiled_as(device(function), lambda: specialise(function))


def unrolled(*bounds: int) -> range:
    """Count through static bounds in a loop that leaves no trace in the machine code.

    A `for` statement is unrolled by LLVM, so Numba compiles its body once; it cannot use `continue`.
    In `tuple(... for i in unrolled(n))` the item is written out `n` times, and `i` is static.
    `tuple(x for i in unrolled(n) for x in f(i))` joins the tuples that `f` returns.
    """
    return range(*bounds)


def registers(count: int, dtype: Any) -> Any:
    """Allocate a static number of items, which stay in registers if only unrolled loops index them.

    They last until the function that allocates them returns. In Python they start as NaN or as noise.
    """
    if issubclass(dtype, np.floating):
        return np.full(count, np.nan, dtype)
    return np.full(count, 0x5A5A5A5A, np.uint64 if dtype is np.uint64 else np.int64)


@functools.cache
def specialise(function: Callable[..., Any], record: Any = None) -> Callable[..., Any]:
    """Return `function` as Numba should see it. Its first parameter is fixed to `record`, if there is one."""
    return _fold(function, record)[0]


def compiled(method: Callable[..., Any]) -> Callable[..., Any]:
    """Return a record's `@device` method as a function, for compiled code that has no record of its own."""
    assert isinstance(method, MethodType)
    return _compiled_method(method.__func__, method.__self__)


@functools.cache
def _source(function: Callable[..., Any]) -> str:
    """Return the definition after enough blank lines that errors name its real ones."""
    code = function.__code__
    lines = vars(function).get("source_file") or linecache.getlines(code.co_filename)
    if not lines:
        raise ValueError(f"{function.__qualname__} must be defined in a file or a notebook, to be compiled")
    above = code.co_firstlineno - 1
    return "\n" * above + textwrap.dedent("".join(inspect.getblock(lines[above:])))


def _fold(function: Callable[..., Any], record: Any) -> tuple[Callable[..., Any], Hashable]:
    """Return the folded function, and a key that is equal only for those that do the same."""
    # On Python 3.11.7, a parse fails if a collection in its midst lets another one start (CPython gh-106905).
    with uninterrupted():
        code, module = function.__code__, ast.parse(_source(function))
    definition: Any = module.body[0]
    definition.decorator_list, definition.returns = [], None
    for parameter in definition.args.args:
        parameter.annotation = None
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    scope = {**_PURE_BUILTINS, **function.__globals__, **{name: cell.cell_contents for name, cell in cells}}
    fixed = {} if record is None else {definition.args.args.pop(0).arg: record}
    folder = _Folder(definition, scope, fixed)
    exec(compile(ast.fix_missing_locations(folder.visit(module)), code.co_filename, "exec"), scope)
    folded = scope[definition.name]
    # Code tells 1 from 1.0, but equality would not in a tuple. The scope keeps these ids from being reused.
    return folded, (function, folded.__code__, *map(id, folder.objects))


_shared_methods: dict[Hashable, Callable[..., Any]] = {}


@functools.cache
def _compiled_method(function: Callable[..., Any], record: Any) -> Callable[..., Any]:
    """Records that differ only in what a method never reads share its compiled code."""
    folded, key = _fold(function, record)
    if key not in _shared_methods:
        _shared_methods[key] = _compiled_as(folded, lambda: folded)
    return _shared_methods[key]


def _compiled_as(function: Function, folded: Callable[[], Any]) -> Function:
    # LLVM does the inlining. Numba's own `inline="always"` doubles the time to compile.
    options = {"forceinline": True, "error_model": "numpy"}
    overload(function, jit_options=options, strict=False)(lambda *_, **__: folded())
    return function


def _runs_on_device(value: Any) -> bool:
    return hasattr(value, "source_file")


class _Folder(ast.NodeTransformer):
    def __init__(self, definition: ast.FunctionDef, scope: dict[str, Any], fixed: dict[str, Any]) -> None:
        self.scope, self.fixed = scope, fixed
        self.objects: list[Any] = []  # the static values that no literal spells
        self.counters: list[str] = []  # of the unrolled loops around the node in hand
        names = [node for node in ast.walk(definition) if isinstance(node, ast.Name)]
        self.assignments = Counter(name.id for name in names if isinstance(name.ctx, ast.Store))
        self.assignments.update(2 * [node.arg for node in ast.walk(definition) if isinstance(node, ast.arg)])

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Constant):
            return node
        if isinstance(node, ast.expr) and not isinstance(node, ast.Slice) and self.is_static(node):
            return ast.copy_location(self.quoted(self.evaluate(node)), node)
        return super().visit(node)

    def is_static(self, node: ast.expr) -> bool:
        if not isinstance(node, _STATIC_NODES) or isinstance(getattr(node, "ctx", None), ast.Store):
            return False
        if isinstance(node, ast.Name):
            is_global = node.id in self.scope and node.id not in self.assignments
            return node.id in self.fixed or (is_global and not isinstance(self.scope[node.id], ModuleType))
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            module = self.scope.get(node.value.id)
            if isinstance(module, ModuleType) and module.__name__.startswith("numbafp4"):
                return node.value.id not in self.assignments
        parts = [part.value if isinstance(part, ast.keyword) else part for part in ast.iter_child_nodes(node)]
        if not all(self.is_static(part) for part in parts if isinstance(part, ast.expr)):
            return False
        return not isinstance(node, ast.Call) or self.runs_at_compile_time(self.evaluate(node.func))

    def runs_at_compile_time(self, callee: Any) -> bool:
        if isinstance(callee, MethodType):
            return not _runs_on_device(callee)
        is_integers_method = isinstance(getattr(callee, "__self__", None), int)
        return is_integers_method or hasattr(callee, "cache_info") or callee in _PURE_BUILTINS.values()

    def evaluate(self, node: ast.expr) -> Any:
        return eval(compile(ast.Expression(node), "<static>", "eval"), self.scope, self.fixed)

    def quoted(self, value: Any) -> ast.expr:
        if value is None or type(value) in (bool, int, float, str):
            return ast.Constant(value)
        label = re.sub(r"\W", "", getattr(value, "__name__", "static"))  # for Numba's error messages
        name = f"{label}_{len(self.objects)}_"
        value = compiled(value) if isinstance(value, MethodType) else value
        self.scope[name] = allocate_registers if value is registers else value
        self.objects.append(self.scope[name])
        return ast.Name(name, ast.Load())

    def truth(self, test: ast.expr) -> tuple[bool | None, ast.expr]:
        """Fold a condition, and say which way it goes if that is known."""
        if self.is_static(test):
            return bool(self.evaluate(test)), self.visit(test)
        if isinstance(test, ast.BoolOp):  # only the truth of its static operands matters, not their values
            test.values = [self.as_flag(value) for value in test.values]
        test = self.visit(test)
        return (bool(test.value) if isinstance(test, ast.Constant) else None), test

    def as_flag(self, node: ast.expr) -> ast.expr:
        return (
            ast.copy_location(ast.Constant(bool(self.evaluate(node))), node) if self.is_static(node) else node
        )

    def statements(self, body: list[ast.stmt]) -> list[ast.stmt]:
        """Fold a block. What follows a `return` is dropped, since it may not even make sense."""
        folded: list[ast.stmt] = []
        for statement in body:
            result = self.visit(statement)
            folded += result if isinstance(result, list) else [result]
            if isinstance(folded[-1], ast.Return):
                break
        return folded

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.FunctionDef:
        node.body = self.statements(node.body)
        return node

    def visit_Assign(self, node: ast.Assign) -> Any:
        match node:
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
                pairs = [pair for pair in zip(targets, values, strict=True) if not self.binds(*pair)]
                targets[:], values[:] = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
                return self.generic_visit(node) if pairs else ast.Pass()
            case ast.Assign([target], value) if self.binds(target, value):
                return ast.Pass()
        return self.generic_visit(node)

    def binds(self, target: ast.expr, value: ast.expr) -> bool:
        """Make an assignment now if it gives static names, and say whether it did."""
        names = getattr(target, "elts", [target])
        are_new = all(isinstance(name, ast.Name) and self.assignments[name.id] == 1 for name in names)
        uses_record = any(getattr(part, "id", None) in self.fixed for part in ast.walk(value))
        if not (are_new and uses_record and self.is_static(value)):
            return False
        module = ast.Module([ast.copy_location(ast.Assign([target], value), target)], [])
        exec(compile(module, "<static>", "exec"), self.scope, self.fixed)
        return True

    def visit_If(self, node: ast.If) -> Any:
        taken, node.test = self.truth(node.test)
        if taken is not None:
            return self.statements(node.body if taken else node.orelse) or ast.Pass()
        node.body, node.orelse = self.statements(node.body), self.statements(node.orelse)
        return node

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        taken, node.test = self.truth(node.test)
        if taken is not None:
            return self.visit(node.body if taken else node.orelse)
        node.body, node.orelse = self.visit(node.body), self.visit(node.orelse)
        return node

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        kept = []
        for value in node.values:
            truth, folded = self.truth(value)
            decides = truth == isinstance(node.op, ast.Or)
            if truth is None or decides or value is node.values[-1]:
                kept.append(folded)
            if decides:
                break
        return ast.BoolOp(node.op, kept) if len(kept) > 1 else kept[0]

    def visit_For(self, node: ast.For) -> ast.For:
        is_unrolled = self.is_unrolled(node.iter)
        self.counters.append(ast.unparse(node.target) if is_unrolled else "")
        self.generic_visit(node)
        self.counters.pop()
        if is_unrolled and isinstance(node.iter, ast.Call):
            node.iter.func = ast.Name("range", ast.Load())
            node.body.append(ast.Expr(ast.Call(self.quoted(request_unrolling), [], [])))
        return node

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        self.generic_visit(node)
        is_counted = any(getattr(part, "id", None) in self.counters for part in ast.walk(node.slice))
        if is_counted and isinstance(node.ctx, ast.Load) and not isinstance(node.slice, ast.Slice):
            return ast.copy_location(ast.Call(self.quoted(item_at), [node.value, node.slice], []), node)
        return node

    def is_unrolled(self, node: ast.expr) -> bool:
        return isinstance(node, ast.Call) and self.scope.get(getattr(node.func, "id", "")) is unrolled

    def visit_Call(self, node: ast.Call) -> Any:
        match node:
            case ast.Call(func=ast.Name(id="tuple"), args=[ast.GeneratorExp(elt=item, generators=loops)]):
                return ast.copy_location(self.tuple_of(item, loops), node)
        return self.generic_visit(node)

    def tuple_of(self, item: ast.expr, loops: list[ast.comprehension]) -> ast.expr:
        *outer, last = loops
        if self.is_unrolled(last.iter) or last.ifs or ast.unparse(item) != ast.unparse(last.target):
            return ast.Tuple(list(self.written_out(item, loops)), ast.Load())
        joined, *others = list(self.written_out(last.iter, outer)) or [ast.Tuple([], ast.Load())]
        for other in others:
            joined = ast.BinOp(joined, ast.Add(), other)
        return joined

    def written_out(self, item: ast.expr, loops: list[ast.comprehension]) -> Iterator[ast.expr]:
        """Yield the folded items of a generator, every loop of which is `unrolled`."""
        if not loops:
            yield self.visit(copy.deepcopy(item))
            return
        loop: Any = loops[0]
        if not self.is_unrolled(loop.iter) or loop.ifs or not all(map(self.is_static, loop.iter.args)):
            raise ValueError(f"line {item.lineno}: a tuple's loops must be over `unrolled` static bounds")
        outer = self.fixed
        for index in self.evaluate(loop.iter):
            self.fixed = {**outer, loop.target.id: index}
            yield from self.written_out(item, loops[1:])
        self.fixed = outer
