"""Lets a session use the database without blocking its event loop."""

from __future__ import annotations

import asyncio
import contextvars
import threading
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, TypeVar

from wf_core.database.settings import DatabaseSettings
from wf_core.errors import DatabaseError
from wf_core.machine.machine import Machine
from wf_core.machine.stops import Stop, StopReason
from wf_core.runtime.threads import CallThreads
from wf_core.storage.retrying import seconds_to_wait_for_answer

if TYPE_CHECKING:
    from wf_core.database.connection import Database

T = TypeVar("T")


class DatabaseClient:
    """Opens the database when it is first needed, and does all work there on threads."""

    def __init__(self, settings: DatabaseSettings, machine: Machine) -> None:
        self.error: DatabaseError | None = None
        # What one of its tasks has raised, which is a fault of the engine.
        self.crash: BaseException | None = None
        # The driver sets this, to hear when the run may move again.
        self.on_change: Callable[[], None] = lambda: None
        self._tasks: set[asyncio.Task[None]] = set()
        self._settings = settings
        self._machine = machine
        self._threads = CallThreads()
        self._variables = contextvars.copy_context()
        self._opening = threading.Lock()
        self._database: Database | None = None

    async def run(self, work: Callable[[Database], T]) -> T | None:
        """Gives None if the database has failed, which has then stopped the run."""
        if self.error is not None:
            return None
        seconds = seconds_to_wait_for_answer(self._settings.retry_seconds)
        job = self._threads.submit(self._variables.copy().run, lambda: work(self._open()))
        waiter = asyncio.wrap_future(job)
        try:
            await asyncio.wait([waiter], timeout=seconds)
            if not job.done():
                name = str(self._database or "that is set")
                raise self._settings.unavailable(name, f"no answer for {seconds:g} s")
            result: T = await waiter
            return result
        except DatabaseError as error:
            self.error = error
        finally:
            waiter.cancel()
        self._machine.stop(Stop(StopReason.DATABASE_FAILED, str(self.error), self.error))
        return None

    @property
    def is_busy(self) -> bool:
        return bool(self._tasks)

    def start_task(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        # It is made directly, as the task factory might take it for a task of a body.
        task = asyncio.Task(coroutine, context=self._variables.copy())
        self._tasks.add(task)
        task.add_done_callback(self._task_ended)
        return task

    def _task_ended(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            self.crash = self.crash or task.exception()
            self.on_change()

    async def join(self) -> None:
        """Wait for its tasks to end."""
        while self._tasks:
            await asyncio.wait(self._tasks)
        if self.crash is not None:
            raise self.crash

    async def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks)

    def close(self) -> None:
        self._threads.shutdown(wait=False)
        if self._database is not None:
            self._database.close()

    def _open(self) -> Database:
        from wf_core.database.connection import Database

        with self._opening:
            if self._database is None:
                self._database = Database(self._settings)
            return self._database
