"""A run as its caller sees it, and its form as JSON data."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any, Final, Self

import msgspec

from wf_core.errors import StoreError
from wf_core.journal.progress import RunStatus
from wf_core.journal.records import Record
from wf_core.journal.trace import RESULT, Row, moment
from wf_core.machine.frames import ExecutionFrame
from wf_core.questions.answers import InterruptRequest
from wf_core.storage.archive import whole_journal
from wf_core.storage.format import VERSION, damaged, parse, require_version
from wf_core.storage.reader import RunStores
from wf_core.values import Json, as_plain, decode, encode, pack, unpack
from wf_core.values.notes import Notes, notes_in
from wf_core.values.paths import parse_path
from wf_core.values.schemas import Schema

_FORMAT: Final = "wf-run"


@dataclass(frozen=True, slots=True)
class TraceEntry:
    """One step that a frame took. `duration` is in seconds, and covers all attempts."""

    frame_id: str
    node_id: str
    step_type: str
    resolved_input: Json
    outcome: str | None
    next_node_id: str | None
    output: Json
    state_changes: Json
    started_at: datetime
    duration: float
    attempts: int
    error: str | None
    answered_by: str | None
    answered_at: str | None
    cost: float = 0.0
    tokens: int = 0
    from_cache: bool = False
    is_unpriced: bool = False

    @classmethod
    def _from_row(cls, row: Row) -> Self:
        return cls(
            row.frame_id,
            row.node_id,
            row.step_type,
            decode(row.resolved_input),
            row.outcome,
            row.next_node_id,
            decode(row.output),
            decode(row.state_changes),
            moment(row.started),
            row.duration / 1e6,
            row.attempts,
            row.error,
            row.answered_by,
            row.answered_at,
            row.cost,
            row.tokens,
            row.saved is not None,
            row.is_unpriced,
        )


@dataclass(frozen=True)
class History:
    """What a resume needs. The caller cannot reach it, so changing a `RunState` changes no run."""

    run_id: str
    first_version: int
    workflow_input: bytes
    frames: list[ExecutionFrame]
    # The journal records and the trace rows, or the stores that hold them.
    entries: list[Record | Row] | RunStores

    def records(self) -> list[Record]:
        if isinstance(self.entries, RunStores):
            return list(self.entries.reopen().journal({}))
        return [entry for entry in self.entries if not isinstance(entry, Row)]

    def records_with_parts(self) -> list[Record]:
        if isinstance(self.entries, RunStores):
            return list(whole_journal(self.entries.reopen()))
        return self.records()

    def rows(self) -> list[Row]:
        if isinstance(self.entries, RunStores):
            return list(self.entries.reopen().trace())
        return [entry for entry in self.entries if isinstance(entry, Row)]


@dataclass(kw_only=True)
class RunState:
    """A run, as it was when it was returned. `state` holds only what is committed.

    `unpriced` counts the replies that `cost` leaves out, as their price is not known.
    """

    workflow_name: str
    status: RunStatus
    state: Json
    output: Json
    outcome: str | None
    error: str | None
    cost: float
    unpriced: int = 0
    interrupts: list[InterruptRequest]
    _history: History = field(repr=False, compare=False)

    @property
    def interrupt(self) -> InterruptRequest | None:
        """The first open question."""
        return self.interrupts[0] if self.interrupts else None

    @cached_property
    def workflow_input(self) -> Json:
        given: Json = as_plain(unpack(self._history.workflow_input))
        return given

    @cached_property
    def trace(self) -> list[TraceEntry]:
        return [
            TraceEntry._from_row(row) for row in self._history.rows() if row.step_type != RESULT
        ]

    @cached_property
    def frames(self) -> dict[str, ExecutionFrame]:
        return {frame.id: frame for frame in self._history.frames}


class _Dump(msgspec.Struct, kw_only=True):
    format: str
    version: int
    first_version: int = 1
    run_id: str
    workflow_name: str
    status: RunStatus
    workflow_input: Json
    input_notes: Notes = []
    state: Json
    output: Json
    outcome: str | None
    error: str | None
    cost: float
    unpriced: int = 0
    interrupts: list[InterruptRequest]
    frames: list[ExecutionFrame]
    journal: list[Record]
    trace: list[Row]


_SHARED: Final = (
    "workflow_name",
    "status",
    "state",
    "output",
    "outcome",
    "error",
    "cost",
    "unpriced",
    "interrupts",
)


def dump_run_state(run: RunState) -> Json:
    """The whole run as versioned JSON data, for `load_run_state`."""
    history = run._history
    given = unpack(history.workflow_input)
    dump = _Dump(
        format=_FORMAT,
        version=VERSION,
        run_id=history.run_id,
        first_version=history.first_version,
        workflow_input=given,
        input_notes=notes_in(given),
        frames=history.frames,
        journal=history.records_with_parts(),
        trace=history.rows(),
        **{name: getattr(run, name) for name in _SHARED},
    )
    data: Json = decode(encode(dump))
    return data


def load_run_state(data: Any) -> RunState:
    """Read what `dump_run_state` gave. It needs no workflow, and evaluates nothing."""
    if not isinstance(data, dict) or data.get("format") != _FORMAT:
        raise StoreError("This is not a dumped run. Pass the data that dump_run_state gave.")
    where = "The dumped run"
    require_version(data.get("version"), where)
    try:
        dump = parse(encode(data), _Dump, where)
    except (TypeError, UnicodeError, RecursionError) as error:
        raise damaged(where, str(error)) from None
    for question in dump.interrupts:
        try:
            Schema(question.resume_schema)
            list(map(parse_path, question.needs))
        except ValueError:
            raise damaged(where, f'the question "{question.id}" cannot be answered') from None
    given = pack(unpack(encode((dump.workflow_input, dump.input_notes))))
    history = History(
        dump.run_id, dump.first_version, given, dump.frames, [*dump.journal, *dump.trace]
    )
    return RunState(_history=history, **{name: getattr(dump, name) for name in _SHARED})
