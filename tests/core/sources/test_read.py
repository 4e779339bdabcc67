"""`wf.read`, on files as people and programs save them."""

import gzip
from dataclasses import dataclass
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path

import duckdb
import fsspec
import pandas
import pyarrow
import pyarrow.csv
import pyarrow.parquet
import pytest
from pydantic import BaseModel, Field

import wf_core as wf
from tests.support.bodies import Service, execute, value_of
from wf_core.bodies import sources
from wf_core.data import lines


class Order(BaseModel):
    id: int
    name: str
    note: str | None
    size: int = 1


ORDERS = [Order(id=1, name="Zoë, Ltd", note=None, size=2), Order(id=2, name="007", note="a\nb")]
CSV = 'id,name,note,size\n1,"Zoë, Ltd",,2\n2,007,"a\nb",\n'
JSONL = '{"id":1,"name":"Zoë, Ltd","size":2}\n{"id":2,"name":"007","note":"a\\nb","size":null}\n'


def save(name, content):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def parquet(**columns):
    file = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.table(columns), file)
    return bytes(file.getvalue())


def read(*arguments, key=None, **options):
    """Gives the run, the items that a loop got, and its failures' messages."""
    items, failed = [], []

    async def keep(item):
        items.append(item)

    async def job():
        rows = wf.read(*arguments, **options)
        done = await wf.foreach(rows, keep, key=key, on_error="collect", max_failures=9)
        failed.extend(failure["message"] for failure in done.failures)

    return execute(job), items, failed


def items_of(*arguments, **options):
    run, items, failed = read(*arguments, **options)
    assert (run.error, failed) == (None, [])
    return items


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.csv", CSV, {}),
        ("a.CSV", "\ufeff" + CSV.replace(",2\n", ",2\r\n").replace("size\n", "size\r\n"), {}),
        ("a.csv", CSV.replace("id,name", " ID , Name").rstrip(), {}),
        ("a.csv", "\n" + CSV.replace(",2\n", ",2,\n\n,,,\n  \n") + "\n", {}),
        ("a.csv", 'id;name;note;size\n1;Zoë, Ltd;;2\n2;007;"a\nb";\n', {"delimiter": ";"}),
        ("a.csv", CSV.encode("cp1252"), {"encoding": "cp1252"}),
        ("a.csv", CSV.encode("utf-16"), {"encoding": "utf-16"}),
        ("a.csv", 'A "title\n\n' + CSV, {"skip_rows": 2}),
        ("a.csv", 'id, name, note, size\n1, "Zoë, Ltd", , 2\n2, 007, "a\nb", \n', {}),
        ("a.csv.gz", gzip.compress(CSV.encode(), mtime=0), {}),
        ("a.jsonl", JSONL, {}),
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


def test_a_glob_or_a_folder_gives_its_files_in_name_order_and_skips_hidden_ones():
    for name, text in {"b.csv": "n\n3", "a.csv": "n\n1\n2", "_c.csv": "", ".d.csv": ""}.items():
        save(f"in/{name}", text)
        fsspec.filesystem("memory").pipe_file(f"/{Path.cwd().name}/{name}", text.encode())
    for url in ("in/*.csv", "in", f"file://{Path.cwd()}/in/", f"memory://{Path.cwd().name}/*"):
        assert [row["n"] for row in items_of(url)] == ["1", "2", "3"]
    assert items_of(save("a [1].csv", "n\n1")) == [{"n": "1"}]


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

    rows = ["id,day", '1,"\n"', "x,", "2,a,b", "3", "id,day", "4,20260131", ",2026-01-31", "5,"]
    run, items, failed = read(save("a.csv", "\n".join(rows)), Row, key="id")
    assert (run.error, items) == (None, [Row(id=5)])
    causes = ["row.day", "row.id", "it has 3 cells", "it has 1", "it repeats", "day is a", "row.id"]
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
    ("a.txt", CSV, "its suffix is not"),
    ("a.csv", CSV[:-4], "line 3 is not CSV"),
    ("a.csv", CSV + "3,c", "line 5, has fewer cells"),
    ("a.jsonl", JSONL[:-5], "line 2 is not JSON"),
    ("a.csv.gz", gzip.compress(CSV.encode(), mtime=0)[:-9], "not a whole gzip file"),
    ("a.csv.gz", CSV, "not a whole gzip file"),
    ("a.parquet", GOOD[:-9], "cannot be read as Parquet"),
    ("a.parquet", GOOD[:4] + bytes(60) + GOOD[64:], "cannot be read as Parquet"),
    ("a.parquet", CSV, "cannot be read as Parquet"),
    ("a.csv", GOOD, "it is a Parquet file"),
    ("a.csv", gzip.compress(CSV.encode(), mtime=0), "Add .gz"),
    ("a.csv", b"PK\x03\x04", "a spreadsheet"),
    ("a.csv", "<!DOCTYPE html>\n<p>", "JSON or markup"),
    ("a.csv", JSONL, "JSON or markup"),
    ("a.jsonl", CSV, "line 1 is not JSON"),
    ("a.jsonl", "[1]", "line 1 is a list"),
    ("a.jsonl", '{"id":' + "[" * 100_000, "line 1 is not JSON"),
    (
        "a.csv",
        "id,note\n1,a",
        "no column for name, which Order requires. Its columns are: id, note",
    ),
    ("a.jsonl", '{"id":1}', "no column for name, which"),
    ("a.parquet", parquet(id=[1]), "no column for name, note"),
    ("a.csv", "ID,Id,name,note\n1,2,a,b", 'the columns "ID" and "Id" both fit the field id'),
    ("a.csv", "id,id,name,note\n1,2,a,b", "both fit the field id"),
    ("a.csv", "id;name;note\n1;a;b", 'delimiter=";"'),
    ("a.csv", '"id";"name";"note"\n1;a;b', 'delimiter=";"'),
    ("a.csv", "id\tname\tnote\n1\ta\tb", 'delimiter="\\t"'),
    ("a.csv", CSV.encode("cp1252"), "encoding="),
    ("a.csv", CSV.encode("utf-16"), "encoding="),
    ("a.csv", "id,name,note".encode("utf-16-le"), "encoding="),
    ("a.csv", "Orders,,,\n\n" + CSV, "skip_rows=2"),
]


@pytest.mark.parametrize(("name", "content", "words"), BAD_FILES, ids=[b[2] for b in BAD_FILES])
def test_a_bad_file_is_refused_before_any_item_starts(name, content, words):
    run, items, _ = read(name if content is None else save(name, content), Order)
    assert (items, words in run.error, name in run.error) == ([], True, True), run.error
    assert [entry.attempts for entry in run.trace if entry.node_id == "read"] == [1]


@pytest.mark.parametrize(
    ("content", "words"),
    [("Orders\na,b\n1,2", "skip_rows=1"), ("a;b\n1;2", "delimiter="), ("a,a\n1,2", "2 columns")],
)
def test_a_file_that_needs_an_option_says_so_without_a_model_too(content, words):
    assert words in read(save("a.csv", content))[0].error


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "a\n" + "x" * 2000),
        ("a.csv", 'a\n"' + "x\n" * 1000),
        ("a.jsonl", " " * 2000),
        ("a.parquet", parquet(a=["x" * 2000])),
    ],
)
def test_a_row_past_the_limit_is_refused(name, content, monkeypatch):
    for module in (lines, sources):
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
    save("in/b.csv", "")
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
        (("a.csv", int), {}, "its model has no fields"),
        ((["a.csv"],), {}, "Give a path or a URL"),
        (("nowhere://user:secret@a.csv",), {}, "nowhere://user:***@a.csv cannot be opened"),
        (("a.csv",), {"key": "other"}, "no item has other"),
    ],
)
def test_a_wrong_argument_is_named(arguments, options, words):
    save("a.csv", CSV)
    assert words in read(*arguments, **options)[0].error
