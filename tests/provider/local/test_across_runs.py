"""The ledger against a service's own bill, and the Compare and Costs pages in a real browser."""

import json
import os
import signal
import threading
from collections import Counter

import pytest
from playwright.sync_api import expect

from dev.private_airflow import wait_for
from tests.support.browsing import Visitor
from tests.support.http import http_server
from tests.support.live import Run


class Shop:
    """It bills each request, and kills the task that sends the 100th."""

    def __init__(self):
        self.bills, self._lock = [], threading.Lock()

    def respond(self, _headers, body):
        with self._lock:
            self.bills.append((body["key"], price := (1 + body["number"] % 7) / 64))
            if len(self.bills) == 100:
                os.kill(body["pid"], signal.SIGKILL)
        return 200, {}, {"price": price, "tokens": int(price * 640)}


def test_the_ledger_equals_the_bill_of_a_week(airflow):
    shop = Shop()

    def runs_of_week():
        runs = airflow.api("GET", "dags/billed/dagRuns")["dag_runs"]
        has_ended = len(runs) == 7 and all(each["state"] == "success" for each in runs)
        return has_ended and [each["dag_run_id"] for each in runs]

    with http_server(shop.respond) as port:
        airflow.api("POST", "variables", {"key": "billing_port", "value": str(port)})
        airflow.wait_for_dag("billed")
        days = {"from_date": "2026-01-01T00:00:00Z", "to_date": "2026-01-07T00:00:00Z"}
        airflow.api("POST", "backfills", {"dag_id": "billed", "max_active_runs": 2, **days})
        week = wait_for(runs_of_week, "the backfill", 300)
        clear = {"dry_run": False, "only_failed": False, "dag_run_id": week[0]}
        airflow.api("POST", "dags/billed/clearTaskInstances", clear)
        airflow.cli("wf", "start-over", "billed", week[1], "run")
        sampled, sharded = Run(airflow, "billed_sample"), Run(airflow, "billed_shards")
        sampled.succeed().post("/run-all").raise_for_status()
        wait_for(runs_of_week, "the two that run again", 180)
        sampled.reach("success")
        sharded.succeed()

    assert "Removed billed.run of" in airflow.cli("wf", "clean").stdout
    assert (
        airflow.client().get(f"/wf/api/dags/billed/dagRuns/{week[2]}/tasks/run").status_code == 404
    )
    rows = json.loads(airflow.cli("wf", "costs", "--json").stdout)["rows"]
    cost, tokens = (
        sum(row[name] for row in rows if "billed" in row["dag"]) for name in ("cost", "tokens")
    )
    bill, once = sum(price for _, price in shop.bills), sum(dict(shop.bills).values())
    # Only the kill repeats a request under the same key.
    repeats = Counter(shop.bills) - Counter(set(shop.bills))
    print(f"bill {bill}, ledger {cost}, {repeats.total()} repeats, which cost {bill - once}")
    assert (len(set(shop.bills)), tokens) == (11 * 40, cost * 640)
    assert once <= cost <= bill


@pytest.fixture(scope="module")
def nights(airflow):
    def night(changed, **more):
        customers = {f"C-{n}": f"{'glad' if n % 3 else 'sad'} about order {n}" for n in range(24)}
        given = {name: text for name, text in (customers | changed).items() if text}
        run = Run(airflow, "rated_in_browser", {"customers": given}, asks=True)
        asked = run.questions(len([text for text in given.values() if "bad" not in text]))
        answers = [
            {
                "interrupt_id": q["id"],
                "outcome": "submitted",
                "payload": more.get(q["payload"]["id"][2:], {}),
            }
            for q in asked
        ]
        run.post("/answers", {"answers": answers}).raise_for_status()
        return run.succeed()

    first = night({"C-5": "bad input"}, **{"1": {"mood": "angry"}, "2": {"mood": "sad"}})
    changed = {"C-1": "angry about order 1", "C-4": "sad <b>now</b>", "C-7": "bad", "C-8": ""}
    return first, night(changed | {"C-30": "glad to be new"})


def test_a_person_sees_what_has_changed(airflow, browser, nights):
    with Visitor(browser, airflow, "viewer") as visitor:
        tab = visitor.open_tab(nights[1])
        visitor.follow(tab.get_by_role("link", name="Compare"))
        expect(tab.locator("#against")).to_have_value(nights[0].id)
        expect(tab.locator("#groups")).to_have_text(
            "Changed 3 New 1 Gone 1 Newly failed 1 Fixed 1 Same 18"
        )
        expect(tab.locator("#draft-scores")).to_contain_text("mood")
        expect(tab.locator(".sides-of-items")).to_contain_text("sad <b>now</b>")
        tab.locator("#views").evaluate("each => each.scrollIntoView()")
        visitor.examine("compare")
        with visitor.page.expect_download() as download:
            tab.get_by_role("link", name="Export as CSV").click()
        assert len(download.value.path().read_text().splitlines()) == 1 + 25
        visitor.follow(tab.get_by_role("link", name="Gone"))
        visitor.follow(tab.get_by_role("link", name="C-8"))
        expect(tab.locator("#details")).to_contain_text("glad about order 8")


def test_large_runs_are_compared_beside_the_api_server(airflow, browser):
    later = [Run(airflow, "many_items", {"count": count}).succeed() for count in (9000, 9001)][1]
    with Visitor(browser, airflow) as visitor:
        tab = visitor.open_tab(later)
        visitor.follow(tab.get_by_role("link", name="Compare"))
        assert (later.get().status_code, later.get("/compare").status_code) == (200, 202)
        expect(tab.locator("[data-pending]")).to_be_visible()
        expect(tab.locator("#groups")).to_contain_text("New 1", timeout=90_000)


def test_a_person_sees_what_it_has_cost(airflow, browser, nights):
    with Visitor(browser, airflow, "viewer") as visitor:
        visitor.page.locator("a[href$='/plugin/costs']").click()
        page = visitor.frame
        expect(page.locator("svg.days")).to_be_visible()
        visitor.examine("costs")
        visitor.follow(page.get_by_role("link", name="rated_in_browser"))
        expect(page.locator("#cost")).to_have_text("7.25")
        visitor.follow(page.get_by_role("link", name="By handler"))
        expect(page.locator("#costs tbody td")).to_have_text(
            ["rate", "7.25", "2,900", "29", "19", "4.75"]
        )
        with visitor.page.expect_download() as download:
            page.get_by_role("link", name="Export as CSV").click()
        assert ",rated_in_browser,run,rate," in download.value.path().read_text()
        page.get_by_label("From", exact=True).fill("2020-01-01")
        page.get_by_label("to", exact=True).fill("2020-01-31")
        visitor.follow(page.get_by_role("button", name="Show"))
        expect(page.locator(".empty")).to_contain_text("in this period")


def test_a_customer_is_forgotten_from_the_command_line_while_the_task_waits(airflow):
    customers = {"okapi-1": "sad okapi", "other-1": "glad other"}
    run = Run(airflow, "rated_in_file", {"customers": customers}, asks=True).reach("deferred")
    (other,) = (q for q in run.questions(2) if "other" in q["frame_id"])
    run.command("answer", "--id", other["id"])
    run.until(lambda: run.get().json()["items_done"], "the answer")
    run.reach("deferred")
    assert (
        "forgotten in 1 run"
        in airflow.cli("wf", "forget", "okapi-1", "--dag", run.dag_id, "--yes").stdout
    )
    assert run.succeed().output() == {"value": ["It says: glad other"]}
    assert ("okapi" in run.get("/export").text, len(run.calls())) == (False, 2)
