"""Whatever an item has done, nothing of it is left, and no other item is paid for again."""

import csv
import math
import os
import random
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import pytest
from pydantic import BaseModel, Field

import wf_core as wf
from tests.support.forgetting import forget, places_of
from tests.support.paying import DAY
from tests.support.sources import Stored
from tests.support.stores import MemoryStore
from wf_core.database.settings import DatabaseSettings
from wf_core.questions.answers import record_of
from wf_core.storage.browsing import Filter, failures_in
from wf_core.storage.privacy import Privacy

COUNT = math.ceil(160 * float(os.environ.get("WF_PROPERTY_SCALE", "1")))
MARKER = "zebra"
ORIGINS = ["input", "call", "call with no hint", "generator", "file"]
STEPS = [
    "call",
    "cached",
    "long",
    "file",
    "ask",
    "cached ask",
    "inner",
    "caught",
    "batch",
    "source",
]


class Flipping(Privacy):
    encrypts = True

    def encrypt(self, data):
        return data.translate(bytes(reversed(range(256))))

    decrypt = encrypt


class Customer(BaseModel):
    id: str
    note: str
    secret: str = Field(json_schema_extra={"trace": False})


class World:
    """The handlers change only this, so it is no part of their calls."""

    def __init__(self):
        self.calls, self.rows, self.is_down = [], [], True


WORLD = World()


def paid(*what):
    WORLD.calls.append(what)
    wf.context().charge(0.25)


@wf.node
async def echo(text: str) -> str:
    paid("echo", text)
    return f"{text}!"


@wf.node(cache=DAY)
async def kept(text: str) -> str:
    paid("kept", text)
    return f"kept {text}"


@wf.node(cache=DAY)
async def draw(text: str) -> wf.File:
    paid("draw", text)
    return wf.File(f"bytes of {text}".encode(), f"{text}.txt")


@wf.node(batch=3)
async def measure(texts: list[str]) -> list[str]:
    WORLD.calls += [("measure", text) for text in texts]
    return [f"{len(text)} {text}" for text in texts]


@wf.node
async def refuse(text: str) -> str:
    if WORLD.is_down:
        raise ValueError(f"cannot take {text}")
    return text


@wf.node
def lines(text: str) -> Iterator[str]:
    yield from (f"{text} line {number}" for number in range(3))


@wf.node
async def fetch() -> list[Customer]:
    paid("fetch", "")
    return [Customer(**row) for row in WORLD.rows]


@wf.node
async def fetch_with_no_hint():
    paid("fetch", "")
    return {"page": tuple(Customer(**row) for row in WORLD.rows)}


@wf.node
def generate() -> Iterator[Customer]:
    paid("fetch", "")
    yield from (Customer(**row) for row in WORLD.rows)


@wf.node
async def summarise(texts: list[str]) -> str:
    return " and ".join(text[::-1][::-1][:40] for text in texts)


class Outcome(BaseModel):
    id: str
    said: list[str]


async def take_step(step, customer):
    note = f"{customer.note} {step}"
    match step:
        case "long":
            return await echo(f"{note} {customer.secret}\n" * 300)
        case "file":
            return (await draw(note)).name
        case "ask" | "cached ask":
            options = {"cache": DAY} if step == "cached ask" else {}
            return (await wf.ask(step, {"note": note}, draft={"text": note}, **options)).payload[
                "text"
            ]
        case "inner" | "source":
            items = lines(note) if step == "source" else [f"{note} a", f"{note} b"]
            return " ".join((await wf.foreach(items, echo, name=step)).results)
        case "caught":
            try:
                return await refuse(note)
            except ValueError as error:
                return str(error)
    return await {"call": echo, "cached": kept, "batch": measure}[step](note)


@pytest.mark.parametrize("seed", range(COUNT))
def test_a_marker_in_all_of_an_item_s_values_is_in_no_stored_byte(seed, tmp_path, monkeypatch):
    dice = random.Random(seed)
    monkeypatch.setattr("wf_core.bodies.loops.sources.PART_ITEMS", dice.choice([1, 3, 2000]))
    monkeypatch.setattr("wf_core.storage.writer.FULL_BYTES", dice.choice([3000, 4_000_000]))
    names = [f"name{number}" for number in range(dice.randint(3, 8))]
    names[dice.randrange(len(names))] = MARKER
    WORLD.__init__()
    WORLD.rows = [{"id": f"{n}-id", "note": f"note of {n}", "secret": f"pin {n}"} for n in names]
    origin, steps = dice.choice(ORIGINS), dice.sample(STEPS, dice.randint(1, 4))
    failing = {f"{name}-id" for name in names[1:] if dice.random() < 0.25}
    has_second_loop, has_summary, has_last_question = (dice.random() < 0.4 for _ in range(3))
    options = {"max_active": dice.choice([None, 1, 4]), "on_error": "collect", "max_failures": 9}
    options |= {"version": 1} if dice.random() < 0.3 else {}
    with (path := tmp_path / "in.csv").open("w", newline="") as file:
        csv.writer(file).writerows([WORLD.rows[0], *(row.values() for row in WORLD.rows)])

    async def handle(customer: Customer) -> Outcome:
        said = [await take_step(step, customer) for step in steps]
        if customer.id in failing:
            await refuse(customer.note)
        return Outcome(id=customer.id, said=said)

    async def follow_up(outcome: Outcome) -> str:
        return await echo(f"after {outcome.id}")

    async def job(rows: list[Customer]):
        if origin.startswith("call"):
            rows = await fetch() if origin == "call" else (await fetch_with_no_hint())["page"]
        elif origin != "input":
            rows = generate() if origin == "generator" else wf.read(path, Customer)
        done = await wf.foreach(rows, handle, key="id", **options)
        if has_second_loop:
            await wf.foreach(done.results, follow_up, key="id", max_active=2)
        summary = await summarise([each.said[0] for each in done.results]) if has_summary else ""
        if has_last_question:
            await wf.ask("last", {"results": list(done.results), "summary": summary})
        return {"results": list(done.results), "failures": list(done.failures), "summary": summary}

    store, database = MemoryStore(), tmp_path / "cache.db"
    stored = Stored(store, database=DatabaseSettings.of("database=", database))
    privacy = dice.choice([Privacy(), Flipping()])
    stored.stores = replace(stored.stores, privacy=privacy)
    given = {"rows": WORLD.rows if origin == "input" else []}

    def answer(question, _outcome):
        text = f"answer to {question.payload.get('note')}"
        return record_of(question.id, wf.Answer(payload={"text": text} if question.draft else {}))

    def go_on(questions=(), **how):
        asked = {question.id: question for question in questions}
        monkeypatch.setattr("tests.support.sources.record_of", lambda i, a: answer(asked[i], a))
        run = stored.run(job, given, answer=questions, **how)
        assert run.error is None
        return run

    def left():
        files = [each.read_bytes() for each in Path(tmp_path).glob("cache.db*") if each.is_file()]
        return places_of(MARKER, [*store.blobs.values(), *files], privacy.decrypt)

    run = go_on()
    for _ in range(dice.choice([0, 1, 3, 30])):
        if run.interrupts:
            run = go_on(dice.sample(run.interrupts, dice.randint(1, len(run.interrupts))))
    assert left()
    cost, ledger, since = run.cost, stored.stored.ledger(), len(WORLD.calls)

    said = forget([f"{MARKER}-id"], stored.stores, database=database)
    assert (left(), "Out of reach" in said) == ([], False)
    assert (stored.progress.cost, stored.stored.ledger()) == (cost, ledger)
    assert stored.progress.failures == len(list(failures_in([stored.stored], Filter())))

    WORLD.is_down = dice.random() < 0.5
    run = go_on(retry=not WORLD.is_down)
    while run.interrupts:
        run = go_on(run.interrupts)
    wanted = [row["id"] for row in WORLD.rows if MARKER not in row["id"]]
    wanted = [each for each in wanted if not (WORLD.is_down and each in failing)]
    assert [each["id"] for each in run.output["results"]] == wanted
    assert max(Counter(WORLD.calls).values(), default=1) == 1
    assert (left(), MARKER in str(WORLD.calls[since:])) == ([], False)
