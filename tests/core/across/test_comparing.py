"""Comparing the items of two stored runs."""

import asyncio
import json
from collections.abc import Iterator
from dataclasses import replace

import pytest
from msgspec.structs import astuple
from pydantic import BaseModel, Field, SecretStr
from typer.testing import CliRunner

import wf_core as wf
from tests.core.across.test_forgetting_properties import Flipping
from tests.support.documents import call, document, loop
from tests.support.sources import Stored
from tests.support.stores import MemoryStore
from wf_core.cli.app import app
from wf_core.comparing.comparison import compare
from wf_core.comparing.numbering import Numbering
from wf_core.comparing.report import GROUPS, percent, range_of_share
from wf_core.journal.trace import digest_of_value
from wf_core.machine.limits import Sample

EARLIER = {
    "same": "a",
    "changed": "a",
    "gone": "a",
    "failed": "a",
    "fixed": None,
    "still_failed": None,
}
LATER = {
    "new": "b",
    "still_failed": None,
    "fixed": "b",
    "failed": None,
    "changed": "b",
    "same": "a",
}


@wf.node
def each_of(rows: list) -> Iterator[dict]:
    yield from rows


def labelling(labels, version=None, source=list, **options):
    @wf.node(version=version)
    async def label(name: str):
        wf.context().charge(0.5)
        if labels[name] is None:
            raise ValueError(name)
        return labels[name]

    async def handle(row):
        return {"label": await label(row["name"]), "size": len(row["name"])}

    async def job():
        rows = source([{"name": name} for name in labels])
        await wf.foreach(
            rows, handle, **{"key": "name", "max_active": 4, "on_error": "collect"} | options
        )

    return job


def run_of(job, **options):
    (stored := Stored(MemoryStore())).run(job, **options)
    return [stored.stored]


def keys_by_group(earlier, later):
    found = compare(earlier, later)
    listed = {
        name: [each["key"] for each in found.entries(earlier, later, name)] for name in GROUPS
    }
    assert all(getattr(found.report, name) == len(keys) for name, keys in listed.items())
    return {name: keys for name, keys in listed.items() if keys}


@pytest.mark.parametrize("source", [list, each_of])
@pytest.mark.parametrize("key", ["name", None])
def test_each_item_is_in_its_group_wherever_it_stands(source, key):
    runs = [run_of(labelling(labels, source=source, key=key)) for labels in (EARLIER, LATER)]
    wanted = {name: [name if key else {"name": name}] for name in EARLIER | LATER}
    assert keys_by_group(*runs) == wanted


def test_the_report_has_the_fields_the_versions_and_the_costs():
    runs = run_of(labelling(EARLIER, "one")), run_of(labelling(LATER | {"more": "b"}, "two"))
    report = (found := compare(*runs)).report
    assert [astuple(each) for each in report.versions] == [("label", "one", "two")]
    assert (report.earlier.cost, report.later.cost, report.changed_share) == (3, 3.5, 0.5)
    (table,) = report.fields
    assert (table.field, [astuple(each)[:3] for each in table.changes]) == (
        "label",
        [("a", "b", 1), ("a", "a", 1)],
    )
    (entry,) = found.entries(*runs, "changed")
    assert (entry["earlier"]["label"], entry["later"]["label"], entry["fields"]) == (
        "a",
        "b",
        ["label"],
    )


def test_a_field_with_many_values_gets_no_table():
    runs = [run_of(labelling({str(n): n + more for n in range(20)})) for more in (0, 1)]
    assert compare(*runs).report.fields == []


def test_a_sample_is_compared_on_its_own_items_with_a_range():
    full = run_of(labelling({f"k{n}": 0 for n in range(400)}))
    sample = run_of(
        labelling({f"k{n}": 1 if n < 100 else 0 for n in range(400)}), sample=Sample(40)
    )
    report = compare(full, sample).report
    assert (report.same + report.changed, report.gone, compare(sample, full).report.new) == (
        40,
        0,
        0,
    )
    assert report.changed_range[0] < 0.25 < report.changed_range[1]


@pytest.mark.parametrize(
    ("count", "total", "bounds"),
    [(0, 20, (0, 0.1611)), (81, 263, (0.2553, 0.3662)), (5, 5, (0.5655, 1))],
)
def test_the_range_is_wilson_s(count, total, bounds):
    assert range_of_share(count, total) == pytest.approx(bounds, abs=1e-4)


def test_a_share_never_reads_as_none_or_all_unless_it_is():
    assert list(map(percent, (0, 1e-6, 0.125, 0.99999, 1))) == [
        "0%",
        "0.0001%",
        "12.5%",
        "99.999%",
        "100%",
    ]


def test_equal_items_are_matched_in_their_order_and_a_renamed_loop_is_the_same():
    def job_of(values, name):
        async def job():
            await wf.foreach(values, lambda value: wf.call(abs, value), name=name)

        return job

    runs = run_of(job_of([1, 1, 2], "old")), run_of(job_of([2, 1, 2], "renamed"))
    assert keys_by_group(*runs) == {"same": [2, 1], "new": [2], "gone": [1]}


class Result(BaseModel):
    id: int
    secret: str = Field(json_schema_extra={"trace": False})


@pytest.mark.parametrize("source", [list, each_of])
@pytest.mark.parametrize(
    "text", [lambda n: Result(id=1, secret=f"text {n}"), lambda n: "x" * 300_000 + str(n)]
)
def test_a_change_that_the_trace_does_not_show_is_counted_and_not_given_away(source, text):
    def night(number):
        async def handle(row):
            return text(number * row["id"])

        async def job():
            await wf.foreach(source([{"id": 0}, {"id": 1}]), handle, key="id")

        stored = Stored(MemoryStore())
        stored.stores = replace(stored.stores, privacy=Flipping())
        stored.run(job)
        return [stored.stored]

    runs = night(1), night(2)
    assert keys_by_group(*runs) == {"same": [0], "changed": [1]}
    assert digest_of_value({"id": 1, "secret": "text 1"}) not in [
        row.whole for row in runs[0][0].trace()
    ]


def test_the_visits_to_one_loop_are_matched_together():
    def job_of(*groups):
        async def job():
            for group in groups:
                rows = [{"id": number, "group": group} for number in (1, 2)]
                await wf.foreach(rows, lambda row: wf.call(str, row), key="id", name="each")

        return job

    assert keys_by_group(run_of(job_of("a", "b")), run_of(job_of("c", "b", "a"))) == {
        "same": [1, 2] * 2,
        "new": [1, 2],
    }


def test_a_secret_and_a_file_count_by_what_they_hold(tmp_path):
    def night(folder, secret, content):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / "a").write_text(content)

        async def handle(scan):
            await wf.call(lambda file: file.name, scan)
            return {"scan": scan, "pin": secret and SecretStr(secret)}

        async def job():
            await wf.foreach(wf.files(tmp_path / folder), handle)

        return run_of(job)

    for pin in (None, "pin 1"):
        first = night("x", pin, "A")
        assert keys_by_group(first, night("y", pin, "A")) == {"same": ["a"]}
        assert keys_by_group(first, night("x", pin, "B")) == {"changed": ["a"]}
    assert keys_by_group(first, night("x", "pin 2", "A")) == {"changed": ["a"]}


def test_an_item_s_questions_are_paired_by_what_they_show():
    def job_of(drafts):
        async def handle(_):
            await asyncio.gather(
                *(wf.ask("check", name, draft={"text": drafts[name]}) for name in drafts)
            )

        async def job():
            await wf.foreach([1], handle)

        return wf.workflow(job)

    stores = [MemoryStore(), MemoryStore()]
    run = wf.execute_workflow(job := job_of({"p": "?", "q": "?"}), {}, store=stores[0])
    wf.resume_workflow(
        job,
        run,
        answers={q.id: wf.Answer(payload={"text": q.payload["value"]}) for q in run.interrupts},
    )
    wf.execute_workflow(job_of({"q": "q", "p": "p"}), {}, store=stores[1])
    (score,) = compare(*([Stored(each).stored] for each in stores)).report.drafts
    assert astuple(score) == ("check", "text", 2, 0, 2)


def test_a_result_with_no_json_form_is_not_compared():
    async def handle(_):
        return object()

    async def job():
        await wf.foreach([1], handle)

    assert keys_by_group(run_of(job), run_of(job)) == {"unknown": [1]}


def test_the_latest_state_of_each_item_counts():
    earlier, later = run_of(labelling({"a": 1, "b": 1, "c": 1})), Stored(MemoryStore())
    later.run(labelling({"a": None, "b": 1, "c": 1}))
    later.run(labelling({"a": 1, "b": 2}), retry=True, restart=["root:handle:b"])
    assert keys_by_group(earlier, [later.stored]) == {
        "same": ["a"],
        "changed": ["b"],
        "gone": ["c"],
    }


def test_the_drafts_of_both_runs_are_scored_by_the_earlier_answers(monkeypatch):
    def job_of(topics):
        async def handle(number):
            await wf.ask(
                "check",
                number,
                draft={"topic": topics[number], "size": 1},
                outcomes=["ok", "reject"],
            )

        async def job():
            await wf.foreach(range(5), handle, max_active=5)

        return wf.workflow(job)

    stores = [MemoryStore(), MemoryStore()]
    run = wf.execute_workflow(job := job_of("axxax"), {}, store=stores[0])
    answers = {q.id: wf.Answer("ok", {"topic": "a"}) for q in run.interrupts[:4]}
    wf.resume_workflow(job, run, answers=answers | {run.interrupts[4].id: wf.Answer("reject")})
    wf.execute_workflow(job_of("aaaxx"), {}, store=stores[1])
    report = compare(*([Stored(each).stored] for each in stores)).report
    assert list(map(astuple, report.drafts)) == [
        ("check", "topic", 4, 2, 3),
        ("check", "size", 4, 4, 4),
    ]


def test_the_command_compares_two_documents_by_what_their_items_write(tmp_path):
    flow = document(loop("each", [call("work", to="state.seen"), call("last", "same")], key="."))
    for name, changed in (("earlier", None), ("later", "b")):
        handlers = {
            "work": lambda p, _, c=changed: {"value": p["value"] == c},
            "same": lambda p, _: p,
        }
        wf.execute_workflow(flow, {"items": ["a", "b"]}, handlers, store=tmp_path / name)

    def printed(*options):
        return (
            CliRunner()
            .invoke(app, ["compare", f"{tmp_path}/earlier", f"{tmp_path}/later", *options])
            .stdout
        )

    counts = json.loads(printed("--json"))
    assert [counts[name] for name in ("same", "changed", "new", "gone", "failed", "fixed")] == [
        1,
        1,
        0,
        0,
        0,
        0,
    ]
    assert "1 changed, 0 new" in printed()
    assert printed("--list", "changed") == '"b"  {"value":false} → {"value":true}\n'


def test_hashes_keep_their_numbers_when_they_collide_and_when_the_table_grows():
    numbering, hashes = Numbering(), [sign * n << 12 for n in range(1, 600) for sign in (1, -1)]
    assert list(map(numbering.add, hashes * 2)) == [*range(len(hashes))] * 2
    assert (numbering.get(hashes[7]), numbering.get(0)) == (7, None)
