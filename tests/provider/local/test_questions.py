"""Tasks and sensors that wait for people, with the real scheduler and triggerer."""

import random

import pytest
from playwright.sync_api import expect

from dev.private_airflow import wait_for
from tests.support.browsing import Visitor
from tests.support.live import Run


def required_actions(run):
    path = f"dags/{run.dag_id}/dagRuns/{run.id}/hitlDetails?response_received=false"
    return run.airflow.api("GET", path)["hitl_details"]


def test_a_waiting_task_holds_nothing_and_is_answered_on_its_tab_and_in_the_inbox(airflow, browser):
    run = Run(airflow, "asking", count=21).reach("deferred")
    assert airflow.api("GET", "pools/small")["occupied_slots"] == 0
    ((link, count),) = [call["value"] for call in run.calls(step="notified")]
    assert (link.startswith(f"{airflow.url}/dags/asking/runs/"), count) == (True, 21)
    assert link in required_actions(run)[0]["body"]

    with Visitor(browser, airflow, "editor") as visitor:
        tab = visitor.open_tab(run)
        expect(tab.locator("header .badge")).to_have_text("waiting")
        visitor.examine("waiting")
        tab.get_by_label("Choose each › 0", exact=True).check()
        tab.get_by_label("value").fill("100")
        tab.get_by_role("button", name="Submit").click()
        expect(tab.get_by_role("status")).to_have_text("Answered 1 question.")

        # A reply to the Required Action answers nothing.
        run.until(lambda: run.calls(step="after"), "the answered item to go on")
        reply = {"chosen_options": required_actions(run.reach("deferred"))[0]["options"]}
        airflow.api(
            "PATCH", f"dags/asking/dagRuns/{run.id}/taskInstances/run/-1/hitlDetails", reply
        )

        inbox = visitor.open_inbox()
        form = inbox.locator("form", has_text="asking · 20 open")
        form.get_by_label("Choose all").check()
        form.get_by_label("value").fill("5")
        visitor.photograph("inbox")
        form.get_by_role("button", name="Submit").click()
        expect(inbox.get_by_role("status")).to_have_text("Answered 20 questions.")
        visitor.follow(inbox.get_by_role("link", name="Assigned to me"))
        expect(inbox.get_by_text("No question is open.")).to_be_visible()
        visitor.photograph("inbox-empty")

    assert (run.succeed().output(), run.repeats()) == ({"seen": [100] + [5] * 20}, 0)
    assert (required_actions(run), "could not be closed" in run.log()) == ([], False)
    logs = [airflow.home / "triggerer.log", *airflow.home.glob("logs/dag_id=asking/**/*.log")]
    assert [log for log in logs if "XCom not found" in log.read_text()] == []


def test_answers_that_come_while_tasks_run_or_just_as_they_defer_need_no_retry(airflow):
    busy, dice = Run(airflow, "busy", count=200, delay=0.1), random.Random(1)
    immediate, unanswered = Run(airflow, "immediate"), set(range(12))
    states, answered = set(), []

    def answer_what_has_appeared():
        for index in {call["index"] for call in immediate.calls(step="before")} & unanswered:
            if asked := immediate.get("/interrupts", index=index).json().get("interrupts"):
                immediate.answer(asked, index=index).raise_for_status()
                unanswered.remove(index)
        asked, state = busy.get("/interrupts").json().get("interrupts"), busy.ti()["state"]
        if asked and (len(answered) < 140 or "deferred" in {state, *states}):
            batch = dice.sample(asked, min(len(asked), 20))
            busy.answer(batch, lambda q: q["payload"]["value"] * 10).raise_for_status()
            answered.extend(batch)
            states.add(state)
        return not unanswered and len(answered) == 200

    wait_for(answer_what_has_appeared, "all questions", 240)
    assert {ti["try_number"] for ti in immediate.succeed(240).instances()} == {1}
    assert busy.succeed().output() == {"seen": list(range(0, 2000, 10))}
    assert ({"running", "deferred"} <= states, busy.repeats()) == (True, 0)


@pytest.mark.basic
def test_sensors_resume_in_every_mode_and_keep_waiting_while_their_source_runs_again(airflow):
    mapped, modes = Run(airflow, "sensing_shifted"), Run(airflow, "sensing")
    poking = Run(airflow, "sensing_poking", count=1)
    modes.reach("deferred", "task_state_resume").reach("up_for_reschedule", "xcom_resume")
    (modes.folder / "answer").touch()
    mapped.reach("deferred", "resume", 0).reach("deferred", "resume", 1).clear(["run", 0])

    poking.reach("running", "resume").order(delay=5)
    poking.clear("run").reach("running").reach("success").order(delay=0)
    poking.answer(poking.questions(task="resume"), task="resume").raise_for_status()
    assert poking.succeed().output("resume") == {"seen": [0]}
    assert poking.ti("resume")["try_number"] == 1
    assert "is to run again, so this waits for it" in poking.log("resume")

    mapped.until(lambda: "is to run again" in mapped.log("resume"), "a poke")
    (mapped.folder / "answer").touch()
    after = [(call["index"], call["value"]) for call in mapped.succeed().calls(step="after")]
    assert sorted(after) == [(0, 10), (1, 11)]

    for store in ("task_state", "xcom", "file", "own"):
        assert modes.succeed().output(store, "wf_run")["status"] == "interrupted"
        assert modes.output(f"{store}_resume") == {"seen": ["first", "second"]}
    assert (len(modes.calls()), modes.repeats()) == (8, 0)
