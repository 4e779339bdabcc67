"""A `BatchJob` of the user's own."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress

import pytest
from pydantic import BaseModel

import wf_core as wf
from tests.support.bodies import answer_all, execute, resume, value_of
from tests.support.jobs import POLL, FullShouting, Shouting, shouting
from tests.support.paying import DAY, each_of, run_stored
from tests.support.stores import MemoryStore
from wf_core.errors import InvalidWorkflowError
from wf_core.journal.records import JobChanged

WORDS = list("abcdef")
SHOUTED = list("ABCDEF")


@wf.node
def numbers(count: int) -> Iterator[str]:
    yield from (f"n{number}" for number in range(count))


def jobs_of(run):
    return list(
        {r.job.tag: r.job for r in run._history.records() if type(r) is JobChanged}.values()
    )


def test_a_job_fills_whatever_the_limits_of_its_loop_are():
    shout, service = shouting(batch=4)
    run = execute(each_of(shout, WORDS, max_active=1, max_outstanding=2))
    assert run.output == {"results": SHOUTED, "failed": []}
    assert service.sent == [WORDS[:4], WORDS[4:]]
    assert sorted(service.polls) == ["job0", "job0", "job1", "job1"]


def test_the_sync_runner_waits_for_jobs_too():
    shout, service = shouting()
    assert wf.execute_workflow(wf.workflow(each_of(shout, WORDS)), {}).output["results"] == SHOUTED
    assert service.sent == [WORDS]


def test_each_step_of_a_body_is_one_round():
    shout, service = shouting()

    async def thrice(word):
        left, right = await asyncio.gather(shout(word), shout(f"{word}2"))
        return await shout(f"{left} and {right}")

    assert execute(each_of(thrice, ["a", "b"])).output["results"] == ["A AND A2", "B AND B2"]
    assert service.sent == [["a", "a2", "b", "b2"], ["A and A2", "B and B2"]]


@pytest.mark.parametrize("is_stored", [False, True])
def test_the_items_of_a_source_are_all_in_jobs_at_once(is_stored, tmp_path):
    shout, service = shouting(batch=2000)
    open_at_first_end = []
    service.answer = lambda text: open_at_first_end.append(len(service.jobs)) or text.upper()

    async def twice(text):
        return await shout(await shout(text) + "x")

    async def job():
        return (await wf.foreach(numbers(2500), twice, max_active=4, max_outstanding=10)).results

    service.is_slow = True
    take = service.take

    def take_and_release(requests, tag):
        service.is_slow = not service.jobs
        return take(requests, tag)

    service.take = take_and_release
    run = execute(job, **({"store": tmp_path} if is_stored else {}))
    assert value_of(run) == [f"N{number}X" for number in range(2500)]
    assert open_at_first_end[0] == 2
    assert sum(map(len, service.sent)) == 5000


def test_requests_and_results_have_the_types_of_the_class():
    class Recording(BaseModel):
        seconds: int

    class Doubling(wf.BatchJob[Recording, Recording]):
        async def submit(self, requests, tag):
            done.update({name: {"seconds": 2 * each.seconds} for name, each in requests.items()})
            return "job"

        async def results(self, job):
            return {name: Recording(**each) for name, each in done.items()}

    double, done = wf.node(Doubling(), poll_seconds=POLL), {}

    async def job():
        return (await double(Recording(seconds=2))).seconds

    assert value_of(execute(job)) == 4


def test_outside_a_run_it_is_a_job_of_one_request():
    shout, service = shouting()
    assert asyncio.run(shout("a")) == "A"
    assert service.sent == [["a"]]


# Results that do not come.


def test_a_bad_request_fails_only_its_item():
    shout, service = shouting()
    service.answer = lambda word: ValueError("c is bad") if word == "c" else word.upper()
    output = execute(each_of(shout, WORDS, on_error="collect")).output
    assert output == {"results": list("ABDEF"), "failed": ["c is bad"]}
    assert service.sent == [WORDS]


def test_a_missing_request_goes_into_later_jobs_but_not_for_ever():
    shout, service = shouting()
    service.answer = lambda w: None if w == "a" or (w == "b" and len(service.jobs) < 2) else w
    output = execute(each_of(shout, list("abc"), on_error="collect")).output
    assert service.sent == [list("abc"), list("ab"), ["a"]]
    assert output["results"] == ["b", "c"]
    assert '3 jobs of "shout" have ended with no result' in output["failed"][0]


@pytest.mark.parametrize(("retry", "sent"), [(0, [["a"]]), (1, [["a"], ["a"]])])
def test_a_passing_error_is_submitted_again_only_with_retry(retry, sent):
    shout, service = shouting(retry=retry)
    service.answer = lambda word: ConnectionError("down") if len(service.jobs) < 2 else word
    execute(each_of(shout, ["a"]))
    assert service.sent == sent


def test_a_job_that_is_refused_whole_is_split_until_only_the_bad_request_fails():
    shout, service = shouting()
    take = service.take

    def refuse_c(requests, tag):
        if "c" in requests.values():
            raise wf.PermanentError("c is bad")
        return take(requests, tag)

    service.take = refuse_c
    output = execute(each_of(shout, WORDS, on_error="collect")).output
    assert output == {"results": list("ABDEF"), "failed": ["c is bad"]}


def test_a_full_queue_means_waiting_and_smaller_jobs():
    shout, service = shouting()
    service.faults = [wf.RetryAfter(0.05)]
    assert execute(each_of(shout, WORDS)).output["results"] == SHOUTED
    assert len(service.sent[0]) == 3
    assert sorted(word for sent in service.sent for word in sent) == WORDS


def test_a_stop_in_a_submit_fails_no_item():
    shout, service = shouting()
    service.faults = [wf.StopRun("the account is empty")]
    job = each_of(shout, WORDS, on_error="collect")
    run = execute(job)
    assert "the account is empty" in run.error
    assert resume(job, run).output == {"results": SHOUTED, "failed": []}
    assert service.sent == [WORDS]


def test_a_job_outlives_polls_that_fail_and_a_bug_in_results():
    shout, service = shouting()
    service.poll_faults = [ConnectionError("down"), TimeoutError(), KeyError("a bug")]
    job = each_of(shout, WORDS, on_error="collect")
    run = execute(job)
    assert 'the job job0 of "shout" cannot be polled' in run.error
    assert resume(job, run).output == {"results": SHOUTED, "failed": []}
    assert service.sent == [WORDS]


def test_a_service_that_cannot_be_reached_stops_the_run():
    shout, service = shouting()
    service.faults = [ConnectionRefusedError()] * 5
    job = each_of(shout, WORDS, on_error="collect")
    run = execute(job)
    assert "have not reached the service" in run.error
    assert resume(job, run).output == {"results": SHOUTED, "failed": []}


def test_at_the_deadline_the_finished_part_is_kept_and_the_rest_times_out():
    shout, service = shouting(deadline=0.1)
    service.is_slow = True

    async def handle(word):
        try:
            return await shout(word)
        except TimeoutError:
            return "late"

    assert execute(each_of(handle, WORDS)).output["results"] == [*"ABC", *["late"] * 3]
    assert (service.sent, service.cancelled) == ([WORDS], ["job0"])


def test_a_job_that_cannot_be_cancelled_is_given_up_at_its_deadline():
    shout, service = shouting(Shouting, deadline=0.1)
    service.is_slow = True
    assert "within its deadline of 0.1 s" in execute(each_of(shout, ["a"])).error


# A submit whose outcome is not known.


@pytest.mark.parametrize("when", ["faults", "faults_after"])
def test_a_job_is_looked_for_before_it_is_submitted_again(when):
    shout, service = shouting()
    getattr(service, when).append(TimeoutError())
    assert execute(each_of(shout, WORDS)).output["results"] == SHOUTED
    assert service.sent == [WORDS]


@pytest.mark.parametrize(
    ("outcome", "payload", "jobs"), [("found", {"job": "job0"}, 1), ("submit_again", {}, 2)]
)
def test_with_no_find_a_person_is_asked_once(outcome, payload, jobs):
    shout, service = shouting(Shouting)
    service.faults_after = [TimeoutError()]
    job = each_of(shout, WORDS)
    run = resume(job, execute(job))
    assert [question.kind for question in run.interrupts] == ["lost_job"]
    assert service.sent == [WORDS]
    assert answer_all(job, run, payload, outcome).output["results"] == SHOUTED
    assert service.sent == [WORDS] * jobs


def test_the_results_of_another_job_are_never_taken():
    shout, service = shouting(Shouting)
    service.jobs["other"], service.faults_after = {"wf-1-abc-0": "x"}, [TimeoutError()]
    job = each_of(shout, ["a"])
    run = answer_all(job, execute(job), {"job": "other"}, "found")
    assert "may be another job" in run.interrupt.payload["problem"]
    assert answer_all(job, run, {"job": "job1"}, "found").output["results"] == ["A"]


# Money.


def test_each_request_is_cached_alone_and_equal_ones_are_sent_once(tmp_path):
    shout, service = shouting(cache=DAY)
    database = f"sqlite:///{tmp_path}/cache.db"
    assert execute(each_of(shout, list("aba")), database=database).output["results"] == list("ABA")
    assert execute(each_of(shout, list("bca")), database=database).output["results"] == list("BCA")
    assert service.sent == [["a", "b"], ["c"]]


def test_a_job_charges_as_any_handler_and_its_sample_is_a_small_job():
    shout, service = shouting()
    service.price = 0.5
    job = each_of(shout, WORDS)
    _, head = run_stored(job, store := MemoryStore(), 2)
    assert (head.progress.cost, head.forecast.cost, len(service.sent[0])) == (1, 3, 2)
    assert run_stored(job, store)[1].progress.cost == 3


def test_a_job_that_no_call_waits_for_is_cancelled():
    shout, service = shouting()
    service.is_slow = True

    async def job():
        slow = asyncio.ensure_future(shout("a"))
        await wf.wait(0.2)
        slow.cancel()
        return "gave up"

    run = execute(job)
    assert (value_of(run), service.cancelled) == ("gave up", ["job0"])
    assert not jobs_of(run)[0].is_open


def test_polls_are_not_stored():
    shout, service = shouting()
    answer = service.results
    service.results = lambda job: answer(job) if len(service.polls) > 9 else service.polls.append(0)
    records = list(execute(each_of(shout, WORDS))._history.records())
    assert sum(type(record) is JobChanged for record in records) <= 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"deadline": 0}, "deadline is 0"),
        ({"poll_seconds": "soon"}, "poll_seconds is 'soon'"),
        ({"timeout_seconds": 3}, "give deadline"),
        ({"limit": wf.RateLimit("any")}, "takes no limit"),
    ],
)
def test_a_wrong_option_is_refused(options, message):
    with pytest.raises(InvalidWorkflowError, match=message):
        wf.node(FullShouting(), **options)


def test_a_serial_loop_is_warned_about(caplog):
    shout, service = shouting()
    execute(each_of(shout, ["a", "b"], max_active=None))
    assert (service.sent, "Give max_active" in caplog.text) == ([["a"], ["b"]], True)


@pytest.mark.parametrize("is_source", [False, True])
def test_a_request_that_differs_at_each_replay_stops_the_run(is_source):
    shout, service = shouting()
    endings = iter(range(1000))

    async def handle(word):
        return await shout(f"{word} {next(endings, '')}")

    async def job():
        return (
            await wf.foreach(numbers(2) if is_source else ["a", "b"], handle, max_active=2)
        ).count

    run = execute(job)
    assert ("another one each time" in run.error, len(service.jobs)) == (True, 3)
    endings = iter(())
    assert value_of(resume(job, run)) == 2


def test_a_timeout_also_holds_in_a_loop_over_a_source():
    shout, service = shouting()
    service.is_slow = True

    async def handle(word):
        with suppress(TimeoutError):
            return await asyncio.wait_for(shout(word), 0.3)
        return "late"

    async def job():
        return (await wf.foreach(numbers(3), handle, max_active=2)).results

    assert value_of(execute(job)) == ["late"] * 3


def test_two_jobs_of_one_name_are_refused():
    (one, service), (other, _) = shouting(), shouting()

    async def job():
        return await asyncio.gather(one("a"), other("b"))

    assert ('two batch jobs are named "shout"' in execute(job).error, service.sent) == (True, [])
