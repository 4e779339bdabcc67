"""What each real client's errors do to a call, against a local server."""

import asyncio
import subprocess
import sys
import time

import openai
import pytest
from pydantic import BaseModel

import wf_core as wf
from dev.private_airflow import free_port
from tests.support import clients
from tests.support.bodies import execute, resume
from tests.support.clients import MODEL_CLIENTS, PLAIN_CLIENTS, aws_refusal, chat, refusal
from tests.support.paying import each_of
from wf_core.runtime import attempts
from wf_core.services.errors import is_passing, may_have_run, signals_of
from wf_core.services.responses import response_in

each_client = pytest.mark.parametrize("client", MODEL_CLIENTS + PLAIN_CLIENTS)


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    monkeypatch.setattr(attempts, "FIRST_BACKOFF", 0.001)
    monkeypatch.setattr(attempts, "BUSY_BACKOFF", (0.01, 0.04))
    monkeypatch.setattr(attempts, "MIN_RETRY_AFTER", 0.001)


def job_with(client, server, **options):
    @wf.node(**options)
    async def ask(_item: int) -> None:
        await client(server.url)

    return each_of(ask, [1], on_error="collect", max_failures=1)


def error_of(client, url, **options):
    with pytest.raises(Exception) as raised:  # noqa: PT011 - each client has its own classes
        asyncio.run(client(url, **options))
    return raised.value


@each_client
@pytest.mark.parametrize(
    "busy", [refusal(429), refusal(429, {"Retry-After": "0"}), refusal(503, {"Retry-After": "0"})]
)
def test_a_busy_service_is_waited_for_and_that_uses_no_retry(serve, client, busy):
    server = serve(busy, busy, clients.success_for(client))
    assert execute(job_with(client, server, retry=1)).output["failed"] == []
    assert len(server.requests) == 3


@each_client
@pytest.mark.parametrize(("status", "requests"), [(400, 1), (413, 1), (422, 1), (500, 3), (503, 3)])
def test_a_wrong_request_is_not_sent_again_and_a_server_error_is(serve, client, status, requests):
    server = serve(refusal(status))
    assert len(execute(job_with(client, server, retry=2)).output["failed"]) == 1
    assert len(server.requests) == requests


@each_client
def test_a_401_stops_the_run_only_if_it_is_a_model_providers(serve, client):
    server = serve(refusal(401), refusal(401), clients.success_for(client))
    job = job_with(client, server, retry=1)
    run = execute(job)
    if client in PLAIN_CLIENTS:
        assert len(run.output["failed"]) == 1
    else:
        assert "refuses the key or the account" in run.error
        assert resume(job, resume(job, run)).output["failed"] == []


@each_client
def test_a_403_fails_only_its_item(serve, client):
    run = execute(job_with(client, serve(refusal(403)), retry=1))
    assert len(run.output["failed"]) == 1


DAILY = {"violations": [{"quotaId": "GenerateRequestsPerDayPerProjectPerModel"}]}
TOO_LARGE = "Request too large for gpt-5 on tokens per min (TPM): Limit 30000, Requested 45000."


@pytest.mark.parametrize(
    ("client", "reply", "means"),
    [
        (clients.with_openai, refusal(429, code="insufficient_quota"), wf.StopRun),
        (clients.with_httpx, refusal(429, code="insufficient_quota"), wf.StopRun),
        (clients.with_requests, refusal(429, code="insufficient_quota"), wf.StopRun),
        (clients.with_pydantic_ai, refusal(429, code="insufficient_quota"), wf.StopRun),
        (clients.with_openai, refusal(402), wf.StopRun),
        (clients.with_openai, refusal(404, code="model_not_found"), wf.PermanentError),
        (clients.with_openai, refusal(429, message=TOO_LARGE), wf.PermanentError),
        (clients.with_pydantic_ai, refusal(429, message=TOO_LARGE), wf.PermanentError),
        (
            clients.with_anthropic,
            refusal(400, message="Your credit balance is too low."),
            wf.StopRun,
        ),
        (clients.with_anthropic, refusal(529, {"retry-after": "3"}), wf.RetryAfter),
        (clients.with_gemini, refusal(400, details=[{"reason": "API_KEY_INVALID"}]), wf.StopRun),
        (clients.with_gemini, refusal(429, details=[DAILY]), wf.StopRun),
        (clients.with_bedrock, aws_refusal(403, "UnrecognizedClientException"), wf.StopRun),
        (clients.with_bedrock, aws_refusal(400, "ValidationException"), wf.PermanentError),
        (clients.with_dynamodb, aws_refusal(400, "ThrottlingException"), wf.RetryAfter),
        (clients.with_dynamodb, aws_refusal(400, "RequestTimeout"), None),
        (clients.with_dynamodb, aws_refusal(403, "AccessDeniedException"), None),
        (clients.with_httpx, refusal(404), None),
    ],
)
def test_a_services_own_codes_are_understood(serve, client, reply, means):
    error = error_of(client, serve(reply).url)
    (signal,) = signals_of(error)
    assert signal is error if means is None else isinstance(signal, means)


@pytest.mark.parametrize(
    ("client", "reply", "seconds"),
    [
        (clients.with_openai, refusal(429, {"retry-after-ms": "250", "retry-after": "1"}), 0.25),
        (clients.with_aiohttp, refusal(429, {"Retry-After": "7"}), 7),
        (clients.with_httpx, refusal(429, {"Retry-After": "Wed, 21 Oct 2015 07:28:00 GMT"}), 0),
        (clients.with_gemini, refusal(429, details=[{"retryDelay": "12s"}]), 12),
        (clients.with_httpx, refusal(429, {"Retry-After": "soon"}), None),
        (clients.with_httpx, refusal(429, {"Retry-After": "inf"}), None),
    ],
)
def test_the_wait_is_read_in_each_form(serve, client, reply, seconds):
    assert response_in(error_of(client, serve(reply).url)).wait() == seconds


def test_headers_give_the_rate_of_a_limit_only_if_that_is_used_up(serve):
    headers = {
        "x-ratelimit-limit-tokens": "90000",
        "x-ratelimit-remaining-tokens": "0",
        "x-ratelimit-reset-tokens": "1m30s",
        "x-ratelimit-limit-requests": "10000",
        "x-ratelimit-remaining-requests": "4000",
        "x-ratelimit-reset-requests": "14h24m",
    }
    response = response_in(error_of(clients.with_openai, serve(refusal(429, headers)).url))
    assert response.refill_rate("tokens") == 1000
    assert response.refill_rate("requests") is None


@each_client
def test_no_connection_a_timeout_and_a_5xx_are_passing_and_only_a_timeout_may_have_run(
    serve, client
):
    refused = error_of(client, f"http://127.0.0.1:{free_port()}")
    broken = error_of(client, serve(refusal(500)).url)
    late = error_of(client, serve(lambda _: time.sleep(0.5) or chat()).url, timeout=0.05)
    wrong = error_of(client, serve(refusal(400)).url)

    assert list(map(is_passing, [refused, broken, late, wrong])) == [True, True, True, False]
    assert list(map(may_have_run, [refused, broken, late])) == [False, False, True]


def test_a_handler_with_neither_retry_nor_limit_is_called_once(serve):
    server = serve(refusal(429), chat())
    assert len(execute(job_with(clients.with_openai, server)).output["failed"]) == 1
    server = serve(refusal(429), chat())
    run = execute(job_with(clients.with_openai, server, limit=wf.RateLimit("api")))
    assert run.output["failed"] == []


def test_a_429_that_never_ends_fails_its_item_at_max_retry_wait(serve):
    job = job_with(clients.with_httpx, serve(refusal(429)), retry=1)
    (message,) = execute(job, limits=wf.RunLimits(max_retry_wait=0.1)).output["failed"]
    assert "was told that the service is busy, which makes over 0.1 s" in message


class Label(BaseModel):
    topic: str


@pytest.mark.parametrize(
    ("first", "caught", "requests"),
    [(chat('{"top', finish="length"), '{"top', 1), (chat(choices=[]), "billing", 2)],
)
def test_a_reply_that_is_cut_off_is_not_paid_for_again_and_an_empty_one_is(
    serve, first, caught, requests
):
    server = serve(first, chat('{"topic": "billing"}'))

    @wf.node(retry=2)
    async def classify() -> str:
        parse = clients.openai_at(server.url).chat.completions.parse
        reply = await parse(model="gpt-5", messages=clients.MESSAGES, response_format=Label)
        return reply.choices[0].message.parsed.topic

    async def job():
        try:
            return await classify()
        except openai.LengthFinishReasonError as error:
            return error.completion.choices[0].message.content

    assert resume(job, execute(job)).output == {"value": caught}
    assert len(server.requests) == requests


def test_an_error_inside_a_task_group_is_read_too(serve):
    server = serve(refusal(429), refusal(429), chat())

    async def in_group(url):
        async with asyncio.TaskGroup() as group:
            group.create_task(clients.with_httpx(url))

    assert execute(job_with(in_group, server, retry=1)).output["failed"] == []


@pytest.mark.slow
def test_no_client_is_imported():
    names = "openai", "anthropic", "google.genai", "httpx", "requests", "aiohttp", "botocore"
    code = f"import sys, wf_core.runtime.api; sys.exit(any(n in sys.modules for n in {names}))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_timeout_before_a_refused_second_host_may_have_run(serve):
    slow = serve(lambda _: time.sleep(0.5) or chat())

    async def with_mirror(url):
        try:
            await clients.with_httpx(slow.url, timeout=0.05)
        except Exception:
            await clients.with_httpx(url)

    assert may_have_run(error_of(with_mirror, f"http://127.0.0.1:{free_port()}"))
