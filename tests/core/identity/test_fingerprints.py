"""Which edits make a cached handler another one."""

import importlib
import itertools
import sys

import pytest

from wf_core.handlers.marks import handler_of
from wf_core.identity.carried import Inspector

MODULE = """
import dataclasses, enum, functools, logging, os, re, string, threading, uuid
from typing import Annotated, Literal, TypedDict, get_args
from pydantic import AfterValidator, BaseModel, Field, TypeAdapter
import wf_core as wf
Text = str
{}

@wf.node(cache=60)
async def work(text: Text){}:
    {}
"""
_numbers = itertools.count()


@pytest.fixture
def fingerprint_of(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)

    def fingerprint_of(word, top, code, hint=""):
        (tmp_path / "prompts.py").write_text(f"PROMPT = {word!r}\ndef build(): return {word!r}")
        sys.modules.pop("prompts", None)
        name = f"edited_{next(_numbers)}"
        (tmp_path / f"{name}.py").write_text(MODULE.format(top, hint, code).replace("WORD", word))
        importlib.invalidate_caches()
        callee = handler_of(importlib.import_module(name).work).callee
        return Inspector().fingerprint(callee.function, callee.result)

    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    return fingerprint_of


EDITS = {
    "its own code": ("", "return 'WORD'"),
    "a constant": ("P = 'WORD'", "return P"),
    "a list": ("P = ['a', ['WORD']]", "return P"),
    "a dict's order": ("P = dict.fromkeys(sorted(['mid', 'WORD']) + ['old', 'a'])", "return P"),
    "a set": ("P = {'a', 'WORD'}", "return P"),
    "a helper": ("def h(): return 'WORD'", "return h()"),
    "a helper's constant": ("P = 'WORD'\ndef g(): return P\ndef h(): return g()", "return h()"),
    "a helper's default": ("P = 'WORD'\ndef h(p=P): return p", "return h()"),
    "a memoised helper": ("@functools.cache\ndef h(): return 'WORD'", "return h()"),
    "another handler's version": ("@wf.node(version='WORD')\ndef h(): pass", "return h()"),
    "another module": ("import prompts", "return prompts.PROMPT"),
    "an import inside it": ("", "from prompts import PROMPT; return PROMPT"),
    "a module that it imports": ("", "import prompts; return prompts.build()"),
    "a dict of functions": ("def h(): return 'WORD'\nP = {'a': h}", "return P[text]()"),
    "the keys of patterns": ("P = {re.compile('WORD'): 1}", "return list(P)"),
    "a key beside a tally": ("P = {'n': 0, 'p': 'WORD'}", "P['n'] += 1; return str(P)"),
    "a copy that it changes": ("P = ['WORD']", "p = P; p = p.copy(); p.append(1); return p"),
    "an enum": ("class T(enum.Enum):\n    A = 'WORD'", "return [t.value for t in T]"),
    "a class's constant": ("class C:\n    P = 'WORD'", "return C.P"),
    "a __str__": ("class C:\n    def __str__(self): return 'WORD'", "return str(C())"),
    "a method by getattr": ("class C:\n    def on(self): return 'WORD'", "getattr(C(), text)()"),
    "an object with a setter": (
        "class C:\n    def set(self, p): self.p = p\nc = C()\nc.set('WORD')",
        "return vars(c)",
    ),
    "a model's default": ("class M(BaseModel):\n    a: str = 'WORD'", "return M().a"),
    "a dataclass": ("@dataclasses.dataclass\nclass M:\n    a: str\nm = M('WORD')", "return str(m)"),
    "a template": ("P = string.Template('WORD')", "return P.substitute()"),
    "a jinja template": ("import jinja2\nP = jinja2.Template('WORD')", "return P.render()"),
    "a bound format": ("P = 'WORD'.format", "return P()"),
    "a partial": ("P = functools.partial(print, end='WORD')", "return P()"),
    "a data frame": ("import pandas\nP = pandas.DataFrame({'a': ['WORD']})", "return P.a[0]"),
    "a client's URL": (
        "import fsspec\nP = fsspec.filesystem('dir', path='/WORD', target_protocol='memory')",
        "P.ls('')",
    ),
    "an argument's method": (
        "class Text(BaseModel):\n    def a(self): return self.b()\n    def b(self): return 'WORD'",
        "return text.a()",
    ),
    "an argument's property": (
        "class Text(BaseModel):\n    @property\n    def a(self): return 'WORD'",
        "return text.a",
    ),
    "a Literal": ("P = Literal['a', 'WORD']", "return get_args(P)"),
    "an adapter's model": (
        "class M(BaseModel):\n    a: str = Field(description='WORD')\nP = TypeAdapter(list[M])",
        "return P.json_schema()",
    ),
    "a singledispatch": (
        "@functools.singledispatch\ndef h(a): pass\nh.register(str, lambda a: 'WORD')",
        "return h(text)",
    ),
    "a query": ("import sqlalchemy as s\nP = s.select(s.literal('WORD'))", "return P"),
    "a template in a loader": (
        "import jinja2\nP = jinja2.Environment(loader=jinja2.DictLoader({'a': 'WORD'}))",
        "return P.get_template('a')",
    ),
    "a client's header": ("import httpx\nP = httpx.Client(headers={'A': 'WORD'})", "P.get(text)"),
    "a client's login": ("import httpx\nP = httpx.Client(auth=('a', 'WORD'))", "P.get(text)"),
    "a session's header": (
        "import requests\nP = requests.Session()\nP.headers['A'] = 'WORD'",
        "P.get(text)",
    ),
    "the result's description": (
        "class M(BaseModel):\n    a: str = Field(description='WORD')",
        "pass",
        " -> list[M]",
    ),
    "the result's validator": (
        "def v(a): return 'WORD'\nclass M(BaseModel):\n    a: Annotated[str, AfterValidator(v)]",
        "pass",
        " -> M",
    ),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_an_edit_changes_the_code_of_a_handler_and_undoing_it_changes_it_back(fingerprint_of, edit):
    old, new = fingerprint_of("old", *edit), fingerprint_of("new", *edit)
    assert old.code != new.code
    assert old.carried == new.carried
    assert old == fingerprint_of("old", *edit)


NO_EDITS = {
    "a comment": ("", "return 1  # WORD"),
    "a hint inside it": ("WORD = int", "number: WORD = 1"),
    "a constant that it does not read": ("P = 'WORD'", "return 1"),
    "a key that it does not read": ("P = {'a': 1, 'b': 'WORD'}", "return P['a']"),
    "a tally": ("P = ['WORD']", "P.append(1); return len(P)"),
    "a tally of a helper": ("P = ['WORD']\ndef h(log): log.append(1)", "h(P)"),
    "a memo": ("P = {'WORD': 1}", "P[text] = 1; return P"),
    "a counter": ("P = len('WORD') + id(re)\ndef h():\n    global P\n    P += 1", "h(); return P"),
    "a method of an argument that it does not call": (
        "class Text(BaseModel):\n    def other(self): return 'WORD'",
        "return text",
    ),
    "a client's own version": (
        "import httpx\nP = httpx.Client(headers={'User-Agent': 'WORD'})",
        "P.get(text)",
    ),
    "a logger": ("log = logging.getLogger('WORD')", "log.info(text)"),
    "a lock": ("P = threading.Semaphore(ord('WORD'[0]))", "with P: pass"),
    "the environment": ("", "return os.environ"),
}


@pytest.mark.parametrize("edit", NO_EDITS.values(), ids=NO_EDITS)
@pytest.mark.slow
def test_what_cannot_change_a_result_is_no_edit(fingerprint_of, edit, monkeypatch):
    old = fingerprint_of("old", *edit)
    monkeypatch.setenv("SOMETHING", "new")
    assert old == fingerprint_of("new", *edit)


SETTINGS = {"model": "small", "labels": list(range(10_000))}


def reads_settings():
    return SETTINGS["model"], SETTINGS["labels"]


def test_a_constant_that_changes_during_a_run_is_seen_at_the_next_call(monkeypatch):
    inspector = Inspector()
    first = inspector.fingerprint(reads_settings, None)
    assert inspector.fingerprint(reads_settings, None) is first
    monkeypatch.setitem(SETTINGS, "labels", SETTINGS["labels"].copy())
    assert inspector.fingerprint(reads_settings, None) == first
    SETTINGS["labels"].append(-1)
    second = inspector.fingerprint(reads_settings, None)
    monkeypatch.setitem(SETTINGS, "model", "large")
    assert len({first, second, inspector.fingerprint(reads_settings, None)}) == 3
