"""The threads that blocking calls run on."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from wf_core.bodies.unrecorded import with_origin

T = TypeVar("T")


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
