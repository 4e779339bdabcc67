"""`into=`: the files that a loop writes, and whose files they replace."""

import csv
import enum
import itertools
import uuid
from collections.abc import AsyncIterator, Iterator
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal

import duckdb
import fsspec
import pyarrow.parquet
import pytest
from fsspec.implementations.local import LocalFileSystem
from pydantic import BaseModel, Field

import wf_core as wf
from tests.support.bodies import Service, execute, value_of
from tests.support.files import save
from tests.support.sources import Stored, lines_of, names_in, numbers, values_in
from tests.support.stores import MemoryStore
from wf_core.data import folder
from wf_core.storage.background import SaveOptions

OURS = ["_SUCCESS", "_failures.jsonl", "_wf_owner"]


@pytest.fixture(params=[numbers, range], ids=["source", "list"])
def items(request):
    return request.param


def job_of(items, count, body, into="out.jsonl", then_asks=False):
    async def job():
        done = await wf.foreach(items(count), body, max_active=4, on_error="collect", into=into)
        if then_asks:
            await wf.ask("go on")
        return done.count

    return job


def test_parts_are_in_item_order_then_come_the_failures_and_success_is_last(items, monkeypatch):
    written, write = [], folder.write_whole
    monkeypatch.setattr(folder, "write_whole", lambda *a: (write(*a), written.append(a[2])))
    service = Service(down={5}, delays={0: 0.05})

    assert value_of(execute(job_of(items, 10, service.work))) == 9

    assert names_in("out.jsonl") == [*OURS, *(f"part-0000{n}.jsonl" for n in range(3))]
    assert values_in("out.jsonl") == [0, 1, 2, 3, 4, 6, 7, 8, 9]
    (failure,) = lines_of("out.jsonl/_failures.jsonl")
    assert (failure["index"], failure["item"], failure["message"]) == (5, 5, "5 is down")
    assert (written[0], written[-3:]) == ("_wf_owner", ["_failures.jsonl", "_wf_owner", "_SUCCESS"])


def test_a_retry_and_a_restart_leave_each_item_once(items):
    service, stored = Service(down={5}), Stored(MemoryStore())
    job = job_of(items, 10, service.work)
    stored.run(job)
    service.down = {2}
    stored.run(job, retry=True, restart=["root:work:2"])
    assert values_in("out.jsonl") == [0, 1, *range(3, 10)]
    assert [failure["item"] for failure in lines_of("out.jsonl/_failures.jsonl")] == [2]
    assert stored.stored.head.outputs == ["out.jsonl"]


def test_a_new_run_removes_the_files_of_an_earlier_one_and_no_others(items):
    execute(job_of(items, 20, Service().work))
    for name in ("notes.txt", "part-00009.jsonl"):
        Path("out.jsonl", name).write_text("mine")
    execute(job_of(items, 3, Service().work))
    assert names_in("out.jsonl") == [*OURS, "notes.txt", "part-00000.jsonl", "part-00009.jsonl"]


def test_the_resume_of_an_earlier_run_leaves_a_later_runs_files(items, caplog):
    earlier, job = Stored(MemoryStore()), job_of(items, 9, Service().work, then_asks=True)
    questions = earlier.run(job).interrupts
    execute(job_of(items, 2, Service().work))
    assert (value_of(earlier.run(job, answer=questions)), values_in("out.jsonl")) == (9, [0, 1])
    assert "now has a later run's files" in caplog.text


def test_a_run_that_has_lost_its_folder_to_a_later_one_goes_on_once_that_is_moved_away():
    async def each(number):
        if number == 5:
            await wf.ask("check")
        return number

    earlier, job = Stored(MemoryStore()), job_of(numbers, 9, each)
    questions = earlier.run(job).interrupts
    execute(job_of(numbers, 20, Service().work))
    assert "a later run has taken it" in earlier.run(job, answer=questions).error
    Path("out.jsonl").rename("later.jsonl")
    earlier.run(job)
    assert values_in("out.jsonl") == list(range(9))
    assert values_in("later.jsonl") == list(range(20))


@pytest.mark.parametrize("pattern", ["*", "part-00001.*"])
def test_a_resume_writes_the_files_that_have_gone_missing(items, pattern):
    stored, job = Stored(MemoryStore()), job_of(items, 9, Service().work, then_asks=True)
    questions = stored.run(job).interrupts
    for path in Path("out.jsonl").glob(pattern):
        path.unlink()
    stored.run(job, answer=questions)
    assert values_in("out.jsonl") == list(range(9))


@pytest.mark.parametrize("spelling", ["./out.jsonl", "{}/out.jsonl/", "file://{}/out.jsonl"])
def test_two_loops_cannot_write_one_folder_by_spelling_it_differently(spelling, tmp_path):
    async def job():
        await wf.foreach([1, 2], Service().work, into="out.jsonl")
        await wf.foreach([3], Service().work, into=spelling.format(tmp_path), name="second")

    assert "has the same into" in Stored(MemoryStore()).run(job).error
    assert values_in("out.jsonl") == [1, 2]


@wf.node
def rows_in(url: str) -> Iterator[dict]:
    yield from wf.read(url)


@wf.node
async def rows_one_by_one(url: str) -> AsyncIterator[dict]:
    for row in wf.read(url):
        yield row


@pytest.mark.parametrize("source", [wf.read, rows_in, rows_one_by_one])
@pytest.mark.parametrize(
    "url",
    ["a/out.jsonl", "a/*.jsonl/part-*", "**/part-*.jsonl", "a", "a/../a/*", "link", "link.jsonl"],
)
def test_a_loop_cannot_replace_the_files_that_it_reads(source, url):
    execute(job_of(range, 2, Service().work, "a/out.jsonl"))
    Path("link").symlink_to("a")
    Path("link.jsonl").symlink_to("a/out.jsonl/part-00000.jsonl")
    stored = Stored(MemoryStore())
    for _ in range(2):
        refused = stored.run(job_of(source, url, Service().work, "a/out.jsonl"))
        assert "would replace the files that it reads" in refused.error
    assert values_in("a/out.jsonl") == [0, 1]


def test_a_loop_cannot_write_where_its_next_run_would_read():
    async def each(row):
        return row

    save("in/a.csv", "n\n1")
    assert "would replace" in execute(job_of(wf.read, "in", each, "in/out.csv")).error
    assert value_of(execute(job_of(wf.read, "in", each, "in/_out.csv"))) == 1
    assert value_of(execute(job_of(wf.read, "in", each, "in.csv"))) == 1


def test_a_loop_over_the_runs_own_output_reads_it_again_once_a_retry_has_changed_it(stored):
    first, second = Service(down={1}), Service()

    async def each(row):
        return await second.work(row["value"])

    async def job():
        await job_of(numbers, 3, first.work)()
        return (await wf.foreach(wf.read("out.jsonl"), each, key="value")).results

    assert value_of(stored.run(job)) == [0, 2]
    first.down = set()
    assert value_of(stored.run(job, retry=True)) == value_of(stored.run(job)) == [0, 1, 2]
    assert second.calls == [0, 2, 1]


def test_a_complete_folder_stays_whole_until_the_new_files_are_complete(items):
    async def each(number):
        if number == 8:
            await wf.ask("check")
        return -number

    execute(job_of(items, 14, Service().work))
    later, job = Stored(MemoryStore()), job_of(items, 9, each)
    questions = later.run(job).interrupts
    assert [row["value"] for row in wf.read("out.jsonl")] == list(range(14))

    later.run(job, answer=questions)

    assert values_in("out.jsonl") == [-number for number in range(9)]
    assert names_in("out.jsonl") == [*OURS, *(f"part-0000{n}.jsonl" for n in range(3))]


def test_the_files_of_a_run_that_was_given_up_are_removed_by_the_next():
    async def each(number):
        return await wf.ask("check") if number == 8 else -1

    execute(job_of(numbers, 2, Service().work))
    Stored(MemoryStore()).run(job_of(numbers, 9, each))
    execute(job_of(numbers, 3, Service().work))
    assert (names_in("out.jsonl"), values_in("out.jsonl")) == (
        [*OURS, "part-00000.jsonl"],
        [0, 1, 2],
    )


@pytest.mark.parametrize("is_retry", [False, True], ids=["new run", "retry"])
@pytest.mark.slow
def test_a_failure_at_any_step_of_the_change_leaves_no_mixed_folder_with_success(
    items, is_retry, monkeypatch
):
    def failing_at(step, steps):
        def wrap(operation):
            def wrapped(*arguments):
                if next(steps) >= step:
                    raise PermissionError
                return operation(*arguments)

            return wrapped

        return wrap

    for step in itertools.count():
        into, service, stored = f"{step}.jsonl", Service(down={1, 9}), Stored(MemoryStore())
        job = job_of(items, 10, service.work, into)
        stored.run(job) if is_retry else execute(job_of(items, 14, service.work, into))
        before, service.down = values_in(into), set()
        with monkeypatch.context() as patch:
            wrap = failing_at(step, itertools.count())
            patch.setattr(folder, "write_whole", wrap(folder.write_whole))
            patch.setattr(folder, "move", wrap(folder.move))
            patch.setattr(LocalFileSystem, "rm_file", wrap(LocalFileSystem.rm_file))
            if stored.run(job, retry=is_retry).error is None:
                break
        assert values_in(into) == before or "_SUCCESS" not in names_in(into)
        assert value_of(stored.run(job)) == 10
        assert values_in(into) == list(range(10))
        assert names_in(into) == [*OURS, *(f"part-0000{n}.jsonl" for n in range(3))]
    assert step > 8


def test_a_file_that_someone_has_changed_is_not_replaced(items):
    execute(job_of(items, 5, Service().work))
    save("out.jsonl/part-00001.jsonl", "my corrections")
    service = Service()
    assert "part-00001.jsonl has been changed" in execute(job_of(items, 2, service.work)).error
    assert service.calls == []


@pytest.mark.parametrize("waits", [False, True])
def test_a_file_that_appears_during_a_run_is_not_written_over(items, waits):
    async def each(number):
        if number == 3 and waits:
            await wf.ask("check")
        elif number == 3:
            save("out.jsonl/part-00001.jsonl", "mine")
        return number

    async def job():
        await wf.foreach(items(8), each, into="out.jsonl")

    stored = Stored(MemoryStore())
    run = stored.run(job)
    if waits:
        save("out.jsonl/part-00001.jsonl", "mine")
        run = stored.run(job, answer=run.interrupts)
    assert "part-00001.jsonl, which no workflow wrote" in run.error
    assert Path("out.jsonl/part-00001.jsonl").read_text() == "mine"


@pytest.mark.slow
def test_a_field_that_was_given_a_value_of_another_type_fails_its_item(items):
    class Price(BaseModel):
        cents: int = 0

    async def each(number) -> Price:
        price = Price()
        price.cents = 19.99 * 100 if number else 5
        return price

    execute(job_of(items, 2, each, into="out.parquet"))
    assert pyarrow.parquet.read_table("out.parquet").to_pylist() == [{"cents": 5}]
    assert "cents" in lines_of("out.parquet/_failures.jsonl")[0]["message"]


@pytest.mark.parametrize(
    ("existing", "words"),
    [
        ("out.jsonl/part-00000.jsonl", "part-00000.jsonl, which no workflow wrote"),
        ("out.jsonl/_SUCCESS", "_SUCCESS, which no workflow wrote"),
        ("out.jsonl/_wf_owner", "_wf_owner is damaged"),
        ("out.jsonl", "it is a file"),
    ],
)
def test_a_file_that_we_did_not_write_stops_the_run_before_it_pays(items, existing, words):
    Path(existing).parent.mkdir(exist_ok=True)
    Path(existing).write_text("mine")
    service = Service()
    assert words in execute(job_of(items, 3, service.work)).error
    assert (service.calls, Path(existing).read_text()) == ([], "mine")


def test_a_folder_that_fails_loses_nothing_and_the_body_cannot_catch_that(items, monkeypatch):
    service, stored = Service(down={1}), Stored(MemoryStore())

    async def job():
        try:
            return await job_of(items, 10, service.work)()
        except Exception:
            return "caught"

    def refuse(*_):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(folder.OutputFolder, "write_part", refuse)
        assert (
            "out.jsonl cannot be written: OSError('No space"
            in stored.run(job, saving=SaveOptions(retry_seconds=0.2)).error
        )
    assert (value_of(stored.run(job)), sorted(service.calls)) == (9, list(range(10)))
    assert values_in("out.jsonl") == [0, *range(2, 10)]


class Colour(enum.Enum):
    RED = "red"


class Place(BaseModel):
    city: str
    since: date | None = None


class Row(BaseModel):
    id: int
    text: str = Field(alias="Text")
    score: float | None
    price: Decimal = Field(decimal_places=2)
    at: datetime
    colour: Colour
    size: Literal[1, 2]
    vector: list[float]
    place: Place | None
    counts: dict[str, int]


def row_of(number):
    return Row(
        id=number,
        Text='a "b",\nç',
        score=None if number < 4 else 0.1,
        price="-1.50",
        at=datetime(2026, 1, 2, 3, 4, 5, tzinfo=UTC),
        colour="red",
        size=2,
        vector=[0.5],
        place=None if number < 4 else Place(city="Oslo", since=date(2020, 1, 1)),
        counts={"a": 1},
    )


@pytest.mark.parametrize("kind", ["parquet", "jsonl", "csv"])
def test_duckdb_and_we_read_what_we_write(kind):
    async def each(number: int) -> Row | None:
        return None if number == 2 else row_of(number)

    assert value_of(execute(job_of(numbers, 6, each, f"out.{kind}"))) == 6

    assert list(wf.read(f"out.{kind}", Row)) == [row_of(n) for n in (0, 1, 3, 4, 5)]
    columns = 'id, "Text", score::double, price::double, epoch("at"::timestamptz), colour'
    found = duckdb.sql(f"SELECT {columns} FROM 'out.{kind}/part-*.{kind}' ORDER BY id").fetchall()
    assert (len(found), found[-1]) == (5, (5, 'a "b",\nç', 0.1, -1.5, 1767323045, "red"))


def test_parquets_columns_come_from_the_hint_even_with_no_rows():
    class Other(Row):
        raw: bytes = Field(default_factory=lambda: b"\xff")
        took: timedelta = timedelta(seconds=1)
        key: uuid.UUID = uuid.UUID(int=1)
        anything: Any = {"a": [1]}
        tags: set[str] = {"b", "a"}

    async def each(number: int) -> Other:
        return row_of(number).model_dump(by_alias=True)

    tables = []
    for count in (0, 1):
        assert value_of(execute(job_of(numbers, count, each, "out.parquet"))) == count
        tables.append(pyarrow.parquet.read_table("out.parquet"))
    assert tables[0].schema == tables[1].schema
    assert list(map(str, tables[0].schema.types))[:9] == [
        *("int64", "string", "double", "decimal128(38, 2)", "timestamp[us, tz=UTC]", "string"),
        *("int64", "list<element: double>", "struct<city: string, since: date32[day]>"),
    ]
    others = list(tables[1].to_pylist()[0].values())[-5:]
    assert others == [b"\xff", timedelta(0, 1), str(uuid.UUID(int=1)), '{"a":[1]}', ["a", "b"]]


def test_a_result_that_does_not_fit_its_hint_fails_its_item(items):
    async def each(number: int) -> int:
        return "one" if number == 1 else number

    assert value_of(execute(job_of(items, 3, each, "out.parquet"))) == 2
    assert list(wf.read("out.parquet")) == [{"value": 0}, {"value": 2}]
    assert "result does not fit" in lines_of("out.parquet/_failures.jsonl")[0]["message"]


def test_a_value_that_parquet_cannot_hold_is_named(items):
    async def each(number: int) -> int:
        return 10 ** (10 * number)

    assert (
        'the "value" of item 2 does not fit' in execute(job_of(items, 3, each, "o.parquet")).error
    )


def test_csv_keeps_text_as_text_for_a_spreadsheet_and_other_formats_keep_it_exactly():
    texts = ["=1+1", "+44 20", " @x", "-a", "plain"]

    async def each(number):
        return {"=name": texts[number], "number": -1}

    execute(job_of(range, 5, each, "out.csv"))
    execute(job_of(range, 5, each, "out.jsonl"))
    rows = list(csv.reader(Path("out.csv/part-00000.csv").read_text("utf-8-sig").splitlines()))
    assert rows == [["'=name", "number"], *([f"'{text}", "-1"] for text in texts[:4])]
    assert [row["=name"] for row in wf.read("out.jsonl")] == texts


class Note(BaseModel):
    text: str
    other: str | None = "default"


class Email(BaseModel):
    email: str | None


TEXTS = ["+44 20", "'+44", "''=1", "'a", " ", "", "text", '"', '",""', "a\r\nb", "sep=;", "NULL"]


@pytest.mark.parametrize(
    "results",
    [
        [Note(text=text, other=other) for text in TEXTS for other in ("", None, "other")],
        [Email(email=None), Email(email="a;b")],
        [{"=a ": None, "b;c;d": None}, {"=a ": "", "b;c;d": "-1"}],
    ],
    ids=["texts", "one column", "dicts"],
)
def test_we_read_back_exactly_the_csv_that_we_write(results):
    async def each(number):
        return results[number]

    execute(job_of(range, len(results), each, "out.csv"))
    assert list(wf.read("out.csv", type(results[0]))) == results


def test_a_folder_with_an_empty_part_is_read_and_one_that_is_unfinished_is_refused():
    into = f"memory://{Path.cwd().name}/out.jsonl"
    execute(job_of(numbers, 6, Service(down=range(4)).work, into))
    assert list(wf.read(into)) == [{"value": 4}, {"value": 5}]
    fsspec.filesystem("memory").rm(f"{into}/_SUCCESS")
    with pytest.raises(wf.PermanentError, match="has no _SUCCESS yet"):
        list(wf.read(f"{into}/*.jsonl"))


def test_a_wrong_into_is_refused_before_anything_is_paid():
    service = Service()

    async def twice():
        await wf.foreach([], service.work, into="out.csv")
        await wf.foreach([1], service.work, into=Path("out.csv"))

    assert "ends in .parquet" in execute(job_of(range, 1, service.work, "out.xlsx")).error
    assert "the return hint" in execute(job_of(range, 1, service.work, "out.parquet")).error
    assert ("the same into" in execute(twice).error, service.calls) == (True, [])
