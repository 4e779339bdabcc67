"""Model requests, through pydantic-ai's own OpenAI client: their cost, errors and limits."""

import asyncio
from contextlib import ExitStack
from decimal import Decimal

import pytest
from genai_prices.types import ModelPrice
from pydantic_ai import Agent, ModelHTTPError, ModelResponse, RunContext, UsageLimits
from pydantic_ai.capabilities import Instrumentation
from pydantic_ai.exceptions import ModelRateLimitError
from pydantic_ai.models.fallback import FallbackModel

import wf_core as wf
from tests.support.agents import Script, job_for_each, job_of
from tests.support.bodies import execute, resume, value_of
from tests.support.chat_server import KEY, chat_server
from tests.support.sources import Stored
from tests.support.stores import MemoryStore
from tests.support.tracing import recording, tracer
from wf_core.ai import Durability
from wf_core.machine.limits import Sample

pytestmark = pytest.mark.filterwarnings("ignore::pydantic_ai.exceptions.DeprecatedModelWarning")

PRICES = {"scripted": ModelPrice(input_mtok=Decimal(1000), output_mtok=Decimal(0))}
TICKETS = [f"order {number}" for number in range(6)]


@pytest.fixture
def serve(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with ExitStack() as stack:

        def start(**options):
            server = stack.enter_context(chat_server(**options))
            monkeypatch.setenv("OPENAI_BASE_URL", server.url)
            monkeypatch.setenv("OPENAI_API_KEY", KEY)
            return server

        yield start


def support(model="gpt-5", capabilities=(), **options):
    capabilities = [*capabilities, Durability(**options)]
    agent = Agent(f"openai-chat:{model}", name="support", capabilities=capabilities)

    @agent.tool_plain
    async def look_up(order: str) -> str:
        with tracer.start_as_current_span("query"):
            return f"{order} has shipped"

    return agent


def test_tokens_and_cost_are_the_servers_own_and_all_items_share_a_client(serve):
    server, job = serve(), job_for_each(support(), TICKETS)
    run = resume(job, execute(job))
    assert value_of(run)[1] == "Dear customer: 1 has shipped"
    assert run.cost == pytest.approx(server.cost)
    assert sum(entry.tokens for entry in run.trace) == server.tokens
    assert (set(server.served.values()), len(server.ports)) == ({1}, 1)


def test_max_cost_stops_the_run_and_a_sample_forecasts_it(serve):
    server, job = serve(), job_for_each(support(), TICKETS, max_active=1)
    stored = Stored(MemoryStore())
    stored.run(job, sample=Sample(2))
    forecast = stored.stored.head.forecast.cost
    assert "max_cost" in stored.run(job, limits=wf.RunLimits(max_cost=forecast * 0.6)).error
    assert len(server.served) < 12
    assert stored.run(job).cost == pytest.approx(forecast) == pytest.approx(server.cost)


def test_an_unknown_price_stops_a_run_with_max_cost_before_it_pays(serve):
    server, limits = serve(), wf.RunLimits(max_cost=5)
    stopped = execute(job_of(support("house-model")), limits=limits)
    assert 'prices={"house-model"' in stopped.error
    assert not server.arrivals

    prices = {"house-model": ModelPrice(input_mtok=Decimal("1.25"), output_mtok=Decimal(10))}
    run = resume(job_of(support("house-model", prices=prices)), stopped, limits=limits)
    assert run.cost == pytest.approx(server.cost)
    assert run.cost > 0


def test_an_unknown_price_is_logged_without_max_cost(caplog):
    assert execute(job_of(Script("done", name="unlisted").agent())).unpriced == 1
    assert 'the price of the model "unlisted" is not known' in caplog.text


def test_a_reply_with_no_usage_is_kept_and_stops_a_run_with_max_cost(serve):
    server, job = serve(reports_usage=False), job_of(support())
    stopped = execute(job, limits=wf.RunLimits(max_cost=5))
    assert "has no usage" in stopped.error
    assert (resume(job, stopped).status, set(server.served.values())) == ("completed", {1})


def test_a_given_price_counts_for_pydantic_ais_own_cost_limit():
    script = Script([("again", {})])
    agent = script.agent(durability=Durability(prices=PRICES))
    agent.tool_plain(name="again")(lambda: "more")
    run = execute(job_of(agent, usage_limits=UsageLimits(cost_limit=Decimal("2.5"))))
    assert ("UsageLimitExceeded" in run.error, run.cost) == (True, 3)


def test_an_agent_inside_a_handler_or_a_blocking_tool_charges_that_call():
    inner = Script("inner").agent("inner", durability=Durability(prices=PRICES))
    outer = Script([("consult", {})], "{}").agent(durability=Durability(prices=PRICES))

    @outer.tool
    def consult(ctx: RunContext) -> str:
        return asyncio.run(inner.run("Go", usage=ctx.usage)).output

    @wf.node
    async def whole() -> str:
        return (await inner.run("Go")).output

    async def job():
        return [await whole(), (await outer.run("Go")).output]

    costs = [(entry.node_id, entry.cost) for entry in execute(job).trace]
    assert costs == [
        ("whole", 1),
        ("support.model", 1),
        ("support.consult", 1),
        ("support.model", 1),
    ]


@pytest.mark.slow
def test_an_ordinary_agent_that_shares_a_tools_usage_is_charged_to_the_tool(serve):
    server, inner = serve(), Agent("openai-chat:gpt-5", defer_model_check=True)
    inner.tool_plain(name="look_up")(lambda order: "shipped")
    outer = Script([("consult", {})], "{}", name="free").agent()
    durable = Script("done").agent("durable", durability=Durability(prices=PRICES))

    @outer.tool
    async def consult(ctx: RunContext) -> str:
        await durable.run("Go", usage=ctx.usage)
        return (await inner.run("order 1", usage=ctx.usage)).output

    assert execute(job_of(outer)).cost == pytest.approx(server.cost + 1)
    assert server.cost > 0


@pytest.mark.slow
def test_a_429_is_waited_out_and_uses_no_retry(serve):
    server = serve(refusals=[(429, "rate_limit_exceeded", {"Retry-After": "0.3"})] * 2)
    run = execute(job_of(support(retry=0)))
    assert (run.status, run.trace[0].attempts) == ("completed", 3)
    assert server.arrivals[2] - server.arrivals[0] >= 0.6


@pytest.mark.parametrize(("status", "attempts"), [(500, 2), (400, 1)])
def test_only_the_engine_retries_and_the_body_gets_pydantic_ais_error(serve, status, attempts):
    server, agent = serve(refusals=[(status, "broken", {})] * 9), support(retry=1)

    async def job():
        try:
            await agent.run("order 1")
        except ModelHTTPError as error:
            return error.status_code

    assert value_of(resume(job, execute(job))) == status
    assert len(server.arrivals) == attempts


@pytest.mark.parametrize("refusal", [(401, "invalid_api_key"), (429, "insufficient_quota")])
def test_a_refused_key_or_an_empty_account_stops_the_run_and_fails_no_item(serve, refusal):
    server = serve(refusals=[(*refusal, {})])
    job = job_for_each(support(), TICKETS, on_error="collect")
    stopped = execute(job)
    assert ("refuses the key or the account" in stopped.error, len(server.arrivals)) == (True, 1)
    assert len(value_of(resume(job, stopped))) == len(TICKETS)


def test_a_missing_key_stops_the_run(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    run = execute(job_for_each(support(), TICKETS, on_error="collect", max_failures=9))
    assert "OPENAI_API_KEY" in run.error


def test_a_request_is_cut_short_at_its_timeout():
    agent = Script(lambda _: asyncio.sleep(9)).agent(
        durability=Durability(timeout_seconds=0.02, retry=0)
    )
    assert '"support.model" took over 0.02 s' in execute(job_of(agent)).error


def test_requests_hold_to_the_budget_and_each_has_its_own_idempotency_key():
    keys, in_flight = [], []

    async def reply(_messages):
        keys.append(wf.context().idempotency_key)
        in_flight.append(None)
        await asyncio.sleep(0.02)
        count = len(in_flight)
        in_flight.pop()
        return str(count)

    job = job_for_each(Script(reply).agent(), TICKETS, max_active=6)
    assert max(value_of(execute(job, limits=wf.RunLimits(max_active_calls=2)))) == "2"
    assert len(set(keys)) == 6


def test_requests_hold_to_a_rate_limit(serve):
    server, limit = serve(), wf.RateLimit("openai", requests=10, tokens=10**6, per=1)
    execute(job_for_each(support(limit=limit), TICKETS[:3], max_active=3))
    assert server.arrivals[-1] - server.arrivals[1] > 0.3


def test_a_later_run_takes_equal_requests_from_the_cache(serve):
    server, agent = serve(), support(cache=60)
    execute(job_for_each(agent, TICKETS[:2]))
    before = server.cost
    run = execute(job_for_each(agent, TICKETS[1:3]))
    assert (len(server.served), set(server.served.values())) == (6, {1})
    assert run.cost == pytest.approx(server.cost - before)


@pytest.mark.parametrize(
    "options",
    [{"retry": -1}, {"limit": 5}, {"cache": "1d"}, {"prices": {"m": 2}}, {"assignees": "a"}],
)
def test_a_wrong_option_is_refused_as_the_agent_is_made(options):
    with pytest.raises(ValueError, match=next(iter(options)).rstrip("s")):
        Durability(**options)


def test_spans_have_the_right_parents_and_no_secret_and_a_replay_sends_none(serve):
    serve(refusals=[(500, f"bad key {KEY}", {})])
    job = job_for_each(support(), ["secret order 1"])
    with recording() as traced:
        execute(job)
    assert traced.paths() == {
        "task": 1,
        "task > handle item": 1,
        "task > handle item > support.model": 2,
        "task > handle item > support.look_up": 1,
        "task > handle item > support.look_up > query": 1,
    }
    assert (KEY in traced.text(), "secret" in traced.text()) == (False, False)

    job = job_for_each(support(capabilities=[Instrumentation()]), ["order 1"])
    with recording() as first:
        run = execute(job)
    with recording() as replay:
        resume(job, run)
    assert (len(first.named("chat gpt-5")), replay.paths()) == (2, {"task": 1})


def with_fallback(first, second, **options):
    model = FallbackModel(first.model, second.model, **options)
    return Agent(model, name="support", capabilities=[Durability(prices=PRICES, retry=0)])


def test_a_response_that_a_fallback_rejects_is_charged_too():
    def is_poor(response: ModelResponse) -> bool:
        return response.text == "poor"

    run = execute(job_of(with_fallback(Script("poor"), Script("good"), fallback_on=[is_poor])))
    assert (value_of(run), run.cost) == ("good", 2)


def test_a_wait_that_one_of_several_models_asks_for_is_honoured():
    busy = Script("first", errors={0: [ModelRateLimitError("scripted", "busy", retry_after=0.1)]})
    broken = Script("second", errors={0: [ModelHTTPError(503, "scripted")]})
    assert value_of(execute(job_of(with_fallback(busy, broken)))) == "first"


def test_the_cache_tells_two_servers_apart(serve):
    for _ in range(2):
        server = serve()
        execute(job_of(support(cache=60), "order 1"))
        assert len(server.served) == 2
