"""What the cache does after an edit, and with results that must not be used again."""

import asyncio
import functools
import shutil
from pathlib import Path

import httpx
import pytest
from pydantic import BaseModel, SecretStr
from typer.testing import CliRunner

import wf_core as wf
from tests.core.storage.samples import carrying
from tests.support.bodies import answer_all, execute, resume, value_of
from tests.support.documents import call, document, loop
from tests.support.paying import DAY, each_of, results_of, sql
from wf_core.cli.app import app
from wf_core.errors import DatabaseError

PROMPT = "old"
FEW = wf.RunLimits(max_repeats=2, max_active_calls=1)
paid = []


@pytest.fixture(autouse=True)
def _nothing_paid():
    paid.clear()


@pytest.fixture
def edit(monkeypatch):
    def edit(prompt):
        monkeypatch.setitem(globals(), "PROMPT", prompt)
        paid.clear()

    return edit


@wf.node(cache=DAY)
async def classify(number: int) -> str:
    paid.append(number)
    return PROMPT


def night(database, numbers=range(6), handler=classify, limits=FEW):
    return execute(each_of(handler, list(numbers)), database=database, limits=limits)


def keep(database, *flags):
    return CliRunner().invoke(app, ["cache", "--database", database, "--keep", *flags])


def test_an_edit_gives_new_results_and_undoing_it_finds_the_old_ones(database, edit):
    night(database, [1, 2])
    edit("new")
    assert night(database, [1, 2]).output["results"] == ["new"] * 2
    edit("old")
    assert night(database, [1, 2]).output["results"] == ["old"] * 2
    assert paid == []


def test_an_edit_stops_at_max_repeats_and_the_stop_names_it(database, edit):
    night(database)
    edit("new")
    error = night(database).error
    assert 'the cached handler "classify" has changed: the constant PROMPT.' in error
    assert "wf cache --keep" in error
    assert "If PROMPT differs in each run, as today's date does, pass it" in error
    assert paid == [0, 1]


def test_only_calls_that_the_old_code_had_made_count(database, edit):
    night(database, [0, 1])
    edit("new")
    assert night(database).output["results"] == ["new"] * 6


def test_an_agreement_to_pay_holds_for_later_runs_of_that_code_only(database, edit):
    night(database, range(12))
    edit("new")
    stopped, more = night(database), wf.RunLimits(max_repeats=6)
    done = resume(each_of(classify, list(range(6))), stopped, database=database, limits=more)
    assert done.output["results"] == ["new"] * 6
    assert night(database, range(12)).output["results"] == ["new"] * 12
    edit("newer")
    assert "max_repeats" in night(database).error


def test_going_on_with_the_same_limit_is_no_agreement(database, edit):
    night(database, range(12))
    edit("new")
    stopped = night(database, range(4))
    resume(each_of(classify, list(range(4))), stopped, database=database, limits=FEW)
    assert "max_repeats" in night(database, range(12)).error


def test_keeping_the_old_results_holds_for_later_runs_and_later_edits_can_keep_them(database, edit):
    night(database, range(12))
    for prompt in ("new", "newer"):
        edit(prompt)
        assert "max_repeats" in night(database).error
        assert '"classify" of job keeps its old results' in keep(database).output
        paid.clear()
        assert night(database, range(13)).output["results"][2:12] == ["old"] * 10
        assert paid == ([12] if prompt == "new" else [])


def test_keeping_takes_no_result_that_someone_has_paid_to_replace(database, edit):
    night(database, range(12))
    edit("new")
    night(database, limits=wf.RunLimits())
    edit("newer")
    night(database)
    keep(database)
    assert night(database, range(8)).output["results"][2:] == ["new"] * 4 + ["newer"] * 2


def test_keep_says_when_no_edit_waits_or_several_workflows_do(database, edit):
    def nights():
        for name in ("one", "two"):
            job = each_of(classify, list(range(6)))
            job.__name__ = name
            run = wf.execute_workflow_result_async(
                wf.workflow(job), {}, database=database, limits=FEW
            )
            yield asyncio.run(run).status

    assert list(nights()) == ["completed"] * 2
    assert "no such edit of a cached handler waits" in str(keep(database).exception)
    edit("new")
    assert list(nights()) == ["failed"] * 2
    assert "Edits in one, two wait" in str(keep(database).exception)
    assert isinstance(keep(database, "--remove").exception, DatabaseError)
    keep(database, "--scope", "two")
    assert list(nights()) == ["failed", "completed"]


class Client:
    def __init__(self, setting):
        self.setting = setting

    @wf.node(cache=DAY)
    async def ask(self, number: int) -> str:
        paid.append(number)
        return repr(self.setting)


async def translate(number: int, language: str) -> str:
    paid.append(number)
    return language


@pytest.mark.parametrize(
    "make",
    [
        lambda word: Client(word).ask,
        lambda word: Client({"labels": [word]}).ask,
        lambda word: Client(SecretStr(word)).ask,
        lambda word: wf.node(cache=DAY)(functools.partial(translate, language=word)),
        lambda word: wf.node(cache=DAY, version=word)(classify.__wrapped__),
    ],
)
def test_other_carried_values_and_a_new_version_are_ordinary_misses(database, make):
    for word in ("one", "two", "one"):
        assert night(database, handler=make(word)).error is None
    assert len(paid) == 12


def test_an_edit_that_reads_another_carried_value_stops_too(database):
    def handlers(tone):
        async def before(number: int) -> str:
            return "label"

        async def after(number: int) -> str:
            return tone

        return (wf.node(name="label", cache=DAY)(each) for each in (before, after))

    before, after = handlers("dry")
    night(database, handler=before)
    assert "cannot be kept" in night(database, handler=after).error


def test_two_handlers_of_one_name_in_one_run_are_no_edit(database):
    def make(helper):
        @wf.node(cache=DAY)
        async def work(number: int) -> int:
            return helper(number)

        return work

    double, negate = make(lambda number: 2 * number), make(lambda number: -number)

    async def job():
        return [(await wf.foreach(range(6), each)).results[5] for each in (double, negate)]

    assert value_of(execute(job, database=database, limits=FEW)) == [10, -5]


def test_a_document_sees_an_edit_too(runtime, database, edit):
    @wf.node(cache=DAY)
    def work(value: int) -> str:
        return PROMPT

    workflow = document(loop("each", [call("work", to="state.seen")]))
    given = {"items": list(range(6))}
    runtime.execute(workflow, given, [work], database=database)
    edit("new")
    run = runtime.execute(workflow, given, [work], database=database, limits=FEW)
    assert "the constant PROMPT" in run.error


def test_a_result_is_not_cached_if_a_constant_changed_during_its_call(database, edit):
    async def job():
        result = classify(1)
        edit("new")
        return await result

    assert value_of(execute(job, database=database)) == "new"
    edit("old")
    assert results_of(classify, [1], database) == ["old"]


def test_the_order_of_a_dict_counts_for_the_cache_and_for_batches(database):
    class Query(BaseModel):
        order: dict[str, int]

    @wf.node(cache=DAY)
    async def columns(query: Query | dict[str, int]) -> str:
        return "".join(getattr(query, "order", query))

    @wf.node(batch=10)
    async def rows(numbers: list[int], order: dict[str, int]) -> list[str]:
        return ["".join(order)] * len(numbers)

    async def each(text):
        order = dict.fromkeys(text, 0)
        return [await columns(order), await columns(Query(order=order)), await rows(0, order)]

    assert results_of(each, ["ab", "ba"], database) == [["ab"] * 3, ["ba"] * 3]


@wf.node(cache=DAY)
async def sample(prompt: str) -> int:
    paid.append(prompt)
    return len(paid)


@pytest.mark.parametrize("together", [False, True])
def test_each_equal_call_of_an_item_has_its_own_entry_and_items_share_them(database, together):
    async def vote(_):
        if together:
            return sorted(await asyncio.gather(*(sample("a") for _ in range(3))))
        return [await sample("a") for _ in range(3)]

    for _ in range(2):
        assert results_of(vote, [1, 2], database) == [[1, 2, 3]] * 2
    assert len(paid) == 3


def test_a_sample_that_is_taken_after_a_resume_is_a_new_one(database):
    async def job():
        first = await sample("a")
        await wf.ask("go on")
        return [first, await sample("a")]

    run = execute(job, database=database)
    assert value_of(answer_all(job, run, database=database)) == [1, 2]


def test_equal_calls_of_a_documents_item_and_equal_questions_have_their_own_too(database):
    @wf.node(cache=DAY)
    def work(value: str) -> int:
        paid.append(value)
        return len(paid)

    twice = document(loop("each", [call(name, "work", to="state.seen") for name in "ab"]))
    run = wf.execute_workflow(twice, {"items": ["x", "x"]}, [work], database=database)
    assert run.output["seen"] == [1, 2, 1, 2]

    async def job():
        return [(await wf.ask("sign", cache=DAY)).outcome for _ in range(2)]

    assert answer_all(job, execute(job, database=database), database=database).interrupts


def test_the_bodys_next_try_of_a_failed_call_takes_its_entry(database):
    errors = [ConnectionError()]

    @wf.node(cache=DAY)
    async def flaky() -> int:
        paid.append("call")
        if errors:
            raise errors.pop()
        return 1

    async def job():
        try:
            return await flaky()
        except ConnectionError:
            return await flaky()

    assert [value_of(execute(job, database=database)) for _ in range(2)] == [1, 1]
    assert len(paid) == 2


def test_a_call_that_was_undone_leaves_the_cache(database):
    @wf.node(cache=DAY)
    async def book(who: str) -> int:
        paid.append(who)
        return len(paid)

    @wf.node(undoes=book)
    async def cancel(booking: int) -> None:
        pass

    async def job(cancels: bool):
        kept, booking = await book("south"), await book("north")
        await wf.ask("go on")
        if cancels:
            await cancel(booking)
        return [kept, booking]

    def run(cancels):
        waiting = execute(job, {"cancels": cancels}, database=database)
        return value_of(answer_all(job, waiting, database=database))

    assert [run(True), run(False), run(False)] == [[1, 2], [1, 3], [1, 3]]


@pytest.fixture
def released(tmp_path, monkeypatch):
    """Runs a body on the database that the release with schema 1 has left."""
    monkeypatch.setattr(carrying, "calls", [])
    sample = Path(carrying.__file__).with_name("version-2") / "carrying/database.sqlite"
    database = shutil.copy(sample, tmp_path)

    def run(each, limits=FEW):
        job = each_of(each, ["a", "bb"])
        job.__name__ = "carrying"
        given = {"database": database, "limits": limits}
        return asyncio.run(wf.execute_workflow_result_async(wf.workflow(job), {}, **given))

    run.database = database
    return run


def test_entries_of_schema_1_are_bound_to_the_code_that_first_runs(released, monkeypatch):
    first = released(carrying.cached_calls).output["results"]
    assert first[0] == ["pl a", "price north a", "small a", "large a", "dry a b a", "label a"]
    assert carrying.calls == []
    assert sql(f"sqlite:///{released.database}", "SELECT version FROM wf_schema") == [(2,)]

    monkeypatch.setattr(carrying, "PROMPT", "new")
    assert "the constant PROMPT" in released(carrying.label, wf.RunLimits(max_repeats=0)).error
    keep(released.database)
    assert released(carrying.label).output["results"] == ["label a", "label bb"]


def test_entries_of_schema_1_are_bound_to_what_that_callable_carries_too(released):
    released(carrying.Shop("north").price)
    assert released(carrying.Shop("south").price).output["results"][0] == "price south a"


def test_an_items_second_equal_call_has_no_entry_of_schema_1_and_that_counts(released):
    async def twice(text):
        return await carrying.label(text), await carrying.label(text)

    error = released(twice, wf.RunLimits(max_repeats=0)).error
    assert "each equal call of an item now has an entry of its own" in error
    assert carrying.calls == []
    assert released(twice).error is None
    assert carrying.calls == ["label a", "label bb"]


class Api:
    def __init__(self, **settings):
        self.http = httpx.Client(base_url="http://127.0.0.1", **settings)

    @wf.node(cache=DAY)
    async def get(self, path: str) -> str:
        paid.append(path)
        return self.http.headers.get("Tenant", "")


def test_clients_are_the_same_if_their_settings_are(database):
    async def each(tenant):
        return await Api(headers={"Tenant": tenant}).get("orders")

    assert results_of(each, ["de", "de"], database) == ["de", "de"]
    assert results_of(each, ["fr"], database) == ["fr"]
    assert len(paid) == 2


def test_clients_that_differ_in_their_cookies_are_refused(database):
    async def each(tenant):
        return await Api(cookies={"session": tenant}).get("orders")

    assert "differ only in self.http" in night(database, ["de", "fr"], each).error


@pytest.mark.parametrize("is_document", [False, True], ids=["body", "document"])
def test_a_run_that_goes_on_after_its_edit_is_undone_has_no_result_of_that_edit(
    database, edit, is_document
):
    @wf.node(cache=DAY)
    async def work(value: int) -> dict[str, str]:
        paid.append(value)
        return {"value": PROMPT}

    job = wf.workflow(each_of(work, list(range(6))))
    workflow = (
        document(loop("each", [call("work", to="state.seen")], active=1)) if is_document else job
    )
    given = {"items": list(range(6))} if is_document else {}
    options = {"database": database, "limits": FEW}
    first = wf.execute_workflow(workflow, given, [work], **options)
    edit("bad")
    with pytest.raises(wf.WorkflowExecutionError, match="max_repeats") as stop:
        wf.execute_workflow(workflow, given, [work], **options)
    assert paid == [0, 1]
    edit("old")
    assert wf.resume_workflow(workflow, stop.value.run, [work], **options).output == first.output
    assert "old" in repr(first.output)
    assert paid == []


def test_a_replayed_call_of_an_old_run_keeps_its_entry_from_another_object(tmp_path, monkeypatch):
    monkeypatch.setattr(carrying, "calls", [])
    sample = Path(carrying.__file__).with_name("version-2") / "carrying"
    sample = shutil.copytree(sample, tmp_path / "carrying")

    async def each(text):
        return [await carrying.Shop(name).price(text) for name in ("north", "south")]

    async def job(texts: list[str]):
        return (await wf.foreach(texts, each, name="handle")).results[0]

    job.__name__ = "carrying"
    given = {"store": sample / "run", "database": sample / "database.sqlite"}
    run = wf.execute_workflow(wf.workflow(job), {"texts": ["a", "bb"]}, **given)
    assert value_of(run) == ["price north a", "price south a"]
