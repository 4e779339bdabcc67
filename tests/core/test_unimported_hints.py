"""Hints that name what only a type checker imports give the same on every version of Python."""

import importlib
import os
import secrets
import sys
import time
import uuid

import pytest

import wf_core as wf
from tests.support.bodies import execute, resume, value_of
from tests.support.documents import call, document
from wf_core import testing
from wf_core.errors import InvalidWorkflowError
from wf_core.identity import libraries
from wf_core.identity.carried import Inspector
from wf_core.identity.reach import Purpose, Reach

# From 3.14 on, Python evaluates hints only when they are read, so such code needs no import.
LAZY_HINTS = "from __future__ import annotations" if sys.version_info < (3, 14) else ""
TOP = """
import dataclasses, functools, typing, xml
from pydantic import BaseModel
from typing_extensions import TypedDict
import wf_core as wf
if typing.TYPE_CHECKING:
    import xml.absent
    from decimal import Decimal
calls = []
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)

    def load(source):
        name = f"hinted_{uuid.uuid4().hex}"
        (tmp_path / f"{name}.py").write_text(LAZY_HINTS + TOP + source)
        importlib.invalidate_caches()
        return importlib.import_module(name)

    return load


DOUBLE = "calls.append(n); return 2 * n"
CALLABLES = {
    "a function": f"def f(n: Decimal) -> Decimal: {DOUBLE}",
    "an async function": f"async def f(n: list[Decimal] | None) -> int: {DOUBLE}",
    "a submodule's name": f"def f(n: xml.absent.Number) -> int: {DOUBLE}",
    "a closure": f"def make():\n def f(n: int) -> Decimal: {DOUBLE}\n return f\nf = make()",
    "a method": f"class C:\n def m(self, n: Decimal): {DOUBLE}\nf = C().m",
    "an object": f"class C:\n def __call__(self, n: Decimal): {DOUBLE}\nf = C()",
    "a partial": f"def g(unit: Decimal, n: int): {DOUBLE}\nf = functools.partial(g, 1)",
    "a decorated function": f"@functools.lru_cache(0)\ndef f(n: Decimal): {DOUBLE}",
    "a dataclass's method": (
        f"@dataclasses.dataclass\nclass C:\n unit: Decimal\n def m(self, n): {DOUBLE}\nf = C(1).m"
    ),
    "a parameter's dataclass": (
        f"@dataclasses.dataclass\nclass C:\n unit: Decimal\ndef f(n: int | C): {DOUBLE}"
    ),
    "a parameter's TypedDict": f"class C(TypedDict):\n unit: Decimal\ndef f(n: int | C): {DOUBLE}",
    "a parameter's named tuple": (
        f"class C(typing.NamedTuple):\n unit: Decimal\ndef f(n: int | C): {DOUBLE}"
    ),
    "a parameter's model": f"class C(BaseModel):\n unit: Decimal\ndef f(n: int | C): {DOUBLE}",
    "a parameter's alias": (
        ("type Unit = Decimal" if sys.version_info >= (3, 12) else "Unit = 'Decimal'")
        + f"\ndef f(n: Unit): {DOUBLE}"
    ),
}


@pytest.mark.parametrize("source", CALLABLES.values(), ids=CALLABLES)
def test_a_call_is_made_once_and_replayed(load, source):
    module = load(source)

    async def job():
        return await wf.call(module.f, 2)

    run = execute(job, store="run")
    assert value_of(run) == 4
    assert value_of(resume(job, run)) == 4
    assert module.calls == [2]


@pytest.mark.parametrize(
    "source",
    [
        "@wf.node\ndef f(n: Decimal): ...",
        "@wf.node(batch=2)\ndef f(n: list[int]) -> list[Decimal]: ...",
        "@wf.workflow\nasync def f(n: Decimal): ...",
    ],
)
def test_a_handler_or_a_workflow_is_refused_with_the_name_to_import(load, source):
    with pytest.raises(InvalidWorkflowError, match=r"hints of f .* 'Decimal' .* import that name"):
        load(source)


@pytest.mark.parametrize(
    "record",
    [
        "@dataclasses.dataclass\nclass C:",
        "class C(TypedDict):",
        "class C(typing.NamedTuple):",
        "class C(BaseModel):",
    ],
)
@pytest.mark.parametrize("handler", ["def f(c: C, n: int): ...", "def f() -> C: ..."])
def test_a_handler_whose_record_has_such_a_field_is_refused(load, record, handler):
    with pytest.raises(InvalidWorkflowError, match="A type hint of f cannot be stored"):
        load(f"{record}\n unit: Decimal\n@wf.node\n{handler}")


def test_a_dataclass_with_such_a_field_is_stored_by_its_values(load):
    module = load("@dataclasses.dataclass\nclass C:\n unit: Decimal\ndef f(): return C(1)")

    async def job():
        return await wf.call(module.f)

    assert execute(job).output == {"unit": 1}


def test_a_plain_handler_of_a_document_runs(load):
    module = load("def f(payload: Decimal, ctx: Decimal): calls.append(payload); return {}")
    wf.execute_workflow(document(call("f", read=None)), {}, [module.f])
    assert module.calls == [{}]


def test_an_estimate_of_tokens_is_used(load):
    module = load(
        "def estimate(n: Decimal): calls.append(n); return 1\n"
        "@wf.node(limit=wf.RateLimit('api', tokens=1000, per=1), tokens=estimate)\n"
        "async def f(n: int): return n"
    )

    async def job():
        return await module.f(2)

    assert value_of(execute(job)) == 2
    assert module.calls == [2]


def test_a_fake_stands_in_for_a_function(load):
    module = load("def real(n: Decimal): return 1\ndef fake(n: Decimal): return 2")

    @wf.workflow
    async def job():
        return await wf.call(module.real, 0)

    assert testing.run(job, fakes={module.real: module.fake}).output == {"value": 2}


@pytest.mark.parametrize(
    "source",
    [
        "def h(a: Decimal, b): ...\np = functools.partial(h, 'WORD')\ndef f(): return p(1)",
        "@dataclasses.dataclass\nclass C:\n a: Decimal\nc = C('WORD')\ndef f(): return str(c)",
        "class C(TypedDict):\n a: Decimal\ndef f(): return C(a='WORD')",
        "def f():\n def h(a: Decimal) -> Decimal: return 'WORD'\n return h(1)",
    ],
    ids=["a partial", "a dataclass", "a TypedDict", "an inner function"],
)
def test_the_cache_sees_an_edit(load, source):
    def fingerprint(word):
        return Inspector().fingerprint(load(source.replace("WORD", word)).f, None)

    assert fingerprint("old") == fingerprint("old")
    assert fingerprint("old") != fingerprint("new")


@pytest.mark.parametrize(
    "source",
    [
        "class Client:\n def __init__(self, url: Decimal): self.url = url",
        "@dataclasses.dataclass\nclass Client:\n url: Decimal",
        "@dataclasses.dataclass\nclass Client:\n url: str",
    ],
)
def test_the_settings_of_a_librarys_object_are_found(load, source):
    assert libraries.settings_of(load(source).Client("a")) == {"url": "a"}


CUSTOMER = """
from pydantic import Field
class Customer(BaseModel):
    phone: str = Field(json_schema_extra={"trace": False})
"""


@pytest.mark.parametrize(
    "source",
    [
        "@dataclasses.dataclass\nclass C:\n customer: Customer\n unit: Decimal | None = None\n"
        "def f(): return C(Customer(phone='5550100'))",
        "class C(BaseModel):\n customer: Customer\n"
        "def f(unit: Decimal = 0) -> C: return C(customer={'phone': '5550100'})",
    ],
    ids=["a dataclass", "a function"],
)
def test_the_other_hints_still_count(load, source):
    module = load(CUSTOMER + source)

    async def job():
        return type((await wf.call(module.f)).customer).__name__

    run = execute(job)
    assert value_of(run) == "Customer"
    assert "5550100" not in repr(run.trace)


def test_a_loops_results_are_stored_by_the_return_hint(load, tmp_path):
    module = load(
        "class Shown(BaseModel):\n name: str\nclass Whole(Shown):\n password: str\n"
        "async def f(n: Decimal) -> Shown: return Whole(name='a', password='made up')"
    )

    async def job():
        await wf.foreach([1], module.f, into="out.csv")

    assert execute(job).status == "completed"
    (part,) = (tmp_path / "out.csv").glob("part*")
    assert part.read_text(encoding="utf-8-sig").split() == ["name", "a"]


@pytest.mark.parametrize("function", [time.time, os.getpid, secrets.token_hex])
def test_a_call_of_pythons_own_function_does_not_depend_on_its_parameters(function):
    async def job():
        await wf.call(function)

    assert [entry.resolved_input for entry in execute(job).trace] == [{"args": []}]


def test_the_cache_does_not_read_how_python_wraps_a_dataclasss_methods(load):
    module = load("@dataclasses.dataclass\nclass C:\n a: int\ndef f() -> C: return C(1)")
    reach = Reach(Purpose.CACHE)
    reach.add_callable(module.f)
    assert {leaf.name for leaf in reach.leaves}.isdisjoint({"fillvalue", "repr_running"})
