"""The machine: it runs frames and carries out their effects. This is what a driver uses."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from hashlib import blake2b

from wf_core.journal.keys import is_inside
from wf_core.journal.progress import CacheEdit
from wf_core.journal.records import Answered, CacheEntry, Charged
from wf_core.machine.batches import Batches
from wf_core.machine.bridge import Bridge
from wf_core.machine.cache_key import CacheKey
from wf_core.machine.calls import record_unfinished
from wf_core.machine.context import StepContext
from wf_core.machine.effects import (
    Batch,
    Call,
    Conflict,
    External,
    ForEach,
    Lookup,
    Question,
    Spawn,
    Timer,
    Turn,
)
from wf_core.machine.equal_calls import EqualCalls
from wf_core.machine.failures import Failure
from wf_core.machine.fed_loop import FedLoop, ForEachFed
from wf_core.machine.frames import AWAIT, Effect, Frame, FrameStatus
from wf_core.machine.groups import SpawnGroup, fail_run
from wf_core.machine.limits import RunLimits
from wf_core.machine.list_loop import ListLoop
from wf_core.machine.monitor import Monitor
from wf_core.machine.sampling import Sample
from wf_core.machine.scheduler import Scheduler
from wf_core.machine.sharding import Shard
from wf_core.machine.stops import Stop, StopReason


class Machine:
    """Runs one session of a run.

    A driver takes calls from `next_call` and makes them. It hands back their results, answers and
    the time. All others only look at the run, through `monitor`.
    """

    def __init__(
        self,
        context: StepContext,
        root: Frame,
        limits: RunLimits,
        shard: Shard | None,
        max_repeats: int | None,
        sample: Sample | None,
    ) -> None:
        self._context = context
        self._journal = context.journal
        self._root = root
        self._max_cost = limits.max_cost
        self.max_repeats = max_repeats
        self._shard = shard
        self._sample = sample
        self._scheduler = Scheduler(self._advance)
        self._batches = Batches(self._scheduler)
        self._equal_calls = EqualCalls(self._scheduler)
        self.on_frame_end: Callable[[Frame], None] | None = None
        self.monitor = Monitor(context, self._scheduler, root)
        self.bridge = Bridge(context, self._scheduler, self.check_repeats)

    def start(self, now: float) -> None:
        """Replay the journal. Live work is then queued, and no call has been made."""
        self._context.now = now
        self._context.stats.open_frames[self._root] = None
        self._scheduler.add_frame(self._root)
        self._scheduler.run_ready()

    def has_call(self) -> bool:
        return self._scheduler.first_call() is not None

    def next_call(self) -> Call | None:
        """Take the call to start now, if there is one."""
        while (call := self._scheduler.first_call()) is not None:
            if call.cache_key is not None or call.step.batch is not None:
                made = self._start_together(call)
            elif self._may_make(call):
                made = call
                self._scheduler.start_first_call()
            else:
                return None
            if made is not None:
                self._context.stats.calls_made += 1
                return made
        return None

    def _may_make(self, call: Call) -> bool:
        if call.edit is not None and self._context.cache is not None:
            self._context.cache.count_edit(call.edit)
        elif self._journal.has_records and not (call.direct and call.direct.count_if_repeat()):
            self._journal.count_if_paid_before(call.key, call.digest)
        return self.may_pay()

    def _start_together(self, first: Call) -> Call | None:
        """Start a call with its batch. Gives what must be made of that, as some may be shared."""
        calls = self._batches.take(first)
        to_make, to_share = self._equal_calls.divide(calls)
        if not all(map(self._may_make, to_make)):
            return None
        for call in calls:
            call.frame.status = FrameStatus.RUNNING
        self._scheduler.start_first_call()
        self._equal_calls.start(to_make, to_share)
        self._scheduler.run_ready()
        if not to_make or first.step.batch is None:
            return first if to_make else None
        one = to_make[0]
        return Batch(one.frame, one.step, one.key, one.digest, one.payload, [], elements=to_make)

    def batch_grew_at(self) -> float | None:
        """When a call last joined a batch. None unless some batch waits for more."""
        is_waiting = self._batches.has_unsent() and not self.is_stopped
        return self._batches.grown_at if is_waiting else None

    def send_batches(self) -> None:
        """Let the batches that are filling start as they are."""
        self._batches.send_all()
        self._scheduler.run_ready()

    def has_run_sample(self) -> bool:
        """Whether the sampled loops have ended. Work that is under way may still reach more."""
        loops = self._context.stats.sampled_loops
        return bool(loops) and not self.is_stopped and all(loop.has_ended for loop in loops)

    def may_pay(self) -> bool:
        """Whether a call or a further attempt may start. Stops the run if a limit forbids it."""
        journal = self._journal
        if self._max_cost is not None and float(journal.spending.cost) >= self._max_cost:
            self.stop(Stop.at_max_cost(self._max_cost))
        elif journal.changed:
            self.check_repeats()
        return self._scheduler.stopped is None

    def check_repeats(self) -> None:
        changed, limit = self._journal.changed, self.max_repeats
        if limit is not None and changed > limit:
            edits = self._context.cache.edits if self._context.cache else Counter()
            self.stop(Stop.at_max_repeats(changed, limit, self._journal.example_change, edits))

    def end_call(self, call: Call, now: float) -> None:
        """Take back what `next_call` gave. Without a `result` or an `error`, a resume makes it."""
        self._context.now = now
        if not call.attempts and call.result is None and call.error is None:
            self._context.stats.calls_made -= 1
        if type(call) is Batch:
            self.end_elements(call.elements, now)
        else:
            self._take_back(call)

    def end_elements(self, calls: list[Call], now: float) -> None:
        """Take back some calls of a batch. The others may have further attempts."""
        self._context.now = now
        for call in calls:
            self._take_back(call)

    def _take_back(self, call: Call) -> None:
        has_ended = call.result is not None or call.error is not None
        if not has_ended:
            stop = self._scheduler.stopped
            is_idle = stop is not None and stop.reason is StopReason.IDLE
            record_unfinished(self._context, call, is_postponed=is_idle)
            call.frame.status = FrameStatus.PENDING
        if has_ended or call.frame.is_abandoned:
            self._scheduler.wake(call.frame)
            self._scheduler.run_ready()
        if call.cache_key is not None:
            self._equal_calls.end(call)
            self._scheduler.run_ready()

    def end_lookups(
        self, lookups: list[Lookup], found: Mapping[CacheKey, CacheEntry | CacheEdit], now: float
    ) -> None:
        """Hand over what the cache has for some of these look-ups."""
        self._context.now = now
        for lookup in lookups:
            if lookup.frame.waiting_for is lookup:
                finding = found.get(lookup.key)
                if isinstance(finding, CacheEdit):
                    lookup.edit = finding
                else:
                    lookup.entry = finding
                self._scheduler.wake(lookup.frame)
        self._scheduler.run_ready()

    def answer(self, answer: Answered, now: float) -> None:
        """Record an answer. It moves its frame now if the question is open, or else when it is."""
        if answer.id in self._journal.answers:
            return
        self._context.now = now
        self._context.record(answer)
        if answer.id in self._scheduler.questions:
            self._scheduler.wake_askers(answer.id)
            self._scheduler.run_ready()

    def next_due(self) -> float | None:
        """When the first wait ends."""
        timer = self._scheduler.next_timer()
        return None if timer is None else timer.due

    def tick(self, now: float) -> None:
        """End the waits that are due."""
        self._context.now = now
        while (timer := self._scheduler.next_timer()) is not None and timer.due <= now:
            self._scheduler.wake(timer.frame)
            self._scheduler.run_ready()

    def charge(self, call: Call, amount: float, tokens: int) -> None:
        """The elements of a batch share its charges evenly."""
        calls = call.elements if type(call) is Batch else [call]
        if type(call) is Batch:
            call.tokens += tokens
        for position, each in enumerate(calls):
            each.cost += amount / len(calls)
            each.tokens += (tokens + position) // len(calls)
        items = [item.id for each in calls if (item := each.frame.outermost_item())]
        self._context.record(Charged(amount, tokens, call.step.handler_name, items))

    def idempotency_key(self, call: Call) -> str:
        if type(call) is Batch:
            keys = " ".join(map(self.idempotency_key, call.elements))
            return blake2b(keys.encode(), digest_size=16).hexdigest()
        first_key = self._journal.first_key(call.key, call.digest)
        identity = f"{self._context.run_id} {first_key} {call.digest}".encode()
        return blake2b(identity + call.frame.salt, digest_size=16).hexdigest()

    def stop(self, stop: Stop) -> None:
        """Start nothing more."""
        self._scheduler.stop(stop)

    @property
    def is_stopped(self) -> bool:
        return self._scheduler.stopped is not None

    def _advance(self, frame: Frame) -> None:
        """Run a frame until it has to wait, or ends."""
        while True:
            try:
                effect = next(frame.steps)
            except StopIteration as end:
                frame.result = end.value
                break
            if (type(effect) is Call and effect.step.batch is None) or type(effect) is Turn:
                self._scheduler.enqueue(effect)
                return
            if self._carry_out(effect):
                return
        self._end(frame)

    def _carry_out(self, effect: Effect) -> bool:
        """Start an effect that is not queued. Says whether its frame has to wait for it."""
        scheduler, context, frame = self._scheduler, self._context, effect.frame
        match effect:
            case External():
                frame.waiting_for = effect
                return True
            case Lookup() if context.cache is not None:
                frame.waiting_for = effect
                scheduler.keep_item_active(frame)
                context.cache.work.lookups.append(effect)
                return True
            case Call():
                self._batches.add(effect, context.now)
                return True
            case Question() | Timer():
                scheduler.block(effect)
                return True
            case Spawn():
                return SpawnGroup(scheduler, context, effect).block_parent()
            case ForEach():
                share = self._share_of(effect.key, len(effect.values))
                return ListLoop(scheduler, context, effect, share).block_parent()
            case ForEachFed():
                share = self._share_of(effect.key, effect.length)
                return FedLoop(scheduler, context, effect, share).block_parent()
            case Conflict() if frame.group is not None:
                frame.group.fail_step(frame.position, effect.error)
                return False
        raise TypeError(f"The machine cannot carry out {effect!r}.")

    def _share_of(self, key: str, length: int) -> Shard | Sample | None:
        """What chooses the items of this loop. A loop inside a sampled item runs whole."""
        sample, shard = self._sample, self._shard
        if sample is not None and length > sample.size:
            sampled = {each.key for each in self._context.stats.sampled_loops}
            if not is_inside(key, sampled):
                return sample
        return shard if shard is not None and shard.loop_key == key else None

    def _end(self, frame: Frame) -> None:
        if frame.kind == AWAIT:
            return
        has_failed, stats = isinstance(frame.result, Failure), self._context.stats
        is_complete = not has_failed and not frame.is_abandoned
        frame.status = FrameStatus.COMPLETED if is_complete else FrameStatus.FAILED
        del stats.open_frames[frame]
        if self.on_frame_end is not None:
            self.on_frame_end(frame)
        if frame.group is not None:
            frame.group.child_ended(frame)
        elif has_failed:
            fail_run(self._scheduler, self._context, frame.result)
        if frame.part is None:
            stats.ended_frames.append(frame.snapshot())
