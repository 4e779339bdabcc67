"""`wf.ask(…, cache=)`."""

import asyncio

import wf_core as wf
from tests.support.bodies import Service, execute, resume
from tests.support.paying import DAY, each_of


def reviewing(words, **options):
    async def review(word):
        reply = await wf.ask("label", word, **{"draft": "draft", "cache": DAY, **options})
        return f"{reply.payload} by {reply.answered_by}"

    return each_of(review, words)


def answer(job, run, database):
    answers = {
        q.id: wf.Answer(payload={"value": q.payload["value"].upper()}, answered_by="admin")
        for q in run.interrupts
    }
    return resume(job, run, answers=answers, database=database)


def test_a_later_run_asks_only_the_questions_that_are_new(database):
    job = reviewing(["a", "b"])
    answer(job, execute(job, database=database), database)

    job = reviewing(["c", "b", "a"])
    run = execute(job, database=database)

    assert [question.payload for question in run.interrupts] == [{"value": "c"}]
    run = answer(job, run, database)
    assert run.output["results"] == ["C by admin", "B by admin", "A by admin"]
    assert [entry.from_cache for entry in run.trace if entry.answered_by] == [True, True, False]


def test_a_question_with_another_draft_other_outcomes_or_other_assignees_is_asked(database):
    job = reviewing(["a"])
    answer(job, execute(job, database=database), database)

    changes = [
        {},
        {"draft": "new"},
        {"outcomes": ["yes"]},
        {"assignees": ["admin"]},
        {"cache": None},
    ]
    asked = [len(execute(reviewing(["a"], **c), database=database).interrupts) for c in changes]
    assert asked == [0, 1, 1, 1, 1]


def test_equal_questions_that_are_open_together_are_asked_once(database):
    job = reviewing(["a", "b", "a", "a"])
    run = resume(job, execute(job, database=database), database=database)

    assert [question.payload["value"] for question in run.interrupts] == ["a", "b"]
    labels = answer(job, run, database).output["results"]
    assert labels == ["A by admin", "B by admin", "A by admin", "A by admin"]


def test_a_shared_question_stays_open_when_its_first_asker_gives_up(database):
    service = Service(delays={1: 0.3})

    async def review(number):
        asking = asyncio.ensure_future(wf.ask("label", "same", answer=str, cache=DAY))
        if number == 2:
            return (await asking).payload
        await service.work(number)
        asking.cancel()
        return "gave up"

    job = each_of(review, [1, 2])
    run = execute(job, database=database)
    assert [question.frame_id for question in run.interrupts] == ["root:handle:1"]
    assert answer(job, run, database).output["results"] == ["gave up", "SAME"]


def test_a_run_that_refreshes_asks_again(database):
    job = reviewing(["a"])
    answer(job, execute(job, database=database), database)
    assert len(execute(job, database=database, refresh_cache=True).interrupts) == 1


def test_a_cache_that_is_no_duration_stops_the_run():
    assert "cache is True. Say for how long" in execute(reviewing(["a"], cache=True)).error
