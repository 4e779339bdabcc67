"""A document's steps, compiled and linked to one another."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from wf_core.calls.call import CallStep
from wf_core.documents.reads import Read, Test, View
from wf_core.documents.writes import Outputs, Target
from wf_core.handlers.marks import Handler
from wf_core.loops.loop import LoopStep
from wf_core.machine.frames import Link, Step
from wf_core.machine.plan import Plan
from wf_core.questions.asking import QuestionStep
from wf_core.values.hidden import Hidden
from wf_core.values.schemas import Contract


@dataclass(frozen=True, slots=True)
class Inputs:
    """A step's input bindings."""

    build: Read
    contract: Contract
    hidden: Hidden

    def payload(self, view: View) -> Any:
        payload = self.build(view)
        self.contract.check(payload)
        return payload


@dataclass(frozen=True, slots=True)
class GatherLink(Link):
    """An edge into a gather's slot. It ends its frame, as an edge to `END` or a foreach does."""

    gather: GatherStep | None = None
    slot: str = ""


@dataclass(eq=False, repr=False, kw_only=True)
class BoundStep(Step):
    """A step that sends a payload out, and writes what comes back."""

    inputs: Inputs
    result: Contract
    outputs: Outputs


@dataclass(eq=False, repr=False, kw_only=True)
class NodeStep(BoundStep, CallStep):
    handler: Handler
    # For runs that the builder began. See `old_formats.py`.
    fixed_times: Callable[[], frozenset[str]]


@dataclass(eq=False, repr=False, kw_only=True)
class InterruptStep(BoundStep, QuestionStep):
    pass


@dataclass(eq=False, repr=False, kw_only=True)
class SubgraphStep(BoundStep):
    plan: Plan


@dataclass(eq=False, repr=False, kw_only=True)
class ConditionStep(Step):
    test: Test


@dataclass(eq=False, repr=False, kw_only=True)
class ForeachStep(LoopStep):
    """`over` reads its list, which is at `path`. `hidden` is what is hidden of each item."""

    path: str
    over: Read
    hidden: Hidden
    collect_to: Target | None
    # Whether an item may read what the items before it have written.
    items_depend: bool = False


@dataclass(eq=False, repr=False, kw_only=True)
class ForkStep(Step):
    branches: list[str]


@dataclass(eq=False, repr=False, kw_only=True)
class GatherStep(Step):
    slots: list[str]


@dataclass(eq=False, repr=False, kw_only=True)
class WaitStep(Step):
    seconds: float
    until: Read | None
    is_hidden: bool
