"""The Airflow plugin. Every task process imports this module, so the app is made on first use."""

from __future__ import annotations

import sys
from functools import cached_property
from typing import Any

from airflow.plugins_manager import AirflowPlugin

from wf_airflow.state.address import PLUGIN_PREFIX, TAB_ROUTE
from wf_airflow.versions import installed

_PAGES = PLUGIN_PREFIX.lstrip("/")


class LazyApp:
    """An ASGI app that imports the real one at its first request."""

    @cached_property
    def _app(self) -> Any:
        from wf_airflow.plugin.app import create_app

        return create_app()

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        await self._app(scope, receive, send)


def _at_start(app: Any = None) -> Any:
    """Airflow calls a middleware's maker once, as its API server starts. This one wraps nothing."""
    from wf_airflow.server import keeping, ledger

    keeping.install()
    ledger.keep_up_to_date()
    return app


class WorkflowPlugin(AirflowPlugin):
    """Adds the routes, the Workflow tab, the inbox and the Costs page to Airflow."""

    name = "wf_airflow"
    fastapi_apps = [{"app": LazyApp(), "url_prefix": PLUGIN_PREFIX, "name": "Workflows"}]
    fastapi_root_middlewares = [{"middleware": _at_start, "name": "Keep workflow runs and costs"}]
    external_views = [
        {
            "name": "Workflow",
            "destination": "task_instance",
            "url_route": TAB_ROUTE,
            "href": _PAGES
            + "/dags/{DAG_ID}/dagRuns/{RUN_ID}/tasks/{TASK_ID}?map_index={MAP_INDEX}",
        },
        {
            "name": "Questions",
            "destination": "nav",
            "nav_top_level": True,
            "url_route": "questions",
            "href": f"{_PAGES}/inbox",
            "icon": f"{_PAGES}/static/inbox.svg",
        },
        {
            "name": "Costs",
            "destination": "nav",
            "nav_top_level": True,
            "url_route": "costs",
            "href": f"{_PAGES}/costs",
            "icon": f"{_PAGES}/static/costs.svg",
        },
    ]

    @classmethod
    def on_load(cls, *args: Any, **kwargs: Any) -> None:
        # An API server that serves only workers has no middleware, and loads plugins when needed.
        if installed.displaces_runs and "airflow.api_fastapi.main" in sys.modules:
            _at_start()
