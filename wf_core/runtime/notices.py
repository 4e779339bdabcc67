"""Logs why a run hardly moves: its calls take long, or a loop is paused for an outage."""

from __future__ import annotations

import asyncio
import contextvars
import logging
import math
import time
from collections.abc import Callable
from typing import Final

from wf_core.machine.context import Stats
from wf_core.monitor import longest_calls
from wf_core.storage.wording import describe_calls, describe_outage

log = logging.getLogger(__name__)

LOOK_SECONDS: Final = 0.5
# The log names calls that have been in flight for this long, and repeats a notice this seldom.
LONG_CALL_SECONDS: Final = 30.0
REPEAT_SECONDS: Final = 60.0


class Notices:
    def __init__(self, stats: Stats, mask: Callable[[str], str]) -> None:
        self._stats = stats
        self._mask = mask
        self._timer: asyncio.TimerHandle | None = None
        self._logged_at: dict[str, float] = {}
        self._variables = contextvars.copy_context()

    def start(self, loop: asyncio.AbstractEventLoop) -> None:
        self._timer = loop.call_later(LOOK_SECONDS, self._look, loop, context=self._variables)

    def stop(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._log_outages()

    def _look(self, loop: asyncio.AbstractEventLoop) -> None:
        now = time.time()
        calls = [
            call for call in longest_calls(self._stats) if now > call.since + LONG_CALL_SECONDS
        ]
        if calls:
            self._log("calls", describe_calls(calls, now))
        self._log_outages()
        self.start(loop)

    def _log_outages(self) -> None:
        for outage in self._stats.outages.values():
            self._log(f"outage of {outage.loop}", describe_outage(outage, time.time()))

    def _log(self, topic: str, text: str) -> None:
        if time.monotonic() > self._logged_at.get(topic, -math.inf) + REPEAT_SECONDS:
            self._logged_at[topic] = time.monotonic()
            log.warning("%s", self._mask(text))
