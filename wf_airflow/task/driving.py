"""The task's event loop: it drives the run, and meanwhile serves answers, reports and stops it."""

from __future__ import annotations

import asyncio
import logging
import math
import time
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import Any, Final

from airflow.sdk.exceptions import AirflowRuntimeError

from wf_airflow import config
from wf_airflow.address import Address
from wf_airflow.budget import is_pooled
from wf_airflow.node_limits import HandlerGate
from wf_airflow.stores.record import TaskRecord
from wf_airflow.stores.worker import task_state
from wf_airflow.task.desk import Desk
from wf_airflow.task.idleness import Idleness
from wf_airflow.task.reporting import Reporter
from wf_airflow.task.stopping import DRAIN_SECONDS, POLL_SECONDS, StopSignal
from wf_core.runtime.async_driver import AsyncDriver
from wf_core.runtime.execution import Execution
from wf_core.runtime.resources import Resources

log = logging.getLogger(__name__)

PULSE_SECONDS: Final = 1.0


@dataclass
class Drive:
    execution: Execution
    desk: Desk
    reporter: Reporter
    record: TaskRecord
    stop: StopSignal
    time_slice: float | None
    address: Address
    _should_defer: bool = field(default=False, init=False)

    async def run(
        self,
        gate: HandlerGate,
        resources: Resources,
        given: Mapping[str, Any],
        settle: Callable[[], None],
    ) -> None:
        """`settle` is called when nothing more can move, before the last commit."""
        async with AsyncExitStack() as stack:
            await resources.open(given, stack)
            driver = await stack.enter_async_context(self.execution.driving(gate))
            await self._attend(driver)
            await self.desk.notify(driver)
            self.record.pauses = gate.pauses()
            await asyncio.to_thread(settle)

    async def _attend(self, driver: AsyncDriver) -> None:
        is_over = asyncio.Event()
        watching = asyncio.create_task(self._watch(driver))
        serving = asyncio.create_task(self._serve(driver, is_over))
        serving.add_done_callback(lambda _: None if is_over.is_set() else driver.stop())
        try:
            while True:
                await driver.run(config.MAX_SLEEP_SECONDS.number())
                delivered = self.desk.delivered
                await self.desk.serve(driver)
                if self.desk.delivered == delivered:
                    break
        finally:
            is_over.set()
            watching.cancel()
            self.record.in_flight, self.record.peak = 0, driver.peak
            await serving

    async def _serve(self, driver: AsyncDriver, is_over: asyncio.Event) -> None:
        while not await _is_set_within(is_over, PULSE_SECONDS):
            self.record.in_flight, self.record.peak = driver.places, driver.peak
            self.reporter.pulse()
            await self._stop_if_try_is_over()
            if driver.is_running:
                delivered = self.desk.delivered
                await self.desk.serve(driver)
                # Only now is it known that no answer gives the run work to do.
                if self._should_defer and self.desk.delivered == delivered:
                    self._put_aside(driver)

    def _put_aside(self, driver: AsyncDriver) -> None:
        if (until := driver.idle_until()) is not None:
            log.info("The run only waits, so the task gives its pool slots back.")
            driver.put_aside(until)

    async def _stop_if_try_is_over(self) -> None:
        """A task that is marked failed loses its slots at once, but is told only seconds later."""
        if self.stop.since:
            return
        try:
            state = await asyncio.to_thread(task_state, self.address)
        except AirflowRuntimeError as error:
            log.warning("The task's state could not be read, and will be read again: %s", error)
            return
        if state != "running":
            self.stop.is_try_over = True
            self.stop.set()

    async def _watch(self, driver: AsyncDriver) -> None:
        idleness = Idleness(config.MIN_DEFERRAL_SECONDS.number(), time.time())
        slice_ends = math.inf if self.time_slice is None else time.monotonic() + self.time_slice
        while not self.stop.older_than(DRAIN_SECONDS) and not self.execution.is_unsaved:
            if self.stop.since and not self.execution.machine.scheduler.closed:
                log.info("Told to stop. No more calls start.")
                driver.stop()
            # A slice that has started no call yet goes on, or the run would never advance.
            if time.monotonic() > slice_ends and driver.peak:
                log.info("The time slice is over. No more calls start.")
                driver.drain()
                slice_ends = math.inf
            until = driver.idle_until() if is_pooled(self.record.pool) else None
            self._should_defer = idleness.should_defer(time.time(), until)
            await asyncio.sleep(POLL_SECONDS)
        driver.abort()


async def _is_set_within(event: asyncio.Event, seconds: float) -> bool:
    try:
        return await asyncio.wait_for(event.wait(), seconds)
    except TimeoutError:
        return False
