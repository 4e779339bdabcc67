"""A retry of the failed items takes corrected rows from their file again."""

from pathlib import Path

import pytest
from pydantic import BaseModel

import wf_core as wf
from tests.support.bodies import execute, resume, value_of
from tests.support.sources import values_in

paid = []


class Row(BaseModel):
    sku: int
    price: int


@wf.node
async def extract(row: Row) -> int:
    paid.append(row.sku)
    return row.price


def write(changes=(), extra=""):
    """Ten rows, in three parts. Each one's price is its sku."""
    lines = {number: f"{number},{number}" for number in range(10)} | dict(changes)
    Path("in.csv").write_text("sku,price\n" + extra + "\n".join(lines.values()))


def job_of(**options):
    async def job():
        given = {"max_active": 3, "on_error": "collect"} | options
        done = await wf.foreach(wf.read("in.csv", Row), extract, **given)
        return [*done.results, *(failure["message"] for failure in done.failures)]

    paid.clear()
    return job


@pytest.mark.parametrize("options", [{}, {"key": "sku"}, {"version": 1}, {"max_active": None}])
@pytest.mark.parametrize("bad", ["5,N/A", "five,5", "5,5,5", ",5"])
def test_only_the_corrected_rows_are_paid_for(stored, options, bad):
    job = job_of(into="out.jsonl", **options)
    write({1: "1,N/A", 5: bad})
    assert "takes this row from the file again" in value_of(stored.run(job))[-1]
    write()
    assert len(stored.listed_failures()) == len(stored.run(job).output["value"]) - 8 == 2
    for retry in (True, False):
        assert value_of(stored.run(job, retry=retry)) == list(range(10))
    assert sorted(paid) == values_in("out.jsonl") == list(range(10))
    assert stored.listed_failures() == []


def test_a_run_in_memory_and_a_source_inside_an_item_are_corrected_too():
    inner = job_of(key="sku")

    async def job():
        return (await wf.foreach([0], lambda _: inner())).results[0]

    for each in (inner, job):
        write({5: "5,N/A"})
        run = execute(each)
        write()
        assert value_of(resume(each, run, retry_failed=True)) == list(range(10))


def test_a_bad_row_that_failed_the_run_is_corrected_by_the_next_try(stored):
    job = job_of(on_error="fail")
    write({1: "1,N/A", 9: "9,N/A"})
    assert "line 3" in stored.run(job).error
    write()
    assert value_of(stored.run(job)) == sorted(paid) == list(range(10))


def test_a_row_is_found_by_its_key_and_no_other_change_is_taken(stored):
    job = job_of(key="sku")
    write({5: "5,N/A"})
    stored.run(job)
    write({2: "2,200"}, extra="77,77\n")
    assert value_of(stored.run(job, retry=True)) == list(range(10))


def test_rows_may_be_corrected_one_retry_after_another(stored):
    job = job_of()
    for bad in ({4: "4,x", 5: "5,x"}, {5: "5,y"}, {}):
        write(bad)
        results = value_of(stored.run(job, retry=True))
    assert results == sorted(paid) == list(range(10))


@pytest.mark.parametrize(
    ("key", "change", "why"),
    [
        (None, lambda: write({2: "2,200"}), "in.csv, line 4 has changed too"),
        (None, lambda: write(extra="5,5\n"), "in.csv, line 2 has changed too"),
        (None, lambda: write({10: "10,10"}), "the number of rows has changed"),
        ("sku", lambda: write({5: "6,5"}), "line 7 now has the key of another row"),
        ("sku", lambda: Path("in.csv").unlink(), "the files cannot be read again"),
    ],
)
def test_a_row_that_cannot_be_matched_is_kept_and_its_failure_says_why(
    stored, caplog, key, change, why
):
    job = job_of(key=key)
    write({5: "five,N/A"})
    stored.run(job)
    change()
    *results, failure = value_of(stored.run(job, retry=True))
    assert results == sorted(paid) == [0, 1, 2, 3, 4, 6, 7, 8, 9]
    assert why in failure
    assert why in caplog.text


def test_a_good_row_whose_call_has_failed_is_not_read_again(stored):
    errors = [ConnectionError()]

    @wf.node
    async def flaky(row: Row) -> int:
        if errors:
            raise errors.pop()
        return row.price

    async def job():
        return (await wf.foreach(wf.read("in.csv", Row), flaky, key="sku", on_error="skip")).results

    write()
    stored.run(job)
    write({0: "0,100"})
    assert value_of(stored.run(job, retry=True)) == list(range(10))
