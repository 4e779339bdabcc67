"""Records OpenTelemetry spans in memory."""

from collections import Counter
from contextlib import contextmanager

from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

tracer = trace.get_tracer("tests")
_exporter = InMemorySpanExporter()


class Traced:
    spans = ()

    def named(self, name):
        return [span for span in self.spans if span.name == name]

    def paths(self):
        """How many spans there are of each name, with the names of those around them."""
        by_id = {span.context.span_id: span for span in self.spans}

        def path(span):
            parent = span.parent and by_id.get(span.parent.span_id)
            return f"{path(parent)} > {span.name}" if parent else span.name

        return Counter(map(path, self.spans))

    def text(self):
        return "".join(span.to_json() for span in self.spans)


@contextmanager
def recording():
    """Opens the span "task". A process can set its provider only once, so that stays."""
    if not isinstance(trace.get_tracer_provider(), TracerProvider):
        provider = TracerProvider()
        provider.add_span_processor(SimpleSpanProcessor(_exporter))
        trace.set_tracer_provider(provider)
    _exporter.clear()
    traced = Traced()
    with tracer.start_as_current_span("task"):
        yield traced
    traced.spans = _exporter.get_finished_spans()
