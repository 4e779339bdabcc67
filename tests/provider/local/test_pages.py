"""The Workflow tab, in a real browser inside Airflow's UI."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.support.browsing import Visitor
from tests.support.live import Run


@pytest.mark.basic
def test_a_failed_item_is_found_read_and_retried(airflow, browser):
    with Visitor(browser, airflow) as visitor:
        orders = {"refuse": [41, 977, 2500], "suspend": [{"try": 1, "after": 2000}]}
        run = Run(airflow, "collecting", count=3000, delay=0.05, **orders)
        tab = visitor.open_tab(run)
        process = run.suspended()
        expect(tab.locator("header .badge")).to_have_text("running")
        expect(tab.locator(".figures")).to_contain_text("left")
        visitor.photograph("running")
        process.resume()
        expect(tab.locator("header .badge")).to_have_text("completed", timeout=90_000)
        expect(tab.locator(".figures")).to_contain_text("3,000 of 3,000")
        run.succeed()

        visitor.follow(tab.get_by_role("link", name=re.compile("^Failures")))
        expect(tab.get_by_role("row", name="3 work ValueError: refused")).to_be_visible()
        visitor.examine("failures")
        tab.get_by_role("link", name="each › 977").press("Enter")
        expect(tab.locator("pre.error")).to_have_text("ValueError: refused 977")
        visitor.examine("item")

        visitor.follow(tab.get_by_role("link", name=re.compile("^Items")))
        expect(tab.locator("#details tbody tr")).to_have_count(50)
        visitor.examine("items")
        visitor.follow(tab.locator("a.step", has_text="each"))
        expect(tab.locator("details.entry")).to_have_count(50)
        visitor.examine("trace")

        run.order(refuse=[])
        visitor.follow(tab.get_by_role("link", name=re.compile("^Failures")))
        tab.get_by_role("button", name="Retry failed items").click()
        tab.get_by_role("button", name="Confirm").click()
        expect(tab.get_by_role("status")).to_contain_text("will be tried again: 3 in all")
        assert tab.locator("header .badge").inner_text() in ("queued", "running")
        assert run.succeed().output() == {"seen": list(range(3000)), "errors": []}
        assert run.repeats() == 3


def test_a_list_moves_with_the_summary_and_keeps_what_is_ticked(airflow, browser):
    with Visitor(browser, airflow) as visitor:
        run = Run(airflow, "collecting", count=80, delay=5)
        tab = visitor.open_tab(run)
        tab.get_by_label("Choose each › 3", exact=True).check()
        expect(tab.locator("tbody .completed").nth(15)).to_be_attached()
        expect(tab.locator("header .badge")).to_have_text("running")
        expect(tab.locator("tbody .completed")).to_have_count(50)
        expect(tab.get_by_label("Choose each › 3", exact=True)).to_be_checked()


def test_each_loop_has_its_count_and_an_item_shows_all_that_it_returned(airflow, browser):
    run = Run(airflow, "looping_twice", count=100, length=30_000).succeed()
    refused = Run(airflow, "looping_twice", items=["seven"])
    with Visitor(browser, airflow) as visitor:
        tab = visitor.open_tab(run)
        expect(tab.locator(".figures .wide")).to_have_text(
            ["Items of double 100 of 100", "Items of describe 100 of 100"], use_inner_text=True
        )
        expect(tab.locator("tbody tr", has_text="double › 21").locator("samp")).to_have_text("42")
        visitor.follow(tab.get_by_role("link", name="Items of describe"))
        visitor.follow(tab.get_by_role("link", name="describe › 7", exact=True))
        with visitor.page.expect_download() as download:
            tab.locator("#result").get_by_role("link", name="Download all of it").click()
        assert json.loads(download.value.path().read_text()) == {
            "value": {"text": "x" * 30_000 + " of 14"}
        }
        visitor.photograph("result")

        assert refused.wait() == "failed"
        expect(visitor.open_tab(refused).locator("pre.error")).to_contain_text("input.items")


HOSTILE = ["<script>alert(1)</script>", '"><img src=x onerror=alert(2)>', "{{ ds }}", "=1+1"]


def test_the_tab_shows_text_as_text_hides_secrets_and_says_what_it_cannot_show(airflow, browser):
    password = "hunter2-of-billing"
    billing = {"connection_id": "billing", "conn_type": "http", "password": password}
    airflow.api("POST", "connections", billing)
    backed = Run(airflow, "backed", count=1, delay=5)
    backed.process(after=1)
    assert link_of(backed).startswith(f"{airflow.url}/dags/backed/")
    keyed = Run(airflow, "keyed", items=HOSTILE, refuse=HOSTILE)
    causes, untrusted = Run(airflow, "causes", count=40), Run(airflow, "untrusted")
    sensing = Run(airflow, "sensing_mapped")

    with Visitor(browser, airflow, "viewer") as visitor:
        assert keyed.wait() == "failed"
        tab = visitor.open_tab(keyed)
        expect(tab.locator("header .badge")).to_have_text("failed")
        for text in HOSTILE:
            expect(tab.locator("td code").get_by_text(text, exact=True)).to_be_visible()
        visitor.photograph("failed")
        tab.get_by_role("searchbox").fill(HOSTILE[1])
        tab.get_by_role("searchbox").press("Enter")
        expect(tab.locator("td code")).to_have_text([HOSTILE[1]])
        visitor.follow(tab.locator("td a[href*='view=item']"))
        expect(tab.locator("pre.error").last).to_contain_text(HOSTILE[1])

        tab = visitor.open_tab(causes.succeed())
        visitor.follow(tab.get_by_role("link", name=re.compile("^Failures")))
        cause = tab.get_by_role("row", name="39 work KeyError")
        cause.get_by_text("Traceback", exact=True).click()
        expect(cause.locator("pre")).to_contain_text(
            re.compile(r'failing.py", line \d+, in charge')
        )
        visitor.photograph("traceback")
        assert password not in tab.locator("main").inner_html() + causes.log()

        expect(visitor.open_tab(sensing.succeed(), "resume", 2).locator("td code")).to_have_text(
            ["3"]
        )
        expect(visitor.open_tab(untrusted.succeed(), "ordinary").locator("main")).to_have_text(
            "This task runs no workflow, or it has not started yet."
        )
        visitor.examine("empty")
        visitor.page.goto(link_of(untrusted))
        expect(visitor.frame.locator(".figures")).to_contain_text("3 of 3")
        expect(visitor.frame.locator("#details")).to_contain_text("trusted_stores")
        expect(visitor.frame.get_by_role("button", name="Start over")).to_have_count(0)


def link_of(run):
    path = f"dags/{run.dag_id}/dagRuns/{run.id}/taskInstances/run/links"
    return run.airflow.api("GET", path)["extra_links"]["Workflow"]


# The contrast between the link's background and each colour of its icon.
CONTRASTS = """async (link) => {
    const svg = await (await fetch(link.querySelector("img").src)).text();
    const canvas = new OffscreenCanvas(1, 1).getContext("2d");
    const light = (colour) => {
        canvas.fillStyle = colour;
        canvas.fillRect(0, 0, 1, 1);
        const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map((c) => (c / 255) ** 2.2);
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
    };
    const behind = light(getComputedStyle(link).backgroundColor);
    return svg.match(/#\\w+/g).map(light).map((own) => Math.max(own / behind, behind / own));
}"""


def test_the_pages_fit_into_airflows_own(airflow, browser):
    early = Run(airflow, "auditing_nowhere")
    orders = {"count": 281, "broken": [7], "refuse": [9, 11], "steps": 1, "into": "audit"}
    audited, chatted = Run(airflow, "auditing", **orders), Run(airflow, "chatting", count=1)
    with Visitor(browser, airflow) as visitor:
        visitor.open_inbox()
        link = visitor.page.locator("a[href$='/plugin/questions']")
        for theme in ("dark", "light"):
            visitor.page.emulate_media(color_scheme=theme)
            visitor.page.wait_for_timeout(400)
            assert max(link.evaluate(CONTRASTS)) > 3

        assert early.wait() == "failed"
        tab = visitor.open_tab(early)
        expect(tab.locator("main")).to_contain_text("has failed before it saved")
        visitor.examine("failed-early")
        tab.get_by_role("link", name="Open its log").click()
        expect(visitor.page.get_by_text("Unsupported filesystem").first).to_be_visible()

        tab = visitor.open_tab(audited.succeed())
        expect(tab.locator(".output")).to_contain_text("audit.jsonl/_failures.jsonl")
        visitor.examine("audit")

        chatted.succeed().order(reply="the second reply")
        chatted.post("/restart-items", {"items": ["0"]}).raise_for_status()
        tab = visitor.open_tab(chatted.succeed())
        visitor.follow(tab.get_by_role("link", name="chat › 0"))
        tab.locator("#earlier > summary").click()
        visitor.examine("restarted")
