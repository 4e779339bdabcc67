"""`BatchJob`: a service that takes many requests at once, and may need hours for them."""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar, Final, Generic, TypeVar, get_args, get_origin

Request = TypeVar("Request")
Result = TypeVar("Result")


class BatchJob(ABC, Generic[Request, Result]):
    """Subclass this, and give an instance to `wf.node`. A body then awaits it with one request.

    Each method may use `wf.context()`, for `resources` and `charge`.
    """

    @abstractmethod
    async def submit(self, requests: dict[str, Request], tag: str) -> str:
        """Start a job for these requests, by their ids, and give the job's id.

        Do not retry inside this. Have the service keep the `tag`, so that `find` can look for it.
        """

    @abstractmethod
    async def results(self, job: str) -> Mapping[str, Result | Exception] | None:
        """None while the job runs. Then the result or the error of each request that has run."""

    async def find(self, tag: str) -> str | None:
        """Optional. The id of the job that has this tag, or None if there is no such job."""
        raise NotImplementedError

    async def cancel(self, job: str) -> None:
        """Optional. Have the job end soon. `results` should then give the finished part."""
        raise NotImplementedError

    # The rest is for the jobs of model providers, which are ours. Its names are not public.

    # Whether `_ordinary` can send a request without a job, and a 5xx is worth another job.
    _is_for_models: ClassVar = False
    _max_requests: int = 10**9
    _max_bytes: float = float("inf")

    def _has(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(BatchJob, method)

    def _hints(self) -> tuple[Any, ...]:
        """Those of one request and one result, as in `BatchJob[Recording, str]`."""
        bases = (base for cls in type(self).__mro__ for base in vars(cls).get("__orig_bases__", ()))
        given = next((get_args(base) for base in bases if get_origin(base) is BatchJob), (Any, Any))
        return tuple(Any if isinstance(hint, TypeVar) else hint for hint in given)

    def _measure(self, request: Request) -> Measure:
        return Measure()

    def _estimate(self, request: Request) -> float:
        """What the request should cost. Raises `StopRun` if that is not known."""
        return 0.0

    def _opened(self) -> AbstractAsyncContextManager[Any]:
        """It is entered around each use of the methods that reach the service."""
        return nullcontext()

    async def _find(self, tag: str, count: int, submitted_at: float) -> str | None:
        return await self.find(tag)

    def _priced(self, reply: Any) -> Priced:
        """`results` gives each reply as JSON text, which takes far less memory than its objects."""
        raise NotImplementedError

    async def _clean_up(self, tag: str, job: str) -> None:
        """Delete what was uploaded. `job` is empty if the service never took the job."""

    async def _ordinary(self, request: Request) -> Result:
        raise NotImplementedError


@dataclass(frozen=True)
class Measure:
    """What a request takes of a job's limits. Only requests of one `group` can go together."""

    group: str = ""
    size: int = 0
    count: int = 1


@dataclass(frozen=True, slots=True)
class Priced:
    """A model's result, with its cost. `saved` is what the job has taken off that."""

    value: Any
    cost: float
    saved: float
    tokens: int
    # Why the cost is not known, if it is not.
    problem: str = ""


@dataclass(frozen=True, kw_only=True, eq=False)
class JobOptions:
    """The polls of a job become rarer as it gets older, from the first number to the second."""

    max_requests: int | None = None
    poll_seconds: tuple[float, float] = (60.0, 60.0)
    deadline: float | None = None
    max_submits: int = 3


@dataclass(frozen=True, eq=False)
class Service:
    """A job's object, with what a session needs to use it. `store` gives a result's stored form."""

    job: BatchJob[Any, Any]
    options: JobOptions
    store: Callable[[Any], Any]
    # What `Declared.open` needs to make this again. None if it cannot.
    about: str | None = None


@dataclass(frozen=True, eq=False)
class Declared:
    """A handler of jobs that a module declares. Its jobs can be polled with no body running.

    `open` gives None if the handler is no longer what `about` describes.
    """

    name: str
    open: Callable[[str], AbstractAsyncContextManager[Service | None]]


_DECLARED: Final = weakref.WeakSet[Declared]()


def declare(handler: Declared) -> Declared:
    """It is known for as long as the caller holds it."""
    _DECLARED.add(handler)
    return handler


def declared_as(name: str) -> Declared | None:
    """None also if there are several, as nothing says which one a job belongs to."""
    found = [each for each in _DECLARED if each.name == name]
    return found[0] if len(found) == 1 else None
