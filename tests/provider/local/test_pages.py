import csv
import io
import json
import re

import httpx
import pytest
from playwright.sync_api import expect

from tests.support.browsing import Visitor
from tests.support.live import Run
from wf_core.errors import StoreError
from wf_core.runtime.invocation import stores_in
from wf_core.storage.stores import FolderStore


def test_a_failed_item_is_found_read_and_retried(airflow, browser):
    with Visitor(browser, airflow) as visitor:
        run = Run(airflow, "collecting", count=3000, delay=0.06, refuse=[41, 977, 2500])
        tab = visitor.open_tab(run)
        expect(tab.locator("header .badge")).to_have_text("running")
        expect(tab.locator(".figures")).to_contain_text("left")
        visitor.photograph("running")
        expect(tab.locator("header .badge")).to_have_text("completed", timeout=90_000)
        expect(tab.locator(".figures")).to_contain_text("3,000 of 3,000")
        run.succeed()

        tab.get_by_role("link", name=re.compile("^Failures")).click()
        expect(tab.get_by_role("row", name="3 work ValueError: refused")).to_be_visible()
        visitor.photograph("failures")
        tab.get_by_role("link", name="root:each:977").press("Enter")
        expect(tab.locator("pre.error")).to_have_text("ValueError: refused 977")
        visitor.photograph("item")

        tab.get_by_role("link", name=re.compile("^Items")).click()
        expect(tab.locator("tbody tr")).to_have_count(50)
        visitor.photograph("items")
        tab.locator("a.step", has_text="each").click()
        expect(tab.locator("details.entry")).to_have_count(50)
        visitor.photograph("trace")

        run.order(refuse=[])
        tab.get_by_role("link", name=re.compile("^Failures")).click()
        tab.get_by_role("button", name="Retry failed items").click()
        tab.get_by_role("button", name="Confirm").click()
        expect(tab.get_by_role("status")).to_contain_text("will be tried again: 3 in all")
        assert run.succeed().output() == {"seen": list(range(3000)), "errors": []}
        assert run.repeats() == 3


def test_one_question_is_answered_on_the_tab_and_twenty_at_once_in_the_inbox(airflow, browser):
    run = Run(airflow, "asking", count=21).reach("deferred")
    with Visitor(browser, airflow, "editor") as visitor:
        tab = visitor.open_tab(run)
        expect(tab.locator("header .badge")).to_have_text("waiting")
        visitor.photograph("waiting")
        tab.get_by_label("Choose root:each:0", exact=True).check()
        tab.get_by_label("value").fill("100")
        tab.get_by_role("button", name="Submit").click()
        expect(tab.get_by_role("status")).to_have_text("Answered 1 question.")

        inbox = visitor.open_inbox()
        form = inbox.locator("form", has_text="asking · 20 open")
        form.get_by_label("Choose all").check()
        form.get_by_label("value").fill("5")
        visitor.photograph("inbox")
        form.get_by_role("button", name="Submit").click()
        expect(inbox.get_by_role("status")).to_have_text("Answered 20 questions.")
        inbox.get_by_role("link", name="Assigned to me").click()
        expect(inbox.get_by_text("No question is open.")).to_be_visible()
        visitor.photograph("inbox-empty")
    assert run.succeed().output() == {"seen": [100] + [5] * 20}


def test_items_stay_text_on_pages_and_in_exports(airflow, browser):
    hostile = ["<script>alert(1)</script>", '"><img src=x onerror=alert(2)>', "{{ ds }}", "=1+1"]
    run = Run(airflow, "keyed", items=hostile, refuse=hostile)
    assert run.wait() == "failed"
    with Visitor(browser, airflow) as visitor:
        tab = visitor.open_tab(run)
        expect(tab.locator("header .badge")).to_have_text("failed")
        for text in hostile:
            expect(tab.locator("td code").get_by_text(text, exact=True)).to_be_visible()
        visitor.photograph("failed")
        tab.get_by_role("searchbox").fill(hostile[1])
        tab.get_by_role("searchbox").press("Enter")
        expect(tab.locator("td code")).to_have_text([hostile[1]])
        tab.locator("td a[href*='view=item']").click()
        expect(tab.locator("pre.error").last).to_contain_text(hostile[1])

    rows = list(
        csv.reader(io.StringIO(run.get("/export", format="csv").content.decode("utf-8-sig")))
    )
    assert "'=1+1" in {cell for row in rows for cell in row}
    assert [cell for row in rows for cell in row if cell.startswith("=")] == []
    lines = run.get("/export", status="failed", node_id="=1+1").text.splitlines()
    assert sorted(json.loads(line)["resolved_input"]["value"] for line in lines) == sorted(hostile)


def test_the_tab_says_plainly_what_it_cannot_show_and_the_extra_link_leads_to_it(airflow, browser):
    run = Run(airflow, "untrusted").succeed()
    with Visitor(browser, airflow, "viewer") as visitor:
        expect(visitor.open_tab(run, "ordinary").locator("main")).to_have_text(
            "This task runs no workflow, or it has not started yet."
        )
        visitor.photograph("empty")
        links = airflow.api("GET", f"dags/untrusted/dagRuns/{run.id}/taskInstances/run/links")
        visitor.page.goto(links["extra_links"]["Workflow"])
        expect(visitor.frame.locator(".figures")).to_contain_text("3 of 3")
        expect(visitor.frame.locator("#details")).to_contain_text("trusted_stores")
        expect(visitor.frame.get_by_role("button", name="Start over")).to_have_count(0)


def test_the_extra_link_of_a_running_task_is_right_under_any_xcom_backend(airflow):
    run = Run(airflow, "backed", count=1, delay=5)
    run.process(after=1)
    links = airflow.api("GET", f"dags/backed/dagRuns/{run.id}/taskInstances/run/links")
    assert links["extra_links"]["Workflow"].startswith(f"{airflow.url}/dags/backed/")


def test_a_mapped_sensor_has_a_tab_of_its_own(airflow, browser):
    run = Run(airflow, "sensing_mapped").succeed()
    with Visitor(browser, airflow) as visitor:
        expect(visitor.open_tab(run, "resume", 2).locator("td code")).to_have_text(["3"])


def test_a_login_cookie_alone_lets_no_other_site_write(airflow):
    run = Run(airflow, "plain").succeed()
    token = airflow.client().headers["Authorization"].removeprefix("Bearer ")
    url = f"{airflow.url}/wf/api{run.path()}/retry-failed"
    with httpx.Client(cookies={"_token": token}, trust_env=False) as client:
        statuses = [
            client.post(url, content="{}", headers=headers).status_code
            for headers in (
                {"Content-Type": "text/plain"},
                {"Content-Type": "application/json", "Origin": "http://elsewhere.example"},
                {"Content-Type": "application/json", "Sec-Fetch-Site": "same-site"},
                {"Content-Type": "application/json", "Sec-Fetch-Site": "same-origin"},
            )
        ]
    assert statuses == [403, 403, 403, 409]


def test_the_trace_is_paged_without_gaps_or_repeats(airflow):
    run, entries, cursor = Run(airflow, "plain", count=250).succeed(), [], ""
    while cursor is not None:
        page = run.get("/trace", node_id="work", limit=100, cursor=cursor).json()
        entries, cursor = entries + page["entries"], page["next_cursor"]
    assert sorted(entry["output"]["value"] for entry in entries) == list(range(250))
    assert 'Did you mean "failed"' in run.get("/trace", status="faild").json()["detail"]


def test_secrets_are_masked_wherever_people_look_but_reach_the_resumed_run(airflow):
    secrets = ("hunter2-of-the-vault", "sk-in-a-field", "sk-in-an-error")
    vault = {"connection_id": "vault", "conn_type": "http", "password": secrets[0]}
    airflow.api("POST", "connections", vault)
    run = Run(airflow, "secrets").succeed()

    seen = [run.log(), *(run.get(route).text for route in ("", "/trace", "/items", "/export"))]
    seen += [run.get("/items", status="failed").text, run.get("/export", format="csv").text]
    seen += [airflow.client().get(f"/wf{run.path()}?view={v}").text for v in ("failures", "trace")]
    assert [secret for secret in secrets if any(secret in text for text in seen)] == []
    assert "db://user:***@host" in seen[2]
    assert all(secret in (airflow.home / "verified").read_text() for secret in secrets[:2])

    (folder,) = airflow.home.glob("runs/dag_id=secrets/*/*/*")
    stored = stores_in(FolderStore(folder)).open()
    with pytest.raises(StoreError, match="encrypted journal"):
        list(stored.journal({}))
