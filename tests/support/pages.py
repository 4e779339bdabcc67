"""Our pages in a real browser, served by the simulated Airflow. A test may hold replies back."""

from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

from playwright.sync_api import expect

from dev.private_airflow import free_port
from tests.support import simulated

expect.set_options(timeout=30_000)

ORIGIN = f"http://127.0.0.1:{free_port()}"


class Run(simulated.Run):
    """Playwright keeps an event loop on the test's thread, so tasks run on another."""

    def until(self, condition, what):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(super().until, condition, what).result()

    def give(self, questions, outcome="accept", payload=None, user="editor"):
        given = {"outcome": outcome, "payload": payload or {}}
        answers = [{"interrupt_id": question["id"], **given} for question in questions]
        self.post("/answers", {"answers": answers}, user=user).raise_for_status()

    @property
    def tab(self):
        return self.path()

    @property
    def filter(self):
        return f"dag={self.dag_id}&run={self.id.replace('+', '%2B')}"


class Person:
    """One browser tab. While `is_slow`, the server acts at once, and its replies wait."""

    def __init__(self, browser, airflow, user="admin", **options):
        self.errors, self.is_slow, self.held = [], False, []
        self._client = airflow.client(user)
        self.page = browser.new_context(**options).new_page()
        self.page.on("pageerror", lambda error: self.errors.append(error.stack))
        self.page.context.route("**/*", self._serve)

    def _serve(self, route):
        request, url = route.request, urlsplit(route.request.url)
        assert request.url.startswith(ORIGIN)
        reply = self._client.request(
            request.method,
            f"{url.path}?{url.query}",
            content=request.post_data_buffer,
            headers={"Content-Type": "application/json"},
        )
        self.held.append((route, reply))
        if not self.is_slow or request.method == "GET":
            self.let_through(-1)

    def let_through(self, position=0):
        route, reply = self.held.pop(position)
        route.fulfill(status=reply.status_code, headers=dict(reply.headers), body=reply.content)

    def catch_up(self):
        self.is_slow = False
        while self.held:
            self.let_through()

    def open(self, path):
        self.page.goto(f"{ORIGIN}/wf{path}")
        return self.page

    def open_queue(self, run, query=""):
        page = self.open(f"/queue?{run.filter}{query}")
        expect(page.locator("#counts")).not_to_be_empty()
        return page

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)

    def until(self, condition):
        """The page's requests are served only while Playwright waits."""
        for _ in range(600):
            if condition():
                return
            self.page.wait_for_timeout(50)
        raise AssertionError("It did not happen.")
