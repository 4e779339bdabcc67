"""The capability that makes an agent's requests and tool calls recorded calls."""

from __future__ import annotations

import asyncio
import copy
import functools
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack, nullcontext
from datetime import timedelta
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

from genai_prices.types import ModelPrice
from pydantic_ai import (
    AbstractToolset,
    AgentRunError,
    AgentRunResult,
    DeferredToolRequests,
    DeferredToolResults,
    ExternalToolset,
    FunctionToolset,
    ModelMessage,
    ModelResponse,
    RunContext,
    RunUsage,
    ToolCallPart,
    ToolDefinition,
    UnexpectedModelBehavior,
    UserError,
    UserPromptNode,
)
from pydantic_ai import durable_exec as durable
from pydantic_ai.agent import AbstractAgent, EventStreamHandler
from pydantic_ai.capabilities import (
    AbstractCapability,
    CapabilityOrdering,
    CombinedCapability,
    Instrumentation,
    ValidatedToolArgs,
    WrapModelRequestHandler,
    WrapRunHandler,
    WrapToolExecuteHandler,
)
from pydantic_ai.models import Model, ModelRequestContext, ModelResolutionContext, infer_model
from pydantic_ai.tools import AgentDepsT

from wf_core.ai.approvals import Approvals
from wf_core.ai.backend import Backend, sent_call
from wf_core.ai.batches import AgentJobs
from wf_core.ai.calls import callee_of
from wf_core.ai.fallbacks import AfterFallbacks
from wf_core.ai.files import as_content, refer_to_files_in
from wf_core.ai.options import checked_options
from wf_core.ai.prices import charge_response, require_price
from wf_core.ai.runs import AgentRun, current_run, new_run, open_run, running_tool
from wf_core.bodies.host import Host
from wf_core.bodies.questions import wait
from wf_core.bodies.scope import current
from wf_core.errors import CallerError, causes_of
from wf_core.handlers.policies import RateLimit
from wf_core.runtime.context import RuntimeContext


class Durability(durable.BaseDurabilityCapability[AgentDepsT]):
    """Records an agent's model requests and tool calls when it runs in a body.

    A tool that needs approval becomes a question. Outside a run, the agent is an ordinary one.

    :param retry: How often a failed model request is tried again. A 429 uses up no retry.
    :param timeout_seconds: How long one attempt of a model request may take.
    :param limit: A rate limit for its model requests.
    :param cache: How long later runs may use the response to an equal request.
    :param prices: By a model's name, for those that `genai-prices` does not know, or has wrong.
    :param deadline: With `BatchModelRequests`: how long a request may wait in jobs. It is then sent
        as an ordinary one.
    :param assignees: Who may answer its approvals.
    :param models: Further models that a run may choose, by a name of yours.
    :param event_stream_handler: Gets its events, each once.
    :param name: What its calls are named after. The default is the agent's name.
    """

    # By this, a body knows that an agent's calls are recorded.
    records_calls: ClassVar = True
    engine_spec: ClassVar = durable.DurabilityEngineSpec(
        engine_name="wf-airflow",
        durable_unit_noun="call",
        durable_container_noun="body",
        codec=durable.JSON_CODEC,
        # So a replay starts no MCP server, and a server that fails to start fails a call.
        toolset_lifecycles={
            "function": "enter-always",
            "mcp": "enter-in-durable-unit",
            "dynamic": "enter-never",
        },
        unsupported_runtime_toolset_kinds=frozenset({"function", "mcp", "dynamic"}),
    )

    def __init__(
        self,
        *,
        retry: int = 2,
        timeout_seconds: float | timedelta | None = None,
        limit: RateLimit | None = None,
        cache: timedelta | float | None = None,
        prices: Mapping[str, ModelPrice] | None = None,
        deadline: float | timedelta | None = None,
        assignees: Sequence[str] = (),
        models: Mapping[str, Model] | None = None,
        event_stream_handler: EventStreamHandler[AgentDepsT] | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(models=models, event_stream_handler=event_stream_handler, name=name)
        self._options = checked_options(
            retry, timeout_seconds, limit, cache, prices, assignees, deadline
        )
        self._models = dict(models or {})
        self._jobs: AgentJobs | None = None
        self._open_models = WeakKeyDictionary[Host, dict[str, asyncio.Task[Model]]]()

    @property
    def in_durable_context(self) -> bool:
        return new_run() is not None

    def for_agent(self, agent: AbstractAgent[AgentDepsT, Any]) -> AbstractCapability[AgentDepsT]:
        around = _QuietReplay[AgentDepsT](), AfterFallbacks[AgentDepsT]()
        bound = copy.copy(self)
        bound._jobs = AgentJobs(
            agent,
            self.name or agent.name or "",
            self._options,
            functools.partial(self._model_named, agent),
            functools.partial(self._models_known, agent),
        )
        return CombinedCapability([*around, super(Durability, bound).for_agent(agent)])

    def get_durable_operation_backend(self) -> Backend:
        return Backend(self.name, self._options, self._jobs)

    def get_wrapper_toolset(
        self, toolset: AbstractToolset[AgentDepsT]
    ) -> AbstractToolset[AgentDepsT] | None:
        wrapped = super().get_wrapper_toolset(toolset)
        if self.in_durable_context:
            (wrapped or toolset).visit_and_replace(require_recorded)
        return wrapped

    def get_default_run_id(self) -> str | None:
        run = new_run()
        return None if run is None else run.next_id()

    def get_default_conversation_id(self, run_id: str) -> str | None:
        return durable.conversation_id_from_run_id(run_id) if self.in_durable_context else None

    async def wrap_run(
        self, ctx: RunContext[AgentDepsT], *, handler: WrapRunHandler
    ) -> AgentRunResult[Any]:
        run = new_run()
        if run is None:
            return await handler()
        requests = callee_of(run.body, f"{self.name}.model", self._options.requests)
        step = run.body.steps.of_call(requests)
        run.is_open, token = True, open_run.set(run)
        try:
            async with run.running():
                await run.take_key(step, ctx.prompt, ctx.deps)
                result = await super().wrap_run(ctx, handler=handler)
        except Exception as error:
            if run.last_request is not None and _has_refused_reply(run, error):
                run.last_request.leave_cache()
                if isinstance(error, UnexpectedModelBehavior):
                    run.body.refused_results.append((run.last_request.key, error))
            raise
        finally:
            open_run.reset(token)
        stamp_messages(result.new_messages())
        return result

    async def wrap_model_request(
        self,
        ctx: RunContext[AgentDepsT],
        *,
        request_context: ModelRequestContext,
        handler: WrapModelRequestHandler,
    ) -> ModelResponse:
        """Inside a handler nothing is recorded, but the handler's call is charged."""
        context, prices = current.get(), self._options.prices
        if self.in_durable_context or not isinstance(context, RuntimeContext):
            response = await super().wrap_model_request(
                ctx, request_context=request_context, handler=handler
            )
        else:
            require_price(context, request_context.model, prices)
            response = await handler(request_context)
            charge_response(context, request_context.model, response, prices)
        tool = running_tool.get()
        if tool is not None:
            added = RunUsage(requests=1)
            added.incr(response.usage)
            tool.note_charged(ctx.usage, added)
        return response

    async def before_node_run(self, ctx: RunContext[AgentDepsT], *, node: Any) -> Any:
        if isinstance(node, UserPromptNode):
            node.user_prompt = await as_content(node.user_prompt)
        return await super().before_node_run(ctx, node=node)

    async def before_model_request(
        self, ctx: RunContext[AgentDepsT], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        await refer_to_files_in(request_context.messages)
        return await super().before_model_request(ctx, request_context)

    async def prepare_model_request(
        self, ctx: RunContext[AgentDepsT], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        if self.in_durable_context:
            run = current_run()
            run.model, run.model_id = request_context.model, request_context.model_id
        return await super().prepare_model_request(ctx, request_context)

    async def wrap_tool_execute(
        self,
        ctx: RunContext[AgentDepsT],
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: ValidatedToolArgs,
        handler: WrapToolExecuteHandler,
    ) -> Any:
        token = sent_call.set(call)
        run = open_run.get() if tool_def.durable is False else None
        if run is not None:
            run.body_tools_begun += 1
        try:
            return await super().wrap_tool_execute(
                ctx, call=call, tool_def=tool_def, args=args, handler=handler
            )
        finally:
            sent_call.reset(token)
            if run is not None:
                run.body_tools_ended += 1

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[AgentDepsT], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        if not self.in_durable_context or not requests.approvals:
            return None
        approvals = Approvals(current_run(), ctx, self.name, self._options.assignees)
        return await approvals.ask_all(requests)

    async def durable_sleep(self, seconds: float) -> None:
        run = current_run()
        await run.perform(lambda: wait(run.body, run.body.line, max(seconds, 0), None))

    async def resolve_model_id(
        self, ctx: ModelResolutionContext[AgentDepsT], *, model_id: str
    ) -> Model | None:
        """All items share one model of a name, and so its connections."""
        registered = await super().resolve_model_id(ctx, model_id=model_id)
        if registered is not None:
            return registered
        run = new_run() or open_run.get()
        if run is None:
            return await self._build_model(model_id)
        host = run.body.host
        models = self._open_models.setdefault(host, {})
        if model_id not in models:
            models[model_id] = host.start_task(self._open_model(run, model_id))
        return await asyncio.shield(models[model_id])

    async def _open_model(self, run: AgentRun, model_id: str) -> Model:
        host = run.body.host
        try:
            model = await self._build_model(model_id) or infer_model(model_id)
        except UserError as error:
            cause = f'the agent "{self.name}" cannot use "{model_id}": {error}'
            raise host.mistake(run.body.line, cause) from error
        return await host.clients.enter_async_context(model)

    async def _model_named(
        self, agent: AbstractAgent[AgentDepsT, Any], name: str, clients: AsyncExitStack
    ) -> Model:
        found = self._models.get(name) if name else agent.model
        if isinstance(found, Model):
            return found
        return await clients.enter_async_context(await self._build_model(name) or infer_model(name))

    def _models_known(self, agent: AbstractAgent[AgentDepsT, Any], host: Host) -> dict[str, Model]:
        opening = self._open_models.get(host, {}).items()
        opened = {
            name: task.result() for name, task in opening if task.done() and not task.exception()
        }
        return ({"": agent.model} if isinstance(agent.model, Model) else {}) | self._models | opened

    async def _build_model(self, model_id: str) -> Model | None:
        """None leaves it to pydantic-ai, which takes the key from the environment."""
        return None


def _has_refused_reply(run: AgentRun, error: Exception) -> bool:
    """Whether a run has failed on the model's last reply, as when a validator raises."""
    if isinstance(error, UnexpectedModelBehavior):
        return True
    causes = set(map(id, causes_of(error)))
    is_of_call = any(id(failed.error) in causes for failed in run.body.failures)
    return not is_of_call and not isinstance(error, AgentRunError | CallerError | TimeoutError)


class _QuietReplay(AbstractCapability[AgentDepsT]):
    """Has pydantic-ai's own instrumentation send no span for what is only replayed."""

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="outermost", wraps=[Instrumentation])

    async def wrap_run(
        self, ctx: RunContext[AgentDepsT], *, handler: WrapRunHandler
    ) -> AgentRunResult[Any]:
        with nullcontext() if new_run() is None else durable.replay_scope():
            return await handler()


# What is read from an agent as a whole, and from its messages.


def require_recorded(toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
    """Refuse a toolset that pydantic-ai has not wrapped. Each resume would run its tools."""
    is_opted_out = isinstance(toolset, FunctionToolset) and all(
        tool.durable is False for tool in toolset.tools.values()
    )
    # The tools of an `ExternalToolset` are run by the agent's caller.
    if not is_opted_out and not isinstance(toolset, ExternalToolset):
        raise UserError(
            f"The calls of {toolset.label} cannot be recorded. Give the Agent itself a "
            "FunctionToolset, an MCPToolset or DynamicToolset(lambda ctx: …), each with an id."
        )
    return toolset


def stamp_messages(messages: Sequence[ModelMessage]) -> None:
    """Give a run's messages the recorded times of its responses, so that a replay's are equal."""
    responses = [message for message in messages if isinstance(message, ModelResponse)]
    time = responses[-1].timestamp if responses else None
    for message in reversed(messages) if responses else ():
        if isinstance(message, ModelResponse):
            time = message.timestamp
        for each in (message, *message.parts):
            if hasattr(each, "timestamp") and not isinstance(message, ModelResponse):
                each.timestamp = time
