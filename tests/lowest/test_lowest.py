"""For `make test-lowest`, whose environment has the lowest versions that we declare."""

import subprocess
from importlib import metadata

from packaging.requirements import Requirement
from packaging.version import Version

from dev.private_airflow import BIN, PrivateAirflow
from tests.support.live import Run, deploy, settings_for


def test_each_dependency_is_installed_at_its_lower_bound():
    needed = [r for r in map(Requirement, metadata.requires("wf-airflow")) if r.marker is None]
    bounds = {r.name: Version(s.version) for r in needed for s in r.specifier if s.operator == ">="}
    assert {r.name: Version(metadata.version(r.name)) for r in needed} == bounds


def test_the_command_prints_its_help():
    assert "--input" in subprocess.check_output([BIN / "wf", "run", "--help"], text=True)


def test_a_dag_asks_is_answered_is_shown_and_is_started_over(tmp_path):
    with PrivateAirflow(tmp_path, deploy(tmp_path), settings_for(s3=None)) as airflow:
        run = Run(airflow, "busy", count=2).reach("deferred")
        run.answer(run.questions(2)).raise_for_status()
        assert (run.succeed().output(), run.repeats()) == ({"seen": [0, 1]}, 0)
        assert "completed" in airflow.client().get(f"/wf{run.path()}").raise_for_status().text

        run.command("start-over")
        assert len(run.questions(2)) == 2
