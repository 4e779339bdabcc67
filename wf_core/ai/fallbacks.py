"""Lets an agent's `ModelFallback` see a model's error before the engine acts on it.

With such a fallback, each model gets one attempt, and its call fails at once with any error. If a
later model answers, that is all. If all have failed, the most hopeful one is asked again, in a call
that waits, retries or stops the run as any other does. That call begins with the error that the
model has just given, so the request is not repeated before its time.

A `FallbackModel` needs none of this, as it tries all its models inside one call.
"""

from __future__ import annotations

from typing import Any

from pydantic_ai import ModelResponse, RetryModelRequest, RunContext
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering, ModelFallback
from pydantic_ai.exceptions import FallbackExceptionGroup, ModelAPIError
from pydantic_ai.models import ModelRequestContext
from pydantic_ai.tools import AgentDepsT

from wf_core.ai.runs import Chain, current_run, new_run
from wf_core.errors import PermanentError, StopRun
from wf_core.journal.records import Forgot
from wf_core.services.errors import most_hopeful


class AfterFallbacks(AbstractCapability[AgentDepsT]):
    """It is the outermost capability, so it gets only the errors that no other has dealt with."""

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="outermost")

    async def before_model_request(
        self, ctx: RunContext[AgentDepsT], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        if new_run() is not None:
            run = current_run()
            is_old_run = run.body.context.journal.rules.fallbacks_come_last
            run.chain = Chain() if _has_fallback(ctx) and not is_old_run else None
        return request_context

    async def on_model_request_error(
        self, ctx: RunContext[AgentDepsT], *, request_context: ModelRequestContext, error: Exception
    ) -> ModelResponse:
        chain = None if new_run() is None else current_run().chain
        is_of_model = isinstance(error, ModelAPIError | FallbackExceptionGroup)
        if chain is None or chain.has_ended or not is_of_model:
            raise error
        failed = {
            call.signals_of(call.failure.error)[0]: (call, model)
            for call, model in chain.tried
            if call.failure
        }
        signal = most_hopeful(list(failed)) if failed else None
        if signal is None or isinstance(signal, PermanentError):
            raise error
        call, model = failed[signal]
        if isinstance(signal, StopRun) and call.was_made:
            # A resume must ask each model again, as any of the accounts may have been fixed.
            call.context.record(Forgot([each.key for each, _ in failed.values()]))
        chain.has_ended, chain.error = True, call.error
        raise RetryModelRequest(model)


def _has_fallback(ctx: RunContext[Any]) -> bool:
    found: list[object] = []
    if ctx.root_capability is not None:
        ctx.root_capability.apply(found.append)
    return any(isinstance(each, ModelFallback) for each in found)
