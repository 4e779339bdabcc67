"""What `wf forget` matches, what it leaves, and what a kill leaves."""

import threading
from collections.abc import Iterator

import pytest
from typer.testing import CliRunner

import wf_core as wf
from tests.support.documents import Calls, ask, call, document, loop
from tests.support.forgetting import forget, places_of
from tests.support.jobs import shouting
from tests.support.paying import DAY, sql
from tests.support.sources import Stored, values_in
from tests.support.stores import MemoryStore
from wf_core.cli.app import app
from wf_core.database.settings import DatabaseSettings
from wf_core.machine.limits import Shard

ROWS = [{"id": n, "note": f"about {name}"} for n, name in enumerate(["ant", "zebra", "cat"], 7)]
calls = []


@pytest.fixture
def stored():
    calls.clear()
    stored = Stored(store := MemoryStore())
    stored.blobs = store.blobs
    stored.left = lambda: places_of("zebra", store.blobs.values())
    return stored


@wf.node
async def shout(text: str) -> str:
    calls.append(text)
    return text.upper()


async def handle(row) -> str:
    return await shout(row["note"])


@wf.node
def rows_of_source() -> Iterator[dict]:
    yield from ROWS


async def keyed(rows: list[dict]):
    return (await wf.foreach(rows, handle, key="id")).results


def test_an_index_is_never_a_key_and_the_loop_is_named(stored):
    async def job(rows: list[dict]):
        return (await wf.foreach(rows, handle)).results

    stored.run(job, {"rows": ROWS})
    before = stored.stored.head
    assert forget(["1"], stored.stores) == 'Not searched: the loop "handle", which has no key.'
    assert stored.stored.head == before


def test_keys_that_are_the_same_as_the_indices_still_match(stored):
    stored.run(keyed, given := {"rows": [row | {"id": n} for n, row in enumerate(ROWS)]})
    forget(["1"], stored.stores)
    assert (stored.left(), stored.run(keyed, given).output["value"]) == (
        [],
        ["ABOUT ANT", "ABOUT CAT"],
    )


def test_another_list_with_the_same_numbers_stays(stored):
    async def job(rows: list[dict], products: list[dict]):
        await wf.foreach(rows, handle, key="id")
        return products

    products = [{"id": 7, "name": "nut"}, {"id": 8, "name": "bolt"}]
    stored.run(job, given := {"rows": ROWS, "products": products})
    forget(["8"], stored.stores)
    assert stored.stored.workflow_input() == {"rows": ROWS[::2], "products": products}
    assert stored.run(job, given).output["value"] == products


async def zipped(rows: list[dict], tags: list[str]):
    items = [row | {"note": row["note"] + tag} for row, tag in zip(rows, tags, strict=True)]
    return (await wf.foreach(items, handle, key="id")).results


async def numbered(rows: list[dict], tags: list[str]):
    return (
        await wf.foreach([row | {"n": n} for n, row in enumerate(rows)], handle, key="id")
    ).results


async def each_with_all(rows: list[dict], tags: list[str]):
    async def handle(row):
        return await wf.call(lambda all_rows: calls.append(row["id"]), rows)

    return (await wf.foreach(rows, handle, key="id")).results


@pytest.mark.parametrize("job", [zipped, numbered, each_with_all])
def test_a_list_that_other_items_depend_on_stays_and_is_named(stored, job):
    given = {"rows": ROWS, "tags": ["a", "b", "c"] if job is zipped else []}
    first = stored.run(job, given).output["value"]
    assert "Out of reach: some of their values in the input" in forget(["8"], stored.stores)
    assert (stored.run(job, given).output["value"], len(calls)) == (first[::2], 3)


async def balance_of(number):
    return await shout(f"balance of {number}")


def test_short_keys_leave_the_input_and_the_output_so_pairs_stay_right(stored):
    async def job(ids: list[int]):
        done = await wf.foreach(ids, balance_of, key=".")
        return dict(zip(map(str, ids), (text[-1] for text in done.results), strict=False))

    stored.run(job, given := {"ids": [5, 6, 7]})
    forget(["6"], stored.stores)
    assert stored.stored.attachment("output") == b'{"5":"5","7":"7"}'
    assert stored.run(job, given).output == {"5": "5", "7": "7"}


def test_a_body_that_pairs_results_by_position_with_a_whole_list_is_stopped(stored):
    async def job():
        done = await wf.foreach(ROWS, handle, key="id")
        await wf.ask("go on")
        return [
            await shout(f"{row['id']} {text}")
            for row, text in zip(ROWS, done.results, strict=False)
        ]

    asked = stored.run(job).interrupts
    forget(["8"], stored.stores)
    assert ("pair them by key" in stored.run(job, answer=asked).error, len(calls)) == (True, 3)


@pytest.mark.parametrize("key", [".", None])
def test_a_later_loop_over_a_list_of_results_loses_what_the_item_has_become(stored, key):
    async def job(rows: list[dict]):
        again = await wf.foreach(
            await keyed(rows), lambda t: shout(t.lower() + "!"), key=key, name="again"
        )
        return again.results

    stored.run(job, given := {"rows": ROWS})
    forget(["8"], stored.stores)
    assert stored.left() == places_of("ZEBRA", stored.blobs.values()) == []
    assert (stored.run(job, given).output["value"], len(calls)) == (["ABOUT ANT!", "ABOUT CAT!"], 6)


def test_an_entry_that_another_item_uses_stays(stored, tmp_path):
    cached, database = wf.node(shout.__wrapped__, name="cached", cache=DAY), tmp_path / "db"

    async def handle(row):
        return await cached("for all"), await cached(row["note"])

    async def job():
        await wf.foreach(ROWS, handle, key="id")

    stored.run(job, database=DatabaseSettings.of("", database))
    with pytest.raises(wf.WorkflowExecutionError, match="have used a cache, and there is none at"):
        forget(["8"], stored.stores, database=tmp_path / "typo")
    assert "1 of their cache entries, which other" in forget(
        ["8"], stored.stores, database=database
    )
    assert sql(f"sqlite:///{database}", "SELECT count(*) FROM wf_cache") == [(3,)]


def test_an_entry_that_the_item_has_only_used_goes_too(tmp_path):
    cached, database = wf.node(shout.__wrapped__, name="cached", cache=DAY), tmp_path / "db"

    async def job():
        await wf.foreach(ROWS, lambda row: cached(row["note"]), key="id", name="each")

    nights = [Stored(MemoryStore(), database=DatabaseSettings.of("", database)) for _ in "12"]
    for night in nights:
        night.run(job)
    forget(["8"], nights[1].stores, database=database)
    assert b"ZEBRA" not in database.read_bytes()
    assert b"ABOUT CAT" in database.read_bytes()


@pytest.mark.parametrize("outer", [lambda: ["north", "south"], lambda: wf.node(_regions)()])
def test_an_item_of_an_inner_loop_leaves_the_item_around_it(stored, outer):
    @wf.node
    async def customers(region: str) -> list[dict]:
        calls.append(region)
        return ROWS if region == "north" else [{"id": 1, "note": "about dog"}]

    async def of_region(region: str) -> list[str]:
        return (await wf.foreach(await customers(region), handle, key="id")).results

    async def job():
        return list((await wf.foreach(outer(), of_region)).results)

    stored.run(job)
    forget(["8"], stored.stores)
    assert stored.left() == places_of("ZEBRA", stored.blobs.values()) == []
    assert stored.run(job).output["value"] == [["ABOUT ANT", "ABOUT CAT"], ["ABOUT DOG"]]
    assert len(calls) == 6


def _regions() -> Iterator[str]:
    yield from ("north", "south")


def test_a_loop_with_no_key_that_is_fed_by_the_keyed_one_loses_the_item_too(stored, tmp_path):
    async def again(text: str) -> str:
        return await shout(text.lower() + "!")

    async def job():
        first = await wf.foreach(rows_of_source(), handle, key="id")
        await wf.foreach(first.results, again, into=f"{tmp_path}/out.jsonl")
        await wf.ask("last")

    stored.run(job)
    assert f"Out of reach: the files in {tmp_path}/out.jsonl" in forget(["8"], stored.stores)
    assert (stored.left(), stored.run(job).error, len(calls)) == ([], None, 6)
    assert len(values_in(tmp_path / "out.jsonl")) == 3


@pytest.mark.parametrize("items", [lambda: ROWS, rows_of_source])
def test_a_loop_that_has_not_begun_leaves_the_key_out(stored, items):
    async def job():
        await wf.ask("first")
        return list((await wf.foreach(items(), handle, key="id")).results)

    asked = stored.run(job).interrupts
    assert "Not searched: any loop that has not begun" in forget(["8"], stored.stores)
    assert stored.run(job, answer=asked).output["value"] == ["ABOUT ANT", "ABOUT CAT"]
    assert stored.left() == []


def test_two_keys_are_forgotten_one_after_the_other(stored):
    async def job():
        return list((await wf.foreach(rows_of_source(), handle, key="id")).results)

    stored.run(job)
    for key in "78":
        forget([key], stored.stores)
    assert (stored.left(), stored.run(job).output["value"], len(calls)) == ([], ["ABOUT CAT"], 3)


@pytest.mark.parametrize("has_ended", [False, True])
def test_a_result_in_a_job_goes_also_if_it_comes_later(stored, has_ended):
    in_job, service = shouting()
    service.answer = str.lower

    async def job():
        done = await wf.foreach(
            ROWS, lambda r: in_job(r["note"]), key="id", max_active=3, name="each"
        )
        return done.results

    if has_ended:
        stored.run(job)
    else:
        service.poll_faults.append(wf.StopRun("later"))
        assert "later" in stored.run(job).error
    assert ("at the service of the job" in forget(["8"], stored.stores)) != has_ended
    assert [stored.run(job).output for _ in "12"][-1] == {"value": ["about ant", "about cat"]}
    assert (stored.left(), len(service.jobs)) == ([], 1)


@pytest.mark.parametrize("items", [lambda rows: rows, lambda _: rows_of_source()])
def test_shards_and_their_merge_lose_the_item_together(items):
    calls.clear()

    async def job(rows: list[dict]):
        return list((await wf.foreach(items(rows), handle, key="id", max_active=2)).results)

    stores, given = [MemoryStore() for _ in range(4)], {"rows": ROWS if items([]) == [] else []}
    plan = Stored(stores[0], shard=Shard("handle"))
    shards = [Stored(stores[1 + n], [plan], shard=Shard("handle", n, 2)) for n in range(2)]
    tasks = [plan, *shards, Stored(stores[3], [plan, *shards])]
    for task in tasks:
        task.run(job, given)
    forget(["8"], *(task.stores for task in tasks))
    assert places_of("zebra", (data for each in stores for data in each.blobs.values())) == []
    assert tasks[-1].progress.items == 2
    runs = [task.run(job, given) for task in tasks]
    assert (runs[-1].output["value"], len(calls)) == (["ABOUT ANT", "ABOUT CAT"], 3)


class Dying(MemoryStore):
    def __init__(self, blobs, changes_left):
        super().__init__(blobs)
        self.changes_left = changes_left

    def write(self, name, data):
        self._die(lambda: self.blobs.update({name: data[: len(data) // 2]}))
        super().write(name, data)

    def delete(self, name):
        if name in self.blobs:
            self._die(tuple)
        super().delete(name)

    def _die(self, last_act):
        self.changes_left -= 1
        if self.changes_left < 0:
            last_act()
            raise KeyboardInterrupt


def test_a_kill_at_any_write_leaves_the_run_whole_and_the_command_can_be_run_again(stored):
    async def job():
        done = await wf.foreach(rows_of_source(), handle, key="id")
        await wf.ask("last")
        return list(done.results)

    asked, changes = stored.run(job).interrupts, 0
    while True:
        blobs = dict(stored.blobs)
        try:
            forget(["8"], Stored(Dying(blobs, changes)).stores)
            break
        except KeyboardInterrupt:
            changes += 1
        resumed = Stored(MemoryStore(dict(blobs))).run(job, answer=asked).output["value"]
        assert resumed in (["ABOUT ANT", "ABOUT CAT"], ["ABOUT ANT", "ABOUT ZEBRA", "ABOUT CAT"])
        forget(["8"], Stored(MemoryStore(blobs)).stores)
        assert (places_of("zebra", blobs.values()), len(calls)) == ([], 3)
    assert changes > 20


def test_a_document_goes_on_without_the_item(tmp_path, runtime):
    steps = [call("work"), ask("review", to="state.seen", read="context.loop_item.note")]
    flow = document(loop("each", steps, active=3, key="id", interrupt="park"))
    made, options = Calls(), {"store": tmp_path}
    runtime.execute(flow, {"items": ROWS}, {"work": made}, **options)
    assert (
        CliRunner().invoke(app, ["forget", "8", "--store", str(tmp_path), "--yes"]).exit_code == 0
    )
    run = runtime.execute(flow, {"items": ROWS}, {"work": made}, **options)
    assert ([q.payload["value"] for q in run.interrupts], len(made)) == (
        ["about ant", "about cat"],
        3,
    )
    assert places_of("zebra", (file.read_bytes() for file in tmp_path.iterdir())) == []


@pytest.mark.parametrize(("typed", "is_gone"), [("", False), ("n\n", False), ("Yes\n", True)])
def test_the_command_says_what_it_will_remove_and_asks(tmp_path, typed, is_gone):
    wf.execute_workflow(wf.workflow(keyed), {"rows": ROWS}, store=tmp_path)
    done = CliRunner().invoke(app, ["forget", "8", "--store", str(tmp_path)], input=typed)
    assert "To remove: items: 1," in done.stdout
    assert "This command cannot reach:" in done.stdout
    left = places_of("zebra", (file.read_bytes() for file in tmp_path.iterdir()))
    assert (done.exit_code == 0, left == []) == (is_gone, is_gone)


def test_a_run_that_is_running_is_refused(tmp_path):
    began, may_end = threading.Event(), threading.Event()

    @wf.workflow
    async def job():
        await keyed(ROWS)
        await wf.call(lambda: began.set() or may_end.wait(30))

    (
        running := threading.Thread(target=lambda: wf.execute_workflow(job, {}, store=tmp_path))
    ).start()
    began.wait(30)
    done = CliRunner().invoke(app, ["forget", "8", "--store", str(tmp_path), "--yes"])
    may_end.set()
    running.join()
    assert "is running. Stop it or let it end" in str(done.exception)
