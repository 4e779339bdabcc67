"""Hands the items of a source to its loop, and saves and writes what they give."""

from __future__ import annotations

import asyncio
import functools
import time
from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Coroutine
from itertools import accumulate
from typing import Any, Final

from msgspec.structs import replace

from wf_core.bodies.body import Body
from wf_core.bodies.loops.base import BodyLoop
from wf_core.bodies.loops.items import PART_BYTES, PART_ITEMS, StoredFailure, StoredItem
from wf_core.bodies.loops.parts import (
    Counts,
    Loaded,
    LoadedItem,
    LoopFacts,
    Part,
    Wanted,
    fact_of_order,
)
from wf_core.bodies.loops.variables import WatchedVariables
from wf_core.journal.forgotten import is_forgotten
from wf_core.journal.keys import digest_of
from wf_core.journal.lookup import paid_for
from wf_core.journal.parts import Entry, ItemsClosed, ItemsOpened, key_of
from wf_core.journal.records import LoopFact
from wf_core.loops.loop import FedLoop
from wf_core.machine.frames import Frame
from wf_core.machine.stops import Failure
from wf_core.values.hidden import Hidden, without
from wf_core.values.hiding import Hiding
from wf_core.values.paths import format_path

# The next part is loaded when fewer items than this wait for their turn.
_FEW_WAITING: Final = PART_ITEMS // 2
# A part is saved when its last item ends. All parts are saved when so many ended items are unsaved,
# or the second number when the run is about to wait.
_MAX_UNSAVED: Final = 2 * PART_ITEMS
_MAX_UNSAVED_WHILE_WAITING: Final = PART_ITEMS // 10

_SLOW_REPLAY_SECONDS: Final = 60

_Job = Callable[[], Coroutine[Any, Any, None]]


class PartFeed:
    """A loop's `Feed`. It does one job at a time, in a task that runs while there are any."""

    def __init__(self, owner: BodyLoop, facts: LoopFacts, parts: list[Part]) -> None:
        self.owner = owner
        self.facts = facts
        self.host = owner.body.host
        self.has_changed_folder = False
        self._has_seen_folder = self._is_checking = False
        self._parts = parts
        self._variables = (
            WatchedVariables(owner.plan.function)
            if facts.version or not facts.is_in_order
            else None
        )
        self._replay_began: float | None = None
        self._calls_of_gone: list[int] = []
        self._task: asyncio.Task[None] | None = None
        # While this is not done, items only replay. See `_replay_next`.
        self._gate: asyncio.Future[None] | None = None
        self._running: dict[Frame, _Item] = {}
        self._total = Counts()
        # An item that waits for a job is set aside. It is then in its part's `open`, but not here.
        self._unsaved_count = self._open_count = self._waiting_bytes = 0
        self._has_set_aside = False
        # In a sample, the positions to run in each part.
        self._positions: dict[int, list[int]] | None = None
        self._to_resume: deque[Part] = deque()
        self._to_feed: deque[Part] = deque()
        self._to_check: deque[Part] = deque()
        # Loaded items that the loop gets once those before them have begun, as they are large.
        self._held: deque[_Item] = deque()
        self._to_save: dict[Part, None] = {}
        self._to_write: dict[Part, None] = {}
        # The parts whose files are missing, or have other results than those that are saved.
        self._unwritten: set[Part] = set()

    def begin(self, loop: FedLoop) -> None:
        self._loop = loop
        self._own = own = self._choose_parts(loop)
        archive, stats = self.facts.items.archive, self.host.context.stats
        if loop.is_outermost:
            in_parts = sum(part.ref.count for part in own)
            stats.add_items(
                self.owner.step.id, in_parts if loop.sample is None else len(loop.sample)
            )
        for part in own if loop.sample is None else ():
            self._add_to_total(part.counts)
        self._to_feed.extend(part for part in own if not part.is_fed or loop.sample is not None)
        if loop.window is not None and loop.sample is None:
            begun = (part for part in own if archive.has_begun(part.id))
            self._to_resume.extend(p for p in begun if not p.was_complete() or self._is_in_order(p))
            if any(map(self._is_in_order, self._to_resume)):
                self._gate = self.host.loop.create_future()
                self.owner.gates += (self._gate,)
        if loop.sample is None:
            self._to_check.extend(part for part in own if part.is_unchecked)
        self._note_next_index()
        self.owner.limit.needs_success &= not self._total.succeeded
        self.owner.limit.has_success |= bool(self._total.succeeded)
        error = self.owner.limit.error_for(self._total.failed, None)
        if error is not None:
            loop.fail_for_failures(-1, error, [self.owner.key])
            return
        self.host.feeds[self] = None
        self._start()

    def _is_in_order(self, part: Part) -> bool:
        return self.facts.is_in_order and part.is_replayed

    def _note_next_index(self) -> None:
        """A loop that has failed still waits for the items before the failed one."""
        firsts = [parts[0].ref.start for parts in (self._to_feed, self._to_check) if parts]
        firsts += [self._held[0].index] if self._held else []
        self._loop.expect_from(min(firsts, default=None))

    def _choose_parts(self, loop: FedLoop) -> list[Part]:
        parts, shard = self._parts, loop.shard
        if shard is not None:
            return parts[shard.number :: shard.count] if shard.count else []
        if loop.sample is None:
            return parts
        starts = [0, *accumulate(part.ref.count for part in parts)]
        self._positions = defaultdict(list)
        for position in loop.sample:
            number = bisect_right(starts, position) - 1
            self._positions[number].append(position - starts[number])
        return [parts[number] for number in self._positions]

    # The jobs.

    def wake(self) -> None:
        if self._task is None and self._next_job() is not None:
            self._start()

    def save_before_waiting(self) -> None:
        if self._unsaved_count >= _MAX_UNSAVED_WHILE_WAITING:
            self._save_all()
        # An item whose replay has come to a new question must go first on the next resume.
        self._to_save.update((part, None) for part in self._own if part.open and part.is_replayed)
        self.wake()

    def _start(self) -> None:
        self._task = self.host.start_task(self._work())

    async def _work(self) -> None:
        while (job := self._next_job()) is not None:
            await job()
            self.host.run_machine()
        self._task = None

    def _next_job(self) -> _Job | None:
        """Saving goes before loading, so that a slow store holds the loop back."""
        if not self._loop.is_running or self.host.is_closed:
            return None
        if self._to_resume and self._gate is None and self._has_room_to_resume():
            return self._resume_next
        if self.host.context.scheduler.stopped is not None:
            return None
        if (
            self.owner.output is not None
            and self._loop.sample is None
            and not self._has_seen_folder
        ):
            return self._look_at_folder
        if self._to_save or self._to_write:
            job = self._write_next if self._to_write else self._save_next
            if self.host.is_live:
                return job
            return None if self._gate is None else self.host.until_live
        if self._gate is not None:
            return self._replay_next
        if self._to_resume:
            return None
        if self._held and self._loop.wants(self._held[0].index):
            return self._hand_over if self._has_room() else None
        if self._to_feed and self._loop.wants(self._to_feed[0].ref.start):
            return self._feed_next if self._has_room() else None
        if self._has_set_aside:
            return None
        if self._to_check and self._loop.wants(self._to_check[0].ref.start):
            # Saved items are replayed last, so that a wake which does not end the loop is quick.
            is_due = self._is_checking or self._loop.is_idle
            return self._check_next if is_due and self._has_room() else None
        return None if self._open_count or self._to_feed or self._to_check else self._close

    def _has_room_to_resume(self) -> bool:
        """With jobs, far more items may have begun than `max_outstanding`, or than memory holds."""
        holds_all = self.owner.shares_variables or self.host.has_timed_jobs
        is_bounded = not self.host.context.journal.jobs or holds_all
        return is_bounded or self._open_count < self.owner.step.max_outstanding + PART_ITEMS

    def has_replayed_all(self) -> bool:
        return not self._to_resume

    def _has_room(self) -> bool:
        """Items after a failed one never begin, so an idle loop has room whatever they hold."""
        has_few_bytes = self._waiting_bytes < PART_BYTES or self._loop.is_idle
        return self._loop.count_waiting() < _FEW_WAITING and has_few_bytes

    async def _look_at_folder(self) -> None:
        """A folder that is finished stays as it is, unless a replay then gives other results."""
        output = self.owner.output
        assert output is not None
        self._has_seen_folder = True
        has_ended = all(part.has_no_work_left() for part in self._own)
        if not has_ended or not await output.is_finished(digest_of_results(self._parts)):
            await self._claim()

    async def _claim(self) -> None:
        output, journal = self.owner.output, self.host.context.journal
        assert output is not None
        self.has_changed_folder = True
        # A file is written only once its part is saved. But a shard's store may have started over.
        unsaved = [p.number for p in self._own if p.saved is None and self._loop.shard is None]
        there = await output.claim(len(self._parts), unsaved)
        for part in self._own:
            is_written = journal.facts.get(f"{part.id} written") == self._version_of_file(part)
            if not is_written or part.number not in there:
                self._unwritten.add(part)
                if part.is_fed and part.is_current():
                    self._to_write[part] = None

    async def _resume_next(self) -> None:
        await self._resume(await self._load(self._to_resume.popleft(), Wanted.UNFINISHED))

    async def _resume(self, items: list[_Item]) -> None:
        """Each few megabytes of items are replayed before the next are brought into memory."""
        left = deque(items)
        self._loop.resume(self._take_some(left))
        while left and self._loop.is_running:
            await self._until_replayed()
            self._loop.resume(self._take_some(left))

    async def _until_replayed(self) -> None:
        self.host.run_machine()
        await self.host.until_replayed(lambda: self.owner.items_replaying)

    def _take_some(self, items: deque[_Item]) -> list[_Item]:
        taken, size = [], 0
        while items and size < PART_BYTES:
            taken.append(items.popleft())
            size += taken[-1].size
        self._waiting_bytes += size
        return taken

    async def _replay_next(self) -> None:
        """Replay the started items in order, before any does something new.

        Until then, an item that reaches the end of its records waits at the gate. So one that has
        an answer now still sees what the later items had done when it got that answer.
        """
        window = self._loop.window
        assert window is not None
        assert self._gate is not None
        if not self._to_resume or self._open_count > window.max_outstanding + PART_ITEMS:
            self._gate.set_result(None)
            self._gate = None
            return
        part = self._to_resume.popleft()
        await self._resume(await self._load(part, Wanted.STARTED))
        await self._until_replayed()
        if part.unsaved:
            self._to_save[part] = None

    async def _feed_next(self) -> None:
        part = self._to_feed[0]
        items = await self._load(part, Wanted.NEXT)
        self._to_feed.popleft()
        part.is_fed = True
        await self._add(part, items)

    async def _check_next(self) -> None:
        self._is_checking = True
        items = await self._load(self._to_check[0], Wanted.CHECK)
        await self._add(self._to_check.popleft(), items)

    async def _add(self, part: Part, items: list[_Item]) -> None:
        self._save_if_complete(part)
        self._held = deque(items)  # Any that were left come after a failed item.
        await self._hand_over()

    async def _hand_over(self) -> None:
        self._loop.add(self._take_some(self._held))
        self._note_next_index()

    def _suggest_version(self) -> None:
        """Call this for each part whose saved items are replayed."""
        self._replay_began = self._replay_began or time.monotonic()
        is_slow = time.monotonic() > self._replay_began + _SLOW_REPLAY_SECONDS
        if is_slow and not self.facts.version:
            self.host.warn_once(
                self.owner.line,
                "replaying the items that had ended takes over a minute. To skip that on later "
                "resumes, give the loop version=, and change it when an edit should reach them.",
            )

    async def _load(self, part: Part, which: Wanted) -> list[_Item]:
        context, archive = self.host.context, self.facts.items.archive
        taken = part.open.keys() | part.unsaved.keys()
        positions = None if self._positions is None else self._positions[part.number]
        loaded = await self.host.on_thread(functools.partial(part.load, taken, positions, which))
        if part.is_replayed:
            self._suggest_version()
        only_started = which in (Wanted.UNFINISHED, Wanted.STARTED)
        items = [
            _Item(self, part, item)
            for item in loaded.items
            if not only_started or item.frame_id in item.marks or item.frame_id in context.traced
        ]
        part.open.update((item.index, 0) for item in items)
        self._open_count += len(items)
        if self.owner.ordering is not None:
            self.owner.ordering.add_part(part.number, loaded.records)
        if positions is None:
            self._recount(part, loaded.kept)
        archive.log(ItemsOpened(part.id, [item.frame_id for item in items]), part.opened)
        if loaded.gone:
            frames = list(loaded.gone)
            archive.log(ItemsOpened(part.id, frames), ItemsClosed(part.id, frames))
        if which is Wanted.NEXT:
            self._count_moved(loaded)
        return items

    def _count_moved(self, loaded: Loaded) -> None:
        """Take each item that is new in its part for one that has gone, and is paid for again."""
        journal, gone = self.host.context.journal, self._calls_of_gone
        gone += [len(paid_for(found)) for found in loaded.gone.values()]
        new = min(sum(not item.records for item in loaded.items), len(gone))
        if new:
            journal.changed += sum(gone.pop() for _ in range(new))
            journal.example_change = "The loop's key has changed, or its source has moved items."
            self.host.dispatcher.check_repeats()

    async def _save_next(self) -> None:
        part = next(iter(self._to_save))
        del self._to_save[part]
        if not part.unsaved and part.is_current():
            return
        ended, archive = part.unsaved.copy(), self.facts.items.archive
        earlier_digest = part.saved and part.saved.digest
        self._check_variables(may_skip=bool(self._to_feed or self._to_check))
        blobs, saved = await self.host.on_thread(functools.partial(part.pack, ended))
        closed = ItemsClosed(part.id, [each.frame_id for each in ended.values()])
        is_news = not part.is_saved_as(saved)
        news: list[Entry] = [*blobs, saved] if is_news else []
        archive.log(*news, closed)
        part.mark_saved(saved, ended)
        self._unsaved_count -= len(ended)
        if is_news:  # So a file never holds a result that a crash could lose.
            await self.host.on_thread(archive.wait_until_stored)
        if self.owner.output is None:
            return
        if not self.has_changed_folder and saved.digest != earlier_digest:
            await self._claim()
        if self.has_changed_folder and (is_news or part in self._unwritten):
            self._to_write[part] = None

    def _check_variables(self, *, may_skip: bool) -> None:
        """Once items have changed a variable around them, a resume must replay them first."""
        name = None if self._variables is None else self._variables.changed(may_skip=may_skip)
        if name is None:
            return
        self._variables = None
        self.facts.items.archive.log(LoopFact(fact_of_order(self.facts.id), name))
        effect = (
            "with its version a resume skips the items that have ended, and so what they did there"
            if self.facts.version
            else "a resume replays the items that have ended before it goes on"
        )
        self.host.warn_once(
            self.owner.line,
            f"{name} changes while this loop runs, so {effect}. To avoid that, have each item "
            "return its value, and use the loop's results.",
        )

    async def _write_next(self) -> None:
        part, _ = self._to_write.popitem()
        self._unwritten.discard(part)
        assert self.owner.output is not None
        await self.owner.output.write(part.number, part.each_result)
        self.facts.items.archive.log(LoopFact(f"{part.id} written", self._version_of_file(part)))

    def _version_of_file(self, part: Part) -> str:
        assert self.owner.output is not None
        return f"{self.owner.output.target} {part.saved and part.saved.serial}"

    async def _close(self) -> None:
        self._loop.close()

    # The items.

    def start_item(self, item: _Item, frame: Frame) -> None:
        self._running[frame] = item
        frame.part, frame.steps = item.part, self.owner.run_item(frame, item.run)

    def note_begun(self, item: _Item) -> None:
        """An item's code has begun, or never will. Until then it may wait with its frame made."""
        self._waiting_bytes, item.size = self._waiting_bytes - item.size, 0
        has_more = self._to_feed or self._is_checking or self._held
        if self._task is None and has_more and self._has_room():
            self.wake()

    def set_aside(self, frame: Frame) -> None:
        self._running.pop(frame).release()
        self._open_count -= 1
        self._has_set_aside = True
        self.wake()

    def end_item(self, frame: Frame) -> None:
        item = self._running.pop(frame)
        part, result = item.part, frame.result
        item.release()
        if item.size:
            self.note_begun(item)
        has_failed = isinstance(result, Failure)
        failures = part.open[item.index]
        self._add_to_part(part, Counts(not has_failed, has_failed, failures))
        if has_failed:
            error = self.owner.limit.error_for(self._total.failed, result)
            if error is not None:  # It is not saved, so that a replay fails in the same way.
                self._loop.fail_for_failures(item.index, error, [self.owner.key])
                return
            cause = result.node_id, result.error_type, result.message
            outcome = StoredFailure(item.with_hidden_texts(frame), frame.id, *cause)
        else:
            outcome = result[0][1]
        del part.open[item.index]
        self._open_count -= 1
        if self._positions is None:  # A sample saves nothing. The full run replays it.
            part.keep_ended(item.index, frame.id, outcome, failures)
            self._unsaved_count += 1
        if not part.open:
            self._save_if_complete(part)
            self.wake()
        elif self._unsaved_count >= _MAX_UNSAVED and self._task is None:
            self._save_all()
            self.wake()
        elif self._to_resume:
            self.wake()

    def _save_if_complete(self, part: Part) -> None:
        if part.is_fed and not part.open and self._positions is None:
            self._to_save[part] = None

    def _save_all(self) -> None:
        self._to_save.update((part, None) for part in self._own if part.unsaved)

    # The counts.

    def _recount(self, part: Part, kept: Counts) -> None:
        """Correct a part's counts, now that it is known which of its saved items stand."""
        counts = kept
        for _, outcome, failures in part.unsaved.values():
            has_failed = isinstance(outcome, StoredFailure)
            counts = counts.plus(Counts(not has_failed, has_failed, failures))
        self._add_to_part(part, counts.minus(part.counts))

    def _add_to_part(self, part: Part, counts: Counts) -> None:
        part.counts = part.counts.plus(counts)
        self._add_to_total(counts)

    def _add_to_total(self, counts: Counts) -> None:
        stats = self.host.context.stats
        self._total = self._total.plus(counts)
        stats.failures_in_parts += counts.failures
        stats.end_items(self.owner.step, *counts[:2], is_outermost=self._loop.is_outermost)


def digest_of_results(parts: list[Part]) -> str:
    return digest_of(" ".join(part.saved.digest if part.saved else "" for part in parts).encode())


class _Item:
    """A `FedItem`. Its records are in the journal only from its start to its end."""

    __slots__ = (
        "_feed",
        "_keys",
        "_loaded",
        "frame_id",
        "index",
        "label",
        "part",
        "size",
        "stored",
    )

    def __init__(self, feed: PartFeed, part: Part, loaded: LoadedItem) -> None:
        self.part = part
        self.stored = stored = loaded.stored
        self.index, self.size = stored.index, loaded.size
        self.frame_id = loaded.frame_id
        self.label: int | str = loaded.frame_id.rpartition(":")[2]
        self._feed = feed
        self._loaded = loaded
        self._keys: Collection[str] = ()

    def open(self) -> tuple[Any, Hidden, Hiding]:
        loaded, host = self._loaded, self._feed.host
        self.part.open_item(loaded)
        self.stored = loaded.stored
        if loaded.records or loaded.marks:
            for record in loaded.records:
                host.context.journal.add(record)
            host.context.traced.update(loaded.marks)
            self._keys = dict.fromkeys(map(key_of, loaded.records))
            host.repeats.add_keys(self._keys)
            loaded.records = []
        # What an item has learned ends with it, unless it can leave that in a variable around it.
        owner, value = self._feed.owner, self.stored.as_json()
        hiding = owner.body.hiding if owner.shares_variables else Hiding(owner.body.hiding)
        return value, self._feed.facts.items.codec.learn(self.stored, value, hiding), hiding

    def start(self, frame: Frame) -> None:
        self._feed.start_item(self, frame)

    def run(self, body: Body) -> Any:
        facts, stored = self._feed.facts, self.stored
        self._feed.note_begun(self)
        item = facts.items.codec.restore_hiding(stored, body.hiding)
        if self._loaded.label is None:
            raise ValueError(
                f"{stored.origin or f'item {stored.index}'}: it has no "
                f"{format_path(facts.keys.path or ())}, which is the loop's key. Give it one."
            )
        if facts.keys.path is not None and is_forgotten(body.context.forgotten, self.label):
            raise ValueError("this item was forgotten. Run `wf forget` again, to take it out.")
        return self._feed.owner.stored_result(body, item)

    def with_hidden_texts(self, frame: Frame) -> StoredItem:
        """The item may have learned as it ran that some of its own values are hidden."""
        if frame.item is None or not frame.hiding.has_texts:
            return self.stored
        found = frame.hiding.paths_of_texts(without(frame.item.value, frame.item.hidden))
        return replace(self.stored, hidden=(*self.stored.hidden, *found))

    def release(self) -> None:
        context = self._feed.host.context
        for key in (self.frame_id, *self._keys):
            context.journal.release(key)
        for key in self._loaded.marks:
            context.traced.pop(key, None)
        self._feed.host.repeats.remove_keys(self._keys)
