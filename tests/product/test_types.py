"""The docs' code passes the type checkers, and a user's mistake does not."""

import json
import os
import re
import subprocess
import sys

import pytest

from dev.private_airflow import ROOT
from tests.support.live import program
from tests.support.manual import PAGES, write_files

MISTAKES = """
from collections.abc import AsyncIterator, Sequence
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, assert_type
from uuid import UUID, uuid4

from labelling import Label, Ticket, classify, handle

import wf_core as wf


LIMIT = wf.RateLimit("models", requests=10, tokens=1000, per=60)


@wf.node(batch=100, cache=timedelta(days=1), version="v1", limit=LIMIT)
async def embed(texts: list[str], model: str = "small") -> list[list[float]]:
    return [[0.0] for _ in texts]


@wf.node
async def tickets() -> AsyncIterator[Ticket]:
    yield Ticket(id="a", body="b")


@wf.workflow
async def job(ticket: Ticket) -> None:
    label = await classify(ticket.body, "large")
    assert_type(await wf.call(uuid4), UUID)
    assert_type(await wf.call(classify, "a", model="b"), Label)
    assert_type((await wf.foreach([ticket], handle)).results, Sequence[str])
    assert_type((await wf.foreach(wf.read("a.csv", Ticket), handle)).results[0], str)
    assert_type((await wf.foreach(tickets(), handle, into=Path("a.csv"))).count, int)
    assert_type((await wf.foreach([ticket], handle)).failures[0]["message"], str)
    assert_type((await wf.ask("a", draft=label)).payload, Label)
    assert_type((await wf.ask("a", answer=Ticket)).payload, Ticket)
    assert_type((await wf.ask("a")).payload, dict[str, Any])
    assert_type(wf.context().idempotency_key, str)
    await wf.wait(until=await wf.call(datetime.now))

    assert_type(await embed("a", model="large"), list[float])

    await embed(["a"])  # wrong
    await embed("a", model=1)  # wrong
    await classify(1, "large")  # wrong
    await wf.call(classify, "no model")  # wrong
    await wf.foreach([1], handle)  # wrong
    await wf.foreach(wf.read("a.csv"), handle)  # wrong
    await wf.foreach([ticket], handle, on_error="ignore")  # wrong
    print(label.subject)  # wrong
    print((await wf.ask("a", draft=label)).payload.subject)  # wrong
    await wf.wait("soon")  # wrong
    classify("a", "not awaited")  # wrong
"""


def with_mypy(folder):
    command = [sys.executable, "-m", "mypy", "--strict", "--config-file=", "."]
    environment = os.environ | {"MYPYPATH": str(ROOT)}
    return [*command, "--follow-imports=silent"], environment


def with_pyright(folder):
    settings = {"typeCheckingMode": "strict", "extraPaths": [str(ROOT)]}
    (folder / "pyrightconfig.json").write_text(json.dumps(settings))
    # Otherwise it looks for a newer version of itself.
    environment = os.environ | {"PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"}
    return [program("pyright"), "--pythonpath", sys.executable], environment


@pytest.mark.parametrize("checker", [with_mypy, with_pyright], ids=["mypy", "pyright"])
def test_only_the_mistakes_are_type_errors(checker, tmp_path):
    for page in PAGES:
        write_files(page, tmp_path)
    (tmp_path / "mistakes.py").write_text(MISTAKES)
    command, environment = checker(tmp_path)
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    found = set(re.findall(r"(\w+\.py):(\d+)(?::\d+ -|:) error", done.stdout))
    lines = enumerate(MISTAKES.splitlines(), 1)
    wrong = {("mistakes.py", str(number)) for number, line in lines if line.endswith("# wrong")}
    assert found == wrong, done.stdout + done.stderr
