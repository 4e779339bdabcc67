"""The copy of the heads beside the data, and the key that encrypts a run."""

import itertools
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import pytest

from dev.private_airflow import wait_for
from tests.support.documents import call, document, loop
from tests.support.stores import MemoryStore
from wf_airflow import compat
from wf_airflow.state.mirror import MirroredStore
from wf_airflow.worker.privacy import AirflowPrivacy
from wf_airflow.worker.stores import open_to_write
from wf_core.errors import FencedError, StoreError
from wf_core.journal.records import Called
from wf_core.runtime.api import Invocation
from wf_core.runtime.plans import compile_plan
from wf_core.storage import background
from wf_core.storage.reader import RunStores


def test_the_copy_of_a_head_is_written_seldom_opens_at_any_moment_and_ends_current(monkeypatch):
    monkeypatch.setattr(background, "PUBLISH_SECONDS", 0.01)
    written_at, state, rows = defaultdict(list), MemoryStore(), []

    class Bucket(MemoryStore):
        def write(self, name, data):
            super().write(name, data)
            written_at[name].append(time.monotonic())

        def delete(self, name):
            super().delete(name)
            rows.append(len(list(RunStores(self, self).open().trace())))

    def work(payload, _ctx):
        time.sleep(0.002)
        return payload

    heads = MirroredStore(state, bucket := Bucket(), rewrite_seconds=0.1)
    plan = compile_plan(document(loop("each", [call("work")])), [work])
    stores = RunStores(heads, bucket, mirror=heads)
    Invocation(plan, {"items": list(range(100))}, {"strict": True}, stores).run_sync()

    gaps = [b - a for times in written_at.values() for a, b in itertools.pairwise(times)]
    assert min(gaps) >= 0.1
    assert rows[0] < len(list(RunStores(bucket, bucket).open().trace())) == 201
    assert RunStores(bucket, bucket).open().head == RunStores(state, state).open().head


@pytest.mark.parametrize("publish_seconds", [0.01, 60])
@pytest.mark.slow
def test_most_commits_spare_the_state_store_and_a_kill_loses_none(monkeypatch, publish_seconds):
    monkeypatch.setattr(background, "PUBLISH_SECONDS", publish_seconds)
    state, calls, kills = MemoryStore(), [], []

    class Bucket(MemoryStore):
        def write(self, name, data):
            torn = self.blobs | {name: data[: len(data) // 2]}
            kills.append((dict(state.blobs), torn, len(calls)))
            super().write(name, data)

    def work(payload, _ctx):
        calls.append(payload)
        time.sleep(0.002)
        return payload

    def run(state, bucket):
        stores = RunStores(heads := MirroredStore(state, bucket), bucket, mirror=heads)
        Invocation(plan, {"items": list(range(20))}, {"strict": True}, stores).run_sync()
        return stores.open()

    plan = compile_plan(document(loop("each", [call("work")])), [work])
    run(state, Bucket())
    assert publish_seconds < 1 or state.writes < 12
    for state_left, bucket_left, made in kills:
        calls[:] = [None] * made
        stored = run(MemoryStore(state_left), bucket := MemoryStore(bucket_left))
        assert len(calls) <= 21
        assert set(bucket.blobs) == {"head-0", "head-1", "owner", *stored.listed_names()}


@pytest.mark.slow
def test_a_new_try_sees_all_that_a_cleared_one_stores_before_it_is_refused():
    calls, bucket = [], MemoryStore()

    class State(MemoryStore):
        def write(self, name, data):
            if len(calls) > 3:
                raise FencedError("This try was cleared.")
            super().write(name, data)

    def work(payload, _ctx):
        calls.append(payload)
        time.sleep(0.02)
        return payload

    plan = compile_plan(document(loop("each", [call("work")])), [work])
    stores = RunStores(heads := MirroredStore(State(), bucket), bucket, mirror=heads)
    with ThreadPoolExecutor() as pool:
        given = {"items": list(range(1000))}
        cleared = pool.submit(Invocation(plan, given, {"strict": True}, stores).run_sync)
        wait_for(lambda: len(calls) > 5, "the Clear", every=0.01)
        results = sum(type(each) is Called for each in open_to_write(stores).journal({}))
        assert isinstance(cleared.exception(), FencedError)
    assert results >= len(calls) - 1


@pytest.fixture
def fernet_key(monkeypatch):
    compat.get_fernet.cache_clear()
    yield lambda key: monkeypatch.setenv("AIRFLOW__CORE__FERNET_KEY", key)
    compat.get_fernet.cache_clear()


@pytest.mark.parametrize("key", ["not a key", "{FERNET_KEY}"])
def test_a_fernet_key_that_is_unset_or_malformed_is_named(fernet_key, key):
    fernet_key(key)
    with pytest.raises(StoreError, match=r"\[core\] fernet_key is not set on this worker, or"):
        AirflowPrivacy()


def test_an_empty_fernet_key_is_allowed_with_a_warning(fernet_key, caplog):
    fernet_key("")
    assert not AirflowPrivacy().encrypts
    assert "[core] fernet_key is empty" in caplog.text
