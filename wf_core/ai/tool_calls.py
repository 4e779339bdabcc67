"""A tool's call. While the tool runs an agent, the call steps aside for that agent's own calls.

The tool's code runs in a task of its own, which the call only follows. When that code starts an
agent, the call ends with no record and so leaves the budget. The agent's calls and questions are
awaited by the body. When the agent has ended, the call is made again under the same key, and
follows the same task on. So a budget of one is enough, and an approval holds no worker.

Only the tool's own result is the call's record. If the run is put aside before that, a resume runs
the tool's code from its start, and the inner agent replays. An approved tool must not start again,
so an agent inside that is a part of its call.
"""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any, Final, TypeVar

from msgspec import Raw
from pydantic_ai import RunUsage

from wf_core.ai.calls import AgentCall
from wf_core.ai.runs import AgentRun, DepsWatch, running_tool
from wf_core.bodies.results import VALUE
from wf_core.bodies.scope import current
from wf_core.errors import Passing, members_of
from wf_core.journal.keys import digest_of
from wf_core.journal.trace import Row
from wf_core.values import Json, encode

T = TypeVar("T")

_ASIDE: Final[Any] = {VALUE: None}


class ToolCall(AgentCall):
    """Its result has the tool's `outcome`, the `usage` that it added, and what it `wrote`."""

    role = "tool"
    # Such a call never steps aside, and its agent goes on only once the store has its end.
    is_approved = False
    # The total that the tool's code may add to, and the part of that which is charged already.
    usage: RunUsage
    charged: RunUsage
    deps_watch: DepsWatch
    estimate: Callable[[], object] | None = None
    _task: asyncio.Task[Any] | None = None
    _context: object = None
    _is_aside = False

    @property
    def prefix(self) -> str:
        return f"{digest_of(self.key.encode())[:12]}/"

    @cached_property
    def _state(self) -> _Delegation:
        return _Delegation()

    def estimate_tokens(self) -> object:
        return 0 if self.estimate is None or self._is_aside else self.estimate()

    # In the driver. An approval is for one execution, unless the tool itself asks for another.

    def signals_of(self, error: BaseException) -> list[BaseException]:
        return members_of(error) if self.is_approved else super().signals_of(error)

    def passing_cause(self, error: BaseException, *, is_replayed: bool) -> Passing | None:
        cause = super().passing_cause(error, is_replayed=is_replayed)
        return replace(cause, may_repeat=False) if cause and self.is_approved else cause

    def invoke(self, context: Any) -> Awaitable[Any]:
        if self._task is None or not self._is_aside:
            variables = self.variables_for(context)
            variables.run(running_tool.set, self)
            self._context = context
            self._task = asyncio.Task(self._attempt(context), context=variables)
            self._task.add_done_callback(self._state.notify)
        return self._follow(self._task)

    async def _follow(self, task: asyncio.Task[Any]) -> Any:
        state, self._is_aside = self._state, False
        state.has_turn.set()
        try:
            while not task.done() and not state.runs:
                await state.change(is_busy=False)
        except asyncio.CancelledError:
            task.cancel()
            await asyncio.wait([task])
            raise
        if task.done():
            return task.result()
        state.has_turn.clear()
        self._is_aside = True
        return _ASIDE

    def result_of(self, returned: Any) -> tuple[str, Any]:
        return ("ok", _ASIDE) if returned is _ASIDE else super().result_of(returned)

    def count_if_paid_before(self) -> None:
        if not self._is_aside:
            super().count_if_paid_before()

    # In the body.

    async def wait_until_made(self) -> None:
        state = self._state
        try:
            await super().wait_until_made()
            while self._is_aside and self._task is not None:
                while state.runs and not self._task.done():
                    await state.change(is_busy=not all(run.awaited for run in state.runs))
                self.result = None
                await super().wait_until_made()
        except asyncio.CancelledError:
            state.is_given_up = True
            if self._is_aside and self._task is not None:
                self._task.cancel()
                await asyncio.wait([self._task])
            raise
        if self.is_approved:
            await self.body.host.on_thread(self.body.host.options.archive.wait_until_stored)

    def record_result(self, outcome: str, output: Any) -> None:
        if not self._is_aside:
            super().record_result(outcome, output)
            return
        # Its next turn goes on with this attempt.
        self.attempts -= 1
        self.context.stats.calls_made -= 1
        if self._state.is_given_up and self._task is not None:
            self._task.cancel()

    def take_output(self, output: Json) -> None:
        self._outcome = output[VALUE]["outcome"]
        if "wrote" in output[VALUE]:
            self.deps_watch.refuse(output[VALUE]["wrote"], is_approved=self.is_approved)
        super().take_output(output)

    def trace(self, row: Row) -> None:
        if row.error is None:
            row.output = Raw(encode(_shown_outcome(self._outcome)))
        super().trace(row)

    # In the tool's code.

    def note_charged(self, total: RunUsage, added: RunUsage) -> None:
        if total is self.usage:
            self.charged.incr(added)

    def can_step_aside(self) -> bool:
        """False in a blocking tool's thread, and in a task that has outlived the tool."""
        if self.is_approved:
            return False
        if current.get() is not self._context or self._task is None or self._task.done():
            return False
        try:
            return asyncio.get_running_loop() is self._task.get_loop()
        except RuntimeError:
            return False

    @asynccontextmanager
    async def stepping_aside(self, run: AgentRun) -> AsyncIterator[None]:
        state, is_cancelled = self._state, False
        state.runs.append(run)
        state.notify()
        try:
            yield
        except asyncio.CancelledError:
            is_cancelled = True
            raise
        finally:
            state.runs.remove(run)
            state.notify()
            if not state.runs and not is_cancelled:
                await state.has_turn.wait()

    async def await_in_body(self, run: AgentRun, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        body, variables = self.body, contextvars.copy_context()
        if self._state.is_given_up or not body.can_move():
            raise asyncio.CancelledError
        variables.run(current.set, body)
        task = asyncio.Task(work(), context=variables)
        body.add_task(task, self.frame.branch)
        body.branches[task].prefix = self.prefix
        run.awaited += 1
        self._state.notify()
        try:
            return await task
        finally:
            run.awaited -= 1
            self._state.notify()


class _Delegation:
    """What the tool's code, the call and the body share. One of the last two waits at a time."""

    def __init__(self) -> None:
        self.runs: list[AgentRun] = []
        self.has_turn = asyncio.Event()
        self.is_given_up = False
        self._wake: Callable[[], object] = lambda: None

    def notify(self, _cause: object = None) -> None:
        self._wake()

    async def change(self, *, is_busy: bool) -> None:
        """A body that awaits an event may be put aside. One that awaits a bare future may not."""
        if is_busy:
            future = asyncio.get_running_loop().create_future()
            self._wake = lambda: None if future.done() else future.set_result(None)
            await future
        else:
            event = asyncio.Event()
            self._wake = event.set
            await event.wait()


def _shown_outcome(outcome: Json) -> Json:
    """pydantic-ai stores what a tool has returned, or else why it has not."""
    if "result" in outcome:
        return {VALUE: outcome["result"]}
    return {"outcome": outcome["kind"].replace("_", " "), "message": outcome.get("message")}
