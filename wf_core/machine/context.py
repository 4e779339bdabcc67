"""What a step may use besides effects: the time, the journal and the trace."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any
from zlib import crc32

from wf_core.compiler.plan import Link, Plan, Step
from wf_core.errors import RuleError
from wf_core.identity.findings import Fingerprint
from wf_core.journal.checked import Checker
from wf_core.journal.lookup import Journal
from wf_core.journal.parts import Entry
from wf_core.journal.records import Failed, Keyed, Moved, Raised, Record
from wf_core.journal.trace import MICROS, Row
from wf_core.machine.cache_key import CacheKey
from wf_core.machine.caching import RunCache
from wf_core.machine.effects import Lookup, Steps, perform
from wf_core.machine.failures import Failure, StepError
from wf_core.machine.frames import Frame
from wf_core.machine.moves import earlier_key
from wf_core.machine.stats import Stats
from wf_core.values import Json
from wf_core.values.hints import Hint


class StepContext:
    """Lets steps read what earlier sessions recorded, and record what they learn.

    It knows nothing of the scheduler, so a step cannot make any frame move.

    :param traced: The mark of each step without a call that earlier sessions have traced.
    :param mask: Takes a platform's secrets out of a failure's message or item.
    :param fingerprint: Gives what the cache binds a handler's entries to.
    """

    def __init__(
        self,
        run_id: str,
        journal: Journal,
        traced: dict[str, int],
        max_steps: int,
        mask: Callable[[Any], Any],
        fingerprint: Callable[[Callable[..., Any], Hint | None], Fingerprint],
    ) -> None:
        self.run_id = run_id
        self.journal = journal
        self.traced = traced
        self.max_steps = max_steps
        self.mask = mask
        self.now = 0.0
        # New journal records and trace rows, in order, until they are stored.
        self.log: deque[Entry] = deque()
        self.stats = Stats()
        self.checker = Checker(journal, self.log.append)
        self.fingerprint = fingerprint
        # None where there is no database, as in a unit test.
        self.cache: RunCache | None = None
        # For documents: how many cached calls of each kind each item has made.
        self.equal_cached_calls: dict[str, int] = {}
        # Why an answer could not be used, by its question's id.
        self.refusals: dict[str, str] = {}
        # Gives the steps of a frame that runs a body on this input. A session with bodies sets it.
        self.run_body: Callable[[Frame, Plan, Json], Steps[Any]] | None = None

    def record(self, record: Record) -> None:
        """Log a record that this session must act on too."""
        self.journal.add(record)
        self.log.append(record)

    def look_up(self, frame: Frame, key: CacheKey) -> Steps[Lookup]:
        """What the cache has for a call or a question."""
        lookup = Lookup(frame, key)
        if key.new_entry is not None and not key.takes(key.new_entry, self.now):
            key.new_entry = None
        if key.new_entry is None:
            yield from perform(lookup)
        lookup.entry = key.new_entry or lookup.entry
        return lookup

    def recall(self, frame: Frame, key: str, digest: str) -> Sequence[Keyed]:
        """All that is recorded for this visit to a step, oldest first."""
        records = self.journal.recall(key, digest)
        if records or not self.journal.has_other_revisions:
            return records
        earlier = earlier_key(self.journal, frame, digest)
        if earlier is None:
            return records
        move = Moved(earlier, digest, key, frame.item_labels)
        self.log.append(move)
        return self.journal.move(move)

    def recorded_failure(self, frame: Frame, record: Keyed | None) -> StepError | None:
        """The failure to replay, if any. One that would fail the run is tried again instead."""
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
