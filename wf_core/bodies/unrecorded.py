"""Finds paid work that a body does out of the engine's sight, which each resume would do again.

That is a handler on a thread of the body's own, and a pydantic-ai agent without `Durability`.
"""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import FrameType
from typing import Any, Final, NamedTuple, TypeVar

from wf_core.bodies.scope import Line, current, users_line
from wf_core.bodies.tasks import TaskOwner

T = TypeVar("T")


class Origin(NamedTuple):
    """The body that has started some work on a thread, and the line where it has."""

    body: TaskOwner
    line: Line | None


def origin_of_thread() -> Origin | None:
    """None unless a body has started what this thread is doing."""
    origin: Origin | None = getattr(threading.current_thread(), "_wf_origin", None)
    return origin


def _origin_here() -> Origin | None:
    scope = current.get()
    if isinstance(scope, TaskOwner):
        return Origin(scope, users_line(sys._getframe()))
    return origin_of_thread() if scope is None else None


def with_origin(job: Callable[..., T]) -> Callable[..., T]:
    """A pool's threads are shared, so each job says where it has come from."""
    origin = _origin_here()

    def run(*args: Any, **kwargs: Any) -> T:
        thread = vars(threading.current_thread())
        thread["_wf_origin"] = origin
        try:
            return job(*args, **kwargs)
        finally:
            thread["_wf_origin"] = None

    return run


class ThreadWatch:
    """Has threads and the jobs of thread pools remember their origin, while any body runs.

    Python hands no context variable to a thread, and has no hook for this. So this wraps the two
    methods that start such work, as tracing libraries do.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._is_installed = False
        self._users = 0

    def enter(self) -> None:
        with self._lock:
            self._users += 1
            if not self._is_installed:
                self._is_installed = True
                self._install()

    def leave(self) -> None:
        """The wrappers stay, as another library may have wrapped them in turn. They do nothing."""
        with self._lock:
            self._users -= 1

    def _install(self) -> None:
        start = threading.Thread.start
        submit: Callable[..., Any] = ThreadPoolExecutor.submit

        @functools.wraps(start)
        def start_thread(thread: threading.Thread) -> None:
            if self._users:
                vars(thread)["_wf_origin"] = _origin_here()
            start(thread)

        @functools.wraps(submit)
        def submit_job(pool: Any, job: Any, /, *args: Any, **kwargs: Any) -> Any:
            # A pool of interpreters must pickle its jobs.
            is_watched = self._users and type(pool).__name__ != "InterpreterPoolExecutor"
            return submit(pool, with_origin(job) if is_watched else job, *args, **kwargs)

        threading.Thread.start = start_thread  # type: ignore[method-assign, assignment]
        ThreadPoolExecutor.submit = submit_job  # type: ignore[method-assign]


THREAD_WATCH: Final = ThreadWatch()


def agent_without_durability() -> str | None:
    """The name of such an agent, if its run is what is starting a task now.

    pydantic-ai has no hook for all agents, but each run starts a task before its first request.
    """
    frame: FrameType | None = sys._getframe() if "pydantic_ai" in sys.modules else None
    while frame is not None:
        if frame.f_code.co_name == "iter" and frame.f_globals["__name__"] == "pydantic_ai.agent":
            agent, given = frame.f_locals["self"], frame.f_locals.get("capabilities") or ()
            is_recorded = any(map(_records_calls, [agent.root_capability, *given]))
            return None if is_recorded else str(agent.name or "agent")
        frame = frame.f_back
    return None


def _records_calls(capability: Any) -> bool:
    leaves: list[Any] = []
    if hasattr(capability, "apply"):
        capability.apply(leaves.append)
    inner = (leaf.wrapped for leaf in leaves if hasattr(leaf, "wrapped"))
    return any(hasattr(leaf, "records_calls") for leaf in leaves) or any(map(_records_calls, inner))
