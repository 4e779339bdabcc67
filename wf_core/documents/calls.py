"""A document's call: its payload is read from the state, and its result is written there."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Final

from msgspec.structs import replace

from wf_core.calls.call import Call
from wf_core.documents.compiled import NodeStep
from wf_core.documents.state import GraphFrame
from wf_core.errors import RuleError, suggest
from wf_core.handlers.marks import NodeResult
from wf_core.journal.keys import digest_of, payload_and_identity
from wf_core.journal.records import Called, Failed, Keyed
from wf_core.journal.trace import Row, shown
from wf_core.machine.cache import CachedCall
from wf_core.machine.context import StepContext
from wf_core.machine.frames import AbandonedError, Link, Steps
from wf_core.machine.stops import StepError
from wf_core.old_formats import notes_with_lost_zones
from wf_core.values import (
    MISSING,
    Json,
    decode,
    encode,
    encode_sorted,
    in_own_order,
    shorten,
    unpack,
)
from wf_core.values.conversion import to_json
from wf_core.values.exact import without_modules
from wf_core.values.files import by_content
from wf_core.values.notes import Noted, Notes, distinguishing, notes_in, with_notes

_ENVELOPE: Final = frozenset({"outcome", "output"})


def run_call(context: StepContext, frame: GraphFrame, step: NodeStep, key: str) -> Steps[Link]:
    journal, payload = context.journal, step.inputs.payload(frame)
    notes = notes_in(payload) if Noted.any_exists else []
    arguments = encode_sorted(payload)
    if notes and not journal.rules.notes_do_not_count:
        arguments = payload_and_identity(payload)[1]
    digest = digest_of(step.signature + frame.item_digest + arguments)
    call = NodeCall(frame, context, step, key, digest, encode(payload), step.hidden_in_payload)
    call.notes = notes
    if step.handler.cache is not None:
        call.asked = _for_cache(context, frame, step, payload, by_content(arguments))
    if call.asked is not None and step.handler.typed is not None:
        with suppress(Exception):  # The attempt then reports that the payload does not fit.
            call.contents = context.contents_of(
                call, step.handler.typed.arguments(call.fresh_payload())
            )
    records = context.recall(frame, key, digest) if journal.has_records else ()
    if not records and journal.rules.may_be_built:
        records = call.recall_with_lost_zones(payload)
    if not records or not call.replay(records):
        yield from call.make()
    if call.failure is not None:
        raise call.failure
    if call.value is MISSING:
        raise AbandonedError
    link: Link = call.value
    return link


def _for_cache(
    context: StepContext, frame: GraphFrame, step: NodeStep, payload: Json, arguments: bytes
) -> CachedCall | None:
    callee, typed = step.handler.callee, step.handler.typed
    if context.cache is None or callee is None or callee.cache is None or typed is None:
        return None
    # The notes tell apart two models that have the same JSON.
    notes = sorted(encode_sorted(without_modules(note)) for note in notes_in(payload))
    old = b"".join([step.signature, arguments, *notes])
    identity = old + by_content(encode(payload) if typed.takes_whole else in_own_order(payload))
    fingerprint = context.fingerprint(typed.function, callee.result)
    item = next((each for each in reversed(frame.ancestry()) if each.kind == "item"), None)
    counted = digest_of(f"{item and item.id} {fingerprint.carried}".encode() + identity)
    number = context.equal_cached_calls[counted] = context.equal_cached_calls.get(counted, 0) + 1
    return CachedCall(
        step.handler_name, callee.cache, identity, fingerprint, lambda: (old, b""), number
    )


@dataclass(slots=True, eq=False, repr=False)
class NodeCall(Call):
    """Its `value` is the link that it goes on by, and its `failure` a `StepError`."""

    frame: GraphFrame
    step: NodeStep
    notes: Notes | None = None
    # Why the state has refused a recorded result that still fits its handler.
    _refusal: RuleError | None = None

    def recall_with_lost_zones(self, payload: Json) -> Sequence[Keyed]:
        """The records of a call that was made before its document was saved as JSON."""
        start = self.step.signature + self.frame.item_digest + encode_sorted(payload)
        for notes in notes_with_lost_zones(self.step.fixed_times(), payload, notes_in(payload)):
            digest = digest_of(start + encode_sorted(distinguishing(notes)))
            if records := self.context.journal.recall(self.key, digest):
                self.digest = digest
                return records
        return ()

    def invoke(self, context: Any) -> Any:
        return self.step.handler.call(self.fresh_payload(), context)

    def fresh_payload(self) -> Any:
        """Only a handler with type hints can use the notes."""
        payload = decode(self.payload)
        return (
            with_notes(payload, self.notes) if self.notes and self.step.handler.typed else payload
        )

    def estimate_tokens(self) -> object:
        callee, typed = self.step.handler.callee, self.step.handler.typed
        if callee is None or callee.tokens is None or typed is None:
            return 0
        return callee.tokens(typed.arguments(self.fresh_payload()))

    def result_of(self, returned: Any) -> tuple[str, Any]:
        outcome, output, typed = "ok", returned, self.step.handler.typed
        if isinstance(returned, dict):
            if "outcome" in returned and self._routes(returned):
                outcome, output = returned["outcome"], returned.get("output", {})
        elif isinstance(returned, NodeResult):
            outcome, output = returned.outcome, returned.output
        if typed is not None:
            return str.__str__(outcome), typed.store(output)
        return str.__str__(outcome), {} if output is None else to_json(output, "output")

    def _routes(self, returned: Json) -> bool:
        """Whether a dict that has the key `outcome` picks an edge, and is not just data."""
        outcome, typed, links = returned["outcome"], self.step.handler.typed, self.step.links
        if not isinstance(outcome, str) or not returned.keys() <= _ENVELOPE:
            return False
        if typed is not None and typed.wraps_result:
            return False
        is_whole_envelope = "output" in returned
        if outcome in links:
            return is_whole_envelope or typed is None or list(links) != ["ok"]
        # It fails as an undeclared outcome if it cannot be meant as data, or data could not go on.
        return (is_whole_envelope and typed is None) or "ok" not in links

    def _checked_link(self, outcome: str, output: Any) -> Link:
        """The edge that a result takes. Raises `RuleError` if it does not fit its handler."""
        step = self.step
        link = step.links.get(outcome)
        if link is None:
            raise RuleError(
                f'the handler "{step.handler_name}" gave the outcome "{shorten(outcome, 80)}", '
                f"which it does not declare. {suggest(outcome, step.links)}"
            )
        step.result.check(output)
        return link

    def use(self, outcome: str, output: Any, row: Row) -> None:
        link, hidden = self._checked_link(outcome, output), self.step.hidden_in_output
        self.frame.write(self.step, output, row)
        if hidden or Noted.any_exists:
            row.output = shown(output, hidden)
        self.value, row.next_node_id = link, link.to

    def reuse(self, record: Called) -> bool:
        context, frame, step, output = self.context, self.frame, self.step, unpack(record.output)
        try:
            link = self._checked_link(record.outcome, output)
        except RuleError:
            return False
        is_traced_here = record is self.earlier and record.key == self.key
        row = None if is_traced_here else context.row(self.key, frame, step, link, context.now)
        try:
            frame.write(step, output, row)
        except RuleError as error:
            self._refusal = self._refusal or error
            return False
        if row is not None:
            row.output = shown(output, step.hidden_in_output)
            context.trace_once(row, frame)
        if isinstance(self.earlier, Failed):  # The result is used now, so it has not failed.
            context.log.append(replace(record, key=self.key, item=frame.item_labels))
        self.value = link
        return True

    def take_failure(
        self, record: Failed, cause: BaseException | None, hidden: Sequence[str]
    ) -> None:
        self.failure = StepError(record.error_type, record.message, hidden)
        self.failure.__cause__ = cause
        if cause is not None:
            self.failure.passing = self.passing_cause(cause, is_replayed=False)

    def count_repeat(self) -> None:
        # The result still fits its handler, so an edit to the workflow is at fault.
        if self._refusal is not None and not self.context.journal.retries_failures:
            raise RuleError(
                f"{self._refusal} The call's recorded result is kept. To make the call again "
                "instead, retry the failed items."
            )
        Call.count_repeat(self)

    def note_no_record(self) -> None:
        self.context.journal.count_if_changed(self.key, self.step.handler_name)
