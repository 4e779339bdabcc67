"""Results that are too large to hold a whole part of: they give the same as small ones."""

import tempfile
from collections.abc import Iterator

import pytest
from msgspec import Raw
from pydantic import BaseModel

import wf_core as wf
from tests.support.bodies import Service, value_of
from tests.support.sources import lines_of, numbers
from wf_core.bodies.loops import feeding, items, output, parts
from wf_core.bodies.scope import current


class Page(BaseModel):
    number: int
    text: str


def page_of(number, letter="x"):
    return Page(number=number, text=letter * (5000 + number if number % 5 else 1))


@pytest.fixture(autouse=True)
def opened(monkeypatch):
    """One large value fills what memory may hold, and two fill a chunk. Gives the overflows."""
    for module in (feeding, parts):
        monkeypatch.setattr(module, "PART_BYTES", 5000)
    for module in (items, output):
        monkeypatch.setattr(module, "CHUNK_BYTES", 10_000)
    files, make = [], tempfile.TemporaryFile
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: files.append(make()) or files[-1])
    return files


def chunks_in(stored):
    run = stored.stored
    entries = (entry for entry in run.catalog().values() if entry.name.count(" ") == 2)
    return {entry.name: data for entry in entries if (data := run.named_blob(entry))}


@pytest.mark.parametrize("max_active", [None, 3])
@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet"])
def test_they_reach_the_files_the_next_loop_and_a_resume_whole(stored, opened, kind, max_active):
    calls = []

    @wf.node
    async def fetch(number: int) -> Page:
        calls.append(number)
        return page_of(number)

    async def measure(page):
        if page.number == 6:
            await wf.ask("check")
        return len(page.text)

    async def job():
        done = await wf.foreach(numbers(11), fetch, max_active=max_active, into=f"out.{kind}")
        lengths = await wf.foreach(done.results, measure, key="number", max_active=max_active)
        return list(lengths.results), done.results[7] == page_of(7)

    run = stored.run(job, answer=stored.run(job).interrupts)

    pages = list(map(page_of, range(11)))
    assert value_of(run) == [[len(page.text) for page in pages], True]
    assert list(wf.read(f"out.{kind}", Page)) == pages
    assert sorted(calls) == list(range(11))
    assert opened
    assert max(map(len, chunks_in(stored).values())) < 16_000


def test_a_failed_item_that_is_large_is_kept_whole(stored, opened):
    @wf.node
    def pages() -> Iterator[Page]:
        yield from map(page_of, range(4))

    service = Service(down={1, 2, 3})

    async def each(page):
        return await service.work(page.number)

    async def job():
        done = await wf.foreach(pages(), each, on_error="collect", into="out.jsonl")
        return [failure["item"] == page_of(failure["index"]) for failure in done.failures]

    assert value_of(stored.run(job)) == [True] * 3
    failed = [Page(**line["item"]) for line in lines_of("out.jsonl/_failures.jsonl")]
    assert failed == [page_of(1), page_of(2), page_of(3)]
    assert all(file.closed for file in opened)


def test_a_replay_writes_only_the_chunks_that_change_and_empties_those_that_they_replace(stored):
    letters = {}

    async def each(number) -> Page:
        return page_of(number, letters.get(number, "x"))

    async def job():
        done = await wf.foreach(numbers(4), each, max_active=2)
        return [page.text[0] for page in done.results]

    stored.run(job)
    first, catalog = chunks_in(stored), stored.stored.catalog()
    stored.run(job)
    assert stored.stored.catalog() == catalog

    letters[3] = "y"
    assert value_of(stored.run(job)) == list("xxxy")
    assert len(chunks_in(stored)) == len(first) == 2
    assert len(chunks_in(stored).keys() & first.keys()) == 1


def test_a_replay_holds_only_a_few_recorded_results_at_a_time(stored):
    held = []

    @wf.node
    async def fetch(number: int) -> Page:
        return page_of(number * 5 + 1)

    async def each(number):
        journal = current.get().host.context.journal
        held.append(sum(key.count(":") == 3 for key in journal.unused_keys()))
        return (await fetch(number)).number

    async def job():
        return list((await wf.foreach(numbers(8), each, max_active=1)).results)

    assert value_of(stored.run(job)) == value_of(stored.run(job))
    assert 0 < max(held) <= 2


def test_the_overflow_is_encrypted_as_the_run_is(opened):
    class Reversing:
        encrypt = decrypt = staticmethod(lambda data: data[::-1])

    kept, value = parts.Overflow(Reversing()), Raw(b'"' + b"ab" * 3000 + b'c"')
    held = [kept.put(value), kept.put(value)]
    opened[0].seek(0)
    assert opened[0].read() == bytes(value)[::-1]
    assert [kept.take(each) for each in held] == [value, value]
