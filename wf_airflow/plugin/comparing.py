"""The Compare view of the Workflow tab, and its routes."""

from collections.abc import Iterator
from typing import Annotated, Any, Final, Literal

from fastapi import APIRouter, Depends, Query, Response
from msgspec.structs import asdict

from wf_airflow.plugin import access
from wf_airflow.plugin.access import Task, needs
from wf_airflow.plugin.api import Format, download
from wf_airflow.plugin.listing import Paging
from wf_airflow.plugin.rendering import json_response
from wf_airflow.server.comparing import Pair, other_runs, pair_of
from wf_airflow.server.database import RefusedError, transaction
from wf_airflow.server.runs import TaskRun, retry_read
from wf_core.platform import GROUPS, ITEM_FIELDS, Comparison, Json, Page, fields_in

router = APIRouter(prefix=f"/api{access.TASK_PATH}/compare", dependencies=needs(access.READ_RUN))

Against = Annotated[str, Query(description="A DAG run's id. Default: the previous successful one.")]
Group = Literal["", "changed", "new", "gone", "failed", "fixed", "same", "still_failed", "unknown"]

_NOT_READY: Final = "These runs are large, and are being compared. Ask again in a few seconds."
_FIELDS_SHOWN: Final = 30


@router.get("")
def get_comparison(
    task: Task, paging: Annotated[Paging, Depends()], against: Against = "", group: Group = ""
) -> Response:
    """The status is 202 while large runs are being compared."""

    def view() -> Response:
        pair = pair_of(session, task, against)
        comparison = _require_ready(pair)
        reply = {"against": pair.earlier.address.run_id, **asdict(comparison.report)}
        if group:
            page = _page_of(pair, comparison, group, paging)
            reply |= {
                "items": page.entries,
                "next_cursor": page.next_cursor and str(page.next_cursor),
            }
        return json_response(reply)

    with transaction() as session:
        return retry_read(view)


@router.get("/export")
def export_comparison(
    task: Task, against: Against = "", group: Group = "", format: Format = "jsonl"
) -> Response:
    """One group, or all."""

    def entries_of(run: TaskRun) -> Iterator[Json]:
        pair = pair_of(run.session, task, against)
        comparison = _require_ready(pair)
        runs, groups = pair.runs(), [group] if group else GROUPS
        return (entry for each in groups for entry in comparison.entries(*runs, each))

    return download(task, entries_of, "comparison", format, ITEM_FIELDS)


def _require_ready(pair: Pair) -> Comparison:
    if (comparison := pair.comparison()) is None:
        raise RefusedError(202, _NOT_READY)
    return comparison


def _page_of(pair: Pair, comparison: Comparison, group: str, paging: Paging) -> Page[Json]:
    entries = comparison.entries(*pair.runs(), group, paging.start, paging.limit + 1)
    return Page.of(enumerate(entries, paging.start), paging.limit)


def compare_view(run: TaskRun, against: str, group: str, paging: Paging) -> Json:
    offered = other_runs(run.session, run.address)
    values: Json = {"offered": offered, "against": against, "report": None, "problem": None}
    try:
        pair = pair_of(run.session, run.address, against)
    except RefusedError as error:
        return values | {"problem": str(error)}
    values["against"] = pair.earlier.address.run_id
    if (comparison := pair.comparison()) is None:
        return values
    group = group or next((name for name in GROUPS if getattr(comparison.report, name)), "changed")
    page = _page_of(pair, comparison, group, paging)
    for entry in page.entries if group == "changed" else ():
        entry["sides"] = _side_by_side(entry["earlier"], entry["later"], entry["fields"])
    return values | {"report": comparison.report, "group": group, "page": page, "pair": pair}


def _side_by_side(earlier: Any, later: Any, changed: list[str]) -> list[tuple[str, list[Any]]]:
    """Each field's name, and its value in each run if it has one. The changed ones come first."""
    sides = dict(fields_in(earlier)), dict(fields_in(later))
    names = list(dict.fromkeys([*changed, *sides[1], *sides[0]]))[:_FIELDS_SHOWN]
    return [(name, [[side[name]] if name in side else [] for side in sides]) for name in names]
