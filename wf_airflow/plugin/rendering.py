"""Templates, which escape everything, and the few ways that they format values."""

from __future__ import annotations

import json
import time
from datetime import UTC, datetime
from typing import Any, Final
from urllib.parse import quote, urlencode

import jinja2
from fastapi import Request
from fastapi.responses import HTMLResponse

from wf_airflow.plugin.access import TASK_PATH
from wf_airflow.state.address import Address
from wf_core.platform import Json, amount, describe_forecast, duration, shorten


def clock(timestamp: float) -> str:
    return datetime.fromtimestamp(timestamp, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")


def as_text(value: Any, limit: int = 20_000, indent: int | None = None) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, indent=indent)
    return shorten(text, limit)


_TEMPLATES: Final = jinja2.Environment(
    loader=jinja2.PackageLoader("wf_airflow.plugin"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters |= {
    "duration": duration,
    "amount": amount,
    "forecast": describe_forecast,
    "clock": clock,
    "text": as_text,
    "count": "{:,}".format,
}


def render(request: Request, template: str, values: Json, status: int = 200) -> HTMLResponse:
    root = request.scope.get("root_path", "")

    def url(address: Address, route: str | None = None, **query: Any) -> str:
        """A task's page, or with `route` one of its JSON routes."""
        ids = {
            name: quote(getattr(address, name), safe="") for name in ("dag_id", "run_id", "task_id")
        }
        path = TASK_PATH.format(**ids)
        query["map_index"] = address.map_index if address.map_index >= 0 else None
        given = urlencode({name: value for name, value in query.items() if value not in (None, "")})
        return f"{root}{f'/api{path}/{route}' if route else path}{'?' * bool(given)}{given}"

    page = _TEMPLATES.get_template(template).render(values, root=root, url=url, now=time.time())
    return HTMLResponse(page, status)
