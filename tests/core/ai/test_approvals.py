"""A tool that needs approval is a question, and one approval is one execution."""

import asyncio
from contextlib import suppress
from decimal import Decimal
from typing import Annotated

import pytest
from genai_prices.types import ModelPrice
from pydantic import Field
from pydantic_ai import ApprovalRequired, ModelHTTPError, RunContext

import wf_core as wf
from tests.support.agents import Script, job_for_each, job_of
from tests.support.bodies import answer_all, execute, resume, value_of
from tests.support.sources import Stored
from tests.support.stores import MemoryStore
from wf_core import testing
from wf_core.ai import Durability
from wf_core.journal.records import Called

REFUND = [("refund", {"order": "A1", "amount": "5.10"})]


class Shop:
    def __init__(self, *turns, faults=(), durability=None, **options):
        self.script = Script(*(turns or (REFUND, "Said: {}")), **options)
        self.agent = self.script.agent(durability=durability)
        self.refunds, self.keys, faults = [], [], list(faults)

        @self.agent.tool_plain(requires_approval=True)
        @wf.node(retry=3)
        def refund(order: str, amount: Decimal) -> str:
            self.refunds.append((order, amount))
            self.keys.append(wf.context().idempotency_key)
            if faults:
                raise faults.pop()
            return f"refunded {amount}"

        self.job = job_of(self.agent)


def test_the_question_shows_the_tool_and_the_run_carries_on_after_approve():
    shop = Shop(durability=Durability(assignees=["finance"]))
    run = execute(shop.job)

    (question,) = run.interrupts
    assert question.payload == {"agent": "support", "tool": "refund", "arguments": REFUND[0][1]}
    assert (question.kind, question.outcomes) == ("refund", ["approve", "deny"])
    assert (question.assignees, shop.refunds) == (["finance"], [])
    assert value_of(answer_all(shop.job, run, outcome="approve")) == "Said: refunded 5.10"
    assert (shop.refunds, shop.script.requests) == ([("A1", Decimal("5.10"))], [0, 1])


@pytest.mark.parametrize(
    ("outcome", "payload", "said"),
    [
        ("approve", {"amount": "2"}, "refunded 2"),
        ("approve", {"reason": "Fine"}, "refunded 5.10"),
        ("deny", {"reason": "Too late"}, "Too late"),
        ("deny", {}, "The tool call was denied."),
    ],
)
def test_a_reviewer_may_correct_the_arguments_or_give_a_reason(outcome, payload, said):
    shop = Shop()
    run = answer_all(shop.job, execute(shop.job), payload, outcome)
    assert (value_of(run), len(shop.refunds)) == (f"Said: {said}", outcome == "approve")


@pytest.mark.parametrize("payload", [{"amount": "lots"}, {"order": 5}, {"amuont": "2"}])
def test_a_correction_that_the_tool_cannot_take_is_refused(payload):
    shop = Shop()
    with pytest.raises(wf.WorkflowExecutionError, match=next(iter(payload))):
        answer_all(shop.job, execute(shop.job), payload, "approve")
    assert shop.refunds == []


def test_a_tool_keeps_its_own_reason_and_a_loosely_typed_draft_can_be_approved():
    agent = Script([("close", {"reason": "spam", "days": "3"})], "{}").agent()

    @agent.tool_plain(requires_approval=True)
    def close(reason: str, days: int) -> str:
        return f"{reason} {days!r}"

    job = job_of(agent)
    run = answer_all(job, execute(job), {"reviewer_reason": "Yes"}, "approve")
    assert value_of(run) == "spam 3"


def test_the_tool_runs_once_however_often_the_model_fails_afterwards():
    errors = {1: [ModelHTTPError(500, "scripted") for _ in range(2)]}
    shop = Shop(errors=errors, durability=Durability(retry=0))
    job = job_for_each(shop.agent, ["a"], on_error="collect", max_failures=1)

    run = answer_all(job, execute(job), outcome="approve")
    run = resume(job, resume(job, run, retry_failed=True), retry_failed=True)

    assert (value_of(run), shop.script.requests) == (["Said: refunded 5.10"], [0, 1, 1, 1])
    assert len(shop.refunds) == 1


@pytest.mark.parametrize("in_loop", [False, True])
def test_a_tool_that_has_failed_runs_again_only_with_a_new_approval(in_loop):
    shop = Shop(faults=[TimeoutError("no reply from the bank")])
    job = job_for_each(shop.agent, ["a"]) if in_loop else shop.job
    failed = answer_all(job, execute(job), outcome="approve")
    assert "no reply from the bank" in failed.error

    asking = resume(job, resume(job, failed))

    (question,) = asking.interrupts
    assert question.payload["already tried"] == "TimeoutError: no reply from the bank"
    assert len(shop.refunds) == 1
    done = resume(job, answer_all(job, asking, outcome="approve"))
    assert (done.status, len(shop.refunds), len(set(shop.keys))) == ("completed", 2, 2)


def test_a_second_equal_call_needs_its_own_approval():
    shop = Shop(REFUND, REFUND, "done")
    second = answer_all(shop.job, execute(shop.job), outcome="approve")
    assert (len(second.interrupts), len(shop.refunds)) == (1, 1)
    answer_all(shop.job, second, outcome="approve")
    assert len(set(shop.keys)) == 2


def test_new_instructions_do_not_repeat_an_execution():
    shop = Shop()
    done = answer_all(shop.job, execute(shop.job), outcome="approve")
    assert resume(job_of(shop.agent, instructions="Be brief"), done).status == "completed"
    assert (shop.script.requests, len(shop.refunds)) == ([0, 1, 0, 1], 1)


def test_the_store_has_the_execution_before_the_agent_goes_on():
    stored, seen = Stored(MemoryStore()), []

    def look_in_store(_messages):
        seen.extend(r.key for r in stored.stored.journal({}) if isinstance(r, Called))
        return "done"

    shop = Shop(REFUND, look_in_store)
    (question,) = stored.run(shop.job).interrupts
    stored.run(shop.job, answer=[question], outcome="approve")
    assert any("support.refund@" in key for key in seen)


def test_the_approvals_of_one_response_are_asked_together_and_hold_back_no_other_item():
    shop = Shop([*REFUND, ("refund", {"order": "B2", "amount": "1"})], "{} and {}")
    job = job_for_each(shop.agent, list("abcde"), max_active=2)
    run = execute(job)
    assert len(run.interrupts) == 10
    answers = {
        each.id: wf.Answer("approve" if each.draft["order"] == "B2" else "deny", {"reason": "No"})
        for each in run.interrupts
    }
    assert value_of(resume(job, run, answers=answers)) == ["No and refunded 1"] * 5


def test_a_tool_may_decide_for_itself_that_it_needs_approval():
    agent, paid = Script([("pay", {"amount": 900})], "{}").agent(), []

    @agent.tool
    async def pay(ctx: RunContext, amount: int) -> str:
        if amount > 100 and not ctx.tool_call_approved:
            raise ApprovalRequired({"limit": 100})
        paid.append(amount)
        return "paid"

    job = job_of(agent)
    run = execute(job)
    assert run.interrupts[0].payload["details"] == {"limit": 100}
    assert (value_of(answer_all(job, run, outcome="approve")), paid) == ("paid", [900])


def test_an_approved_tool_ends_and_is_kept_although_its_sibling_fails():
    agent, ended = Script([("slow", {}), ("broken", {})], "done").agent(), []
    faults = [OSError("down")]

    @agent.tool_plain(requires_approval=True)
    async def slow() -> str:
        await asyncio.sleep(0.05)
        ended.append("slow")
        return "ok"

    @agent.tool_plain(requires_approval=True)
    async def broken() -> str:
        if faults:
            raise faults.pop()
        return "ok"

    job = job_of(agent)
    asking = resume(job, answer_all(job, execute(job), outcome="approve"))
    assert [question.kind for question in asking.interrupts] == ["broken"]
    assert (value_of(answer_all(job, asking, outcome="approve")), ended) == ("done", ["slow"])


def test_a_hidden_argument_is_in_no_row_of_the_trace():
    agent = Script([("charge", {"card": "4111-1111", "note": "x"})], "done").agent()

    @agent.tool_plain(requires_approval=True)
    def charge(card: Annotated[str, Field(json_schema_extra={"trace": False})], note: str) -> str:
        return card

    job = job_of(agent)
    run = answer_all(job, execute(job), outcome="approve")
    assert run.status == "completed"
    assert "4111" not in repr(run.trace)


def test_a_unit_test_can_answer_by_the_tools_name_and_check_the_resume():
    shop = Shop()
    answers = {"refund": wf.Answer("approve")}
    run = testing.run(wf.workflow(shop.job), answers=answers, check_resume=True)
    assert (value_of(run), len(shop.refunds)) == ("Said: refunded 5.10", 1)


def test_a_retry_never_gives_one_run_the_approval_or_the_result_of_an_equal_one():
    script = Script([("close", {})], "{}", errors={0: [ModelHTTPError(400, "scripted")]})
    agent, closed = script.agent(durability=Durability(retry=0)), []

    @agent.tool(requires_approval=True)
    async def close(ctx: RunContext) -> str:
        closed.append(ctx.deps["account"])
        return ctx.deps["account"]

    async def handle(_item):
        outputs = []
        for account in "ab":
            with suppress(ModelHTTPError):
                outputs.append((await agent.run("Close it", deps={"account": account})).output)
        assert len(outputs) == 2
        return outputs

    async def job():
        return (await wf.foreach([1], handle)).results[0]

    retried = resume(job, answer_all(job, execute(job), outcome="approve"))
    assert (value_of(answer_all(job, retried, outcome="approve")), closed) == (
        ["a", "b"],
        ["b", "a"],
    )


def test_a_tool_that_needs_approval_and_is_not_durable_is_refused():
    agent = Script([("refund", {})], "done").agent()

    @agent.tool_plain(requires_approval=True, durable=False)
    async def refund() -> str:
        raise AssertionError

    assert "Drop its durable=False" in execute(job_of(agent)).error


def test_an_approved_tool_that_runs_an_agent_is_not_stopped_half_way():
    prices = {"scripted": ModelPrice(input_mtok=Decimal(1000))}
    inner = Script([("look", {})], "noted").agent("inner", durability=Durability(prices=prices))
    inner.tool_plain(name="look")(lambda: "seen")
    agent = Script([("refund", {})], "{}").agent(durability=Durability(prices=prices))
    refunds = []

    @agent.tool_plain(requires_approval=True)
    async def refund() -> str:
        refunds.append(1)
        return (await inner.run("Write a note")).output

    job = job_of(agent)
    stopped = answer_all(job, execute(job), outcome="approve", limits=wf.RunLimits(max_cost=1.5))
    done = resume(job, stopped)
    assert ("max_cost" in stopped.error, value_of(done), refunds, done.cost) == (
        True,
        "noted",
        [1],
        4,
    )
