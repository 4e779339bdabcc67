"""What the pages are told of an item's result, and of the causes of failures."""

from collections.abc import Iterable

import pytest
from pydantic import BaseModel, Field, computed_field

import wf_core as wf
from tests.support.documents import APPEND, document, loop, typed
from tests.support.sources import Stored, numbers
from tests.support.stores import MemoryStore
from wf_core.journal.progress import cause_key
from wf_core.runtime.api import stores_in
from wf_core.storage.browsing import Filter, Trace


def results_of(run):
    trace, summary = Trace([run]), run.summary()
    loops = {item["frame_id"]: item["loop"] for _, item in trace.items(Filter(), summary, set())}
    return [result for _, (_, result) in sorted(trace.results(loops, summary, 0).items())]


class Account(BaseModel):
    name: str
    iban: str = Field(json_schema_extra={"trace": False})


@pytest.mark.parametrize("items", [numbers, range])
def test_an_item_has_its_latest_result_without_hidden_fields(items):
    def job_with(name):
        async def each(number) -> Account:
            return Account(name=f"{name}{number}", iban="DE89")

        async def job():
            await wf.foreach(items(2), each)

        return job

    stored = Stored(MemoryStore())
    for name in "aab":
        run = stored.run(job_with(name))
        assert results_of(stored.stored) == [{"name": f"{name}0"}, {"name": f"{name}1"}]
    assert "result" not in {entry.step_type for entry in run.trace}


class Lazy(BaseModel):
    numbers: Iterable[int]


class Faulty(BaseModel):
    @computed_field
    def ratio(self) -> float:
        return 1 / 0


def test_a_result_with_no_json_form_is_shown_as_its_class_and_stays_as_it_is():
    returned = [object(), [Lazy(numbers=[1, 2])], Faulty(), 10**5000]

    async def each(number):
        return returned[number]

    async def job():
        return list((await wf.foreach(range(4), each)).results[1][0].numbers)

    stored = Stored(MemoryStore())
    assert stored.run(job).output == {"value": [1, 2]}
    assert results_of(stored.stored) == ["(object)", "(list)", "(Faulty)", "(int)"]


def test_an_item_of_a_document_has_what_it_has_kept():
    @wf.node
    def double(number: int) -> int:
        return 2 * number

    keep = {"id": "keep", "type": "assign", "output": [{"source": "value", "target": "state.seen"}]}
    kept = {"kind": "array", "items": [{"kind": "path", "path": "state.double"}]}
    keep["input"] = [{"target": "value", "expression": kept}]
    steps = [typed("double", number="context.loop_item"), keep]
    state = {"seen": APPEND, "double": {"scope": "item"}}
    job, store = document(loop("each", steps, active=2), state=state), MemoryStore()
    wf.execute_workflow(job, {"items": [1, 2]}, [double], store=store)
    assert results_of(stores_in(store).open()) == [2, 4]


@pytest.mark.parametrize(
    ("one", "other", "is_same"),
    [
        ("cannot reach a.example", "cannot reach b.example", True),
        ("refused 404", "refused 977", True),
        ("no file /in/a for ops@a.example", "no file /in/b for dev@b.example", True),
        ("order ORD-A17 is unknown", "order ORD-B4 is unknown", True),
        ("can't find 'a', won't go on", "can't find 'b', won't go on", True),
        ("HTTP 404 for order 1", "HTTP 404 for order 2", True),
        ("invalid barcode 123", "invalid barcode 124", True),
        ("parse error: 17 rows left", "parse error: 18 rows left", True),
        ("HTTP 404", "HTTP 500", False),
        ("server returned 404", "server returned 500", False),
        ("<Response [404]>", "<Response [500]>", False),
        ("Error code: 429 - {'a': 1}", "Error code: 401 - {'a': 1}", False),
        ("status_code: 400, model_name: m", "status_code: 503, model_name: m", False),
        (
            "Client error '404 Not Found' for url 'x'",
            "Client error '403 Forbidden' for url 'x'",
            False,
        ),
        ("[Errno 2] failed", "[Errno 13] failed", False),
        ("a.csv, line 3: row.id does not fit", "a.csv, line 4: row.amount does not fit", False),
    ],
)
def test_failures_share_a_cause_unless_they_say_something_else(one, other, is_same):
    assert (cause_key("step", "Error", one) == cause_key("step", "Error", other)) == is_same
