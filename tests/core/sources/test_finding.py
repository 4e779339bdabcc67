"""Which files a folder or a glob stands for, and the columns that their folders give."""

import os
from datetime import date
from pathlib import Path

import fsspec
import pytest
from pydantic import BaseModel, ConfigDict

import wf_core as wf
from tests.support.bodies import Service, execute
from tests.support.files import items_of, parquet, read, save


@pytest.fixture(params=["local", "memory"])
def root(request, tmp_path):
    return str(tmp_path) if request.param == "local" else f"memory://{tmp_path.name}"


def put(root, files):
    for name, text in files.items():
        store, path = fsspec.url_to_fs(root)
        store.makedirs(f"{path}/{name}".rpartition("/")[0], exist_ok=True)
        store.pipe_file(f"{path}/{name}", text.encode())


def numbers_in(url):
    return "".join(row["n"] for row in wf.read(url))


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("in", "1234"),
        ("in/", "1234"),
        ("in/*.csv", "12"),
        ("in/*", "1234"),
        ("in/**", "1234"),
        ("in/**/*.csv", "1234"),
        ("in/c*", "34"),
        ("i?/*/d.csv", "3"),
        ("in/_temporary", "8"),
        ("*/_temporary/*/*.csv", "8"),
    ],
)
def test_files_come_in_name_order_from_all_subfolders_but_the_hidden(root, url, expected):
    shown = {"b.csv": 2, "a.csv": 1, "c/d.csv": 3, "c/e/f.csv": 4}
    hidden = {"_g.csv": 6, ".h.csv": 7, "_temporary/0/a.csv": 8, "c/.ipynb_checkpoints/d.csv": 9}
    put(root, {f"in/{name}": f"n\n{n}" for name, n in (shown | hidden).items()})
    put(root, {"in/c_$folder$": "marker"})
    assert numbers_in(f"{root}/{url}") == expected


@pytest.mark.parametrize("url", ["a [1]/b*.csv", "a [1]", "a [1]/?*.csv", "a [1]/**/*.csv"])
def test_a_path_that_exists_is_no_glob(root, url):
    put(root, {"a [1]/b*.csv": "n\n1", "a 1/b.csv": "n\n2"})
    assert numbers_in(f"{root}/{url}") == "1"


def test_a_local_name_may_have_any_characters_and_so_may_the_working_directory(monkeypatch):
    monkeypatch.chdir(Path(save("x=[1]/t/a::b #?.csv", "n\n1")).parent.parent)
    for url in ("t/a::b #?.csv", "t/*.csv", "t", "../x=[1]/t/"):
        assert items_of(url) == [{"n": "1"}]


def test_links_are_followed_and_give_each_file_once():
    save("in/a/1.csv", "n\n1")
    save("elsewhere/2.csv", "n\n2")
    for name, target in {"b": "../elsewhere", "latest": "a", "a/up": ".."}.items():
        Path("in", name).symlink_to(target)
    assert [numbers_in(url) for url in ("in", "in/*/*.csv", "in/b")] == ["12", "12", "2"]


@pytest.mark.parametrize("url", ["in", "in/*/*.csv", "in/b"])
def test_a_folder_that_may_not_be_listed_is_not_taken_for_an_empty_one(url, monkeypatch):
    save("in/a/1.csv", "n\n1")
    save("in/b/2.csv", "n\n2")
    monkeypatch.setattr(os, "access", lambda path, _: not path.endswith("/b"))
    assert "in/b may not be listed" in read(url)[0].error


def test_a_glob_takes_the_folders_that_loops_have_written():
    async def job():
        for day in (1, 2):
            await wf.foreach([day], Service().work, into=f"daily/{day}.jsonl", name=f"day{day}")

    execute(job)
    assert items_of("daily/*.jsonl") == items_of("daily") == [{"value": 1}, {"value": 2}]


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet", "csv.gz"])
def test_an_empty_part_is_skipped_with_a_warning(suffix, caplog):
    save("in/b.csv", "n\n1")
    save(f"in/a.{suffix}", "")
    assert items_of("in") == [{"n": "1"}]
    assert f"in/a.{suffix}" in caplog.text


def test_a_folder_of_empty_parts_has_no_rows_only_if_its_writer_has_finished():
    save("in/part-0.json", "")
    assert "it is empty" in read("in")[0].error
    save("in/_SUCCESS", "")
    assert items_of("in") == []


def test_a_table_that_keeps_its_deleted_rows_is_refused():
    save("lake/t/part-0.parquet", parquet(n=[1]))
    save("lake/t/_delta_log/0.json", "{}")
    assert "holds a Delta Lake table" in read("lake")[0].error


class Order(BaseModel):
    model_config = ConfigDict(extra="forbid")

    n: int
    country: str | None = "nowhere"
    day: date


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.csv", "n\n1"), ("a.json", '{"n": 1}'), ("a.parquet", parquet(n=[1]))],
)
@pytest.mark.parametrize("url", ["t", "t/*", "t/**/a.*", "t/Country=a%2Fb/", "{}"])
def test_a_partitions_folder_fills_its_field(url, name, content):
    path = save(f"t/Country=a%2Fb/other=1/day=2026-03-04/{name}", content)
    assert items_of(url.format(path), Order) == [Order(n=1, country="a/b", day="2026-03-04")]


def test_a_null_partition_is_a_null_and_a_files_own_column_goes_first():
    save("t/country=__HIVE_DEFAULT_PARTITION__/day=2026-03-04/a.csv", "n,Day\n1,2020-01-01")
    assert items_of("t", Order) == [Order(n=1, country=None, day="2020-01-01")]


def test_without_a_model_only_the_subfolders_of_a_folder_give_columns():
    """A row would otherwise differ each day, and miss the cache."""
    save("day=1/_zip=007/a.csv", "n\n1")
    assert items_of("day=1") == [{"n": "1", "_zip": "007"}]
    assert items_of("day=1/*/*.csv") == items_of("day=1/_zip=007") == [{"n": "1"}]
