"""A service that hangs, has a hidden limit and goes down, with a real scheduler and a browser."""

import os
import threading
import time
from collections import Counter

from playwright.sync_api import expect

from dev.hidden_limits import Bucket
from tests.support.browsing import Visitor
from tests.support.http import http_server
from tests.support.live import Run

ITEMS = int(os.environ.get("WF_OUTAGE_ITEMS", 600))
OUTAGE_SECONDS = float(os.environ.get("WF_OUTAGE_SECONDS", 0))


class Service:
    """Item 3 hangs until it is let go. Halfway through, the service goes down until it is fixed."""

    def __init__(self):
        self.served, self.down_since = Counter(), None
        self.let_go, self.is_fixed = threading.Event(), False
        self._limit, self._lock = Bucket(ITEMS / 30), threading.Lock()

    def respond(self, _headers, body):
        if body["number"] == 3:
            self.let_go.wait(50)
        with self._lock:
            is_due = self.served.total() >= ITEMS / 2 and self.served[3]
            if is_due and not self.is_fixed:
                self.down_since = self.down_since or time.monotonic()
                return 503, {}, {}
            if self._limit.take(time.monotonic(), 1):
                return 429, {}, {}
            self.served[body["number"]] += 1
        return 200, {}, {}


def test_an_outage_fails_no_item_and_holds_no_slot_and_the_tab_says_why_a_run_is_slow(
    airflow, browser
):
    service = Service()
    with http_server(service.respond) as port, Visitor(browser, airflow) as visitor:
        run = Run(airflow, "outage", {"count": ITEMS}, url=f"http://127.0.0.1:{port}")
        tab = visitor.open_tab(run.reach("running"))
        expect(tab.locator("#longest-calls")).to_contain_text("fetch of fetch › 3", timeout=30_000)
        expect(tab.locator("#held-back")).to_contain_text("Calls wait for")
        service.let_go.set()
        visitor.photograph("held-back")

        run.until(lambda: service.down_since, "the outage")
        run.reach("deferred")
        assert airflow.api("GET", "pools/small")["occupied_slots"] == 0
        expect(tab.locator(".outage")).to_contain_text("seems to be down", timeout=30_000)
        expect(tab.locator("#cost")).to_contain_text("unknown")
        expect(tab.locator("svg.rate")).to_be_visible()
        visitor.photograph("outage")

        samples = []
        while time.monotonic() < service.down_since + OUTAGE_SECONDS:
            samples.append(airflow.api("GET", "pools/small")["occupied_slots"] > 0)
            time.sleep(1)
        print(f"slots were held in {sum(samples)} of {len(samples)} looks")
        service.is_fixed = True
        assert run.succeed(300).output() == {"count": ITEMS, "failed": 0}

    assert service.served == Counter(range(ITEMS))
    assert run.ti()["try_number"] == 1
    assert "seems to be down" in run.log()
