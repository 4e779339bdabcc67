"""The plugin's FastAPI app: its routes, its static files, and what every response has in common."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Final

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException

from wf_airflow.plugin import api, comparing, costs, files, pages, reviewing
from wf_airflow.plugin.rendering import render
from wf_airflow.server.database import RefusedError
from wf_core.platform import StoreError

# The pages share Airflow's origin and could read its token, so they run only their own script.
_HEADERS: Final = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; font-src 'self'; "
        "media-src blob:; connect-src 'self'; form-action 'self'; frame-ancestors 'self'; "
        "base-uri 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "private, no-cache",
}


def create_app() -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.include_router(api.router)
    app.include_router(comparing.router)
    app.include_router(pages.router)
    app.include_router(reviewing.router)
    app.include_router(files.router)
    app.include_router(costs.router)
    app.mount("/static", StaticFiles(directory=Path(__file__).parent / "static"))
    app.middleware("http")(_add_headers)
    for kind in (RefusedError, StoreError, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, _explain)
    return app


async def _add_headers(
    request: Request, respond: Callable[[Request], Awaitable[Response]]
) -> Response:
    response = await respond(request)
    for name, value in _HEADERS.items():
        response.headers.setdefault(name, value)
    return response


def _explain(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
        if message == "Forbidden":
            message = "You do not have this permission on this DAG. Ask an administrator for it."
    elif isinstance(error, RequestValidationError):
        fault = error.errors()[0]
        status, message = 422, f"The parameter {fault['loc'][1]} is refused. {fault['msg']}."
    else:
        status, message = getattr(error, "status", 409), str(error)
    if request.scope.get("endpoint") in (
        costs.costs_page,
        pages.task_page,
        reviewing.inbox_page,
        reviewing.queue_page,
    ):
        return render(request, "message.html", {"message": message}, status)
    return JSONResponse({"detail": message}, status)
