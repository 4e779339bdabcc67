"""What a run says that it has spent."""

import pytest

import wf_core as wf
from tests.support.bodies import answer_all, execute
from wf_core.cli.inspecting import stored_run
from wf_core.journal.progress import HandlerSpending


@wf.node(retry=1)
async def classify(number: int) -> int:
    wf.context().charge(0.25, tokens=100)
    if number == 1 and wf.context().retry_count == 0:
        raise ConnectionError
    return number


@wf.node
async def prepare() -> None:
    wf.context().charge(10)


def test_cost_and_tokens_are_summed_by_handler_over_attempts_and_resumes(tmp_path):
    async def job():
        await prepare()
        await classify(1)
        await wf.ask("check")
        await classify(2)

    run = execute(job, store=tmp_path)
    run = wf.resume_workflow(wf.workflow(job), run, resume_payload={})

    stored = stored_run(str(tmp_path))
    assert (run.cost, stored.head.progress.tokens) == (10.75, 300)
    assert stored.summary().spending == {
        "prepare": HandlerSpending(10, 0),
        "classify": HandlerSpending(0.75, 300),
    }
    charged = [(entry.cost, entry.tokens) for entry in run.trace if entry.step_type == "node"]
    assert charged == [(10, 0), (0.5, 200), (0.25, 100)]


def test_the_projected_total_counts_neither_early_calls_nor_open_items_as_ended(tmp_path):
    async def handle(number):
        await classify(number)
        if number >= 12:
            await wf.ask("check")
        await classify(-number)

    async def job():
        await prepare()
        await wf.foreach(range(10, 30), handle, max_active=2, max_outstanding=10)

    run = execute(job, store=tmp_path)

    progress = stored_run(str(tmp_path)).head.progress
    assert (progress.items_done, progress.cost, progress.projected_cost) == (2, 13.5, 20)
    assert answer_all(job, answer_all(job, run)).cost == 20


@pytest.mark.parametrize("tokens", [-1, "7", float("nan")])
def test_a_charge_of_tokens_that_are_no_count_fails_the_call(tokens):
    @wf.node
    async def spend() -> None:
        wf.context().charge(tokens=tokens)

    async def job():
        await spend()

    assert f"tokens is {tokens!r}. Give a finite number" in execute(job).error
