"""One run of an agent: in a body, or inside a tool of another agent."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable, Coroutine
from contextlib import AbstractAsyncContextManager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Final, Protocol, TypeVar
from weakref import WeakKeyDictionary

from pydantic_ai import RunUsage
from pydantic_ai.models import Model

from wf_core.ai.identity import identity_of
from wf_core.bodies.body import Body
from wf_core.bodies.calls import BodyCall
from wf_core.bodies.scope import current
from wf_core.errors import RuleError
from wf_core.identity.findings import NOTHING_CARRIED, Carried
from wf_core.journal.keys import digest_of
from wf_core.machine.frames import Step
from wf_core.old_formats import fixed_values_of

T = TypeVar("T")


class RunningTool(Protocol):
    """A tool's call, as the agents that its code runs see it."""

    def note_charged(self, total: RunUsage, added: RunUsage) -> None:
        """Such an agent has added this to a total, and has charged for it."""

    @property
    def body(self) -> Body: ...

    @property
    def prefix(self) -> str: ...

    def can_step_aside(self) -> bool: ...

    def stepping_aside(self, run: AgentRun) -> AbstractAsyncContextManager[None]: ...

    async def await_in_body(
        self, run: AgentRun, work: Callable[[], Coroutine[Any, Any, T]]
    ) -> T: ...


@dataclass(eq=False)
class Chain:
    """The models that a fallback has tried for one request. `fallbacks.py` has the rules."""

    # Each call, and its model as `RetryModelRequest` takes it.
    tried: list[tuple[Any, Model | str]] = field(default_factory=list)
    has_ended: bool = False
    # What the first attempt of the next call raises, in place of a request.
    error: BaseException | None = None


@dataclass(eq=False)
class AgentRun:
    body: Body
    tool: RunningTool | None
    # The model of its next request.
    model: Model | None = None
    model_id: str | None = None
    chain: Chain | None = None
    # The key of the question that has approved each tool call, by that call's id.
    approvals: dict[str, str] = field(default_factory=dict)
    # How many calls and questions it awaits, if it is inside a tool.
    awaited: int = 0
    is_open: bool = False
    # Sets its calls and questions apart from equal ones of the item's other runs.
    key: str = ""
    last_request: BodyCall | None = None
    deps: Carried = NOTHING_CARRIED
    # How many calls of tools with `durable=False` have begun, and how many have ended.
    body_tools_begun: int = 0
    body_tools_ended: int = 0

    @property
    def prefix(self) -> str:
        return "" if self.tool is None else self.tool.prefix

    def next_id(self) -> str:
        """Its `run_id`. A replay that starts its runs in the same order gets the same."""
        counts, frame = _runs_begun.setdefault(self.body, Counter()), self.body.frame
        counts[self.prefix] += 1
        place = f"{self.body.context.run_id} {frame.id} {self.prefix} {counts[self.prefix]}"
        return digest_of(place.encode() + frame.salt)

    async def take_key(self, step: Step, prompt: object, deps: object) -> None:
        """A run is known by its prompt and its deps. Equal ones are numbered as equal calls are."""
        body, context = self.body, self.body.context
        if context.journal.rules.has_implicit_arguments:
            identity = identity_of(prompt, fixed_values_of(deps))
        else:
            self.deps = body.host.options.inspector.carried_in("deps", deps)
            identity = identity_of(prompt) + self.deps.identity
        start = body.new_await(step, body.line)
        name = f"{step.label} run {digest_of(identity)}"
        _, first = body.callables.setdefault(self.prefix + name, (AgentRun, self.deps))
        difference = self.deps.uncounted.first_difference(first.uncounted)
        if difference is not None:
            raise body.host.mistake(
                body.line,
                f"two runs of one item's agent differ only in {difference}, which is no part of "
                "a recorded call. A resume could swap their results and approvals. Put a name "
                "that tells them apart into deps. If the two mean the same, use one object.",
            )
        await self.perform(lambda: body.assign_key(start, name))
        self.key = start.key

    def running(self) -> AbstractAsyncContextManager[None]:
        return nullcontext() if self.tool is None else self.tool.stepping_aside(self)

    async def perform(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Await a call or a question."""
        if self.tool is None:
            return await work()
        async with nullcontext() if self.is_open else self.running():
            return await self.tool.await_in_body(self, work)


# For each body, by their prefix.
_runs_begun: Final = WeakKeyDictionary[Body, Counter[str]]()
running_tool: Final[ContextVar[RunningTool | None]] = ContextVar("wf_tool", default=None)
open_run: Final[ContextVar[AgentRun | None]] = ContextVar("wf_agent_run", default=None)


def new_run() -> AgentRun | None:
    """None where an agent's calls cannot be recorded: outside a run, or inside a handler."""
    scope, tool = current.get(), running_tool.get()
    if isinstance(scope, Body):
        return AgentRun(scope, None)
    return AgentRun(tool.body, tool) if tool is not None and tool.can_step_aside() else None


def current_run() -> AgentRun:
    """Some operations come before a run opens."""
    run, fresh = open_run.get(), new_run()
    assert fresh is not None
    return run if run is not None and (run.body, run.tool) == (fresh.body, fresh.tool) else fresh


# Refuses a tool that writes to an agent's `deps`. A replay skips the tool, and so the write.

# What a tool has changed, and a digest of the tool's code. Its recorded result has this.
Write = list[str]


class DepsWatch:
    """Watches one call of a tool. `function` is None for a tool that is not the user's."""

    def __init__(
        self, run: AgentRun, deps: object, name: str, function: Callable[..., Any] | None
    ) -> None:
        self._run = run
        self._deps = deps
        self._name = name
        self._function = function
        self._inspector = run.body.host.options.inspector

    def begin(self) -> None:
        self._before = self._inspector.carried_in("deps", self._deps).digests
        # A tool with `durable=False` may write, and may run at the same time as this one.
        self._others_ended = self._run.body_tools_ended

    def end(self) -> Write | None:
        before, now = self._before, self._inspector.carried_in("deps", self._deps).digests
        if now == before or self._run.body_tools_begun != self._others_ended:
            return None
        changed = next(name for name in {**before, **now} if before.get(name) != now.get(name))
        return [changed, self._code()]

    def refuse(self, write: Write, *, is_approved: bool) -> None:
        """Stop the run, also on each resume, until the tool has been edited.

        Its result is then made again, as it lacks what was written. An approved tool's stands.
        """
        (changed, code), body = write, self._run.body
        if code != self._code():
            if not is_approved:
                raise RuleError("the tool has been edited since it wrote to deps.")
            return
        source = getattr(inspect.unwrap(self._function or print), "__code__", None)
        body.host.mistake(
            body.line if source is None else (source.co_filename, source.co_firstlineno),
            f'{changed} has changed while the tool "{self._name}" ran. A resume does not run the '
            "tool again, so that would be lost. Have the tool return the value, or give it "
            "durable=False. Keep a client that counts or caches in wf.context().resources.",
        )

    def _code(self) -> str:
        function = self._function
        return "" if function is None else self._inspector.fingerprint(function, None).code
