"""The cache knows a file by its content."""

import asyncio
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from pydantic import BaseModel, TypeAdapter

import wf_core as wf
from tests.core.files.test_items import over, reader
from tests.support.bodies import answer_all, execute
from tests.support.documents import call, document
from tests.support.paying import DAY, results_of


def test_the_next_night_reads_only_the_files_that_have_changed(folder, database):
    text_of, calls = reader(cache=DAY)
    folder.put({"1/a": "A", "1/b": "B", "1/c": "C", "2/a": "A", "2/b": "b", "2/d": "C"})
    execute(over(folder / "1", text_of), database=database)
    del calls[:], folder.downloads[:]
    assert execute(over(folder / "2", text_of), database=database).output["results"] == [*"AbC"]
    assert sorted(calls) == ["b", "d"]
    assert set(folder.downloads) <= {"2/b", "2/d"}


def test_a_handler_that_reads_the_url_is_cached_by_that_too(folder, database):
    folder.put({"acme/a": "A", "bolt/a": "A"})
    calls = []

    @wf.node(cache=DAY)
    async def customer_of(scan: wf.File) -> str:
        calls.append(1)
        await asyncio.sleep(0.05)
        return scan.url.split("/")[-2]

    for _ in range(2):
        run = execute(over(folder.url, customer_of), database=database)
        assert (run.output["results"], len(calls)) == (["acme", "bolt"], 2)


class Split(BaseModel):
    source: wf.File
    page: wf.File


def test_a_hit_has_its_new_files_and_names_the_file_that_it_was_given(folder, database):
    folder.put({"1/a": "A", "2/a": "A"})
    (text_of, _), calls = reader(), []

    @wf.node(cache=DAY)
    async def split(scan: wf.File) -> Split:
        calls.append(1)
        return Split(source=scan, page=wf.File(await scan.read() * 2, "page.txt"))

    async def handle(scan):
        parts = await split(scan)
        return [parts.source.url, await text_of(parts.page)]

    for night in "12":
        run = execute(over(folder / night, handle), database=database)
        assert (run.output["results"], len(calls)) == ([[folder / f"{night}/a", "AA"]], 1)


def test_a_cached_answer_holds_for_the_same_content_and_copies_nothing(folder, database):
    folder.put({"1/a": "A", "2/a": "A", "3/a": "other"})

    async def handle(scan):
        return (await wf.ask("check", scan, cache=DAY)).outcome

    job = over(folder / "1", handle)
    answer_all(job, execute(job, database=database), database=database)
    folder.downloads.clear()
    assert execute(over(folder / "2", handle), database=database).output["results"] == ["submitted"]
    assert folder.downloads == []
    assert execute(over(folder / "3", handle), database=database).status == "interrupted"


# A `Path`.


def with_path(work, **options):
    calls = []

    @wf.node(cache=DAY, **options)
    async def use(paths: list[Path]) -> list[str] if options else str:
        calls.append(1)
        return [work(path) for path in paths] if options else work(*paths)

    return use, calls


@pytest.mark.parametrize("batch", [None, 5])
def test_a_path_counts_with_its_content(tmp_path, database, batch):
    use, calls = with_path(Path.read_text, **({"batch": batch} if batch else {}))
    file = tmp_path / "a"
    for text, count in (("A", 1), ("A", 1), ("B", 2), ("A", 2)):
        file.write_text(text)
        assert (results_of(use, [file if batch else [file]], database), len(calls)) == (
            [text],
            count,
        )


def test_a_file_that_comes_later_is_noticed(tmp_path, database):
    use, _ = with_path(lambda path: str(path.exists()))
    assert results_of(use, [[tmp_path / "a"]], database) == ["False"]
    (tmp_path / "a").touch()
    assert results_of(use, [[tmp_path / "a"]], database) == ["True"]


def append(path):
    with path.open("a") as file:
        file.write("x")


def by_program(path):
    subprocess.run([sys.executable, "-c", f"open({str(path)!r}, 'a').write('x')"], check=True)


def unnoticed(path):
    (thread := threading.Thread(target=append, args=[path])).start()
    thread.join()


@pytest.mark.parametrize(
    ("write", "exists"), [(append, False), (append, True), (by_program, False)]
)
def test_a_file_that_the_call_writes_does_not_count_but_its_input_does(
    tmp_path, database, write, exists
):
    source, target = tmp_path / "in", tmp_path / "out"
    use, calls = with_path(lambda source, target: write(target) or source.read_text())
    source.write_text("A")
    if exists:
        target.touch()
    for _ in range(3):
        assert results_of(use, [[source, target]], database) == ["A"]
        append(target)
    assert len(calls) == 1
    source.write_text("B")
    assert results_of(use, [[source, target]], database) == ["B"]


def test_a_change_by_somebody_else_during_the_call_leaves_no_old_result(tmp_path, database):
    file, changes = tmp_path / "a", iter([unnoticed, unnoticed])

    def read(path):
        text = path.read_text()
        next(changes, os.fspath)(path)
        return text

    use, _ = with_path(read)
    for text in ("A", "Ax", "B", "C", "A"):
        file.write_text(text)
        assert results_of(use, [[file]], database) == [text]


@pytest.mark.parametrize(
    "consume",
    [Path.unlink, append, by_program, lambda path: path.rename(path.with_name("done"))],
)
def test_a_file_that_the_call_reads_and_then_changes_counts_as_it_was(tmp_path, database, consume):
    use, calls = with_path(lambda path: [path.read_text(), consume(path)][0])
    for text in "ABCA":
        (tmp_path / "a").write_text(text)
        assert results_of(use, [[tmp_path / "a"]], database) == [text]
    assert len(calls) == 3


@pytest.mark.parametrize("kind", [Path, wf.File])
def test_a_file_that_a_handler_carries_counts_with_its_content(tmp_path, database, kind):
    file, calls = kind(tmp_path / "a"), []

    @wf.node(cache=DAY)
    def read(_: int) -> str:
        calls.append(1)
        with file.open() as opened:
            return os.fsdecode(opened.read())

    for text in "ABA":
        (tmp_path / "a").write_text(text)
        assert results_of(lambda n: wf.call(read, n), [1], database) == [text]
    assert len(calls) == 2


def test_a_result_that_names_a_file_stands_while_that_holds_the_same(tmp_path, database):
    url, calls = str(tmp_path / "report"), []

    @wf.node(cache=DAY)
    async def render(text: str) -> wf.File:
        calls.append(Path(url).write_text(text))
        return wf.File(url)

    for text in "ABAA":
        results_of(render, [text], database)
        assert Path(url).read_text() == text
    assert len(calls) == 3


def test_a_handler_that_dumps_a_file_has_read_its_url(folder, database):
    folder.put({"x/a": "A", "y/a": "A"})

    @wf.node(cache=DAY)
    async def dump(scan: wf.File) -> str:
        return TypeAdapter(wf.File).dump_json(scan).decode()

    for name in ("x/a", "y/a"):
        assert name in results_of(dump, [wf.File(folder / name)], database)[0]


def test_an_undone_call_with_a_path_leaves_the_cache_also_after_a_replay(tmp_path, database):
    (file := tmp_path / "a").write_text("A")
    book, calls = with_path(Path.read_text)

    @wf.node(undoes=book)
    async def cancel(booking: str) -> None:
        pass

    async def job():
        booking = await book([file])
        await wf.ask("go on")
        await cancel(booking)

    assert answer_all(job, execute(job, database=database), database=database).error is None
    results_of(book, [[file]], database)
    assert len(calls) == 2


@pytest.mark.parametrize("hint", [Path, wf.File])
def test_a_document_s_cached_step_knows_the_content_too(tmp_path, database, hint, runtime):
    @wf.node(cache=DAY)
    def work(value: hint) -> dict[str, str]:
        with value.open() as opened:
            return {"value": os.fsdecode(opened.read())}

    for text in "AB":
        (tmp_path / "a").write_text(text)
        given = {"value": str(tmp_path / "a")}
        steps = document(call("work", to="state.seen", read="input.value"))
        assert runtime.execute(steps, given, [work], database=database).output["seen"] == [text]
