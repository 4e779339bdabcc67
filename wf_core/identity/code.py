"""Reads one function's code: which names it reads and changes, and a digest of what it does.

It reads the syntax tree, which is the same in every version of Python, as bytecode is not. The
source is used only if it compiles to the very code that is running. Otherwise, as for a function
that was typed at a prompt, the bytecode gives a rougher reading.
"""

from __future__ import annotations

import ast
import dis
import functools
import inspect
import linecache
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from types import CodeType
from typing import Any, Final

from wf_core.identity.forms import digest_of_form

# An attribute's name, or a key in a tuple of one, or `ANY_KEY` for a key that is worked out.
PathStep = str | tuple[Any, ...]
ANY_KEY: Final[PathStep] = ()
# A variable's name and the steps from it: `self.limits["a"]` is `("self", "limits", ("a",))`.
Path = tuple[Any, ...]

_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_STORES: Final = ("STORE_ATTR", "STORE_SUBSCR", "DELETE_ATTR", "DELETE_SUBSCR")
_NO_PART_OF_DIGEST: Final = ("annotation", "returns", "type_comment", "kind", "ctx")


@dataclass
class Reading:
    """What a function does with names, in its own code and in the functions that it defines."""

    digest: str
    # The names that it looks up in its module.
    globals: frozenset[str]
    has_source: bool
    reads: list[Path] = field(default_factory=list)
    writes: list[Path] = field(default_factory=list)
    # Each function that it calls, and the arguments that are paths, by their position or name.
    calls: list[tuple[Path, dict[int | str, Path]]] = field(default_factory=list)
    # The parameters and other local names that it gives a new value.
    rebound: set[str] = field(default_factory=set)
    # The names that it imports: each one's module, with leading dots, and the steps from that.
    imports: dict[str, tuple[str, Path]] = field(default_factory=dict)
    attributes: set[str] = field(default_factory=set)


def keep_source(function: Callable[..., Any]) -> None:
    """Read a function's file now, as a deploy may replace it before the first call."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is not None:
        linecache.getlines(code.co_filename)


def reading_of(code: CodeType) -> Reading:
    # Python takes the code of two files for equal if only their names differ.
    return _reading_of(code, code.co_filename)


@functools.lru_cache(maxsize=4096)
def _reading_of(code: CodeType, file: str) -> Reading:
    steps = list(instructions_in(code))
    names = frozenset(step.argval for step in steps if step.opname.endswith("_GLOBAL"))
    definition = _definition_of(code, file)
    if definition is None:
        linecache.checkcache(file)
        definition = _definition_of(code, file)
    if definition is None:
        return _rough_reading(code, steps, names)
    reading = Reading(digest_of_form(_form_of([definition.args, definition.body])), names, True)
    _Reader(reading, code, definition)
    return reading


def digest_of_bytecode(code: CodeType) -> str:
    """Unlike a reading's digest, this differs between versions of Python."""
    return digest_of_form([(c.co_code, c.co_names, constants_of(c)) for c in codes_in(code)])


def codes_in(code: CodeType) -> Iterator[CodeType]:
    """This code, and that of the functions which it defines."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


def instructions_in(code: CodeType) -> Iterator[dis.Instruction]:
    for each in codes_in(code):
        yield from (step for step in dis.get_instructions(each) if step.opname != "EXTENDED_ARG")


def _definition_of(code: CodeType, file: str) -> _Definition | None:
    codes, definitions = _parsed("".join(linecache.getlines(file)))
    found = definitions.get((code.co_name, code.co_firstlineno), []) if code in codes else []
    if len(found) <= 1:
        return found[0] if found else None
    # Several lambdas are on this line. The code's is the innermost that holds all its positions.
    spans = [
        ((line, column or 0), (last or line, end or 0))
        for line, last, column, end in code.co_positions()
        if line and (line, column) != (last, end)
    ]
    holders = (
        each
        for each in reversed(found)
        if isinstance(each, ast.Lambda) and spans and all(_holds(each.body, *s) for s in spans)
    )
    return next(holders, None)


def _holds(node: ast.expr, start: tuple[int, int], end: tuple[int, int]) -> bool:
    last = node.end_lineno or 0, node.end_col_offset or 0
    return (node.lineno, node.col_offset) <= start and end <= last


@functools.lru_cache(maxsize=32)
def _parsed(source: str) -> tuple[set[CodeType], dict[tuple[str, int], list[_Definition]]]:
    """A file's code, and its functions by their name and first line, outer ones first."""
    try:
        with warnings.catch_warnings(action="ignore"):  # Its import has given them already.
            tree = ast.parse(source)
            flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
            module = compile(tree, "", "exec", flags, dont_inherit=True)
    except (SyntaxError, ValueError, RecursionError):
        return set(), {}
    definitions: dict[tuple[str, int], list[_Definition]] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Lambda):
            definitions.setdefault(("<lambda>", node.lineno), []).append(node)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            first = min(each.lineno for each in (node, *node.decorator_list))
            definitions.setdefault((node.name, first), []).append(node)
    return set(codes_in(module)), definitions


def _form_of(node: object) -> object:
    """Without positions and hints. An empty field is left out, as a newer Python may add one."""
    if isinstance(node, list):
        return list(map(_form_of, node))
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if not isinstance(node, ast.AST):
        return node
    fields = {name: value for name, value in ast.iter_fields(node) if value not in (None, [])}
    if isinstance(node, ast.JoinedStr):  # Some versions put empty texts between its parts.
        fields = {"values": [part for part in node.values if getattr(part, "value", None) != ""]}
    kept = sorted(fields.keys() - _NO_PART_OF_DIGEST)
    return type(node).__name__, [(name, _form_of(fields[name])) for name in kept]


class _Reader(ast.NodeVisitor):
    """Fills in a reading from a function's syntax tree."""

    def __init__(self, reading: Reading, code: CodeType, definition: _Definition) -> None:
        self._reading = reading
        self._outer_names = reading.globals | set(code.co_freevars)
        self._parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        owners = code.co_qualname.replace(".<locals>", "<").split(".")[:-1]
        self._class = next((name for name in reversed(owners) if "<" not in name), "")
        nodes = list(ast.walk(definition))
        self._declared = {
            name for n in nodes if isinstance(n, ast.Global | ast.Nonlocal) for name in n.names
        }
        self._times_bound = Counter(n.arg for n in nodes if isinstance(n, ast.arg))
        self._times_bound.update(
            n.id for n in nodes if isinstance(n, ast.Name) and not isinstance(n.ctx, ast.Load)
        )
        # A local name that is given a path once, as in `stats = self.stats`, stands for that path.
        self._aliases: dict[str, Path] = {}
        for node in definition.body if isinstance(definition.body, list) else [definition.body]:
            self.visit(node)
        reading.reads = list(dict.fromkeys(reading.reads))

    def _path_of(self, node: ast.AST) -> Path | None:
        match node:
            case ast.Name(id=name):
                return self._aliases.get(name, (name,))
            case ast.Attribute(value=inner, attr=name):
                is_private = name.startswith("__") and not name.endswith("__") and self._class
                step: PathStep = f"_{self._class.lstrip('_')}{name}" if is_private else name
            case ast.Subscript(value=inner, slice=key):
                step = (key.value,) if isinstance(key, ast.Constant) else ANY_KEY
            case ast.Call(func=ast.Name(id="type"), args=[inner]):
                step = "__class__"
            case ast.Call(func=ast.Name(id="super")):
                return self._parameters[:1] or None
            case _:
                return None
        path = self._path_of(inner)
        return None if path is None else (*path, step)

    def _take(self, node: ast.AST) -> Path | None:
        """The path that a node is, if it is one. All else in it is visited."""
        path = self._path_of(node)
        if path is None:
            self.visit(node)
            return None
        while isinstance(node, ast.Attribute | ast.Subscript):
            if isinstance(node, ast.Subscript):
                self.visit(node.slice)
            else:
                self._reading.attributes.add(node.attr)
            node = node.value
        return path

    def visit_Name(self, node: ast.Name) -> None:
        if isinstance(node.ctx, ast.Load):
            self._reading.reads.append(self._aliases.get(node.id, (node.id,)))
        elif node.id in self._declared:
            self._reading.writes.append((node.id,))
        else:
            self._reading.rebound.add(node.id)

    def visit_Attribute(self, node: ast.Attribute | ast.Subscript) -> None:
        if self._path_of(node) is None:
            self._reading.attributes.add(getattr(node, "attr", ""))
            self.generic_visit(node)
        elif (path := self._take(node)) is not None:
            is_read = isinstance(node.ctx, ast.Load)
            (self._reading.reads if is_read else self._reading.writes).append(path)

    def visit_Subscript(self, node: ast.Subscript) -> None:
        self.visit_Attribute(node)

    def visit_Assign(self, node: ast.Assign | ast.AnnAssign) -> None:
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        if node.value is None:
            return
        match targets:
            case [ast.Name(id=name)] if self._may_be_alias(name):
                if (path := self._take(node.value)) is not None:
                    self._aliases[name] = path
            case _:
                for each in (node.value, *targets):
                    self.visit(each)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> None:
        self.visit_Assign(node)

    def _may_be_alias(self, name: str) -> bool:
        is_local = name not in self._outer_names and name not in self._declared
        return is_local and self._times_bound[name] == 1 and (name,) not in self._reading.reads

    def visit_Call(self, node: ast.Call) -> None:
        function, arguments, by_position = self._take(node.func), {}, True
        given = [*enumerate(node.args), *((each.arg, each.value) for each in node.keywords)]
        for slot, argument in given:
            by_position &= not isinstance(argument, ast.Starred)
            if function is None or slot is None or (isinstance(slot, int) and not by_position):
                self.visit(argument)
            elif (path := self._take(argument)) is not None:
                arguments[slot] = path
        if function is not None:
            self._reading.calls.append((function, arguments))
        if function in (("locals",), ("vars",)) and not node.args:
            names = [*self._parameters, *sorted(self._outer_names)]
            self._reading.reads += [*((name,) for name in names), *self._aliases.values()]

    def visit_Import(self, node: ast.Import) -> None:
        for alias in node.names:
            name = alias.asname or alias.name.partition(".")[0]
            self._reading.imports[name] = alias.name if alias.asname else name, ()

    def visit_ImportFrom(self, node: ast.ImportFrom) -> None:
        for alias in node.names:
            module = "." * node.level + (node.module or "")
            self._reading.imports[alias.asname or alias.name] = module, (alias.name,)


def _rough_reading(code: CodeType, steps: list[dis.Instruction], names: frozenset[str]) -> Reading:
    """A path is a variable and the attributes that are loaded straight after it."""
    reading = Reading(digest_of_bytecode(code), names, has_source=False)
    # An assignment such as `counts[key] += 1` starts in the same column as its variable.
    stores = {_start_of(step): step for step in steps if step.opname in _STORES}
    path: Path = ()
    store = None
    for step, following in pairwise(steps):
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            reading.attributes.add(step.argval)
            if path:
                path = (*path, step.argval)
                continue
        if path and store is not None:
            reading.writes.append((*path, store.argval or ANY_KEY))
        elif path:
            reading.reads.append(path)
        path = ()
        if step.opname in ("STORE_DEREF", "STORE_GLOBAL"):
            reading.writes.append((step.argval,))
        elif step.opname in ("LOAD_GLOBAL", "LOAD_DEREF") or "LOAD_FAST" in step.opname:
            # From Python 3.13 on, one instruction may load two variables.
            *earlier, name = step.argval if isinstance(step.argval, tuple) else [step.argval]
            reading.reads += [(each,) for each in earlier]
            path = (name,)
            store = following if following.opname == "STORE_ATTR" else stores.get(_start_of(step))
    return reading


def _start_of(step: dis.Instruction) -> object:
    return step.positions and (step.positions.lineno, step.positions.col_offset)


def constants_of(code: CodeType) -> list[object]:
    """A set's order differs from one process to the next, so its members are sorted."""
    constants = (each for each in code.co_consts if not isinstance(each, CodeType))
    return [sorted(map(ascii, c)) if isinstance(c, frozenset) else ascii(c) for c in constants]
