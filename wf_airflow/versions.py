"""All that differs between Airflow 3.3 and 3.4. Other modules ask `installed`.

We know a task's run by its address: DAG, DAG run, task, map index and iteration. In 3.3, an address
has one row in `task_instance`, one state store and one set of XComs. In 3.4 it can have several:

- Each try is a row with XComs of its own. The rows of earlier tries are archived.
- A mapped task, or a task in a group that repeats, is in a *region*, and its state store belongs to
  that region. A Clear can give the address a new region, and so an empty state store. It does that
  to the later iterations of a group, and to a task that was mapped before the upgrade to 3.4.
- A Clear in the UI or the REST API empties the state store, unless it is told to keep it.

`Airflow34` hides these, so that a run stays at its address through any Clear.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Final, Protocol
from urllib.parse import urlencode
from uuid import UUID

import airflow.sdk
from sqlalchemy import ColumnElement, Select, and_, case, delete, false, null, select, update

from wf_airflow import compat
from wf_core import lazy_exports

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

# What starts each key that we put into a state store or, for a stored run, into XComs.
PREFIX: Final = "wf."

# The private names that only 3.4 has. `compat.py` has those of both versions.
NEW_HOMES: Final = {
    "airflow.api_fastapi.core_api.routes.public": "task_instances",
    "airflow.models.dagrun": "lock_dag_runs",
    "airflow.models.dynamic_region": "DynamicRegion",
    "airflow.models.task_coordinates": "enclosing_loop public_map_index_expression",
    "airflow.models.task_state_store": "TaskStateStoreModel",
    "airflow.models.taskinstance": "apply_loop_clear_scope select_loop_clear_scope",
    "airflow.models.xcom": "build_xcom_read_query xcom_entity",
    "airflow.sdk.definitions._internal.loop": "get_enclosing_loop",
}
new: Final = lazy_exports(__name__, NEW_HOMES)


class Place(Protocol):
    """An `Address`, which this module cannot import."""

    @property
    def iteration(self) -> int | None: ...

    @property
    def ids(self) -> dict[str, Any]: ...


class Airflow33:
    """Airflow 3.3. A `ti` is a worker's task instance, and a `row` is the database's."""

    # Whether a Clear can take a run away from its task, so that the API server has to help.
    displaces_runs = False

    # In a DAG file, and on a worker.

    def repeating_group_of(self, task: Any) -> object:
        return None

    def iteration_of(self, ti: Any) -> int | None:
        return None

    def ui_query(self, ti_or_row: Any) -> str:
        """What a link to Airflow's page of a task in a repeating group needs after its path."""
        return ""

    # Where the database is.

    def coordinates(self) -> tuple[Any, Any]:
        """The map index and the iteration of a row, as SQL."""
        return compat.TaskInstance.map_index, null()

    def is_at(self, place: Place) -> ColumnElement[bool]:
        """Whether a row is at an address, as SQL."""
        is_there = _has(compat.TaskInstance, place.ids)
        return is_there if place.iteration is None else false()

    def with_earlier_tries(self, query: Any) -> Any:
        return query

    def last_try_number(self, row: Any) -> int:
        """The number of the try that ran last, for a task that has failed or waits to retry."""
        return int(row.try_number)

    def iteration_in_link(self, session: Session, place: Place, query: dict[str, str]) -> Any:
        """The iteration that a link with this `ui_query` shows, or None."""
        return None

    def state_scope(self, session: Session, place: Place) -> compat.TaskScope:
        """The state store that has this address's run, or that will have it."""
        return compat.TaskScope(**place.ids)

    def has_xcom(self, key: str, rows: Select[Any]) -> ColumnElement[bool]:
        """Whether a row has this XCom, as SQL. It is asked only about the ids in `rows`."""
        xcom, row = compat.XComModel, compat.TaskInstance
        same = {name: getattr(row, name) for name in ("dag_id", "run_id", "task_id", "map_index")}
        return select(xcom.key).where(xcom.key == key, _has(xcom, same)).exists()

    def get_xcom(self, session: Session, place: Place, key: str) -> Any:
        xcom = compat.XComModel
        return session.scalar(select(xcom.value).where(_has(xcom, place.ids), xcom.key == key))

    def set_xcom(self, session: Session, row: Any, key: str, value: Any) -> None:
        ids = {name: getattr(row, name) for name in ("dag_id", "run_id", "task_id", "map_index")}
        compat.XComModel.set(key, value, serialize=False, session=session, **ids)

    def delete_xcom(self, session: Session, place: Place, key: str) -> None:
        xcom = compat.XComModel
        session.execute(delete(xcom).where(_has(xcom, place.ids), xcom.key == key))

    def lock_for_clear(self, session: Session, dag_id: str, run_id: str) -> None:
        """Take the lock that Airflow's own Clear takes first."""

    def with_downstream(self, session: Session, dag: Any, rows: Sequence[Any]) -> list[Any]:
        """These rows of one DAG run, and those that Airflow would clear with them."""
        whole = {row.task_id for row in rows if row.map_index < 0}
        mapped = {(row.task_id, row.map_index) for row in rows if row.map_index >= 0}
        where = {"run_id": rows[0].run_id, "session": session}
        relatives = compat.find_relevant_relatives(
            whole, mapped, direction="downstream", dag=dag, **where
        )
        return list(dag.clear(dry_run=True, task_ids=[*whole, *mapped, *relatives], **where))

    def clear(self, session: Session, dag: Any, rows: Sequence[Any], *, latest: bool) -> None:
        """Clear these rows, with those downstream."""
        cleared = self.with_downstream(session, dag, rows)
        compat.clear_task_instances(cleared, session, run_on_latest_version=latest)


class Airflow34(Airflow33):
    """Airflow 3.4."""

    displaces_runs = True

    def repeating_group_of(self, task: Any) -> object:
        return new("get_enclosing_loop")(task)

    def iteration_of(self, ti: Any) -> int | None:
        loop = getattr(ti, "loop", None)
        return None if loop is None else int(loop.index)

    def ui_query(self, ti_or_row: Any) -> str:
        names = ("region_id", "region_index")
        return "?" + urlencode({name: getattr(ti_or_row, name) for name in names})

    def coordinates(self) -> tuple[Any, Any]:
        row: Any = compat.TaskInstance
        region = new("DynamicRegion")
        # A mapped task has a region of its own, which is inside its iteration's region.
        is_mapped = region.node_id == row.task_id
        iteration = select(case((is_mapped, region.parent_region_index), else_=row.region_index))
        iteration = iteration.where(region.id == row.region_id).correlate(row)
        return new("public_map_index_expression")(row), iteration.scalar_subquery()

    def is_at(self, place: Place) -> ColumnElement[bool]:
        row: Any = compat.TaskInstance
        ids, (map_index, iteration) = place.ids, self.coordinates()
        wanted = ids.pop("map_index")
        # The second condition adds nothing, but the database has an index for it.
        return and_(
            _has(row, ids),
            row.region_index.in_([wanted, place.iteration or wanted]),
            map_index == wanted,
            iteration == place.iteration,
        )

    def with_earlier_tries(self, query: Any) -> Any:
        return query.execution_options(include_all_attempts=True)

    def last_try_number(self, row: Any) -> int:
        return int(row.try_number - (row.state == "up_for_retry"))

    def iteration_in_link(self, session: Session, place: Place, query: dict[str, str]) -> Any:
        try:
            region = {
                "region_id": UUID(query["region_id"]),
                "region_index": int(query["region_index"][:9]),
            }
        except (KeyError, ValueError):
            return None
        ids = {name: value for name, value in place.ids.items() if name != "map_index"}
        found = select(self.coordinates()[1]).select_from(compat.TaskInstance)
        found = found.where(_has(compat.TaskInstance, ids | region)).limit(1)
        return session.scalar(self.with_earlier_tries(found))

    def state_scope(self, session: Session, place: Place) -> compat.TaskScope:
        if place.iteration is None and place.ids["map_index"] < 0:
            return compat.TaskScope(**place.ids)
        scopes = self._scopes(session, place)
        used = (scope for scope in scopes if _has_our_state(session, scope))
        return next(used, scopes[0]) if len(scopes) > 1 else scopes[0]

    def _scopes(self, session: Session, place: Place) -> list[compat.TaskScope]:
        """Each state store that the address has had. The current one is first."""
        row: Any = compat.TaskInstance
        query = select(row.dag_id, row.run_id, row.task_id, row.region_id, row.region_index)
        query = query.where(self.is_at(place)).order_by(row.working_set.is_(None), row.id.desc())
        found = dict.fromkeys(map(_scope_of, session.execute(self.with_earlier_tries(query))))
        # An address with no task instance has no state, and no task has the empty id.
        return list(found) or [compat.TaskScope("", "", "")]

    def has_xcom(self, key: str, rows: Select[Any]) -> ColumnElement[bool]:
        query, xcom = _xcoms_of(rows.correlate(None), key)
        return compat.TaskInstance.id.in_(query.with_only_columns(xcom.task_instance_id))

    def get_xcom(self, session: Session, place: Place, key: str) -> Any:
        """The newest value that any try has stored, as 3.3 would have it."""
        query, xcom = _xcoms_of(self._tries(place), key)
        newest = query.with_only_columns(xcom.value).order_by(xcom.timestamp.desc()).limit(1)
        return session.scalar(self.with_earlier_tries(newest))

    def set_xcom(self, session: Session, row: Any, key: str, value: Any) -> None:
        model: Any = compat.XComModel
        model.set_for_attempt(
            task_instance_id=row.id, key=key, value=value, serialize=False, session=session
        )

    def delete_xcom(self, session: Session, place: Place, key: str) -> None:
        model: Any = compat.XComModel
        model.delete_for_attempts(producer_ids=self._tries(place), key=key, session=session)

    def _tries(self, place: Place) -> Select[Any]:
        return select(compat.TaskInstance.id).where(self.is_at(place)).correlate(None)

    def lock_for_clear(self, session: Session, dag_id: str, run_id: str) -> None:
        new("lock_dag_runs")(session, [(dag_id, run_id)])

    def with_downstream(self, session: Session, dag: Any, rows: Sequence[Any]) -> list[Any]:
        scope = _loop_clear_scope(session, dag, rows)
        if scope is None:
            return super().with_downstream(session, dag, rows)
        row = compat.TaskInstance
        chosen = select(row).where(row.id.in_(scope.retry_ids | scope.archive_ids))
        return list(session.scalars(chosen))

    def clear(self, session: Session, dag: Any, rows: Sequence[Any], *, latest: bool) -> None:
        scope = _loop_clear_scope(session, dag, rows)
        if scope is None:
            super().clear(session, dag, rows, latest=latest)
        else:
            new("apply_loop_clear_scope")(scope, session=session, run_on_latest_version=latest)

    # Only 3.4 needs the rest. `server/keeping.py` uses it.

    def move_state_to_current_try(self, session: Session, place: Place) -> None:
        current: Any = self._scopes(session, place)[0]
        used = self.state_scope(session, place)
        if used != current:
            moved = update(new("TaskStateStoreModel")).where(_is_our_state(used))
            session.execute(moved.values(region_id=current.region_id))

    def move_xcoms_to_current_try(self, session: Session, place: Place, prefix: str) -> None:
        row = session.scalar(select(compat.TaskInstance).where(self.is_at(place)))
        if row is None:
            return
        query, xcom = _xcoms_of(self._tries(place).where(compat.TaskInstance.id != row.id), None)
        query = query.with_only_columns(xcom.key).where(
            xcom.key.startswith(prefix, autoescape=True)
        )
        for key in set(session.scalars(self.with_earlier_tries(query))):
            value = self.get_xcom(session, place, key)
            self.delete_xcom(session, place, key)
            self.set_xcom(session, row, key, value)

    def spare_our_state_on_clear(self) -> None:
        """Have a Clear treat each workflow task as if "Keep task state and resume" were ticked."""
        routes = new("task_instances")
        discard = routes._discard_task_state_store

        def discard_others(rows: Sequence[Any], session: Session, **options: Any) -> None:
            others = [row for row in rows if not _has_our_state(session, _scope_of(row))]
            discard(others, session, **options)

        routes._discard_task_state_store = discard_others

    def serve_keys(self, prefix: str, reply: Callable[[Session, Any, str], Any]) -> None:
        """Have `reply(session, row, rest of the key)` give the state keys that start so."""
        backend: Any = compat.get_state_backend()
        get = backend.get

        def get_or_reply(scope: Any, key: str, **options: Any) -> Any:
            session = options.get("session")
            if session and key.startswith(prefix) and isinstance(scope, compat.TaskScope):
                row = session.scalar(select(compat.TaskInstance).filter_by(**_columns_of(scope)))
                if row is not None:
                    return json.dumps(reply(session, row, key.removeprefix(prefix)))
            return get(scope, key, **options)

        backend.get = get_or_reply


def _has(model: Any, values: dict[str, Any]) -> ColumnElement[bool]:
    return and_(*(getattr(model, name) == value for name, value in values.items()))


def _columns_of(scope_or_row: Any) -> dict[str, Any]:
    names = ("dag_id", "run_id", "task_id", "region_id", "region_index")
    return {name: getattr(scope_or_row, name) for name in names}


def _scope_of(row: Any) -> compat.TaskScope:
    return compat.TaskScope(**_columns_of(row))


def _is_our_state(scope: compat.TaskScope) -> ColumnElement[bool]:
    state = new("TaskStateStoreModel")
    return and_(_has(state, _columns_of(scope)), state.key.startswith(PREFIX))


def _has_our_state(session: Session, scope: compat.TaskScope) -> bool:
    keys = select(new("TaskStateStoreModel").key).where(_is_our_state(scope))
    return session.scalar(keys.limit(1)) is not None


def _xcoms_of(row_ids: Select[Any], key: str | None) -> tuple[Any, Any]:
    """A query for these rows' XComs, and the entity that has its columns."""
    query = new("build_xcom_read_query")(producer_ids=row_ids, key=key)
    return query, new("xcom_entity")(query)


def _loop_clear_scope(session: Session, dag: Any, rows: Sequence[Any]) -> Any:
    """Airflow chooses what to clear in another way if the DAG has a group that repeats."""
    if not any(map(new("enclosing_loop"), dag.tasks)):
        return None
    return new("select_loop_clear_scope")(rows, include_setups_and_teardowns=True, session=session)


# Version 1.4 of the Task SDK comes with Airflow 3.4.
_IS_3_4: Final = tuple(map(int, airflow.sdk.__version__.split(".")[:2])) >= (1, 4)
installed: Final = Airflow34() if _IS_3_4 else Airflow33()
