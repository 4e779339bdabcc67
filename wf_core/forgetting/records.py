"""What each record of the journal, and each row of the trace, becomes. None drops one."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Final

from msgspec import Raw
from msgspec.structs import replace

from wf_core.bodies.results import VALUE
from wf_core.forgetting.frames import Owner
from wf_core.forgetting.plan import ForgetPlan, result_of
from wf_core.forgetting.values import cut_exact_form
from wf_core.journal import records as kinds
from wf_core.journal.keys import is_inside
from wf_core.journal.parts import key_of
from wf_core.journal.progress import Job
from wf_core.journal.records import Called, Record
from wf_core.journal.trace import NOTHING, Row
from wf_core.values import decode, encode, pack, unpack

QUOTED: Final = "Its message has quoted an item that was forgotten."


class Editor:
    def __init__(self, plan: ForgetPlan) -> None:
        self.plan = plan
        self._cleaned = plan.values.cleaned

    def record(self, record: Record) -> Record | None:
        plan = self.plan
        if isinstance(record, kinds.Forgot | kinds.Restarted):
            frames = self._kept(record.frames)
            return replace(record, frames=frames) if frames else None
        owner = plan.owner_of(key_of(record))
        if owner is not Owner.OUTSIDE:
            return None if owner is Owner.FORGOTTEN else record
        edited = plan.parts.record(record)
        return edited and self._outside(edited)

    def _outside(self, record: Record) -> Record | None:
        plan = self.plan
        match record:
            case Called():
                return self._call(record)
            case kinds.Raised():
                exception = self._raw(record.exception)
                return replace(record, message=self.message(record.message), exception=exception)
            case kinds.Failed():
                return replace(record, message=self.message(record.message))
            case kinds.Asked():
                return replace(record, shown=self._raw(record.shown))
            case kinds.Answered(id=question) | kinds.Checked(key=question) if (
                question in plan.questions
            ):
                return None
            case kinds.Checked():
                return None if self._has_item(unpack(record.value).get(VALUE)) else record
            case kinds.Cacheable(entry=entry):
                is_used = (entry.scope, entry.call) in plan.cached
                is_own = record.call is None and self._is_forgotten_answer(entry.value)
                return None if is_used or is_own else record
            case kinds.Charged():
                return replace(record, items=self._kept(record.items))
            case kinds.BodyFailed():
                failed, undone = self._kept(record.failed), self._kept(record.undone)
                return replace(
                    record, failed=failed, undone=undone, refusal=self._cleaned(record.refusal)
                )
            case kinds.Released():
                return replace(record, frames=self._kept(record.frames))
            case kinds.PartOpened() | kinds.PartSaved():
                restarts = {frame: record.restarts[frame] for frame in self._kept(record.restarts)}
                return replace(record, restarts=restarts)
            case kinds.JobChanged():
                return replace(record, job=self.job(record.job))
            case kinds.Held(frame=key) | kinds.Moved(to=key):
                return record if self._kept([key]) else None
        return record

    def _kept(self, keys: Iterable[str]) -> list[str]:
        return [key for key in keys if self.plan.owner_of(key) is not Owner.FORGOTTEN]

    def _call(self, record: Called) -> Called | None:
        value, output = result_of(record), unpack(record.output)
        cuts = self.plan.cuts_in(record.key, value)
        if not cuts:
            return record
        kept = self.plan.values.without_items(value, cuts)
        output = output | {VALUE: kept} if "@" in record.key.rpartition(":")[2] else kept
        try:
            for cut in cuts if kept is not output and "exact" in output else ():
                output["exact"] = cut_exact_form(output["exact"], cut)
        except LookupError:
            return None
        return replace(record, output=Raw(pack(output)))

    def _has_item(self, checked: Any) -> bool:
        """For what a model has made of a field of the input, or of one element."""
        return bool(self.plan.cuts_in("", [checked]) or self.plan.cuts_in("", checked))

    def _is_forgotten_answer(self, value: Raw) -> bool:
        return any(encode(question) in bytes(value) for question in self.plan.questions)

    def job(self, job: Job) -> Job:
        forgotten = tuple(sorted({*job.forgotten, *self.plan.requests.get(job.tag, ())}))
        return replace(job, forgotten=forgotten, asker="".join(self._kept([job.asker])))

    def row(self, row: Row) -> Row | None:
        owner = self.plan.frames.owner_of(row.key)
        if owner is not Owner.OUTSIDE or row.key in self.plan.frames.around:
            return None if owner is Owner.FORGOTTEN else row
        is_dropped = is_inside(row.key, self.plan.dropped)
        return replace(
            row,
            resolved_input=self._raw(row.resolved_input),
            output=NOTHING if is_dropped else self._raw(row.output),
            state_changes=NOTHING if is_dropped else self._raw(row.state_changes),
            error=row.error and self.message(row.error),
            earlier_errors=tuple(map(self.message, row.earlier_errors)),
            question=row.question and replace(row.question, draft=self._raw(row.question.draft)),
        )

    def message(self, text: str) -> str:
        """It goes whole, as it may quote a value in part."""
        return QUOTED if self.plan.values.texts.found_in(text) else text

    def _raw(self, raw: Raw) -> Raw:
        value = decode(raw)
        return raw if (cleaned := self._cleaned(value)) is value else Raw(encode(cleaned))
