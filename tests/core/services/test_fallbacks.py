"""An agent's errors, and its own fallbacks."""

from decimal import Decimal

import pytest
from genai_prices.types import ModelPrice
from pydantic_ai import Agent
from pydantic_ai.capabilities import ModelFallback
from pydantic_ai.exceptions import ModelQuotaExceededError
from pydantic_ai.models.fallback import FallbackModel

from tests.support.agents import job_of
from tests.support.bodies import execute, resume, value_of
from tests.support.clients import chat, model_at, refusal
from wf_core.ai import Durability

pytestmark = pytest.mark.filterwarnings("ignore::pydantic_ai.exceptions.DeprecatedModelWarning")

EMPTY, BUSY = refusal(429, code="insufficient_quota"), refusal(429, {"retry-after-ms": "100"})


def with_spare(first, second, **options):
    spare = model_at(second.url, "gpt-5-mini")
    capabilities = [ModelFallback(spare, **options), Durability(models={"spare": spare}, retry=1)]
    return job_of(Agent(model_at(first.url), name="a", capabilities=capabilities))


@pytest.mark.parametrize("error", [EMPTY, BUSY, refusal(401), refusal(500), refusal(400)])
def test_a_fallback_sees_any_error_first(serve, error):
    first, second = serve(error), serve(chat("spare"))
    job = with_spare(first, second)
    assert value_of(resume(job, execute(job))) == "spare"
    assert (len(first.requests), len(second.requests)) == (1, 1)


@pytest.mark.parametrize(
    ("first", "second", "output", "requests"),
    [
        ([BUSY, BUSY, chat("first")], [EMPTY], "first", (3, 1)),
        ([EMPTY], [BUSY, chat("spare")], "spare", (1, 2)),
        ([refusal(500), chat("first")], [refusal(400)], "first", (2, 1)),
    ],
)
def test_when_all_models_fail_the_most_hopeful_is_waited_for(
    serve, first, second, output, requests
):
    first, second = serve(*first), serve(*second)
    job = with_spare(first, second)
    assert value_of(resume(job, execute(job))) == output
    assert (len(first.requests), len(second.requests)) == requests


def test_an_error_that_the_fallback_does_not_take_is_acted_on(serve):
    first, second = serve(BUSY, chat("first")), serve(chat("spare"))
    assert (
        value_of(execute(with_spare(first, second, fallback_on=[ModelQuotaExceededError])))
        == "first"
    )
    assert second.requests == []


def test_when_all_models_keep_failing_the_agent_fails(serve):
    first, second = serve(refusal(500)), serve(refusal(400))
    assert "500" in execute(with_spare(first, second)).error
    assert (len(first.requests), len(second.requests)) == (2, 1)


@pytest.mark.parametrize("fixed", [0, 1])
def test_when_all_accounts_are_empty_the_run_stops_and_either_can_be_fixed(serve, fixed):
    servers = serve(EMPTY), serve(EMPTY)
    job = with_spare(*servers)
    stopped = execute(job)
    assert "refuses the key or the account" in stopped.error

    servers[fixed].replies = [chat("paid")]
    assert value_of(resume(job, resume(job, stopped))) == "paid"
    assert sum(len(server.requests) for server in servers) == 3 + fixed


@pytest.mark.parametrize(
    ("replies", "requests", "is_done"),
    [([chat(choices=[]), chat()], 2, True), ([refusal(403)], 1, False)],
)
def test_an_empty_reply_is_tried_again_and_a_403_fails_the_agent(serve, replies, requests, is_done):
    server = serve(*replies)
    run = execute(job_of(Agent(model_at(server.url), name="a", capabilities=[Durability()])))
    assert run.error is None if is_done else "failed at" in run.error
    assert len(server.requests) == requests


@pytest.mark.parametrize("name", ["gpt-5-mini-2025-08-07", "my-deployment"])
def test_the_users_price_holds_under_a_fallback_model_whatever_the_reply_is_named(serve, name):
    first, second = serve(refusal(500)), serve(chat(model=name, tokens=(10**6, 0)))
    prices = {
        n: ModelPrice(input_mtok=Decimal(p)) for n, p in {"gpt-5": 5, "gpt-5-mini": 3}.items()
    }
    model = FallbackModel(model_at(first.url), model_at(second.url, "gpt-5-mini"))
    assert (
        execute(job_of(Agent(model, name="a", capabilities=[Durability(prices=prices)]))).cost == 3
    )
