"""The lists that the routes and the pages share, and the query parameters of each."""

from dataclasses import dataclass
from typing import Annotated, Final, Literal

from fastapi import Query
from msgspec.structs import asdict

from wf_airflow.server.database import task_state
from wf_airflow.server.runs import TaskRun
from wf_core.platform import FAILURES, Filter, Json, Page, Row, decode, entry_of, failures_in

TraceStatus = Literal["", "completed", "failed", "retried"]
ItemStatus = Literal["", "completed", "failed", "running", "waiting", "stopped"]

StepId = Annotated[str, Query(description="Only this step, or for items this loop.")]
FrameId = Annotated[str, Query(description="Only what is inside this frame, such as root:each:7.")]
Search = Annotated[str, Query(max_length=500, description="Only what holds this text.")]
Cursor = Annotated[str, Query(pattern=r"^\d{0,15}$", description="A `next_cursor`.")]
Cause = Annotated[str, Query(description="With status=failed: only items that have this cause.")]

# By the task's state: the status of an item that was running when the run was last stored.
_STILL_OPEN: Final[dict[str | None, str]] = {
    "running": "running",
    "deferred": "waiting",
    "up_for_reschedule": "waiting",
}


@dataclass
class Paging:
    limit: Annotated[int, Query(ge=1, le=1000)] = 50
    cursor: Cursor = ""

    @property
    def start(self) -> int:
        return int(self.cursor or 0)


def trace_filter(
    node_id: StepId = "", status: TraceStatus = "", q: Search = "", frame_id: FrameId = ""
) -> Filter:
    return Filter(node_id, status, q, frame_id)


def item_filter(
    node_id: StepId = "",
    status: ItemStatus = "",
    q: Search = "",
    frame_id: FrameId = "",
    cause: Cause = "",
) -> Filter:
    return Filter(node_id, status, q, frame_id, cause)


def page_filter(
    node_id: StepId = "",
    status: TraceStatus | ItemStatus = "",
    q: Search = "",
    frame_id: FrameId = "",
    cause: Cause = "",
) -> Filter:
    """The filter of the Workflow tab, which shows either list."""
    return Filter(node_id, status, q, frame_id, cause)


def shown_entry(number: int, row: Row) -> Json:
    """An item's first row is in its loop's frame, and has the item's own as its key."""
    return entry_of(row) | {"row": number, "key": row.key}


def trace_page(run: TaskRun, wanted: Filter, paging: Paging) -> Page[Json]:
    rows = run.trace().rows(wanted, paging.start)
    return Page.of(((at, shown_entry(at, row)) for at, row in rows), paging.limit)


def item_page(run: TaskRun, wanted: Filter, paging: Paging) -> Page[Json]:
    """A page of items. Failed ones have a list of their own, so finding them reads no trace."""
    runs = [*run.upstream_runs(), run.stored]
    if wanted.status == "failed":
        listed = Page.of(failures_in(runs, wanted, paging.start), paging.limit)
        shown = [asdict(f) | {"status": "failed", "item": decode(f.item)} for f in listed.entries]
        return Page(shown, listed.next_cursor)
    failed = {failure.frame_id for _, failure in failures_in(runs, Filter())}
    state = task_state(run.session, run.address)
    trace, summary = run.trace(), run.summary()
    items = trace.items(wanted, summary, failed, paging.start, _STILL_OPEN.get(state, "stopped"))
    page: Page[Json] = Page.of(((at, item | {"row": at}) for at, item in items), paging.limit)
    completed = [item for item in page.entries if item["status"] == "completed"]
    loops = {item["frame_id"]: item["loop"] for item in completed}
    results = trace.results(loops, summary, completed[0]["row"] if completed else 0)
    for item in page.entries:
        item["result_row"], item["result"] = results.get(item["frame_id"], (None, None))
    return page


def outputs_of(run: TaskRun) -> list[Json]:
    """The folders that its loops have written, each with its file of failed items."""
    return [{"folder": url, "failures": f"{url}/{FAILURES}"} for url in run.head.outputs]
