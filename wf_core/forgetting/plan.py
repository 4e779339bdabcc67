"""Finds all that some keys' items hold in one workflow's run, and says what cannot be reached."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from msgspec import Raw

from wf_core.bodies.loops.items import PART_ITEMS
from wf_core.bodies.results import VALUE
from wf_core.forgetting.frames import Frames, Owner
from wf_core.forgetting.parts import StoredParts, source_listed_by, source_of
from wf_core.forgetting.texts import LONG_TEXT
from wf_core.forgetting.values import Cut, Values
from wf_core.journal.keys import enclosing, label_of, name_of_frame
from wf_core.journal.parts import key_of
from wf_core.journal.progress import FailedItem, RunStatus, cause_key
from wf_core.journal.records import (
    Answered,
    Asked,
    Cacheable,
    CacheName,
    Called,
    Failed,
    Record,
    Sent,
)
from wf_core.journal.trace import RESULT, Row
from wf_core.storage.browsing import Filter, failures_in, loop_of, result_in
from wf_core.storage.question_pages import OpenQuestions
from wf_core.storage.reader import StoredRun
from wf_core.values import decode, encode, encode_lines, encode_sorted, look_up, unpack


def records_of(run: StoredRun) -> Iterator[tuple[str, list[Record]]]:
    for segment in (*run.segments(), *run.own_segments()):
        yield from run.contents(segment)


class ForgetPlan:
    """`runs` are the stored runs that share one id, such as those of a plan, shards and a merge.

    :ivar dropped: The keys of the calls and questions outside the items that were given the items,
        or their results. These are forgotten too, and are made again if the run goes on.
    """

    def __init__(self, runs: Sequence[StoredRun], keys: Sequence[str]) -> None:
        self.runs, self.keys = runs, keys
        self.labels = {label_of(key, secret=secret) for key in keys for secret in (False, True)}
        self.frames = frames = Frames(runs, self.labels)
        own = [
            record
            for run in runs
            for segment in (*run.segments(), *run.own_segments())
            if segment.parts is None
            for _, records in run.contents(segment)
            for record in records
            if self._is_outside(record)
        ]
        self.parts = StoredParts(runs, own, frames)
        self.parts.find(keys, self.labels)
        self.values = Values(frames, self.labels)
        self.dropped: set[str] = set()
        self.questions: set[str] = set()
        self.cached: set[CacheName] = set()
        self.old_entries: set[tuple[str, str]] = set()
        self.requests = defaultdict[str, set[int]](set)
        # The sources that calls have read, and whether each is a forgotten item's own.
        self.sources: dict[str, bool] = {}
        self.causes: set[str] = set()
        self.done: set[str] = set()
        self.failures: list[FailedItem] = []
        self.items = max(run.head.progress.items for run in runs)
        self._shared_entries = 0
        self._has_old_hits = False
        self._holders: set[str] = set()
        self._replayed = [
            *self._inputs(),
            *((r.key, result_of(r)) for r in own if type(r) is Called),
        ]
        self.listed = sum(
            len(cut.members) for _, v in self._replayed for cut in self.values.cuts_in(v)
        )
        if not self.is_empty:
            self._gather()

    @property
    def is_empty(self) -> bool:
        return not (self.frames.forgotten or self.parts.count or self.listed)

    @property
    def count(self) -> int:
        """How many of the keys have an item that has begun, or else how many items there are."""
        begun = {frame.rpartition(":")[2] for frame in self.frames.forgotten} & self.labels
        return len(begun) or min(max(self.parts.count, self.listed), len(self.keys))

    def _is_outside(self, record: Record) -> bool:
        return self.frames.owner_of(key_of(record)) is Owner.OUTSIDE

    def owner_of(self, key: str) -> Owner:
        return Owner.FORGOTTEN if key in self.dropped else self.frames.owner_of(key)

    def cuts_in(self, key: str, value: Any) -> list[Cut]:
        """For a value that a replay is given at this key."""
        is_in_item = bool(enclosing(key, self.frames.around))
        cuts = list(self.values.cuts_in(value, is_in_item=is_in_item))
        return [] if self.values.keeps_lists else cuts

    def _inputs(self) -> Iterator[tuple[str, Any]]:
        return (("", given) for run in self.runs if (given := run.workflow_input()) is not None)

    def _gather(self) -> None:
        texts = self.values.texts
        texts.add([self.keys, sorted(self.labels)])
        for is_forgotten, output in self.parts.values():
            texts.add(unpack(output) if is_forgotten else None)
        for _, value in self._replayed:
            for cut in self.values.cuts_in(value):
                texts.add([look_up(value, (*cut.path, str(member))) for member in cut.members])
        listed = (failure for run in self.runs for _, failure in failures_in([run], Filter()))
        self.failures = list({(each.frame_id, each.node_id): each for each in listed}.values())
        for failure in self.failures:
            if self.owner_of(failure.frame_id) is Owner.FORGOTTEN:
                self.causes.add(cause_key(failure.node_id, failure.error_type, failure.message))
        self._take_own()
        self._leave_shared()
        if self._drop_calls_with_items():
            self._take_own()
            self._leave_shared()
        self.parts.edit(self.values.cleaned)
        for key, value in self._replayed:
            kept = self.values.without_items(value, self.cuts_in(key, value))
            if key not in self.dropped and self.values.texts_left_in(kept):
                self._holders.add(key)

    def _take_own(self) -> None:
        answers: dict[str, list[Raw]] = defaultdict(list)
        for run in self.runs:
            for row in run.trace():
                if self.owner_of(row.key) is Owner.FORGOTTEN:
                    self._take_row(row)
            for record in (record for _, records in records_of(run) for record in records):
                is_forgotten = self.owner_of(key_of(record)) is Owner.FORGOTTEN
                if source := source_listed_by(record):
                    self.sources[source] = is_forgotten
                if is_forgotten:
                    self._take_record(record)
                elif type(record) is Answered:
                    answers[record.id].append(record.payload.copy())
                elif type(record) is Called and record.cached and self._loses_items(record):
                    self.cached.add(record.cached)
            for request in OpenQuestions(run).requests():
                if self.owner_of(request.frame_id) is Owner.FORGOTTEN:
                    self.values.texts.add([request.payload, request.draft])
        self.values.texts.add([unpack(raw) for each in self.questions for raw in answers[each]])

    def _loses_items(self, record: Called) -> bool:
        return self._is_outside(record) and bool(self.cuts_in(record.key, result_of(record)))

    def _take_row(self, row: Row) -> None:
        shown = [decode(raw) for raw in (row.resolved_input, row.output, row.state_changes)]
        self.values.texts.add([shown, row.question and decode(row.question.draft)])
        if row.error is not None:
            self.causes.add(cause_key(row.node_id, *row.error.partition(": ")[::2]))
            self.values.texts.add(row.error.partition(": ")[2])
        if row.step_type == RESULT or row.buffered:
            results = [result_in(row), *([] if row.step_type == RESULT else shown[1].values())]
            self.values.results.update(map(encode_sorted, results))
        if row.step_type == RESULT or row.next_node_id == loop_of(row.frame_id):
            self.done.add(row.frame_id)
        self._has_old_hits |= row.saved is not None and self.runs[0].head.first_version < 3

    def _take_record(self, record: Record) -> None:
        if isinstance(record, Called | Asked) and record.cached is not None:
            self.cached.add(record.cached)
        if isinstance(record, Called):
            self.values.texts.add(unpack(record.output))
        elif isinstance(record, Failed):
            self.values.texts.add(record.message)
        elif isinstance(record, Asked):
            self.questions.add(record.id)
        elif isinstance(record, Sent):
            self.requests[record.tag].add(record.position)
        elif isinstance(record, Cacheable) and not record.entry.call:
            self.old_entries.add((record.entry.scope, record.entry.key))

    def _leave_shared(self) -> None:
        """Whatever another item has too stays."""
        texts = self.values.texts
        others_in_parts = (output for is_own, output in self.parts.values() if not is_own)
        while some := list(islice(others_in_parts, PART_ITEMS)):
            texts.note_of_others(encode(some))
        for run in self.runs:
            for segment in run.segments():
                rows = [r for r in run.rows_in(run.trace_lines(segment)) if self._is_of_other(r)]
                texts.note_of_others(encode_lines(rows))
                for row in rows if not self.values.keeps_lists else ():
                    if b"[" in bytes(row.resolved_input) and any(
                        encode(key)[1:-1] in bytes(row.resolved_input) for key in self.keys
                    ):
                        self.values.keeps_lists |= any(
                            self.values.cuts_in(decode(row.resolved_input))
                        )
            for _, records in records_of(run):
                others = [r for r in records if self.owner_of(key_of(r)) is Owner.OTHER_ITEM]
                texts.note_of_others(encode_lines(others))
                for record in others:
                    self._leave_used_by(record)

    def _is_of_other(self, row: Row) -> bool:
        """An item around a forgotten one keeps its own value."""
        return row.key in self.frames.around or self.owner_of(row.key) is Owner.OTHER_ITEM

    def _leave_used_by(self, record: Record) -> None:
        if isinstance(record, Called | Asked) and record.cached in self.cached:
            self.cached.discard(record.cached)
            self._shared_entries += 1
        if isinstance(record, Asked):
            self.questions.discard(record.id)
        elif isinstance(record, Sent) and record.tag in self.requests:
            self.requests[record.tag].discard(record.position)

    def _drop_calls_with_items(self) -> bool:
        """What such a call has given is the items' too, so a later call with that is dropped."""
        values, has_begun = self.values, False
        rows = sorted(
            (
                row
                for run in self.runs
                for row in run.trace()
                if self.frames.owner_of(row.key) is Owner.OUTSIDE
                or row.key in self.frames.forgotten
            ),
            key=lambda row: row.started,
        )
        asked = [
            (record.key, decode(record.shown))
            for run in self.runs
            for _, records in records_of(run)
            for record in records
            if type(record) is Asked and self._is_outside(record)
        ]
        for row in rows:
            has_begun |= row.key in self.frames.forgotten
            is_asked = (
                row.step_type in ("node", "interrupt") and source_of(row.key) not in self.sources
            )
            if is_asked and self._holds_items(
                row.key, decode(row.resolved_input), is_later=has_begun
            ):
                self.dropped.add(row.key)
                values.texts.add(decode(row.output))
        self.dropped.update(
            key for key, shown in asked if self._holds_items(key, shown, is_later=True)
        )
        return bool(self.dropped)

    def _holds_items(self, key: str, given: Any, *, is_later: bool) -> bool:
        texts = self.values.texts.found_in(given) if is_later else ()
        if any(len(text) >= LONG_TEXT or text in self.keys for text in texts):
            return True
        return not enclosing(key, self.frames.around) and self.values.holds_item_or_result(given)

    def unsearched(self) -> list[str]:
        """Each in words that follow "It has not searched"."""
        loops = {loop.name for loop in self.frames.loops if not loop.is_keyed}
        found = [f'the loop "{name}", which has no key' for name in sorted(loops)]
        if count := self.parts.unsearched():
            found.append(f"{count} source{'s' * (count > 1)} that no loop has begun with")
        if all(run.head.status != RunStatus.COMPLETED for run in self.runs):
            found.append("any loop that has not begun, which will leave these keys out")
        return found

    def out_of_reach(self) -> Iterator[str]:
        """What stays of the items."""
        if self.is_empty:
            return
        yield from (
            f"the files in {url}" for url in sorted({u for r in self.runs for u in r.head.outputs})
        )
        for key in sorted(self._holders):
            where = (
                f'the result of "{key.rpartition(":")[2].partition("@")[0]}"'
                if key
                else "the input"
            )
            yield f"some of their values in {where}, as other items may depend on that"
        if not (self.listed or self.parts.count or self._holders or self.frames.around):
            yield "any input or result that has them in another form, as none has them as items"
        if self.frames.around:
            example = name_of_frame(min(self.frames.around))
            yield f"the own value of each item around them, such as {example}"
        if self._shared_entries:
            yield f"{self._shared_entries:,} of their cache entries, which other items use too"
        if self._has_old_hits:
            yield "the cache entries that an earlier release has given them"
        if open_jobs := [
            j for r in self.runs for j in r.jobs() if j.is_open and self.requests.get(j.tag)
        ]:
            yield f"their requests at the service of the job {open_jobs[0].id or open_jobs[0].tag}"


def result_of(record: Called) -> Any:
    """A body's call stores its result in a field. The whole output stands for a document's."""
    output = unpack(record.output)
    return output.get(VALUE) if "@" in record.key.rpartition(":")[2] else output
