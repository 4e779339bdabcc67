"""The task's event loop: it drives the run, and meanwhile serves answers, reports and stops it."""

from __future__ import annotations

import asyncio
import itertools
import logging
import math
import time
from dataclasses import dataclass, field
from typing import Final

from airflow.sdk.exceptions import AirflowRuntimeError

from wf_airflow.options import config
from wf_airflow.options.budget import is_pooled
from wf_airflow.state.address import Address
from wf_airflow.state.record import TaskRecord
from wf_airflow.state.supervisor import task_state
from wf_airflow.worker.answers import AnswerService
from wf_airflow.worker.idleness import Idleness
from wf_airflow.worker.progress import ProgressReporter
from wf_airflow.worker.signals import DRAIN_SECONDS, POLL_SECONDS, StopSignal
from wf_core.platform import AsyncDriver, Session

log = logging.getLogger(__name__)

SERVE_SECONDS: Final = 1.0
# On a slow API, the pause between two looks at the task's state grows up to this.
_MAX_PAUSE_SECONDS: Final = 10.0
# While calls are in flight, the inbox is read only in every third round, to spare Airflow's API.
_ROUNDS_PER_INBOX: Final = 3


@dataclass
class TaskLoop:
    """Runs the driver. Beside it, asyncio tasks serve people, report, and watch for a stop."""

    session: Session
    answers: AnswerService
    reporter: ProgressReporter
    record: TaskRecord
    stop: StopSignal
    time_slice: float | None
    address: Address
    _should_defer: bool = field(default=False, init=False)

    async def run(self, driver: AsyncDriver) -> None:
        is_over = asyncio.Event()
        watching = asyncio.create_task(self._watch(driver))
        serving = asyncio.create_task(self._serve(driver, is_over))
        reporting = asyncio.create_task(self._report(driver, is_over))
        for task in (serving, reporting):
            task.add_done_callback(lambda _: None if is_over.is_set() else driver.stop())
        try:
            while True:
                await driver.run(config.MAX_SLEEP_SECONDS.number())
                delivered = self.answers.delivered
                await self.answers.serve(driver)
                if self.answers.delivered == delivered:
                    break
        finally:
            is_over.set()
            watching.cancel()
            self.record.gauges.in_flight, self.record.gauges.peak = 0, driver.peak
            self.record.gauges.held_back_by = []
            await asyncio.gather(serving, reporting)
        await self.answers.notify(driver)

    async def _report(self, driver: AsyncDriver, is_over: asyncio.Event) -> None:
        """This makes no request, so it goes on while Airflow's API does not answer."""
        gauges = self.record.gauges
        while not await _is_set_within(is_over, SERVE_SECONDS):
            gauges.in_flight, gauges.peak = driver.in_flight, driver.peak
            gauges.held_back_by = driver.held_back_by()
            self.reporter.update()

    async def _serve(self, driver: AsyncDriver, is_over: asyncio.Event) -> None:
        """Poll Airflow's API. A task's requests go one at a time, so each poll delays a commit."""
        pause = SERVE_SECONDS
        for number in itertools.count():
            if await _is_set_within(is_over, pause):
                return
            began = time.monotonic()
            await self._stop_if_try_is_over()
            pause = min(max(SERVE_SECONDS, 2 * (time.monotonic() - began)), _MAX_PAUSE_SECONDS)
            is_busy = driver.in_flight > 0 and not self._should_defer
            if driver.is_running and not (is_busy and number % _ROUNDS_PER_INBOX):
                delivered = self.answers.delivered
                await self.answers.serve(driver)
                # Only now is it known that no answer gives the run work to do.
                if self._should_defer and self.answers.delivered == delivered:
                    self._suspend(driver)

    def _suspend(self, driver: AsyncDriver) -> None:
        until = driver.idle_until()
        if until is not None:
            log.info("The run only waits, so the task gives its pool slots back.")
            driver.suspend(until)

    async def _stop_if_try_is_over(self) -> None:
        """Stop if the task was marked failed. Its slots go at once, but it is told only later."""
        if self.stop.since:
            return
        try:
            state = await asyncio.to_thread(task_state, self.record.settings.ti_id, self.address)
        except AirflowRuntimeError as error:
            log.warning("The task's state could not be read, and will be read again: %s", error)
            return
        if state != "running":
            self.stop.is_try_over = True
            self.stop.set()

    async def _watch(self, driver: AsyncDriver) -> None:
        idleness = Idleness(config.MIN_DEFERRAL_SECONDS.number(), time.time())
        slice_ends = math.inf if self.time_slice is None else time.monotonic() + self.time_slice
        while not self.stop.older_than(DRAIN_SECONDS) and not self.session.has_store_failed:
            if self.stop.since and self.session.monitor.stop is None:
                log.info("Told to stop. No more calls start.")
                driver.stop()
            # A slice that has started no call yet goes on, or the run would never advance.
            if time.monotonic() > slice_ends and driver.peak:
                log.info("The time slice is over. No more calls start.")
                driver.drain()
                slice_ends = math.inf
            until = driver.idle_until() if is_pooled(self.record.settings.pool) else None
            self._should_defer = idleness.should_defer(time.time(), until)
            await asyncio.sleep(POLL_SECONDS)
        driver.abort()


async def _is_set_within(event: asyncio.Event, seconds: float) -> bool:
    try:
        return await asyncio.wait_for(event.wait(), seconds)
    except TimeoutError:
        return False
