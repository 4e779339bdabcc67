"""A task's own way to its state store and to XComs: through its supervisor."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, Final

from airflow.sdk import NEVER_EXPIRE, conf  # type: ignore[attr-defined]
from airflow.sdk.exceptions import AirflowRuntimeError, ErrorType

from wf_airflow import compat
from wf_airflow.state.address import Address
from wf_airflow.state.text import TextStore
from wf_airflow.versions import PREFIX, installed
from wf_core.platform import HEAD_SLOTS, FencedError, StoreError

# One request at a time. The channel of `dag.test()` has no lock of its own.
SDK_LOCK: Final = threading.RLock()

# What starts the state keys that the API server answers itself. See `server/keeping.py`.
REQUEST: Final = f"{PREFIX}request:"

_GONE: Final = (HTTPStatus.NOT_FOUND, HTTPStatus.GONE)


def _send(message: Any) -> Any:
    with SDK_LOCK:
        return _checked(compat.task_runner.SUPERVISOR_COMMS.send(message))


class _ThreadedChannel:
    """The SDK's channel to the supervisor, with every request made by a blocking call.

    The SDK's own async request holds a lock while it needs the event loop. A blocking request on
    that loop, such as `Variable.get` in a body, would then wait for ever.
    """

    def __init__(self, channel: Any) -> None:
        self._channel = channel

    def __getattr__(self, name: str) -> Any:
        return getattr(self._channel, name)

    def send(self, msg: Any) -> Any:
        with SDK_LOCK:
            return self._channel.send(msg)

    async def asend(self, msg: Any) -> Any:
        return await asyncio.to_thread(self.send, msg)


@contextmanager
def sdk_safe_on_event_loop() -> Iterator[None]:
    """Let bodies and async handlers use Variables, Connections and hooks, blocking or async."""
    runner: Any = compat.task_runner
    channel = runner.SUPERVISOR_COMMS
    runner.SUPERVISOR_COMMS = _ThreadedChannel(channel)
    try:
        yield
    finally:
        runner.SUPERVISOR_COMMS = channel


async def send_from_trigger(message: Any) -> Any:
    return _checked(await compat.task_runner.SUPERVISOR_COMMS.asend(message))


def _checked(reply: Any) -> Any:
    """Raise if a reply is an error.

    The SDK raises for some errors, and gives others as the reply. None is a missing key.
    """
    if not isinstance(reply, compat.ErrorResponse):
        return reply
    if reply.error is ErrorType.TASK_STORE_NOT_FOUND:
        return None
    raise AirflowRuntimeError(reply)


def status_of(error: AirflowRuntimeError) -> object:
    """The HTTP status with which Airflow's API refused, if it did."""
    return (error.error.detail or {}).get("status_code")


def _ask_server(ti_id: Any, request: str) -> list[Any]:
    """The reply in a list. That is empty if the server has not loaded our plugin, or need not."""
    return (installed.displaces_runs and OwnState(ti_id).get(REQUEST + request)) or []


def restore_run(ti: Any, dag_run: Any) -> None:
    """Have the task's run put back within its reach, if a Clear has displaced it."""
    if not installed.displaces_runs or _ask_server(ti.id, "restore"):
        return
    address = Address.of(ti)
    may_have_moved = dag_run.clear_number and (address.iteration or address.map_index >= 0)
    if may_have_moved and not any(TextStore(OwnState(ti.id)).read(name) for name in HEAD_SLOTS):
        raise StoreError(
            "A Clear may have moved this task's run, and only wf-airflow's plugin can find it. "
            "The API server has not loaded that plugin, so the task stops before it pays again. "
            "Install wf-airflow there, start it with `--apps all`, and clear this task."
        )


def has_successor_delivered(ti_id: Any) -> bool:
    """For a sensor or merge task whose XComs a Clear has taken away."""
    return any(_ask_server(ti_id, "successor"))


def task_state(ti_id: Any, address: Address) -> str | None:
    """The state of a task instance of this DAG run, as Airflow's database has it now."""
    # Airflow itself tells only the state in the latest iteration.
    if address.iteration:
        for state in _ask_server(ti_id, f"state:{address.map_index}:{address.task_id}"):
            return state and str(state)
    message = compat.GetTaskStates(
        dag_id=address.dag_id,
        run_ids=[address.run_id],
        task_ids=[address.task_id],
        map_index=address.map_index,
    )
    states: dict[str, str | None] = _send(message).task_states.get(address.run_id, {})
    return next(iter(states.values()), "removed")


@dataclass(frozen=True)
class OwnState:
    """The task's state store in Airflow's database, where the server can read it.

    The public accessor would hand each value to `[workers] state_store_backend`, where one is set.
    """

    ti_id: Any

    def __str__(self) -> str:
        return "the task state store"

    def get(self, key: str) -> Any:
        reply = _send(compat.GetTaskStateStore(ti_id=self.ti_id, key=key))
        return None if reply is None else reply.value

    def set(self, key: str, value: Any) -> None:
        self._change(
            compat.SetTaskStateStore(ti_id=self.ti_id, key=key, value=value, expires_at=None)
        )

    def delete(self, key: str) -> None:
        self._change(compat.DeleteTaskStateStore(ti_id=self.ti_id, key=key))

    def _change(self, message: Any) -> None:
        try:
            _send(message)
        except AirflowRuntimeError as error:
            if status_of(error) not in _GONE:
                raise
            raise FencedError(
                "This try was cleared or replaced, so it stops. A newer try carries the run on."
            ) from None


@dataclass(frozen=True)
class OffloadedState:
    """The task's state store as `[workers] state_store_backend` keeps it."""

    accessor: Any

    def __str__(self) -> str:
        return "the workers' state store backend"

    def get(self, key: str) -> Any:
        with SDK_LOCK:
            return self.accessor.get(key)

    def set(self, key: str, value: Any) -> None:
        with SDK_LOCK:
            self.accessor.set(key, value, retention=NEVER_EXPIRE)

    def delete(self, key: str) -> None:
        with SDK_LOCK:
            self.accessor.delete(key)


def is_state_offloaded() -> bool:
    return bool(conf.get("workers", "state_store_backend", fallback=""))


@dataclass(frozen=True)
class XComs:
    """A task instance's XComs as the database holds them, whatever the XCom backend."""

    owner: Address

    def __str__(self) -> str:
        return f'the XComs of "{self.owner.task_id}"'

    def get(self, key: str) -> Any:
        return _send(compat.GetXCom(key=key, **self.owner.ids)).value

    async def aget(self, key: str) -> Any:
        message = compat.GetXCom(key=key, **self.owner.ids)
        return (await send_from_trigger(message)).value

    def set(self, key: str, value: Any) -> None:
        _send(compat.SetXCom(key=key, value=value, **self.owner.ids))

    def delete(self, key: str) -> None:
        _send(compat.DeleteXCom(key=key, **self.owner.ids))
