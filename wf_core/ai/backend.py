"""Turns each of pydantic-ai's operations into a recorded call."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Final

from pydantic_ai import ModelResponse, RunUsage, ToolCallPart
from pydantic_ai import durable_exec as durable
from pydantic_ai.models import Model
from pydantic_ai.settings import ModelSettings
from pydantic_core import to_jsonable_python

from wf_core.ai.batches import (
    AgentJobs,
    Answer,
    ModelJobCall,
    answered_by,
    batching_in,
    waits_in_library,
)
from wf_core.ai.calls import AgentCall
from wf_core.ai.files import with_bytes, with_references
from wf_core.ai.identity import identity_of, plain_form
from wf_core.ai.model_calls import ModelCall, ProviderCall, new_messages, refuses_reply
from wf_core.ai.options import AgentOptions, CallOptions
from wf_core.ai.prices import charge_response, charge_usage, models_in, require_price
from wf_core.ai.runs import AgentRun, DepsWatch, current_run
from wf_core.ai.tool_calls import ToolCall
from wf_core.handlers.callees import Callee
from wf_core.handlers.marks import handler_of
from wf_core.runtime.context import RuntimeContext
from wf_core.values import Json, encode_sorted
from wf_core.values.files import ENCODED_MARK, by_content
from wf_core.values.hidden import hidden_by_schema

Operation = durable.DurableOperation[Any, Any, Any]
_ToolParams = durable.ToolsetCallToolParams | durable.DynamicToolsetCallToolParams

# The tool call that is being executed, as the model sent it.
sent_call: Final[ContextVar[ToolCallPart | None]] = ContextVar("wf_sent_call", default=None)
# These settings change how a request is sent, and not what is asked.
_TRANSPORT: Final = ("timeout", "request_timeout", "first_event_timeout", "max_retries")


class Backend(durable.DurableOperationBackend[Json]):
    def __init__(self, agent: str, options: AgentOptions, jobs: AgentJobs | None) -> None:
        self._jobs = jobs
        self._agent = agent
        self._options = options

    def bind(self, operation: Operation) -> _BoundOperation:
        return _BoundOperation(operation, self._agent, self._options, self._jobs)

    def config_for_tool(self, operation: Operation, *, tool: object, tool_name: str) -> Json:
        return {}

    def registrations(self) -> Sequence[Callable[..., object]]:
        return ()


@dataclass
class _BoundOperation:
    operation: Operation
    agent: str
    options: AgentOptions
    jobs: AgentJobs | None

    async def __call__(self, params: Any, *, config: object = None) -> Any:
        run, kind = current_run(), self.operation.operation_id
        if isinstance(kind, durable.ModelRequestId):
            stored = await self._make(run, self._model_call(run, params))
        elif isinstance(kind, durable.ToolsetCallToolId):
            stored = await self._call_tool(run, params)
        else:
            stored = await self._make(run, self._other_call(run, params))
        return self.operation.result_codec.load(stored)

    async def _make(self, run: AgentRun, call: AgentCall) -> Any:
        try:
            return await run.perform(call.run)
        finally:
            durable.record_durable_unit(executed=call.was_made)

    async def _handle(self, params: Any) -> Any:
        with durable.durable_unit_scope():
            return await self.operation.handler(params)

    def _model_call(self, run: AgentRun, params: durable.ModelRequestParams) -> ModelCall:
        model, prices, chain = run.model, self.options.prices, run.chain
        assert model is not None
        sent = dataclasses.replace(params, model_settings=_without_sdk_retries(model, params))

        jobs = None if waits_in_library(params.messages) else self.jobs
        batching = None if jobs is None else batching_in(params.run_context.root_capability)
        service = None if jobs is None else jobs.service_for(run, batching)

        async def serve(answer: Answer) -> Any:
            asked = dataclasses.replace(params, model_settings=_asked(params.model_settings))
            return self.operation.result_codec.dump(await self._handle(answered_by(answer, asked)))

        async def attempt(context: RuntimeContext) -> Any:
            require_price(context, model, prices)
            if chain is not None and chain.error is not None:
                error, chain.error = chain.error, None
                raise error
            whole = sent
            if ENCODED_MARK in call.identity:
                whole = dataclasses.replace(sent, messages=await with_bytes(sent.messages))
            result = await self._handle(whole if batching is None else answered_by(None, whole))
            response = result if isinstance(result, ModelResponse) else result.response
            charge_response(context, model, response, prices)
            return self.operation.result_codec.dump(result)

        settings = _asked(params.model_settings)
        models = [[each.model_id, _asked(each.settings)] for each in models_in(model)]
        request = plain_form(models, settings, params.model_request_parameters, params.messages)
        shown = {"model": model.model_name, "messages": new_messages(params.run_context.messages)}
        name = f"{self.agent}.model"
        options = self.options.requests
        kind = ModelCall if service is None else ModelJobCall
        call = kind(run, name, options, attempt, by_content(encode_sorted(request)), shown)
        if isinstance(call, ModelJobCall) and service is not None:
            call.service, call.serve, call.may_join = service, serve, batching is not None
        call.parameters = params.model_request_parameters
        if options.cache is not None and run.body.host.context.cache is not None:
            call.use_cache(options.cache, request, [each.base_url for each in models_in(model)])
            if isinstance(run.last_request, ModelCall) and refuses_reply(
                params.run_context.messages
            ):
                call.refused = run.last_request
        if chain is not None and not chain.has_ended:
            call.hands_errors_over = True
            chain.tried.append((call, run.model_id or params.model_id or model))
        run.last_request = call
        return call

    async def _call_tool(self, run: AgentRun, params: _ToolParams) -> Any:
        sent, body = sent_call.get(), run.body
        tool = getattr(params, "tool", None)
        definition = getattr(tool or params, "tool_def", None)
        name = params.name if sent is None else sent.tool_name
        function = _function_of(tool)
        callee = None if function is None else handler_of(function).callee
        watch = DepsWatch(run, params.ctx.deps, name, function)
        options = _tool_options(run, name, callee)
        approval = run.approvals.pop(params.ctx.tool_call_id or "", None)
        if approval is not None:
            identity, options = (
                approval.encode(),
                dataclasses.replace(options, retries=0, version=b""),
            )
        else:
            arguments = params.tool_args if sent is None else sent.args_as_dict()
            identity = identity_of(arguments, params.ctx.tool_call_approved)

        async def attempt(context: RuntimeContext) -> Any:
            # A replay skips the tool, so what it adds to the run's usage is a part of its result.
            start, usage = copy.deepcopy(params.ctx.usage), copy.deepcopy(params.ctx.usage)
            call.usage, call.charged = usage, RunUsage()
            own = dataclasses.replace(params, ctx=dataclasses.replace(params.ctx, usage=usage))
            watch.begin()
            try:
                outcome = await with_references(await self._handle(own))
            finally:
                added = usage - start
                if added.requests > call.charged.requests:
                    charge_usage(context, added - call.charged, f"the agent that {name} runs")
            stored: Any = self.operation.result_codec.dump(outcome)
            if "result" in stored:
                body.hiding.learn(outcome.result, stored["result"])
            has_added, write = added != RunUsage(), watch.end()
            return {
                "outcome": stored,
                "usage": durable.JSON_CODEC.dump(RunUsage, added) if has_added else None,
                **({} if write is None else {"wrote": write}),
            }

        shown = to_jsonable_python(
            params.tool_args, serialize_unknown=True, bytes_mode="base64", inf_nan_mode="strings"
        )
        marked = hidden_by_schema(definition.parameters_json_schema) if definition else ()
        call = ToolCall(run, f"{self.agent}.{name}", options, attempt, identity, shown, marked)
        if callee is not None and callee.tokens is not None:
            call.estimate = functools.partial(callee.tokens, params.tool_args)
        call.is_approved, call.deps_watch = approval is not None, watch
        result = await self._make(run, call)
        if result["usage"] is not None:
            added = durable.JSON_CODEC.load(RunUsage, result["usage"])
            params.ctx.usage.incr(added)
            if run.tool is not None:
                run.tool.note_charged(params.ctx.usage, added)
        return result["outcome"]

    def _other_call(self, run: AgentRun, params: Any) -> AgentCall:
        """Such as listing an MCP server's tools, or compacting messages."""
        operation, model = self.operation, run.model
        is_for_model = operation.config_role == "model"

        async def attempt(context: RuntimeContext) -> Any:
            result = await self._handle(params)
            usage = getattr(result, "usage_delta", None)
            if isinstance(result, ModelResponse) and model is not None:
                charge_response(context, model, result, self.options.prices)
            elif usage is not None and usage.requests:
                charge_usage(context, usage, f"the model that {name} uses")
            return operation.result_codec.dump(result)

        full_name = durable.JournalOperationNamer("").operation_name(operation.operation_id)
        name = self.agent + full_name.replace("__", ".")
        identity = identity_of(operation.cache_identity.project(params))
        requests = self.options.requests
        options = dataclasses.replace(requests, cache=None) if is_for_model else CallOptions()
        kind = ProviderCall if is_for_model else AgentCall
        return kind(run, name, options, attempt, identity, {})


def _asked(settings: ModelSettings | None) -> Any:
    return {name: value for name, value in (settings or {}).items() if name not in _TRANSPORT}


def _without_sdk_retries(model: Model, params: durable.ModelRequestParams) -> ModelSettings | None:
    """A client's own retries would pass the rate limit and the trace by."""
    if any("max_retries" in each.unsupported_settings for each in models_in(model)):
        return params.model_settings
    return {"max_retries": 0, **(params.model_settings or {})}


def _function_of(tool: Any) -> Callable[..., Any] | None:
    schema = getattr(getattr(tool, "call_func", None), "__self__", None)
    return getattr(schema, "function", None)


def _tool_options(run: AgentRun, name: str, callee: Callee | None) -> CallOptions:
    if callee is None:
        return CallOptions()
    if callee.cache or callee.batch or callee.job or callee.undoes:
        raise run.body.host.mistake(
            run.body.line,
            f'the tool "{name}" cannot have cache, batch or undoes. Await that handler in an async '
            "tool that has durable=False.",
        )
    return CallOptions(callee.retries, callee.timeout, callee.limit, version=callee.version)
