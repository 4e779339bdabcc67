"""Answers, deadlines and the sensor."""

import importlib

from tests.support.documents import ask, call, document, loop
from tests.support.simulated import Run
from wf_airflow.server.database import task_instance, transaction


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
        ("editor", {"payload": {"value": 1, "pad": "x" * 1_000_000}}, 422, "too large"),
        ("editor", {"payload": {"pad": "x" * 17_000_000}}, 413, "too large"),
        ("editor", {"interrupt_id": None}, 422, "interrupt_id"),
        ("viewer", {}, 403, "permission"),
        ("admin", {}, 403, "not an assignee"),
    ]:
        response = run.post("/answers", {"answers": [other, good | change]}, user=user)
        assert (response.status_code, cause in response.json()["detail"]) == (status, True), cause
    assert run.questions() == asked

    stored = run.post("/answers", {"answers": [other, good]}, user="editor").json()["answers"]
    assert {answer["answered_by"] for answer in stored} == {"editor"}
    run.succeed()


def test_a_workflow_edited_while_it_waits_repeats_only_what_changed(airflow):
    def deploy(kind, *more_input):
        changed = call("changed", "work")
        changed["input"] += more_input
        body = [call("kept", "work"), changed, ask("review", "state.seen", kind=kind)]
        workflow = document(loop("each", body, active=4, interrupt="park"))
        airflow.deploy(importlib.import_module("probe").single("edited", workflow))

    deploy("review")
    run = Run(airflow, "edited", count=2).reach("deferred")
    before = run.questions(2)
    deploy("stricter review", {"target": "model", "value": "newer"})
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


def test_an_answer_that_the_model_refuses_is_asked_for_again(airflow):
    def answer(question, due):
        given = {"interrupt_id": question["id"], "outcome": "submitted", "payload": {"due": due}}
        run.post("/answers", {"answers": [given]}).raise_for_status()

    run = Run(airflow, "booking").reach("deferred")
    answer(run.questions()[0], "2027-02-30")
    (again,) = run.questions()
    assert "payload.due does not fit" in again["refusal"]

    answer(run.reach("deferred").questions()[0], "2027-02-28")
    assert run.succeed().output() == {"due": "2027-02-28"}


def test_a_pooled_sensor_asks_for_answers_while_another_item_waits(airflow):
    run = Run(airflow, "sensing_idle", count=2)
    # The first poke asks about both items, and the next about the one that is left.
    first, _, third = run.until(lambda: run.calls()[2:] and run.calls()[:3], "a second poke")
    assert third["at"] - first["at"] < 28
    run.mark_failed("resume")


def test_an_answer_for_a_failed_task_is_kept_and_the_reply_and_the_page_say_so(airflow):
    run, note = Run(airflow, "busy", count=1).reach("deferred").mark_failed(), "The task has failed"
    assert note in airflow.client().get(f"/wf{run.path()}").text
    assert note in run.answer(run.questions()).json()["note"]
    assert (run.clear().succeed().output(), run.repeats()) == ({"seen": [0]}, 0)


def test_clean_removes_runs_left_waiting_once_their_dag_runs_have_ended_or_gone(airflow):
    ended, gone, waiting = [Run(airflow, "forgotten", count=1) for _ in range(3)]
    for run in (ended, gone, waiting):
        run.reach("deferred")
    ended.mark_failed(), gone.mark_failed()
    with transaction() as session:
        session.delete(task_instance(session, gone.address()).dag_run)

    airflow.cli("wf", "clean", "--store", f"file://{airflow.home}/runs")

    (head,) = {p.parent for p in airflow.home.glob("runs/dag_id=forgotten/**/head*")}
    assert (waiting.id[:12] in str(head), ended.get().status_code) == (True, 404)
    assert len(waiting.questions()) == 1


def test_each_answer_is_taken_once_and_a_wake_uses_the_stored_input(airflow):
    run = Run(airflow, "asking", count=2).reach("deferred")
    first, second = run.questions(2)
    assert [call["value"][1] for call in run.calls(step="notified")] == [2]

    assert run.answer([first], lambda _: 10, user="editor").status_code == 200
    assert run.answer([first], lambda _: 10).status_code == 200
    refused = run.answer([first], lambda _: 11)
    assert (refused.status_code, "by editor at 20" in refused.text) == (409, True)

    run.order(count=50)
    run.until(lambda: run.calls(step="after"), "the answered item to go on")
    assert [question["id"] for question in run.questions()] == [second["id"]]

    run.answer([second], lambda _: 20)
    assert run.succeed().output() == {"seen": [10, 20]}
    answered = run.get("/trace", node_id="review").json()["entries"]
    assert [entry["answered_by"] for entry in answered] == ["editor", "admin"]
    assert (run.repeats(), len(run.calls(step="notified"))) == (0, 1)


def test_the_log_and_the_tab_say_when_max_outstanding_holds_items_back(airflow):
    run = Run(airflow, "at_max_outstanding").reach("deferred")
    assert "max_outstanding" in run.log()
    assert "max_outstanding" in airflow.client().get(f"/wf{run.path()}").text
    run.answer(run.questions(2))
    run.answer(run.questions(1))
    assert run.succeed().output() == {"seen": [0, 1, 2]}


def test_a_deadline_that_passes_before_the_sensor_starts_holds(airflow):
    run = Run(airflow, "sensing_late", count=2, delay=0.1).reach("success")
    late = run.answer(run.questions(2)[:1])
    assert (late.status_code, "its deadline passed at" in late.text) == (409, True)
    assert run.succeed().output("resume") == {"seen": ["default", "default"]}
    assert [call["task"] for call in run.calls(step="notified")] == ["run"]
