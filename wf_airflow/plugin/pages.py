"""The Workflow tab."""

import sys
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from typing import Annotated, Final, Literal, get_args
from urllib.parse import parse_qsl

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.responses import RedirectResponse
from sqlalchemy.orm import Session

from wf_airflow import compat
from wf_airflow.options.budget import is_pooled
from wf_airflow.plugin import access, graph, timeline
from wf_airflow.plugin.access import OWN, Task, User, needs
from wf_airflow.plugin.comparing import Against, Group, compare_view
from wf_airflow.plugin.listing import (
    ItemStatus,
    Paging,
    TraceStatus,
    item_page,
    outputs_of,
    page_filter,
    shown_entry,
    trace_page,
)
from wf_airflow.plugin.question_lists import QuestionFilter, list_page
from wf_airflow.plugin.rendering import as_text, render, with_query
from wf_airflow.plugin.status import standing_of
from wf_airflow.server.database import (
    RefusedError,
    find_task_instance,
    iterations_of,
    state_of,
    task_instance,
    transaction,
    ui_path,
)
from wf_airflow.server.pools import pool_use
from wf_airflow.server.questions import RunQuestions
from wf_airflow.server.runs import TaskRun, UnreadableError, find_run, require_run, retry_read
from wf_airflow.state.address import ENDED_STATES, Address
from wf_airflow.state.refusal import read_refusal
from wf_airflow.versions import installed
from wf_core.platform import (
    ROOT,
    Filter,
    Json,
    Page,
    QuestionSelection,
    StoreError,
    Summary,
    decode,
    failures_in,
    shown_files,
)

router = APIRouter()

View = Literal["", "failures", "questions", "items", "trace", "item", "compare"]
_StepName = tuple[str | None, str]

_FAILED: Final = ("failed", "up_for_retry")
_NO_RUN: Final = "This task runs no workflow, or it has not started yet."
_FAILED_EARLY: Final = "This task has failed before it saved any run."


@router.get(access.TASK_PATH, dependencies=needs(access.READ_RUN))
def task_page(
    request: Request,
    task: Task,
    user: User,
    wanted: Annotated[Filter, Depends(page_filter)],
    paging: Annotated[Paging, Depends()],
    view: View = "",
    live: bool = False,
    against: Against = "",
    group: Group = "",
) -> Response:
    """The Workflow tab. With `live`, it gives only what changes while the task runs."""

    def draw() -> Response:
        ti = task_instance(session, task)
        run, refusal = find_run(session, task), _refusal_of(session, task, ti)
        if run is None:
            has_failed = ti.state in _FAILED
            said = {
                "message": _FAILED_EARLY if has_failed else _NO_RUN,
                "error": refusal,
                "log": ui_path(session, task) if has_failed else None,
                "poll_seconds": _poll_seconds(may_change=ti.state not in ENDED_STATES),
            }
            return render(request, "message.html", said)
        may_read = access.may(user, access.READ_QUESTIONS, task.dag_id)
        asking = RunQuestions(run) if may_read and run.head.progress.questions else None
        values: Json = _overview(run, asking, user) | {
            "refusal": refusal,
            "may_read_questions": may_read,
            "wanted": wanted,
            "paging": paging,
        }
        progress = run.head.progress
        filled = {
            "questions": values["open_count"],
            "failures": progress.failures,
            "items": progress.items,
        }
        default = next((name for name, entries in filled.items() if entries), "trace")
        values["view"] = view or default
        if live:
            return render(request, "live.html", values)
        values["iterations"] = _iterations_near(session, task)
        try:
            if values["view"] == "questions":
                values |= _questions(run, asking, user, wanted.text, paging)
            elif view == "compare":
                values |= compare_view(run, against, group, paging)
            else:
                values |= _details(run, view or default, wanted, paging)
            if view == "item":
                entries = values["page"].entries if may_read else []
                values["files"] = _files_of_item(asking, wanted.frame, entries)
        except UnreadableError as error:
            values["unreadable"] = str(error)
        return render(request, "task.html", values)

    with transaction() as session:
        if query := _with_iteration(session, task, request):
            return RedirectResponse(with_query("", **query))
        try:
            return retry_read(draw)
        except StoreError as error:
            may_edit = access.may(user, access.EDIT_RUN, task.dag_id)
            return render(
                request,
                "message.html",
                {"message": str(error), "start_over": may_edit and task},
                409,
            )


def _with_iteration(session: Session, task: Address, request: Request) -> Json | None:
    """The query with the iteration to show, if it needs one. Airflow does not tell a tab that.

    It is the iteration of Airflow's page around the tab, or else the latest.
    """
    if task.iteration or find_task_instance(session, task):
        return None
    around = dict(parse_qsl(request.headers.get("referer", "").partition("?")[2]))
    query = {name: around.get(name, "") for name in ("region_id", "region_index")}
    query |= request.query_params
    named = installed.iteration_in_link(session, task, query)
    shown = named or max(iterations_of(session, task), default=None)
    return {**query, "iteration": shown} if shown else None


def _iterations_near(session: Session, task: Address) -> list[Address]:
    """The first and the last iteration of a task that repeats, and those around this one."""
    if task.iteration is None:
        return []
    known = iterations_of(session, task)
    near = (n for n in known if n in (known[0], known[-1]) or abs(n - task.iteration) <= 5)
    return [Address(**task.ids, iteration=number) for number in near]


def _poll_seconds(*, may_change: bool) -> int:
    """A task that has ended changes too, when someone clears it."""
    return 2 if may_change else 5


def _refusal_of(session: Session, task: Address, ti: compat.TaskInstance) -> str | None:
    """Why the latest try has refused its input, if it has."""
    if ti.state not in _FAILED:
        return None
    refusal = read_refusal(state_of(session, task))
    is_latest = refusal and refusal.try_number == installed.last_try_number(ti)
    return refusal.message if refusal and is_latest else None


def _overview(run: TaskRun, asking: RunQuestions | None, user: compat.BaseUser) -> Json:
    summary, dag_id = run.summary(), run.address.dag_id
    earlier: list[Summary] = []
    with suppress(UnreadableError):
        earlier = [base.summary() for base in run.upstream_runs()]
    visits, errors = _counts_of(summary)
    open_at = Counter[str]()
    for group in asking.open.groups() if asking else ():
        open_at[group.node_id] += group.open.bit_count()
    drafts = [counts for found in (*earlier, summary) for counts in found.drafts.values()]
    return {
        "task": run.address,
        "head": run.head,
        "progress": run.head.progress,
        "settings": run.record.settings,
        "gauges": run.record.gauges,
        "standing": (standing := standing_of(run)),
        "log_path": ui_path(run.session, standing.successor or run.address),
        "poll_seconds": _poll_seconds(may_change=standing.may_change),
        "outputs": outputs_of(standing.successor_run or run),
        "drafts": {"answered": sum(n for n, _ in drafts), "changed": sum(n for _, n in drafts)},
        "spending": sorted(summary.spending.items(), key=lambda pair: -pair[1].cost),
        # Those that are open come first, and then the latest.
        "jobs": sorted(run.stored.jobs(), key=lambda job: (not job.is_open, -job.submitted_at)),
        "earlier_cost": run.earlier_cost(),
        "earlier_unpriced": run.earlier_unpriced(),
        "outages": summary.outages,
        "longest_calls": summary.longest_calls,
        "rates": {name: points[-1][1] for name, points in summary.rates.items()},
        "edits": run.edits(),
        "is_at_max_cost": run.is_stopped_by_max_cost(),
        "pool": pool_use(run.session, run.record.settings.pool)
        if is_pooled(run.record.settings.pool)
        else None,
        "tracebacks": {
            key: cause.traceback
            for found in (*earlier, summary)
            for key, cause in found.causes.items()
            if cause.traceback
        },
        "causes": sorted(summary.causes.items(), key=lambda pair: -pair[1].count),
        "drawings": [graph.draw(outline) for outline in run.stored.graph()],
        "box": (graph.WIDTH, graph.HEIGHT),
        "visits": visits,
        "errors": errors,
        "steps_with_failures": {cause.node_id for cause in summary.causes.values()},
        "asking": open_at,
        "open_count": open_at.total(),
        "chart": timeline.chart_of([*earlier, summary]),
        "plot": (timeline.WIDTH, timeline.HEIGHT),
        "may_edit": access.may(user, access.EDIT_RUN, dag_id),
        "user": user.get_name(),
    }


def _counts_of(summary: Summary) -> tuple[Counter[_StepName], Counter[_StepName]]:
    """How often each step has succeeded, and failed. A loop with an error counts its items."""
    visits, errors = Counter[_StepName](), Counter[_StepName]()
    for step in summary.steps:
        visits[step.subgraph, step.node_id] += step.visits
        errors[step.subgraph, step.node_id] += step.errors
    for step in summary.steps:
        if errors[name := (step.subgraph, step.node_id)] and step.items_failed:
            visits[name], errors[name] = step.items_ok, step.items_failed
    return visits, errors


def _questions(
    run: TaskRun, asking: RunQuestions | None, user: compat.BaseUser, text: str, paging: Paging
) -> Json:
    address, answerer = (asking.run if asking else run).address, access.answerer_of(user)
    wanted = QuestionFilter(
        text,
        address.dag_id,
        run=address.run_id,
        task=address.task_id,
        index=address.map_index,
        iteration=address.iteration,
    )
    return {
        "listed": list_page(wanted.choose([asking] if asking else [], answerer), paging),
        "filter": wanted,
        "answerer": answerer,
        "may_answer": access.may_in(user, access.ANSWER),
    }


def _details(run: TaskRun, view: str, wanted: Filter, paging: Paging) -> Json:
    if view == "failures":
        return {"page": item_page(run, replace(wanted, status="failed"), paging), "statuses": ()}
    if view == "items":
        return {"page": item_page(run, wanted, paging), "statuses": get_args(ItemStatus)[1:]}
    if view == "trace":
        return {"page": trace_page(run, wanted, paging), "statuses": get_args(TraceStatus)[1:]}
    if view == "item":
        return _item_details(run, wanted, paging)
    return {}


def _item_details(run: TaskRun, wanted: Filter, paging: Paging) -> Json:
    """An item's latest steps. Those from before it last began anew are set apart."""
    frame_id, trace = wanted.frame or ROOT, run.trace()
    began = max(trace.admissions(frame_id), default=0)
    before = takewhile(lambda found: found[0] < began, trace.rows(wanted))
    listed = failures_in([*run.upstream_runs(), run.stored], Filter(frame=frame_id))
    failure = next((each for _, each in listed if each.frame_id == frame_id), None)
    failed_rows = trace.rows(replace(wanted, status="failed"), began) if failure else ()
    return {
        "page": trace_page(run, wanted, replace(paging, cursor=str(max(paging.start, began)))),
        "earlier": Page.of(((at, shown_entry(at, row)) for at, row in before), paging.limit),
        "failure": failure,
        "failed_row": max((at for at, _ in failed_rows), default=None),
        "barrier": _barrier(run, frame_id),
        "item": _item(run, frame_id),
    }


def _files_of_item(asking: RunQuestions | None, frame_id: str, entries: list[Json]) -> list[Json]:
    """For each of its questions that shows files: those, and how the route finds the question."""
    found = [
        {"kind": each["node_id"], "shown": each["resolved_input"], "by": {"row": each["row"]}}
        for each in entries
        if each["step_type"] == "interrupt"
    ]
    for question in asking.open.select(QuestionSelection()) if asking else ():
        asked = question.request
        if f"{asked.frame_id}:".startswith(f"{frame_id}:"):
            found.append({"kind": asked.kind, "shown": asked.payload, "by": {"question": asked.id}})
    with_files = (each | {"shown": list(shown_files(each["shown"]))} for each in found)
    return [each for each in with_files if each["shown"]]


def _barrier(run: TaskRun, frame_id: str) -> Json | None:
    """The last entry of the step that this frame's writes were buffered for."""
    key = frame_id.rpartition(":")[0]
    found = list(run.trace().rows(Filter(key=key))) if key else []
    return shown_entry(*found[-1]) if found else None


def _item(run: TaskRun, frame_id: str) -> Json | None:
    found = item_page(run, Filter(key=frame_id), Paging(limit=1)).entries
    return found[0] if found else None


@router.get(
    f"{OWN}{access.TASK_PATH}/value", dependencies=needs(access.READ_RUN), include_in_schema=False
)
def whole_value(
    task: Task,
    row: Annotated[int, Query(ge=0, lt=10**15)],
    part: Literal["resolved_input", "output", "state_changes"],
) -> Response:
    """A value that a page has cut short."""
    with transaction() as session:
        found = retry_read(lambda: require_run(session, task).trace().row_at(row))
    if found is None:
        raise RefusedError(404, "The trace has no such row. Open the item again.")
    text = as_text(decode(getattr(found, part)), sys.maxsize, indent=2)
    headers = {"Content-Disposition": f'attachment; filename="{part}.json"'}
    return Response(text, 200, headers, "application/json")
