"""The jobs of agents, one class for each provider. A request is what `batch_encode` has given.

A result is the provider's own reply, as JSON. Only its call can decode that, with its request.
pydantic-ai's `batch_create` takes no tag, so the SDKs are used where a provider has one.
"""

from __future__ import annotations

import io
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from dataclasses import replace
from typing import Any, Final, NamedTuple

from pydantic_ai.exceptions import ModelAPIError
from pydantic_ai.models import Model
from pydantic_ai.models.batch import BatchRequest, BatchResult, EncodedBatchRequest

from wf_core.ai.prices import Prices, remedy_for
from wf_core.errors import RetryAfter
from wf_core.handlers.jobs import BatchJob, Measure, Priced
from wf_core.identity.agents import is_opened_by_user
from wf_core.jobs.filling import position_in
from wf_core.jobs.openai import CLOCK_SKEW_SECONDS, OpenAIProtocol
from wf_core.jobs.polls import MAX_SECONDS
from wf_core.services.replies import estimate_in_job, priced_in_job
from wf_core.values import Json, decode, encode

# What the longest id of a request adds to its size.
_ID_BYTES: Final = 40


class Encoded(NamedTuple):
    request: EncodedBatchRequest
    max_tokens: int | None


class ModelJob(BatchJob[Encoded, Any]):
    _is_for_models = True

    def __init__(self, model: Model, prices: Prices) -> None:
        self.model: Any = model
        self._prices = prices
        self._max_requests = model.batch_max_requests or 0
        self._max_bytes = model.batch_max_bytes or self._max_bytes

    def _opened(self) -> AbstractAsyncContextManager[Any]:
        """One that nobody opens must not be closed, as nobody would open it again."""
        return self.model if is_opened_by_user(self.model) else nullcontext()

    def _measure(self, request: Encoded) -> Measure:
        size = self.model.batch_request_size(request.request) + _ID_BYTES
        return Measure(request.request.group, size)

    def _estimate(self, request: Encoded) -> float:
        name, body = self.model.model_name, request.request.body
        price = self._prices.get(name)
        return estimate_in_job(name, body, request.max_tokens, price, remedy_for(name))

    def _priced(self, stored: Json) -> Priced:
        """Anthropic's reply is inside what pydantic-ai decodes."""
        name, reply = self.model.model_name, stored.get("message", stored)
        answered_as = reply.get("model") or reply.get("modelVersion") or name
        price = self._prices.get(answered_as) or self._prices.get(name)
        priced = priced_in_job(stored, reply, price, remedy_for(name))
        if priced.problem:  # A server may answer under another name.
            return priced_in_job(stored, reply | {"model": name}, price, remedy_for(name))
        return priced

    def _decoded_error(self, body: Json) -> Exception:
        result = BatchResult(custom_id="", status="errored", body=encode(body).decode())
        try:
            self.model.batch_decode(result, BatchRequest(custom_id="", messages=[]))
        except ModelAPIError as error:
            return error
        raise AssertionError("pydantic-ai has decoded an error as a response.")


class _OpenAIJob(ModelJob, OpenAIProtocol[Encoded, Any]):
    url = "/v1/responses"

    def _client(self) -> Any:
        return self.model.client

    def _body_of(self, request: Encoded) -> bytes:
        return request.request.body.encode()

    def _error_of(self, status: int, body: Json) -> Exception:
        return self._decoded_error({"status_code": status, "body": body})


class _AnthropicJob(ModelJob):
    """A job has no tag here. Once it has ended, the ids of its requests say whose it is."""

    @property
    def _batches(self) -> Any:
        return self.model.client.beta.messages.batches

    async def submit(self, requests: dict[str, Encoded], tag: str) -> str:
        named = [replace(each.request, custom_id=name) for name, each in requests.items()]
        return str((await self.model.batch_create(named)).id)

    async def find(self, tag: str) -> str | None:
        raise NotImplementedError("It needs more than the tag.")

    async def _find(self, tag: str, count: int, submitted_at: float) -> str | None:
        may_be_running = False
        async for job in self._batches.list(limit=100):
            age = job.created_at.timestamp() - submitted_at
            if age < -CLOCK_SKEW_SECONDS:
                break
            is_alike = sum(job.request_counts.model_dump().values()) == count
            if not is_alike or age > MAX_SECONDS + CLOCK_SKEW_SECONDS:
                continue
            if job.processing_status != "ended":
                may_be_running = True
            elif await self._has_tag(job.id, tag):
                return str(job.id)
        if may_be_running:
            raise RetryAfter(0)
        return None

    async def _has_tag(self, job: str, tag: str) -> bool:
        lines = await self._batches.results(job)
        try:
            return position_in(tag, (await anext(lines)).custom_id) is not None
        finally:
            await lines.close()

    async def results(self, job: str) -> Mapping[str, Any] | None:
        if (await self._batches.retrieve(job)).processing_status != "ended":
            return None
        results: dict[str, Any] = {}
        async for line in await self._batches.results(job):
            result = line.result.model_dump(mode="json", exclude_unset=True, warnings=False)
            if result["type"] == "succeeded":
                results[line.custom_id] = encode(result)
            elif result["type"] == "errored":
                results[line.custom_id] = self._decoded_error(result)
        return results

    async def cancel(self, job: str) -> None:
        await self._batches.cancel(job)


class _GeminiJob(ModelJob):
    """The tag is the job's display name, and the name of its uploaded file."""

    _ENDED: Final = ("SUCCEEDED", "PARTIALLY_SUCCEEDED", "FAILED", "CANCELLED", "EXPIRED")

    @property
    def _client(self) -> Any:
        return self.model.client.aio

    async def submit(self, requests: dict[str, Encoded], tag: str) -> str:
        data = io.BytesIO()
        for name, each in requests.items():
            data.write(b'{"key":%b,"request":%b}\n' % (encode(name), each.request.body.encode()))
        data.seek(0)
        about = {"name": f"files/{tag}", "mime_type": "application/jsonl"}
        file = await self._client.files.upload(file=data, config=about)
        once = {"display_name": tag, "http_options": {"retry_options": {"attempts": 1}}}
        model = self.model.model_name
        return str(
            (await self._client.batches.create(model=model, src=file.name, config=once)).name
        )

    async def find(self, tag: str) -> str | None:
        async for job in await self._client.batches.list(config={"page_size": 100}):
            if job.display_name == tag:
                return str(job.name)
        return None

    async def results(self, job: str) -> Mapping[str, Any] | None:
        found = await self._client.batches.get(name=job)
        if found.state is None or found.state.value.partition("_STATE_")[2] not in self._ENDED:
            return None
        if found.dest is None or found.dest.file_name is None:
            return {}
        content = await self._client.files.download(file=found.dest.file_name)
        return {
            line["key"]: encode(line["response"])
            if "response" in line
            else self._decoded_error(line.get("error") or {})
            for line in map(decode, filter(bytes.strip, io.BytesIO(content)))
        }

    async def cancel(self, job: str) -> None:
        await self._client.batches.cancel(name=job)

    async def _clean_up(self, tag: str, job: str) -> None:
        from google.genai.errors import ClientError

        with suppress(ClientError):  # It is a 403 or a 404 if there is no such file.
            await self._client.files.delete(name=f"files/{tag}")


_JOBS: Final[dict[str, type[ModelJob]]] = {
    "OpenAIResponsesModel": _OpenAIJob,
    "AnthropicModel": _AnthropicJob,
    "GoogleModel": _GeminiJob,
}


def job_for(model: Model, prices: Prices) -> ModelJob | None:
    """The classes are known by their names, as each needs its own SDK to be imported."""
    names = (cls.__name__ for cls in type(model).__mro__)
    found = next((_JOBS[name] for name in names if name in _JOBS), None)
    return None if found is None else found(model, prices)
