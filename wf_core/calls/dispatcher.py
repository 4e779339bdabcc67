"""Hands the scheduler's calls to a driver, and takes them back.

On the way, it applies three rules:

- **No call starts once `max_cost` or `max_repeats` is reached** (`may_pay`).
- **Calls of a batch handler go together**, as `batches.py` describes.
- **Equal calls of a cached handler are made once** while they are in flight together. The first
  is made. The others wait, and get its result or its error.
"""

from __future__ import annotations

import math
from collections import Counter

from wf_core.calls.batches import Batch, Batches
from wf_core.calls.call import Call
from wf_core.machine.cache import CacheKey
from wf_core.machine.context import StepContext
from wf_core.machine.frames import FrameStatus
from wf_core.machine.stops import Stop, StopReason
from wf_core.values import copy_with_notes


class Dispatcher:
    def __init__(
        self, context: StepContext, max_cost: float | None, max_repeats: int | None
    ) -> None:
        self.max_repeats = max_repeats
        self.batches = Batches(context.scheduler)
        self._context = context
        self._scheduler = context.scheduler
        self._journal = context.journal
        self.max_cost = max_cost
        # The estimates of the jobs that are open or filling.
        self.reserved = 0.0
        # For each cached call in flight: the equal ones that wait for it.
        self._equal_calls: dict[CacheKey, list[Call]] = {}

    def next_call(self) -> Call | None:
        """Take the call to start now, if there is one."""
        while (call := self._scheduler.first_call()) is not None:
            made: Call | None = call
            if call.cache_key is not None or call.step.batch is not None:
                made = self._start_together(call)
            elif self._may_make(call):
                self._scheduler.start_first_call()
            else:
                return None
            if made is not None:
                self._context.stats.calls_made += not made.is_paid
                return made
        return None

    def start_now(self, call: Call) -> bool:
        """Start a call that needs no cache and no batch, if nothing holds it back."""
        scheduler = self._scheduler
        if scheduler.stopped is not None or not scheduler.start_now(call):
            return False
        if not self._may_make(call):
            scheduler.release_item(call.frame)
            return False
        self._context.stats.calls_made += not call.is_paid
        call.was_queued = False
        return True

    def _may_make(self, call: Call) -> bool:
        if call.is_paid:
            return True
        if call.edit is not None and self._context.cache is not None:
            self._context.cache.count_edit(call.edit)
        elif self._journal.has_records:
            call.count_if_paid_before()
        return self.may_pay()

    def may_pay(self) -> bool:
        """Whether a call or a further attempt may start. Stops the run if a limit forbids it."""
        if self.max_cost is not None and self.left_to_spend() <= 0:
            self._scheduler.stop(Stop.at_max_cost(self.max_cost))
        elif self._journal.changed:
            self.check_repeats()
        return self._scheduler.stopped is None

    def left_to_spend(self) -> float:
        cap = math.inf if self.max_cost is None else self.max_cost
        return cap - float(self._journal.spending.cost) - self.reserved

    def check_repeats(self) -> None:
        changed, limit = self._journal.changed, self.max_repeats
        if limit is not None and changed > limit:
            edits = self._context.cache.edits if self._context.cache else Counter()
            example = self._journal.example_change
            self._scheduler.stop(Stop.at_max_repeats(changed, limit, example, edits))

    def end_call(self, call: Call, now: float) -> None:
        """Take back a call that was started. With no `result` or `error`, a resume makes it."""
        self._context.now = now
        if call.result is None and call.error is None and not call.attempts and not call.is_paid:
            self._context.stats.calls_made -= 1
        if call.was_queued or (call.result is None and call.error is None):
            self.end_elements(call.unfinished(), now)
        else:
            call.record()
            self._scheduler.end_now(call.frame)

    def end_elements(self, calls: list[Call], now: float) -> None:
        """Take back some calls of a batch. The others may have further attempts."""
        self._context.now = now
        for call in calls:
            self._take_back(call)

    def _take_back(self, call: Call) -> None:
        scheduler, key = self._scheduler, call.cache_key
        has_ended = call.result is not None or call.error is not None
        if not has_ended:
            stop = scheduler.stopped
            call.record_unfinished(is_postponed=stop is not None and stop.reason is StopReason.IDLE)
            call.frame.status = FrameStatus.PENDING
        if has_ended or call.frame.is_abandoned:
            scheduler.wake(call.frame)
            scheduler.run_ready()
        if key is not None:
            for equal in self._equal_calls.pop(key):
                self._serve(equal, call)
            scheduler.run_ready()

    def _start_together(self, first: Call) -> Call | None:
        """Start a call with its batch. Gives what must be made of that, as some may be shared."""
        calls = self.batches.take(first)
        to_make, to_share, seen = [], [], set()
        for call in calls:
            key = call.cache_key
            if key is not None and (key.new_entry or key in self._equal_calls or key in seen):
                to_share.append((key, call))
            else:
                to_make.append(call)
                seen.add(key)
        if not all(map(self._may_make, to_make)):
            return None
        for call in calls:
            call.frame.status = FrameStatus.RUNNING
        self._scheduler.start_first_call()
        self._equal_calls.update((key, []) for key in seen if key is not None)
        for key, call in to_share:
            if key.new_entry is None:
                self._equal_calls[key].append(call)
            else:
                self._serve(call, None)
        self._scheduler.run_ready()
        if not to_make:
            return None
        return first if first.step.batch is None else Batch(to_make)

    def _serve(self, call: Call, made: Call | None) -> None:
        """Give a call what an equal one has got."""
        assert call.cache_key is not None
        entry = call.cache_key.new_entry
        made = made if call.contents is None else None  # Its files may be elsewhere.
        if entry is not None:
            call.use_entry(entry)
        elif made is not None and made.error is not None:
            call.error = made.error
        elif made is not None and made.result is not None:  # Its own step has refused that.
            call.result = made.result[0], copy_with_notes(made.result[1])
        elif not call.frame.is_abandoned:  # The other call was given up, so this one is needed.
            self._scheduler.release_item(call.frame)
            self._scheduler.enqueue(call)
            return
        self._scheduler.wake(call.frame)
