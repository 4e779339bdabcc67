"""Wakes a deferred workflow task when an answer has come, or at a time."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import AsyncIterator
from typing import Any, Final

from airflow.triggers.base import BaseTrigger, TriggerEvent

from wf_airflow.state.address import Address
from wf_airflow.state.inbox import ANSWER_COUNT_XCOM
from wf_airflow.state.supervisor import XComs
from wf_airflow.triggers.required_action import close_request

POLL_SECONDS: Final = 2.0


class WorkflowTrigger(BaseTrigger):
    """Wakes a deferred workflow task when it has new answers, or at a time.

    Its event carries nothing: answers stay in the store, so a lost event loses none.
    """

    def __init__(
        self,
        *,
        ti_id: str,
        address: list[Any],
        not_before: float,
        answers_seen: int | None,
        wake_at: float | None,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.ti_id = ti_id
        self.address = address
        self.not_before = not_before
        self.answers_seen = answers_seen
        self.wake_at = wake_at

    def serialize(self) -> tuple[str, dict[str, Any]]:
        names = ("ti_id", "address", "not_before", "answers_seen", "wake_at")
        return f"{__name__}.WorkflowTrigger", {name: getattr(self, name) for name in names}

    async def run(self) -> AsyncIterator[TriggerEvent]:
        await asyncio.sleep(self.not_before - time.time())
        wake_at = math.inf if self.wake_at is None else self.wake_at
        while time.time() < wake_at and not await self._has_new_answers():
            await asyncio.sleep(min(POLL_SECONDS, wake_at - time.time()))
        if self.answers_seen is not None:
            try:
                await close_request(self.ti_id)
            except Exception:
                self.log.warning(
                    "The Required Action could not be closed. The task wakes all the same.",
                    exc_info=True,
                )
        yield TriggerEvent({})

    async def _has_new_answers(self) -> bool:
        if self.answers_seen is None:
            return False
        try:
            count = await XComs(Address(*self.address)).aget(ANSWER_COUNT_XCOM)
        except Exception:
            # A trigger that raises fails its task, and the API server may only be restarting.
            self.log.warning("Could not look for answers, and will look again.", exc_info=True)
            return False
        return isinstance(count, int) and count > self.answers_seen
