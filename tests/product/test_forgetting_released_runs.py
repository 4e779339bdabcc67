"""Items are forgotten in runs that each release has just stored."""

import json
import os
import random
import subprocess
import sys

import pytest

import wf_core as wf
from dev.releases import LATEST, extract
from tests.support.documents import Calls, ask, call, document, loop
from tests.support.forgetting import forget, places_of
from wf_core.runtime.api import stores_in
from wf_core.storage.stores import open_store

SEEDS = range(12)
DOCUMENTS = """
import json, sys
import wf_core as wf

def work(payload, _context):
    if payload["value"]["fails"]:
        raise ValueError("cannot take " + payload["value"]["note"])
    return payload

for store, flow, given, answers in json.load(sys.stdin):
    run = wf.execute_workflow(flow, given, {"work": work}, store=store)
    for question in run.interrupts[:answers]:
        answer = wf.Answer("submitted", {"value": "answer to " + question.payload["value"]})
        run = wf.resume_workflow(flow, run, {"work": work}, answers={question.id: answer})
"""
BODY = """
from collections.abc import Iterator
import wf_core as wf

@wf.node
def customers() -> Iterator[dict]:
    yield from ({"id": name + "-id", "note": "note of " + name} for name in ("ant", "zebra", "cat"))

@wf.node(cache=86400)
async def label(text: str) -> str:
    print("paid")
    return text + "!"

async def handle(row) -> str:
    return await label(row["note"])

@wf.workflow
async def job():
    done = await wf.foreach(customers(), handle, key="id", max_active=2)
    print(list(done.results))
    await wf.ask("last", list(done.results))

wf.execute_workflow(job, {}, store="run", database="cache.db")
"""


def python(program, folder, release=None, given=None):
    (folder / "job.py").write_text(program)
    env = os.environ | ({"PYTHONPATH": str(release)} if release else {})
    return subprocess.check_output(
        [sys.executable, "job.py"], cwd=folder, env=env, text=True, input=given
    )


def left_in(folder):
    return places_of("zebra", (file.read_bytes() for file in folder.iterdir()))


def case_of(seed, folder):
    dice = random.Random(seed)
    names = [f"name{number}" for number in range(dice.randint(3, 7))]
    names[dice.randrange(len(names))] = "zebra"
    rows = [
        {
            "id": f"{n}-id",
            "note": f"note of {n} " * dice.choice([1, 90]),
            "fails": dice.random() < 0.3,
        }
        for n in names
    ]
    steps = [call("work"), ask("review", to="state.seen", read="context.loop_item.note")]
    flow = document(
        loop(
            "each",
            steps,
            active=3,
            key="id",
            on_error="collect",
            interrupt="park",
            max_outstanding=dice.choice([3, 9]),
        )
    )
    return str(folder / f"run-{seed}"), flow, {"items": rows}, dice.randint(0, len(rows))


@pytest.mark.parametrize("commit", ["3c64eef", LATEST])
def test_a_marker_leaves_a_document_s_run_and_no_call_is_repeated(
    commit, tmp_path, tmp_path_factory
):
    cases = [case_of(seed, tmp_path) for seed in SEEDS]
    python(
        DOCUMENTS, tmp_path, extract(commit, tmp_path_factory.mktemp("release")), json.dumps(cases)
    )
    for seed, (store, flow, given, _) in zip(SEEDS, cases, strict=True):
        stores, made = stores_in(open_store(store)), Calls()
        called = [row.frame_id for row in stores.reopen().trace() if row.node_id == "work"]
        assert left_in(tmp_path / f"run-{seed}")
        forget(["zebra-id"], stores)
        assert left_in(tmp_path / f"run-{seed}") == []
        run = wf.execute_workflow(flow, given, {"work": made}, store=store)
        while run.interrupts:
            run = wf.resume_workflow(flow, run, {"work": made}, resume_payload={"value": "late"})
        assert [row for row in made if f"root:each:{row['id']}" in called] == []
        assert len(run.output["seen"]) + len(run.output["errors"]) == len(given["items"]) - 1
        assert left_in(tmp_path / f"run-{seed}") == []


def test_a_marker_leaves_a_body_s_source_and_the_entries_that_it_has_made(
    tmp_path, tmp_path_factory
):
    assert (
        python(BODY, tmp_path, extract(LATEST, tmp_path_factory.mktemp("release"))).count("paid")
        == 3
    )
    forget(["zebra-id"], stores_in(open_store(tmp_path / "run")), database=tmp_path / "cache.db")
    assert (left_in(tmp_path / "run"), b"zebra" in (tmp_path / "cache.db").read_bytes()) == (
        [],
        False,
    )
    assert python(BODY, tmp_path) == "['note of ant!', 'note of cat!']\n"
