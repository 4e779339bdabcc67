"""A run that the latest release has just stored goes on with today's code."""

import os
import subprocess
import sys

import pytest

from dev.releases import LATEST, extract

PROGRAM = """
from __future__ import annotations
import sys
from typing import TYPE_CHECKING
import wf_core as wf

if TYPE_CHECKING:
    from decimal import Decimal

def make(kind):
    def with_unreadable_hint(amount: Decimal) -> int:
        print("paid")
        return 1
    return with_unreadable_hint

def with_class_of_ours():
    print("paid")
    return wf.NodeResult(outcome="fine")

@wf.workflow
async def job():
    return {"got": repr(await wf.call(%s))}

print(wf.execute_workflow(job, {}, store="run").output["got"])
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return extract(LATEST, tmp_path_factory.mktemp("release"))


@pytest.mark.parametrize("call", ["make(int), 5", "with_class_of_ours"])
def test_its_call_is_not_paid_for_again(call, release, tmp_path):
    (tmp_path / "job.py").write_text(PROGRAM % call)

    def printed(**variables):
        command, env = [sys.executable, "job.py"], os.environ | variables
        return subprocess.check_output(command, cwd=tmp_path, env=env, text=True).splitlines()

    paid, result = printed(PYTHONPATH=str(release))
    assert paid == "paid"
    assert printed() == [result]
