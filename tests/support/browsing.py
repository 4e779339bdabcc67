"""A person in Airflow's UI, in a real browser."""

import os
from contextlib import ExitStack
from pathlib import Path

from playwright.sync_api import expect

from wf_airflow.state.address import Address

expect.set_options(timeout=30_000)


class Visitor(ExitStack):
    """On leaving, it checks that our pages raised no error and that no other host was asked."""

    def __init__(self, browser, airflow, user="admin"):
        super().__init__()
        self.airflow, self.troubles = airflow, []
        self.page = page = self.enter_context(
            browser.new_context(viewport={"width": 1500, "height": 1000})
        ).new_page()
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
        self.page.locator("a[href$='/plugin/workflow']:not([target])").click()
        return self.frame

    def open_inbox(self):
        self.page.locator("a[href$='/plugin/questions']").click()
        return self.frame

    def photograph(self, name):
        """Saves the page in both themes, if WF_SCREENSHOTS names a folder."""
        if folder := os.environ.get("WF_SCREENSHOTS"):
            for theme in ("dark", "light"):
                self.page.emulate_media(color_scheme=theme)
                self.page.wait_for_timeout(400)
                self.page.screenshot(path=Path(folder, f"{name}-{theme}.png"))
