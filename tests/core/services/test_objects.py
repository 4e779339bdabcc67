"""Real clients' exceptions, replies and methods in a body, and handlers outside a run."""

import asyncio
import json
import threading
from typing import Literal, TypeVar

import pytest
from openai.types.chat import ParsedChatCompletion
from pydantic import BaseModel, create_model

import wf_core as wf
from tests.support import clients
from tests.support.bodies import answer_all, execute, resume, value_of
from tests.support.clients import MESSAGES, chat, refusal
from tests.support.paying import each_of
from wf_core import testing


class Label(BaseModel):
    topic: str


Model = TypeVar("Model", bound=BaseModel)
HEADERS = {"X-Request-Id": "7", "Set-Cookie": "id=biscuit", "x-ratelimit-remaining-tokens": "5"}


def seen_live_and_replayed(client, url, read):
    seen = []

    @wf.node
    async def ask() -> None:
        await client(url)

    async def job():
        try:
            await ask()
        except Exception as error:
            seen.append(read(error))
        await wf.ask("next")

    run = answer_all(job, execute(job))
    assert (run.error, len(seen)) == (None, 2)
    assert seen[0] == seen[1]
    assert "biscuit" not in json.dumps(wf.dump_run_state(run))
    return seen[0]


@pytest.mark.parametrize(
    "client",
    [clients.with_openai, clients.with_anthropic, clients.with_httpx, clients.with_requests],
)
def test_a_caught_exception_has_its_body_its_masked_headers_and_its_url(serve, client):
    server = serve(refusal(400, HEADERS, code="too_long"))

    def read(error):
        response = error.response
        headers = [response.headers[name.upper()] for name in HEADERS]
        return response.json()["error"]["code"], headers, error.request.url, response.request.url

    code, headers, url, same_url = seen_live_and_replayed(client, server.url, read)
    assert code == "too_long"
    assert headers == ["7", "***", "5"]
    assert url == same_url
    assert url.startswith(server.url)
    assert url.host == "127.0.0.1"


@pytest.mark.parametrize(
    ("client", "headers_of"),
    [
        (clients.with_aiohttp, lambda error: error.request_info.url and error.headers),
        (clients.with_pydantic_ai, lambda error: error.headers),
        (clients.with_gemini, lambda error: error.response.headers),
        (clients.with_bedrock, lambda error: error.response["ResponseMetadata"]["HTTPHeaders"]),
    ],
)
def test_the_other_clients_keep_their_masked_headers_where_they_had_them(serve, client, headers_of):
    headers = seen_live_and_replayed(client, serve(refusal(400, HEADERS)).url, headers_of)
    assert headers["x-request-id"] == "7"
    assert headers["set-cookie"] == "***"


def test_credentials_in_a_url_are_masked(serve):
    url = serve(refusal(400)).url.replace("//", "//me:hunter2@") + "/a?page=2&api_key=k3y&sig=s1g"
    kept = seen_live_and_replayed(clients.with_requests, url, lambda error: error.request.url)
    assert kept == url.replace("me:hunter2", "***").replace("api_key=k3y&sig=s1g", "***&***")


@pytest.mark.parametrize(
    "client", [clients.with_httpx, clients.with_requests, clients.with_aiohttp]
)
def test_credentials_in_a_url_reach_no_failure_and_no_trace(serve, client):
    url = serve(refusal(400)).url.replace("//", "//me:hunter2@") + "/a?page=2&key=k3y"

    @wf.node
    async def fetch(_item: int) -> None:
        await client(url)

    run = execute(each_of(fetch, [1], on_error="collect", max_failures=1))
    shown = f"{run.output} {run.trace}"
    assert "page=2" in shown
    assert "hunter2" not in shown
    assert "k3y" not in shown


def test_two_models_that_one_function_has_made_are_told_apart():
    @wf.node
    async def extract(model: type[Model]) -> Model:
        return model(topic="a")

    models = [create_model("Made", topic=Literal["a", other]) for other in "bc"]

    async def job():
        return [type(await extract(model)) is model for model in models]

    assert value_of(resume(job, execute(job))) == [True, True]


@pytest.mark.parametrize("hint", [None, ParsedChatCompletion, ParsedChatCompletion[Label]])
def test_a_parsed_completion_keeps_its_model(serve, hint):
    server = serve(chat('{"topic": "billing"}'))

    async def extract(model: type[BaseModel]):
        parse = clients.openai_at(server.url).chat.completions.parse
        return await parse(model="gpt-5", messages=MESSAGES, response_format=model)

    extract.__annotations__ |= {"return": hint} if hint else {}
    handler = wf.node(extract)

    async def job():
        return (await handler(Label)).choices[0].message.parsed == Label(topic="billing")

    assert value_of(resume(job, execute(job))) is True
    assert len(server.requests) == 1


def test_a_clients_own_methods_can_be_given_to_call(serve):
    server = serve(chat('{"topic": "billing"}'))

    async def job():
        completions = clients.openai_at(server.url).chat.completions
        request = {"model": "gpt-5", "messages": MESSAGES}
        plain = await wf.call(completions.create, **request)
        parsed = await wf.call(completions.parse, **request, response_format=Label)
        await wf.ask("next")
        return [plain.usage.total_tokens, parsed.choices[0].message.parsed.topic]

    assert value_of(answer_all(job, execute(job))) == [1100, "billing"]
    assert len(server.requests) == 2


def test_a_models_class_is_known_by_its_name_and_its_schema(tmp_path):
    made = []

    @wf.node(cache=60)
    async def extract(model: type[Model]) -> Model:
        made.append(model)
        return model(**dict.fromkeys(model.model_fields, "x"))

    def result_with(model):
        async def job():
            return type(await extract(model)) is model

        return value_of(execute(job, database=tmp_path / "cache.sqlite"))

    wider = create_model("Label", topic=str, mood=str, __module__=__name__)
    assert [result_with(model) for model in (Label, Label, wider)] == [True] * 3
    assert made == [Label, wider]


@wf.node
async def priced(text: str) -> list[str]:
    context = wf.context()
    context.charge(0.01, tokens=5)
    context.charge(chat()[2])
    return [text, context.idempotency_key]


def test_outside_a_run_a_handler_has_an_empty_context():
    first, second = asyncio.run(priced("a")), asyncio.run(priced("a"))
    assert first[0] == "a"
    assert first[1] != second[1]
    with pytest.raises(KeyError, match='no resource "api"'):
        wf.context().resources["api"]


def test_a_charge_from_a_handlers_own_thread_is_refused_and_not_lost():
    errors = []

    def charge():
        try:
            wf.context().charge(1)
        except wf.WorkflowExecutionError as error:
            errors.append(str(error))

    @wf.node
    async def work() -> None:
        thread = threading.Thread(target=charge)
        thread.start()
        thread.join()

    async def job():
        await work()

    execute(job)
    assert "this thread is no part of a call" in errors[0]


@wf.workflow
async def labelled(text: str, is_checked: bool = False) -> Label:
    topic = (await priced(text))[0]
    return Label(topic=(await wf.ask("check", draft=topic)).payload if is_checked else topic)


def test_awaiting_a_workflow_runs_it_and_gives_what_its_function_returns():
    assert asyncio.run(labelled("a")) == Label(topic="a")
    with pytest.raises(wf.WorkflowExecutionError, match="text"):
        asyncio.run(labelled(None))


def test_an_awaited_workflow_that_asks_can_be_resumed_from_its_error():
    with pytest.raises(wf.WorkflowExecutionError, match='asks the question "check"') as raised:
        asyncio.run(labelled("a", is_checked=True))
    run = wf.resume_workflow(labelled, raised.value.run, resume_payload={"value": "b"})
    assert (run.output, run.cost) == ({"topic": "b"}, raised.value.run.cost)


def test_a_workflow_that_a_body_awaits_is_recorded_in_that_bodys_run():
    async def job():
        return (await labelled("a")).topic

    assert [entry.node_id for entry in execute(job).trace] == ["priced"]


def test_in_a_running_loop_a_unit_test_is_told_to_use_run_async():
    async def test():
        testing.run(labelled, {"text": "a"})

    with pytest.raises(wf.WorkflowExecutionError, match=r"await testing\.run_async"):
        asyncio.run(test())
