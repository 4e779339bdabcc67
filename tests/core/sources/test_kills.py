"""A run is killed at every kind of write. Its folder then holds each successful item once.

A story is run once. Around each write, a copy is taken of what a kill there would leave. The story
is then finished from those copies.
"""

import os
import random
import re
import shutil
import threading
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest

import wf_core as wf
from tests.support.sources import Stored, lines_of, names_in, numbers, values_in
from tests.support.stores import MemoryStore
from wf_core.data import files, folder
from wf_core.storage.background import SaveOptions
from wf_core.storage.writer import RunWriter

COUNT = 14
KINDS = {
    *("head", "segment", "source", "results", "failures", "delete"),
    *("_wf_owner", "part", "_failures.jsonl", "_SUCCESS", "remove", "move"),
}
# How the story goes on after its first session.
STEPS = [{}, {"retry": True}, {"restart": ["root:each:9"]}]


@dataclass
class Copy:
    step: int
    blobs: dict
    folder: dict
    calls: int


class Story:
    """Item 2 waits for an answer, 5 fails until it is retried, 12 always, and 9 is restarted."""

    def __init__(self, items, store):
        self.calls, self.stored = [], Stored(store, saving=SaveOptions(strict=True))
        # A number that the handler holds would be a part of its calls. A dict is not.
        self.now = {"step": 0}

        @wf.node
        async def work(number: int) -> str:
            self.calls.append((step := self.now["step"], number))
            if number == 12 or (number == 5 and step < 1):
                raise ValueError
            return f"{number} again" if number == 9 and step == 2 else str(number)

        async def each(number):
            if number == 2:
                await wf.ask("check")
            return await work(number)

        async def job():
            await wf.foreach(items(COUNT), each, max_active=2, on_error="skip", into="out.jsonl")

        self.job = job

    def finish(self, first_step=0):
        for self.now["step"] in range(first_step, len(STEPS)):
            run = self.stored.run(self.job, **STEPS[self.now["step"]])
            if run.interrupts:
                run = self.stored.run(self.job, answer=run.interrupts)
            assert run.status == "completed", run.error


class Camera(MemoryStore):
    """A store that takes the copies, by the kind of write."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.copies, self.story = defaultdict(list), None
        self._lock, self._named = threading.RLock(), None
        put_named, replace, remove = RunWriter.put_named, Path.replace, folder.OutputFolder._remove

        def name_blob(writer, name, *others):
            self._named = name.split()[0]
            put_named(writer, name, *others)
            self._named = None

        def rename(draft, path):
            kind = re.sub(r"-\d.*", "", re.sub(r"_(.*)\.next", r"\1", Path(path).name))
            self.around(kind, lambda: replace(draft, path))

        def remove_each(output, names):
            for name in sorted(names):
                self.around("remove", partial(remove, output, {name}))

        def move(*arguments):
            self.around("move", partial(files.move, *arguments))

        monkeypatch.setattr(RunWriter, "put_named", name_blob)
        monkeypatch.setattr(Path, "replace", rename)
        monkeypatch.setattr(folder, "move", move)
        monkeypatch.setattr(folder.OutputFolder, "_remove", remove_each)

    def around(self, kind, *changes):
        with self._lock:
            for change in (lambda: None, *changes):
                change()
                on_disk = {path.name: path.read_bytes() for path in Path("out.jsonl").iterdir()}
                story = self.story
                self.copies[kind].append(
                    Copy(story.now["step"], dict(self.blobs), on_disk, len(story.calls))
                )

    def write(self, name, data):
        kind = self._named or ("head" if name.startswith("head") else "segment")
        self.around(kind, *(partial(self.blobs.update, {name: d}) for d in (data[:9], data)))

    def delete(self, name):
        self.around("delete", lambda: self.blobs.pop(name, None))


def restore_folder(copy):
    shutil.rmtree("out.jsonl")
    Path("out.jsonl").mkdir()
    for name, data in copy.folder.items():
        Path("out.jsonl", name).write_bytes(data)


def write_earlier_run():
    async def each(number):
        return "earlier"

    async def job():
        await wf.foreach(range(30), each, into="out.jsonl")

    Stored(MemoryStore()).run(job)
    Path("out.jsonl/notes.txt").write_text("mine")


@pytest.mark.parametrize("items", [numbers, range], ids=["source", "list"])
@pytest.mark.slow
def test_after_a_kill_at_any_write_the_folder_holds_each_successful_item_once(items, monkeypatch):
    monkeypatch.setattr(files.os, "fsync", lambda _: None)
    write_earlier_run()
    with monkeypatch.context() as patch:
        camera = Camera(patch)
        camera.story = whole = Story(items, camera)
        whole.finish()
    expected = [str(n) + " again" * (n == 9) for n in range(COUNT) if n != 12]
    assert sorted(whole.calls[COUNT:]) == [(1, 5), (1, 12), (2, 9)]
    names = names_in("out.jsonl")
    assert (values_in("out.jsonl"), len(names)) == (expected, 8)
    assert set(camera.copies) == KINDS - (
        {"source", "results", "failures"} if items is range else set()
    )

    for copy in (copy for copies in camera.copies.values() for copy in copies):
        restore_folder(copy)
        values = values_in("out.jsonl")
        if "earlier" in values:
            assert set(values) == {"earlier"}
            assert "_SUCCESS" not in copy.folder or len(values) == 30
            assert "_SUCCESS" in copy.folder or "__failures.jsonl.next" in copy.folder
        else:
            assert len(set(values)) == len(values)
            failed = lines_of("out.jsonl/_failures.jsonl") if "_SUCCESS" in copy.folder else None
            assert failed is None or len(values) + len(failed) == COUNT

    each_kind = round(3 * float(os.environ.get("WF_PROPERTY_SCALE", 1))) or 1
    for copies in camera.copies.values():
        for copy in random.Random(1).sample(copies, min(each_kind, len(copies))):
            restore_folder(copy)
            story = Story(items, MemoryStore(copy.blobs))
            story.finish(copy.step)
            assert (values_in("out.jsonl"), names_in("out.jsonl")) == (expected, names)
            assert story.stored.listed_failures() == [12]
            # Only the calls in flight are repeated, and those of an action that is taken again.
            repeated = set(story.calls) & set(whole.calls[: copy.calls])
            assert len(repeated) <= 2
