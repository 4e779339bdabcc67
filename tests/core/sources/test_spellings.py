"""Dates and numbers in a file: one reading is taken, and two are refused."""

import json
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from typing import Annotated

import pytest
from pydantic import AwareDatetime, BaseModel, BeforeValidator, create_model, field_validator

import wf_core as wf
from tests.support.bodies import Service, value_of
from tests.support.files import items_of, read, save

DAY = date(2026, 3, 4)
AT = datetime(2026, 3, 4, 10, 30)
DAY_FIRST = {"date_format": "%d/%m/%Y"}
GERMAN = {"decimal": ",", "thousands": "."}


def value_in(cell, hint, **options):
    """Text is saved as CSV, and anything else as JSON."""
    model = create_model("Row", id=(int, ...), x=(hint, ...))
    if isinstance(cell, str):
        name = save("a.csv", f'id,x\n1,"{cell}"\n')
    else:
        name = save("a.jsonl", json.dumps({"id": 1, "x": cell}))
    (row,) = wf.read(name, model, **options)
    return row.x


@pytest.mark.parametrize(
    ("cell", "expected", "options"),
    [
        *((cell, DAY, {}) for cell in ("2026/03/04", "2026.3.4", " 2026-03-04 ", "20260304")),
        *((cell, DAY, {}) for cell in ("4 March 2026", "Mar 4th, 2026", "04-MAR-2026", 20260304)),
        *((cell, date(2026, 3, 25), {}) for cell in ("25/03/2026", "3/25/2026", "25.03.2026")),
        ("04/04/2026", date(2026, 4, 4), {}),
        ("04/03/2026", DAY, DAY_FIRST),
        ("2026-03-04", DAY, DAY_FIRST),
        ("04/03/2026 10:30", AT, DAY_FIRST),
        ("3/4/26", DAY, {"date_format": "%m/%d/%y"}),
        ("2026-04-03", DAY, {"date_format": "%Y-%d-%m"}),
        ("2026/03/04 10:30 AM", AT, {}),
        ("20260304103000", AT, {}),
        ("2026-03-04 10:30:00 UTC", AT.replace(tzinfo=UTC), {}),
        ("Wed, 04 Mar 2026 10:30:00 GMT", AT.replace(tzinfo=UTC), {}),
        ("04/03/26 10:30 UTC", AT.replace(tzinfo=UTC), {"date_format": "%d/%m/%y %H:%M %Z"}),
        ("2026-03-04 10:30:00+02", AT.replace(tzinfo=timezone(timedelta(hours=2))), {}),
        ("Mar 04 2026 10:30:00 GMT+0200", AT.replace(tzinfo=timezone(timedelta(hours=2))), {}),
        (1772620200, AT.replace(tzinfo=UTC), {}),
        ("1772620200000", AT.replace(tzinfo=UTC), {}),
        *((cell, 1234567, {}) for cell in ("1,234,567", "1.234.567", "1 234 567", "12,34,567")),
        ("25.0", 25, {}),
        ("1e+05", 100_000, {}),
        *((cell, -5, {}) for cell in ("\u22125", "(5)", "5-", "-\uff15")),
        ("25.000", 25000, GERMAN),
        ("25.000", 25000, {"thousands": "."}),
        ("25.000", 25, {"decimal": "."}),
        ("1,234", 1234, {"thousands": ","}),
        *((cell, 1234.5, {}) for cell in ("1.234,5", "1,234.5", "1234,5", "1'234.5", "1.2345e3")),
        ("1.234", 1.234, {}),
        ("1.234", 1234.0, GERMAN),
        ("1,234", 1.234, {"decimal": ","}),
        ("-0,10", Decimal("-0.10"), {}),
    ],
)
@pytest.mark.slow
def test_a_value_with_one_reading_is_read(cell, expected, options):
    assert value_in(cell, type(expected), **options) == expected


@pytest.mark.parametrize(
    ("cell", "hint", "options", "words"),
    [
        ("04/03/2026", date, {}, 'x has "04/03/2026", which may have the day or the month first'),
        *((cell, date, {}, "date_format=") for cell in ("25/03/26", "4-Mar-26", "March 2026")),
        *((cell, datetime, {}, "date_format=") for cell in ("46053", 46053.5, 0, "20261301")),
        *((cell, datetime, {}, "date_format=") for cell in ("202603041030", "20052012", "soon")),
        *((cell, datetime, {}, "is a number") for cell in (13046400000, 253402214400)),
        ("2026/13/04", date, {}, "date_format="),
        ("03/25/2026", date, DAY_FIRST, "date_format="),
        (20260304, AwareDatetime, {}, "timezone"),
        ("2026-03-04 10:30 CST", datetime, {}, "has a zone's name"),
        ("25.000", int, {}, 'may be 25 or 25000. Give wf.read its marks, such as decimal=","'),
        ("1,234", float, {}, "may be 1234 or 1.234"),
        ("1.5", float, GERMAN, 'is no number with decimal=","'),
        ("1.234", float, {"decimal": ","}, "no thousands="),
        ("1.23457E+11", int, {}, "scientific notation"),
        ("NULL", int, {}, "x has a word for a missing value"),
    ],
)
def test_a_value_with_two_readings_or_none_is_refused(cell, hint, options, words):
    with pytest.raises(ValueError, match="line") as refused:
        value_in(cell, hint, **options)
    assert words in str(refused.value)


@pytest.mark.parametrize("cell", ["NULL", "N/A", "\\N", "NaN", " "])
def test_a_word_for_a_missing_value_is_text_only_in_a_field_for_text(cell):
    assert [value_in(cell, hint | None) for hint in (float, date, bool)] == [None] * 3
    assert value_in(cell, str) == cell


def test_dates_inside_a_nested_value_are_read_too():
    class Visit(BaseModel):
        days: list[datetime]

    visits = value_in({"a": {"days": [20260304]}}, dict[str, Visit])
    assert visits == {"a": Visit(days=[datetime(2026, 3, 4)])}


def test_a_models_own_validator_keeps_the_spellings_that_it_knows():
    class Row(BaseModel):
        day: date
        other: date

        @field_validator("day", mode="before")
        @classmethod
        def month_first(cls, text):
            return datetime.strptime(text, "%m/%d/%Y").date()

    name = save("a.csv", "day,other\n03/04/2026,2026/03/04\n")
    assert [(row.day, row.other) for row in items_of(name, Row)] == [(DAY, DAY)]


def test_a_validator_that_only_trims_does_not_let_a_misreading_through():
    trims = BeforeValidator(str.strip)
    assert value_in("20260304", Annotated[datetime, trims]) == datetime(2026, 3, 4)
    assert value_in("4 March 2026", Annotated[date, trims]) == DAY
    with pytest.raises(ValueError, match="may be 25 or 25000"):
        value_in("25.000", Annotated[int, trims])


class Price(BaseModel):
    id: int
    price: float


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("id;price\n1;1.250\n2;7\n", "line 2 may mark thousands, as no other number shows"),
        (
            'id,price\n1,"0,5"\n2,1.250\n',
            "line 3 may mark thousands, as line 2 has a decimal comma",
        ),
    ],
)
def test_a_point_that_may_mark_thousands_refuses_the_file_before_any_item(content, words):
    run, items, _ = read(save("a.csv", content), Price)
    assert words in run.error
    assert items == []
    assert 1250 in [row.price for row in items_of("a.csv", Price, **GERMAN)]


def test_a_point_is_the_decimal_mark_where_another_cell_shows_that():
    rows = items_of(save("a.csv", "id;price\n1;1.250\n2;0.5\n"), Price)
    assert [row.price for row in rows] == [1.25, 0.5]


def test_two_spellings_of_one_key_are_the_same_key():
    name = save("a.csv", "id;price\n1.000;1\n1;1\n1000;1\n")
    assert "line 2 and " in read(name, Price, key="id", **GERMAN)[0].error


@pytest.mark.parametrize("key", [None, "day"])
def test_adding_the_option_pays_only_for_the_rows_that_needed_it(stored, key):
    class Row(BaseModel):
        day: date

    service, options = Service(), {}
    save("a.csv", "day\n25/03/2026\n04/03/2026\n")

    async def each(row):
        return await service.work(row.day.day)

    async def job():
        rows = wf.read("a.csv", Row, **options)
        return (await wf.foreach(rows, each, key=key, on_error="collect")).results

    assert value_of(stored.run(job)) == [25]
    options |= DAY_FIRST
    assert value_of(stored.run(job, retry=True)) == [25, 4]
    assert service.calls == [25, 4]
