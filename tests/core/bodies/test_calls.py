"""What a body's call is known by, and what it gives."""

import asyncio
import contextlib
import datetime
import functools
import inspect
import threading
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

import pytest
from pydantic import BaseModel, Field

import wf_core as wf
from tests.support.bodies import Service, answer_all, execute, resume, value_of
from tests.support.documents import (
    ASYNC,
    document,
    loop,
    typed,
    typed_document,
)


class Label(BaseModel):
    topic: str
    confidence: float = 1.0


def test_a_body_runs_again_from_its_start_and_its_calls_do_not():
    service, starts = Service(), []

    async def job(first: int):
        starts.append(first)
        total = await service.work(first)
        while total < 4:
            total += await service.work(1)
        await wf.ask("go on")
        return total

    assert value_of(answer_all(job, execute(job, {"first": 2}))) == 4
    assert (starts, service.calls) == ([2, 2], [2, 1, 1])


def test_the_sync_api_makes_one_call_at_a_time():
    service = Service(delays={0: 0.01})

    @wf.workflow
    async def job():
        await wf.ask("go on")
        return await asyncio.gather(*map(service.work, range(3)))

    run = wf.resume_workflow(job, wf.execute_workflow(job, {}), resume_payload={})
    assert (run.output, service.peak) == ({"value": [0, 1, 2]}, 1)


def test_calls_may_be_inserted_moved_and_split_into_helpers():
    service = Service()

    async def first():
        await service.work("a")
        await service.work("b")
        await wf.ask("go on")

    async def helper():
        return await service.work(value="b")

    async def edited():
        new = await service.work("new")
        await wf.ask("go on")
        return [new, *await asyncio.gather(helper(), service.work("a"))]

    run = answer_all(edited, execute(first), limits=wf.RunLimits(max_repeats=1))
    assert (value_of(run), service.calls) == (["new", "b", "a"], ["a", "b", "new"])


def test_arguments_go_by_name_with_their_defaults_and_a_version_is_part_of_a_call():
    calls = []

    def job_with(version, default, call):
        @wf.node(version=version)
        async def label(text: str, model: str = default) -> str:
            calls.append(model)
            return model

        async def job():
            return await call(label)

        return job

    run = execute(job_with("1", "large", lambda label: label("x")))
    run = resume(job_with("1", "small", lambda label: label(model="large", text="x")), run)
    assert calls == ["large"]
    run = resume(job_with("1", "small", lambda label: label("x")), run)
    assert value_of(resume(job_with({"n": 2}, "small", lambda label: label("x")), run)) == "small"
    assert calls == ["large", "small", "small"]


def test_a_version_is_part_of_a_documents_call_too():
    calls = []

    def handlers_with(version):
        @wf.node(version=version)
        def label(text: str) -> str:
            calls.append(version)
            return text

        return [label]

    job = typed_document(typed("label", text={"value": "x"}))
    run = wf.execute_workflow(job, {}, handlers_with(None))
    for version in (None, "new", "new", None):
        run = wf.resume_workflow(job, run, handlers_with(version))
    assert calls == [None, "new"]


def test_equal_calls_are_each_made_and_each_item_has_its_own():
    async def item(_):
        return [str(await wf.call(uuid.uuid4)) for _ in range(2)]

    async def job():
        return sum((await wf.foreach([0, 0], item)).results, [])  # noqa: RUF017

    run = execute(job)
    assert len(set(value_of(run))) == 4
    assert value_of(resume(job, run)) == value_of(run)


@pytest.mark.parametrize("waits_in_body", [False, True])
def test_equal_calls_in_chains_that_end_out_of_order_go_to_the_same_chain_again(waits_in_body):
    service, delays = Service(delays={"slow": 0.03}), {"slow": 0.03, "quick": 0}

    async def chain(name):
        await (asyncio.sleep(delays[name]) if waits_in_body else service.work(name))
        return await service.work(f"{name} {await wf.call(uuid.uuid4)}")

    async def job():
        return await asyncio.gather(chain("slow"), chain("quick"))

    run = execute(job)
    made = len(service.calls)
    delays.update(slow=0, quick=0.03)
    assert (value_of(resume(job, run)), len(service.calls)) == (value_of(run), made)


def test_a_chain_that_was_cut_short_does_not_take_the_equal_call_of_another():
    service = Service(down=["first"], delays={"first": 0.03})

    async def chain(name):
        await service.work(name)
        return await service.work(f"{name} {await wf.call(uuid.uuid4)}")

    async def late():
        await asyncio.sleep(0 if service.down else 0.05)
        return await chain("second")

    async def job():
        return await asyncio.gather(chain("first"), late())

    run = execute(job)
    second = service.calls[-1]
    service.down.clear()
    service.calls.clear()
    assert value_of(resume(job, run))[1] == second
    assert len(service.calls) == 2


def test_workers_on_a_queue_get_their_own_equal_calls_again():
    service = Service(delays={f"job {n}": 0.002 * (n * 7 % 5) for n in range(12)})

    async def job():
        jobs = list(range(12))

        async def worker():
            while jobs:
                name = await service.work(f"job {jobs.pop()}")
                await service.work(f"{name} {await wf.call(uuid.uuid4)}")

        await asyncio.gather(*(worker() for _ in range(3)))

    assert (resume(job, execute(job)).status, len(service.calls)) == ("completed", 24)


def test_chains_keep_their_equal_calls_when_another_call_is_put_before_them():
    service, is_edited = Service(delays={0: 0.02, 1: 0.01}), False

    async def chain(number):
        await service.work(number)
        if is_edited:
            await wf.call(str, number)
        await service.work(f"{number} {await wf.call(uuid.uuid4)}")

    async def job():
        await asyncio.gather(*map(chain, range(3)))

    run, is_edited = execute(job), True
    assert (resume(job, run).status, len(service.calls)) == ("completed", 6)


def test_methods_lambdas_and_closures_are_told_apart_when_they_are_reordered():
    @dataclass(frozen=True)
    class Model:
        name: str

        @wf.node
        async def complete(self) -> str:
            return self.name

    class Other:
        @wf.node
        async def complete(self) -> str:
            return "other"

    def extractor(hint):
        def extract() -> hint:
            return "1"

        return extract

    one = 1
    calls = {
        "small": Model("small").complete,
        "large": Model("large").complete,
        "other": Other().complete,
        "0": lambda: wf.call(lambda: one - 1),
        "2": lambda: wf.call(lambda: one + 1),
        "1": lambda: wf.call(extractor(int)),
        "1.0": lambda: wf.call(extractor(float)),
    }
    order = list(calls)

    async def job():
        return [str(await calls[name]()) for name in order]

    run = execute(job)
    assert value_of(run) == order
    order.reverse()
    assert value_of(resume(job, run)) == order


def test_decorators_see_that_a_handler_is_async():
    assert inspect.iscoroutinefunction(Service().work)
    assert not inspect.iscoroutinefunction(wf.node(lambda: 1))


def test_a_chain_that_gather_leaves_behind_goes_on():
    service = Service(down=["bad"])

    async def chain():
        await asyncio.sleep(0.02)
        await service.work("late")

    async def job():
        with contextlib.suppress(ConnectionError):
            await asyncio.gather(service.work("bad"), chain())

    assert (execute(job).status, service.calls) == ("completed", ["bad", "late"])


def test_a_result_comes_through_its_stored_form_as_its_hinted_type():
    kept = {"topic": "bug"}

    @wf.node
    async def label(tags: list[str]) -> Label:
        tags.append("changed by the handler")
        return kept

    seen = []

    async def job():
        tags = []
        seen.append((await label(tags), tags))

    resume(job, execute(job))
    assert seen == [(Label(topic="bug"), [])] * 2


@dataclass(frozen=True)
class Point:
    x: int
    tags: frozenset[str]


@pytest.mark.parametrize(
    "value",
    [
        None,
        {"outcome": "no", "output": 1},
        (1, {2, 3}),
        uuid.uuid4(),
        datetime.datetime.now(datetime.UTC),
        [Label(topic="a"), Point(1, frozenset("ab"))],
        Path("/a"),
        b"\xff",
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_result_with_no_hint_keeps_its_type(value):
    seen = []

    def give():
        return value

    async def job():
        seen.append(await wf.call(give))

    assert resume(job, execute(job)).status == "completed"
    assert [(type(each), each) for each in seen] == [(type(value), value)] * 2


def test_a_result_that_does_not_fit_its_hint_is_kept_for_when_the_hint_is_fixed():
    calls = []

    def job_with(hint):
        @wf.node
        async def count() -> hint:
            calls.append(hint)
            return "many"

        async def job():
            return await count()

        return job

    run = execute(job_with(int))
    assert "result does not fit its type hint" in run.error
    assert (value_of(resume(job_with(str), run)), calls) == ("many", [int])


def test_call_takes_any_function_and_runs_a_blocking_one_on_a_thread(tmp_path):
    calls = []
    for name in "ab":
        (tmp_path / name).write_text(name)

    @wf.node
    def blocking(number: int, ctx) -> bool:
        calls.append(ctx.current_node_id)
        return threading.current_thread() is threading.main_thread()

    class Client:
        async def get(self, number, *more, scale=1):
            calls.append("get")
            return sum([number, *more]) * scale

    client, order = Client(), "ab"

    async def job():
        return [
            await wf.call(blocking, 1),
            await wf.call(client.get, 1, 2),
            await wf.call(functools.partial(client.get, scale=2), 1),
            await wf.call(lambda: client.get(7)),
            {name: await wf.call((tmp_path / name).read_text) for name in order},
            {name: await wf.call(lambda name=name: name * 2) for name in order},
            {name: await wf.call(lambda: name * 3) for name in order},  # noqa: B023
            await wf.call(time.time),
        ]

    run = execute(job)
    assert value_of(run)[:5] == [False, 3, 2, 7, {"a": "a", "b": "b"}]
    order = "ba"
    assert value_of(resume(job, run)) == value_of(run)
    assert calls == ["blocking", "get", "get", "get"]


def test_a_handler_is_an_ordinary_function_inside_a_handler_and_outside_a_run():
    @wf.node
    def inner(number: int) -> int:
        return number + 1

    @wf.node
    async def outer(number: int) -> int:
        return inner(number) + await wf.call(inner, number)

    async def job():
        return await outer(1)

    run = execute(job)
    assert (value_of(run), [entry.node_id for entry in run.trace]) == (4, ["outer"])
    assert (inner(1), asyncio.run(outer(1))) == (2, 4)


def test_a_method_can_be_a_handler():
    class Client:
        scale = 3

        @wf.node
        async def get(self, number: int) -> int:
            return number * self.scale

    async def job():
        return [await Client().get(2), await wf.call(Client().get, 3)]

    assert value_of(execute(job)) == [6, 9]


def test_context_describes_the_call_in_a_body_and_in_a_document():
    @wf.node(threaded=True)
    def where() -> list[str]:
        wf.context().charge(0.5)
        return [wf.context().frame_id, wf.context().resources["name"]]

    async def item(_):
        return await wf.call(where)

    async def job():
        return (await wf.foreach(["x"], item)).results

    run = execute(job, resources={"name": "n"})
    assert (value_of(run), run.cost) == ([["root:item:0", "n"]], 0.5)
    run = wf.execute_workflow(typed_document(typed("where")), {}, [where], resources={"name": "n"})
    assert run.output["where"] == ["root", "n"]


def test_a_started_call_runs_to_its_end_when_its_await_is_cancelled_and_others_never_start():
    service = Service(delays={"slow": 0.1})

    async def job():
        try:
            await asyncio.wait_for(asyncio.gather(service.work("slow"), service.work("next")), 0.02)
        except TimeoutError:
            return "gave up"

    run = execute(job, limits=wf.RunLimits(max_active_calls=1))
    assert (value_of(run), service.calls) == ("gave up", ["slow"])
    assert [(entry.node_id, entry.output) for entry in run.trace] == [("work", {"value": "slow"})]


def test_a_failing_task_group_lets_its_started_calls_be_recorded():
    service = Service(down=["bad"], delays={"slow": 0.05})

    async def chain():
        return await service.work("slow"), await service.work("after")

    async def job():
        async with asyncio.TaskGroup() as group:
            group.create_task(chain())
            group.create_task(service.work("bad"))

    run = execute(job)
    assert (run.status, service.calls) == ("failed", ["slow", "bad"])
    service.down.clear()
    assert resume(job, run).status == "completed"
    assert sorted(service.calls[2:]) == ["after", "bad"]


def test_timeout_seconds_cuts_a_call_short():
    service = Service(delays={"slow": 30}, timeout_seconds=0.02)

    async def job():
        try:
            await service.work("slow")
        except TimeoutError as error:
            return str(error)

    assert "took over 0.02 s" in value_of(execute(job))


def test_races_work():
    service = Service(delays={"slow": 0.05})

    async def job():
        return [await each for each in asyncio.as_completed(map(service.work, ["slow", "quick"]))]

    assert value_of(execute(job)) == ["quick", "slow"]


def test_a_call_in_a_task_that_the_body_leaves_behind_is_still_made():
    service, tasks = Service(delays={"a": 0.02}), []

    async def notify():
        await service.work("a")
        await service.work("b")

    async def job():
        tasks.append(asyncio.create_task(notify()))

    assert (execute(job).status, service.calls) == ("completed", ["a", "b"])


def test_the_input_has_its_hinted_types_and_a_model_is_the_output():
    async def job(label: Label, day: datetime.date, count: int = 2):
        return Label(topic=f"{label.topic} {day.year}", confidence=count)

    run = execute(job, {"label": {"topic": "bug"}, "day": "2030-01-02"})
    assert run.output == {"topic": "bug 2030", "confidence": 2}
    with pytest.raises(wf.WorkflowExecutionError, match="day"):
        execute(job, {"label": {"topic": "bug"}, "day": "soon"})


def test_a_body_is_a_subgraph_of_a_document():
    service = Service()

    @wf.workflow
    async def child(value: int):
        await wf.ask("go on", value)
        return await service.work(value * 2)

    step = {"id": "inner", "type": "subgraph", "workflow": "child"}
    step |= {"input": [{"target": "value", "path": "context.loop_item"}]}
    step |= {"output": [{"source": "value", "target": "state.seen"}]}
    parent = document(loop("each", [step], active=1, interrupt="park", max_outstanding=5))
    subgraphs = {"child": wf.PreparedSubgraph(child, ())}
    run = ASYNC.execute(parent, {"items": [1, 2]}, subgraphs=subgraphs)
    answers = {question.id: wf.Answer() for question in run.interrupts}
    assert ASYNC.resume(parent, run, answers=answers, subgraphs=subgraphs).output["seen"] == [2, 4]


def test_a_registry_replaces_a_bodys_handler_by_name():
    @wf.node
    async def count(text: str) -> int:
        raise AssertionError

    @wf.node(name="count")
    def typed(text: str) -> int:
        return len(text)

    @wf.workflow
    async def job():
        return await count("abc")

    assert value_of(wf.execute_workflow(job, {}, [typed])) == 3
    with pytest.raises(wf.WorkflowExecutionError, match="Mark it @node"):
        wf.execute_workflow(job, {}, {"count": lambda payload, ctx: 7})
    with pytest.raises(wf.WorkflowExecutionError, match='Pass it as "count"'):
        wf.execute_workflow(job, {}, {"cont": typed})


def test_hidden_fields_stay_out_of_the_trace_when_a_body_takes_them_apart():
    class Customer(BaseModel):
        name: str
        phone: str = Field(json_schema_extra={"trace": False})

    @wf.node
    async def look_up(name: str) -> Customer:
        return Customer(name=name, phone="5550199")

    @wf.node
    async def send(name: str, phone: str) -> str:
        raise ValueError(f"cannot reach {phone}")

    async def item(customer):
        other = await look_up(customer.name)
        await wf.ask("check", {"customer": customer}, draft=other)
        await asyncio.gather(send("a", customer.phone), send("b", other.phone))

    async def job(customers: list[Customer]):
        await wf.foreach(customers, item)

    run = answer_all(job, execute(job, {"customers": [{"name": "A", "phone": "5550100"}]}))
    assert "cannot reach ***" in run.error
    assert "5550" not in repr(run.trace)
