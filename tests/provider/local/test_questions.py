import copy
import json
import random

import httpx
from playwright.sync_api import expect

from dev.private_airflow import wait_for
from tests.support import scenarios
from tests.support.browsing import Visitor
from tests.support.live import EDITED, Run


def required_actions(run):
    return run.airflow.api(
        "GET", f"dags/{run.dag_id}/dagRuns/{run.id}/hitlDetails?response_received=false"
    )["hitl_details"]


def test_a_waiting_task_holds_nothing_tells_people_and_takes_each_answer_once(airflow):
    run = Run(airflow, "asking", count=2).reach("deferred")
    first, second = run.questions(2)
    link = f"{airflow.url}/dags/asking/runs/"
    assert airflow.api("GET", "pools/small")["occupied_slots"] == 0
    ((told, count),) = [call["value"] for call in run.calls(step="notified")]
    assert (told.startswith(link), count) == (True, 2)
    assert told in required_actions(run)[0]["body"]

    assert run.answer([first], lambda _: 10, user="editor").status_code == 200
    assert run.answer([first], lambda _: 10).status_code == 200
    refused = run.answer([first], lambda _: 11)
    assert (refused.status_code, "by editor at 20" in refused.text) == (409, True)

    run.order(count=50)  # A wake uses the stored input.
    wait_for(lambda: run.calls(step="after"), "the answered item to go on")
    reply = {"chosen_options": required_actions(run.reach("deferred"))[0]["options"]}
    airflow.api("PATCH", f"dags/asking/dagRuns/{run.id}/taskInstances/run/-1/hitlDetails", reply)
    run.order(count=2)
    assert [question["id"] for question in run.questions()] == [second["id"]]

    run.answer([second], lambda _: 20)
    assert run.succeed().output() == {"seen": [10, 20]}
    answered = run.get("/trace", node_id="review").json()["entries"]
    assert [entry["answered_by"] for entry in answered] == ["editor", "admin"]
    assert (run.repeats(), len(run.calls(step="before")), required_actions(run)) == (0, 2, [])


def test_bad_answers_are_refused_with_their_cause_and_change_nothing(airflow):
    run = Run(airflow, "assigned", count=2)
    asked = run.questions(2)
    good = {"interrupt_id": asked[0]["id"], "outcome": "submitted", "payload": {"value": 1}}
    other = good | {"interrupt_id": asked[1]["id"], "answered_by": "forged"}
    for user, change, status, cause in [
        ("editor", {"interrupt_id": "unknown"}, 404, "no such question"),
        ("editor", {"outcome": "submited"}, 422, 'Did you mean "submitted"'),
        ("editor", {"payload": {"value": "one"}}, 422, "payload.value does not fit"),
        ("editor", {"payload": [1]}, 422, "must be an object"),
        ("editor", {"payload": {"value": 1, "pad": "x" * 70_000}}, 422, "too large"),
        ("editor", {"payload": {"pad": "x" * 17_000_000}}, 413, "too large"),
        ("editor", {"interrupt_id": None}, 422, "interrupt_id"),
        ("viewer", {}, 403, "permission"),
        ("admin", {}, 403, "not an assignee"),
    ]:
        response = run.post("/answers", {"answers": [other, good | change]}, user=user)
        assert (response.status_code, cause in response.json()["detail"]) == (status, True), cause
    assert (
        httpx.post(
            f"{airflow.url}/wf/api{run.path()}/answers", json={}, trust_env=False
        ).status_code
        == 401
    )
    assert run.questions() == asked

    stored = run.post("/answers", {"answers": [other, good]}, user="editor").json()["answers"]
    assert {answer["answered_by"] for answer in stored} == {"editor"}
    run.succeed()


def test_the_first_of_simultaneous_answers_wins(airflow):
    scenarios.check_the_first_of_simultaneous_answers_wins(airflow)


def test_two_hundred_items_are_answered_in_shuffled_batches_some_while_it_runs(airflow):
    run, dice, states, left = (
        Run(airflow, "busy", count=200, delay=0.1),
        random.Random(1),
        set(),
        200,
    )
    while left:
        asked = run.questions(min(left, 15))
        if left <= 60 and "deferred" not in states:
            run.reach("deferred")
        states.add(run.ti()["state"])
        batch = dice.sample(asked, min(len(asked), 20))
        run.answer(batch, lambda question: question["payload"]["value"] * 10).raise_for_status()
        left -= len(batch)
    assert run.succeed().output() == {"seen": list(range(0, 2000, 10))}
    assert ({"running", "deferred"} <= states, run.repeats()) == (True, 0)


def test_twenty_tasks_answered_the_moment_they_ask_all_succeed_without_retries(airflow):
    run, waiting = Run(airflow, "immediate"), set(range(20))

    def answer_what_has_appeared():
        for index in {call["index"] for call in run.calls(step="before")} & waiting:
            if asked := run.get("/interrupts", index=index).json().get("interrupts"):
                run.answer(asked, index=index).raise_for_status()
                waiting.remove(index)
        return not waiting

    wait_for(answer_what_has_appeared, "all questions", 240)
    assert {ti["try_number"] for ti in run.succeed(240).instances()} == {1}


def test_waits_and_questions_hold_no_worker_and_outlive_a_restart_of_everything(airflow):
    polling = Run(airflow, "polling", count=100).reach("deferred")
    asking = Run(airflow, "clogged").reach("deferred")
    assert "max_outstanding" in asking.log()
    assert "max_outstanding" in airflow.client().get(f"/wf{asking.path()}").text
    assert airflow.api("GET", "pools/default_pool")["running_slots"] == 0

    airflow.stop()
    airflow.start()

    asking.answer(asking.questions(2))
    asking.answer(asking.questions(1))
    assert asking.succeed().output() == {"seen": [0, 1, 2]}
    submitted, polled = (polling.succeed().calls(step=step) for step in ("submit", "poll"))
    assert (len(submitted), len(polled), polling.ti()["try_number"]) == (100, 100, 1)
    assert polled[0]["at"] - submitted[0]["at"] >= 60
    assert polled[0]["pid"] != submitted[0]["pid"]


def test_a_workflow_edited_while_it_waits_repeats_only_what_changed(airflow):
    run = Run(airflow, "edited", count=2).reach("deferred")
    before = run.questions(2)
    edited = copy.deepcopy(EDITED)
    edited["nodes"][2]["input"].append({"target": "model", "value": "newer"})
    edited["nodes"][3]["kind"] = "stricter review"
    (airflow.home / "edited.json").write_text(json.dumps(edited))
    run.answer(before, lambda _: "stale")

    after = run.questions(2)
    assert {question["kind"] for question in after} == {"stricter review"}
    run.answer(after, lambda _: "fresh")
    assert run.succeed().output() == {"seen": ["fresh", "fresh"]}
    assert (len(run.calls(step="kept")), len(run.calls(step="changed"))) == (2, 4)
    assert "2 recorded calls reused, 2 no longer matched" in run.log()


def test_a_deadline_gives_the_default_answer_or_fails_the_item(airflow):
    run = Run(airflow, "deadlines", count=2).succeed()
    assert run.output("default") == {"seen": ["default", "default"]}
    assert [record["error_type"] for record in run.output("expired")["errors"]] == [
        "AnswerTimeout"
    ] * 2


def test_the_sensor_resumes_two_rounds_in_every_mode_and_on_every_store(airflow):
    run = (
        Run(airflow, "sensing")
        .reach("deferred", "task_state_resume")
        .reach("up_for_reschedule", "xcom_resume")
    )
    (run.folder / "answer").touch()
    run.succeed()
    for store in ("task_state", "xcom", "file", "own"):
        assert run.output(store, "wf_run")["status"] == "interrupted"
        assert run.output(f"{store}_resume") == {"seen": ["first", "second"]}
    assert (len(run.calls()), run.repeats()) == (8, 0)


def test_a_sensor_takes_answers_from_the_routes_retries_and_is_cleared_with_its_source(airflow):
    run = Run(airflow, "sensing_routes", count=2)
    run.answer(run.questions(2)[:1])
    run.reach("deferred", "resume").order(refuse=[1])
    run.answer(run.questions(task="resume"), task="resume")
    assert (run.wait(), run.ti("resume")["try_number"]) == ("failed", 2)
    assert run.output("unasked_resume") == {"seen": [0, 1]}

    run.order(refuse=[])
    assert run.clear("run", "resume").succeed().output("resume") == {"seen": [0, 1]}
    assert [call["value"] for call in run.calls(step="after")] == [0, 1, 1, 1]
    assert [
        e["node_id"] for e in run.get("/trace", "resume", q="root:each:0").json()["entries"]
    ] == ["each", "before", "review", "after"]

    run.clear("run", "resume").answer(run.questions(2))
    assert len({call["key"] for call in run.succeed().calls(step="before")}) == 4


def test_a_sensor_follows_a_mapped_source(airflow):
    run = Run(airflow, "sensing_mapped").succeed()
    assert [run.output("resume", index=index) for index in range(3)] == [
        {"seen": [1]},
        {},
        {"seen": [3]},
    ]


def test_an_answer_for_the_sensor_beats_a_deadline_that_passes_while_its_source_runs(airflow):
    run = Run(airflow, "sensing_late", count=2, delay=6)
    run.answer(run.questions()).raise_for_status()
    run.order(delay=0)
    assert run.succeed().output("resume") == {"seen": [0, "default"]}
    assert [call["task"] for call in run.calls(step="notified")] == ["run"]


def test_an_answer_that_the_model_refuses_is_asked_for_again_and_the_wait_logs_no_error(airflow):
    def answer(question, due):
        given = {"interrupt_id": question["id"], "outcome": "submitted", "payload": {"due": due}}
        run.post("/answers", {"answers": [given]}).raise_for_status()

    run = Run(airflow, "booking").reach("deferred")
    wait_for(lambda: "starting" in run.log(), "the trigger")
    answer(run.questions()[0], "2027-02-30")
    (again,) = run.questions()
    assert "payload.due does not fit" in again["refusal"]

    answer(run.reach("deferred").questions()[0], "2027-02-28")
    assert run.succeed().output() == {"due": "2027-02-28"}
    assert (required_actions(run), "could not be closed" in run.log()) == ([], False)
    logs = [airflow.home / "triggerer.log", *airflow.home.glob("logs/dag_id=booking/**/*.log")]
    assert [log for log in logs if "XCom not found" in log.read_text()] == []


def test_a_sensor_keeps_waiting_when_only_its_source_is_cleared(airflow):
    run = Run(airflow, "sensing_poking", count=1).reach("running", "resume")
    run.order(delay=5)
    run.clear("run").reach("running").reach("success")
    run.order(delay=0)
    run.answer(run.questions(task="resume"), task="resume").raise_for_status()
    assert (run.succeed().output("resume"), run.ti("resume")["try_number"]) == ({"seen": [0]}, 1)
    assert "is to run again, so this waits for it" in run.log("resume")


def test_a_mapped_sensor_keeps_to_its_own_source_while_that_runs_again(airflow):
    run = Run(airflow, "sensing_shifted")
    run.reach("deferred", "resume", 0).reach("deferred", "resume", 1)
    run.clear(["run", 0])
    wait_for(lambda: "is to run again" in run.log("resume"), "a poke")
    (run.folder / "answer").touch()
    run.succeed()
    after = [(call["index"], call["value"]) for call in run.calls(step="after")]
    assert sorted(after) == [(0, 10), (1, 11)]


def test_a_pooled_sensor_asks_for_answers_while_another_item_waits(airflow):
    run = Run(airflow, "sensing_idle", count=2)
    # The first poke asks about both items, and the next about the one that is left.
    first, _, third = wait_for(lambda: run.calls()[2:] and run.calls()[:3], "a second poke")
    assert third["at"] - first["at"] < 28
    run.mark_failed("resume")


def test_an_answer_for_a_failed_task_is_kept_and_the_reply_and_the_page_say_so(airflow, browser):
    run, note = Run(airflow, "busy", count=1).reach("deferred").mark_failed(), "The task has failed"
    with Visitor(browser, airflow) as visitor:
        expect(visitor.open_tab(run).get_by_text(note)).to_be_visible()
        visitor.photograph("failed-while-waiting")
    assert note in run.answer(run.questions()).json()["note"]
    assert (run.clear().succeed().output(), run.repeats()) == ({"seen": [0]}, 0)


def test_clean_removes_runs_left_waiting_once_their_dag_runs_have_ended_or_gone(airflow):
    ended, gone, waiting = [Run(airflow, "forgotten", count=1) for _ in range(3)]
    for run in (ended, gone, waiting):
        run.reach("deferred")
    ended.mark_failed(), gone.mark_failed()
    airflow.api("DELETE", f"dags/forgotten/dagRuns/{gone.id}")

    airflow.cli("wf", "clean", "--store", f"file://{airflow.home}/runs")

    (head,) = {p.parent for p in airflow.home.glob("runs/dag_id=forgotten/**/head*")}
    assert (waiting.id[:12] in str(head), ended.get().status_code) == (True, 404)
    assert len(waiting.questions()) == 1
