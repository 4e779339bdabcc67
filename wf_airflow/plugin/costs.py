"""The Costs page, and its routes. People get only the DAGs whose runs they may read."""

from dataclasses import dataclass
from datetime import date
from typing import Annotated, Final

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import BeforeValidator

from wf_airflow.plugin import access
from wf_airflow.plugin.access import User
from wf_airflow.plugin.rendering import json_response, render
from wf_airflow.server import exports
from wf_airflow.server.costs import FIGURES, Costs, groups_in
from wf_airflow.server.database import transaction
from wf_core.platform import Json

router = APIRouter()

# A form sends an empty field as empty text.
_Day = Annotated[date | None, BeforeValidator(lambda given: given or None)]
_By = Annotated[str, Query(description="Some of day, dag, task and handler, with commas.")]
_ROWS_SHOWN: Final = 100
_MAX_BARS: Final = 120


def _costs(
    user: User,
    first: Annotated[_Day, Query(alias="from", description="Default: 29 days earlier.")] = None,
    last: Annotated[_Day, Query(alias="to", description="Default: today, in UTC.")] = None,
    dag: Annotated[str, Query(description="Only this DAG.")] = "",
) -> Costs:
    may_read = access.may_in(user, access.READ_RUN)
    with transaction() as session:
        return Costs.read(session, first, last, lambda each: dag in ("", each) and may_read(each))


_Costs = Annotated[Costs, Depends(_costs)]


@router.get("/api/costs")
def get_costs(costs: _Costs, by: _By = "dag") -> Response:
    return json_response(costs.as_json(groups_in(by)))


@router.get("/api/costs/export")
def export_costs(costs: _Costs, by: _By = "day,task,handler") -> Response:
    groups = groups_in(by)
    headers = {"Content-Disposition": 'attachment; filename="costs.csv"'}
    lines = exports.as_csv(costs.by(groups), [*groups, *FIGURES])
    return StreamingResponse(lines, 200, headers, "text/csv")


@router.get("/costs")
def costs_page(request: Request, costs: _Costs, by: _By = "dag", dag: str = "") -> Response:
    groups = groups_in(by)
    rows = costs.by(groups)
    values = {
        "costs": costs,
        "by": by,
        "dag": dag,
        "groups": groups,
        "rows": rows[-_ROWS_SHOWN:] if "day" in groups else rows[:_ROWS_SHOWN],
        "row_count": len(rows),
        "dags": sorted({where["dag"] for where, _ in costs.lines} | {dag} - {""}),
        "bars": _bars_of(costs),
    }
    return render(request, "costs.html", values)


@dataclass
class _Bar:
    first: date
    last: date
    cost: float = 0.0
    saved: float = 0.0
    unpriced: int = 0


def _bars_of(costs: Costs) -> list[_Bar]:
    """One for each day, or in a long period for several days."""
    first, last = costs.first.toordinal(), costs.last.toordinal()
    days = (last - first) // _MAX_BARS + 1
    bars = [
        _Bar(date.fromordinal(start), date.fromordinal(min(start + days - 1, last)))
        for start in range(first, last + 1, days)
    ]
    row: Json
    for row in costs.by(["day"]):
        bar = bars[(date.fromisoformat(row["day"]).toordinal() - first) // days]
        bar.cost, bar.saved = bar.cost + row["cost"], bar.saved + row["saved"]
        bar.unpriced += row["unpriced"]
    return bars
