"""Makes equal calls of a cached handler once, while they are in flight together."""

from __future__ import annotations

from wf_core.machine.cache_key import CacheKey
from wf_core.machine.effects import Call
from wf_core.machine.frames import FrameStatus
from wf_core.machine.scheduler import Scheduler
from wf_core.values import copy_with_notes


class EqualCalls:
    """The first call with a cache key is made. The others wait, and get its result or its error."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._waiting: dict[CacheKey, list[Call]] = {}

    def divide(self, calls: list[Call]) -> tuple[list[Call], list[Call]]:
        """Those of these calls that must be made, and those that an equal one will serve."""
        to_make, to_share, seen = [], [], set()
        for call in calls:
            key = call.cache_key
            if key is not None and (key.new_entry or key in self._waiting or key in seen):
                to_share.append(call)
            else:
                to_make.append(call)
                seen.add(key)
        return to_make, to_share

    def start(self, to_make: list[Call], to_share: list[Call]) -> None:
        for call in to_make:
            if call.cache_key is not None:
                self._waiting[call.cache_key] = []
        for call in to_share:
            assert call.cache_key is not None
            if call.cache_key.new_entry is None:
                self._waiting[call.cache_key].append(call)
            else:
                self._serve(call, None)

    def end(self, made: Call) -> None:
        """Call this once the step of a call has taken its result."""
        assert made.cache_key is not None
        for call in self._waiting.pop(made.cache_key):
            self._serve(call, made)

    def _serve(self, call: Call, made: Call | None) -> None:
        assert call.cache_key is not None
        entry = call.cache_key.new_entry
        if entry is not None:
            call.use_entry(entry)
        elif made is not None and made.error is not None:
            call.error = made.error
        elif made is not None and made.result is not None:  # Its own step has refused that.
            call.result = made.result[0], copy_with_notes(made.result[1])
        elif not call.frame.is_abandoned:  # The other call was given up, so this one is needed.
            self._scheduler.release_item(call.frame)
            call.frame.status = FrameStatus.PENDING
            self._scheduler.enqueue(call)
            return
        self._scheduler.wake(call.frame)
