"""The sync runtime: one handler call at a time, in the same order on every run."""

from __future__ import annotations

import asyncio
import inspect
import time
from collections.abc import Awaitable
from typing import Any

from wf_core.errors import RuleError
from wf_core.machine.work import Call
from wf_core.runtime.attempts import (
    Retries,
    await_within_timeout,
    hand_back,
    read_result,
    timed_out,
)
from wf_core.runtime.context import Environment, RuntimeContext
from wf_core.storage.recorder import Recorder
from wf_core.values import decode


class SyncDriver:
    def __init__(self, environment: Environment, recorder: Recorder | None) -> None:
        self._environment = environment
        self._machine = environment.machine
        self._recorder = recorder
        self._runner: asyncio.Runner | None = None

    def run(self) -> None:
        """Drive the machine until nothing can move."""
        machine = self._machine
        try:
            while True:
                machine.now = time.time()
                machine.tick()
                if (call := machine.next_call()) is not None:
                    self._make(call)
                elif (due := machine.next_due()) is not None:
                    time.sleep(min(max(due - time.time(), 0), 3600))
                else:
                    return
        finally:
            if self._runner is not None:
                self._runner.close()

    def _make(self, call: Call) -> None:
        machine = self._machine
        retries: Retries | None = None
        while True:
            if self._recorder is not None and (commit := self._recorder.awaited(1)):
                commit.result()
                if self._recorder.error is not None:
                    break
            started = time.time()
            call.started = call.started or started
            call.attempts += 1
            try:
                call.result = self._attempt(call, retries.used if retries else 0, started)
            except Exception as error:
                machine.now = time.time()
                retries = retries or Retries(machine, call)
                if (delay := retries.delay_after(error)) is not None and machine.may_pay():
                    time.sleep(delay)
                    continue
            break
        machine.now = time.time()
        hand_back(machine, call, retries)

    def _attempt(self, call: Call, retry_count: int, started: float) -> tuple[str, Any]:
        context = RuntimeContext(self._environment, call, retry_count)
        returned = call.step.handler.call(decode(call.payload), context)
        if type(returned) is not dict and inspect.isawaitable(returned):
            return read_result(self._await(call, returned))
        if call.step.timeout is not None and time.time() - started > call.step.timeout:
            raise timed_out(call)  # A blocking call cannot be cut short, only refused.
        return read_result(returned)

    def _await(self, call: Call, awaitable: Awaitable[Any]) -> Any:
        if _is_loop_running():
            if inspect.iscoroutine(awaitable):
                awaitable.close()
            raise RuleError(
                f'the handler "{call.step.handler_name}" is async, and an event loop is running '
                "here already. Use execute_workflow_async."
            )
        self._runner = self._runner or asyncio.Runner()
        return self._runner.run(await_within_timeout(call, awaitable))


def _is_loop_running() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
