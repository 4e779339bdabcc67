"""The sync driver: one handler call at a time, in the same order on every run."""

from __future__ import annotations

import contextvars
import inspect
import time
from collections.abc import Awaitable, Callable
from typing import Any

from wf_core.calls.call import Call
from wf_core.runtime.attempts import CallExecutor, await_within_timeout
from wf_core.runtime.context import Environment, running_drivers
from wf_core.runtime.event_loop import OwnLoop, require_no_running_loop
from wf_core.storage.background import BackgroundWriter


class SyncDriver(CallExecutor):
    """Its coroutines block and never suspend, so they run without an event loop."""

    def __init__(
        self, environment: Environment, writer: BackgroundWriter | None, loop: OwnLoop
    ) -> None:
        super().__init__(environment, writer)
        self._loop = loop

    def run(self) -> None:
        """Drive the run until nothing can move."""
        running_drivers.add(self)
        try:
            self._run()
        finally:
            running_drivers.discard(self)

    def _run(self) -> None:
        context = self._context
        while True:
            context.tick(time.time())
            self._serve_cache(is_last=False)
            call = self._dispatcher.next_call()
            if call is not None:
                next(self._execute(call).__await__(), None)
                if self._spans is not None:
                    self._spans.end_call(call)
                self._dispatcher.end_call(call, time.time())
            elif not self._serve_cache(is_last=False):
                context.stop_if_replay_is_wanted()
                due = context.next_due()
                if due is None:
                    break
                time.sleep(min(max(due - time.time(), 0), 3600))
        self._serve_cache(is_last=True)

    def _serve_cache(self, *, is_last: bool) -> bool:
        """Says whether there was work to do."""
        cache = self._environment.cache
        if cache is None or not cache.has_work(is_last=is_last):
            return False
        self._use_database(lambda: cache.serve(is_last=is_last))
        return True

    def _use_database(self, start: Callable[[], object]) -> None:
        """Start some work of the database's clients, which need an event loop, and wait for it."""

        async def work() -> None:
            assert self._environment.database is not None
            started = start()
            if inspect.isawaitable(started):
                await started  # What it has waited for must not be delayed now.
            else:
                await self._environment.database.join()

        require_no_running_loop("The client of the cache and the rate limits")
        self._loop.run(work())

    async def _may_start(self, call: Call) -> bool:
        writer = self._writer
        commit = None if writer is None else writer.commit_to_wait_for(peak_calls=1)
        if commit is not None:
            commit.result()
        if call.step.limit is not None and self._environment.database is not None:
            self._use_database(lambda: self.limiter.enter(call))
        return self._scheduler.stopped is None

    def _attempt_ended(self, call: Call, error: BaseException | None) -> None:
        if call.step.limit is not None and self._environment.database is not None:
            self._use_database(lambda: self.limiter.leave(call, error))

    async def _back_off(self, call: Call, delay: float) -> None:
        time.sleep(delay)

    async def _await_handler(
        self, call: Call, returned: Awaitable[Any], variables: contextvars.Context
    ) -> Any:
        require_no_running_loop(f'the handler "{call.step.handler_name}"', returned)
        return self._loop.run(await_within_timeout(call, returned), variables)
