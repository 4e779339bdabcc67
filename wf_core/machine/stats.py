"""Counts of what a session has done, replayed steps included."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from traceback import walk_tb
from typing import Final

from wf_core.compiler.plan import Step
from wf_core.errors import RuleError
from wf_core.journal.progress import FailedItem, LoopCount, cause_key
from wf_core.machine.failures import Failure, StepError
from wf_core.machine.frames import ExecutionFrame, Frame
from wf_core.machine.sampling import SampledLoop

MAX_EXAMPLES: Final = 50


@dataclass(slots=True)
class Stats:
    """A session's counts. The items are those of the outermost loops."""

    items: int = 0
    items_done: int = 0
    items_failed: int = 0
    loops: defaultdict[str, LoopCount] = field(default_factory=lambda: defaultdict(LoopCount))
    calls_made: int = 0
    calls_reused: int = 0
    visits: defaultdict[Step, int] = field(default_factory=lambda: defaultdict(int))
    errors: defaultdict[Step, int] = field(default_factory=lambda: defaultdict(int))
    # For each loop, by its subgraph and id: how many items have succeeded, and how many failed.
    outcomes: dict[tuple[str | None, str], tuple[int, int]] = field(default_factory=dict)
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
