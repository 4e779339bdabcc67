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
from msgspec.structs import asdict

from wf_airflow import compat
from wf_airflow.state.address import Address
from wf_core.platform import FencedError

# One request at a time. The channel of `dag.test()` has no lock of its own.
SDK_LOCK: Final = threading.RLock()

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


def task_state(address: Address) -> str | None:
    """A task instance's state, as Airflow's database has it now."""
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
        return _send(compat.GetXCom(key=key, **asdict(self.owner))).value

    async def aget(self, key: str) -> Any:
        message = compat.GetXCom(key=key, **asdict(self.owner))
        return (await send_from_trigger(message)).value

    def set(self, key: str, value: Any) -> None:
        _send(compat.SetXCom(key=key, value=value, **asdict(self.owner)))

    def delete(self, key: str) -> None:
        _send(compat.DeleteXCom(key=key, **asdict(self.owner)))
