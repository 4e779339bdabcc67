"""A stored run of an agent. This fails if a change makes a recorded request another one."""

import shutil
from pathlib import Path

import wf_core as wf
from tests.core.storage.samples import refunds

SAMPLE = Path(refunds.__file__).with_name("version-2") / "refunds"


def test_a_stored_agent_goes_on_with_nothing_repeated(tmp_path):
    store = shutil.copytree(SAMPLE, tmp_path / "run")
    waiting = wf.execute_workflow(refunds.refunds, {}, store=store)
    answers = {question.id: wf.Answer("approve") for question in waiting.interrupts}
    done = wf.resume_workflow(refunds.refunds, waiting, answers=answers)
    assert (done.output, refunds.made) == ({"value": "done"}, ["refund 2", "request 3"])
