"""What a body calls: `wf.call`, `wf.foreach`, `wf.read`, `wf.files`, `wf.ask` and `wf.wait`."""

from __future__ import annotations

import asyncio
import inspect
import os
from collections.abc import (
    AsyncIterable,
    Awaitable,
    Callable,
    Coroutine,
    Iterable,
    Iterator,
    Sequence,
)
from datetime import datetime, timedelta
from typing import Any, Literal, ParamSpec, Protocol, TypeVar, cast, overload

from wf_core.bodies import questions
from wf_core.bodies.body import Body
from wf_core.bodies.calls import call_any, refuse_on_thread_of_body
from wf_core.bodies.file import File, files_at
from wf_core.bodies.loops.base import LoopResult
from wf_core.bodies.loops.foreach import LoopOptions, start_loop
from wf_core.bodies.loops.sources import rows_of_files, source_of_files, source_of_folder
from wf_core.bodies.questions import Reply
from wf_core.bodies.scope import Line, at_line, callers_line, current
from wf_core.data.files import url_of
from wf_core.data.options import FormatName
from wf_core.errors import CallerError
from wf_core.handlers.marks import is_async
from wf_core.values.annotations import name_of

P = ParamSpec("P")
T = TypeVar("T")
Item = TypeVar("Item")


class Url(Protocol):
    """An object whose text is a URL, such as Airflow's `ObjectStoragePath`."""

    @property
    def protocol(self) -> str: ...


@overload
def call(
    function: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
) -> Coroutine[Any, Any, T]: ...


@overload
def call(
    function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
) -> Coroutine[Any, Any, T]: ...


def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Coroutine[Any, Any, Any]:
    """Call any function and record its result, so that a resume does not call it again.

    A blocking function runs on a thread. Outside a body, the call is made and not recorded.
    """
    scope = current.get()
    if isinstance(scope, Body):
        return call_any(scope, function, args, kwargs, callers_line())
    if scope is None:
        refuse_on_thread_of_body(name_of(function))
    return _call_unrecorded(function, args, kwargs)


async def _call_unrecorded(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if is_async(function):
        return await function(*args, **kwargs)
    returned = await asyncio.to_thread(function, *args, **kwargs)
    return await returned if inspect.isawaitable(returned) else returned


def foreach(
    items: Iterable[Item] | AsyncIterable[Item],
    body: Callable[[Item], Awaitable[T]],
    *,
    max_active: int | None = None,
    on_error: Literal["fail", "skip", "collect"] = "fail",
    key: str | None = None,
    max_outstanding: int | None = None,
    max_failures: int | None = None,
    max_failure_ratio: float | None = None,
    name: str | None = None,
    into: str | os.PathLike[str] | Url | None = None,
    version: object = None,
) -> Coroutine[Any, Any, LoopResult[T]]:
    """Await `body(item)` for each item: one by one, or `max_active` at a time.

    :param items: A list, a source, or the `results` of a loop over a source.
    :param on_error: With `"fail"`, the first failed item's exception is raised here.
    :param key: The field that identifies an item, so that the list may change between tries.
    :param name: What identifies the loop. The default is the name of `body`.
    :param into: A folder for the results. Its name ends in .parquet, .jsonl or .csv.
    :param version: Any JSON value. While it stays the same, a resume does not replay the items of
        a source that have ended. Change it when an edit should reach them.
    """
    line = callers_line()
    name = name or name_of(body).replace("<lambda>", "each")
    options = LoopOptions(
        name, max_active, on_error, key, max_outstanding, max_failures, max_failure_ratio
    )
    return start_loop(_current_body("wf.foreach", line), line, items, body, options, into, version)


@overload
def read(
    url: str | os.PathLike[str] | Url,
    model: type[T],
    *,
    format: FormatName | None = ...,
    delimiter: str | None = ...,
    encoding: str = ...,
    skip_rows: int = ...,
    date_format: str | None = ...,
    decimal: str | None = ...,
    thousands: str | None = ...,
) -> Iterator[T]: ...


@overload
def read(
    url: str | os.PathLike[str] | Url,
    model: None = None,
    *,
    format: FormatName | None = ...,
    delimiter: str | None = ...,
    encoding: str = ...,
    skip_rows: int = ...,
    date_format: str | None = ...,
    decimal: str | None = ...,
    thousands: str | None = ...,
) -> Iterator[dict[str, Any]]: ...


def read(
    url: str | os.PathLike[str] | Url,
    model: Any = None,
    *,
    format: FormatName | None = None,
    delimiter: str | None = None,
    encoding: str = "utf-8",
    skip_rows: int = 0,
    date_format: str | None = None,
    decimal: str | None = None,
    thousands: str | None = None,
) -> Any:
    """The rows of CSV, JSON or Parquet files, as instances of `model` or else as dicts.

    In a body this is a source, for `wf.foreach`. Anywhere else it is an ordinary iterator.

    :param url: A file, a folder or a glob.
    :param format: For files whose suffix does not say it.
    :param delimiter: For a CSV file whose header does not show it.
    :param skip_rows: How many lines come before the header of a CSV file.
    :param date_format: A `strptime` pattern, for dates with two readings such as 04/03/2026.
    :param decimal: The mark before a number's fraction.
    :param thousands: The mark between a number's thousands.
    """
    scope = current.get()
    options = {
        "format": format,
        "delimiter": delimiter,
        "encoding": encoding,
        "skip_rows": skip_rows,
        "date_format": date_format,
        "decimal": decimal,
        "thousands": thousands,
    }
    if isinstance(scope, Body):
        return source_of_files(scope, callers_line(), url, model, options)
    return rows_of_files(url, model, options)


def files(url: str | os.PathLike[str] | Url) -> Iterator[File]:
    """The files in a folder and below it, or those that a glob names, in the order of their paths.

    In a body this is a source, for `wf.foreach`. Anywhere else it is an ordinary iterator.
    """
    scope = current.get()
    if isinstance(scope, Body):
        return cast("Iterator[File]", source_of_folder(scope, callers_line(), url))
    return files_at(url_of(url))


@overload
def ask(
    kind: str,
    shown: object = None,
    *,
    answer: type[T],
    draft: object = None,
    outcomes: Sequence[str] = ...,
    assignees: Sequence[str] = ...,
    cache: timedelta | float | None = None,
) -> Coroutine[Any, Any, Reply[T]]: ...


@overload
def ask(
    kind: str,
    shown: object = None,
    *,
    outcomes: Sequence[str] = ...,
    assignees: Sequence[str] = ...,
    cache: timedelta | float | None = None,
) -> Coroutine[Any, Any, Reply[dict[str, Any]]]: ...


@overload
def ask(
    kind: str,
    shown: object = None,
    *,
    draft: T,
    outcomes: Sequence[str] = ...,
    assignees: Sequence[str] = ...,
    cache: timedelta | float | None = None,
) -> Coroutine[Any, Any, Reply[T]]: ...


def ask(
    kind: str,
    shown: object = None,
    *,
    answer: Any = None,
    draft: object = None,
    outcomes: Sequence[str] = ("submitted",),
    assignees: Sequence[str] = (),
    cache: timedelta | float | None = None,
) -> Coroutine[Any, Any, Reply[Any]]:
    """Ask a person. They see `shown`, and fill in a form that is made from the type `answer`.

    The `draft` fills the form, and stands for the fields that an answer leaves out. `answer`
    defaults to its type. Raises `TimeoutError` if the question's deadline passes.

    :param cache: For how long the answer also counts for an equal question, in any run.
    """
    line = callers_line()
    body = _current_body("wf.ask", line)
    return questions.ask(body, line, kind, shown, answer, draft, outcomes, assignees, cache)


def wait(
    seconds: float | timedelta | None = None, *, until: datetime | None = None
) -> Coroutine[Any, Any, None]:
    """Wait without holding a worker. A resume goes on with the time that is left.

    A time without a zone is in UTC.
    """
    line = callers_line()
    return questions.wait(_current_body("wf.wait", line), line, seconds, until)


def _current_body(what: str, line: Line) -> Body:
    scope = current.get()
    if isinstance(scope, Body):
        return scope
    if scope is None:
        cause = (
            "outside a run. Mark its function @wf.workflow, and run that with wf.execute_workflow"
        )
    else:
        cause = "inside a handler, which is one call. Move it to the body that awaits the handler"
    raise CallerError(at_line(line, f"{what} cannot be used {cause}."))
