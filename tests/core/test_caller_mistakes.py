"""A mistake in how a run is started is one error, and never a failure of its items."""

import asyncio
import functools
from contextlib import asynccontextmanager, contextmanager

import pytest

import wf_core as wf
from tests.support.documents import (
    SYNC,
    Calls,
    call,
    document,
    echo,
    loop,
    typed,
    typed_document,
)
from tests.support.stores import MemoryStore
from wf_core import node

COLLECTING = document(loop("each", [call("work", to="state.seen")], on_error="collect"))
ITEMS = {"items": [1, 2]}


async def later(payload, _ctx):
    return payload


def test_async_handlers_in_a_running_loop_are_refused_before_any_call():
    calls, store = Calls(), MemoryStore()
    workflow = document(call("first", read=None), call("later", read=None))

    async def notebook():
        wf.execute_workflow(workflow, {}, {"first": calls, "later": later}, store=store)

    with pytest.raises(
        wf.WorkflowExecutionError, match=r'"later" is async.*execute_workflow_async'
    ):
        asyncio.run(notebook())
    assert (calls, store.blobs) == ([], {})


def test_a_handler_that_turns_out_to_be_async_in_a_running_loop_stops_the_run():
    store, handlers = MemoryStore(), {"work": lambda payload, ctx: later(payload, ctx)}

    async def notebook():
        assert "is async" in SYNC.execute(COLLECTING, ITEMS, handlers, store=store).error
        assert SYNC.execute(COLLECTING, ITEMS, {"work": echo}).status == "completed"
        return await wf.execute_workflow_async(COLLECTING, ITEMS, handlers, store=store)

    assert asyncio.run(notebook()).output == {"seen": [1, 2], "errors": []}


@node
def classify(text: str) -> str:
    return "real"


@wf.workflow
async def labelled(text: str):
    return {"label": await wf.call(classify, text)}


@node
def fake(text: str) -> str:
    return "fake"


@pytest.mark.parametrize("name", ["clasify", "calssify", "Classify", "classifi", "fake_classify"])
def test_a_misspelt_fake_is_refused(name):
    with pytest.raises(wf.WorkflowExecutionError, match=f'"{name}".*Pass it as "classify"'):
        wf.execute_workflow(labelled, {"text": "a"}, {name: fake})


def test_extra_handlers_that_miss_no_name_are_allowed():
    extras = dict.fromkeys(["summarise", "classify_v2", "class"], fake)
    assert wf.execute_workflow(labelled, {"text": "a"}, extras).output == {"label": "real"}
    both = dict.fromkeys(["classify", "classify2"], fake)
    assert wf.execute_workflow(labelled, {"text": "a"}, both).output == {"label": "fake"}


def test_a_plain_handler_with_other_parameters_is_refused():
    with pytest.raises(wf.WorkflowExecutionError, match=r'"work" takes \(value\).*@node'):
        wf.execute_workflow(COLLECTING, ITEMS, {"work": lambda value: value})


def test_a_missing_resource_stops_the_run(runtime):
    def work(_payload, ctx):
        return ctx.resources["htp"]

    run = runtime.execute(COLLECTING, ITEMS, [work], open_resources={"http": dict})
    assert run.error.endswith('there is no resource "htp". Did you mean "http"?')
    assert runtime.resume(COLLECTING, run, {"work": echo}).output["errors"] == []


def test_open_resources_are_entered_once_and_left_while_resources_pass_as_they_are(runtime):
    events, loops = [], set()

    @contextmanager
    def database():
        events.append("open database")
        yield "database"
        events.append("close database")

    @asynccontextmanager
    async def client():
        loops.add(asyncio.get_running_loop())
        yield "client"
        events.append("close client")

    async def work(_payload, ctx):
        loops.add(asyncio.get_running_loop())
        events.append([ctx.resources[name] for name in ("db", "http", "given")])

    declared = {"db": database, "http": client()}
    runtime.execute(
        document(loop("each", [call("work")])),
        ITEMS,
        [work],
        resources={"given": client},
        open_resources=declared,
    )
    used = ["database", "client", client]
    assert events == ["open database", used, used, "close client", "close database"]
    assert len(loops) == 1


def add(number: int, step: int, log: object = None) -> int:
    return number + step


class Client:
    step = 10

    async def __call__(self, number: int) -> int:
        return number + self.step

    @node
    def ask(self, number: int) -> int:
        return number + self.step

    @classmethod
    @node
    def ask_class(cls, number: int) -> int:
        return number + cls.step


@pytest.mark.parametrize(
    "handler",
    [
        node(Client()),
        node(functools.partial(add, step=10, log=print)),
        Client().ask,
        Client.ask_class,
    ],
    ids=["object", "partial", "method", "class method"],
)
def test_any_callable_can_be_a_node(runtime, handler):
    first, second = typed("once", "add", number="input.n"), typed("sum", "add", number="state.once")
    run = runtime.execute(typed_document(first, second), {"n": 1}, {"add": handler})
    assert run.output["sum"] == 21
