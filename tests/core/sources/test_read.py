"""`wf.read`, on files as people and programs save them."""

import bz2
import gzip
import importlib
import json
from dataclasses import dataclass
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path
from typing import Any
from uuid import UUID, uuid4

import duckdb
import pandas
import pyarrow
import pyarrow.csv
import pyarrow.parquet
import pytest
from pydantic import BaseModel, Field

import wf_core as wf
from tests.support.bodies import Service, execute, value_of
from tests.support.files import items_of, parquet, read, save
from wf_core.bodies.loops import sources
from wf_core.data import json_rows, lines, reading
from wf_core.journal.keys import name_of_frame

zstd = importlib.import_module(reading._COMPRESSIONS["zst"])


class Order(BaseModel):
    id: int
    name: str
    note: str | None
    size: int = 1


ORDERS = [Order(id=1, name="Zoë, Ltd", note=None, size=2), Order(id=2, name="007", note="a\nb")]
CSV = 'id,name,note,size\n1,"Zoë, Ltd",,2\n2,007,"a\nb",\n'
JSONL = '{"id":1,"name":"Zoë, Ltd","size":2}\n{"id":2,"name":"007","note":"a\\nb","size":null}\n'
SEMICOLONS = 'id;name;note;size\n1;Zoë, Ltd;;2\n2;007;"a\nb";\n'
ARRAY = f"[{','.join(JSONL.splitlines())}]"
PARQUET = parquet(id=[1, 2], name=["Zoë, Ltd", "007"], note=[None, "a\nb"], size=[2, None])


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.csv", CSV, {}),
        ("a.CSV", "\ufeff" + CSV.replace(",2\n", ",2\r\n").replace("size\n", "size\r\n"), {}),
        ("a.csv", CSV.replace("id,name", " ID , Name").rstrip(), {}),
        ("a.csv", "\n" + CSV.replace(",2\n", ",2,\n\n,,,\n  \n") + "\n", {}),
        ("a.csv", SEMICOLONS, {"delimiter": ";"}),
        ("a.csv", CSV.encode("cp1252"), {"encoding": "cp1252"}),
        ("a.csv", CSV.encode("utf-16"), {"encoding": "utf-16"}),
        ("a.csv", 'A "title\n\n' + CSV, {"skip_rows": 2}),
        ("a.csv", 'id, name, note, size\n1, "Zoë, Ltd", , 2\n2, 007, "a\nb", \n', {}),
        ("a.csv", SEMICOLONS, {}),
        ("a.csv", '\ufeff"sep=;"\r\n' + SEMICOLONS, {}),
        ("a.csv", SEMICOLONS.replace(";", "|"), {}),
        ("a.csv", 'Orders; all of them, "as of today\nid,3\n;;\n' + SEMICOLONS, {}),
        ("a.csv", CSV.replace("size\n", "size,,\n"), {}),
        ("a.csv", CSV.replace('b",\n', 'b",N/A\n'), {}),
        ("a.tsv", SEMICOLONS.replace(";", "\t"), {}),
        ("a.txt", CSV, {"format": "csv"}),
        ("a.csv.gz", gzip.compress(CSV.encode(), mtime=0), {}),
        ("a.csv.bz2", bz2.compress(CSV.encode()), {}),
        ("a.json.zst", zstd.compress(JSONL[:9].encode()) + zstd.compress(JSONL[9:].encode()), {}),
        ("a.gz", gzip.compress(JSONL.encode(), mtime=0), {"format": "jsonl"}),
        ("a.jsonl", JSONL, {}),
        ("a.json", JSONL.replace("null", "NaN"), {}),
        ("a.json", "\ufeff" + ARRAY, {}),
        (
            "a.json",
            json.dumps(json.loads(ARRAY), indent=2).encode("utf-16"),
            {"encoding": "utf-16"},
        ),
        ("20260101_0001_bucket", PARQUET, {}),
        ("a.snappy.parquet", PARQUET, {}),
        ("a.parquet.gz", PARQUET, {}),
        ("a.ndjson", "\ufeff\r\n" + JSONL.replace("}\n", "}\r\n").replace('"id"', '"ID "'), {}),
        ("a.jsonl.GZ", gzip.compress(JSONL.encode(), mtime=0), {}),
    ],
)
def test_a_file_gives_the_same_rows_however_it_was_saved(name, content, options):
    assert items_of(save(name, content), Order, **options) == ORDERS
    assert list(wf.read(Path(name), Order, **options)) == ORDERS


def test_without_a_model_rows_are_dicts_and_cells_stay_text():
    rows = items_of(save("a.csv", ", id ,zip,\n0,1,007,\n1,2,,\n"))
    assert rows == [
        {"column 1": "0", "id": "1", "zip": "007"},
        {"column 1": "1", "id": "2", "zip": None},
    ]
    assert items_of(save("a.jsonl", '{"n": 12345678901234567890123}')) == [
        {"n": 12345678901234567890123}
    ]


class Sale(BaseModel):
    id: int
    count: int | None
    price: Decimal
    day: date
    at: datetime
    paid: bool


SALES = [
    Sale(
        id=n, count=c, price="-1.50", day=date(2026, 1, n), at=f"2026-01-0{n}T03:04:05Z", paid=n < 2
    )
    for n, c in ((1, 7), (2, None))
]


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize("writer", ["pandas", "duckdb", "pyarrow"])
def test_the_files_of_other_programs_are_read(writer, suffix):
    rows = [sale.model_dump() | {"at": sale.at.astimezone(UTC)} for sale in SALES]
    table, name = pyarrow.Table.from_pylist(rows), f"sales.{suffix}"
    if writer == "pandas":
        frame = pandas.DataFrame(rows).astype({"at": "datetime64[ns, UTC]"})
        options = {"orient": "records", "lines": True, "date_format": "iso"}
        getattr(frame, f"to_{suffix.rstrip('l')}")(name, **options if suffix == "jsonl" else {})
    elif writer == "duckdb":
        duckdb.sql("SET TimeZone = 'UTC'")
        duckdb.register("sales", table).sql(f"COPY sales TO '{name}'")
    elif suffix == "parquet":
        pyarrow.parquet.write_table(table, name, row_group_size=1)
    else:  # Pyarrow writes no JSON.
        pyarrow.csv.write_csv(table, name := "sales.csv")
    assert items_of(name, Sale) == SALES


def test_parquet_values_keep_their_types_without_a_model():
    at = pyarrow.array([1_000_000_001], pyarrow.timestamp("ns", "UTC"))
    tags = pyarrow.array([[("a", 1)]], pyarrow.map_(pyarrow.string(), pyarrow.int8()))
    content = parquet(at=at, tags=tags, raw=[b"\xff"], price=[Decimal("1.5")], x=[[float("nan")]])
    expected = {"tags": {"a": 1}, "raw": b"\xff", "price": Decimal("1.5"), "x": [None]}
    at = datetime(1970, 1, 1, 0, 0, 1, tzinfo=UTC)
    assert items_of(save("a.parquet", content)) == [expected | {"at": at}]


def test_a_column_with_no_name_is_kept_however_late_its_first_value_comes():
    rows = items_of(save("a.csv", "id,,name,\n" + "1,,a,\n" * 99 + "2,x,b,y\n"))
    assert rows[0] == {"id": "1", "column 2": None, "name": "a"}
    assert rows[-1] == {"id": "2", "column 2": "x", "name": "b", "column 4": "y"}


@pytest.mark.parametrize("options", [{}, {"delimiter": ","}])
def test_another_delimiter_in_a_columns_name_is_no_reason_to_refuse(options):
    name = save("a.csv", "id,tags (a|b|c)\n1,a\n")
    assert items_of(name, **options) == [{"id": "1", "tags (a|b|c)": "a"}]


def test_a_delimiter_that_is_given_is_never_doubted():
    assert items_of(save("a.csv", "a;b\n1;2\n"), delimiter=",") == [{"a;b": "1;2"}]


def test_a_sep_line_gives_the_delimiter_without_a_model_too():
    assert items_of(save("a.csv", "sep=;\na;b\n1;2\n")) == [{"a": "1", "b": "2"}]


class Loose(BaseModel):
    name: str = "nobody"
    city: str | None = None


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("field,value\nid,7\nname,Ann\ncity,Oslo\n", "skip_rows=2"),
        ("name,Exports\nname,city\nAnn,Oslo\n", "skip_rows=1"),
        ("name,x;city\nAnn,1;Oslo\n", 'fits both delimiter="," and delimiter=";"'),
        ("Ann,Oslo\nBob,Rome\n", "no column for any field of Loose"),
    ],
)
def test_a_header_that_the_model_does_not_settle_is_refused(content, words):
    assert words in read(save("a.csv", content), Loose)[0].error


def test_rows_are_not_skipped_for_a_later_header_with_more_columns():
    _, items, failed = read(save("a.csv", "id,name,note\n1,a,\nid,name,note,size\n"), Order)
    assert items == [Order(id=1, name="a", note=None)]
    assert len(failed) == 1


@pytest.mark.parametrize(
    ("name", "lines", "texts"),
    [
        ("a.csv", ['"say \\"hi\\""', '"a\\",b"', '"c:\\"'], ['say "hi"', 'a",b', "c:\\"]),
        ("a.tsv", ['"Best of', "x", 'pizza 12"', '"Hi" she said'], None),
        ("a.tsv", ['"two\nlines"', '"a ""b"""'], ["two\nlines", 'a "b"']),
    ],
    ids=["Spark", "unquoted", "quoted"],
)
def test_quotes_are_read_as_their_writer_meant_them(name, lines, texts):
    gap = "," if name.endswith("csv") else "\t"
    save(name, "".join(f"n{gap}{line}\n" for line in ["text", *lines]))
    assert [row["text"] for row in items_of(name)] == (texts or lines)


def test_an_id_of_duckdbs_fills_a_field_for_text():
    duckdb.sql("COPY (SELECT 1 AS id, uuid() AS name, 'x' AS note) TO 'a.parquet'")
    assert len(items_of("a.parquet", Order)[0].name) == 36


def test_json_with_none_of_the_models_fields_is_refused():
    run, _, _ = read(save("a.json", '{"data": [{"name": "Ann"}]}'), Loose)
    assert "Its columns are: data" in run.error


def test_a_default_that_differs_each_time_is_made_once_for_its_row(stored):
    class Row(BaseModel):
        id: int
        token: UUID = Field(default_factory=uuid4)

    service = Service()

    async def job():
        rows = wf.read("a.csv", Row)
        return (await wf.foreach(rows, lambda row: service.work(row.token.hex))).count

    save("a.csv", "id\n1\n2")
    assert value_of(stored.run(job)) == value_of(stored.run(job)) == 2
    assert len(service.calls) == len(set(service.calls)) == 2


def test_a_new_reading_keeps_each_row_in_its_part(stored, monkeypatch):
    monkeypatch.setattr(sources, "PART_BYTES", 100)
    service, options = Service(), {}

    async def job():
        rows = wf.read("a.csv", **options)
        await wf.foreach(rows, lambda row: service.work(row["id"]), key="id")

    for first, options["delimiter"] in (("x", None), ("x" * 70, ",")):
        save("a.csv", "\n".join(["id,text", f"0,{first}", *(f"{n},x" for n in range(1, 9))]))
        assert stored.run(job).error is None
    assert service.calls == [*"012345678", "0"]


def test_a_broken_line_of_json_fails_only_its_item():
    run, items, failed = read(save("a.jsonl", '{"n":\n{"n":1}\n[2]\n{"n":3}\n{"n\n'))
    assert (run.error, items) == (None, [{"n": 1}, {"n": 3}])
    assert [message.partition("a.jsonl, ")[2][:17] for message in failed] == [
        *("line 1: it is not", "line 3: it is a l", "line 5: it is not")
    ]


def test_an_array_is_read_across_the_blocks_that_it_comes_in(monkeypatch):
    rows = [{"n": -(n**5) / 7, "text": 'é"\\' * n, "set": [True, None, {}]} for n in range(40)]
    name = save("a.json", json.dumps(rows, indent=1))
    for size in range(8, 30):
        monkeypatch.setattr(lines, "_CHARACTERS_AHEAD", size)
        assert list(wf.read(name)) == rows
    assert items_of(save("empty.json", "[ ]"), Order) == []


@pytest.mark.parametrize("form", ["{}\n", "[{}]"])
def test_a_long_number_in_json_keeps_its_digits_in_a_decimal_only(form):
    class Entry(BaseModel):
        amounts: list[Decimal]
        other: Any

    long = "12345678901.123456789"
    name = save("a.json", form.format(f'{{"amounts": [{long}, 0.1], "other": {long}}}'))
    expected = Entry(amounts=[long, "0.1"], other=float(long))
    assert items_of(name, Entry) == [expected]


def test_a_time_of_sparks_is_read_beyond_the_range_of_nanoseconds():
    times = [datetime(9999, 12, 31), datetime(1500, 1, 1)]
    table = pyarrow.table({"at": pyarrow.array(times, pyarrow.timestamp("us"))})
    options = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    pyarrow.parquet.write_table(table, "a.parquet", **options)
    assert items_of("a.parquet") == [{"at": at} for at in times]


@pytest.mark.parametrize("ids", [[101, 103, 105], [3, 1, 2]])
def test_a_pandas_index_is_a_column(ids):
    frame = pandas.DataFrame({"id": ids, "name": list("abc"), "note": "x"})
    frame.set_index("id").to_parquet("a.parquet", row_group_size=2)
    assert items_of("a.parquet") == frame.to_dict("records")
    assert [order.id for order in items_of("a.parquet", Order)] == ids


def test_aliases_dataclasses_and_nested_cells_are_read():
    class Row(BaseModel):
        number: int = Field(alias="Order No")
        zip_code: str = ""
        tags: list[str] = []

    @dataclass
    class Plain:
        tags: list[str]

    name = save("a.csv", 'order no,Zip Code,tags,other\n1,007,"[""x""]",y\n')
    assert items_of(name, Row, key="number") == [Row(**{"Order No": 1}, zip_code="007", tags=["x"])]
    assert items_of(name, Plain) == [Plain(["x"])]


def test_a_header_with_no_rows_is_a_loop_with_no_items():
    assert items_of(save("a.csv", "id,name,note\n"), Order, key="id") == []
    assert items_of(save("a.parquet", parquet(id=pyarrow.array([], "int8")))) == []


def test_a_row_that_does_not_fit_fails_alone_and_names_its_file_and_line():
    class Row(BaseModel):
        id: int
        day: date | None = None

    rows = ["id,day", '1,"\nx"', "x,", "2,a,b", "3", "id,day", "4,46053", ",2026-01-31", "5,"]
    run, items, failed = read(save("a.csv", "\n".join(rows)), Row, key="id")
    assert (run.error, items) == (None, [Row(id=5)])
    causes = [
        *("day has", "row.id", "it has 3 cells", "it has only 1 of the header's 2 cells. Complete"),
        *("it repeats", 'day has "46053", which is a number', "the cell for id is empty"),
    ]
    for message, line, cause in zip(failed, [2, *range(4, 10)], causes, strict=True):
        assert message.startswith(f"{Path.cwd()}/a.csv, line {line}: {cause}")
    _, items, failed = read(save("a.parquet", parquet(x=[1.0, float("inf")])))
    assert (items, "a.parquet, row 2: row.x is inf" in failed[0]) == ([{"x": 1.0}], True)


GOOD = parquet(id=[1], name=["a"], note=["b"])
BAD_FILES = [
    ("missing.csv", None, "There is no file at"),
    ("*.csv", None, "There is no file at"),
    ("a.csv", "", "it is empty"),
    ("a.csv", "\ufeff\n \n", "it is empty"),
    ("a.jsonl", "\n", "it is empty"),
    ("a.parquet", "", "it is empty"),
    ("a.txt", CSV, 'format="csv"'),
    ("a.csv", CSV[:-4], "line 3 is not CSV"),
    ("a.csv", CSV + "3,c", "line 5, has fewer cells"),
    ("a.jsonl", JSONL[:-5], "its last line, 2, is not JSON"),
    ("a.json", ARRAY[:-1], "after 2 rows"),
    ("a.json", ARRAY[:-9], "after 1 rows"),
    ("a.json", ARRAY + ARRAY, "more text follows"),
    ("a.json", '{\n  "id": 1\n}\n', "line 1 is not a JSON object"),
    ("a.csv.bz2", bz2.compress(CSV.encode())[:-9], "not a whole .bz2 file"),
    ("a.csv.bz2", CSV, "not a whole .bz2 file"),
    ("a.csv.zst", zstd.compress(CSV.encode() * 99_999)[:-9], "not a whole .zst file"),
    ("a.csv.zst", CSV, "not a whole .zst file"),
    ("a.csv.gz", gzip.compress(CSV.encode(), mtime=0)[:-9], "not a whole .gz file"),
    ("a.csv.gz", CSV, "not a whole .gz file"),
    ("a.parquet", GOOD[:-9], "cannot be read as Parquet"),
    ("a.parquet", GOOD[:4] + bytes(60) + GOOD[64:], "cannot be read as Parquet"),
    ("a.parquet", CSV, "cannot be read as Parquet"),
    ("a.csv", GOOD, "it is a Parquet file"),
    ("a.csv", gzip.compress(CSV.encode(), mtime=0), "Add .gz"),
    ("a.csv", b"PK\x03\x04", "a spreadsheet"),
    ("a.csv", "<!DOCTYPE html>\n<p>", "JSON or markup"),
    ("a.csv", JSONL, "JSON or markup"),
    ("a.jsonl", CSV, "line 1 is not a JSON object"),
    ("a.jsonl", "[1]", "line 1 is not a JSON object"),
    ("a.jsonl", '{"id":' + "[" * 100_000, "line 1 is not a JSON object"),
    (
        "a.csv",
        "id,note\n1,a",
        "no column for name, which Order requires. Its columns are: id, note",
    ),
    ("a.jsonl", '{"id":1}', "no column for name, which"),
    ("a.parquet", parquet(id=[1]), "no column for name, note"),
    ("a.csv", "ID,Id,name,note\n1,2,a,b", 'the columns "ID" and "Id" both fit the field id'),
    ("a.csv", "id,id,name,note\n1,2,a,b", "both fit the field id"),
    ("a.csv", "id;name\n1;a", 'delimiter=";"'),
    ("a.csv", "id\tname\n1\ta", 'delimiter="\\t"'),
    ("a.csv", CSV.encode("cp1252"), "encoding="),
    ("a.csv", CSV.encode("utf-16"), "encoding="),
    ("a.csv", "id,name,note".encode("utf-16-le"), "encoding="),
]


@pytest.mark.parametrize(("name", "content", "words"), BAD_FILES, ids=[b[2] for b in BAD_FILES])
@pytest.mark.slow
def test_a_bad_file_is_refused_before_any_item_starts(name, content, words):
    run, items, _ = read(name if content is None else save(name, content), Order)
    assert (items, words in run.error, name in run.error) == ([], True, True), run.error
    assert [entry.attempts for entry in run.trace if entry.node_id == "read"] == [1]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("Orders\na,b\n1,2", "skip_rows=1"),
        ("a;b\n1;2", 'delimiter=";"'),
        ("Orders\na;b\n1;2", 'delimiter=";"'),
        ("a,a\n1,2", "2 columns"),
    ],
)
def test_a_file_that_needs_an_option_says_so_without_a_model_too(content, words):
    assert words in read(save("a.csv", content))[0].error


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "a\n" + "x" * 2000),
        ("a.csv", 'a\n"' + "x\n" * 1000),
        ("a.jsonl", " " * 2000),
        ("a.json", '[{"a":"' + "x" * 10**6),
        ("a.parquet", parquet(a=["x" * 2000])),
    ],
)
def test_a_row_past_the_limit_is_refused(name, content, monkeypatch):
    for module in (lines, json_rows, sources):
        monkeypatch.setattr(module, "MAX_ROW_BYTES", 1000)
    assert "is over 0 MB" in read(save(name, content))[0].error


def test_a_cell_of_a_megabyte_is_read():
    assert items_of(save("a.csv", "a\n" + "x" * 10**6)) == [{"a": "x" * 10**6}]


def test_a_bad_last_file_or_a_repeated_key_stops_the_run_unpaid_and_is_read_again_once_fixed():
    service = Service()

    async def handle(row):
        return await service.work(row["id"])

    async def job():
        return (await wf.foreach(wf.read("in/*.csv"), handle, key="id")).results

    save("in/a.csv", "id\n" + "\n".join("abcdefghi"))
    save("in/b.csv", 'id\n"j')
    assert "b.csv cannot be read" in execute(job, store="run").error
    save("in/b.csv", "id\nb")
    error = execute(job, store="run").error
    assert "a.csv, line 3 and " in error
    assert ('b.csv, line 2 have the same key, "b"' in error, service.calls) == (True, [])
    save("in/b.csv", "id\nj")
    assert value_of(execute(job, store="run")) == service.calls == list("abcdefghij")


@pytest.mark.parametrize(
    ("arguments", "options", "words"),
    [
        (("a.csv",), {"delimiter": "::"}, "Give one character"),
        (("a.csv",), {"encoding": "klingon"}, "encoding is 'klingon'"),
        (("a.csv",), {"skip_rows": -1}, "Give a number of lines"),
        (("a.csv",), {"format": "xlsx"}, "Give one of csv, tsv"),
        (("a.csv",), {"date_format": "DD/MM/YYYY"}, "Give a strptime pattern"),
        (("a.csv",), {"decimal": ";"}, "decimal is ';'"),
        (("a.csv",), {"decimal": ",", "thousands": ","}, "the same character"),
        (("a.csv", int), {}, "its model has no fields"),
        ((["a.csv"],), {}, "Give a path or a URL"),
        (("nowhere://user:secret@a.csv",), {}, "nowhere://***@a.csv cannot be opened"),
        (("a.csv",), {"key": "other"}, "no item has other"),
    ],
)
def test_a_wrong_argument_is_named(arguments, options, words):
    save("a.csv", CSV)
    assert words in read(*arguments, **options)[0].error


def test_a_row_with_a_wrong_number_of_cells_is_listed_by_its_key(stored):
    async def work(row):
        return row

    async def job():
        done = await wf.foreach(wf.read("a.csv"), work, key="id", on_error="collect")
        return [name_of_frame(failure["frame_id"]) for failure in done.failures]

    save("a.csv", "id,name\nA-1,a\nA-2,b,c\nA-1\n,d\n")
    assert value_of(stored.run(job)) == ["work › A-2", "work › A-1", "work › item 3, with no key"]
