"""`@node`: a handler whose definition comes from its signature."""

from __future__ import annotations

import copy
import functools
import inspect
import sys
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from types import MethodType
from typing import Any, Final, Self, TypeVar, cast, overload

from wf_core.authoring.jobs import JobHandler, function_of, job_options
from wf_core.bodies.body import Body
from wf_core.bodies.calls import call_handler, refuse_on_thread_of_body
from wf_core.bodies.loops.items import Codec
from wf_core.bodies.loops.sources import Source
from wf_core.bodies.results import VALUE
from wf_core.bodies.scope import callers_line, current
from wf_core.errors import InvalidWorkflowError, RuleError
from wf_core.handlers.batches import BatchDecorator, for_one_element, hints_of_element
from wf_core.handlers.callees import Callee
from wf_core.handlers.jobs import BatchJob, Request, Result
from wf_core.handlers.marks import (
    Handler,
    NodeResult,
    TypedCall,
    handler_of,
    is_async,
    mark,
    require_blocking,
)
from wf_core.handlers.policies import (
    CachePolicy,
    RateLimit,
    cache_seconds,
    require_name,
    version_label,
)
from wf_core.handlers.signatures import (
    Parameters,
    as_iterable,
    hints_of,
    named_parameters,
    yielded_by,
)
from wf_core.identity.code import keep_source
from wf_core.models.workflow import NodeDef
from wf_core.old_formats import bound_values
from wf_core.runtime.context import RuntimeContext
from wf_core.values import Json, encode_sorted
from wf_core.values.annotations import name_of, read_signature
from wf_core.values.conversion import ANY_ARGUMENT, to_json
from wf_core.values.hints import Hint
from wf_core.values.notes import WRAPPED, noted
from wf_core.values.schemas import as_field

F = TypeVar("F", bound=Callable[..., Any])

MODEL_RETRIES: Final = 2


class NodeFunction(TypedCall):
    """How a function's parameters and result map onto a payload and an output."""

    def __init__(
        self, function: Callable[..., Any], name: str, options: Json, batch: int | None
    ) -> None:
        hints, parameters = hints_of(function), named_parameters(function)
        self.function = function
        self.is_method = _is_unbound_method(function, parameters)
        parameters = parameters[1:] if self.is_method else parameters
        self._contexts = [
            p.name
            for p in parameters
            if hints.get(p.name) is RuntimeContext
            or (p.name.lstrip("_") in ("ctx", "context") and p.name not in hints)
            or p.name.lstrip("_") == "ctx"
        ]
        fields = [p for p in parameters if p.name not in self._contexts]
        if batch is not None:
            with naming_handler(name):
                require_batch_size(batch)
                hints = hints_of_element(hints, fields)
        self.signature = inspect.Signature(fields)
        self.hints = {p.name: hints.get(p.name, Any) for p in fields}
        self.takes_whole = self._uses_default = False
        if len(fields) == 1:
            self._input = Hint(hints.get(fields[0].name, Any), name)
            is_open = fields[0].name.lstrip("_") == "payload" and not self._input.schema
            is_plain = "properties" not in self._input.schema and "$ref" not in self._input.schema
            self.takes_whole = is_open or (
                self._input.is_object and (not is_plain or fields[0].name.lstrip("_") == "payload")
            )
        if not self.takes_whole:
            self._input = Parameters(fields, hints, name)
        returned = hints.get("return", Any)
        self._yielded = yielded_by(function, returned)
        if self._yielded is not None and returned is not Any:
            returned = as_iterable(returned, self._yielded)
        is_open = returned in (Any, NodeResult, type(None))
        self._output = output = Hint(dict if is_open else returned, name, "serialization")
        self._is_open = is_open
        self.wraps_result = not output.is_object
        self.definition = NodeDef.model_validate(
            {
                "name": name,
                "input_schema": self._input.schema,
                "output_schema": as_field(output.schema, VALUE)
                if self.wraps_result
                else output.schema,
                **options,
            }
        )

    def callee(self, version: object, undoes: Callee | None) -> Callee:
        """The function as a body calls it."""
        definition, yielded = self.definition, self._yielded
        return Callee(
            name=definition.name,
            signature=self.signature,
            result=None if self._is_open or yielded is not None else self._output,
            classes=self._input.classes | ANY_ARGUMENT,
            function=self.function,
            contexts=tuple(self._contexts),
            input_schema=as_field(self._input.schema, next(iter(self.hints)))
            if self.takes_whole
            else self._input.schema,
            version=_encoded_version(version, definition.name),
            retries=definition.retry or 0,
            timeout=definition.timeout_seconds,
            undoes=undoes,
            is_source=yielded is not None,
            item=None
            if yielded in (None, Any)
            else Hint(yielded, definition.name, "serialization"),
        )

    def for_one_element(self) -> Callable[..., Any]:
        """A batch handler, as it is called outside a body."""
        name = next(iter(self.signature.parameters))
        position = list(read_signature(self.function).parameters).index(name)
        return for_one_element(self.function, name, position)

    def around(self, wrapper: Callable[..., Any]) -> Self:
        wrapped = copy.copy(self)
        wrapped.function = wrapper
        return wrapped

    def without_arguments(self) -> Self | None:
        parameters = self.signature.parameters.values()
        if not self.takes_whole or any(p.default is p.empty for p in parameters):
            return None
        bare = copy.copy(self)
        bare._uses_default = True
        return bare

    def needs_more_than_schema(self, payload: Json) -> bool:
        return self._uses_default or self._input.needs_more_than_schema(payload)

    def takes(self, payload: Json) -> bool:
        return self.needs_more_than_schema(payload) or self._input.takes(payload)

    def may_give(self, output: Json) -> bool:
        return self._output.takes(output.get(VALUE) if self.wraps_result else output)

    def __call__(self, payload: Json, context: RuntimeContext) -> Any:
        return self.function(**self.arguments(payload), **dict.fromkeys(self._contexts, context))

    def arguments(self, payload: Json) -> Json:
        if self._uses_default:
            return {}
        made = self._input.restore(payload, "payload")
        values = [made] if self.takes_whole else vars(made).values()
        return dict(zip(self.signature.parameters, values, strict=True))

    def store(self, output: object) -> Json:
        if self.wraps_result:
            return {VALUE: self._output.store(output, "output.value")}
        stored: Json = self._output.store(output, "output")
        if isinstance(stored, dict) or not self._is_open:
            return {} if stored is None else stored
        # With no hint, only this note tells a result that was wrapped from a dict with that key.
        wrapped: Json = noted({} if stored is None else {VALUE: stored}, WRAPPED)
        return wrapped


def _encoded_version(version: object, name: str) -> bytes:
    with naming_handler(name):
        return b"" if version is None else encode_sorted(to_json(version, "version"))


def _undone_by(name: str, undoes: Callable[..., Any] | None) -> Callee | None:
    if undoes is None:
        return None
    callee = handler_of(undoes).callee
    if callee is None:
        raise InvalidWorkflowError(
            f"The handler {name} undoes {undoes!r}. Give it a @node function."
        )
    callee.can_be_undone = True
    return callee


def _mark_async(function: Callable[..., Any]) -> None:
    """Have `inspect.iscoroutinefunction` say yes, as decorators such as tenacity's ask it."""
    if sys.version_info >= (3, 12):
        inspect.markcoroutinefunction(function)
    else:  # There, this flag is all that it reads, and it does not change how the code runs.
        code = function.__code__
        function.__code__ = code.replace(co_flags=code.co_flags | inspect.CO_COROUTINE)


def _is_unbound_method(function: object, parameters: list[inspect.Parameter]) -> bool:
    if not inspect.isfunction(function) or not parameters:
        return False
    scope = function.__qualname__.rpartition(".")[0]
    is_in_class = bool(scope) and not scope.endswith("<locals>")
    return is_in_class and parameters[0].name in ("self", "cls")


@overload
def node(
    function: BatchJob[Request, Result],
    /,
    *,
    name: str | None = None,
    batch: int | None = None,
    poll_seconds: float | timedelta | None = None,
    deadline: float | timedelta | None = None,
    retry: int | None = None,
    version: object = None,
    cache: timedelta | float | None = None,
    cache_name: str | None = None,
    limit: RateLimit | None = None,
) -> Callable[[Request], Coroutine[Any, Any, Result]]: ...


@overload
def node(function: F, /) -> F: ...


@overload
def node(
    *,
    name: str | None = None,
    outcomes: Sequence[str] | None = None,
    retry: int | None = None,
    timeout_seconds: float | timedelta | None = None,
    threaded: bool = False,
    version: object = None,
    undoes: Callable[..., Any] | None = None,
    cache: timedelta | float | None = None,
    cache_name: str | None = None,
    limit: RateLimit | None = None,
    tokens: Callable[..., float] | None = None,
) -> Callable[[F], F]: ...


@overload
def node(
    *,
    batch: int,
    name: str | None = None,
    outcomes: Sequence[str] | None = None,
    retry: int | None = None,
    timeout_seconds: float | timedelta | None = None,
    threaded: bool = False,
    version: object = None,
    undoes: Callable[..., Any] | None = None,
    cache: timedelta | float | None = None,
    cache_name: str | None = None,
    limit: RateLimit | None = None,
    tokens: Callable[..., float] | None = None,
) -> BatchDecorator: ...


def node(
    function: F | BatchJob[Any, Any] | None = None,
    /,
    *,
    name: str | None = None,
    outcomes: Sequence[str] | None = None,
    retry: int | None = None,
    timeout_seconds: float | timedelta | None = None,
    threaded: bool = False,
    version: object = None,
    undoes: Callable[..., Any] | None = None,
    cache: timedelta | float | None = None,
    cache_name: str | None = None,
    limit: RateLimit | None = None,
    tokens: Callable[..., float] | None = None,
    batch: int | None = None,
    poll_seconds: float | timedelta | None = None,
    deadline: float | timedelta | None = None,
) -> Callable[..., Any] | BatchDecorator:
    """Make a function a handler, with schemas from its type hints.

    A body awaits it, and the call is recorded. Anywhere else it is an ordinary function. A
    generator is a source: a body gives it to `wf.foreach`, without `await`.

    In a document, each parameter is a field of the payload, but a lone model, or a lone parameter
    named `payload`, is all of it. `ctx` gets the `RuntimeContext`. A result that is no object
    becomes `{"value": …}`.

    :param version: Any JSON value, such as the prompt. A change to it repeats the handler's calls.
    :param undoes: The handler that this one reverses. A body's retry then makes that call again.
    :param cache: How long later runs may use its results.
    :param cache_name: Shares those results with other DAGs that give this name.
    :param limit: A rate limit, which other handlers, tasks and processes may share.
    :param tokens: Estimates a call's tokens for that limit, from the handler's arguments.
    :param batch: The function takes and returns lists of up to this many. A body awaits it with
        one element, and gets one result. For a `BatchJob`, it is the most requests in one job.
    :param poll_seconds: For a `BatchJob`: how often a job is asked for its results.
    :param deadline: For a `BatchJob`: how long after its first submit a request may take.
    """
    job = function if isinstance(function, BatchJob) else None
    if job is not None:
        name = name or type(job).__name__
        retry = MODEL_RETRIES if retry is None and job._is_for_models else retry
        with naming_handler(name):
            require_batch_size(1 if batch is None else batch)
            if timeout_seconds is not None or undoes is not None or threaded:
                raise RuleError(
                    "a BatchJob takes no timeout_seconds, undoes or threaded. To limit its time, "
                    "give deadline."
                )
            if limit is not None and not job._is_for_models:
                raise RuleError(
                    "a BatchJob makes few requests, so it takes no limit. Leave it out."
                )
            of_job = job_options(job, batch, poll_seconds, deadline, retry)
        function, batch = cast("F", function_of(job, of_job.poll_seconds[0])), None
    elif poll_seconds is not None or deadline is not None:
        raise InvalidWorkflowError(
            "poll_seconds and deadline are for a BatchJob. To limit a handler's time, give "
            "timeout_seconds."
        )

    def decorate(function: F) -> F:
        if threaded:
            require_blocking(function)
        options = {"outcomes": outcomes, "retry": retry, "timeout_seconds": timeout_seconds}
        mapped = NodeFunction(function, name or name_of(function), options, batch)
        own_name = mapped.definition.name
        callee = mapped.callee(version, _undone_by(own_name, undoes))
        callee.batch = batch
        with naming_handler(own_name):
            if callee.is_source and (cache is not None or batch is not None):
                raise RuleError("a generator is read once in each run. Drop its cache and batch.")
            callee.cache = cache_policy(function, callee.version, cache, cache_name)
            callee.limit = checked_limit(limit)
            callee.tokens = token_estimator(tokens, limit, mapped.signature)
        keep_source(function)
        ordinary = function if batch is None else mapped.for_one_element()
        of_jobs = None if job is None else JobHandler(job, callee, of_job)
        is_blocking = not is_async(inspect.unwrap(function)) and not is_async(function)

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            body = current.get()
            if not isinstance(body, Body):
                if body is None:
                    refuse_on_thread_of_body(own_name)
                return ordinary(*args, **kwargs)
            if of_jobs is not None:
                return of_jobs.call(body, args, kwargs, callers_line())
            handler: Callable[..., Any] = call
            if mapped.is_method:
                handler, args = MethodType(call, args[0]), args[1:]
            if callee.is_source:
                is_async_source = inspect.isasyncgenfunction(inspect.unwrap(function))
                line, codec = callers_line(), Codec(callee.item)
                return Source(body, callee, handler, args, kwargs, line, is_async_source, codec)
            return call_handler(body, callee, handler, args, kwargs, callers_line(), is_blocking)

        if is_async(function):
            _mark_async(call)
        mark(call, Handler(mapped, mapped.definition, threaded, is_async(function), mapped, callee))
        return cast("F", call)

    return decorate if function is None else decorate(cast("F", function))


# Checks the options of `@node` that make a handler cost less.


@contextmanager
def naming_handler(name: str) -> Iterator[None]:
    try:
        yield
    except RuleError as error:
        raise InvalidWorkflowError(f"The handler {name}: {error}") from None


def require_batch_size(batch: object) -> None:
    if type(batch) is not int or batch < 1:
        raise RuleError(f"batch is {batch!r}. Give a whole number of at least 1.")


def cache_policy(
    function: Callable[..., Any], version: bytes, cache: object, name: str | None
) -> CachePolicy | None:
    if cache is None:
        if name is not None:
            raise RuleError("it has a cache_name, but no cache. Add cache=timedelta(…).")
        return None
    if name is not None:
        require_name("cache_name", name)
    bound = bound_values(function)
    return CachePolicy(cache_seconds(cache), name, version_label(version), bound)


def checked_limit(limit: object) -> RateLimit | None:
    if limit is not None and not isinstance(limit, RateLimit):
        raise RuleError(f"limit is {limit!r:.80}. Give a wf.RateLimit(name, requests=, per=).")
    return limit


def token_estimator(
    estimate: Any, limit: RateLimit | None, handler: inspect.Signature
) -> Callable[[Json], object] | None:
    """Fit `tokens=` to a handler. It takes some of the arguments by name, or else all in order."""
    if estimate is None:
        return None
    if limit is None:
        raise RuleError("tokens is an estimate for a rate limit. Give it a limit too.")
    if not callable(estimate):
        raise RuleError(f"tokens is {estimate!r:.80}. Give a function, such as `lambda text: 500`.")
    names = list(handler.parameters)
    defaults = {p.name: p.default for p in handler.parameters.values() if p.default is not p.empty}
    own = read_signature(estimate)
    named = [p.name for p in own.parameters.values() if p.name in names]
    if any(p.kind is p.VAR_KEYWORD for p in own.parameters.values()):
        named = names
    if _fits(own, [], named):
        return lambda given: estimate(**{name: (defaults | given)[name] for name in named})
    if _fits(own, names, []):
        return lambda given: estimate(*((defaults | given)[name] for name in names))
    raise RuleError(
        f"tokens takes ({', '.join(own.parameters)}). Give it the handler's parameters "
        f"({', '.join(names)}), or some of them by the same names."
    )


def _fits(signature: inspect.Signature, in_order: list[str], by_name: list[str]) -> bool:
    takes_any_number = any(p.kind is p.VAR_POSITIONAL for p in signature.parameters.values())
    try:
        signature.bind(*in_order, **dict.fromkeys(by_name))
    except TypeError:
        return False
    return bool(in_order or by_name) or not takes_any_number
