"""A secret, wherever it comes from and whatever is done with it, is in nothing that people see.

Pages and exports are made by a server that has no key. So this reads all that needs none.
"""

import asyncio
import json
import logging
import math
import os
import random
import re
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote

import pytest
from pydantic import BaseModel, Field, Secret, SecretStr, field_validator

import wf_core as wf
from tests.support.stores import MemoryStore
from wf_core.journal.records import RETRY_FAILED
from wf_core.questions.answers import record_of
from wf_core.runtime import attempts
from wf_core.runtime.plans import checked_input, compile_plan
from wf_core.runtime.session import Session, SessionOptions
from wf_core.storage.format import ENCRYPTED, FAILURE_LIST
from wf_core.storage.privacy import Privacy
from wf_core.storage.reader import RunStores
from wf_core.values import encode

COUNT = math.ceil(400 * float(os.environ.get("WF_PROPERTY_SCALE", "1")))
MARK = "zebra"
HIDDEN = Field(json_schema_extra={"trace": False})


# The kinds of hidden field. Each gives its JSON for a text, and that text back.


class Marked(BaseModel):
    id: int
    secret: str = HIDDEN
    as_json = staticmethod(str)

    def text(self):
        return self.secret


class Aliased(Marked):
    secret: Annotated[str | None, HIDDEN, Field(validation_alias="Secret")] = None


class Password(Marked):
    secret: SecretStr

    def text(self):
        return self.secret.get_secret_value()


class AnySecret(Password):
    secret: Secret[str]


class Listed(Marked):
    secret: list[str] = HIDDEN
    as_json = staticmethod(lambda text: [text])

    def text(self):
        return self.secret[0]


class Keyed(Marked):
    secret: dict[str, int] = HIDDEN
    as_json = staticmethod(lambda text: {text: 1})

    def text(self):
        return next(iter(self.secret))


@dataclass
class Contact:
    phone: Annotated[str, HIDDEN]


class Nested(Marked):
    secret: list[Contact]
    as_json = staticmethod(lambda text: [{"phone": text}])

    def text(self):
        return self.secret[0].phone


def row_of(model, number):
    key = "Secret" if model is Aliased else "secret"
    return {"id": number, key: model.as_json(f"Zoë's {MARK}+{number}")}


# Where the items come from.


def origins(model):
    rows = [row_of(model, number) for number in range(3)]
    made = [model(**row) for row in rows]

    @wf.node
    async def hinted() -> list[model]:
        return made

    @wf.node
    async def unhinted():
        return made

    @wf.node
    async def loosely_hinted() -> dict[str, Any]:
        return {"all": made}

    async def of_loose_hint(_):
        return [model.model_construct(**row) for row in (await loosely_hinted())["all"]]

    @wf.node
    def generator() -> Iterator[model]:
        yield from made

    @wf.node
    async def unhinted_generator():
        for each in made:
            yield each

    @wf.node
    async def failing_generator() -> AsyncIterator[model]:
        first = model(**rows[0]).text()
        for row in rows:
            yield model(**row)
        raise ConnectionError(f"no page after {first}")

    @wf.node
    def numbers() -> Iterator[int]:
        yield from range(3)

    async def build(number) -> model:
        return made[number]

    async def of_json(_):
        bad = [rows[0] | {"id": "x"}, {name: v for name, v in rows[1].items() if name != "id"}]
        lines = "\n".join(map(json.dumps, rows + bad))
        Path("in.jsonl").write_text(f"{lines}\n{lines[:40]}\n")
        return wf.read("in.jsonl", model)

    async def of_csv(_):
        cells = [v if isinstance(v := list(r.values())[1], str) else json.dumps(v) for r in rows]
        quoted = ['"{}"'.format(cell.replace('"', '""')) for cell in cells]
        lines = [f"{n},{cell}" for n, cell in enumerate(quoted)]
        slipped = [quoted[0], f"7,x,{quoted[1]}", f'8,{quoted[2][:-2]}"']
        Path("in.csv").write_text("\n".join(["id,secret", *lines, *slipped, ""]))
        return wf.read("in.csv", model)

    async def of_answer(_):
        return (await wf.ask("who", answer=list[model])).payload

    async def of_results(_):
        return (await wf.foreach(numbers(), build, name="first")).results

    async def of_input(given):
        return given

    async def of_call(_, handler):
        return await handler()

    async def of_source(_, source):
        return source()

    calls = (lambda _, h=h: of_call(_, h) for h in (hinted, unhinted))
    sources = (generator, unhinted_generator, failing_generator)
    of_sources = (lambda _, s=s: of_source(_, s) for s in sources)
    return [of_input, of_json, of_csv, of_answer, of_results, *calls, *of_sources] + [
        of_loose_hint
    ] * (model is Marked)


# What an item does with its secret.


@wf.node
async def echo(value):
    return value


def raised_from(text):
    error = RuntimeError("it failed")
    error.__cause__ = KeyError(text)
    return error


def with_note(text):
    error = RuntimeError("it failed")
    error.add_note(text)
    return error


class Short(BaseModel):
    number: int


def refused_by_pydantic(text):
    try:
        Short(number=f"{text} is long enough for pydantic to cut it in the middle {text[:-1]}")
    except ValueError as error:
        return error


ERRORS = [
    *(ValueError, KeyError, wf.StopRun, raised_from, with_note, refused_by_pydantic),
    lambda text: OSError(f"no answer from /customers/{quote(text)}"),
    lambda text: ValueError(json.dumps(text), text.encode()),
    lambda text: ExceptionGroup("several", [TypeError(), ValueError({"to": text})]),
]
SHAPES = [
    lambda item: item,
    lambda item: item.text(),
    lambda item: {item.text(): "hello"},
    lambda item: {"to": [("a", item.text()), {item.text()}]},
]


class Refusing(BaseModel):
    secret: str = HIDDEN

    @field_validator("secret")
    @classmethod
    def refuse(cls, text):
        raise ValueError(f"{text} is not known")


def uses(shape, error_of, around):
    @wf.node(retry=1)
    async def send(value: object, text: str):
        raise error_of(text)

    @wf.node
    async def fail(text: str):
        raise error_of(text)

    @wf.node(batch=3)
    async def fail_together(texts: list[str]) -> list[str]:
        raise error_of(texts[0])

    async def passes(item):
        await echo(shape(item))

    async def returns(item):
        return shape(item)

    async def asks(item):
        await wf.ask("check", shape(item), draft={"draft": shape(item)})

    async def is_refused(item):
        await wf.ask("refusing", answer=Refusing)

    async def raises(item):
        raise error_of(item.text())

    async def fails(item):
        await (send(shape(item), item.text()) if item.id == 0 else fail(item.text()))

    async def fails_in_batch(item):
        await fail_together(item.text())

    async def closes_over(item):
        async def use():
            raise error_of(item.text())

        await wf.call(use)

    async def wraps(item):
        try:
            await closes_over(item)
        except Exception as error:
            raise RuntimeError(f"it said {error}") from None

    async def loops(item):
        key = "to" if item.id else None
        await wf.foreach([{"to": item.text()}], lambda each: fail(each["to"]), key=key, name="in")

    async def leaves(item):
        around.append(shape(item))

    return [
        *(passes, returns, asks, is_refused, raises, fails, fails_in_batch, closes_over, wraps),
        *(loops, leaves),
    ]


def job_of(seed):
    rng = random.Random(seed)
    model = rng.choice([Marked, Aliased, Password, AnySecret, Listed, Keyed, Nested])
    origin, around = rng.choice(origins(model)), []
    use = rng.choice(uses(rng.choice(SHAPES), rng.choice(ERRORS), around))
    options = {"max_active": rng.choice([None, 3]), "key": rng.choice([None, "id"])}
    options |= rng.choice([{}, {"on_error": "collect", "max_failures": 9}])

    @wf.workflow
    async def job(given: list[model]):
        around.clear()
        done = await wf.foreach(await origin(given), use, into="out.jsonl", **options)
        await wf.foreach(done.results, echo, name="next")
        await echo([around, [failure["message"] for failure in done.failures]])

    rows = [row_of(model, number) for number in range(3)]
    name = f"{model.__name__} {origin.__name__} {use.__name__} {options}"
    return job, rows, {"given": rows if origin.__name__ == "of_input" else []}, name


class Encrypting(Privacy):
    encrypts = True

    def encrypt(self, data):
        return data[::-1]

    decrypt = encrypt


def shown_of(run):
    """All that can be read without the key."""
    yield encode(run.head)
    yield encode(list(run.trace()))
    yield from (run.attachment(name) for name in run.head.attachments if name not in ENCRYPTED)
    yield from (run.named_blob(e) for n, e in run.catalog().items() if n.startswith(FAILURE_LIST))


def seen_in_sessions(job, rows, given):
    store, answers = MemoryStore(), []
    plan = compile_plan(job, ())
    for resets in ([], [], [], [RETRY_FAILED]):
        stores = RunStores(store, store, Encrypting()).claim()
        run = stores.open() or stores.new_run("job")
        session = Session(
            plan, checked_input(plan, given), SessionOptions(), run, resets=resets, answers=answers
        )

        async def drive(session=session):
            async with asyncio.timeout(30), session.driving() as driver:
                await driver.run()

        asyncio.run(drive())
        payloads = {"who": {"value": rows}, "refusing": {"secret": MARK}, "check": {}}
        asked = session.run_state().interrupts
        answers = [record_of(q.id, wf.Answer(payload=payloads[q.kind])) for q in asked]
        yield f"{session.error()} {session.traceback()}".encode()
        yield from shown_of(stores.open())
        yield from (path.read_bytes() for path in Path("out.jsonl").glob("*failures*"))


@pytest.mark.parametrize("start", range(4))
@pytest.mark.slow
def test_a_secret_is_in_nothing_that_people_see(start, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr(attempts, "FIRST_BACKOFF", 0.001)
    leaks = {}
    for seed in range(start, COUNT, 4):
        (tmp_path / str(seed)).mkdir()
        monkeypatch.chdir(tmp_path / str(seed))
        caplog.clear()
        job, rows, given, name = job_of(seed)
        seen = b"\n".join([*seen_in_sessions(job, rows, given), caplog.text.encode()]).decode()
        for found in re.finditer(MARK, seen):
            leaks[f"{seed} {name}"] = seen[max(found.start() - 120, 0) : found.end() + 20]
    assert not leaks, "\n".join(f"{name}: {text!r}" for name, text in leaks.items())
