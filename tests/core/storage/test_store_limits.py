"""The limits of real stores: the size of a value, the rate of writes, and rights."""

import itertools
import random
import time
from collections import defaultdict

import pytest

import wf_core as wf
from tests.support.documents import SYNC, Calls, call, document, echo, loop
from tests.support.stores import MemoryStore
from wf_core.runtime.api import stores_in
from wf_core.storage import stores, writer
from wf_core.storage.stores import FileSystemStore

WORKFLOW = document(loop("each", [call("work", to="state.seen")]))
LARGE = {"items": [random.Random(0).randbytes(20_000).hex()]}


@pytest.mark.slow
def test_no_stored_value_is_as_large_as_mysqls_limit():
    store, given = MemoryStore(), {"bulk": random.Random(0).randbytes(13_000_000).hex()}
    workflow = document(call("work", read=None))
    SYNC.execute(workflow, given, {"work": echo}, store=store)
    assert sum(map(len, store.blobs.values())) > 12_000_000
    assert max(map(len, store.blobs.values())) * 4 / 3 < 16_000_000
    assert stores_in(store).open().value("input", dict, None) == given


def test_split_blobs_are_read_back_and_removed_even_if_a_kill_left_them_unlisted(monkeypatch):
    monkeypatch.setattr(writer, "MAX_PIECE_BYTES", 1000)

    class Killed(MemoryStore):
        def write(self, name, data):
            if self.writes >= 18:
                raise PermissionError("killed")
            super().write(name, data)

    with pytest.raises(wf.WorkflowExecutionError, match="killed"):
        SYNC.execute(WORKFLOW, LARGE, {"work": echo}, store=(killed := Killed()))
    store = MemoryStore(killed.blobs)
    SYNC.execute(WORKFLOW, LARGE, {"work": echo}, store=store)
    run = SYNC.execute(WORKFLOW, LARGE, {"work": (calls := Calls())}, store=store)
    assert (calls, run.output["seen"]) == ([], LARGE["items"])
    stores_in(store).open().remove()
    assert store.blobs == {}


class Bucket:
    """An fsspec file system. Without the right to list, it refuses what is missing, as S3 does."""

    def __init__(self, protocol, may_list=True):
        self.protocol, self.may_list = protocol, may_list
        self.objects, self.forbidden, self.written_at = {}, set(), defaultdict(list)

    def unstrip_protocol(self, path):
        return path

    def cat_file(self, path):
        if path in self.forbidden or "*" in self.forbidden:
            raise PermissionError("Access Denied")
        if path not in self.objects:
            raise FileNotFoundError(path) if self.may_list else PermissionError("Access Denied")
        return self.objects[path]

    def pipe_file(self, path, data):
        self.objects[path] = data
        self.written_at[path].append(time.monotonic())

    def rm_file(self, path):
        self.objects.pop(path, None)


def run_in(bucket, handler=echo):
    store = FileSystemStore(bucket, "run", is_writer=True)
    return SYNC.execute(WORKFLOW, {"items": [1, 2]}, {"work": handler}, store=store, strict=True)


def test_on_gcs_no_object_is_written_again_too_soon(monkeypatch):
    monkeypatch.setattr(stores, "REWRITE_SECONDS", 0.05)
    run_in(bucket := Bucket(("gs", "gcs")))
    gaps = [b - a for times in bucket.written_at.values() for a, b in itertools.pairwise(times)]
    assert min(gaps) >= 0.05


def test_a_run_works_on_s3_without_the_right_to_list():
    run_in(bucket := Bucket("s3", may_list=False))
    assert (run_in(bucket, calls := Calls()).output["seen"], calls) == ([1, 2], [])
    assert [path for path in bucket.objects if "probe" in path] == []


@pytest.mark.parametrize(
    ("may_list", "forbidden"), [(True, {"run/head-0", "run/head-1"}), (False, {"*"})]
)
def test_a_run_that_may_not_be_read_is_not_taken_for_a_missing_one(may_list, forbidden):
    run_in(bucket := Bucket("s3", may_list))
    bucket.forbidden = forbidden
    with pytest.raises(wf.WorkflowExecutionError, match="s3:GetObject and s3:ListBucket"):
        run_in(bucket)
