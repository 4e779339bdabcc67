"""The script with which users replace the builder. It runs on the last release that had one."""

import json
import os
import subprocess
import sys

import pytest

from dev.private_airflow import ROOT
from dev.releases import LATEST, extract

TOP = """
from pydantic import BaseModel, SecretStr, field_validator
from wf_core import flow, node

class Doubled(BaseModel):
    number: int

    @field_validator("number")
    @classmethod
    def double(cls, number):
        return 2 * number

@node
def work(text: str = "", data: bytes = b"", key: SecretStr = None, given: Doubled = None):
    return {}

@flow.workflow
"""


@pytest.fixture(scope="module")
def save(tmp_path_factory):
    folder = extract(LATEST, tmp_path_factory.mktemp("release"))

    def save(source):
        (folder / "dag.py").write_text(TOP + source)
        command = [sys.executable, ROOT / "dev/save_built_workflow.py", "dag.py", "job"]
        env = os.environ | {"PYTHONPATH": str(folder)}
        return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)

    return save


def test_a_workflow_is_printed_as_a_document(save):
    document = json.loads(save("def job(text: str): work(text)").stdout)
    assert [step["node"] for step in document["nodes"]] == ["work"]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("def job(): work(data=b'a')", 'the step "work" has a fixed value'),
        ("def job(): work(key=SecretStr('made up'))", 'the step "work" has a fixed value'),
        ("def job(): work(given=Doubled(number=1))", 'the step "work" has a fixed value'),
        ("def job(given: Doubled): work(given=given)", "the input has a validator"),
        ("def job(): flow.ask('check', answer=Doubled)", 'the answer to "check" has a validator'),
    ],
)
def test_a_workflow_whose_document_would_give_other_results_is_refused(save, source, cause):
    refused = save(source)
    assert cause in refused.stderr
    assert refused.stdout == ""
