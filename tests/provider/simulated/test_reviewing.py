"""What the routes say to reviewers, and what the tab says of a run."""

import csv
import io
import json
import re
import time

import pytest

from dev.private_airflow import wait_for
from tests.support.simulated import Run
from wf_airflow.server import claims


@pytest.fixture(scope="module", autouse=True)
def _dags(airflow):
    airflow.parse("reviewing", "failing", "pooling", "running", "showing")


def answers_to(questions, outcome="accept", **payload):
    given = [{"interrupt_id": q["id"], "outcome": outcome, "payload": payload} for q in questions]
    return {"answers": given}


def save(run, body, user="admin"):
    reply = run.airflow.client(user).post(f"/wf/pages{run.path()}/answers", json=body)
    return reply.raise_for_status().json()["verdicts"]


def tab_of(run, task="run", index=-1, **query):
    page = run.airflow.client().get(f"/wf{run.path(task)}", params={"map_index": index, **query})
    return page.text


def status_on(page):
    return re.search(r'<header.*?class="badge (\w+)"', page, re.DOTALL)[1]


def test_an_answer_after_the_deadline_names_it_whether_or_not_the_task_has_woken(airflow):
    run = Run(airflow, "labelling_now", count=2)
    asked = run.reach("deferred").questions(2)
    deadline = asked[0]["deadline"][:19].replace("T", " ")
    began = time.time()
    wait_for(lambda: time.time() > began + 2, "the deadline")

    replies = [run.post("/answers", answers_to(asked[:1]))]
    assert "No question is open" in tab_of(run, view="questions")
    assert run.succeed().output() == {"value": [["reject", "billing", "deadline"]] * 2}
    replies.append(run.post("/answers", answers_to(asked[:1])))

    for reply in replies:
        assert reply.status_code == 409
        assert f"its deadline passed at {deadline} UTC" in reply.json()["detail"]
    assert "Drafts changed" not in tab_of(run)


def test_the_route_stays_all_or_none_and_the_page_saves_what_it_can(airflow):
    run = Run(airflow, "labelling", count=4)
    asked = run.reach("deferred").questions(4)
    run.post("/answers", answers_to(asked[:1]), user="editor").raise_for_status()
    run.post("/answers", answers_to(asked[1:2], "reject"), user="editor").raise_for_status()
    run.until(lambda: run.get().json()["items_done"] == 2, "the answers to be taken")

    assert run.post("/answers", answers_to(asked)).status_code == 409
    assert (
        run.post("/answers", answers_to(asked[:1])).json()["answers"][0]["answered_by"] == "editor"
    )
    verdicts = save(run, answers_to(asked[:3]))
    assert [each["result"] for each in verdicts] == ["same", "closed", "saved"]
    assert save(run, answers_to(asked[2:3]))[0]["result"] == "saved"
    (refused,) = save(run, answers_to(asked[3:], score="many"))
    assert refused["faults"] == [{"path": ["score"], "message": "Enter a whole number."}]
    assert [each["id"] for each in run.questions()] == [asked[3]["id"]]
    assert (
        run.airflow.client("viewer").post(f"/wf/pages{run.path()}/answers", json={}).status_code
        == 403
    )


def test_answers_are_exported_with_their_drafts_even_before_the_task_has_taken_them(airflow):
    run = Run(airflow, "labelling", count=3)
    asked = run.reach("deferred").questions(3)
    run.post("/answers", answers_to(asked[:1], topic="=sales"), user="editor").raise_for_status()
    before = run.get("/answers").text
    run.post("/answers", answers_to(asked[1:], topic="billing")).raise_for_status()
    run.succeed()

    first = json.loads(run.get("/answers").text.splitlines()[0])
    assert first == json.loads(before)
    assert (first["draft"], first["answer"], first["changed"], first["answered_by"]) == (
        {"topic": "billing", "score": 5},
        {"topic": "=sales", "score": 5},
        ["topic"],
        "editor",
    )
    rows = list(csv.DictReader(io.StringIO(run.get("/answers", format="csv").text)))
    assert [row["changed"] for row in rows] == ['["topic"]', "[]", "[]"]
    assert "33% <small>1 of 3" in tab_of(run)


def test_an_exported_answer_is_whole_and_masked_before_and_after_the_task_takes_it(airflow):
    run = Run(airflow, "ticketing", count=1, length=300_000)
    given = answers_to(run.reach("deferred").questions(), "submitted", api_key="typed-key")
    run.post("/answers", given).raise_for_status()
    for exported in (run.get("/answers").json(), run.succeed().get("/answers").json()):
        assert (exported["answer"]["api_key"], len(exported["answer"]["reply"])) == ("***", 300_000)


def test_the_questions_come_in_pages_whose_cursor_outlasts_answers(airflow):
    run = Run(airflow, "labelling", count=150)
    everything = run.reach("deferred").questions(150)
    first = run.get("/interrupts", limit=70).json()
    run.post("/answers", answers_to(everything[:5])).raise_for_status()
    run.until(lambda: run.get().json()["items_done"] == 5, "the answers to be taken")
    rest = run.get("/interrupts", limit=100, cursor=first["next_cursor"]).json()
    assert (first["interrupts"] + rest["interrupts"], rest["next_cursor"]) == (everything, None)


def load(run, reviewer, count=4, user="admin", **has):
    query = {"dag": run.dag_id, "run": run.id}
    body = {"reviewer": reviewer * 8, "count": count, **has}
    reply = run.airflow.client(user).post("/wf/pages/queue", params=query, json=body).json()
    return [question["id"] for question in reply["questions"]], set(reply["kept"])


def test_reviewers_get_different_questions_and_share_the_last_ones(airflow, monkeypatch):
    run = Run(airflow, "labelling", count=6)
    ids = [question["id"] for question in run.reach("deferred").questions(6)]
    assert (load(run, "a")[0], load(run, "b")[0]) == (ids[:4], ids[4:])
    load(run, "a", 0, opens=ids[0], loaded=ids[:4])
    load(run, "b", 0, opens=ids[4], loaded=ids[4:])
    assert load(run, "c")[0] == [ids[5], ids[3]]
    assert load(run, "a", 0, in_use=ids[:1], loaded=ids[1:4])[1] == set(ids[:3])

    load(run, "a", 0)
    assert load(run, "d", skipped=ids[:1])[0] == ids[1:3]
    monkeypatch.setattr(claims, "CLAIM_SECONDS", -1)
    load(run, "d", 0, loaded=ids[1:3])
    assert load(run, "e")[0] == ids[:3]


def test_the_queue_has_only_what_its_reviewer_may_answer(airflow):
    run = Run(airflow, "labelling", count=4, assignees=[[], ["editor"]])
    ids = [question["id"] for question in run.reach("deferred").questions(4)]
    assert load(run, "v", user="viewer")[0] == []
    assert (load(run, "a")[0], load(run, "e", user="editor")[0]) == (ids[::2], ids[1::2])


def test_a_search_does_not_find_the_times_that_nobody_sees(airflow):
    key = int(str(time.time())[:4])
    run = Run(airflow, "looping_twice", items=[key, 5, 6]).succeed()
    items = run.get("/items", q=key).json()["items"]
    assert [(item["item"], item["result"]) for item in items] == [(key, 2 * key)]
    assert {entry["frame_id"] for entry in run.get("/trace", q=key).json()["entries"]} == {
        "root",
        "root:double:0",
    }
    assert run.get().json()["loops"] == {
        name: {"items": 3, "done": 3} for name in ("double", "describe")
    }


def test_an_item_of_a_document_shows_its_last_output(airflow):
    run = Run(airflow, "collecting", count=3, refuse=[1]).succeed()
    results = [item["result"] for item in run.get("/items").json()["items"]]
    assert results == [{"value": 0}, None, {"value": 2}]


def test_a_csv_export_that_matches_nothing_has_its_header(airflow):
    run = Run(airflow, "collecting").succeed()
    whole, empty = (run.get("/export", format="csv", q=q).text for q in ("", "no such text"))
    assert empty.splitlines() == whole.splitlines()[:1]


def test_an_action_shows_at_once(airflow):
    run = Run(airflow, "collecting", refuse=[1]).succeed()
    run.post("/retry-failed").raise_for_status()
    page = tab_of(run)
    assert (status_on(page), "The next try retries the failed items" in page) == ("queued", True)
    assert status_on(tab_of(run.succeed())) == "completed"


def test_the_tab_of_a_sensors_source_says_how_the_run_stands(airflow):
    run = Run(airflow, "labelling_by_sensor")
    asked = run.reach("success").questions()
    assert status_on(tab_of(run)) == "waiting"
    run.post("/answers", answers_to(asked)).raise_for_status()
    page = tab_of(run.succeed())
    assert (status_on(page), '/tasks/resume">resume</a>' in page) == ("completed", True)


def test_the_tab_of_a_shard_says_how_the_run_stands(airflow):
    run = Run(airflow, "sharded_asking", count=1)
    asked = run.questions(task="big.shard", index=1)
    page = tab_of(run.reach("success", "big.shard", 0), "big.shard", 0)
    assert (status_on(page), "big.merge</a>, which has not" in page) == ("waiting", True)
    run.answer(asked, task="big.shard", index=1).raise_for_status()
    page = tab_of(run.succeed(), "big.shard", 0)
    assert (status_on(page), "where 1 of 1 items are done" in page) == ("completed", True)
