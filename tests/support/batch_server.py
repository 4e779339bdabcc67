"""A stand-in for the batch APIs of OpenAI, Anthropic and Gemini, for their real SDKs.

Its model calls each tool that it is given, in order, and then repeats the prompt and their results.
"""

import json
import re
import threading
import time
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from urllib.parse import parse_qs, urlsplit

from tests.support.http import raw_server

MODELS = {"openai": "gpt-5", "anthropic": "claude-haiku-4-5", "gemini": "gemini-2.5-flash"}
# Each reply has 1,000 tokens in and 100 out. These are the providers' ordinary prices for that.
PRICES = {"openai": 0.00225, "anthropic": 0.0015, "gemini": 0.00055}
_PAGE = 2


@dataclass
class Job:
    id: str
    provider: str
    requests: dict
    about: dict
    created_at: float = field(default_factory=time.time)
    state: str = "running"
    # By a request's id: a status and a reply.
    results: dict = field(default_factory=dict)


class BatchServer:
    """A test may set these at any time.

    `seconds`: how long a job takes. `queue`: how many requests may be in running jobs.
    `expiring`: how many of the next jobs expire half done. `lost_replies`: how many of the next
    creates get no answer. `error_for(prompt)`: the status of a request that fails.
    `before(path)` and `after(path)` are called around each request. If `before` gives something,
    that is the response.
    """

    def __init__(self, seconds=0.0):
        self.seconds, self.queue, self.expiring, self.lost_replies = seconds, 10**9, 0, 0
        self.error_for = self.before = self.after = lambda _: None
        self.jobs, self.files, self.uploads, self.paths = {}, {}, {}, []
        self.billed, self.cost, self.ordinary = Counter(), 0.0, 0
        self._lock = threading.RLock()

    @contextmanager
    def running(self):
        with raw_server(self.respond) as port:
            self.url = f"http://127.0.0.1:{port}"
            yield self

    @property
    def sizes(self):
        return [len(job.requests) for job in self.jobs.values()]

    def finish(self):
        """End all jobs now, as a provider does whether or not anybody asks."""
        with self._lock:
            for job in self._running():
                self._end(job, "completed")

    def respond(self, method, path, headers, sent):
        url = urlsplit(path)
        with self._lock:
            self.paths.append(name := f"{method} {url.path}")
            if (given := self.before(name)) is not None:
                return given or None
            for job in self._running():
                if time.time() >= job.created_at + self.seconds:
                    self._end(job, "completed")
            query = {key: values[0] for key, values in parse_qs(url.query).items()}
            pattern, route = next(pair for pair in _ROUTES.items() if re.fullmatch(pair[0], name))
            try:
                reply = route(
                    self, *re.fullmatch(pattern, name).groups(), query | dict(headers), sent
                )
            except KeyError:
                reply = 404, {}, {"error": {"message": "There is no such thing.", "code": 404}}
            self.after(name)
        return reply if reply is None or isinstance(reply, tuple) else (200, {}, reply)

    def _running(self):
        return [job for job in self.jobs.values() if job.state == "running"]

    def _has_room(self, count):
        return count + sum(len(job.requests) for job in self._running()) <= self.queue

    def _create(self, provider, requests, about, shown, state="running"):
        job = Job(f"job{len(self.jobs)}", provider, requests, about, state=state)
        self.jobs[job.id] = job
        self.lost_replies -= 1
        return None if self.lost_replies >= 0 else shown(job)

    def _end(self, job, state):
        if state == "completed" and self.expiring > 0:
            state, self.expiring = "expired", self.expiring - 1
        share = 1 if state == "completed" else 0 if job.provider == "gemini" else 0.5
        for name in list(job.requests)[: int(len(job.requests) * share)]:
            job.results[name] = self._run(job.provider, job.requests[name], 0.5)
        job.state = state

    def _cancel(self, name, shown):
        if self.jobs[name].state == "running":
            self._end(self.jobs[name], "cancelled")
        return shown(self.jobs[name])

    def _run(self, provider, body, share):
        read, write = _FORMS[provider]
        prompt, tools, results = read(body)
        if status := self.error_for(prompt):
            return status, _error(provider, status, prompt)
        self.billed[prompt, len(results)] += 1
        self.cost += PRICES[provider] * share
        tool = tools[len(results)] if len(results) < len(tools) else None
        return 200, write(body, tool, prompt if tool else " ".join([prompt.upper(), *results]))

    def _ordinary(self, provider, sent):
        self.ordinary += 1
        status, reply = self._run(provider, json.loads(sent), 1)
        return status, {}, reply

    def _page(self, provider, after):
        jobs = [job for job in reversed(self.jobs.values()) if job.provider == provider]
        start = [job.id for job in jobs].index(after) + 1 if after else 0
        return jobs[start : start + _PAGE], len(jobs) > start + _PAGE

    # OpenAI.

    def openai_upload(self, _query, sent):
        boundary, name = sent[: sent.index(b"\r\n")], re.search(rb'filename="(.*?)"', sent)
        start = sent.index(b"\r\n\r\n", name.end()) + 4
        file = {"id": f"file{len(self.paths)}", "filename": name[1].decode()}
        self.files[file["id"]] = sent[start : sent.index(b"\r\n" + boundary, start)]
        self.uploads[file["id"]] = file | {"created_at": int(time.time())}
        return self.uploads[file["id"]]

    def openai_create(self, _query, sent):
        about = json.loads(sent)
        lines = _lines(self.files[about["input_file_id"]])
        assert {line["url"] for line in lines} == {about["endpoint"]}
        assert len({line["body"]["model"] for line in lines}) == 1
        errors = [
            {"code": "invalid_request", "message": "It is malformed.", "line": number}
            for number, line in enumerate(lines, 1)
            if "malformed" in line["body"]
        ]
        if not self._has_room(len(lines)):
            errors = [{"code": "token_limit_exceeded", "message": "Enqueued token limit reached."}]
        requests = {line["custom_id"]: line["body"] for line in lines}
        about["errors"], state = {"data": errors}, "failed" if errors else "running"
        return self._create("openai", requests, about, self.openai_job, state)

    def openai_job(self, job):
        shown = job.about | {"id": job.id, "created_at": int(job.created_at)}
        if job.state in ("running", "failed"):
            return shown | {"status": "in_progress" if job.state == "running" else job.state}
        return shown | {
            "status": job.state, "output_file_id": f"out-{job.id}", "error_file_id": f"err-{job.id}"
        }  # fmt: skip

    def openai_content(self, file, _query, _sent):
        kind, _, name = file.partition("-")
        if not name:
            return self.files[file]
        job = self.jobs[name]
        lines = [
            {"custom_id": key, "response": {"status_code": status, "body": body}}
            for key, (status, body) in reversed(job.results.items())
            if (status == 200) == (kind == "out")
        ]
        # Of the requests that have not run, one is in neither file.
        not_run = (
            [key for key in job.requests if key not in job.results][1:] if kind == "err" else []
        )
        error = {"code": f"batch_{job.state}"}
        return _file(
            lines + [{"custom_id": key, "response": None, "error": error} for key in not_run]
        )

    def openai_list(self, query, _sent):
        jobs, has_more = self._page("openai", query.get("after"))
        return {"data": [self.openai_job(job) for job in jobs], "has_more": has_more}

    def delete(self, file, _query, _sent):
        del self.files[file], self.uploads[file]
        return {}

    # Anthropic.

    def anthropic_create(self, _query, sent):
        requests = {each["custom_id"]: each["params"] for each in json.loads(sent)["requests"]}
        if not self._has_room(len(requests)):
            return 429, {}, _error("anthropic", 429, "The queue is full.")
        return self._create("anthropic", requests, {}, self.anthropic_job)

    def anthropic_job(self, job):
        counts = dict.fromkeys(("processing", "succeeded", "errored", "canceled", "expired"), 0)
        is_running = job.state == "running"
        return {
            "id": job.id,
            "created_at": datetime.fromtimestamp(job.created_at, UTC).isoformat(),
            "processing_status": "in_progress" if is_running else "ended",
            "request_counts": counts
            | {"processing" if is_running else "succeeded": len(job.requests)},
            "results_url": None
            if is_running
            else f"{self.url}/v1/messages/batches/{job.id}/results",
        }

    def anthropic_results(self, name, _query, _sent):
        def result(key):
            if key not in job.results:
                return {"type": "expired" if job.state == "expired" else "canceled"}
            status, body = job.results[key]
            if status == 200:
                return {"type": "succeeded", "message": body}
            return {"type": "errored", "error": body}

        job = self.jobs[name]
        return _file({"custom_id": key, "result": result(key)} for key in reversed(job.requests))

    def anthropic_list(self, query, _sent):
        jobs, has_more = self._page("anthropic", query.get("after_id"))
        shown = [self.anthropic_job(job) for job in jobs]
        return {"data": shown, "has_more": has_more, "last_id": jobs[-1].id if jobs else None}

    # Gemini.

    def gemini_begin_upload(self, _query, sent):
        name = json.loads(sent)["file"]["name"].removeprefix("files/")
        assert re.fullmatch(r"[a-z0-9][a-z0-9-]{0,38}[a-z0-9]", name)
        return 200, {"X-Goog-Upload-URL": f"{self.url}/uploading/{name}"}, {}

    def gemini_upload(self, name, headers, sent):
        self.files[name] = self.files.get(name, b"") + sent
        self.uploads[name] = {"name": f"files/{name}"}
        is_last = any("finalize" in value for value in headers.values())
        status = {"X-Goog-Upload-Status": "final" if is_last else "active"}
        return 200, status, {"file": self.uploads[name]}

    def gemini_create(self, _query, sent):
        about = json.loads(sent)["batch"]
        lines = _lines(self.files[about["inputConfig"]["fileName"].removeprefix("files/")])
        if not self._has_room(len(lines)):
            return (
                429,
                {},
                {"error": {"code": 429, "status": "RESOURCE_EXHAUSTED", "message": "Full."}},
            )
        requests = {line["key"]: line["request"] for line in lines}
        return self._create("gemini", requests, about, self.gemini_job)

    def gemini_job(self, job):
        state = "SUCCEEDED" if job.state == "completed" else job.state.upper()
        about = {"displayName": job.about["displayName"], "state": f"BATCH_STATE_{state}"}
        output = {"output": {"responsesFile": f"files/{job.id}"}} if job.results else {}
        return {"name": f"batches/{job.id}", "metadata": about | output}

    def gemini_results(self, name, _query, _sent):
        results = reversed(self.jobs[name].results.items())
        return _file(
            {"key": key, **({"response": body} if status == 200 else body)}
            for key, (status, body) in results
        )

    def gemini_list(self, query, _sent):
        jobs, has_more = self._page("gemini", query.get("pageToken"))
        more = {"nextPageToken": jobs[-1].id} if has_more else {}
        return {"operations": [self.gemini_job(job) for job in jobs], **more}


_ROUTES = {
    "POST /v1/files": BatchServer.openai_upload,
    "GET /v1/files": lambda s, *_: {"data": [*reversed(s.uploads.values())], "has_more": False},
    "GET /v1/files/(.+)/content": BatchServer.openai_content,
    "DELETE /v1(?:beta)?/files/(.+)": BatchServer.delete,
    "POST /v1/batches": BatchServer.openai_create,
    "GET /v1/batches": BatchServer.openai_list,
    "GET /v1/batches/(.+)": lambda s, name, *_: s.openai_job(s.jobs[name]),
    "POST /v1/batches/(.+)/cancel": lambda s, name, *_: s._cancel(name, s.openai_job),
    "POST /v1/(?:responses|embeddings|chat/completions)": lambda s, _, b: s._ordinary("openai", b),
    "POST /v1/messages/batches": BatchServer.anthropic_create,
    "GET /v1/messages/batches": BatchServer.anthropic_list,
    "GET /v1/messages/batches/(.+)/results": BatchServer.anthropic_results,
    "GET /v1/messages/batches/(.+)": lambda s, name, *_: s.anthropic_job(s.jobs[name]),
    "POST /v1/messages/batches/(.+)/cancel": lambda s, name, *_: s._cancel(name, s.anthropic_job),
    "POST /v1/messages": lambda s, _, sent: s._ordinary("anthropic", sent),
    "POST /upload/v1beta/files": BatchServer.gemini_begin_upload,
    "POST /uploading/(.+)": BatchServer.gemini_upload,
    "POST /v1beta/models/.+:batchGenerateContent": BatchServer.gemini_create,
    "GET /v1beta/batches": BatchServer.gemini_list,
    "GET /v1beta/batches/(.+)": lambda s, name, *_: s.gemini_job(s.jobs[name]),
    "POST /v1beta/batches/(.+):cancel": lambda s, name, *_: s._cancel(name, s.gemini_job),
    "GET /v1beta/files/(.+):download": BatchServer.gemini_results,
    "POST /v1beta/models/.+:generateContent": lambda s, _, sent: s._ordinary("gemini", sent),
}


def _lines(data):
    return [json.loads(line) for line in data.split(b"\n") if line]


def _file(lines):
    return b"".join(json.dumps(line, ensure_ascii=False).encode() + b"\n" for line in lines)


def _error(provider, status, text):
    """A 402 stands for an empty account, which no provider reports with that status."""
    if provider == "gemini":
        return {"error": {"code": {400: 3, 402: 16, 500: 13}[status], "message": text}}
    if provider == "openai":
        return {"error": {"message": text, "code": "insufficient_quota" if status == 402 else None}}
    kind = {429: "rate_limit_error", 500: "api_error"}.get(status, "invalid_request_error")
    text = "Your credit balance is too low." if status == 402 else text
    return {"type": "error", "error": {"type": kind, "message": text}}


# For each provider: what reads a request's prompt, tools and tool results, and what writes a reply.


def _read_openai(body):
    given = body.get("input") or body["messages"]
    if isinstance(given, str) or isinstance(given[0], str):
        return "".join(given), [], []
    prompt = next(each["content"] for each in given if each.get("role") == "user")
    results = [each["output"] for each in given if each.get("type") == "function_call_output"]
    return prompt, [tool["name"] for tool in body.get("tools") or ()], results


def _write_openai(body, tool, text):
    reply = {"id": "reply", "model": body["model"], "created": 1, "created_at": 1_790_000_000}
    usage = {"prompt_tokens": 1000, "completion_tokens": 100, "total_tokens": 1100}
    if "embedding" in body["model"]:
        data = [{"object": "embedding", "index": 0, "embedding": [float(len(text))]}]
        usage = {"prompt_tokens": 1000, "total_tokens": 1000}
        return {"object": "list", "model": body["model"], "data": data, "usage": usage}
    if "messages" in body:
        choice = {"index": 0, "finish_reason": "stop"}
        choice["message"] = {"role": "assistant", "content": text}
        return reply | {"object": "chat.completion", "choices": [choice], "usage": usage}
    content = [{"type": "output_text", "text": text, "annotations": []}]
    output = {"type": "message", "role": "assistant", "content": content}
    if tool:
        arguments = json.dumps({"text": text})
        output = {"type": "function_call", "call_id": tool, "name": tool, "arguments": arguments}
    usage = {"input_tokens": 1000, "output_tokens": 100, "total_tokens": 1100}
    return reply | {
        "object": "response", "status": "completed", "usage": usage,
        "output": [output | {"id": "part", "status": "completed"}],
    }  # fmt: skip


def _read_anthropic(body):
    parts = [part for message in body["messages"] for part in message["content"]]
    results = [part["content"][0]["text"] for part in parts if part["type"] == "tool_result"]
    return parts[0]["text"], [tool["name"] for tool in body.get("tools") or ()], results


def _write_anthropic(body, tool, text):
    part = {"type": "text", "text": text}
    if tool:
        part = {"type": "tool_use", "id": tool, "name": tool, "input": {"text": text}}
    return {
        "id": "reply", "type": "message", "role": "assistant", "model": body["model"],
        "content": [part], "stop_reason": "tool_use" if tool else "end_turn",
        "usage": {"input_tokens": 1000, "output_tokens": 100},
    }  # fmt: skip


def _read_gemini(body):
    parts = [part for message in body["contents"] for part in message["parts"]]
    replies = [part["functionResponse"]["response"] for part in parts if "functionResponse" in part]
    tools = [each["name"] for t in body.get("tools") or () for each in t["functionDeclarations"]]
    return parts[0]["text"], tools, [text for reply in replies for text in reply.values()]


def _write_gemini(_body, tool, text):
    part = {"functionCall": {"name": tool, "args": {"text": text}}} if tool else {"text": text}
    return {
        "candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}],
        "modelVersion": MODELS["gemini"],
        "usageMetadata": {
            "promptTokenCount": 1000, "candidatesTokenCount": 100, "totalTokenCount": 1100
        },
    }  # fmt: skip


_FORMS = {
    "openai": (_read_openai, _write_openai),
    "anthropic": (_read_anthropic, _write_anthropic),
    "gemini": (_read_gemini, _write_gemini),
}
