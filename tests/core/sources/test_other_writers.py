"""Generated tables, as pandas, pyarrow and DuckDB write them. We read what their own readers do."""

import math
import os
import random
from datetime import date, datetime, timedelta
from decimal import Decimal
from pathlib import Path

import duckdb
import pandas
import pyarrow
import pyarrow.csv
import pyarrow.dataset
import pytest
from pydantic import BaseModel

import wf_core as wf

SEEDS = range(math.ceil(6 * float(os.environ.get("WF_PROPERTY_SCALE", "1"))))
WORDS = [
    "Zoë",
    "a,b",
    "c;d",
    'say "hi"',
    "two\nlines",
    "tab\there",
    "=1+1",
    "007",
    "\\",
    "日本",
    "'",
]
PLACES = ["de", "a b", "x/y", "50%", "é=1", "[x]"]


class Row(BaseModel):
    id: int
    place: str
    year: int
    text: str | None = None
    count: int | None = None
    score: float | None = None
    price: Decimal | None = None
    paid: bool | None = None
    day: date | None = None
    at: datetime | None = None


SCHEMA = pyarrow.schema(
    {"id": "int64", "place": "string", "year": "int64", "text": "string", "count": "int64"}
    | {"score": "double", "price": pyarrow.decimal128(12, 2), "paid": "bool", "day": "date32"}
    | {"at": pyarrow.timestamp("us")}
)


def generated_rows(seed):
    rng = random.Random(seed)

    def row(number):
        optional = {
            "text": "x" + "".join(rng.choices(WORDS, k=rng.randint(0, 3))),
            "count": rng.randint(-(10**9), 10**9),
            "score": rng.randint(-(10**6), 10**6) / 8,
            "price": Decimal(rng.randint(-(10**9), 10**9)) / 100,
            "paid": rng.random() < 0.5,
            "day": date(1990, 1, 1) + timedelta(rng.randint(0, 20_000)),
            "at": datetime(1990, 1, 1) + timedelta(milliseconds=rng.randint(0, 10**12)),
        }
        given = {name: value for name, value in optional.items() if rng.random() < 0.8}
        return Row(id=number, place=rng.choice(PLACES), year=rng.choice([2025, 2026]), **given)

    return [row(number) for number in range(rng.randint(1, 40))]


def by_pandas(table, kind, partitions):
    frame, path = table.to_pandas(), f"t.{kind}"
    if kind == "parquet":
        indexed = frame if partitions else frame.set_index("id")
        indexed.to_parquet(path, partition_cols=partitions or None)
        back = pandas.read_parquet(path).reset_index()
    elif kind.startswith(("csv", "tsv")):
        sep = "\t" if kind == "tsv" else ","
        frame.to_csv(path, sep=sep)
        back = pandas.read_csv(path, sep=sep, dtype={"price": str})
    else:
        lines = kind != "json"
        frame.to_json(path, orient="records", lines=lines, date_format="iso")
        back = pandas.read_json(path, lines=lines, dtype=False)
    return path, back.astype(object).where(back.notna(), None).to_dict("records")


def by_pyarrow(table, kind, partitions):
    options = {"partitioning": partitions, "partitioning_flavor": "hive"} if partitions else {}
    sizes = {"max_rows_per_file": 7, "max_rows_per_group": 7}
    pyarrow.dataset.write_dataset(table, "t", format=kind, **options, **sizes)
    if kind == "csv":
        kind = pyarrow.dataset.CsvFileFormat(
            pyarrow.csv.ParseOptions(newlines_in_values=True),
            convert_options=pyarrow.csv.ConvertOptions(strings_can_be_null=True),
        )
    found = pyarrow.dataset.dataset("t", SCHEMA, kind, partitioning="hive")
    return "t", found.to_table().to_pylist()


def by_duckdb(table, kind, partitions):
    name, _, suffix = kind.partition(".")
    options = [f"FORMAT {name.removesuffix('l')}"]
    options += ["COMPRESSION gzip" if suffix == "gz" else "COMPRESSION zstd"] if suffix else []
    options += [f"PARTITION_BY ({', '.join(partitions)})"] if partitions else []
    options += ["ARRAY true"] if name == "json" else []
    path = "t" if partitions else f"t.{kind}"
    with duckdb.connect(config={"threads": 1}) as connection:
        connection.register("rows", table).sql(f"COPY rows TO '{path}' ({', '.join(options)})")
        files = "t/*/*/*" if partitions else path
        settings = ", quote='\"', escape='\"', delim=',', all_varchar=true" if name == "csv" else ""
        reader = f"read_{name.removesuffix('l')}('{files}', union_by_name=true{settings})"
        found = connection.sql(f"FROM {reader}")
        return path, [dict(zip(found.columns, row, strict=True)) for row in found.fetchall()]


PARTITIONS = ["place", "year"]
CASES = [
    *((by_pandas, kind, []) for kind in ("parquet", "csv", "tsv", "csv.bz2", "jsonl", "json")),
    (by_pandas, "parquet", PARTITIONS),
    *((by_pyarrow, kind, p) for kind in ("parquet", "csv") for p in ([], PARTITIONS)),
    *(
        (by_duckdb, kind, partitions)
        for kind in ("parquet", "csv", "csv.gz", "jsonl", "jsonl.zst", "json")
        for partitions in ([], PARTITIONS)
    ),
]


@pytest.mark.parametrize(("write", "kind", "partitions"), CASES)
def test_we_read_the_rows_that_the_writers_own_reader_does(write, kind, partitions, monkeypatch):
    top = Path.cwd()
    for seed in SEEDS:
        (top / str(seed)).mkdir()
        monkeypatch.chdir(top / str(seed))
        rows = generated_rows(seed)
        table = pyarrow.Table.from_pylist([row.model_dump() for row in rows], SCHEMA)
        path, theirs = write(table, kind, partitions)

        ours = sorted(wf.read(path, Row), key=lambda row: row.id)

        assert ours == sorted((Row(**row) for row in theirs), key=lambda row: row.id), seed
        assert ours == rows, seed
