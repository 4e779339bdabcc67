"""OpenAI's Batch API, which Azure speaks too. It is given a client, and imports `openai` only then.

A job is an uploaded file with a request on each line. Its tag is in the job's metadata, and is the
name of that file.
"""

from __future__ import annotations

import io
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from typing import Any, Final

from wf_core.errors import RetryAfter
from wf_core.handlers.jobs import BatchJob, Request, Result
from wf_core.jobs.filling import time_in
from wf_core.values import Json, decode, encode

# The clocks of this machine and of the service may differ by this much.
CLOCK_SKEW_SECONDS: Final = 900
_TAG: Final = "wf_tag"
_ENDED: Final = ("completed", "failed", "expired", "cancelled")
_NOT_RUN: Final = ("batch_expired", "batch_cancelled")
_FULL_QUEUE: Final = ("token_limit_exceeded", "request_limit_exceeded")


class OpenAIProtocol(BatchJob[Request, Result]):
    """A subclass says what a request's body is, and what a reply or an error stands for."""

    _is_for_models = True
    _max_requests = 50_000
    _max_bytes = 200_000_000

    url: str

    def _client(self) -> Any:
        raise NotImplementedError

    def _body_of(self, request: Request) -> bytes:
        raise NotImplementedError

    def _error_of(self, status: int, body: Json) -> Exception:
        raise NotImplementedError

    def _open(self) -> Any:
        """A client's own retry could make a second job."""
        return self._client().with_options(max_retries=0)

    async def submit(self, requests: dict[str, Request], tag: str) -> str:
        client, line = self._open(), b'{"custom_id":%b,"method":"POST","url":%b,"body":%b}\n'
        data = io.BytesIO()
        for name, request in requests.items():
            data.write(line % (encode(name), encode(self.url), self._body_of(request)))
        file = await client.files.create(file=(f"{tag}.jsonl", data), purpose="batch")
        job = await client.batches.create(
            input_file_id=file.id, endpoint=self.url, completion_window="24h", metadata={_TAG: tag}
        )
        return str(job.id)

    async def find(self, tag: str) -> str | None:
        async for job in self._open().batches.list(limit=100):
            if (job.metadata or {}).get(_TAG) == tag:
                return str(job.id)
            if job.created_at < time_in(tag) - CLOCK_SKEW_SECONDS:
                break
        return None

    async def results(self, job: str) -> Mapping[str, Any] | None:
        found = await self._open().batches.retrieve(job)
        if found.status not in _ENDED:
            return None
        if found.status == "failed":
            return await self._refusals(found)
        results: dict[str, bytes | Exception] = {}
        for file_id in filter(None, (found.output_file_id, found.error_file_id)):
            async for line in self._lines_of(file_id):
                reply, error = line.get("response"), line.get("error") or {}
                if reply and reply["status_code"] < 300:
                    results[line["custom_id"]] = encode(reply["body"])
                elif reply:
                    results[line["custom_id"]] = self._error_of(reply["status_code"], reply["body"])
                elif error.get("code") not in _NOT_RUN:
                    results[line["custom_id"]] = self._error_of(500, {"error": error})
        return results

    async def _refusals(self, job: Any) -> dict[str, Exception]:
        """Nothing of a failed job has run. The lines that were not bad go into a new one."""
        errors = [
            each.model_dump(exclude_none=True) for each in (job.errors and job.errors.data) or ()
        ]
        ids = [line["custom_id"] async for line in self._lines_of(job.input_file_id)]
        if any(error.get("code") in _FULL_QUEUE for error in errors):
            return dict.fromkeys(ids, RetryAfter(0))
        of_all = next((error for error in errors if not error.get("line")), None)
        if of_all is not None:
            return dict.fromkeys(ids, self._error_of(400, {"error": of_all}))
        return {ids[error["line"] - 1]: self._error_of(400, {"error": error}) for error in errors}

    async def _lines_of(self, file_id: str) -> AsyncIterator[Json]:
        """JSON may hold characters at which the client's own `iter_lines` would end a line."""
        pending = bytearray()
        async with self._open().files.with_streaming_response.content(file_id) as response:
            async for data in response.iter_bytes():
                pending += data
                if b"\n" in data:
                    *lines, rest = bytes(pending).split(b"\n")
                    pending = bytearray(rest)
                    for line in filter(bytes.strip, lines):
                        yield decode(line)
        if pending.strip():
            yield decode(bytes(pending))

    async def cancel(self, job: str) -> None:
        await self._open().batches.cancel(job)

    async def _clean_up(self, tag: str, job: str) -> None:
        import openai

        client = self._open()
        with suppress(openai.NotFoundError):
            if job:
                await client.files.delete((await client.batches.retrieve(job)).input_file_id)
                return
            async for file in client.files.list(purpose="batch"):
                if file.filename == f"{tag}.jsonl":
                    await client.files.delete(file.id)
                if (
                    file.filename == f"{tag}.jsonl"
                    or file.created_at < time_in(tag) - CLOCK_SKEW_SECONDS
                ):
                    return
