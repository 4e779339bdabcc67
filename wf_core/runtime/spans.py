"""OpenTelemetry spans for a session's items and calls. They hold no argument, result or message."""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from typing import Final

from opentelemetry import context as tracing
from opentelemetry import trace

from wf_core.calls.batches import Batch
from wf_core.calls.call import Call
from wf_core.errors import type_and_text
from wf_core.machine.frames import Frame
from wf_core.machine.stops import Failure

_TRACER: Final = "wf_core"


class Spans:
    """An item's span starts with its first call, so an item that is only replayed has none."""

    def __init__(self, mask: Callable[[str], str]) -> None:
        self._mask = mask
        self._tracer = trace.get_tracer(_TRACER)
        self._around_run = tracing.get_current()
        self._items: dict[Frame, trace.Span] = {}
        self._calls: dict[Call, trace.Span] = {}

    def enter_attempt(self, call: Call, variables: contextvars.Context) -> None:
        """Make the call's span the current one in these variables. It covers all attempts."""
        if call not in self._calls:
            self._calls[call] = self._start_call(call)
        inside = trace.set_span_in_context(self._calls[call], self._around_run)
        variables.run(tracing.attach, inside)

    def _start_call(self, call: Call) -> trace.Span:
        name = call.step.handler_name
        if not isinstance(call, Batch):
            return self._tracer.start_span(name, self._inside(self._item_around(call.frame)))
        items = dict.fromkeys(self._item_around(each.frame) for each in call.elements)
        links = [trace.Link(item.get_span_context()) for item in items if item is not None]
        attributes = {"wf.batch_size": len(call.elements)}
        return self._tracer.start_span(name, self._around_run, attributes=attributes, links=links)

    def _item_around(self, frame: Frame) -> trace.Span | None:
        span = None
        for each in frame.ancestry():
            if each.kind != "item" or each.item is None:
                continue
            if each not in self._items:
                self._items[each] = self._tracer.start_span(
                    f"{each.item.loop_id} item",
                    self._inside(span),
                    attributes={"wf.item": self._mask(each.id), "wf.index": each.item.index},
                )
            span = self._items[each]
        return span

    def _inside(self, span: trace.Span | None) -> tracing.Context:
        around = self._around_run
        return around if span is None else trace.set_span_in_context(span, around)

    def end_call(self, call: Call) -> None:
        span = self._calls.pop(call, None)
        if span is not None:
            span.set_attributes(
                {"wf.attempts": call.attempts, "wf.cost": call.cost, "wf.tokens": call.tokens}
            )
            error = call.error or (call.last_error if call.result is None else None)
            _end(span, None if error is None else type_and_text(error)[0])

    def end_frame(self, frame: Frame) -> None:
        span = self._items.pop(frame, None)
        if span is not None:
            span.set_attribute("wf.status", frame.status.value)
            _end(span, frame.result.error_type if isinstance(frame.result, Failure) else None)

    def close(self) -> None:
        """End the spans of the items that a later session goes on with."""
        for frame in reversed(list(self._items)):
            self.end_frame(frame)


def _end(span: trace.Span, error_type: str | None) -> None:
    if error_type is not None:
        span.set_attribute("error.type", error_type)
        span.set_status(trace.StatusCode.ERROR)
    span.end()
