import json
import os
import pty
import re
import signal
import subprocess
import sys

import jsonschema_rs
import pytest

from dev.private_airflow import BIN, ROOT, wait_for

SIGNOFF = [str(ROOT / "dags/licence_signoff.yaml"), "--handlers", str(ROOT / "dags/licences.py")]
PACKAGES = ["--input", '{"packages": ["pydantic"]}']
SLOW = """
import asyncio
from wf_core import foreach, node, workflow

@node
async def work(n: int) -> int:
    print(n, file=open("calls", "a"))
    await asyncio.sleep(0.02)
    if n == 3:
        raise ValueError("no \\x1b[2J three")
    return n

@workflow
async def slow(numbers: list[int]):
    each = await foreach(numbers, work, max_active=2, on_error="collect", name="each")
    return {"all": each.results}
"""


@pytest.fixture
def wf(tmp_path):
    def run(*arguments):
        return subprocess.run(
            [BIN / "wf", *arguments],
            cwd=tmp_path,
            capture_output=True,
            text=True,
            stdin=subprocess.DEVNULL,
        )

    return run


BODY = """
import os
import wf_core as wf

@wf.node
async def work(text: str) -> str:
    return text

async def handle(number):
    return await work(f"{number} {os.environ.get('EDITED')}")

@wf.workflow
async def job():
    done = await wf.foreach(range(3), handle)
    return (await wf.ask("check", draft={"count": done.count, "note": "none"})).payload
"""


@pytest.mark.slow
def test_every_command_takes_a_body(wf, tmp_path, monkeypatch):
    (tmp_path / "job.py").write_text(BODY)
    assert wf("validate", "job.py").stdout == '"job" is valid.\n'
    assert (
        '  s1[["handle"]]\n  s2["work"]\n  s0 --> s1\n  s1 --> s2' in wf("graph", "job.py").stdout
    )
    asking = wf("run", "job.py")
    assert (asking.returncode, 'draft: {"count": 3' in asking.stderr) == (3, True)
    example = re.search(r"\[{.*}\]", asking.stderr)[0]
    (tmp_path / "answers.json").write_text(example.replace("{}", '{"note": "seen"}'))
    done = wf("resume", "job.py", "--answers", "answers.json")
    assert json.loads(done.stdout) == {"count": 3, "note": "seen"}
    monkeypatch.setenv("EDITED", "yes")
    assert "max_repeats is 1" in wf("resume", "job.py", "--max-repeats", "1").stderr


@pytest.mark.slow
def test_validate_lists_every_fault_with_its_line(wf, tmp_path):
    assert wf("validate", *SIGNOFF).returncode == 0
    text = (ROOT / "dags/licence_signoff.yaml").read_text()
    (tmp_path / "a.yaml").write_text(
        text.replace("to: read", "to: reed").replace("node: read_", "node: reed_")
    )
    checked = wf("validate", "a.yaml", *SIGNOFF[1:])
    assert checked.returncode == 1
    assert "a.yaml:27: nodes[1].node" in checked.stderr
    assert "a.yaml:39: edges[0].to" in checked.stderr


@pytest.mark.slow
def test_without_a_terminal_a_run_stops_at_its_question_and_takes_a_file_of_answers(wf, tmp_path):
    assert wf("run", *SIGNOFF, *PACKAGES, "--store", "run").returncode == 3
    (asked,) = json.loads(wf("inspect", "run", "--json").stdout)["questions"]
    (tmp_path / "answers.yaml").write_text(
        f"- {{interrupt_id: '{asked['id']}', outcome: signed, payload: {{name: legal}}}}"
    )
    done = wf("resume", *SIGNOFF, "--store", "run", "--answers", "answers.yaml")
    assert (done.returncode, json.loads(done.stdout)["signed_by"]) == (0, "legal")
    assert "holds a run already" in wf("run", *SIGNOFF, *PACKAGES, "--store", "run").stderr


@pytest.mark.slow
def test_at_a_terminal_a_question_is_asked_until_its_answer_fits(tmp_path):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"singed\nlegal\nsigned\nlegal\n")
    done = subprocess.run(
        [BIN / "wf", "run", *SIGNOFF, *PACKAGES],
        cwd=tmp_path,
        stdin=terminal,
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert 'Did you mean "signed"?' in done.stderr
    assert json.loads(done.stdout)["signed_by"] == "legal"


@pytest.mark.slow
def test_a_run_survives_ctrl_c_and_can_be_inspected(wf, tmp_path):
    (tmp_path / "slow.py").write_text(SLOW)
    command = [BIN / "wf", "run", "slow.py", "--input", json.dumps({"numbers": list(range(150))})]
    with subprocess.Popen(command, cwd=tmp_path, stdin=subprocess.DEVNULL) as running:
        wait_for((tmp_path / "calls").exists, "the first call")
        running.send_signal(signal.SIGINT)
    assert running.returncode == 130

    assert len(json.loads(wf("resume", "slow.py").stdout)["all"]) == 149
    assert len((tmp_path / "calls").read_text().split()) == 150
    (store,) = (tmp_path / ".wf-runs/slow").iterdir()
    shown = wf("inspect", store, "--trace").stdout
    assert "150 of 150 done, of which 1 failed" in shown
    assert "each › 3  work  ValueError: no \\x1b[2J three" in shown
    assert len(json.loads(wf("inspect", store, "--json", "--search", "three").stdout)["trace"]) == 1


@pytest.mark.slow
def test_graph_gives_mermaid_in_which_ids_stay_text(wf, tmp_path):
    odd = 'a"] --> end'
    edges = [{"from": odd, "outcome": "done", "to": "__end__"}]
    (tmp_path / "a.json").write_text(
        json.dumps(
            {"name": "a", "start": odd, "nodes": [{"id": odd, "type": "join"}], "edges": edges}
        )
    )
    assert wf("graph", "a.json").stdout.splitlines() == [
        "flowchart TD",
        "  start(( )) --> s0",
        '  s0["a#34;#93; --#62; end"]',
        '  done(["end"])',
        '  s0 -->|"done"| done',
    ]


def test_the_published_schema_is_current_and_takes_every_conformance_document(wf):
    schema = json.loads((ROOT / "docs/workflow.schema.json").read_text())
    assert json.loads(wf("schema").stdout) == schema
    validator = jsonschema_rs.validator_for(schema, offline=True)
    for path in (ROOT / "tests/core/conformance/cases").glob("*.json"):
        workflow = json.loads(path.read_text())["workflow"]
        validator.validate(workflow)
    assert not validator.is_valid(workflow | {"nodes": [{"id": "a", "type": "nod"}]})


@pytest.mark.slow
def test_running_a_workflow_imports_no_airflow(tmp_path):
    command = [sys.executable, "-X", "importtime", BIN / "wf", "run", *SIGNOFF, *PACKAGES]
    imports = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, stdin=subprocess.DEVNULL
    ).stderr
    assert "wf_core.machine" in imports
    assert not [
        line
        for line in imports.splitlines()
        if line.startswith("import") and "airflow" in line.split("|")[-1]
    ]


ONE_ITEM = """
from wf_core import foreach, node, workflow

@node
def rows():
    yield from ({"id": name} for name in ("a", "b:1", "bad"))

@node
async def shout(row: dict) -> str:
    print(row["id"], file=open("calls", "a"))
    assert row["id"] != "bad", "a bad row"
    return row["id"].upper()

@workflow
async def job(is_list: bool):
    items = [{"id": name} for name in ("a", "b:1", "bad")] if is_list else rows()
    await foreach(items, shout, key="id", max_active=2, on_error="collect")
"""


@pytest.mark.slow
@pytest.mark.parametrize("is_list", ["true", "false"])
def test_run_with_item_runs_only_that_item_and_anew_each_time(wf, tmp_path, is_list):
    (tmp_path / "job.py").write_text(ONE_ITEM)
    command = "run", "job.py", "--input", f'{{"is_list": {is_list}}}', "--item"

    assert [wf(*command, "b:1").stdout for _ in range(2)] == ['"B:1"\n'] * 2
    failed, missing = wf(*command, "bad"), wf(*command, "b:2")

    assert failed.returncode == missing.returncode == 1
    assert "a bad row" in failed.stderr
    assert 'has no item "b:2". Did you mean "b:1"?' in missing.stderr
    assert (tmp_path / "calls").read_text().split() == ["b:1", "b:1", "bad"]
