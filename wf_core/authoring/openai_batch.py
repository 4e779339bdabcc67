"""`OpenAIBatch`: a ready-made job for the plain `openai` client."""

from __future__ import annotations

from importlib import import_module
from typing import Any, Final, Literal

from wf_core.errors import InvalidWorkflowError, RuleError
from wf_core.handlers.jobs import Measure, Priced
from wf_core.jobs.openai import OpenAIProtocol
from wf_core.runtime.context import context
from wf_core.services.replies import Price, estimate_in_job, priced_in_job
from wf_core.values import Json, encode

_URLS: Final = {
    "chat": "/v1/chat/completions",
    "responses": "/v1/responses",
    "embeddings": "/v1/embeddings",
}
_OUTPUT_LIMITS: Final = ("max_completion_tokens", "max_tokens", "max_output_tokens")
# What a line has besides its body.
_LINE_BYTES: Final = 120
_OF_CLIENT: Final = ("extra_headers", "extra_query", "timeout")
_GIVE_PRICE: Final = "Give OpenAIBatch(…, price=ModelPrice(input_mtok=, output_mtok=))."


class OpenAIBatch(OpenAIProtocol[dict[str, Any], Any]):
    """Sends requests through OpenAI's or Azure's Batch API. Give it to `wf.node`.

    A request is a dict of what the client's `create` takes, and a result is what that returns.

    :param client: An `AsyncOpenAI`, or the name of a resource that is one.
    :param api: Which `create` it stands for.
    :param price: The model's ordinary price, as a `genai_prices.types.ModelPrice`.
    """

    def __init__(
        self,
        client: Any,
        api: Literal["chat", "responses", "embeddings"] = "chat",
        *,
        price: Price | None = None,
    ) -> None:
        if api not in _URLS:
            raise InvalidWorkflowError(
                f'OpenAIBatch has no api {api!r:.80}. Give "chat", "responses" or "embeddings".'
            )
        if not isinstance(client, str) and not hasattr(client, "__aenter__"):
            raise InvalidWorkflowError(
                f"OpenAIBatch was given a {type(client).__name__}. Give it an AsyncOpenAI, or the "
                "name of a resource that is one."
            )
        self.client, self.url = client, _URLS[api]
        self._price = price

    def _client(self) -> Any:
        return context().resources[self.client] if isinstance(self.client, str) else self.client

    def _reply_class(self) -> Any:
        from openai.types import CreateEmbeddingResponse
        from openai.types.chat import ChatCompletion
        from openai.types.responses import Response

        classes = ChatCompletion, Response, CreateEmbeddingResponse
        return dict(zip(_URLS.values(), classes, strict=True))[self.url]

    def _hints(self) -> tuple[Any, ...]:
        return dict[str, Any], self._reply_class()

    def _body_of(self, request: Json) -> bytes:
        return encode(_with_extra_body(request))

    def _measure(self, request: Json) -> Measure:
        if (
            not isinstance(request, dict)
            or not isinstance(request.get("model"), str)
            or request.get("stream")
        ):
            raise RuleError('its request must be a dict that has a "model", and no "stream".')
        for name in request.keys() & _OF_CLIENT:
            raise RuleError(f"a request in a job cannot have {name}. Set that on the client.")
        given = request.get("input") if self.url == _URLS["embeddings"] else None
        has_many = isinstance(given, list) and given and not isinstance(given[0], int)
        return Measure(
            request["model"],
            len(encode(request)) + _LINE_BYTES,
            len(given) if has_many and given else 1,
        )

    def _estimate(self, request: Json) -> float:
        most = next((request[name] for name in _OUTPUT_LIMITS if name in request), None)
        most = 0 if self.url == _URLS["embeddings"] else most
        return estimate_in_job(
            request["model"], encode(request).decode(), most, self._price, _GIVE_PRICE
        )

    def _priced(self, body: Json) -> Priced:
        return priced_in_job(
            self._reply_class().model_construct(**body), body, self._price, _GIVE_PRICE
        )

    def _error_of(self, status: int, body: Json) -> Exception:
        """The exception that the client would have raised for an ordinary request."""
        import openai

        classes = (
            c
            for c in openai.APIStatusError.__subclasses__()
            if getattr(c, "status_code", None) == status
        )
        cls = next(classes, openai.InternalServerError if status >= 500 else openai.APIStatusError)
        http = import_module(openai.DefaultAsyncHttpxClient.__mro__[1].__module__.partition(".")[0])
        response = http.Response(status, json=body, request=http.Request("POST", self.url))
        return cls(
            f"Error code: {status} - {body}", response=response, body=body.get("error", body)
        )

    async def _ordinary(self, request: Json) -> Any:
        self._measure(request)
        client = self._open()
        reply = await client.post(
            self.url.removeprefix("/v1"),
            body=_with_extra_body(request),
            cast_to=self._reply_class(),
        )
        context().charge(reply, price=self._price)
        return reply


def _with_extra_body(request: Json) -> Json:
    own = {name: value for name, value in request.items() if name != "extra_body"}
    return own | dict(request.get("extra_body") or {})
