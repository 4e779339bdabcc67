"""A deferred task's entry under Airflow's Required Actions.

Airflow freezes a request's text and form, so ours only points to the questions. A task can open
one, but only a trigger can close it.
"""

from __future__ import annotations

from http import HTTPStatus
from typing import Any, Final
from uuid import UUID

from airflow.sdk.exceptions import AirflowRuntimeError

from wf_airflow import compat
from wf_airflow.links.workflow import tab_url
from wf_airflow.state.address import Address
from wf_airflow.state.supervisor import SDK_LOCK, send_from_trigger, status_of

_ACKNOWLEDGE: Final = "Check for answers now"


def open_request(ti: Any) -> None:
    address = Address.of(ti)
    with SDK_LOCK:
        compat.upsert_hitl_detail(
            ti_id=ti.id,
            options=[_ACKNOWLEDGE],
            subject="A workflow is waiting for answers",
            body=(
                f"Answer its questions on the [Workflow tab]({tab_url(ti)}), or with "
                f"`airflow wf answer {address.arguments}`. A reply here answers nothing."
            ),
            params={},
        )


async def close_request(ti_id: str) -> None:
    reply = compat.UpdateHITLDetail(
        ti_id=UUID(ti_id), chosen_options=[_ACKNOWLEDGE], params_input={}
    )
    try:
        await send_from_trigger(reply)
    except AirflowRuntimeError as error:
        if status_of(error) != HTTPStatus.CONFLICT:  # That says that someone has replied already.
            raise
