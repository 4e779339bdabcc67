"""What all the calls of an agent have in common."""

from __future__ import annotations

import contextvars
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, ClassVar

from msgspec import Raw
from opentelemetry import context as tracing
from opentelemetry import trace

from wf_core.ai.options import CallOptions
from wf_core.ai.runs import AgentRun
from wf_core.bodies.body import Body
from wf_core.bodies.calls import BodyCall
from wf_core.bodies.scope import current
from wf_core.handlers.callees import Callee
from wf_core.identity.findings import Carried
from wf_core.journal.keys import digest_of
from wf_core.journal.trace import Row
from wf_core.machine.cache import CachedCall
from wf_core.runtime.context import RuntimeContext
from wf_core.runtime.event_loop import with_variables
from wf_core.services.replies import CHARACTERS_PER_TOKEN
from wf_core.values import Json, decode, encode
from wf_core.values.hidden import Hidden, masked

# Makes one attempt, and gives its result as JSON.
Attempt = Callable[[RuntimeContext], Coroutine[Any, Any, Any]]


class AgentCall(BodyCall):
    """A call that is known by `identity`. Only `shown` goes into the trace.

    It runs with the context variables of the code that made it, as pydantic-ai expects.
    """

    role: ClassVar[str | None] = None

    def __init__(
        self,
        run: AgentRun,
        name: str,
        options: CallOptions,
        attempt: Attempt,
        identity: bytes,
        shown: Json,
        marked: Hidden = (),
    ) -> None:
        body, callee = run.body, callee_of(run.body, name, options)
        step = body.steps.of_call(callee)
        super().__init__(body.new_await(step, body.line), body.context, step)
        self.body, self.callee, self.function = body, callee, AgentCall
        self.was_made = False
        self._attempt = attempt
        self._variables = contextvars.copy_context()
        self.identity = identity
        self.digest = digest_of_call(run, name, options.version, identity)
        self.carried, self.carried_digests = (
            Carried(digests=run.deps.digests),
            run.deps.digests or None,
        )
        self.hidden = body.hiding.learn(shown, shown, marked)
        self.arguments, self.payload = shown, encode(shown)

    def invoke(self, context: Any) -> Awaitable[Any]:
        return with_variables(self.variables_for(context), self._attempt(context))

    def variables_for(self, context: RuntimeContext) -> contextvars.Context:
        self.was_made = True
        variables = self._variables.copy()
        variables.run(current.set, context)
        if trace.get_current_span().is_recording():
            variables.run(tracing.attach, tracing.get_current())
        return variables

    def estimate_tokens(self) -> object:
        return len(self.identity) // CHARACTERS_PER_TOKEN

    def is_as_asked(self, asked: CachedCall) -> bool:
        return True

    def _without_hidden(self, value: Any) -> Any:
        """A model may repeat a hidden value inside any text."""
        hiding = self.body.hiding
        if not hiding.has_texts:
            return value
        if isinstance(value, str):
            return masked(value, hiding.texts_within(value))
        if isinstance(value, dict):
            return {name: self._without_hidden(member) for name, member in value.items()}
        return list(map(self._without_hidden, value)) if isinstance(value, list) else value

    def trace(self, row: Row) -> None:
        row.role = self.role
        if self.body.hiding.has_texts:
            row.resolved_input, row.output = (
                Raw(encode(self._without_hidden(decode(each))))
                for each in (row.resolved_input, row.output)
            )
        super().trace(row)


def digest_of_call(run: AgentRun, name: str, version: bytes, identity: bytes) -> str:
    """It is the same in a loop of another name, so that `max_repeats` notices a renamed one."""
    frame, is_old_run = run.body.frame, run.body.context.journal.rules.agents_know_their_frame
    key = run.key if is_old_run else run.key.removeprefix(frame.id)
    return digest_of(encode(name) + version + frame.item_digest + encode(key) + identity)


def callee_of(body: Body, name: str, options: CallOptions) -> Callee:
    return body.steps.cached((AgentCall, name, options), _new_callee, name, options)


def _new_callee(name: str, options: CallOptions) -> Callee:
    return Callee(
        name=name,
        signature=None,
        result=None,
        version=options.version,
        retries=options.retries,
        timeout=options.timeout,
        limit=options.limit,
        cache=options.cache,
    )
