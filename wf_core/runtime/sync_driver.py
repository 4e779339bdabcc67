"""The sync runtime: one handler call at a time, in the same order on every run."""

from __future__ import annotations

import contextvars
import inspect
import time
from typing import Any

from wf_core.machine.work import Call
from wf_core.runtime.attempts import (
    Retries,
    await_within_timeout,
    hand_back,
    interrupts_process,
    payload_of,
    read_result,
    timed_out,
)
from wf_core.runtime.context import Environment, RuntimeContext
from wf_core.runtime.event_loop import OwnLoop
from wf_core.storage.recorder import Recorder


class SyncDriver:
    def __init__(self, environment: Environment, recorder: Recorder | None, loop: OwnLoop) -> None:
        self._environment = environment
        self._machine = environment.machine
        self._recorder = recorder
        self._loop = loop

    def run(self) -> None:
        """Drive the machine until nothing can move."""
        machine = self._machine
        while True:
            machine.now = time.time()
            machine.tick()
            if (call := machine.next_call()) is not None:
                self._make(call)
            elif (due := machine.next_due()) is not None:
                time.sleep(min(max(due - time.time(), 0), 3600))
            else:
                return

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
                call.result = self._attempt(call, started)
            except BaseException as error:
                if interrupts_process(error):
                    raise
                machine.now = time.time()
                retries = retries or Retries(self._environment, call)
                if (delay := retries.delay_after(error)) is not None and machine.may_pay():
                    time.sleep(delay)
                    continue
            break
        machine.now = time.time()
        hand_back(machine, call, retries)

    def _attempt(self, call: Call, started: float) -> tuple[str, Any]:
        context = RuntimeContext(self._environment, call)
        variables = contextvars.copy_context()
        returned = variables.run(call.step.handler.call, payload_of(call), context)
        if type(returned) is not dict and inspect.isawaitable(returned):
            self._loop.require_usable(f'the handler "{call.step.handler_name}"', returned)
            returned = self._loop.run(await_within_timeout(call, returned), variables)
        elif call.step.timeout is not None and time.time() - started > call.step.timeout:
            raise timed_out(call)  # A blocking call cannot be cut short, only refused.
        return read_result(call.step, returned)
