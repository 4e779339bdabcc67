import asyncio
import itertools
import json
import random
import shutil
import threading
from pathlib import Path

import pytest

import wf_core as wf
from tests.core.storage.samples import billing, booking, carrying, counting, embedding, orders
from tests.support.documents import (
    ASYNC,
    SYNC,
    Calls,
    ask,
    call,
    document,
    echo,
    loop,
    through_json,
)
from tests.support.stores import FaultyStore, MemoryStore, check_store_contract
from wf_core import retrying
from wf_core.runtime.api import stores_in
from wf_core.storage import writer
from wf_core.storage.question_pages import OpenQuestions
from wf_core.storage.stores import open_store

WORKFLOW = document(loop("each", [call("work", to="state.seen")], active=2))
ITEMS = {"items": list(range(12))}
SAMPLES = Path(__file__).parent / "samples"


@pytest.mark.parametrize("scheme", ["", "file://", "memory://"])
def test_folders_and_urls_meet_the_store_contract(tmp_path, scheme):
    check_store_contract(open_store(f"{scheme}{tmp_path}/runs"))


def test_a_stored_run_is_resumed_and_then_returned_without_calls(runtime, tmp_path):
    first, second, third = Calls({7}), Calls(), Calls()
    assert runtime.execute(WORKFLOW, ITEMS, {"work": first}, store=tmp_path).status == "failed"
    runtime.execute(WORKFLOW, ITEMS, {"work": second}, store=tmp_path)
    run = runtime.execute(WORKFLOW, ITEMS, {"work": third}, store=tmp_path)

    assert (sorted(first + second), third) == (sorted([7, *range(12)]), [])
    assert run.output["seen"] == ITEMS["items"]
    assert len([entry for entry in run.trace if entry.outcome == "loop"]) == 12


def test_answers_to_a_stored_run_go_to_its_store(runtime, tmp_path):
    workflow = document(ask("review", to="state.seen", read=None))
    runtime.resume(
        workflow, runtime.execute(workflow, {}, store=tmp_path), resume_payload={"value": 1}
    )
    assert runtime.execute(workflow, {}, store=tmp_path).output == {"seen": [1]}


@pytest.mark.parametrize("fault", ["fails", "stalls", "tears"])
@pytest.mark.slow
def test_a_fault_at_any_write_never_gives_a_wrong_result(fault):
    for position in itertools.count():
        calls, after_crash = Calls(), Calls()
        store = FaultyStore(fault, position, calls)
        run = SYNC.execute(WORKFLOW, ITEMS, {"work": calls}, store=store, strict=True)
        assert (run.output["seen"], len(calls)) == (ITEMS["items"], 12)
        if store.at_crash is None:
            break
        left = MemoryStore(store.at_crash)
        assert SYNC.execute(WORKFLOW, ITEMS, {"work": after_crash}, store=left).output == run.output
        unsaved = ITEMS["items"][len(ITEMS["items"]) - len(after_crash) :]
        assert (after_crash, len(unsaved)) == (
            unsaved,
            pytest.approx(12 - store.calls_at_crash, abs=1),
        )
        if store.calls_at_crash:
            assert after_crash.keys == calls.keys[12 - len(unsaved) :]
    assert position > 24


def test_when_strict_a_crash_repeats_only_calls_in_flight():
    store, started, crashes = MemoryStore(), [], []

    async def work(payload, _ctx):
        started.append(payload["value"])
        crashes.append((list(started), dict(store.blobs)))
        await asyncio.sleep(0.001)
        return payload

    ASYNC.execute(WORKFLOW, ITEMS, [work], store=store, strict=True)
    for paid, blobs in crashes:
        SYNC.execute(WORKFLOW, ITEMS, {"work": (again := Calls())}, store=MemoryStore(blobs))
        assert len(set(paid) & set(again)) <= 2


@pytest.mark.parametrize("hangs", [False, True])
@pytest.mark.slow
def test_a_store_that_stays_down_stops_the_calls_and_fails_the_run(monkeypatch, hangs):
    monkeypatch.setattr(retrying, "DEFAULT_RETRY_SECONDS", 0.3)
    calls, released = Calls(), threading.Event()

    class Down(MemoryStore):
        def write(self, name, data):
            if self.writes >= 3:
                released.wait(30 * hangs)
                raise OSError("no route")
            super().write(name, data)

    async def work(payload, ctx):
        await asyncio.sleep(0.005)
        return calls(payload, ctx)

    with pytest.raises(wf.WorkflowExecutionError, match="is not available"):
        ASYNC.execute(WORKFLOW, {"items": list(range(5000))}, [work], store=Down())
    released.set()
    assert len(calls) < 100


def test_damage_to_any_part_is_an_error_and_never_a_fresh_start():
    SYNC.execute(WORKFLOW, ITEMS, {"work": Calls({7})}, store=(store := MemoryStore()))
    refused = set()
    for name, data in store.blobs.items():
        for spoilt in (None, data[:-3] + bytes([data[-3] ^ 1]) + data[-2:]):
            blobs = {k: v for k, v in {**store.blobs, name: spoilt}.items() if v is not None}
            try:
                SYNC.execute(
                    WORKFLOW, ITEMS, {"work": (calls := Calls())}, store=MemoryStore(blobs)
                )
            except wf.WorkflowExecutionError as error:
                assert "is damaged" in str(error)  # noqa: PT017 - only some damage is refused
                refused.add(name)
            assert 0 not in calls
    assert refused >= {"head-0", "head-1", *(s.name for s in stores_in(store).open().segments())}


def test_a_newer_format_is_refused():
    SYNC.execute(WORKFLOW, ITEMS, {"work": echo}, store=(store := MemoryStore()))
    store.blobs["head-0"] = store.blobs["head-0"].replace(b"wf-run 3", b"wf-run 4")
    with pytest.raises(wf.WorkflowExecutionError, match=r"format version 4.*Upgrade"):
        SYNC.execute(WORKFLOW, ITEMS, {"work": echo}, store=store)


def test_a_process_whose_run_was_taken_over_stops(tmp_path):
    def overtaken(payload, _ctx):
        if payload["value"] == 3:
            SYNC.execute(WORKFLOW, ITEMS, {"work": echo}, store=tmp_path)
        return {"value": "stale"} if payload["value"] >= 3 else payload

    with pytest.raises(wf.WorkflowExecutionError, match="taken over"):
        SYNC.execute(WORKFLOW, ITEMS, {"work": overtaken}, store=tmp_path, strict=True)
    assert (
        SYNC.execute(WORKFLOW, ITEMS, {"work": echo}, store=tmp_path).output["seen"]
        == ITEMS["items"]
    )


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.slow
def test_what_is_written_grows_with_the_work_and_not_with_the_state(strict):
    state = {"count": {"reducer": "wf.std.add"}, "bulk": {}}
    steps = [call(f"s{n}", "one", to="state.count", read=None) for n in range(1000)]
    workflow = document(*steps, state=state, output_schema={"properties": {"count": {}}})
    given, store = {"bulk": random.Random(0).randbytes(500_000).hex()}, MemoryStore()
    run = SYNC.execute(
        workflow, given, {"one": lambda _p, _c: {"value": 1}}, store=store, strict=strict
    )
    assert run.output == {"count": 1000}
    assert store.bytes_written < 3_000_000
    assert len(store.blobs) < 40


def test_the_head_stays_small_however_many_segments_there_are(monkeypatch):
    monkeypatch.setattr(writer, "FULL_BYTES", 1000)
    given, store = {"items": list(range(600))}, MemoryStore()
    SYNC.execute(WORKFLOW, given, {"work": echo}, store=store, strict=True)
    run = SYNC.execute(WORKFLOW, given, {"work": (calls := Calls())}, store=store)
    assert (calls, len(run.trace)) == ([], 1201)
    assert len(store.blobs["head-0"]) < 2000 < len(store.blobs) * 20


@pytest.mark.parametrize("form", ["folder", "dump"])
def test_a_run_stored_in_format_1_opens_whole_and_resumes(tmp_path, form):
    sample, calls = SAMPLES / "version-1", Calls()
    workflow = wf.load_workflow(sample / "workflow.json")
    dump = json.loads((sample / "dump.json").read_text())
    if form == "dump":
        run = wf.load_run_state(dump)
    else:
        store = shutil.copytree(sample / "run", tmp_path / "run")
        run = wf.execute_workflow(workflow, dump["workflow_input"], {"work": calls}, store=store)

    assert [q.id for q in run.interrupts] == [q["id"] for q in dump["interrupts"]]
    assert (len(run.trace), run.cost) == (len(dump["trace"]), 2.0)
    done = wf.resume_workflow(workflow, run, {"work": calls}, resume_payload={"value": "late"})
    assert (calls, done.output["seen"]) == ([], ["a", "early", "c", "late"])
    assert [record["item"] for record in done.output["errors"]] == ["b"]


@pytest.mark.parametrize("form", ["folder", "dump"])
@pytest.mark.parametrize("version", [1, 2])
def test_a_run_of_the_builder_goes_on_from_its_saved_document_and_repeats_nothing(
    tmp_path, version, form
):
    sample, job = SAMPLES / f"version-{version}/orders", orders.orders
    dump = json.loads((sample / "dump.json").read_text())
    orders.calls.clear()
    if form == "dump":
        run = wf.resume_workflow(job, wf.load_run_state(dump), orders.HANDLERS)
    else:
        store = shutil.copytree(sample / "run", tmp_path / "run")
        run = wf.execute_workflow(job, orders.INPUT, orders.HANDLERS, store=store)

    assert (dump["version"], orders.calls, run.cost) == (version, [], 1.0)
    assert [q.id for q in run.interrupts] == [q["id"] for q in dump["interrupts"]]
    assert len(run.trace) == len(dump["trace"])
    for note in ("second", "third"):
        run = run if form == "folder" else through_json(run)
        answer = {"due": "2027-03-01", "note": note}
        run = wf.resume_workflow(job, run, orders.HANDLERS, resume_payload=answer)
    assert orders.calls == ["book 40 EUR", "book 14 USD"]
    assert [b["text"] for b in run.output["booked"]] == ["3.0 none", "40 second", "14 third"]
    assert [failure["message"] for failure in run.output["failures"]] == ["nothing to price"]


def test_a_stored_run_of_a_body_keeps_its_fallback_and_goes_back_on_what_it_undid(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(booking, "down", set())
    monkeypatch.setattr(booking, "calls", [])
    store = shutil.copytree(SAMPLES / "version-2/booking", tmp_path / "run")
    run = wf.execute_workflow(booking.booking, {}, store=store)
    assert (booking.calls, [q.draft for q in run.interrupts]) == ([], [{"value": "small a"}])
    run = wf.resume_workflow(booking.booking, run, resume_payload={}, retry_failed=True)
    run = wf.resume_workflow(booking.booking, run, resume_payload={})
    assert (booking.calls, run.output["value"]) == (["seat b", "pay b"], ["small a", "large b"])


def test_a_stored_run_keeps_its_cost_and_a_stored_database_its_entries(tmp_path, monkeypatch):
    monkeypatch.setattr(billing, "calls", [])
    sample = shutil.copytree(SAMPLES / "version-2/billing", tmp_path / "billing")
    options = {"database": sample / "database.sqlite"}
    texts = {"texts": ["a", "bb"]}
    run = wf.execute_workflow(billing.billing, texts, store=sample / "run", **options)
    run = wf.resume_workflow(billing.billing, run, resume_payload={}, **options)
    assert (billing.calls, run.cost, run.output) == ([], 0.5, {"value": [["A", 1], ["BB", 2]]})

    run = wf.execute_workflow(billing.billing, {"texts": ["a"]}, **options)
    assert (billing.calls, run.cost, run.output) == ([["a"]], 0, {"value": [["A", 1]]})


def test_a_stored_run_with_parts_goes_on_with_no_call_repeated(tmp_path, monkeypatch):
    monkeypatch.setattr(counting, "down", set())
    monkeypatch.setattr(counting, "calls", [])
    monkeypatch.chdir(shutil.copytree(SAMPLES / "version-2/counting", tmp_path / "counting"))
    run = wf.execute_workflow(counting.counting, {}, store="run")
    run = wf.resume_workflow(counting.counting, run, resume_payload={}, retry_failed=True)
    assert (counting.calls, run.cost, run.output) == ([1], 7, {"value": [0, 2, 4, 6, 8, 10]})
    assert [row["value"] for row in wf.read("out.jsonl")] == run.output["value"]


def test_a_step_of_a_format_1_run_keeps_its_results_when_it_moves():
    sample, calls = SAMPLES / "version-1", Calls()
    dump = json.loads((sample / "dump.json").read_text())
    renamed = json.loads((sample / "workflow.json").read_text().replace('"each"', '"renamed"'))
    run = wf.resume_workflow(renamed, wf.load_run_state(dump), {"work": calls})
    assert (calls, [q.id for q in run.interrupts]) == ([], [q["id"] for q in dump["interrupts"]])


def test_a_run_whose_store_is_gone_is_not_resumed_afresh(tmp_path):
    workflow, calls = document(call("work", read=None), ask("review", read=None)), Calls()
    run = wf.execute_workflow(workflow, {}, {"work": calls}, store=tmp_path / "run")
    shutil.rmtree(tmp_path / "run")
    with pytest.raises(wf.WorkflowExecutionError, match="has been removed"):
        wf.resume_workflow(workflow, run, {"work": calls}, resume_payload={})
    assert len(calls) == 1


def test_a_stored_run_with_shared_values_and_an_interim_head_goes_on(tmp_path, monkeypatch):
    monkeypatch.setattr(embedding, "calls", [])
    store = shutil.copytree(SAMPLES / "version-2/embedding", tmp_path / "run")
    stored = stores_in(open_store(store)).open()
    assert (len(OpenQuestions(stored).requests()), stored.shared_values.count > 6) == (70, True)
    run = wf.execute_workflow(embedding.embedding, {}, store=store)
    rest = {question.id: wf.Answer() for question in run.interrupts}
    run = wf.resume_workflow(embedding.embedding, run, answers=rest)
    assert (embedding.calls, len(rest)) == ([], 69)
    assert run.output["value"] == list(map(embedding.vector_of, range(6)))
    assert run.trace[0].resolved_input["prompt"] == embedding.PROMPT


@pytest.mark.parametrize("version", [2, 3])
def test_a_stored_run_with_each_kind_of_callable_goes_on_and_its_cache_still_hits(
    tmp_path, monkeypatch, version
):
    monkeypatch.setattr(carrying, "calls", [])
    sample = shutil.copytree(SAMPLES / f"version-{version}/carrying", tmp_path / "carrying")
    options, given = {"database": sample / "database.sqlite"}, {"texts": ["a", "bb"]}
    run = wf.execute_workflow(carrying.carrying, given, store=sample / "run", **options)
    run = wf.resume_workflow(carrying.carrying, run, resume_payload={}, **options)
    assert carrying.calls == []

    again = wf.execute_workflow(carrying.carrying, given, **options)
    assert again.output == run.output
    assert len(carrying.calls) == 2 * 7  # Those of the callables that are not cached.
