"""A plan: a workflow that is ready to run, whether it is a body or a document."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from wf_core.journal.keys import digest_of
from wf_core.journal.progress import Outline
from wf_core.journal.records import Began
from wf_core.machine.context import StepContext
from wf_core.machine.frames import Frame, Step
from wf_core.values import Json
from wf_core.values.hidden import Hidden
from wf_core.values.hints import Hint
from wf_core.values.schemas import Contract


@dataclass(frozen=True)
class WorkflowResult:
    """What the frame of a workflow returns."""

    outcome: str
    output: Json


@dataclass(eq=False, repr=False, kw_only=True)
class Plan(ABC):
    """What a session needs of a workflow.

    :param subgraph: Its name among the run's subgraphs.
    :param hidden: The paths with `trace: false` in its input.
    :param as_json: The workflow's `model_dump_json`, from which digests are made.
    """

    frame_class: ClassVar[type[Frame]] = Frame

    name: str
    subgraph: str | None
    input: Contract
    input_hint: Hint | None = None
    hidden: Hidden
    hidden_in_output: Hidden
    as_json: Callable[..., str]
    # The function of a body.
    body: Callable[..., Any] | None = None

    @abstractmethod
    def start(self, context: StepContext, frame: Any, given: Json) -> Json:
        """Give a frame its steps. Gives its state. Raises `RuleError` if the input does not fit."""

    @abstractmethod
    def outline(self, edges: Sequence[tuple[Step, str, Step]]) -> Outline:
        """Its graph. That of a body is made of the `edges` that the run has taken."""

    def check_input(self, given: Json) -> None:
        self.input.check(given)

    def own_calls(self) -> list[str]:
        return []

    def async_handlers(self) -> list[str]:
        """Those of its own steps' handlers that need an event loop."""
        return []

    def obstacle_to_sharding(self, loop_id: str) -> str | None:
        """Why this loop cannot be sharded. A body's loops are known only when it runs."""
        return None

    def subgraphs(self) -> list[Plan]:
        return []

    def has_questions(self) -> bool:
        """Whether its own steps may ask a question."""
        return True

    def with_subgraphs(self) -> list[Plan]:
        """This plan, and each that it can reach."""
        plans = [self]
        for plan in plans:
            plans += [inner for inner in dict.fromkeys(plan.subgraphs()) if inner not in plans]
        return plans

    def has_bodies(self) -> bool:
        return any(plan.body is not None for plan in self.with_subgraphs())

    def may_ask(self) -> bool:
        return any(plan.has_questions() for plan in self.with_subgraphs())

    def calls(self) -> list[str]:
        """The handler of each step that is known to call one, here and in subgraphs."""
        return [name for plan in self.with_subgraphs() for name in plan.own_calls()]

    def revision(self) -> Began:
        """The record with which a session begins. It tells later ones whether steps were edited."""
        steps = (
            plan.as_json(include={"start", "nodes", "edges"}) for plan in self.with_subgraphs()
        )
        return Began(digest_of("".join(steps).encode()), dict(Counter(self.calls())))
