"""The Workflow tab and the inbox."""

import functools
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Literal, get_args

from fastapi import APIRouter, Depends, Request, Response

from wf_airflow import compat
from wf_airflow.options.budget import is_pooled
from wf_airflow.plugin import access, graph, timeline
from wf_airflow.plugin.access import Task, User, needs
from wf_airflow.plugin.forms import forms_for
from wf_airflow.plugin.listing import (
    ItemStatus,
    Paging,
    TraceStatus,
    item_page,
    page_filter,
    trace_page,
)
from wf_airflow.plugin.rendering import render
from wf_airflow.server.database import task_instance, transaction
from wf_airflow.server.pools import pool_use
from wf_airflow.server.questions import RunQuestions, all_questions
from wf_airflow.server.runs import TaskRun, UnreadableError, find_run, retry_read
from wf_airflow.state.address import ENDED_STATES
from wf_core.platform import (
    ROOT,
    Filter,
    Json,
    StoreError,
    Summary,
    entry_of,
)

router = APIRouter()

View = Literal["", "failures", "questions", "items", "trace", "item"]


@router.get(access.TASK_PATH, dependencies=needs(access.READ_RUN))
def task_page(
    request: Request,
    task: Task,
    user: User,
    wanted: Annotated[Filter, Depends(page_filter)],
    paging: Annotated[Paging, Depends()],
    view: View = "",
    live: bool = False,
) -> Response:
    """The Workflow tab. With `live`, it gives only what changes while the task runs."""

    def draw() -> Response:
        state = task_instance(session, task).state
        run = find_run(session, task)
        if run is None:
            message = "This task runs no workflow, or it has not started yet."
            return render(
                request, "message.html", {"message": message, "polls": state not in ENDED_STATES}
            )
        values = _overview(run, user) | {
            "task_state": state,
            "polls": state not in ENDED_STATES,
            "wanted": wanted,
            "paging": paging,
        }
        progress = run.head.progress
        filled = {
            "questions": values["questions"],
            "failures": progress.failures,
            "items": progress.items,
        }
        default = next((name for name, entries in filled.items() if entries), "trace")
        values["view"] = view or default
        if live:
            return render(request, "live.html", values)
        try:
            values |= _details(run, view or default, wanted, paging)
        except UnreadableError as error:
            values["unreadable"] = str(error)
        return render(request, "task.html", values)

    with transaction() as session:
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


def _overview(run: TaskRun, user: compat.BaseUser) -> Json:
    summary, dag_id = run.summary(), run.address.dag_id
    earlier: list[Summary] = []
    with suppress(UnreadableError):
        earlier = [base.summary() for base in run.upstream_runs()]
    visits, errors = Counter[tuple[str | None, str]](), Counter[tuple[str | None, str]]()
    for step in summary.steps:
        visits[step.subgraph, step.node_id] += step.visits
        errors[step.subgraph, step.node_id] += step.errors
    may_read = access.may(user, access.READ_QUESTIONS, dag_id)
    questions = RunQuestions(run).questions() if may_read and run.head.progress.questions else []
    return {
        "task": run.address,
        "head": run.head,
        "progress": run.head.progress,
        "settings": run.record.settings,
        "gauges": run.record.gauges,
        "successor": run.successor(),
        "spending": sorted(summary.spending.items(), key=lambda pair: -pair[1].cost),
        "earlier_cost": run.earlier_cost(),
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
        "asking": Counter(question.request.node_id for question in questions),
        "chart": timeline.chart_of([*earlier, summary]),
        "plot": (timeline.WIDTH, timeline.HEIGHT),
        "questions": questions,
        "forms": forms_for(questions),
        "answerer": access.answerer_of(user),
        "may_answer": functools.cache(functools.partial(access.may, user, access.ANSWER)),
        "may_edit": access.may(user, access.EDIT_RUN, dag_id),
    }


def _details(run: TaskRun, view: str, wanted: Filter, paging: Paging) -> Json:
    if view == "failures":
        return {"page": item_page(run, replace(wanted, status="failed"), paging), "statuses": ()}
    if view == "items":
        return {"page": item_page(run, wanted, paging), "statuses": get_args(ItemStatus)[1:]}
    if view == "trace":
        return {"page": trace_page(run, wanted, paging), "statuses": get_args(TraceStatus)[1:]}
    if view == "item":
        barrier = _barrier(run, wanted.frame or ROOT)
        return {"page": trace_page(run, wanted, paging), "barrier": barrier}
    return {}


def _barrier(run: TaskRun, frame_id: str) -> Json | None:
    """The last entry of the step that this frame's writes were buffered for."""
    key = frame_id.rpartition(":")[0]
    found = [row for _, row in run.trace().rows(Filter(key=key))] if key else []
    return entry_of(found[-1]) if found else None


@router.get("/inbox")
def inbox_page(request: Request, user: User, mine: bool = False) -> Response:
    answerer = access.answerer_of(user)
    may_see = functools.cache(functools.partial(access.may, user, access.READ_QUESTIONS))
    with transaction() as session:
        found = all_questions(session, may_see)
    assigned = [q for q in found if q.request.assignees and answerer.may_answer(q.request)]
    values = {
        "forms": forms_for(assigned if mine else found),
        "counts": (len(found), len(assigned)),
        "mine": mine,
        "answerer": answerer,
        "may_answer": functools.cache(functools.partial(access.may, user, access.ANSWER)),
    }
    return render(request, "inbox.html", values)
