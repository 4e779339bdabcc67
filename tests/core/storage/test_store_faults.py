"""Torn writes, a second writer, and a store that is down."""

import asyncio
import errno
import logging
import os
import random
import stat
import time
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

import wf_core as wf
from tests.support.documents import ASYNC, SYNC, Calls, call, document, echo, loop
from tests.support.generated import examples
from tests.support.stores import MemoryStore
from wf_core import retrying
from wf_core.errors import StoreError
from wf_core.runtime.api import stores_in
from wf_core.storage import background

WORKFLOW = document(loop("each", [call("work", to="state.seen")]))
ITEMS = {"items": list(range(12))}

TEARS = {
    "nothing lands": lambda old, new, cut: old,
    "cut short": lambda old, new, cut: new[:cut],
    "zeros": lambda old, new, cut: bytes(len(new)),
    "new, then zeros": lambda old, new, cut: new[:cut].ljust(len(new), b"\0"),
    "new, then old": lambda old, new, cut: new[:cut] + old[cut:],
    "old, then new": lambda old, new, cut: old[:cut] + new[cut:],
    "noise": lambda old, new, cut: random.Random(cut).randbytes(len(new)),
}


class PowerFailure(MemoryStore):
    """Tears one write, and takes no change after it."""

    def __init__(self, blobs, position, tear, cut):
        super().__init__(blobs)
        self.position, self.tear, self.cut = position, TEARS[tear], cut

    def write(self, name, data):
        if self.writes < self.position:
            return super().write(name, data)
        if self.writes == self.position:
            self.blobs[name] = self.tear(self.blobs.get(name, b""), data, self.cut % len(data))
            self.writes += 1
        raise PermissionError("the machine is off")


failures = st.tuples(st.integers(0, 24), st.sampled_from(list(TEARS)), st.integers(0, 600))


@examples(150)
@given(st.lists(failures, min_size=1, max_size=4))
@pytest.mark.slow
def test_any_tears_of_any_writes_leave_a_run_that_opens(power_failures):
    blobs, calls = {}, Calls()
    for failure in power_failures:
        attempt(PowerFailure(blobs, *failure), calls)

    run = wf.execute_workflow(WORKFLOW, ITEMS, {"work": calls}, store=MemoryStore(blobs))
    assert run.output["seen"] == ITEMS["items"]
    assert len(calls) <= 12 + len(power_failures)
    assert len(set(calls.keys)) == 12


class Overtaken(MemoryStore):
    """Just before one of its operations, another process runs: so that operation lands late."""

    def __init__(self, blobs, position, other_process):
        super().__init__(blobs)
        self.operations, self.position, self.other_process = 0, position, other_process

    def _count(self):
        self.operations += 1
        if self.operations == self.position:
            self.other_process()

    def read(self, name):
        self._count()
        return super().read(name)

    def write(self, name, data):
        self._count()
        super().write(name, data)

    def delete(self, name):
        self._count()
        super().delete(name)


def attempt(store, handler=echo):
    try:
        wf.execute_workflow(WORKFLOW, ITEMS, {"work": handler}, store=store, strict=True)
    except wf.WorkflowExecutionError as error:
        if "is damaged" in str(error):
            raise


@examples(150)
@given(st.integers(0, 11), st.integers(1, 60), st.none() | failures)
@pytest.mark.slow
def test_a_second_writer_at_any_moment_leaves_a_run_that_opens(done, position, power_failure):
    blobs = {}
    attempt(MemoryStore(blobs), Calls({done}))
    second = PowerFailure(blobs, *power_failure) if power_failure else MemoryStore(blobs)
    attempt(Overtaken(blobs, position, lambda: attempt(second)))

    run = wf.execute_workflow(
        WORKFLOW, ITEMS, {"work": (calls := Calls())}, store=MemoryStore(blobs)
    )
    assert run.output["seen"] == ITEMS["items"]
    assert min(calls, default=done) >= done


def test_a_blob_is_written_once_and_none_is_left_behind():
    names = Counter()

    class Counting(MemoryStore):
        def write(self, name, data):
            names[name] += 1
            super().write(name, data)

    store, given = Counting(), {"items": list(range(100))}
    for handler in (Calls({50}), echo):
        SYNC.execute(WORKFLOW, given, {"work": handler}, store=store, strict=True)

    fixed = {"head-0", "head-1", "owner"}
    assert {name for name, count in names.items() if count > 1} == fixed
    assert set(store.blobs) == fixed | set(stores_in(store).open().listed_names())


def test_a_mistaken_start_does_not_stop_the_process_that_has_the_run():
    store, other = MemoryStore(), WORKFLOW | {"name": "other"}

    def work(payload, _ctx):
        with pytest.raises(wf.WorkflowExecutionError, match="This is a run of"):
            wf.execute_workflow(other, ITEMS, {"work": echo}, store=store)
        return payload

    assert SYNC.execute(WORKFLOW, ITEMS, [work], store=store).status == "completed"


def test_a_folder_is_synced_after_each_file_or_folder_is_added_to_it(tmp_path, monkeypatch):
    synced, fsync = [], os.fsync

    def note(descriptor):
        status = os.fstat(descriptor)
        names = os.listdir(descriptor) if stat.S_ISDIR(status.st_mode) else None  # noqa: PTH208
        synced.append((status.st_ino, names))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", note)
    SYNC.execute(WORKFLOW, ITEMS, {"work": echo}, store=tmp_path / "runs/one")

    for path in tmp_path.rglob("*"):
        assert any(
            inode == path.parent.stat().st_ino and path.name in names for inode, names in synced
        )
        assert path.stat().st_ino in dict(synced)


@pytest.mark.slow
def test_slow_calls_stop_too_while_the_store_takes_no_writes(runtime, monkeypatch):
    monkeypatch.setattr(background, "MAX_STALL_SECONDS", 0.15)
    refusals, during_outage = [], []

    def is_down():
        return during_outage and len(refusals) < 6

    class Down(MemoryStore):
        def write(self, name, data):
            if is_down():
                refusals.append(name)
                raise ConnectionError("down")
            super().write(name, data)

    async def work(payload, _ctx):
        if payload["value"] == 0 or is_down():
            during_outage.append(payload["value"])
            await asyncio.sleep(0.05)
        return payload

    run = runtime.execute(WORKFLOW, {"items": list(range(30))}, [work], store=Down())
    assert (run.status, len(refusals)) == ("completed", 6)
    assert len(during_outage) <= 6


class Broken(MemoryStore):
    def __init__(self, error):
        super().__init__()
        self.error = error

    def __repr__(self):
        return "Broken(password='made-up-password')"

    def write(self, name, data):
        self.writes += 1
        raise self.error


@pytest.mark.parametrize(
    "error",
    [
        OSError(errno.EROFS, "Read-only file system"),
        UnicodeEncodeError("ascii", "é", 0, 1, "a path that the locale cannot hold"),
    ],
)
def test_a_fault_that_no_wait_will_end_is_refused_at_the_first_write(error):
    store = Broken(error)
    with pytest.raises(wf.WorkflowExecutionError, match=error.args[-1]):
        ASYNC.execute(WORKFLOW, ITEMS, {"work": echo}, store=store)
    assert store.writes == 1


def test_logs_and_errors_name_only_the_class_of_a_users_store(monkeypatch, caplog):
    monkeypatch.setattr(retrying, "DEFAULT_RETRY_SECONDS", 1.0)
    monkeypatch.setattr(time, "sleep", lambda _seconds: None)
    with caplog.at_level(logging.DEBUG), pytest.raises(wf.WorkflowExecutionError) as raised:
        SYNC.execute(WORKFLOW, ITEMS, {"work": echo}, store=Broken(OSError("no route")))
    for text in (caplog.text, str(raised.value)):
        assert "store Broken " in text
        assert "made-up-password" not in text


@pytest.mark.parametrize("name", ["owner", "head-0", "head-1"])
def test_a_folder_with_the_users_own_file_under_one_of_our_names_is_refused(name, tmp_path):
    (tmp_path / name).write_text("mine")

    @wf.workflow
    async def job():
        return None

    with pytest.raises(StoreError, match=f'"{name}" that no run has written'):
        wf.execute_workflow(job, {}, store=tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: "mine"}
