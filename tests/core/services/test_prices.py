"""`charge(reply)`, and what the totals say where a price is not known."""

import asyncio
import sys
from decimal import Decimal

import pytest
from genai_prices.types import ModelPrice
from pydantic_ai import Agent

import wf_core as wf
from tests.support import clients
from tests.support.bodies import execute, resume
from tests.support.clients import chat
from tests.support.paying import each_of
from tests.support.sources import Stored
from tests.support.stores import MemoryStore
from wf_core.ai import Durability
from wf_core.cli.inspecting import print_text
from wf_core.machine.limits import Sample
from wf_core.services.replies import bill_of
from wf_core.storage.wording import describe_forecast

MINE = ModelPrice(input_mtok=Decimal(1000), output_mtok=Decimal(10_000))


def charging(client, server, count=1, **options):
    @wf.node
    async def ask(_item: int) -> None:
        wf.context().charge(await client(server.url), **options)

    return each_of(ask, list(range(count)), max_active=1)


@pytest.mark.parametrize(
    ("client", "per_million"),
    [
        (clients.with_openai, 1000 * 1.25 + 100 * 10),
        (clients.with_httpx, 1000 * 1.25 + 100 * 10),
        (clients.with_pydantic_ai, 1000 * 1.25 + 100 * 10),
        (clients.with_anthropic, 600 * 1 + 400 * 0.1 + 100 * 5),
        (clients.with_gemini, 1000 * 0.3 + 100 * 2.5),
    ],
)
def test_a_reply_is_charged_at_its_models_price(serve, client, per_million):
    run = execute(charging(client, serve(clients.success_for(client))))
    assert run.cost == pytest.approx(per_million / 1e6)
    assert sum(entry.tokens for entry in run.trace) == 1100
    assert run.unpriced == 0


@pytest.mark.parametrize("client", clients.MODEL_CLIENTS)
def test_a_price_of_the_users_own_comes_first(serve, client):
    run = execute(charging(client, serve(clients.success_for(client)), price=MINE))
    assert run.cost == pytest.approx(2)


@pytest.mark.parametrize(
    ("reply", "cost"),
    [
        ({"model": "text-embedding-3-small", "usage": {"prompt_tokens": 10**6}}, "0.02"),
        (
            {
                "model": "gpt-5",
                "usage": {"input_tokens": 0, "output_tokens": 10**5, "total_tokens": 10**5},
            },
            "1",
        ),
        (chat(tokens=(0, 10**5), service_tier="flex")[2], "0.5"),
        (chat(model="claude-haiku-4-5", tokens=(0, 10**5))[2], "0.5"),
        ({"model": "any/model", "usage": {"completion_tokens": 5, "cost": 0.25}}, "0.25"),
    ],
)
def test_other_kinds_of_reply_have_their_own_prices(reply, cost):
    assert bill_of(reply, None).cost == Decimal(cost)


def test_an_agents_result_is_not_charged_again_if_its_durability_has_done_that(serve):
    async def with_durability(url):
        return await Agent(clients.model_at(url), name="a", capabilities=[Durability()]).run("Hi")

    assert execute(charging(with_durability, serve(chat()))).cost == pytest.approx(0.00225)


@pytest.mark.parametrize("reply", [chat(model="house-model"), chat(usage=None)])
def test_no_total_shows_0_for_an_unknown_price(serve, reply, capsys, caplog):
    job = charging(clients.with_openai, serve(reply), count=3)
    assert resume(job, execute(job, store="run")).unpriced == 3
    assert "The run's cost leaves some replies out" in caplog.text

    print_text("run", "", with_trace=False)
    printed = capsys.readouterr().out
    assert "Cost: unknown, as no price is known for 3 replies" in printed
    assert "ask      unknown" in printed

    stored = Stored(MemoryStore())
    stored.run(job, sample=Sample(2))
    assert "cost: unknown" in describe_forecast(stored.stored.head.forecast)[1]


def test_a_total_that_leaves_some_replies_out_says_at_least(serve, capsys):
    execute(charging(clients.with_openai, serve(chat(), chat(model="house")), count=2), store="run")
    print_text("run", "", with_trace=False)
    assert "Cost: at least 0.00225, as no price is known for 1 reply" in capsys.readouterr().out


def test_an_unknown_price_stops_a_run_with_max_cost_and_the_reply_is_kept(serve):
    server = serve(chat(model="house-model"))
    job = charging(clients.with_openai, server, count=3)
    stopped = execute(job, limits=wf.RunLimits(max_cost=5))
    assert "Give charge(reply, price=" in stopped.error
    assert resume(job, stopped).error is None
    assert len(server.requests) == 3


def test_without_the_package_of_prices_tokens_are_still_counted(monkeypatch):
    monkeypatch.setitem(sys.modules, "genai_prices", None)
    bill = bill_of(chat()[2], None)
    assert (bill.cost, bill.tokens) == (None, 1100)
    assert "genai-prices" in bill.problem


@pytest.mark.parametrize(
    ("amount", "options", "message"),
    [
        ([], {}, "was given a list"),
        ("5", {}, "The charge is '5'"),
        (1, {"price": MINE}, "a price only with a reply"),
        ({}, {"price": 2}, "price is 2"),
    ],
)
def test_a_wrong_charge_is_refused(amount, options, message):
    @wf.node
    async def work() -> None:
        wf.context().charge(amount, **options)

    with pytest.raises((TypeError, ValueError), match=message):
        asyncio.run(work())
