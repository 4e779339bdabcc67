"""The link from a task instance to its Workflow tab."""

from __future__ import annotations

from typing import Any

from airflow.sdk import BaseOperatorLink, conf

from wf_airflow.state.address import Address
from wf_airflow.versions import installed


def tab_url(ti: Any) -> str:
    """The address of a task instance's Workflow tab.

    Without `[api] base_url`, it is a path on whichever host serves the UI.
    """
    address, base = Address.of(ti), conf.get("api", "base_url", fallback="") or ""
    query = installed.ui_query(ti) if address.iteration else ""
    return f"{base.rstrip('/')}/{address.tab_path}{query}"


class WorkflowLink(BaseOperatorLink):
    """The extra link from a task instance to its Workflow tab."""

    @property
    def name(self) -> str:
        return "Workflow"

    def get_link(self, operator: Any, *, ti_key: Any) -> str:
        return tab_url(ti_key)
