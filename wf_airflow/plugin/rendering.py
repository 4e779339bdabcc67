"""Templates, which escape everything, and the few ways that they format values."""

from __future__ import annotations

import json
import sys
import time
from functools import partial
from typing import Any, Final
from urllib.parse import quote, urlencode

import jinja2
from fastapi import Request, Response
from fastapi.responses import HTMLResponse

from wf_airflow.plugin.access import TASK_PATH
from wf_airflow.state.address import Address
from wf_core.platform import (
    GROUPS,
    Json,
    amount,
    clock,
    describe_forecast,
    describe_job,
    describe_outage,
    describe_unpriced,
    duration,
    encode,
    name_of_frame,
    percent,
    saving,
    shorten,
    shown_files,
    version_in_words,
)

MAX_TEXT: Final = 20_000


def as_text(value: Any, limit: int = MAX_TEXT, indent: int | None = None) -> str:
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
    "saving": saving,
    "unpriced": describe_unpriced,
    "outage": describe_outage,
    "job": describe_job,
    "forecast": describe_forecast,
    "clock": clock,
    "percent": percent,
    "version": version_in_words,
    "name": name_of_frame,
    "text": as_text,
    "files": lambda value: list(shown_files(value)),
    "count": "{:,}".format,
    "json": lambda value: encode(value).decode(),
    "is_cut": lambda value: len(as_text(value, sys.maxsize, 2)) > MAX_TEXT,
}


def root_of(request: Request) -> str:
    return str(request.scope.get("root_path", ""))


def with_query(path: str, /, **query: Any) -> str:
    given = urlencode({name: value for name, value in query.items() if value not in (None, "")})
    return f"{path}?{given}" if given else path


def task_url(
    root: str, address: Address, route: str | None = None, *, under: str = "/api", **query: Any
) -> str:
    """A task's page, or with `route` one of its routes."""
    # In the inbox, Airflow loads a page a second time if decoding changes its path. So the ":" and
    # "+" of a run id, which a path may hold, stay as they are.
    names = ("dag_id", "run_id", "task_id")
    ids = {name: quote(getattr(address, name), safe=":+") for name in names}
    path = TASK_PATH.format(**ids)
    query["map_index"] = address.map_index if address.map_index >= 0 else None
    query["iteration"] = address.iteration
    return with_query(f"{root}{under}{path}/{route}" if route else f"{root}{path}", **query)


def json_response(value: Any) -> Response:
    return Response(encode(value), media_type="application/json")


def render(request: Request, template: str, values: Json, status: int = 200) -> HTMLResponse:
    root = root_of(request)
    shared = {
        "root": root,
        "groups_of_items": GROUPS,
        "url": partial(task_url, root),
        "with_query": with_query,
    }
    page = _TEMPLATES.get_template(template).render(values, now=time.time(), **shared)
    return HTMLResponse(page, status)
