"""What all the calls of an agent have in common."""

from __future__ import annotations

import contextvars
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, ClassVar, Final

from msgspec import Raw
from opentelemetry import context as tracing
from opentelemetry import trace

from wf_core.ai.options import CallOptions
from wf_core.ai.runs import AgentRun
from wf_core.bodies.body import Body
from wf_core.bodies.calling import step_of
from wf_core.bodies.calls import BodyCall
from wf_core.bodies.scope import current
from wf_core.compiler.redaction import Hidden, masked
from wf_core.handlers.callees import Callee
from wf_core.identity.findings import Carried
from wf_core.journal.keys import digest_of
from wf_core.journal.trace import Row
from wf_core.machine.cache_key import CachedCall
from wf_core.machine.effects import Call
from wf_core.runtime.context import RuntimeContext
from wf_core.runtime.event_loop import with_variables
from wf_core.values import Json, decode, encode

# Makes one attempt, and gives its result as JSON.
Attempt = Callable[[RuntimeContext], Coroutine[Any, Any, Any]]

_CHARACTERS_PER_TOKEN: Final = 4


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
        step = step_of(body.steps, callee, is_threaded=False)
        super().__init__(body, step, callee, AgentCall, body.line)
        self.was_made = False
        self._attempt = attempt
        self._variables = contextvars.copy_context()
        self._identity = identity
        self._digest = digest_of_call(run, name, options.version, identity)
        self._carried = Carried(digests=run.deps.digests)
        self._hidden = body.hiding.learn(shown, shown, marked)
        self._arguments, self._payload = shown, encode(shown)

    def run(self) -> Coroutine[Any, Any, Any]:
        return self._run()

    def invoke(self, context: Any) -> Awaitable[Any]:
        return with_variables(self._variables_for(context), self._attempt(context))

    def _variables_for(self, context: RuntimeContext) -> contextvars.Context:
        self.was_made = True
        variables = self._variables.copy()
        variables.run(current.set, context)
        if trace.get_current_span().is_recording():
            variables.run(tracing.attach, tracing.get_current())
        return variables

    def estimate_tokens(self) -> object:
        return len(self._identity) // _CHARACTERS_PER_TOKEN

    def _is_as_asked(self, asked: CachedCall) -> bool:
        return True

    def _without_hidden(self, value: Any) -> Any:
        """A model may repeat a hidden value inside any text."""
        hiding = self._body.hiding
        if not hiding.has_texts:
            return value
        if isinstance(value, str):
            return masked(value, hiding.texts_within(value))
        if isinstance(value, dict):
            return {name: self._without_hidden(member) for name, member in value.items()}
        return list(map(self._without_hidden, value)) if isinstance(value, list) else value

    def _row(self, call: Call, output: Raw, error: str | None) -> Row:
        row = super()._row(call, output, error)
        row.role = self.role
        if self._body.hiding.has_texts:
            row.resolved_input, row.output = (
                Raw(encode(self._without_hidden(decode(each))))
                for each in (row.resolved_input, row.output)
            )
        return row


def digest_of_call(run: AgentRun, name: str, version: bytes, identity: bytes) -> str:
    return digest_of(
        encode(name) + version + run.body.frame.item_digest + encode(run.key) + identity
    )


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
