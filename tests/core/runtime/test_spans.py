"""Items and calls as OpenTelemetry spans."""

import subprocess
import sys

import pytest

import wf_core as wf
from tests.support.bodies import Service, answer_all, execute
from tests.support.documents import loop, typed, typed_document
from tests.support.tracing import recording, tracer


def test_items_and_calls_are_spans_and_a_handlers_own_nest_inside():
    @wf.node
    async def fetch(number: int) -> int:
        with tracer.start_as_current_span("http"):
            wf.context().charge(0.5, tokens=7)
        return number

    def store(number):
        with tracer.start_as_current_span("sql"):
            return number

    async def inner(number):
        return await wf.call(store, number)

    async def each(number):
        await wf.foreach([await fetch(number)], inner)

    async def job():
        await fetch(0)
        await wf.foreach([1, 2], each, max_active=2)

    with recording() as traced:
        execute(job)

    assert traced.paths() == {
        "task": 1,
        "task > fetch": 1,
        "task > fetch > http": 1,
        "task > each item": 2,
        "task > each item > fetch": 2,
        "task > each item > fetch > http": 2,
        "task > each item > inner item": 2,
        "task > each item > inner item > store": 2,
        "task > each item > inner item > store > sql": 2,
    }
    assert traced.named("fetch")[0].attributes == {"wf.attempts": 1, "wf.cost": 0.5, "wf.tokens": 7}
    assert sorted(span.attributes["wf.index"] for span in traced.named("each item")) == [0, 1]


def test_a_document_has_spans_with_the_sync_driver_too():
    @wf.node
    def double(number: int) -> int:
        with tracer.start_as_current_span("own"):
            return number * 2

    job = typed_document(loop("each", [typed("double", number="context.loop_item")]))
    with recording() as traced:
        wf.execute_workflow(job, {"items": [1, 2]}, [double])
    own = {path: count for path, count in traced.paths().items() if path.endswith("own")}
    assert own == {"task > each item > double > own": 2}


def test_a_replayed_call_or_item_sends_no_span():
    service = Service()

    async def each(number):
        await service.work(number)
        if number == 2:
            await wf.ask("check")
            await service.work(20)

    async def job():
        await wf.foreach([1, 2], each, max_active=2)

    with recording() as first:
        run = execute(job)
    with recording() as second:
        answer_all(job, run)

    statuses = sorted(span.attributes["wf.status"] for span in first.named("each item"))
    assert statuses == ["completed", "interrupted"]
    assert second.paths() == {"task": 1, "task > each item": 1, "task > each item > work": 1}


def test_a_failure_marks_its_spans_and_no_value_or_message_is_in_them():
    service = Service(down={"hunter2"}, retry=1)

    async def job():
        await wf.foreach(["hunter2", "swordfish"], service.work, on_error="collect")

    with recording() as traced:
        execute(job)

    failed = [span for span in traced.spans if not span.status.is_ok]
    assert [(span.name, span.attributes["error.type"]) for span in failed] == [
        ("work", "ConnectionError"),
        ("work item", "ConnectionError"),
    ]
    assert failed[0].attributes["wf.attempts"] == 2
    assert "hunter2" not in traced.text()
    assert "swordfish" not in traced.text()


def test_a_batch_is_one_span_that_links_to_its_items():
    @wf.node(batch=3)
    async def embed(texts: list[str]) -> list[int]:
        return [len(text) for text in texts]

    async def job():
        await wf.foreach(["a", "b", "c"], embed, max_active=3)

    with recording() as traced:
        execute(job)

    (batch,) = traced.named("embed")
    assert traced.paths() == {"task": 1, "task > embed": 1, "task > embed item": 3}
    items = {span.context.span_id for span in traced.named("embed item")}
    assert {link.context.span_id for link in batch.links} == items


@pytest.mark.slow
def test_a_run_that_uses_neither_spans_nor_agents_imports_neither():
    program = """
import sys, wf_core as wf

@wf.workflow
async def job():
    await wf.call(int)

wf.execute_workflow(job, {})
assert not {"opentelemetry", "pydantic_ai", "genai_prices"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
