"""Generated bodies, stopped and resumed at random, give what plain asyncio gives."""

import asyncio
import itertools
import random
import zlib
from collections import Counter
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import wf_core as wf
from tests.support.documents import through_json
from tests.support.generated import examples
from wf_core.runtime.api import Invocation

leaves = st.sampled_from(["call", "call", "fallible", "token", "ask", "wait"]).map(lambda k: [k])
programs = st.recursive(
    leaves,
    lambda inner: st.tuples(
        st.sampled_from(["then", "if", "while", "gather", "group", "except", "finally", "foreach"]),
        inner,
        inner,
    ).map(list),
    max_leaves=14,
)


def mix(*parts):
    return zlib.crc32(repr(parts).encode()) % 1000


class Interpreter:
    """Runs a program with `api`, which is `wf` or its plain stand-in. `at` names each visit."""

    def __init__(self, api, seed):
        self.api, self.random = api, random.Random(seed)
        self.finished, self.tokens = Counter(), itertools.count()
        self.on_call = lambda: None

        @wf.node
        async def work(at: str, value: int, may_fail: bool = False, token: int = 0) -> int:
            await self.delay()
            self.finished[at, value] += 1
            self.on_call()
            if may_fail and mix(at, value) % 2:
                raise ValueError(at)
            return mix(at, value)

        @wf.node
        async def new_token() -> int:
            await self.delay()
            return next(self.tokens)

        self.work, self.new_token = work, new_token

    async def delay(self):
        for _ in range(self.random.choice([0, 0, 1, 3, 10, 30])):
            await asyncio.sleep(0)

    async def main(self, program):
        try:
            return await self.run(program, "", 0)
        except ValueError as error:
            return f"failed at {error}"

    async def run(self, program, at, value):
        kind, *parts = program
        api, at = self.api, f"{at}/{kind}"

        def part(number, given=value, label=""):
            return self.run(parts[number], f"{at}{number}{label}", given)

        match kind:
            case "call" | "fallible":
                return await self.work(at, value, kind == "fallible")
            case "token":
                # Were it given another chain's token on a resume, the next call would be repeated.
                return await self.work(at, value, token=await self.new_token())
            case "ask":
                return (await api.ask("check", {"at": at, "value": value})).payload["value"]
            case "wait":
                await api.wait(0)
                return value
            case "then":
                return await part(1, await part(0))
            case "if":
                return await part(await self.work(at, value) % 2)
            case "while":
                for turn in range(2):
                    value = await part(value % 2, value, f".{turn}")
                return value
            case "gather":
                results = await asyncio.gather(part(0), part(1), return_exceptions=True)
                return mix(*map(str, results))
            case "group":
                try:
                    async with asyncio.TaskGroup() as group:
                        tasks = [group.create_task(part(number)) for number in (0, 1)]
                except ExceptionGroup:
                    raise ValueError(at) from None
                return mix(*(task.result() for task in tasks))
            case "except":
                try:
                    return await part(0)
                except ValueError:
                    return await part(1)
            case "finally":
                try:
                    return await part(0)
                finally:
                    await part(1)
            case "foreach":
                chosen = mix(at, value, len(repr(parts)))
                options = {"max_active": [None, 1, 2][chosen % 3]}
                if chosen % 2:
                    options |= {"on_error": "collect", "max_failure_ratio": 1}
                try:
                    done = await api.foreach(
                        range(3), lambda n: part(n % 2, value + n, f".{n}"), name=at, **options
                    )
                except ValueError:
                    # A failed loop waits for no answer, so an earlier item may not get to fail.
                    if "ask" in repr(parts):
                        raise ValueError(at) from None
                    raise
                return mix(done.results, [failure["index"] for failure in done.failures])


class PlainAsyncio:
    wait = staticmethod(asyncio.sleep)

    async def ask(self, kind, shown):
        return SimpleNamespace(payload={"value": mix(shown)})

    async def foreach(self, items, body, on_error="fail", **_options):
        results, failures = [], []
        for index, item in enumerate(items):
            try:
                results.append(await body(item))
            except ValueError:
                if on_error == "fail":
                    raise
                failures.append({"index": index})
        return SimpleNamespace(results=results, failures=failures)


async def run_with_stops(interpreter, program):
    """Each session may be stopped, or killed with its calls in flight. Some answers come late."""
    chance = interpreter.random

    @wf.workflow
    async def job():
        return await interpreter.main(program)

    options = {"limits": wf.RunLimits(max_active_calls=chance.choice([1, 2, 8]))}
    invocation = Invocation.to_execute(job, {}, (), options)
    for _ in range(2000):
        session = invocation.open()
        async with session.driving() as driver:
            ways = [driver.stop, driver.abort, *[lambda: None] * 6]
            interpreter.on_call = lambda ways=ways: chance.choice(ways)()
            await driver.run()
        run = through_json(session.run_state())
        assert run.error is None
        if run.status == "completed":
            return run, await wf.resume_workflow_async(job, run)
        chosen = chance.sample(run.interrupts, min(len(run.interrupts), chance.randint(1, 3)))
        answers = {q.id: wf.Answer(payload={"value": mix(q.payload)}) for q in chosen}
        invocation = Invocation.to_resume(job, run, (), options | {"answers": answers})
    raise AssertionError("The run does not end.")


@examples(300)
@given(programs, st.integers(0, 1000))
@pytest.mark.slow
def test_a_body_gives_what_plain_asyncio_gives_and_repeats_no_finished_call(program, seed):
    expected = asyncio.run(Interpreter(PlainAsyncio(), seed).main(program))
    interpreter = Interpreter(wf, seed)
    run, replayed = asyncio.run(asyncio.wait_for(run_with_stops(interpreter, program), 30))
    assert run.output == replayed.output == {"value": expected}
    assert [call for call, count in interpreter.finished.items() if count > 1] == []
