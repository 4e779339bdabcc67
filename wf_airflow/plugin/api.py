"""The JSON routes. `docs/ui.md` describes them."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Query, Response
from fastapi.responses import StreamingResponse
from msgspec.structs import asdict
from pydantic import BaseModel, Field

from wf_airflow.plugin import access
from wf_airflow.plugin.access import Body, Task, User, needs
from wf_airflow.plugin.listing import (
    Cursor,
    Paging,
    item_filter,
    item_page,
    outputs_of,
    trace_filter,
    trace_page,
)
from wf_airflow.plugin.rendering import json_response
from wf_airflow.server import actions, estimates, exports
from wf_airflow.server.answer_log import ANSWER_FIELDS, answers_of
from wf_airflow.server.answers import answer_all
from wf_airflow.server.database import transaction
from wf_airflow.server.questions import RunQuestions
from wf_airflow.server.runs import TaskRun, require_run, retry_read
from wf_airflow.state.address import Address
from wf_core.platform import (
    ENTRY_FIELDS,
    VERSION,
    Filter,
    GivenAnswers,
    Json,
    Page,
    QuestionSelection,
    entry_of,
    entry_of_job,
)

router = APIRouter(prefix=f"/api{access.TASK_PATH}")

_HEAD_FIELDS = ("status", "outcome", "error", "stopped_by", "started_at", "updated_at", "wake_at")

Format = Literal["jsonl", "csv"]
PagingQuery = Annotated[Paging, Depends()]
TraceQuery = Annotated[Filter, Depends(trace_filter)]
ItemQuery = Annotated[Filter, Depends(item_filter)]


class GivenItems(BaseModel):
    items: list[str] = Field(min_length=1, max_length=1000)


class GivenMaxCost(BaseModel):
    max_cost: float = Field(gt=0, allow_inf_nan=False, strict=True)


class HowToStartOver(BaseModel):
    use_cache: bool = Field(False, strict=True)


class ItemsToEstimate(BaseModel):
    items: list[str] = Field([], max_length=1000, description="With none, it is a start over.")


class ItemsToRetry(BaseModel):
    items: list[str] = Field([], max_length=1000, description="With none, it is all that failed.")


def _takes(model: type[BaseModel]) -> Json:
    """Describe a route's body. FastAPI does not read it, as that has no limit on its size."""
    schema = {"$id": f"urn:wf:{model.__name__}", **model.model_json_schema()}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def _read(address: Address, view: Callable[[TaskRun], Json]) -> Response:
    with transaction() as session:
        return json_response(retry_read(lambda: view(require_run(session, address))))


def _paged(name: str, page: Page[Json]) -> Json:
    return {
        name: page.entries,
        "next_cursor": None if page.next_cursor is None else str(page.next_cursor),
    }


@router.get("", dependencies=needs(access.READ_RUN))
def get_head(task: Task) -> Response:
    def view(run: TaskRun) -> Json:
        settings, gauges = run.record.settings, run.record.gauges
        return {
            "id": run.head.run_id,
            "workflow": run.head.workflow_name,
            "format_version": VERSION,
            "store": str(settings.location),
            **{name: getattr(run.head, name) for name in _HEAD_FIELDS},
            **asdict(run.head.progress),
            "max_cost": settings.max_cost,
            "earlier_cost": run.earlier_cost(),
            "earlier_unpriced": run.earlier_unpriced(),
            "spending": run.summary().spending,
            "jobs": list(map(entry_of_job, run.stored.jobs())),
            "forecast": run.head.forecast,
            "outputs": outputs_of(run),
            "pool": settings.pool,
            "pool_slots": settings.pool_slots,
            "budget": settings.budget,
            "in_flight": gauges.in_flight,
            "peak": gauges.peak,
            "expires_at": run.record.shared.expires_at,
        }

    return _read(task, view)


@router.get("/trace", dependencies=needs(access.READ_RUN))
def get_trace(task: Task, wanted: TraceQuery, paging: PagingQuery) -> Response:
    return _read(task, lambda run: _paged("entries", trace_page(run, wanted, paging)))


@router.get("/items", dependencies=needs(access.READ_RUN))
def get_items(task: Task, wanted: ItemQuery, paging: PagingQuery) -> Response:
    return _read(task, lambda run: _paged("items", item_page(run, wanted, paging)))


@router.get("/export", dependencies=needs(access.READ_RUN))
def export_trace(task: Task, wanted: TraceQuery, format: Format = "jsonl") -> Response:
    def entries_of(run: TaskRun) -> Iterator[Json]:
        return (entry_of(row) for _, row in run.trace().rows(wanted, with_results=True))

    return download(task, entries_of, "trace", format, ENTRY_FIELDS)


@router.get("/answers", dependencies=needs(access.READ_RUN) + needs(access.READ_QUESTIONS))
def export_answers(task: Task, format: Format = "jsonl") -> Response:
    return download(task, answers_of, "answers", format, ANSWER_FIELDS)


def download(
    task: Address,
    entries_of: Callable[[TaskRun], Iterator[Json]],
    name: str,
    format: Format,
    columns: Sequence[str],
) -> Response:
    with ExitStack() as stack:
        session = stack.enter_context(transaction())
        found = retry_read(lambda: entries_of(require_run(session, task)))
        closing = stack.pop_all()

    def entries() -> Iterator[Json]:
        with closing:
            yield from found

    headers = {"Content-Disposition": f'attachment; filename="{name}.{format}"'}
    if format == "csv":
        return StreamingResponse(exports.as_csv(entries(), columns), 200, headers, "text/csv")
    return StreamingResponse(exports.as_json_lines(entries()), 200, headers, "application/jsonl")


@router.get("/interrupts", dependencies=needs(access.READ_QUESTIONS))
def get_interrupts(
    task: Task, limit: Annotated[int | None, Query(ge=1, le=1000)] = None, cursor: Cursor = ""
) -> Response:
    def view(run: TaskRun) -> Json:
        found = RunQuestions(run).select(QuestionSelection(), after=int(cursor or 0) - 1)
        numbered = ((question.stored.number, question.as_json()) for question in found)
        return _paged("interrupts", Page.of(numbered, limit or sys.maxsize - 1))

    return _read(task, view)


@router.post("/answers", dependencies=needs(access.ANSWER), openapi_extra=_takes(GivenAnswers))
def post_answers(task: Task, body: Body, user: User) -> Response:
    given = access.parse_body(body, GivenAnswers).by_id()
    with transaction() as session:
        stored, note = answer_all(session, task, given, access.answerer_of(user))
    return json_response(
        {
            "answers": [
                {
                    "interrupt_id": a.id,
                    "outcome": a.outcome,
                    "answered_by": a.by,
                    "answered_at": a.at,
                }
                for a in stored.values()
            ],
            "note": note,
        }
    )


@router.post(
    "/retry-failed", dependencies=needs(access.EDIT_RUN), openapi_extra=_takes(ItemsToRetry)
)
def post_retry_failed(task: Task, body: Body, user: User) -> Response:
    items = access.parse_body(body, ItemsToRetry).items if body else []
    with transaction() as session:
        detail = actions.retry_failed(session, task, user.get_name(), items)
        return json_response({"detail": detail})


@router.post(
    "/restart-items", dependencies=needs(access.EDIT_RUN), openapi_extra=_takes(GivenItems)
)
def post_restart_items(task: Task, body: Body, user: User) -> Response:
    items = access.parse_body(body, GivenItems).items
    with transaction() as session:
        return json_response(
            {"detail": actions.restart_items(session, task, items, user.get_name())}
        )


@router.post(
    "/start-over", dependencies=needs(access.EDIT_RUN), openapi_extra=_takes(HowToStartOver)
)
def post_start_over(task: Task, body: Body, user: User) -> Response:
    uses_cache = bool(body) and access.parse_body(body, HowToStartOver).use_cache
    with transaction() as session:
        detail = actions.start_over(session, task, user.get_name(), uses_cache=uses_cache)
        return json_response({"detail": detail})


@router.post("/keep-results", dependencies=needs(access.EDIT_RUN))
def post_keep_results(task: Task, _body: Body, user: User) -> Response:
    with transaction() as session:
        detail = actions.decide_on_edits(session, task, user.get_name(), keeps=True)
        return json_response({"detail": detail})


@router.post("/pay-again", dependencies=needs(access.EDIT_RUN))
def post_pay_again(task: Task, _body: Body, user: User) -> Response:
    with transaction() as session:
        detail = actions.decide_on_edits(session, task, user.get_name(), keeps=False)
        return json_response({"detail": detail})


@router.post(
    "/estimate", dependencies=needs(access.READ_RUN), openapi_extra=_takes(ItemsToEstimate)
)
def post_estimate(task: Task, body: Body) -> Response:
    """What it would cost to restart these items. It changes nothing."""
    items = access.parse_body(body, ItemsToEstimate).items
    with transaction() as session:
        if items:
            return json_response(estimates.cost_to_restart(session, task, items))
        return json_response(estimates.cost_to_start_over(session, task))


@router.post("/run-all", dependencies=needs(access.EDIT_RUN))
def post_run_all(task: Task, _body: Body, user: User) -> Response:
    with transaction() as session:
        return json_response({"detail": actions.run_all(session, task, user.get_name())})


@router.post("/max-cost", dependencies=needs(access.EDIT_RUN), openapi_extra=_takes(GivenMaxCost))
def post_max_cost(task: Task, body: Body, user: User) -> Response:
    max_cost = access.parse_body(body, GivenMaxCost).max_cost
    with transaction() as session:
        return json_response(
            {"detail": actions.raise_max_cost(session, task, max_cost, user.get_name())}
        )
