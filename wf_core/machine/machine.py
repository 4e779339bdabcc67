"""The machine: one execution of a run.

A driver sets `now`, takes calls from `next_call`, and hands back results, answers and the passing
of time. What is worth keeping goes to `log`, for the driver to store.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Any
from zlib import crc32

from msgspec import Raw

from wf_core.compiler.plan import BoundStep, Link, Plan, Step
from wf_core.compiler.redaction import without
from wf_core.compiler.writes import Write
from wf_core.errors import RuleError
from wf_core.journal.checked import Checker
from wf_core.journal.keys import ROOT
from wf_core.journal.lookup import Journal
from wf_core.journal.records import (
    Answered,
    Charged,
    Failed,
    Forgot,
    Keyed,
    Moved,
    Postponed,
    Record,
    Restarted,
)
from wf_core.journal.trace import MICROS, Row
from wf_core.machine import calls
from wf_core.machine.failures import Failure, StepError, describe_error, hidden_from
from wf_core.machine.foreach import Loop
from wf_core.machine.frames import ExecutionFrame, Frame, FrameStatus, Halt
from wf_core.machine.groups import Group
from wf_core.machine.limits import RunLimits, Stop
from wf_core.machine.lineage import State
from wf_core.machine.moves import earlier_key, edition_of
from wf_core.machine.scheduler import Scheduler
from wf_core.machine.sharding import Shard
from wf_core.machine.tally import Tally
from wf_core.machine.walk import WorkflowCall, walk
from wf_core.machine.work import Call, Question
from wf_core.questions.models import InterruptRequest
from wf_core.values import Json, encode, look_up


class Machine:
    def __init__(
        self,
        plan: Plan,
        workflow_input: Json,
        run_id: str,
        limits: RunLimits,
        journal: Journal,
        traced: Mapping[str, int],
    ) -> None:
        """`traced` has the mark of each control step that earlier executions have traced."""
        self.plan = plan
        self.run_id = run_id
        self.limits = limits
        self.max_steps = limits.max_steps
        self.journal = journal
        self.traced = traced
        self.shard: Shard | None = None
        self.max_repeats: int | None = None
        # A platform's way to take its secrets out of a failure's message.
        self.mask: Callable[[str], str] = str

        self.now = 0.0
        self.log: deque[Record | Row] = deque()
        self.scheduler = Scheduler()
        self.tally = Tally()
        self.retries_failures = False
        self.checker = Checker(journal, self.log.append)
        workflow_input = self.checker.input(plan, ROOT, workflow_input)
        self.state = State({**plan.defaults, **workflow_input})
        self.ended: list[ExecutionFrame] = []
        self.refusals: dict[str, str] = {}
        self.failure: Failure | None = None
        self.stopped: Stop | None = None
        self.shard_done = False
        self.put_aside_until: float | None = None
        self._root = Frame(ROOT, "workflow", None, 0, self.state, workflow_input, Halt(None))
        self.result = WorkflowCall(self, self._root)

    # What a driver calls.

    def amend(self, record: Forgot | Restarted) -> None:
        """Before `start`: have the run repeat something that it has recorded."""
        self.retries_failures |= record == Forgot([ROOT])
        self.journal.add(record)
        self.log.append(record)

    def start(self) -> None:
        """Replay the journal. Live work then waits in line."""
        self.journal.add(began := edition_of(self.plan))
        self.log.append(began)
        self.result.start(self._root, self.plan)
        self.scheduler.settle()

    def next_call(self) -> Call | None:
        """The call to start now, if there is one."""
        if (call := self.scheduler.first_call()) is None:
            return None
        if self.journal.has_records:
            self.journal.note_payment(call.key, call.digest)
        if not self.may_pay():
            return None
        self.tally.calls_made += 1
        self.scheduler.start(call)
        return call

    def may_pay(self) -> bool:
        """Whether a call or a further attempt may start. Stops the run if a limit forbids it."""
        cost, max_cost, changed = self.journal.cost, self.limits.max_cost, self.journal.changed
        if max_cost is not None and float(cost) >= max_cost:
            self.stop(Stop.at_max_cost(float(cost), max_cost))
        elif self.max_repeats is not None and changed > self.max_repeats:
            self.stop(Stop.at_max_repeats(changed, self.max_repeats))
        return not self.scheduler.closed

    def finish_call(self, call: Call) -> None:
        """Take a call's `result` or `error`."""
        self.scheduler.wake(call.frame)
        self.scheduler.settle()

    def drop_call(self, call: Call, error: BaseException | None) -> None:
        """Take back a call that has no result and is not wanted now. A resume makes it again."""
        if error is not None:
            self.log.append(
                calls.row_of(
                    self, call, None, ": ".join(describe_error(error, hidden_from(call), self.mask))
                )
            )
        if self.put_aside_until is not None and call.due:
            progress = call.due, call.retries_used, call.waited
            self.log.append(Postponed(call.key, call.digest, *progress, call.frame.item_labels))
        if not call.attempts:
            self.tally.calls_made -= 1
        call.frame.status = FrameStatus.PENDING
        if call.frame.abandoned:
            self.finish_call(call)

    def answer(self, answer: Answered) -> None:
        """Record an answer. It moves its frame now if the question is open, or else when it is."""
        if answer.id in self.journal.answers:
            return
        self.journal.add(answer)
        self.log.append(answer)
        if (question := self.scheduler.questions.get(answer.id)) is not None:
            self.scheduler.wake(question.frame)
            self.scheduler.settle()

    def next_due(self) -> float | None:
        timer = self.scheduler.next_timer()
        return timer.due if timer else None

    def tick(self) -> None:
        """End the waits that are due."""
        while (timer := self.scheduler.next_timer()) is not None and timer.due <= self.now:
            self.scheduler.wake(timer.frame)
            self.scheduler.settle()

    def charge(self, amount: float) -> None:
        self.journal.cost += Decimal(repr(amount))
        self.log.append(Charged(amount))

    def stop(self, stop: Stop | None = None) -> None:
        """Start nothing more. With a reason the run fails; without, it is only put aside."""
        self.stopped = self.stopped or stop
        self.scheduler.closed = True

    def put_aside(self, until: float) -> None:
        """Stop, as nothing can move before this time. Calls between attempts will go on then."""
        self.put_aside_until = until
        self.stop()

    # What it knows.

    @property
    def has_failed(self) -> bool:
        return self.result.outcome is None and bool(self.failure or self.stopped)

    def questions(self) -> list[InterruptRequest]:
        """Those of a run that has failed are withdrawn."""
        return [question.request for question in self._open_questions()]

    def shown_questions(self) -> list[InterruptRequest]:
        return [question.shown() for question in self._open_questions()]

    def _open_questions(self) -> list[Question]:
        return [] if self.has_failed else list(self.scheduler.questions.values())

    def open_frames(self) -> Iterator[Frame]:
        frames = list(self.result.children)
        for frame in frames:
            yield frame
            # Read once, as the writer's thread calls this while the frames move.
            if isinstance(group := frame.waiting_for, Group):
                frames += group.children

    def clogged_loops(self) -> list[str]:
        """The loops that admit no item only because of `max_outstanding`."""
        waits = ((frame.node_id, frame.waiting_for) for frame in self.open_frames())
        return sorted(
            {name for name, loop in waits if isinstance(loop, Loop) and loop.is_clogged()}
        )

    # What the steps call.

    def spawn(self, frame: Frame, link: Link) -> None:
        frame.steps = walk(self, frame, link)
        self.scheduler.ready.append(frame)

    def end(self, frame: Frame, end: Link | Failure | None) -> None:
        completed = isinstance(end, Link) and not frame.abandoned
        frame.status = FrameStatus.COMPLETED if completed else FrameStatus.FAILED
        assert frame.siblings is not None
        frame.siblings.ended(frame, end)
        self.ended.append(frame.snapshot())

    def recall(self, frame: Frame, key: str, digest: str) -> Sequence[Keyed]:
        """All that is recorded for this visit, oldest first."""
        records = self.journal.recall(key, digest)
        if records or not self.journal.has_other_editions:
            return records
        if (earlier := earlier_key(self.journal, frame, digest)) is None:
            return records
        self.log.append(move := Moved(earlier, digest, key, frame.item_labels))
        return self.journal.move(move)

    def standing_failure(self, frame: Frame, record: Keyed | None) -> StepError | None:
        """A recorded failure that would fail the run does not stand, so a resume repeats it."""
        if type(record) is Failed and (frame.guarded or self.journal.failures_stand):
            return StepError(record.error_type, record.message)
        return None

    def write(self, frame: Frame, step: BoundStep, output: Any) -> list[Write]:
        """Write an output that has been checked against its step's schema."""
        writes = step.outputs.writes(output)
        self._write(frame, writes)
        return writes

    def commit_barrier(
        self, frame: Frame, step: Step, key: str, link: Link, writes: list[Write], started: float
    ) -> None:
        self._write(frame, writes)
        row = self.row(key, frame, step, link, started)
        targets = dict.fromkeys(target for target, _ in writes)
        if isinstance(frame.lineage, State):
            values = frame.lineage.values
            row.state_changes = _changes([(t, look_up(values, t.parts)) for t in targets])
        else:
            row.buffered = tuple(target.name for target in targets)
        self.trace_once(row, frame)

    def _write(self, frame: Frame, writes: list[Write]) -> None:
        frame.lineage.apply(writes)
        assert frame.siblings is not None
        frame.siblings.wrote(frame, writes)

    def failure_of(self, frame: Frame, error: RuleError | StepError, *position: int) -> Failure:
        failure = Failure.of(frame, error, self.mask)
        self.tally.note_example(failure)
        failure.position = position
        assert frame.step is not None
        self.tally.errors[frame.step] += 1
        if isinstance(error, RuleError):  # A call or a question has traced its own.
            row = self.row(f"{frame.id}:!", frame, frame.step, None, self.now)
            row.error = f"{failure.error_type}: {failure.message}"
            self.trace_once(row, frame)
        return failure

    def fail(self, failure: Failure) -> None:
        """Nothing will handle this failure. Of several, the first in item order is reported."""
        for frame in failure.frame.ancestry():
            frame.status = FrameStatus.FAILED
        if self.failure is None or failure.order() < self.failure.order():
            self.failure = failure
        self.tally.failures.append(failure.as_item(failure.frame, handled=False))
        self.scheduler.closed = True

    def row(
        self, key: str, frame: Frame, step: Step, link: Link | None, started: float, mark: int = 0
    ) -> Row:
        outcome, to = (link.outcome, link.to) if link else (None, None)
        began = int(started * MICROS)
        took = int((self.now - started) * MICROS) if self.now > started else 0
        return Row(key, mark, frame.id, step.id, step.type, step.subgraph, outcome, to, began, took)

    def show_writes(self, row: Row, frame: Frame, step: BoundStep, writes: list[Write]) -> None:
        if type(frame.lineage) is State:
            row.state_changes = _changes(writes)
        else:
            row.buffered = step.outputs.names

    def is_new(self, key: str, mark: int) -> bool:
        return self.traced.get(key) != mark

    def trace_once(self, row: Row, frame: Frame) -> bool:
        """Log a control step's row, unless an earlier execution logged the same."""
        words = f"{row.outcome} {row.next_node_id} {row.error} {row.answered_at}".encode()
        row.mark = (
            crc32(
                row.state_changes, crc32(row.output, crc32(frame.item_digest + frame.salt + words))
            )
            or 1
        )
        if is_new := self.is_new(row.key, row.mark):
            self.log.append(row)
        return is_new


def _changes(writes: Sequence[Write]) -> Raw:
    return Raw(encode({t.name: without(v, t.hidden) for t, v in writes if () not in t.hidden}))
