"""Hypothesis strategies for workflows of nested loops, forks, subgraphs, failures and questions."""

import asyncio
import itertools
import os
import random
import zlib
from dataclasses import dataclass, field

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

import wf_core as wf
from tests.support.documents import APPEND, ask, call, document, fork, loop

# How many times more examples to try than an ordinary test run does.
SCALE = float(os.environ.get("WF_PROPERTY_SCALE", "1"))

STATE = {
    "seen": {**APPEND, "default": []},
    "errors": APPEND,
    "last": {},
    "scratch": {"scope": "item", "default": 0},
    "total": {"type": "integer", "reducer": "wf.std.add", "default": 0},
}
INPUT = {"lists": [[], [1], [1, 2], [3, 1, 2], [4, 4, 2, 5, 1]], "seed": 0}


def examples(count):
    return settings(
        max_examples=round(count * SCALE),
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )


@dataclass
class Generated:
    document: dict
    subgraphs: dict = field(default_factory=dict)
    # One call in this many fails.
    failure_rate: int = 0


@st.composite
def workflows(draw, questions=True):
    numbers = itertools.count()
    children = {}
    kinds = ["call"] * 4 + ["ask"] * questions + ["wait"]

    def row(depth, in_loop):
        return [step(depth, in_loop) for _ in range(draw(st.integers(1, 2 + (depth == 0))))]

    def step(depth, in_loop):
        name = f"s{next(numbers)}"
        nested = ["loop"] * (7 - 2 * depth) + ["fork", "fork", "subgraph"] if depth < 3 else []
        kind = draw(st.sampled_from(kinds + nested))
        reads = ["state.seen", "state.scratch", "state.total"] + ["context.loop_item"] * 3 * in_loop
        targets = ["state.seen"] * 8 + ["state.total"] * 3 + ["state.scratch"] * 2 + ["state.last"]
        read, to = draw(st.sampled_from(reads)), draw(st.sampled_from(targets))
        if kind == "call":
            return call(name, "work", to, read=read)
        if kind == "ask":
            return ask(name, to, read=read)
        if kind == "wait":
            return {"id": name, "type": "wait", "seconds": 0}
        if kind == "fork":
            return fork(
                name, **{b: row(depth + 1, in_loop) for b in "abc"[: draw(st.integers(2, 3))]}
            )
        if kind == "subgraph":
            children[name] = document(*row(depth + 1, False), state=STATE, name=name)
            return {
                "id": name,
                "type": "subgraph",
                "workflow": name,
                "input": [{"target": "lists", "path": "input.lists"}],
                "output": [{"source": "seen", "target": "state.seen"}],
            }
        active = draw(st.sampled_from([None, 1, 2, 3, 3]))
        window = {
            "max_outstanding": (active or 0) + draw(st.integers(0, 2)),
            "interrupt": draw(st.sampled_from(["quiesce", "park"])),
        }
        limited = {"action": "collect", "collect_to": "state.errors", "max_failures": 1}
        on_error = draw(st.sampled_from(["fail", "fail", "skip", "collect", "collect", limited]))
        over = f"input.lists.{draw(st.sampled_from([3, 2, 4, 3, 1, 0]))}"
        return loop(name, row(depth + 1, True), over, active, on_error, **window)

    top = document(*row(0, False), state=STATE)
    return Generated(top, children, draw(st.sampled_from([0, 4, 9, 25])))


def mix(*parts):
    return zlib.crc32(repr(parts).encode())


class World:
    """Handlers and answers that depend only on what they are asked, and a record of their use."""

    def __init__(self, generated, order=None):
        self.generated = generated
        self.dice = None if order is None else random.Random(order)
        self.finished = []
        self.in_flight = {}
        self.on_start = lambda ctx: None
        registry = {"work": self.work if order is None else self.work_slowly}
        subgraphs = {n: wf.PreparedSubgraph(d, registry) for n, d in generated.subgraphs.items()}
        self.registry, self.options = registry, {"subgraphs": subgraphs}

    def work(self, payload, ctx):
        self.on_start(ctx)
        return self._result(payload, ctx)

    async def work_slowly(self, payload, ctx):
        self.in_flight[ctx.frame_id] = ctx
        try:
            self.on_start(ctx)
            for _ in range(self.dice.choice([0, 1, 2, 5, 30])):
                await asyncio.sleep(0)
        finally:
            del self.in_flight[ctx.frame_id]
        return self._result(payload, ctx)

    def _result(self, payload, ctx):
        number = mix(ctx.frame_id, ctx.current_node_id, payload)
        if (rate := self.generated.failure_rate) and number % rate == 0:
            raise ValueError(f"unlucky {number}")
        self.finished.append(ctx.idempotency_key)
        return {"value": number % 1000}

    def answer(self, question):
        return wf.Answer(payload={"value": mix(question.frame_id, question.payload) % 1000})

    def play(self, runtime, between=lambda run: run, **options):
        """Run to the end, answering one question at each stop, and going on after a `StopRun`."""
        workflow, options = self.generated.document, self.options | options
        run = runtime.execute(workflow, INPUT, self.registry, **options)
        while run.status == "interrupted" or " stopped: " in (run.error or ""):
            question = (
                self.dice.choice(run.interrupts) if self.dice and run.interrupts else run.interrupt
            )
            answers = {question.id: self.answer(question)} if question else {}
            run = runtime.resume(workflow, between(run), self.registry, answers=answers, **options)
        return run


def result_of(run):
    return run.status if run.status == "failed" else (run.status, run.state, run.output)
