"""A request to a model, as a call: what ends it, and what the trace shows of it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
from msgspec import Raw
from pydantic_ai import ModelMessage, ModelRequest, messages
from pydantic_ai.durable_exec import is_non_retryable
from pydantic_ai.exceptions import FallbackExceptionGroup, ModelAPIError, ModelEmptyResponseError
from pydantic_ai.models import ModelRequestParameters

from wf_core.ai.calls import AgentCall
from wf_core.bodies.results import VALUE
from wf_core.errors import PermanentError, StopRun, members_of
from wf_core.handlers.policies import CachePolicy
from wf_core.identity.findings import NO_FINGERPRINT
from wf_core.journal.trace import Row
from wf_core.machine.cache import CachedCall
from wf_core.services.errors import signals_of
from wf_core.values import Json, encode, encode_sorted
from wf_core.values.exact import exact_identity
from wf_core.values.files import by_content
from wf_core.values.hidden import hidden_by_schema


class ProviderCall(AgentCall):
    """A call that reaches a model's provider. Its errors are read even if it has no retries."""

    def signals_of(self, error: BaseException) -> list[BaseException]:
        signals = signals_of(error)
        members = members_of(error)
        if is_non_retryable(error) and not any(
            isinstance(each, ModelEmptyResponseError) for each in members
        ):
            return [each if isinstance(each, StopRun) else PermanentError() for each in signals]
        return signals


class ModelCall(ProviderCall):
    """Its row has only what is new in the conversation, so the trace grows as that does."""

    role = "model"
    parameters: ModelRequestParameters
    # The request before it, if this one tells the model that its reply was refused.
    refused: ModelCall | None = None
    # Whether the agent has a fallback that must see an error first. See `fallbacks.py`.
    hands_errors_over = False

    def use_cache(self, policy: CachePolicy, request: object, servers: list[str | None]) -> None:
        """Two servers may use one name for different models, so the cache tells them apart."""
        name = b"body " + encode_sorted(self.callee.name)
        of_servers = exact_identity({"servers": servers})
        old, identity = (
            name + self.identity + of_servers,
            name + by_content(encode(request)) + of_servers,
        )
        self.asked = CachedCall(
            self.callee.name, policy, identity, NO_FINGERPRINT, lambda: (old, b"")
        )

    def may_leave_cache(self) -> bool:
        return True

    async def wait_until_made(self) -> None:
        if self.refused is not None:
            self.refused.leave_cache()
            self.refused = None
        await super().wait_until_made()

    def is_final(self, error: BaseException) -> bool:
        return self.hands_errors_over and isinstance(error, ModelAPIError | FallbackExceptionGroup)

    def take_output(self, output: Json) -> None:
        response = output[VALUE].get("response", output[VALUE])
        self._reply = {
            "model": response.get("model_name"),
            "messages": [each for part in response["parts"] for each in self._shown_part(part)],
            "input_tokens": response["usage"]["input_tokens"],
            "output_tokens": response["usage"]["output_tokens"],
        }
        super().take_output(output)

    def _shown_part(self, part: Json) -> Iterator[Json]:
        kind, output = part["part_kind"], self.parameters.output_object
        if "args" in part:
            tool = self.parameters.tool_defs.get(part["tool_name"])
            schema = {} if tool is None else tool.parameters_json_schema
            content = self._shown_json(part["args"] or {}, schema)
            yield {"kind": "tool call", "tool": part["tool_name"], "content": content}
        elif kind == "text" and output is not None:
            yield {
                "kind": "assistant",
                "content": self._shown_json(part["content"], output.json_schema),
            }
        elif kind in ("text", "thinking") and part["content"]:
            yield {"kind": "assistant" if kind == "text" else kind, "content": part["content"]}
        elif kind != "thinking":
            yield {"kind": kind}

    def _shown_json(self, given: Json | str, schema: Json) -> Any:
        marked = hidden_by_schema(schema)
        try:
            value = msgspec.json.decode(given) if isinstance(given, str) else given
        except msgspec.DecodeError:
            return "(not JSON, and it may hold a hidden value)" if marked else given
        hiding = self.body.hiding
        return hiding.shown(value, hiding.learn(value, value, marked))

    def trace(self, row: Row) -> None:
        if row.error is None:
            row.output = Raw(encode(self._reply))
        super().trace(row)


def new_messages(history: Sequence[ModelMessage]) -> list[Json]:
    """What the last request adds. The results of tools are left out, as they have rows."""
    requests = [message for message in history if isinstance(message, ModelRequest)]
    if not requests or history[-1] is not requests[-1]:
        return []
    found: list[Json] = []
    instructions = requests[-1].instructions
    if instructions and not any(each.instructions == instructions for each in requests[:-1]):
        found.append({"kind": "instructions", "content": instructions})
    for part in requests[-1].parts:
        if isinstance(part, messages.SystemPromptPart):
            found.append({"kind": "instructions", "content": part.content})
        elif isinstance(part, messages.UserPromptPart):
            contents = [part.content] if isinstance(part.content, str) else part.content
            found += [{"kind": "user", "content": _text_of(each)} for each in contents]
        elif _is_retry(part):
            found.append({"kind": "retry", "content": _without_inputs(part)})
    return found


def _text_of(content: Any) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, messages.TextContent):
        return content.content
    is_file = isinstance(content, messages.BinaryContent) and not content.data
    return f"({content.identifier if is_file else type(content).__name__})"


def _without_inputs(part: Any) -> str:
    """Why the model is asked to try again. A refused value may be a hidden one."""
    feedback = part.content
    if not isinstance(feedback, list):
        return str(feedback)
    return "\n".join(f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in feedback)


def refuses_reply(history: Sequence[ModelMessage]) -> bool:
    """Whether the last request asks the model to try again."""
    parts = history[-1].parts if history and isinstance(history[-1], ModelRequest) else ()
    return any(map(_is_retry, parts))


def _is_retry(part: object) -> bool:
    return isinstance(part, messages.RetryPromptPart) or bool(getattr(part, "retry", None))
