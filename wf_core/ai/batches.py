"""Sends the requests of an agent that has `BatchModelRequests` in jobs.

That capability only says that jobs are wanted, and how. Its own wrapper keeps them in memory, so
each request here runs with a `_Stand` in its place. A request passes the agent's other wrappers
twice: once to be encoded for a job, and once to be given its reply.
"""

from __future__ import annotations

import dataclasses
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from decimal import Decimal
from typing import Any, Final
from weakref import WeakKeyDictionary

from pydantic_ai import ModelMessage, ModelResponse, RunContext, UserError
from pydantic_ai import durable_exec as durable
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.capabilities import AbstractCapability, BatchModelRequests, CombinedCapability
from pydantic_ai.models import (
    CompletedStreamedResponse,
    Model,
    ModelRequestParameters,
    StreamedResponse,
)
from pydantic_ai.models.batch import BatchRequest, BatchResult
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.test import TestModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings

from wf_core.ai.files import with_bytes
from wf_core.ai.model_calls import ModelCall
from wf_core.ai.options import AgentOptions
from wf_core.ai.prices import models_in
from wf_core.ai.providers import Encoded, job_for
from wf_core.ai.runs import AgentRun
from wf_core.bodies.host import Host
from wf_core.bodies.scope import current
from wf_core.handlers.jobs import Declared, JobOptions, Service, declare, declared_as
from wf_core.jobs.calls import JobCall
from wf_core.jobs.polls import StoredResult
from wf_core.runtime.event_loop import with_variables
from wf_core.values import encode, unpack
from wf_core.values.files import ENCODED_MARK

Answer = Callable[[Model, BatchRequest], Awaitable[ModelResponse]]

# pydantic-ai's default is far below the providers' limits, so it is taken to mean no limit.
_DEFAULT_MAX_REQUESTS: Final = BatchModelRequests.max_requests


def batching_in(root: AbstractCapability[Any] | None) -> BatchModelRequests | None:
    found: list[object] = []
    if root is not None:
        root.apply(found.append)
    return next((each for each in found if isinstance(each, BatchModelRequests)), None)


def waits_in_library(messages: list[ModelMessage]) -> bool:
    """Whether this request only polls a batch that pydantic-ai itself has submitted."""
    last = messages[-1] if messages else None
    is_suspended = isinstance(last, ModelResponse) and last.state == "suspended"
    return is_suspended and str(getattr(last, "provider_response_id", "")).startswith("batch:")


def answered_by(answer: Answer | None, params: durable.ModelRequestParams) -> Any:
    """The same request, for `answer` to serve. Without one, it is an ordinary request."""
    stand, ctx = None if answer is None else _Stand(answer), params.run_context
    root = ctx.root_capability
    assert root is not None
    if batching_in(root) is not None:
        root = root.visit_and_replace(lambda c: stand if isinstance(c, BatchModelRequests) else c)
    elif stand is not None:
        root = CombinedCapability([root, stand])
    return dataclasses.replace(params, run_context=dataclasses.replace(ctx, root_capability=root))


@dataclasses.dataclass
class _Stand(AbstractCapability[Any]):
    answer: Answer

    def get_wrapper_model(self, model: Model) -> Model:
        return _Answered(model, self.answer)


class _Answered(WrapperModel):
    def __init__(self, wrapped: Model, answer: Answer) -> None:
        super().__init__(wrapped)
        self._answer = answer

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        request = BatchRequest(
            custom_id="",
            messages=messages,
            model_settings=model_settings,
            model_request_parameters=model_request_parameters,
        )
        return await self._answer(self.wrapped, request)

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncIterator[StreamedResponse]:
        response = await self.request(messages, model_settings, model_request_parameters)
        yield CompletedStreamedResponse(
            response, model_request_parameters=model_request_parameters, replay_events=True
        )


class _HasEncoded(BaseException):
    """Carries a request out past the wrappers, which must not take it for a failure."""


class ModelJobCall(ModelCall, JobCall):
    # Runs the request through pydantic-ai, and gives its result as JSON.
    serve: Callable[[Answer], Any]

    async def request(self, context: Any) -> Encoded:
        has_files = ENCODED_MARK in self.identity

        async def stop_with_request(model: Model, request: BatchRequest) -> ModelResponse:
            settings = {**(model.settings or {}), **(request.model_settings or {})}
            most = settings.get("max_tokens")
            encoded = await model.batch_encode(await with_bytes(request) if has_files else request)
            raise _HasEncoded(Encoded(encoded, most if isinstance(most, int) else None))

        try:
            await with_variables(self.variables_for(context), self.serve(stop_with_request))
        except _HasEncoded as stop:
            found: Encoded = stop.args[0]
            return found
        raise UserError(
            "A capability's wrapper has answered in the model's place, so the request cannot go "
            "into a job. Put BatchModelRequests before that capability."
        )

    async def result_from(self, stored: StoredResult, context: Any) -> tuple[str, Any]:
        async def decode(model: Model, request: BatchRequest) -> ModelResponse:
            body = encode(unpack(stored.value)).decode()
            result = BatchResult(custom_id="", status="succeeded", body=body)
            response = model.batch_decode(result, request)
            response.usage.cost = None if stored.is_unpriced else Decimal(repr(stored.cost))
            return response

        return self.result_of(await with_variables(self.variables_for(context), self.serve(decode)))


class AgentJobs:
    """The services of one agent's models.

    :param model_of: Gives the model that has this name. The agent's own has the empty name.
    :param known: Gives the models by their names, as far as a session has opened them.
    """

    def __init__(
        self,
        agent: AbstractAgent[Any, Any],
        name: str,
        options: AgentOptions,
        model_of: Callable[[str, AsyncExitStack], Awaitable[Model]],
        known: Callable[[Host], Mapping[str, Model]],
    ) -> None:
        self._agent = agent
        self._options = options
        self._model_of = model_of
        self._known = known
        self._services = WeakKeyDictionary[Host, dict[tuple[int, str], Service | None]]()
        self._declared = Declared(f"{name}.model", self._open)
        if current.get() is None:
            declare(self._declared)

    def service_for(self, run: AgentRun, batching: BatchModelRequests | None) -> Service | None:
        """None if the request needs no job.

        An agent that no longer has `BatchModelRequests` still takes what its jobs have given.
        """
        assert run.model is not None
        if batching is None and not run.body.context.journal.jobs:
            return None
        host, model = run.body.host, models_in(run.model)[0]
        services, key = self._services.setdefault(host, {}), (id(model), repr(batching))
        if isinstance(model, TestModel | FunctionModel):
            return None
        if key not in services:
            names = (
                name for name, each in self._known(host).items() if models_in(each)[0] is model
            )
            name = next(names, None)
            is_declared = declared_as(self._declared.name) is self._declared
            is_own = batching == batching_in(self._agent.root_capability)
            about = _about(model, name if is_declared and is_own else None)
            service = self._service(model, batching, about)
            if service is None and batching is not None:
                raise host.mistake(
                    run.body.line,
                    f"the requests of a {type(run.model).__name__} cannot go into jobs. Use a "
                    "model of OpenAI's Responses API, Anthropic or Gemini, or leave "
                    "BatchModelRequests out.",
                )
            services[key] = service
        return services[key]

    @asynccontextmanager
    async def _open(self, about: str) -> AsyncIterator[Service | None]:
        batching, name = batching_in(self._agent.root_capability), about.partition(" ")[2]
        if " " not in about:
            yield None
            return
        async with AsyncExitStack() as clients:
            try:
                model = models_in(await self._model_of(name, clients))[0]
            except (UserError, ImportError):  # A session says what is wrong.
                model = None
            if model is None or _about(model, name) != about:
                yield None
            else:
                yield self._service(model, batching, about)

    def _service(
        self, model: Model, batching: BatchModelRequests | None, about: str
    ) -> Service | None:
        batching = batching or BatchModelRequests()
        job, most = job_for(model, self._options.prices), batching.max_requests
        options = JobOptions(
            max_requests=None if most == _DEFAULT_MAX_REQUESTS else most,
            poll_seconds=(
                batching.poll_interval.total_seconds(),
                batching.max_poll_interval.total_seconds(),
            ),
            deadline=self._options.deadline,
            max_submits=batching.max_resubmissions + 1,
        )
        return None if job is None else Service(job, options, lambda reply: reply, about)


def _about(model: Model, name: str | None) -> str:
    """Without a name, only a session can make the model again."""
    return model.model_id if name is None else f"{model.model_id} {name}"
