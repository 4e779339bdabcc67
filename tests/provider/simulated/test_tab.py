"""The Workflow tab in Chromium: what it says is true, and its buttons do what they say."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.support.pages import Run

pytestmark = pytest.mark.browser


def confirm(page, button, words):
    page.get_by_role("button", name=button).click()
    expect(page.locator("#confirm-text")).to_contain_text(words)
    page.get_by_role("button", name="Confirm").click()
    expect(page.locator("header .badge")).to_have_text("queued")


def values_called(run):
    return [call["value"] for call in run.calls()]


def test_a_start_over_runs_all_items_again_if_the_run_had(airflow, person):
    run = Run(airflow, "sampled_and_capped", count=12, cost=0.1)
    run.wait()
    page = person().open(run.tab)
    page.get_by_role("button", name="Start over").click()
    expect(page.locator("#confirm-text")).to_contain_text("Only the sample runs again.")
    page.get_by_role("button", name="Cancel").click()
    confirm(page, "Run all items", "Run all 12 items?")
    first = run.succeed().output()

    confirm(page, "Start over", "about 2.4")

    assert run.succeed().output() == first == {"value": 66}


@pytest.mark.parametrize("dag_id", ["auditing_capped", "capped_shards"])
def test_a_start_over_keeps_a_raised_cap(airflow, dag_id):
    task = "big.merge" if dag_id == "capped_shards" else "run"
    run = Run(airflow, dag_id, count=9, cost=1)
    assert run.wait() == "failed"
    run.post("/max-cost", {"max_cost": 99}, task).raise_for_status()
    run.succeed().post("/start-over", task=task).raise_for_status()
    assert run.wait() == "success"


@pytest.mark.parametrize("from_source", [False, True])
def test_a_loop_whose_own_code_fails_counts_its_items(airflow, person, from_source):
    run = Run(airflow, "auditing", count=28, broken=[3], from_source=from_source).succeed()
    page = person().open(run.tab)
    expect(page.locator(".step.failed .counts")).to_have_text("27 ok, 1 failed")
    page.locator(".step.failed").click()
    expect(page.locator(".items tbody a")).to_have_text(["audit › pkg:3"])


def test_the_summary_and_its_route_name_the_folder_and_its_failures(airflow, person):
    run = Run(airflow, "auditing", broken=[1], into="named").succeed()
    folder = f"{airflow.home}/out/named.jsonl"
    names = [folder, f"{folder}/_failures.jsonl"]
    expect(person().open(run.tab).locator(".output code")).to_have_text(names)
    assert [list(output.values()) for output in run.get().json()["outputs"]] == [names]


def test_the_tab_of_a_finished_task_follows_a_clear(airflow, person):
    run = Run(airflow, "auditing", cost=1).succeed()
    page = person().open(run.tab)
    run.order(count=5)
    run.clear().succeed()
    expect(page.locator(".figures")).to_contain_text("Cost5")
    expect(page.locator(".items tbody tr")).to_have_count(5)


def test_a_restarted_item_shows_its_new_conversation_and_the_old_one_apart(airflow, person):
    run = Run(airflow, "chatting", count=1).succeed()
    page = person().open(f"{run.tab}?view=item&frame_id=root:chat:0")
    run.order(reply="the second reply")
    confirm(page, "Restart item", "Run this item again")
    run.succeed()

    expect(page.locator("#conversation")).to_contain_text("the second reply")
    expect(page.locator("#conversation")).not_to_contain_text("the first reply")
    expect(page.locator("#conversation > .row")).to_contain_text("100 tokens")
    page.locator("#earlier > summary").click()
    expect(page.locator("#earlier-conversation")).to_contain_text("the first reply")


@pytest.mark.parametrize(
    ("dag_id", "from_source"),
    [("auditing", False), ("auditing", True), ("auditing_strictly", True)],
)
def test_only_the_ticked_failures_are_retried(airflow, person, dag_id, from_source):
    run = Run(airflow, dag_id, count=6, refuse=[1, 2, 3, 4], from_source=from_source)
    run.wait()
    page = person().open(run.tab)
    run.order(refuse=[])

    page.get_by_label("Choose audit › pkg:2").check()
    confirm(page, "Retry failed items", "Retry the 1 ticked of the 4 failed items?")
    run.wait()

    assert values_called(run)[6:] == [2]
    expect(page.locator(".items tbody tr")).to_have_count(3)
    confirm(page, "Retry failed items", "Retry the 3 failed items?")
    assert sorted(values_called(run.succeed())[6:]) == [1, 2, 3, 4]


def test_results_are_exported_and_searched(airflow, person):
    run = Run(airflow, "auditing", count=4).succeed()
    exported = map(json.loads, run.get("/export").text.splitlines())
    results = {e["frame_id"]: e["output"] for e in exported if e["step_type"] == "result"}
    assert results["root:audit:pkg%3A3"] == {"value": "verdict 21"}
    page = person().open(f"{run.tab}?view=items&q=Verdict+21")
    expect(page.locator(".items tbody a")).to_have_text(["audit › pkg:3"])


def test_no_item_is_running_once_max_cost_has_stopped_the_run(airflow, person):
    run = Run(airflow, "auditing_capped", count=20, cost=1)
    assert run.wait() == "failed"
    page = person().open(f"{run.tab}?view=items")
    assert set(page.locator(".items .badge").all_inner_texts()) == {"completed", "stopped"}
    assert run.get("/items", status="running").json()["items"] == []


def test_a_task_that_fails_before_its_first_save_says_so_and_links_to_its_log(airflow, person):
    run = Run(airflow, "auditing_nowhere")
    page = person().open(run.tab)
    assert run.wait() == "failed"
    expect(page.locator("main")).to_contain_text("This task has failed before it saved any run.")
    link = page.get_by_role("link", name="Open its log").evaluate("link => link.pathname")
    assert link == f"/{run.address().ui_path}"


def test_a_long_items_error_is_at_the_top_and_leads_to_its_step(airflow, person):
    run = Run(airflow, "auditing", count=2, steps=60, refuse=[1]).succeed()
    page = person().open(run.tab)
    page.get_by_role("link", name="audit › pkg:1").click()
    expect(page.locator("#item-error")).to_contain_text("ValueError: refused 1")
    page.get_by_role("link", name="Go to that step").click()
    expect(page.locator(".entry pre.error")).to_have_text("ValueError: refused 1")


def test_a_step_whose_failure_was_caught_leads_to_that_failure(airflow, person):
    page = person().open(Run(airflow, "auditing", refuse=[1], catches=True).succeed().tab)
    page.locator(".step.failed").click()
    expect(page.locator(".entry summary")).to_contain_text(["ValueError: refused 1"])


def test_a_live_list_keeps_its_view_when_an_item_fails(airflow, person):
    run = Run(airflow, "auditing", cost=1).succeed()
    page = person().open(run.tab)
    run.order(refuse=[1])
    run.clear().succeed()
    expect(page.locator(".items .badge")).to_have_text(["completed", "failed", "completed"])
    expect(page.locator("#views [aria-current]")).to_contain_text("Items")


def test_on_a_phone_the_causes_keep_their_words_whole(airflow, person):
    run = Run(airflow, "auditing", count=12, refuse=list(range(11))).succeed()
    page = person(viewport={"width": 390, "height": 844}).open(run.tab)
    lines = """cell => {
        const range = document.createRange();
        range.selectNodeContents(cell);
        return range.getClientRects().length;
    }"""
    cells = page.locator("#details table").first.locator("tbody td").all()
    assert [cell.evaluate(lines) for cell in cells[:2]] == [1, 1]


@pytest.mark.parametrize("view", ["questions", "failures", "items", "trace"])
def test_people_are_shown_keys_and_no_frame_ids(airflow, person, view):
    run = Run(airflow, "auditing", broken=[0], doubtful=[1]).reach("deferred")
    shown = person().open(f"{run.tab}?view={view}").inner_text("main")
    assert re.search("audit › pkg:[01]", shown)
    assert "root" not in shown
    assert 'audit › pkg:0 failed at step "audit"' in run.log()
