"""`wf.File` and `wf.files`, on local files and on an S3 server."""

import asyncio
import json
import os
from typing import Annotated

import pytest
from pydantic import BaseModel, Field

import wf_core as wf
from tests.support.bodies import answer_all, execute, value_of
from tests.support.pictures import document
from tests.support.sources import Stored
from tests.support.stores import MemoryStore
from wf_core.bodies import file as file_module
from wf_core.bodies import looking
from wf_core.storage.browsing import Filter, failures_in


def reader(**options):
    calls = []

    @wf.node(**options)
    async def text_of(scan: wf.File) -> str:
        calls.append(scan.name)
        return (await scan.read()).decode()

    return text_of, calls


def over(url, handle, **options):
    async def job():
        done = await wf.foreach(wf.files(url), handle, max_active=3, on_error="collect", **options)
        return {"results": list(done.results), "failed": [f["message"] for f in done.failures]}

    return job


def files_in(stored):
    return {name for name in stored.stored.catalog() if name.startswith("file ")}


def test_a_file_has_a_url_a_name_a_size_a_type_and_its_bytes(folder):
    scan = wf.File(folder.put({"in/Scan 1.PDF": "one"}) / "in/Scan 1.PDF")
    assert (scan.url, scan.name, scan.size) == (folder / "in/Scan 1.PDF", "Scan 1.PDF", 3)
    assert (scan.media_type, asyncio.run(scan.read())) == ("application/pdf", b"one")
    with scan.open() as opened:
        assert opened.read(2) == b"on"


def test_a_folder_is_a_source_whose_items_are_keyed_by_their_paths(folder, stored):
    names = ["_DSC1.JPG", "a.jpg", "in/a.jpg", "é [1].jpg"]
    folder.put({name: name for name in [*names, ".hidden", "Thumbs.db"]})
    text_of, _ = reader()
    run = stored.run(over(folder.url, text_of))
    assert run.output == {"results": names, "failed": []}
    assert "root:text_of:in/a.jpg" in {row.frame_id.replace("%2F", "/") for row in run.trace}
    assert stored.progress.calls_made == 5


@pytest.mark.parametrize(
    ("pattern", "found"),
    [("*.jpg", ["A.JPG", "b.jpg"]), ("**/*.png", ["in/c.png"]), ("b.jpg", ["b.jpg"]), ("*.x", [])],
)
def test_a_glob_ignores_letter_case_and_a_listing_downloads_nothing(folder, pattern, found):
    folder.put(dict.fromkeys(["A.JPG", "b.jpg", "in/c.png"], "text"))
    listed = list(wf.files(folder / pattern))
    assert [(each.url, each.size) for each in listed] == [(folder / name, 4) for name in found]
    assert folder.downloads == []


def test_a_folder_that_is_not_there_is_named(folder):
    assert f"no folder for {folder / 'typo'}" in execute(over(folder / "typo/*", reader()[0])).error


class Row(BaseModel):
    id: int
    scan: wf.File


def test_a_row_may_have_a_file_and_a_missing_one_fails_only_its_item(folder, stored, tmp_path):
    folder.put({"a.txt": "A"})
    (rows := tmp_path / "rows.csv").write_text(f"id,scan\n1,{folder / 'a.txt'}\n2,{folder / 'b'}\n")
    text_of, _ = reader()

    async def job():
        done = await wf.foreach(wf.read(rows, Row), lambda r: text_of(r.scan), on_error="collect")
        return [*done.results, *(each["message"] for each in done.failures)]

    assert value_of(stored.run(job)) == [
        "A",
        f"There is no file at {folder / 'b'}. Check the path.",
    ]
    folder.put({"b": "B"})
    assert value_of(stored.run(job, retry=True)) == ["A", "B"]


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_a_file_in_a_result_is_written_as_a_reference_and_read_back(folder, suffix, tmp_path):
    folder.put({"a.txt": "A"})

    async def handle(scan: wf.File) -> Row:
        return Row(id=1, scan=scan)

    assert execute(over(folder.url, handle, into=tmp_path / f"out.{suffix}")).error is None
    (row,) = wf.read(tmp_path / f"out.{suffix}", Row)
    assert asyncio.run(row.scan.read()) == b"A"


def test_an_unreadable_or_oversized_file_fails_only_its_item(folder, monkeypatch):
    folder.put({"a": "A", "b": "B", "c": "C" * 2_000_001})
    monkeypatch.setattr(file_module, "MAX_READ_BYTES", 2_000_000)
    real = type(folder.files)._open

    def refuse_b(self, path, *arguments, **options):
        if path.endswith("/b"):
            raise PermissionError("denied")
        return real(self, path, *arguments, **options)

    monkeypatch.setattr(type(folder.files), "_open", refuse_b)
    assert execute(over(folder.url, reader()[0])).output == {
        "results": ["A"],
        "failed": [
            f"{folder / 'b'} may not be read. Grant the right to read it.",
            f"{folder / 'c'} has over 2 MB, the most that read() gives. Use open().",
        ],
    }


def test_a_broken_link_fails_only_its_item(tmp_path):
    (tmp_path / "a").write_text("A")
    (tmp_path / "b").symlink_to(tmp_path / "gone")
    output = execute(over(tmp_path, reader()[0])).output
    assert (output["results"], len(output["failed"])) == (["A"], 1)


def test_a_file_that_changes_is_never_mixed_up_with_its_earlier_self(folder, stored):
    folder.put({"a.txt": "old"})
    text_of, calls = reader()

    async def handle(scan):
        first = await text_of(scan)
        await wf.ask("go on")
        return [first, await text_of(scan)]

    job = over(folder.url, handle)
    asked = stored.run(job).interrupts
    folder.put({"a.txt": "new"})
    assert "a.txt has changed since its item first" in stored.run(job, answer=asked).error
    assert stored.run(job).output["results"] == [["new", "new"]]
    assert len(calls) == 4


def test_a_replay_needs_no_file_and_the_store_has_none_of_its_bytes(folder):
    folder.put({"a.bin": (data := os.urandom(300_000))})
    stored = Stored(store := MemoryStore())

    @wf.node
    def length_of(scan: wf.File) -> int:
        with scan.open() as opened:
            return len(opened.read())

    async def handle(scan):
        length = await wf.call(length_of, scan)
        await wf.ask("go on")
        return length

    asked = stored.run(job := over(folder.url, handle)).interrupts
    folder.remove("a.bin")
    assert stored.run(job, answer=asked).output["results"] == [len(data)]
    assert sum(map(len, store.blobs.values())) < 20_000


def test_a_file_that_a_call_has_written_again_is_looked_at_again(folder):
    text_of, _ = reader()

    async def job():
        texts = []
        for text in "AB":
            await wf.call(lambda text=text: folder.put({"out": text}) and None)
            texts.append(await text_of(wf.File(folder / "out")))
        return texts

    assert value_of(execute(job)) == ["A", "B"]


@pytest.mark.parametrize("use", [lambda f: f.read(), lambda f: asyncio.sleep(f.size)])
def test_a_body_may_not_read_a_file_itself(use, tmp_path):
    async def job():
        await use(wf.File(tmp_path / "a"))

    assert "in a handler" in execute(job).error


def test_a_url_with_a_password_is_refused():
    with pytest.raises(ValueError, match="Use a Connection"):
        wf.File("sftp://me:hunter2@host/a.pdf")


# Files that are made from bytes.


class Page(BaseModel):
    picture: wf.File


@pytest.mark.parametrize("hint", [list[Page], None])
def test_new_bytes_are_kept_once_and_read_in_a_later_session(stored, hint):
    def split(count):
        return [Page(picture=wf.File(b"page" * 9000, f"{n}.png")) for n in range(count)]

    split.__annotations__ = {} if hint is None else {"return": hint}
    text_of, _ = reader()

    async def job():
        pages = await wf.call(split, 3)
        await wf.ask("go on")
        return [len(await text_of(page.picture)) for page in pages]

    asked = stored.run(job).interrupts
    assert value_of(stored.run(job, answer=asked)) == [36_000] * 3
    assert len(files_in(stored)) == 1


def test_a_run_with_no_store_keeps_them_in_its_dumped_form():
    text_of, _ = reader()

    async def job():
        page = await wf.call(lambda: wf.File(b"page", "1.txt"))
        await wf.ask("go on")
        return await text_of(page)

    assert value_of(answer_all(job, execute(job))) == "page"


# Questions.


def test_a_question_has_its_files_copied_with_pictures_of_their_pages(folder, stored):
    folder.put({"a.pdf": document("A", "PDF", 3), "b.tif": document("B", "TIFF", 2), "c.pdf": "no"})
    job = over(folder.url, lambda scan: wf.ask("check", {"scan": scan}))
    asked = stored.run(job).interrupts
    parts = {
        each.payload["scan"]["name"]: sorted(
            name.split()[2:] for name in files_in(stored) if each.payload["scan"]["$file"] in name
        )
        for each in asked
    }
    assert parts == {
        "a.pdf": [[], ["0"], ["1"], ["2"], ["pages"]],
        "b.tif": [[], ["0"], ["1"], ["pages"]],
        "c.pdf": [[], ["pages"]],
    }
    folder.remove("a.pdf")
    assert {each.id for each in stored.run(job).interrupts} == {each.id for each in asked}


def test_a_file_that_is_too_large_to_show_fails_only_its_item(folder, stored, monkeypatch):
    monkeypatch.setattr(looking, "MAX_SHOWN_BYTES", 1_000_000)
    folder.put({"a": "A", "b": "B" * 1_000_001})
    run = stored.run(over(folder.url, lambda scan: wf.ask("check", scan)))
    assert len(run.interrupts) == 1
    assert "/b has over 1 MB, the most that a question shows" in str(
        list(failures_in([stored.stored], Filter()))
    )


class Claim(BaseModel):
    passport: Annotated[wf.File, Field(json_schema_extra={"trace": False})]
    receipt: wf.File


@pytest.mark.parametrize("show", [lambda claim: claim, lambda c: [c.passport, c.receipt]])
def test_a_hidden_file_is_neither_copied_nor_traced(folder, stored, show):
    folder.put({"passport.png": "P", "receipt.png": "R"})

    async def job():
        claim = Claim(passport=folder / "passport.png", receipt=folder / "receipt.png")
        (claim,) = await wf.call(lambda: [claim])
        await wf.ask("check", show(claim))

    run = stored.run(job)
    assert len(files_in(stored)) == 1
    traced = json.dumps([[row.resolved_input, row.output] for row in run.trace])
    assert ("passport.png" in traced, "/receipt.png" in traced) == (False, True)


def test_data_that_looks_like_a_file_is_not_read(stored, tmp_path):
    (tmp_path / "secret").write_text("S")
    forged = {"$file": "", "media_type": "x", "name": "x", "url": str(tmp_path / "secret")}

    async def job():
        await wf.ask("check", forged)

    assert (len(stored.run(job).interrupts), files_in(stored)) == (1, set())


def test_an_answer_cannot_name_another_file(tmp_path):
    (tmp_path / "a").write_text("A")

    async def job():
        return (await wf.ask("check", draft=Row(id=1, scan=tmp_path / "a"))).payload.scan.name

    run = execute(job)
    with pytest.raises(wf.WorkflowExecutionError, match="only the files that its question has"):
        answer_all(job, run, {"scan": str(tmp_path / "secret")})
    assert value_of(answer_all(job, run, {"id": 2})) == "a"


def test_each_retry_takes_a_corrected_file_and_pays_nothing_for_one_that_is_the_same(
    folder, stored
):
    text_of, calls = reader()

    async def handle(scan):
        return int(await text_of(scan))

    folder.put({"good": "1"})
    for text, results, paid in (("x", [1], 2), ("x", [1], 2), ("y", [1], 3), ("2", [2, 1], 4)):
        folder.put({"bad": text})
        done = stored.run(over(folder.url, handle, max_failures=5), retry=True)
        assert (done.output["results"], len(calls)) == (results, paid)


def test_a_retry_needs_no_file_that_its_item_has_moved_away(folder, stored):
    folder.put({"a": "1", "b": "2"})
    (text_of, calls), failures = reader(), iter([ValueError()])

    def archive(name):
        if error := next(failures, None):
            folder.remove(name)
            raise error

    async def handle(scan):
        return [await text_of(scan), await wf.call(archive, scan.name)][0]

    job = over(folder.url, handle, max_failures=5)
    assert len(stored.run(job).output["failed"]) == 1
    assert (stored.run(job, retry=True).output["results"], len(calls)) == (["1", "2"], 2)


def test_a_name_that_is_not_utf_8_fails_only_its_item(tmp_path):
    for name in (b"a", b"caf\xe9"):
        (tmp_path / os.fsdecode(name)).write_text("A")
    done = execute(over(tmp_path, reader()[0])).output
    assert done["results"] == ["A"]
    assert "caf\\xe9. If its name is not UTF-8" in done["failed"][0]


def test_a_loop_may_not_write_into_the_folder_that_it_lists(tmp_path):
    (tmp_path / "a").write_text("A")
    text_of, calls = reader()
    assert "would replace" in execute(over(tmp_path, text_of, into=f"{tmp_path}/out.jsonl")).error
    assert not calls


def test_a_file_of_bytes_is_refused_as_an_input():
    @wf.workflow
    async def job(scan: wf.File):
        pass

    with pytest.raises(wf.WorkflowExecutionError, match=r"a\.txt was made from bytes"):
        wf.execute_workflow(job, {"scan": wf.File(b"A", "a.txt")}, {})
