"""A person in Airflow's UI, in a real browser."""

import os
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
from playwright.sync_api import TimeoutError as PlaywrightTimeoutError
from playwright.sync_api import expect

from dev.private_airflow import ROOT, wait_for
from wf_airflow.state.address import Address

expect.set_options(timeout=30_000)

WIDE, NARROW = {"width": 1500, "height": 1000}, {"width": 390, "height": 844}
AXE = ROOT / "node_modules/axe-core/axe.min.js"
SERIOUS = """async () => (await axe.run()).violations
    .filter(({ impact }) => ["serious", "critical"].includes(impact))
    .map(({ id, nodes }) => `${id}: ${nodes[0].html.slice(0, 120)} ${nodes[0].failureSummary}`)"""


class Visitor(ExitStack):
    """On leaving, it checks that our pages raised no error and that no other host was asked."""

    def __init__(self, browser, airflow, user="admin"):
        super().__init__()
        self.airflow, self.troubles = airflow, []
        self.page = page = self.enter_context(browser.new_context(viewport=WIDE)).new_page()
        page.set_default_timeout(60_000)
        page.on("dialog", lambda dialog: (self.troubles.append(dialog.message), dialog.dismiss()))
        page.on("pageerror", lambda e: "/wf/" in (e.stack or "") and self.troubles.append(e.stack))
        page.on("console", lambda m: "Content Security" in m.text and self.troubles.append(m.text))
        page.on("response", self._check)
        page.route(lambda url: not url.startswith("http://127.0.0.1:"), self._refuse)
        page.goto(f"{airflow.url}/")
        page.locator("[name=username]").fill(user)
        page.locator("[name=password]").fill(airflow.password)
        page.keyboard.press("Enter")
        page.get_by_role("link", name="Dags").first.wait_for()

    def _check(self, response):
        if "/wf/static/" in response.url and response.status >= 400:
            self.troubles.append(response.url)

    def _refuse(self, route):
        if "/wf/" in route.request.frame.url:
            self.troubles.append(route.request.url)
        route.abort()

    def __exit__(self, *error):
        if error[0]:
            self.photograph("failure")
        super().__exit__(*error)
        assert self.troubles == []

    @property
    def frame(self):
        return self.page.frame_locator("iframe")

    def open_tab(self, run, task="run", index=-1):
        tab = Address(run.dag_id, run.id, task, index).tab_path
        self.page.goto(f"{self.airflow.url}/{tab.removesuffix('/plugin/workflow')}")
        link = self.page.locator("a[href*='/plugin/workflow']:not([target]):visible")
        more = self.page.get_by_role("button", name="More", exact=True)

        def is_open():
            """Airflow 3.4 moves the tabs that do not fit into a menu, while the page loads."""
            with suppress(PlaywrightTimeoutError):
                if not link.count() and more.count():
                    more.click(timeout=3000)
                link.click(timeout=3000)
            return "/plugin/workflow" in self.page.url

        wait_for(is_open, "the Workflow tab", 90)
        return self.frame

    def move_to(self, url):
        """Go to another of Airflow's pages as its own links do, with no new load."""
        self.page.evaluate("url => history.pushState({}, '', url)", url)
        self.page.evaluate("dispatchEvent(new PopStateEvent('popstate'))")

    def open_inbox(self):
        self.page.locator("a[href$='/plugin/questions']").click()
        return self.frame

    def open_queue(self, run):
        self.follow(self.open_tab(run).get_by_role("link", name="Review one by one"))
        expect(self.frame.locator("#kind")).to_be_focused()
        return self.frame

    def follow(self, link):
        """Clicks, and waits for the new page. In a frame, a click alone does not wait for it."""
        link.wait_for()
        with self.own_page.expect_navigation():
            link.click()

    def reload(self):
        page = self.own_page
        with page.expect_navigation():
            page.evaluate("setTimeout(() => location.reload())")

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)

    @property
    def own_page(self):
        """Our page inside Airflow's, for running a script in it."""
        return self.page.locator("iframe").element_handle().content_frame()

    def photograph(self, name):
        """Saves the page in both themes, if WF_SCREENSHOTS names a folder."""
        if folder := os.environ.get("WF_SCREENSHOTS"):
            for theme in ("dark", "light"):
                self.page.emulate_media(color_scheme=theme)
                self.page.wait_for_timeout(400)
                self.page.screenshot(path=Path(folder, f"{name}-{theme}.png"))

    def examine(self, name):
        """In both themes and widths: axe-core finds nothing serious, and nothing is too wide."""
        if not AXE.exists():
            pytest.skip("axe-core is not installed, as there is no npm")
        self.own_page.evaluate(AXE.read_text())
        for size, suffix in ((NARROW, "-narrow"), (WIDE, "")):
            self.page.set_viewport_size(size)
            self._fill_window(size is NARROW)
            for theme in ("dark", "light"):
                self.page.emulate_media(color_scheme=theme)
                is_dark = str(theme == "dark").lower()
                self._wait_for(f"document.documentElement.classList.contains('dark') == {is_dark}")
                self.troubles += [(name, theme, each) for each in self.own_page.evaluate(SERIOUS)]
            overflow = "document.documentElement.scrollWidth - document.documentElement.clientWidth"
            if self.own_page.evaluate(overflow) > 0:
                self.troubles.append((name, size, "the page scrolls sideways"))
            self.photograph(name + suffix)

    def _fill_window(self, fills):
        """Airflow's page of a task does not fit a phone, and would leave ours out of sight."""
        style = "position:fixed;inset:0;width:100vw;height:100vh;z-index:9999;border:0"
        self.page.locator("iframe").evaluate(
            """(frame, style) => {
                frame.dataset.style ??= frame.style.cssText;
                frame.style.cssText = style ?? frame.dataset.style;
            }""",
            style if fills else None,
        )

    def _wait_for(self, expression):
        wait_for(lambda: self.own_page.evaluate(expression), expression, 10)
