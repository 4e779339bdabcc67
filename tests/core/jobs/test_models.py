"""Agents and the plain `openai` client, with the real SDKs and a stand-in server."""

import asyncio
from collections.abc import Iterator
from decimal import Decimal

import openai
import pytest
from genai_prices.types import ModelPrice
from pydantic_ai import Agent, ModelHTTPError, Tool
from pydantic_ai.capabilities import AbstractCapability, BatchModelRequests, ModelFallback
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.test import TestModel
from pydantic_ai.models.wrapper import WrapperModel

import wf_core as wf
from tests.support.batch_server import MODELS, PRICES
from tests.support.bodies import answer_all, execute, resume
from tests.support.jobs import POLL, agent_at, model_at
from tests.support.paying import DAY, each_of, run_stored
from tests.support.stores import MemoryStore
from wf_core.ai import Durability
from wf_core.storage.wording import describe_forecast

WORDS = list("abcdef")
SHOUTED = list("ABCDEF")


def asking(agent, words=WORDS, **options):
    async def ask(word):
        return (await agent.run(word)).output

    return each_of(ask, words, on_error="collect", **options)


def look_up(text: str) -> str:
    return f"found {text}"


def pay(text: str) -> str:
    return f"paid {text}"


def test_each_turn_of_all_agents_is_one_job_at_half_the_price(server, provider):
    agent = agent_at(server.url, provider, tools=[look_up, Tool(pay, requires_approval=True)])
    job = asking(agent, max_active=2)
    run = execute(job)
    assert (len(run.interrupts), server.sizes) == (6, [6, 6])
    run = answer_all(job, run, outcome="approve")

    assert run.output["results"] == [f"{w.upper()} found {w} paid {w}" for w in WORDS]
    assert (server.sizes, server.ordinary, set(server.billed.values())) == ([6, 6, 6], 0, {1})
    assert run.cost == pytest.approx(server.cost) == 18 * PRICES[provider] / 2
    assert sum(row.cost for row in run.trace) == pytest.approx(run.cost)
    assert server.uploads == {}


def test_what_has_expired_is_submitted_again(server, provider):
    server.expiring = 1
    run = execute(asking(agent_at(server.url, provider)))
    assert run.output == {"results": SHOUTED, "failed": []}
    assert server.sizes == [6, 6 if provider == "gemini" else 3]
    assert (run.cost, set(server.billed.values())) == (pytest.approx(server.cost), {1})


def test_a_bad_request_fails_its_item_and_a_passing_error_is_tried_again(server, provider):
    server.error_for = lambda w: (
        400 if w == "a" else 500 if w == "b" and len(server.jobs) < 2 else 0
    )
    agent = agent_at(server.url, provider)

    async def ask(word):
        try:
            return (await agent.run(word)).output
        except ModelHTTPError as error:
            return error.status_code

    assert execute(each_of(ask, WORDS)).output["results"] == [400, *"BCDEF"]
    assert server.sizes == [6, 1]


def test_a_full_queue_fails_no_item(server, provider):
    server.queue, server.seconds = 4, 0.05
    words = [f"w{number}" for number in range(20)]
    run = execute(asking(agent_at(server.url, provider), words))
    assert run.output == {"results": [word.upper() for word in words], "failed": []}
    assert (set(server.billed.values()), server.uploads) == ({1}, {})


def test_an_empty_account_stops_the_run_and_keeps_what_was_paid_for(server, provider):
    server.error_for = lambda word: 402 if word > "b" else 0
    job = asking(agent_at(server.url, provider))
    run = execute(job)
    assert "refuses the key or the account" in run.error
    server.error_for = lambda _: 0
    assert resume(job, run).output == {"results": SHOUTED, "failed": []}
    assert server.sizes == [6, 4]


def test_a_job_whose_create_got_no_reply_is_found_among_others(server, provider):
    agent = agent_at(server.url, provider, batching={"max_requests": 1})
    server.seconds, server.lost_replies = 0.3, 2
    assert execute(asking(agent)).output == {"results": SHOUTED, "failed": []}
    assert (server.sizes, server.uploads) == ([1] * 6, {})


def test_a_create_that_has_failed_with_a_500_is_looked_for_first(server, provider):
    faults = [(500, {}, {"error": {"message": "down"}})]
    is_create = ("POST /v1/batches", "POST /v1/messages/batches", ":batchGenerateContent")
    server.before = lambda path: faults.pop() if faults and path.endswith(is_create) else None
    assert execute(asking(agent_at(server.url, provider))).output["results"] == SHOUTED
    assert (faults, server.sizes, server.uploads) == ([], [6], {})


def test_after_the_deadline_the_rest_is_sent_as_ordinary_requests(server, provider):
    server.seconds = 1000
    run = execute(asking(agent_at(server.url, provider, deadline=0.2)))
    assert run.output == {"results": SHOUTED, "failed": []}
    assert (server.sizes, server.ordinary) == ([6], 6 if provider == "gemini" else 3)
    assert (run.cost, set(server.billed.values())) == (pytest.approx(server.cost), {1})


def test_a_cache_hit_is_never_submitted(server, tmp_path):
    agent, database = agent_at(server.url, "anthropic", cache=DAY), f"sqlite:///{tmp_path}/c.db"
    run = execute(asking(agent, list("aab")), database=database)
    assert sum(row.cost for row in run.trace) == pytest.approx(server.cost)
    assert execute(asking(agent, list("abc")), database=database).output["results"] == list("ABC")
    assert server.sizes == [2, 1]


def test_a_price_of_the_users_own_is_halved(server, provider):
    prices = {MODELS[provider]: ModelPrice(input_mtok=Decimal(1000), output_mtok=Decimal(0))}
    assert execute(asking(agent_at(server.url, provider, prices=prices))).cost == pytest.approx(3)


def test_a_job_counts_against_max_cost_when_it_is_submitted(server):
    agent = agent_at(server.url, "anthropic")
    words = [f"w{number}" for number in range(40)]
    job, cap = asking(agent, words), 10 * PRICES["anthropic"] / 2
    run = execute(job, limits=wf.RunLimits(max_cost=cap))
    server.finish()
    assert "max_cost" in run.error
    assert cap / 2 < server.cost <= cap * 1.1
    assert len(resume(job, run).output["results"]) == 40
    assert set(server.billed.values()) == {1}


def test_a_sample_makes_ordinary_requests_and_forecasts_both_prices(server):
    job, store = asking(agent_at(server.url, "openai")), MemoryStore()
    forecast, price = run_stored(job, store, 2)[1].forecast, PRICES["openai"]
    assert (server.ordinary, server.sizes) == (2, [])
    assert (forecast.cost, forecast.cost_with_jobs) == pytest.approx((6 * price, 4 * price))
    assert "In batch jobs" in " ".join(describe_forecast(forecast))
    assert run_stored(job, store)[0].cost == pytest.approx(forecast.cost_with_jobs)


def test_another_capability_s_wrapper_still_sees_each_request(server):
    class Redacting(WrapperModel):
        async def request(self, messages, *rest):
            messages[0].parts[0].content = "redacted"
            return await super().request(messages, *rest)

    class Redact(AbstractCapability):
        def get_wrapper_model(self, model):
            return Redacting(model)

    agent = agent_at(server.url, "anthropic", others=[Redact()])
    assert execute(asking(agent, ["secret"])).output["results"] == ["REDACTED"]


def test_a_streamed_run_gets_its_events_once(server):
    events = []

    async def note(_ctx, stream):
        events.extend([event.event_kind async for event in stream])

    agent = agent_at(server.url, "openai", event_stream_handler=note)
    assert execute(asking(agent, ["a"])).output["results"] == ["A"]
    assert (events.count("part_start"), server.sizes) == (1, [1])


def test_an_agent_inside_a_tool_joins_the_jobs_too(server):
    inner = agent_at(server.url, "anthropic", name="inner")

    async def delegate(text: str) -> str:
        return (await inner.run(f"{text}2")).output

    job = asking(agent_at(server.url, "openai", tools=[delegate]), max_active=2)
    run = execute(job, limits=wf.RunLimits(max_active_calls=1))
    assert run.output["results"] == [f"{word} {word}2" for word in SHOUTED]
    assert (server.sizes, run.cost) == ([6, 6, 6], pytest.approx(server.cost))


def test_a_fallback_s_requests_go_into_a_job_of_its_own_provider(server):
    server.error_for = lambda _: 500 if len(server.jobs) < 2 else 0
    second = model_at(server.url, "gemini")
    options = {"others": [ModelFallback(second)], "models": {"second": second}}
    agent = agent_at(server.url, "openai", batching={"max_resubmissions": 0}, **options)
    assert execute(asking(agent)).output["results"] == SHOUTED
    assert [job.provider for job in server.jobs.values()] == ["openai", "gemini"]


def test_a_model_that_cannot_go_into_a_job_is_refused_before_any_request(server):
    both = FallbackModel(model_at(server.url, "openai"), model_at(server.url, "gemini"))
    agent = Agent(both, name="clerk", capabilities=[Durability(), BatchModelRequests()])
    assert "has no batch API" in execute(asking(agent)).error
    assert server.paths == []


@wf.node
def words() -> Iterator[str]:
    yield from WORDS


def test_a_model_that_each_item_opens_and_closes_still_serves_its_jobs(server, provider):
    agent = agent_at(server.url, provider)

    async def ask(word):
        async with agent:
            return (await agent.run(word)).output

    async def job():
        return (await wf.foreach(words(), ask, max_active=3)).results

    assert execute(job).output == {"value": SHOUTED}


def test_a_test_model_gets_ordinary_requests():
    model = TestModel(custom_output_text="fine")
    agent = Agent(model, name="clerk", capabilities=[Durability(), BatchModelRequests()])
    assert execute(asking(agent, ["a"])).output["results"] == ["fine"]


# The plain client.


def plain(server, api, **options):
    client = openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="key")
    return wf.node(wf.OpenAIBatch(client, api), name="ask", poll_seconds=POLL, **options)


def chat_about(word, **more):
    return {"model": "gpt-5", "messages": [{"role": "user", "content": word}], **more}


_APIS = {
    "chat": (chat_about, lambda reply: reply.choices[0].message.content),
    "responses": (lambda word: {"model": "gpt-5", "input": word}, lambda reply: reply.output_text),
    "embeddings": (
        lambda word: {"model": "text-embedding-3-small", "input": word},
        lambda reply: reply.data[0].embedding,
    ),
}


@pytest.mark.parametrize("api", _APIS)
@pytest.mark.parametrize("deadline", [None, 0.1])
def test_the_plain_client_gets_what_create_would_give(server, api, deadline):
    send, (request, read) = plain(server, api, deadline=deadline), _APIS[api]
    server.seconds, words = 1000 if deadline else 0, ["a", "b\u2028"]

    async def ask(word):
        return read(await send(request(word)))

    run = execute(each_of(ask, words))
    assert run.output["results"] == ([[1.0], [2.0]] if api == "embeddings" else ["A", "B\u2028"])
    whole = 1000 * 0.02e-6 if api == "embeddings" else PRICES["openai"]
    assert (run.cost, server.uploads) == (pytest.approx(whole * (1.5 if deadline else 1)), {})


def test_one_malformed_line_fails_only_its_item_with_the_client_s_own_error(server):
    send = plain(server, "chat")

    async def ask(word):
        try:
            await send(chat_about(word, **({"malformed": True} if word == "b" else {})))
        except openai.BadRequestError as error:
            return error.code
        return "fine"

    assert execute(each_of(ask, list("abc"))).output["results"] == [
        "fine",
        "invalid_request",
        "fine",
    ]


def test_jobs_are_split_by_model_and_at_the_limit_of_bytes(server, monkeypatch):
    monkeypatch.setattr(wf.OpenAIBatch, "_max_bytes", 2500)
    send = plain(server, "chat")

    async def ask(word):
        large = chat_about(word * (9000 if word == "f" else 1000))
        await asyncio.gather(send(large), send(chat_about(word, model="gpt-5-mini")))

    run = execute(each_of(ask, WORDS, on_error="collect"))
    assert ["larger than a job may be" in message for message in run.output["failed"]] == [True]
    assert sorted(server.sizes)[:3] == [1, 2, 2]


def test_the_client_may_be_a_resource(server):
    send = wf.node(wf.OpenAIBatch("openai"), name="ask", poll_seconds=POLL)

    async def ask(word):
        return (await send(chat_about(word))).choices[0].message.content

    clients = {"openai": lambda: openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="key")}
    assert execute(each_of(ask, WORDS), open_resources=clients).output["results"] == SHOUTED


def test_options_of_the_client_are_not_uploaded_and_extra_body_is_merged(server):
    send, more = plain(server, "chat"), {"a": "extra_headers", "b": "extra_body"}

    async def ask(word):
        await send(chat_about(word, **{more[word]: {"seed": "7"}}))

    run = execute(each_of(ask, ["a", "b"], on_error="collect"))
    assert "cannot have extra_headers" in run.output["failed"][0]
    assert list(server.jobs["job0"].requests.values()) == [chat_about("b", seed="7")]


# Edits while a job runs.


def stopped_while_a_job_runs(server, job):
    server.before = lambda path: (401, {}, {}) if path.startswith("GET") else None
    run = execute(job)
    server.before = lambda _: None
    assert (run.status, len(server.jobs)) == ("failed", 1)
    return run


def test_an_agent_that_no_longer_batches_takes_the_results_of_its_open_job(server):
    run = stopped_while_a_job_runs(server, asking(agent_at(server.url, "openai", tools=[look_up])))
    model = model_at(server.url, "openai")
    agent = Agent(model, name="clerk", tools=[look_up], capabilities=[Durability()])
    run = resume(asking(agent), run)
    assert (server.sizes, server.ordinary, set(server.billed.values())) == ([6], 6, {1})
    assert run.cost == pytest.approx(server.cost)


def test_the_cost_says_that_it_leaves_out_a_job_that_cannot_be_reached(server):
    run = stopped_while_a_job_runs(server, asking(agent_at(server.url, "openai", name="old")))
    run = resume(asking(agent_at(server.url, "gemini")), run)
    assert run.unpriced or run.cost == pytest.approx(server.cost)


def test_a_renamed_loop_of_agents_counts_against_max_repeats(server):
    agent = agent_at(server.url, "anthropic")
    run = stopped_while_a_job_runs(server, asking(agent))
    run = resume(asking(agent, name="other"), run, limits=wf.RunLimits(max_repeats=3))
    assert ("max_repeats" in run.error, server.sizes) == (True, [6])
