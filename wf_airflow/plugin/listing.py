"""The lists that the routes and the pages share, and how a request filters them."""

from dataclasses import dataclass
from typing import Annotated, Final

from fastapi import Depends, Query
from msgspec.structs import asdict

from wf_airflow.server.database import RefusedError
from wf_airflow.server.runs import TaskRun
from wf_core.errors import suggest
from wf_core.storage.browsing import TRACE_STATUSES, Filter, Page, entry_of, failures_in
from wf_core.values import Json, decode

ITEM_STATUSES: Final = ("completed", "failed", "running", "waiting")


@dataclass
class Listing:
    limit: Annotated[int, Query(ge=1, le=1000)] = 50
    cursor: Annotated[str, Query(pattern=r"^\d{0,15}$")] = ""
    node_id: str = ""
    status: str = ""
    q: Annotated[str, Query(max_length=500)] = ""
    frame_id: str = ""
    cause: str = ""

    @property
    def start(self) -> int:
        return int(self.cursor or 0)

    def filter(self, statuses: tuple[str, ...]) -> Filter:
        if self.status and self.status not in statuses:
            raise RefusedError(
                422, f'There is no status "{self.status}". {suggest(self.status, statuses)}'
            )
        return Filter(self.node_id, self.status, self.q, self.frame_id, self.cause)

    def trace(self, run: TaskRun) -> Page[Json]:
        page = Page.of(run.trace().rows(self.filter(TRACE_STATUSES), self.start), self.limit)
        return Page([entry_of(row) for row in page.entries], page.next_cursor)

    def items(self, run: TaskRun) -> Page[Json]:
        """Failed items have a list of their own, so finding them reads no trace."""
        wanted, failures = self.filter(ITEM_STATUSES), run.stored.attachment("failures") or b""
        if self.status == "failed":
            page = Page.of(failures_in(failures, wanted, self.start), self.limit)
            shown = [asdict(f) | {"status": "failed", "item": decode(f.item)} for f in page.entries]
            return Page(shown, page.next_cursor)
        failed = {failure.frame_id for _, failure in failures_in(failures, Filter())}
        return Page.of(run.trace().items(wanted, run.summary(), failed, self.start), self.limit)


Listed = Annotated[Listing, Depends()]
