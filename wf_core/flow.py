"""The builder: write a workflow as a Python function, and get an ordinary `Workflow`.

The function runs once, when it is decorated. Calling a `@node` function in it adds a step and gives
a placeholder for the result. The blocks here replace `for`, `if` and `while`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Any, Literal

from wf_core.authoring.blocks import checked_block
from wf_core.authoring.draft import Draft, End, build, current_draft
from wf_core.authoring.placeholders import (
    Block,
    Bundle,
    Condition,
    Source,
    Value,
    binding_of,
    check_of,
    hint_of,
    mistake,
)
from wf_core.models.workflow import Workflow
from wf_core.values import Json, schemas
from wf_core.values.annotations import union_of
from wf_core.values.hints import Hint
from wf_core.values.paths import format_path

__all__ = [
    "ask",
    "assign",
    "branch",
    "exists",
    "foreach",
    "otherwise",
    "outcome",
    "parallel",
    "repeat",
    "variable",
    "wait",
    "when",
    "workflow",
]


def workflow(function: Callable[..., Any]) -> Workflow:
    """Build a workflow from a function.

    Its parameters are the input, and the dict that it returns is the output.
    """
    return build(function)


class Each(Bundle):
    """A loop. Inside it, read `item` and `index`; after it, `results` and `failures`."""

    _remedy = "this is the loop itself. Pass its .item, or after it its .results."

    def __init__(
        self, draft: Draft, block: Block, over: Source, field: Source, collects: bool
    ) -> None:
        self._draft, self._block, self._field, self._collects = draft, block, field, collects
        self._kept: list[Any] = []
        blocks, context = (*draft.blocks, block), ("context", "foreach", block.loop_id or "")
        element = over.member(schemas.EVERY)
        self.item: Any = Value(replace(element, parts=(*context, "item"), blocks=blocks))
        self.index: Any = Value(Source((*context, "index"), blocks, draft.fallbacks, hints=[int]))

    def keep(self, value: object) -> None:
        """Add a value to `results`. They come in item order, and a failed item adds none."""
        if not self._block.visible:
            raise mistake("keep() belongs inside its loop's block. Indent it.")
        self._draft.assign("keep", f"{self._field.path}.results", [value])
        self._kept.append(hint_of(value))

    @property
    def results(self) -> Any:
        results = self._after("results", union_of(self._kept))
        if not self._kept:
            raise mistake("this loop keeps no results. Call its keep(…) inside its block.")
        return results

    @property
    def failures(self) -> Any:
        if not self._collects:
            raise mistake('this loop collects no failures. Give it on_error="collect".')
        return self._after("failures", dict)

    def _after(self, name: str, element: Any) -> Value:
        if self._block.visible:
            raise mistake(f"a loop's {name} are known only after its block. Read them there.")
        parts = (*self._field.parts, name)
        return Value(
            replace(self._field, parts=parts, schema={"type": "array"}, hints=[list[element]])
        )


@checked_block
def foreach(
    over: Any,
    *,
    max_active: int | None = None,
    on_error: Literal["fail", "skip", "collect"] = "fail",
    key: str | None = None,
    max_outstanding: int | None = None,
    max_failures: int | None = None,
    max_failure_ratio: float | None = None,
    name: str = "each",
) -> Iterator[Each]:
    """Run the block for each item: one by one, or `max_active` at a time.

    A question in a concurrent loop stops only its own item.
    """
    draft = current_draft()
    source = (over if isinstance(over, Value) else variable(over))._source
    if not schemas.allows(source.schema, source.pointer, "array"):
        raise mistake(f"{source.parts[-1]} is not a list, so it cannot be looped over.")
    empty: Json = {"results": [], "failures": []}
    lists = {
        "results": {"type": "array", "reducer": "wf.std.append"},
        "failures": {"type": "array"},
    }
    loop_id = draft.name(name)
    field = draft.declare(loop_id, {"type": "object", "properties": lists, "default": empty})
    if any(block.kind == "repeat" for block in draft.blocks):
        draft.assign(f"reset_{loop_id}", field.path, empty)
    step: Json = {"id": loop_id, "type": "foreach", "over": source.path, "as": "item", "key": key}
    step["item_error"] = {
        "action": on_error,
        "collect_to": f"{field.path}.failures" if on_error == "collect" else None,
        "max_failures": max_failures,
        "max_failure_ratio": max_failure_ratio,
    }
    if max_active is not None:
        outstanding = max(max_active, 1000) if max_outstanding is None else max_outstanding
        window = {"max_active": max_active, "max_outstanding": outstanding, "interrupt": "park"}
        step |= {"mode": "concurrent", "concurrent": window}
    elif max_outstanding is not None:
        raise mistake("max_outstanding is for a concurrent loop. Give it max_active too.")
    draft.add(step, ["loop"])
    block = Block("foreach", loop_id, concurrent=max_active is not None)
    each = Each(draft, block, source, field, on_error == "collect")
    with draft.inside(block):
        yield each
    draft.lead_to(loop_id)
    draft.ends = [(loop_id, "done")] + [(loop_id, "completed_with_errors")] * (on_error != "fail")


@checked_block
def when(test: Any) -> Iterator[None]:
    """Run the block if a comparison holds, or a value is true."""
    draft = current_draft()
    step_id = draft.name("when")
    draft.add({"id": step_id, "type": "condition", "check": check_of(test)}, ["true"])
    with draft.inside(Block("when")):
        yield
    draft.ends.append((step_id, "false"))
    draft.last_when = step_id


@checked_block
def otherwise() -> Iterator[None]:
    """Run the block if the `when` just before it did not."""
    draft = current_draft()
    if draft.last_when is None:
        raise mistake("otherwise() must come straight after a `with flow.when(…):` block.")
    *taken, skipped = draft.ends
    draft.ends = [skipped]
    with draft.inside(Block("when")):
        yield
    draft.ends += taken
    draft.last_when = None


def exists(value: Any) -> Any:
    """A test of whether a field is there. In an input or an answer, its default does not count."""
    return Condition({"op": "exists", "path": _source(value).path})


def outcome(result: Any) -> Any:
    """The outcome that came with the result of a handler that declares several."""
    found = _source(result).outcome
    if found is None:
        raise mistake("this is not the result of a handler with @node(outcomes=[…]).")
    return found


class Repeat:
    """A cycle. It needs at least one `exit_when`."""

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._depth = len(draft.blocks)
        self._exits: list[End] = []

    def exit_when(self, test: Any) -> None:
        if {block.kind for block in self._draft.blocks[self._depth :]} - {"when"} != {"repeat"}:
            raise mistake(
                "exit_when() belongs in its repeat block, outside inner loops and branches."
            )
        step_id = self._draft.name("exit_when")
        self._draft.add({"id": step_id, "type": "condition", "check": check_of(test)}, ["false"])
        self._exits.append((step_id, "true"))


@checked_block
def repeat() -> Iterator[Repeat]:
    """Run the block again and again, until an `exit_when` in it holds."""
    draft = current_draft()
    draft.add({"id": (step_id := draft.name("repeat")), "type": "join"})
    cycle = Repeat(draft)
    with draft.inside(Block("repeat")):
        yield cycle
    if not cycle._exits:
        raise mistake("this repeat block never ends. Call exit_when(…) inside it.")
    draft.lead_to(step_id)
    draft.ends = cycle._exits


@dataclass(eq=False)
class _Parallel(Block):
    fork: str = ""
    gather: str = ""
    branches: tuple[Block, ...] = ()


@checked_block
def parallel() -> Iterator[None]:
    """Run the `branch` blocks inside it at once. After it, the results of all can be read."""
    draft = current_draft()
    block = _Parallel("parallel", fork=draft.name("fork"), gather=draft.name("gather"))
    draft.add(fork := {"id": block.fork, "type": "fork", "branches": []}, [])
    with draft.inside(block):
        yield
    fork["branches"] = [str(number + 1) for number in range(len(block.branches))]
    draft.add({"id": block.gather, "type": "gather", "slots": fork["branches"]})
    for inner in block.branches:
        inner.visible = True


@checked_block
def branch() -> Iterator[None]:
    draft = current_draft()
    if not draft.blocks or not isinstance(outer := draft.blocks[-1], _Parallel):
        raise mistake("branch() belongs directly inside `with flow.parallel():`.")
    outer.branches += (Block("branch"),)
    draft.ends = [(outer.fork, name := str(len(outer.branches)))]
    with draft.inside(outer.branches[-1]):
        yield
    draft.lead_to(outer.gather, slot=name)


@dataclass(frozen=True, eq=False)
class Reply(Bundle):
    """Placeholders for the parts of an answer."""

    _remedy = "this is the whole reply. Pass its .payload, or its .outcome."

    payload: Any
    outcome: Any
    answered_by: Any
    answered_at: Any


def ask(
    kind: str,
    request: Any = None,
    *,
    answer: Any = dict,
    outcomes: Sequence[str] = ("submitted",),
    assignees: Sequence[str] = (),
) -> Reply:
    """Ask a person. They are shown `request`, and fill in a form made from the type `answer`."""
    draft, hint = current_draft(), Hint(answer, f'the answer to "{kind}"')
    if not hint.is_object:
        raise mistake("an answer is an object. Give answer= a model or a dataclass.")
    if isinstance(request, Mapping):
        given = [binding_of(format_path([name]), value) for name, value in request.items()]
    else:
        given = [] if request is None else [binding_of(".", request)]
    field = draft.declare(step_id := draft.name(kind))
    step: Json = {"id": step_id, "type": "interrupt", "kind": kind, "request": given}
    step |= {"resume": [{"source": ".", "target": field.path}], "resume_schema": hint.schema}
    draft.add({**step, "outcomes": outcomes, "assignees": assignees}, outcomes)
    noted = draft.remember(step_id, "prior_outcome", "answered_by", "answered_at")
    draft.answers[step_id] = hint
    payload = Value(replace(field, schema=hint.schema, hints=[answer]))
    return Reply(payload, noted.prior_outcome, noted.answered_by, noted.answered_at)


def wait(seconds: float | timedelta | None = None, *, until: Any = None) -> None:
    """Block this item for a fixed time, or until a time: a result, an input or a fixed one."""
    if isinstance(until, datetime):
        until = variable(until)
    draft, path = current_draft(), None if until is None else _source(until).path
    if isinstance(seconds, Value):
        raise mistake("seconds must be a fixed number. Have a handler give a time, for until=.")
    draft.add({"id": draft.name("wait"), "type": "wait", "seconds": seconds, "until": path})


def variable(initial: object) -> Any:
    """A value that blocks further on may `assign` to."""
    draft = current_draft()
    field = draft.declare(draft.name("variable"))
    draft.assign(f"set_{field.parts[-1]}", field.path, initial)
    field.hints.append(hint_of(initial))
    return Value(field)


def assign(target: Any, value: object) -> None:
    """Replace an earlier result or variable, as `=` would."""
    draft, source = current_draft(), _source(target)
    if source.parts[0] != "state":
        raise mistake("a loop's item cannot be changed. Copy it with flow.variable() first.")
    if any(block.concurrent and block not in source.blocks for block in draft.blocks):
        raise mistake("concurrent items cannot assign to one value. Use the loop's keep().")
    draft.assign(f"set_{source.parts[1]}", source.path, value)
    source.hints.append(hint_of(value))


def _source(value: object) -> Source:
    if not isinstance(value, Value):
        raise mistake(f"this needs a result or an input of the workflow, not {value!r}.")
    return value._source
