"""Who is asking, about which task, and whether they may. Airflow checks no plugin route itself."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable
from typing import Annotated, Any, Final, TypeVar
from urllib.parse import urlsplit

from airflow.sdk import conf
from fastapi import Depends, Query, Request
from pydantic import BaseModel, BeforeValidator, ValidationError

from wf_airflow import compat
from wf_airflow.server.answers import Answerer
from wf_airflow.server.database import RefusedError
from wf_airflow.state.address import Address
from wf_core.platform import fault_of

M = TypeVar("M", bound=BaseModel)

TASK_PATH: Final = "/dags/{dag_id}/dagRuns/{run_id}/tasks/{task_id}"
# The routes under this may change in any release, together with the script.
OWN: Final = "/pages"
MAX_BODY_BYTES: Final = 16_000_000

_ENTITIES: Final = compat.DagAccessEntity
READ_RUN: Final = ("GET", _ENTITIES.TASK_INSTANCE)
EDIT_RUN: Final = ("PUT", _ENTITIES.TASK_INSTANCE)
READ_QUESTIONS: Final = ("GET", _ENTITIES.HITL_DETAIL)
ANSWER: Final = ("PUT", _ENTITIES.HITL_DETAIL)

User = Annotated[compat.BaseUser, Depends(compat.get_user)]


def needs(permission: Any) -> list[Any]:
    """A route's dependencies: Airflow's own check for the DAG in its path."""
    return [Depends(compat.requires_access_dag(*permission))]


def may(user: compat.BaseUser, permission: Any, dag_id: str) -> bool:
    details = compat.DagDetails(id=dag_id, team_name=compat.DagModel.get_team_name(dag_id))
    return compat.get_auth_manager().is_authorized_dag(
        method=permission[0], access_entity=permission[1], details=details, user=user
    )


def may_in(user: compat.BaseUser, permission: Any) -> Callable[[str], bool]:
    """Says for a DAG's id whether the user has this permission there."""
    return functools.cache(functools.partial(may, user, permission))


def answerer_of(user: compat.BaseUser) -> Answerer:
    """The user, as someone who answers questions.

    An assignee is a user's name, or an id as Airflow's own requests take it.
    """

    def is_among(assignees: list[str]) -> bool:
        return user.get_name() in assignees or compat.get_auth_manager().is_authorized_hitl_task(
            assigned_users=set(assignees), user=user
        )

    known = functools.cache(lambda assignees: is_among(list(assignees)))
    return Answerer(user.get_name(), lambda assignees: known(tuple(assignees)))


def _unmapped_as_minus_one(map_index: object) -> object:
    """Airflow's UI leaves its placeholder in the link of a task that is not mapped."""
    return -1 if map_index in ("{MAP_INDEX}", "") else map_index


MapIndex = Annotated[int, Query(ge=-1, lt=10**9), BeforeValidator(_unmapped_as_minus_one)]
Iteration = Annotated[int | None, Query(ge=1, lt=10**9)]


def _address(
    dag_id: str, run_id: str, task_id: str, map_index: MapIndex = -1, iteration: Iteration = None
) -> Address:
    return Address(dag_id, run_id, task_id, map_index, iteration)


Task = Annotated[Address, Depends(_address)]


async def _body(request: Request) -> bytes:
    """Read the body of a request that writes. One that another site may have sent is refused."""
    headers = request.headers
    if not headers.get("authorization", "").lower().startswith("bearer "):
        hosts = (
            headers.get("host"),
            urlsplit(conf.get("api", "base_url", fallback="") or "").netloc,
        )
        site, origin = headers.get("sec-fetch-site"), headers.get("origin")
        is_ours = (
            site == "same-origin"
            if site
            else origin is None or urlsplit(origin).netloc in filter(None, hosts)
        )
        if not is_ours or not headers.get("content-type", "").startswith("application/json"):
            raise RefusedError(
                403, "This may be a cross-site request. Send JSON with a bearer token."
            )
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise RefusedError(
                413, f"The request is too large, at over {MAX_BODY_BYTES:,} bytes. Split it."
            )
    return bytes(body)


Body = Annotated[bytes, Depends(_body)]


def parse_body(body: bytes, model: type[M]) -> M:
    try:
        return model.model_validate(json.loads(body))
    except ValidationError as error:
        raise RefusedError(422, f"The request does not fit, at {fault_of(error)}") from None
    except (ValueError, RecursionError) as error:
        raise RefusedError(422, f"The request is not usable JSON: {error}.") from None
