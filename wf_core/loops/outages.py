"""Keeps a loop that goes on after failures from failing all its items while a service is down.

1. **An item that fails for a passing cause is held.** Its loop does not hear of the failure yet.
   A failure that the body catches fails no item, so it plays no part.
2. **A held failure stands** once another item has succeeded with a later call of that handler, or
   when no untried item is left.
3. **The loop pauses** when `FAILURES_IN_A_ROW` items are held, and no successful item has called
   their handler since they did. The order is that in which the calls began. A dead host refuses at
   once, so its failures often end before the good calls that began between them.
4. **A paused loop starts one item now and then**, as a probe. If a call that began after the pause
   succeeds, the outage is over. The held items are then tried again, each only once.
5. **After `max_retry_wait`, the run stops**, and a resume goes on with the probes.

An item is tried again by a replay of the whole run, in a new session. To start only that item again
would be wrong: its code may have changed variables around it. If items depend on each other through
such variables, none is tried again. The later ones would then make other calls, and pay twice.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Final, Protocol

from wf_core.errors import Passing
from wf_core.journal.progress import Outage
from wf_core.journal.records import Forgot, Held, Paused, Released
from wf_core.machine.context import StepContext
from wf_core.machine.frames import AWAIT, Frame, Steps
from wf_core.machine.stops import Failure, Stop, StopReason
from wf_core.values import shorten

FAILURES_IN_A_ROW: Final = 20
# The next probe comes after as long again as the outage has lasted, within these seconds.
PROBE_SECONDS: Final = (1.0, 60.0)


class WatchedLoop(Protocol):
    frame: Frame
    items_depend: Callable[[], bool]

    @property
    def is_serial(self) -> bool: ...

    @property
    def allowance(self) -> float:
        """How many more items may start."""

    def allow(self, count: float) -> None: ...

    def has_untried_item(self) -> bool: ...

    def has_active_item(self) -> bool: ...

    def waiting_items(self) -> list[Frame]:
        """Those that have begun, and wait for an answer, a time or a batch."""

    def let_stand(self, child: Frame) -> None:
        """Take the failure of an item that was held."""

    def go_on(self) -> None:
        """Start what may start, or end the loop."""


@dataclass
class _HeldItem:
    """An item that an earlier session has held has no `frame` until it is replayed."""

    cause: Passing
    ended: int = 0
    frame: Frame | None = None


class OutageWatch:
    """Watches one visit to a loop. Its times are numbers of attempts, unless they are floats."""

    def __init__(self, context: StepContext, loop: WatchedLoop, key: str) -> None:
        # Whether an item waits for the replay that tries it again.
        self.awaits_replay = False
        self.probes = 0
        self._context = context
        self._loop = loop
        self._key = key
        self._held: dict[str, _HeldItem] = {}
        self._retried: set[str] = set()
        # Items whose outage has ended before this session had replayed them.
        self._to_retry: set[str] = set()
        # For each handler, the latest attempt of an item that has succeeded.
        self._served: dict[str, int] = {}
        self._paused_at: int | None = None
        self._ended_at = 0
        self._since = self._due = 0.0
        self._timer: Frame | None = None
        self._last_failure: Failure | None = None

    @property
    def is_paused(self) -> bool:
        return self._paused_at is not None

    def begin(self) -> None:
        """Go on from where earlier sessions have left the loop."""
        paused = None
        for record in self._context.journal.outages.pop(self._key, ()):
            if isinstance(record, Held):
                self._held[record.frame] = _HeldItem(Passing(record.handler, 0, record.may_repeat))
            elif isinstance(record, Released):
                self._retried.update(record.frames if record.are_retried else ())
                for frame_id in record.frames:
                    self._held.pop(frame_id, None)
            else:
                paused = record
        if paused is not None and paused.due is not None and self._held:
            self._pause(paused.since or self._context.now, paused.due)

    def end(self) -> None:
        self._stop_timer()

    def take(self, child: Frame, *, may_hold: bool) -> bool:
        """An item has ended. Says whether it is held. Call `decide` after this."""
        failure = child.result if isinstance(child.result, Failure) else None
        cause = None if failure is None else failure.passing
        is_live = cause is not None and cause.began > 0 and (may_hold or cause.has_worked)
        if failure is None:
            self._note_served(child)
        if is_live and child.id not in self._retried:
            assert cause is not None
            self._hold(child, cause)
        elif failure is not None and child.id in self._to_retry:
            self._retry(child)
        elif failure is not None and child.id in self._held:
            self._held[child.id].frame, self._last_failure = child, failure
            self._probe_again()
        else:
            self._take_other(child)
            return False
        return True

    def _hold(self, child: Frame, cause: Passing) -> None:
        context = self._context
        if self._loop.items_depend():
            cause = replace(cause, may_repeat=False)
        self._held[child.id] = _HeldItem(cause, context.stats.attempts, child)
        self._last_failure = child.result
        context.log.append(Held(self._key, child.id, cause.handler, cause.may_repeat))
        if cause.began < self._ended_at:  # It began in the outage, and has taken long to fail.
            self._release([child.id], retry=True)
        elif self.is_paused:
            self._stop_run_if_overdue()

    def _take_other(self, child: Frame) -> None:
        if self._held.pop(child.id, None) is not None:
            self._context.log.append(Released(self._key, [child.id], False))
        if self._loop.is_serial and any(held.frame for held in self._held.values()):
            # The next item may need this one's result, which the held ones would keep back.
            self._release(list(self._held), retry=self.is_paused)
        self._probe_again()

    def _probe_again(self) -> None:
        """An item that has not called the service, as the cache had its result, is no probe."""
        if self.is_paused and self.probes and not self._loop.has_active_item():
            self._loop.allow(1)

    def _note_served(self, child: Frame) -> None:
        for handler, attempt in (child.served or {}).items():
            if attempt > self._served.get(handler, 0):
                self._served[handler] = attempt

    def decide(self) -> None:
        """Apply rules 2 to 4."""
        if not self._held and not self.is_paused:
            return
        if len(self._in_a_row()) >= FAILURES_IN_A_ROW:
            for child in self._loop.waiting_items():  # Such an item may not end for days.
                self._note_served(child)
        paused_at, served = self._paused_at, self._served
        handlers = {held.cause.handler for held in self._held.values()}
        is_last = not self._loop.has_untried_item()
        if paused_at is not None and any(served.get(name, 0) > paused_at for name in handlers):
            self._ended_at = self._context.stats.attempts + 1
            self._release(list(self._held), retry=True)
        elif is_last and not (self.is_paused and self._loop.has_active_item()):
            self._release(list(self._held), retry=False)
        elif len(self._in_a_row()) < FAILURES_IN_A_ROW:
            held = self._held.items()
            self._release(
                [n for n, h in held if served.get(h.cause.handler, 0) > h.ended], retry=False
            )
        else:
            if not self.is_paused:
                now = self._context.now
                self._pause(now, now + PROBE_SECONDS[0])
                self._context.log.append(Paused(self._key, self._since, self._due))
            self._report()
            return
        if self.is_paused:
            self._context.log.append(Paused(self._key, None, None))
            self._stop_timer()
            self._loop.allow(math.inf)

    def _in_a_row(self) -> list[Passing]:
        causes = (held.cause for held in self._held.values())
        return [each for each in causes if each.began >= self._served.get(each.handler, 0)]

    def _release(self, frame_ids: list[str], *, retry: bool) -> None:
        released = {frame_id: self._held.pop(frame_id) for frame_id in frame_ids}
        retried = {name for name, held in released.items() if retry and held.cause.may_repeat}
        for are_retried in (True, False):
            if frames := [name for name in released if (name in retried) == are_retried]:
                self._context.log.append(Released(self._key, frames, are_retried))
        for name, held in released.items():
            if held.frame is None:
                self._to_retry.update({name} & retried)
            elif name in retried:
                self._retry(held.frame)
            else:
                self._loop.let_stand(held.frame)

    def _retry(self, child: Frame) -> None:
        if child.retry is None:
            self._context.record(Forgot([child.id]))
        else:
            child.retry()
        self.awaits_replay = self._context.wants_replay = True

    # While the loop is paused.

    def _pause(self, since: float, due: float) -> None:
        self._paused_at, self._since, self._due = self._context.stats.attempts, since, due
        self._loop.allow(0)
        self._timer = timer = self._loop.frame.child(Frame, self._key, AWAIT, 0)
        timer.entry, timer.steps, timer.on_end = None, self._probe(timer), lambda _: None
        self._context.scheduler.add_frame(timer)
        self._report()

    def _probe(self, timer: Frame) -> Steps[None]:
        context, probes_before = self._context, self.probes
        while True:
            if not timer.is_abandoned:
                yield from context.sleep_until(timer, self._due)
            if not timer.is_abandoned:
                self.decide()
            if timer.is_abandoned:
                self._loop.go_on()
                return
            has_probed = self.probes > probes_before and not self._loop.allowance
            if has_probed and self._stop_run_if_overdue():
                return
            shortest, longest = PROBE_SECONDS
            wait = min(
                context.now - self._since, self._since + context.max_retry_wait - context.now
            )
            self._due = context.now + min(max(wait, shortest), longest)
            context.log.append(Paused(self._key, self._since, self._due))
            self.probes += 1
            self._loop.allow(1)
            self._loop.go_on()

    def _stop_timer(self) -> None:
        timer, self._timer, self._paused_at = self._timer, None, None
        self._context.stats.outages.pop(self._key, None)
        if timer is not None:
            timer.is_abandoned = True
            if timer.waiting_for is not None:
                self._context.scheduler.wake(timer)

    def _stop_run_if_overdue(self) -> bool:
        context, failure = self._context, self._last_failure
        is_overdue = context.now >= self._since + context.max_retry_wait
        if not is_overdue or not self._loop.has_untried_item() or failure is None:
            return False
        context.log.append(Paused(self._key, None, 0.0))
        message = (
            f"a service seems to be down. For {context.max_retry_wait:g} s, which is "
            f'max_retry_wait, every item of "{self._loop.frame.node_id}" has failed. Resume the '
            f"run when the service is back, and they are tried again. The last was {failure}"
        )
        context.scheduler.stop(
            Stop(StopReason.OUTAGE, message, failure.cause, failure.hidden_texts)
        )
        return True

    def _report(self) -> None:
        failure, last = self._last_failure, next(reversed(self._held.values()))
        error = "" if failure is None else shorten(f"{failure.error_type}: {failure.message}", 300)
        self._context.stats.outages[self._key] = Outage(
            self._loop.frame.node_id, last.cause.handler, self._since, len(self._held), error
        )
