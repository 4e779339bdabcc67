"""What the frames of one session share: the time, the journal, the log, and the counts."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from traceback import walk_tb
from typing import Any, Final
from zlib import crc32

from wf_core.errors import RuleError
from wf_core.identity.findings import Fingerprint
from wf_core.journal.checked import Checker
from wf_core.journal.forgotten import Forgotten
from wf_core.journal.lookup import Journal
from wf_core.journal.parts import Entry
from wf_core.journal.progress import FailedItem, LoopCount, Outage, cause_key
from wf_core.journal.records import Answered, Failed, Keyed, Moved, Raised, Record
from wf_core.journal.trace import MICROS, Row
from wf_core.machine.cache import RunCache
from wf_core.machine.frames import (
    Effect,
    ExecutionFrame,
    Frame,
    FrameStatus,
    Link,
    Step,
    Steps,
    Timer,
    perform,
)
from wf_core.machine.limits import Sample, SampledLoop, Shard
from wf_core.machine.scheduler import Scheduler
from wf_core.machine.stops import Failure, StepError, Stop, StopReason
from wf_core.old_formats import is_key_of_items
from wf_core.values import Json
from wf_core.values.hints import Hint

MAX_EXAMPLES: Final = 50


@dataclass(slots=True)
class Stats:
    """A session's counts, replayed steps included. The items are those of the outermost loops."""

    items: int = 0
    items_done: int = 0
    items_failed: int = 0
    loops: defaultdict[str, LoopCount] = field(default_factory=lambda: defaultdict(LoopCount))
    calls_made: int = 0
    calls_reused: int = 0
    attempts: int = 0
    # The same for each step, but for the engine's own.
    attempts_of: defaultdict[Any, int] = field(default_factory=lambda: defaultdict(int))
    # The attempts that are under way, each with when it began, the oldest first.
    running: dict[Effect, float] = field(default_factory=dict)
    # The requests a second that each rate limit allows now.
    rates: dict[str, float] = field(default_factory=dict)
    # The steps whose requests a sample has sent at the ordinary price, and a full run would not.
    steps_with_jobs: set[tuple[str | None, str]] = field(default_factory=set)
    # The loops that are paused for an outage, by their keys.
    outages: dict[str, Outage] = field(default_factory=dict)
    visits: defaultdict[Step, int] = field(default_factory=lambda: defaultdict(int))
    errors: defaultdict[Step, int] = field(default_factory=lambda: defaultdict(int))
    # For each loop, by its subgraph and id: how many items have succeeded, and how many failed.
    outcomes: dict[tuple[str | None, str], tuple[int, int]] = field(default_factory=dict)
    # The name and the `key` of each loop that has begun.
    loop_keys: dict[tuple[str, tuple[str, ...] | None], None] = field(default_factory=dict)
    # The graph that bodies have made so far: from a step, by an outcome, to a step.
    edges: dict[tuple[Step, str, Step], None] = field(default_factory=dict)
    failures: list[FailedItem] = field(default_factory=list)
    # The first live failure of each cause, for each line that raised it. These have tracebacks.
    examples: dict[tuple[str, object], Failure] = field(default_factory=dict)
    open_frames: dict[Frame, None] = field(default_factory=dict)
    ended_frames: list[ExecutionFrame] = field(default_factory=list)
    sampled_loops: list[SampledLoop] = field(default_factory=list)
    # The items that were traced before, and have started anew or have left their list.
    readmitted: set[str] = field(default_factory=set)
    # Whether an item that was traced before has now returned something else.
    has_revised_result: bool = False
    # For loops over sources: each one's number of parts, and the failures that those list.
    stored_loops: dict[str, int] = field(default_factory=dict)
    failures_in_parts: int = 0
    # The folders that loops have finished writing.
    outputs: list[str] = field(default_factory=list)

    def add_items(self, loop: str, count: int) -> None:
        self.items += count
        self.loops[loop].items += count

    def end_items(self, loop: Step, succeeded: int, failed: int, *, is_outermost: bool) -> None:
        before = self.outcomes.get(name := (loop.subgraph, loop.id), (0, 0))
        self.outcomes[name] = before[0] + succeeded, before[1] + failed
        if is_outermost:
            self.items_done += succeeded + failed
            self.items_failed += failed
            self.loops[loop.id].done += succeeded + failed

    def add_example(self, failure: Failure) -> None:
        cause = failure.cause
        if cause is None or isinstance(cause, RuleError | StepError):
            return
        if len(self.examples) < MAX_EXAMPLES:
            lines = tuple((frame.f_code, line) for frame, line in walk_tb(cause.__traceback__))
            key = cause_key(failure.node_id, failure.error_type, failure.message)
            self.examples.setdefault((key, lines), failure)


@dataclass(eq=False, kw_only=True)
class StepContext:
    """Lets steps read what earlier sessions recorded, and record what they learn.

    :param traced: The mark of each step without a call that earlier sessions have traced.
    :param mask: Takes a platform's secrets out of a failure's message or item.
    :param fingerprint: Gives what the cache binds a handler's entries to.
    """

    run_id: str
    journal: Journal
    traced: dict[str, int]
    max_steps: int
    max_retry_wait: float
    mask: Callable[[Any], Any]
    fingerprint: Callable[[Callable[..., Any], Hint | None], Fingerprint]
    shard: Shard | None
    sample: Sample | None

    def __post_init__(self) -> None:
        self.now = 0.0
        self.scheduler = Scheduler(self._end_frame)
        # New journal records and trace rows, in order, until they are stored.
        self.log: deque[Entry] = deque()
        self.stats = Stats()
        # The keys whose items no loop runs.
        self.forgotten: Sequence[Forgotten] = ()
        # Whether items wait to be tried again, which only a new session can do.
        self.wants_replay = False
        self._item_to_find = self.sample if self.sample and self.sample.item is not None else None
        self.checker = Checker(self.journal, self.log.append)
        # None where there is no database, as in a unit test.
        self.cache: RunCache | None = None
        # For documents: how many cached calls of each kind each item has made.
        self.equal_cached_calls: dict[str, int] = {}
        # Why an answer could not be used, by its question's id.
        self.refusals: dict[str, str] = {}
        # Gives the steps of a frame that runs a body's plan on this input. A session sets it.
        self.run_body: Callable[[Frame, Any, Json], Steps[Any]] | None = None
        # Gives a cached call its `Contents`, from its arguments. A session sets it.
        self.contents_of: Callable[[Any, object], Any] = lambda _call, _arguments: None
        self.next_poll: Callable[[], float | None] = lambda: None
        self.on_frame_end: Callable[[Frame], None] | None = None

    # What moves the run from outside.

    def start(self, root: Frame, now: float) -> None:
        """Replay the journal. Live work is then queued, and no call has been made."""
        self.now = now
        self.stats.open_frames[root] = None
        self.scheduler.add_frame(root)
        self.scheduler.run_ready()

    def answer(self, answer: Answered, now: float) -> None:
        """Record an answer. It moves its frame now if the question is open, or else when it is."""
        if answer.id in self.journal.answers:
            return
        self.now = now
        self.record(answer)
        if answer.id in self.scheduler.questions:
            self.scheduler.wake_askers(answer.id)
            self.scheduler.run_ready()

    def tick(self, now: float) -> None:
        self.now = now
        self.scheduler.end_waits(now)

    def stop_if_replay_is_wanted(self) -> None:
        """A driver calls this when it has no call to make."""
        if self.wants_replay:
            self.scheduler.stop(Stop(StopReason.REPLAY))

    def next_due(self) -> float | None:
        """When the first wait ends, or a job is to be polled."""
        return min(filter(None, (self.next_wait(), self.next_poll())), default=None)

    def next_wait(self) -> float | None:
        timer = self.scheduler.next_timer()
        return None if timer is None else timer.due

    def _end_frame(self, frame: Frame) -> None:
        has_failed, stats = isinstance(frame.result, Failure), self.stats
        is_complete = not has_failed and not frame.is_abandoned
        frame.status = FrameStatus.COMPLETED if is_complete else FrameStatus.FAILED
        del stats.open_frames[frame]
        if self.on_frame_end is not None:
            self.on_frame_end(frame)
        if frame.group is not None:
            frame.group.child_ended(frame)
        elif has_failed:
            self.fail_run(frame.result)
        if frame.part is None:
            stats.ended_frames.append(frame.snapshot())

    def fail_run(self, failure: Failure) -> None:
        """Stop the run for a failure that nothing will handle."""
        for frame in failure.frame.ancestry():
            frame.status = FrameStatus.FAILED
        self.stats.failures.append(failure.as_item(failure.frame, handled=False))
        self.scheduler.stop(Stop.at_failure(failure))

    # What steps use.

    def record(self, record: Record) -> None:
        """Log a record that this session must act on too."""
        self.journal.add(record)
        self.log.append(record)

    @functools.cached_property
    def traced_below(self) -> Counter[str]:
        """How many keys earlier sessions have traced right below each key."""
        return Counter(key.rpartition(":")[0] for key in self.traced)

    def item_to_find(self) -> Sample | None:
        """If only one item is to run, this gives that wish to the first loop that asks."""
        wish, self._item_to_find = self._item_to_find, None
        return wish

    def sleep_until(self, frame: Frame, due: float) -> Steps[None]:
        if due > self.now:
            yield from perform(Timer(frame, due))

    def recall(self, frame: Frame, key: str, digest: str) -> Sequence[Keyed]:
        """All that is recorded for this visit to a step, oldest first."""
        records = self.journal.recall(key, digest)
        if records or not self.journal.has_other_revisions:
            return records
        earlier = _earlier_key(self.journal, frame, digest)
        if earlier is None:
            return records
        move = Moved(earlier, digest, key, frame.item_labels)
        self.log.append(move)
        return self.journal.move(move)

    def recorded_failure(self, frame: Frame, record: Keyed | None) -> StepError | None:
        """The failure to replay, if any.

        A document's failure that would fail the run is tried again instead. A body's always
        replays, until `bodies/running.py` has it forgotten.
        """
        if type(record) is Raised:
            return StepError(record.error_type, record.message)
        if type(record) is Failed and (frame.failure_is_handled or self.journal.keeps_failures):
            return StepError(record.error_type, record.message)
        return None

    def failure_of(self, frame: Frame, error: RuleError | StepError, *position: int) -> Failure:
        """Count and trace the error of the step that a frame is at."""
        failure = Failure.of(frame, error, self.mask)
        failure.position = position
        self.stats.add_example(failure)
        assert frame.step is not None
        self.stats.errors[frame.step] += 1
        if isinstance(error, RuleError):  # A call or a question has traced its own.
            row = self.row(f"{frame.id}:!", frame, frame.step, None, self.now)
            row.error = f"{failure.error_type}: {failure.message}"
            self.trace_once(row, frame)
        return failure

    def row(
        self, key: str, frame: Frame, step: Step, link: Link | None, started: float, mark: int = 0
    ) -> Row:
        """A trace row for a step that ends now. The caller adds its values, and logs it."""
        outcome, to = (link.outcome, link.to) if link else (None, None)
        began = int(started * MICROS)
        took = int((self.now - started) * MICROS) if self.now > started else 0
        return Row(key, mark, frame.id, step.id, step.type, step.subgraph, outcome, to, began, took)

    def trace_once(self, row: Row, frame: Frame) -> bool:
        """Log a row, unless an earlier session logged the same. Says whether it was new."""
        words = f"{row.outcome} {row.next_node_id} {row.error} {row.answered_at}".encode()
        mark = crc32(frame.item_digest + frame.salt + words)
        row.mark = crc32(row.state_changes, crc32(row.output, mark)) or 1
        is_new = self.traced.get(row.key) != row.mark
        if is_new:
            self.trace(row, frame)
        return is_new

    def trace(self, row: Row, frame: Frame) -> None:
        """Log a row, without the hidden texts in its values."""
        if frame.hiding.has_texts:
            shown = frame.hiding.shown_object
            row.resolved_input, row.output = shown(row.resolved_input), shown(row.output)
            row.state_changes = shown(row.state_changes)
            if row.question is not None:
                row.question.draft = shown(row.question.draft)
        self.log.append(row)


def _earlier_key(journal: Journal, frame: Frame, digest: str) -> str | None:
    """Where an earlier revision recorded what this frame now asks for, if an edit has moved it."""
    items = [around for around in frame.ancestry() if around.kind == "item"]
    # The loop may have been given a key since.
    by_index = "".join(f":{item.position}" for item in items)
    for labels in dict.fromkeys((frame.item_labels, by_index)):
        for key in journal.keys_to_move(digest, labels):
            return key
    unlabelled = journal.keys_to_move(digest, None)
    return next((k for k in unlabelled if is_key_of_items(k, (item.id for item in items))), None)
