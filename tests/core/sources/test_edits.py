"""What a loop over a source runs again after its code, its values or its source have changed."""

import dataclasses
import io
import itertools
import logging
import queue
import re
import string
from pathlib import Path
from types import SimpleNamespace

import numpy
import pytest
from pydantic import BaseModel

import wf_core as wf
from tests.support.bodies import Service, value_of
from tests.support.sources import numbers

SUFFIX = "!"


def shout(text):
    return text + SUFFIX


def test_ended_items_follow_a_change_to_a_version_a_value_or_the_code(stored, monkeypatch):
    calls = []

    def job_with(version, prefix):
        @wf.node
        async def fetch(number: int) -> int:
            calls.append("fetch")
            return number

        @wf.node(version=version)
        async def label(number: int) -> str:
            calls.append("label")
            return f"{version}{number}"

        handlers = {"label": label}

        async def each(number):
            return shout(prefix + await handlers["label"](await fetch(number)))

        async def job():
            return (await wf.foreach(numbers(10), each, max_active=3)).results[-1]

        return job

    assert value_of(stored.run(job_with("a", "<"))) == "<a9!"
    assert (value_of(stored.run(job_with("a", "<"))), stored.progress.calls_reused) == ("<a9!", 21)
    assert "max_repeats" in stored.run(job_with("b", "<"), max_repeats=0).error
    assert value_of(stored.run(job_with("b", "<"))) == "<b9!"
    assert value_of(stored.run(job_with("b", ">"))) == ">b9!"
    monkeypatch.setitem(globals(), "SUFFIX", "?")
    assert value_of(stored.run(job_with("b", ">"))) == ">b9?"
    monkeypatch.setitem(globals(), "shout", lambda text: text.upper())
    assert value_of(stored.run(job_with("a", ">"))) == ">A9"
    assert (calls.count("fetch"), calls.count("label")) == (10, 20)


def test_items_that_change_a_variable_around_them_are_all_replayed(stored, caplog):
    service = Service()

    async def job():
        totals = {"sum": 0}

        async def each(number):
            value = await service.work(number)
            totals["sum"] += value

        await wf.foreach(numbers(10), each, max_active=2)
        await wf.ask("go on")
        return totals

    with caplog.at_level(logging.WARNING):
        questions = stored.run(job).interrupts
    assert "totals changes while this loop runs" in caplog.text
    assert (stored.run(job, answer=questions).output, len(service.calls)) == ({"sum": 45}, 10)


def test_another_source_keeps_the_items_that_stay_and_counts_those_that_move(stored):
    service = Service()

    @wf.node
    def span(start: int, end: int):
        yield from range(start, end)

    async def job(start: int, end: int):
        return (await wf.foreach(span(start, end), service.work, key=".", max_active=2)).results

    stored.run(job, {"start": 0, "end": 10})
    assert value_of(stored.run(job, {"start": 0, "end": 15})) == service.calls == list(range(15))
    assert "max_repeats" in stored.run(job, {"start": 8, "end": 15}, max_repeats=2).error
    assert len(service.calls) == 15


def test_items_that_a_source_no_longer_has_are_no_repeats(stored):
    service = Service()

    async def job(count: int):
        return (await wf.foreach(numbers(count), service.work, key=".")).count

    stored.run(job, {"count": 8})
    assert value_of(stored.run(job, {"count": 5}, max_repeats=1)) == 5
    assert len(service.calls) == 8


@pytest.mark.parametrize(
    ("is_source", "options"), [(True, {"key": "."}), (True, {"name": "new"}), (False, {})]
)
def test_an_edit_that_would_pay_for_all_items_again_stops_at_max_repeats(
    stored, is_source, options
):
    service = Service()

    @wf.node
    def letters():
        yield from string.ascii_lowercase

    def job_with(is_source, options):
        async def job():
            items = letters() if is_source else list(string.ascii_lowercase)
            await wf.foreach(items, service.work, **options)

        return job

    stored.run(job_with(True, {}))
    assert "max_repeats" in stored.run(job_with(is_source, options), max_repeats=3).error
    assert len(service.calls) <= 26 + 3


@dataclasses.dataclass(slots=True)
class Tally:
    total: int = 0


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (lambda: SimpleNamespace(total=0), lambda it: setattr(it, "total", it.total + 1)),
        (Tally, lambda it: setattr(it, "total", it.total + 1)),
        (lambda: dict.fromkeys(range(500), 0), lambda it: it.update({7: it[7] + 1})),
        (lambda: {"a": {"b": {"c": []}}}, lambda it: it["a"]["b"]["c"].append(1)),
        (io.StringIO, lambda it: it.write("x")),
        (itertools.count, next),
        (queue.Queue, lambda it: it.put(1)),
        (lambda: numpy.zeros(3), lambda it: it.fill(it[0] + 1)),
    ],
)
def test_a_change_is_seen_wherever_in_a_variable_it_is(stored, make, change, caplog):
    async def job():
        variable = make()

        async def each(_number):
            change(variable)

        await wf.foreach(numbers(10), each, max_active=2)

    stored.run(job)
    assert re.search(r"variable\S* changes while this loop runs", caplog.text)


def test_a_handlers_own_tally_is_no_change_to_a_variable(stored, caplog):
    service = Service()

    async def job():
        await wf.foreach(numbers(10), lambda number: service.work(number), max_active=2)

    stored.run(job)
    assert "changes while this loop runs" not in caplog.text


class Order(BaseModel):
    id: int


def test_keys_are_compared_as_their_model_reads_them(stored):
    Path("orders.csv").write_text("id\n1\n01\n")

    async def job():
        await wf.foreach(wf.read("orders.csv", Order), Service().work, key="id")

    assert "line 2 and" in stored.run(job).error
