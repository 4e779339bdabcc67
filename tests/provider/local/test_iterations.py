"""A task group that repeats. Only Airflow 3.4 has those, so only there is this file collected."""

from playwright.sync_api import expect

from tests.support.browsing import Visitor
from tests.support.live import Run

RESUME, MAPPED = {"task": "rounds.resume"}, {"task": "rounds.run", "index": 0}


def answer(run, iteration, task, count=1):
    """Answers with the iteration's number. Gives the questions' ids."""
    asked = run.questions(count, iteration=iteration, **task)
    run.answer(asked, lambda _: iteration, iteration=iteration, **task).raise_for_status()
    return [question["id"] for question in asked]


def test_each_iteration_has_its_own_run_and_keeps_it_when_an_earlier_one_is_retried(
    airflow, browser
):
    run = Run(airflow, "repeating", count=1, refuse=[11])
    first = answer(run, 1, RESUME) + answer(run, 1, MAPPED)
    run.order(refuse=[])
    run.questions(iteration=2, **RESUME)

    late = run.answer([{"id": first[0]}], lambda _: 9, iteration=2, **RESUME)
    assert late.status_code == 404
    assert "give an iteration from 1 to 2" in run.get(**RESUME).text
    assert "--iteration 2" in airflow.cli("wf", "questions", run.dag_id, run.id).stdout
    with Visitor(browser, airflow) as visitor:
        visitor.page.goto(run.link(iteration=1, **RESUME))
        for iteration, status in [(1, "completed"), (2, "waiting"), (1, "completed")]:
            visitor.move_to(run.link(iteration=iteration, **RESUME))
            shown = visitor.frame.locator(".iterations [aria-current]")
            expect(shown).to_have_text(str(iteration))
            expect(visitor.frame.locator("header .badge")).to_have_text(status)
        visitor.examine("iterations")

    second = answer(run, 2, RESUME) + answer(run, 2, MAPPED, 2)
    run.succeed()
    assert set(first).isdisjoint(second)
    assert len({call["key"] for call in run.calls()}) == len(run.calls()) == 11

    arguments = ("--map-index", "0", "--iteration", "1")
    run.command("retry-failed", *arguments, task=MAPPED["task"])
    answer(run, 1, MAPPED)
    run.succeed()
    assert [call["step"] for call in run.calls()[11:]] == ["before", "after"]
    for iteration in (1, 2):
        head = run.get(iteration=iteration, **MAPPED).json()
        assert head["status"] == "completed"
        assert head["items_done"] - head["items_failed"] == 2

    airflow.cli("wf", "clean")
    found = [run.get(iteration=n, **task).status_code for n in (1, 2) for task in (RESUME, MAPPED)]
    assert found == [404] * 4
    assert [path for path in airflow.home.glob("runs/*=repeating/**/*-*") if path.is_file()] == []
