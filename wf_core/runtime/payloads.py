"""The payload that a handler is given, and how what it returns is read."""

from __future__ import annotations

import math
from numbers import Real
from typing import Any, Final

from wf_core.compiler.plan import CallStep
from wf_core.errors import RuleError, type_and_text
from wf_core.handlers.batches import elements_of
from wf_core.handlers.marks import NodeResult
from wf_core.handlers.policies import RateLimit
from wf_core.machine.effects import Batch, Call
from wf_core.values import Json, decode
from wf_core.values.conversion import to_json
from wf_core.values.notes import with_notes

_ENVELOPE: Final = frozenset({"outcome", "output"})


def call_handler(call: Call, context: object) -> Any:
    """Each attempt gets a fresh payload. Only a handler with type hints can use the notes."""
    if call.direct is not None:
        return call.direct.invoke(context)
    if isinstance(call, Batch):
        elements = [each.element() for each in call.elements]
        return elements[0].invoke_batch(elements, context)
    return call.step.handler.call(_fresh_payload(call), context)


def _fresh_payload(call: Call) -> Any:
    payload = decode(call.payload)
    return with_notes(payload, call.notes) if call.notes and call.step.handler.typed else payload


def estimated_tokens(call: Call, limit: RateLimit) -> int:
    """Raises `RuleError` if the handler's `tokens` function fails, or asks for too many."""
    if limit.tokens is None:
        return 0
    try:
        estimate = _estimate(call)
    except Exception as error:
        raise RuleError(f"its tokens function raised {': '.join(type_and_text(error))}") from error
    if not isinstance(estimate, Real) or not 0 <= float(estimate) < math.inf:
        raise RuleError(f"its tokens function gave {estimate!r:.80}. Have it give a count.")
    tokens = math.ceil(float(estimate))
    if tokens > limit.tokens:
        raise RuleError(
            f'it needs {tokens:,} tokens, and the rate limit "{limit.name}" allows only '
            f"{limit.tokens:,} at once. Send less in one call, or raise the limit."
        )
    return tokens


def _estimate(call: Call) -> object:
    if call.direct is not None:
        return call.direct.estimate_tokens()
    if isinstance(call, Batch):
        elements = [each.element() for each in call.elements]
        return elements[0].estimate_batch(elements)
    callee, typed = call.step.handler.callee, call.step.handler.typed
    if callee is None or callee.tokens is None or typed is None:
        return 0
    return callee.tokens(typed.arguments(_fresh_payload(call)))


def read_result(call: Call, returned: Any) -> tuple[str, Any]:
    """The outcome, and the output in its JSON form. For a batch, each element's or its error."""
    if call.direct is not None:
        return "ok", call.direct.store(returned)
    if isinstance(call, Batch):
        results = elements_of(returned, len(call.elements))
        return "ok", list(map(_read_element, call.elements, results))
    step = call.step
    outcome, output = "ok", returned
    if isinstance(returned, dict):
        if "outcome" in returned and _routes(step, returned):
            outcome, output = returned["outcome"], returned.get("output", {})
    elif isinstance(returned, NodeResult):
        outcome, output = returned.outcome, returned.output
    if step.handler.typed is not None:
        return str.__str__(outcome), step.handler.typed.store(output)
    return str.__str__(outcome), {} if output is None else to_json(output, "output")


def _read_element(call: Call, returned: Any) -> Json | BaseException:
    try:
        return returned if isinstance(returned, BaseException) else call.element().store(returned)
    except Exception as error:
        return error


def _routes(step: CallStep, returned: Json) -> bool:
    """Whether a dict that has the key `outcome` picks an edge, and is not just data."""
    outcome, typed = returned["outcome"], step.handler.typed
    if not isinstance(outcome, str) or not returned.keys() <= _ENVELOPE:
        return False
    if typed is not None and typed.wraps_result:
        return False
    is_whole_envelope = "output" in returned
    if outcome in step.links:
        return is_whole_envelope or typed is None or list(step.links) != ["ok"]
    # It fails as an undeclared outcome if it cannot be meant as data, or if data could not go on.
    return (is_whole_envelope and typed is None) or "ok" not in step.links
