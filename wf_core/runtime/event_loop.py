"""The event loops and the threads that the engine starts itself."""

from __future__ import annotations

import asyncio
import contextvars
import gc
import inspect
import threading
import types
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue
from typing import Any, Final, Self, TypeVar

from wf_core.bodies.unrecorded import with_origin
from wf_core.errors import CallerError

T = TypeVar("T")


def require_no_running_loop(
    user: str,
    awaitable: object = None,
    remedy: str = "`await execute_workflow_async(…)`, or `await resume_workflow_async(…)`",
) -> None:
    """Refuse to run `user` in a thread that has a running loop, as a notebook's has."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return
    if inspect.iscoroutine(awaitable):
        awaitable.close()
    raise CallerError(f"{user} is async, and an event loop is running here already. Use {remedy}.")


class OwnLoop:
    """An event loop for sync code, which is started when something is first awaited.

    Its `asyncio.to_thread` has no cap on threads, and one that never returns is not waited for.
    """

    def __init__(self) -> None:
        self._runner: asyncio.Runner | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        if self._runner is not None:
            self._runner.close()

    def run(
        self, coroutine: Coroutine[Any, Any, T], variables: contextvars.Context | None = None
    ) -> T:
        if self._runner is None:
            self._runner = asyncio.Runner()
            self._runner.get_loop().set_default_executor(CallThreads())
        return self._runner.run(coroutine, context=variables)


def run_on_own_loop(coroutine: Coroutine[Any, Any, T]) -> T:
    with OwnLoop() as loop:
        return loop.run(coroutine)


@types.coroutine
def with_variables(
    variables: contextvars.Context, coroutine: Coroutine[Any, Any, Any]
) -> Generator[Any, Any, Any]:
    """Await a coroutine with its own context variables, which the awaiting task does not see."""
    resume: Callable[[Any], Any] = coroutine.send
    given: Any = None
    while True:
        try:
            awaited = variables.run(resume, given)
        except StopIteration as done:
            return done.value
        try:
            resume, given = coroutine.send, (yield awaited)
        except BaseException as error:
            resume, given = coroutine.throw, error


# The threads that blocking calls run on.


class CallThreads(ThreadPoolExecutor):
    """A pool with no limit of its own, in which a call that never returns holds nothing up.

    The standard pool waits for its threads as the process exits. And when it cannot start one, it
    raises but keeps the job, which a retry then runs twice. This is its subclass only because an
    event loop takes nothing else as its default executor.
    """

    def __init__(self) -> None:
        super().__init__()
        self._jobs: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._lock = threading.Lock()
        self._workers: set[threading.Thread] = set()
        self._busy: set[threading.Thread] = set()
        self._unfinished_jobs = 0

    def has_free_thread(self) -> bool:
        """Whether a job would start at once. It starts a thread if it needs one, and can."""
        with self._lock:
            return self._ensure_free_thread()

    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        """If no thread can be started, the job waits for one of those that there are."""
        with self._lock:
            if not self._ensure_free_thread() and not self._workers:
                raise RuntimeError("no thread can be started. Raise the limit on threads.")
            self._unfinished_jobs += 1
        future: Future[T] = Future()
        self._jobs.put((future, partial(with_origin(function), *args, **kwargs)))
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """End the threads. One that is inside a call is not waited for."""
        with self._lock:
            workers, self._workers = self._workers, set()
            is_waiting_safe = wait and self._unfinished_jobs == len(self._busy)
            idle = workers - self._busy
        for _ in workers:
            self._jobs.put(None)
        for worker in idle if is_waiting_safe else ():
            worker.join()

    def _ensure_free_thread(self) -> bool:
        while len(self._workers) <= self._unfinished_jobs:
            worker = threading.Thread(target=self._serve, name="wf-call", daemon=True)
            try:
                worker.start()
            except RuntimeError:
                return False
            self._workers.add(worker)
        return True

    def _serve(self) -> None:
        worker = threading.current_thread()
        while (job := self._jobs.get()) is not None:
            with self._lock:
                self._busy.add(worker)
            report = _run(*job)
            # The thread counts as free before anyone hears of the result, so the next job gets it.
            with self._lock:
                self._busy.remove(worker)
                self._unfinished_jobs -= 1
            report()


def _run(future: Future[T], function: Callable[[], T]) -> Callable[[], None]:
    """Gives the function that completes the future."""
    if not future.set_running_or_notify_cancel():
        return lambda: None
    try:
        return partial(future.set_result, function())
    except BaseException as error:
        return partial(future.set_exception, error)


_RARELY: Final = (10_000, 5, 3)


class Collector:
    """Makes Python's garbage collector run less often while very many calls are in flight.

    It would otherwise take a third of the time, going through their objects again and again. With
    few calls it stays as it is, since a handler's garbage would pile up for no gain.
    """

    def __init__(self) -> None:
        self._before: tuple[int, int, int] | None = None

    def slow_down(self) -> None:
        """A threshold that is high already, such as that of another run, stays as it is."""
        if 0 < gc.get_threshold()[0] < _RARELY[0]:
            self._before = gc.get_threshold()
            gc.set_threshold(*_RARELY)

    def restore(self) -> None:
        if self._before is not None:
            gc.set_threshold(*self._before)
            self._before = None
