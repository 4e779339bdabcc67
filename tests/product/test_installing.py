"""The package as users get it: outside the checkout, in a fresh environment."""

import json
import subprocess
import sys
import zipfile

import pytest

from dev.private_airflow import BIN, ROOT, PrivateAirflow
from tests.support.manual import write_files


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, input="", **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("processor", ["x86_64", "aarch64"])
# Airflow's own dependencies have no wheels for a glibc older than 2.28.
@pytest.mark.parametrize("system", ["manylinux_2_28", "unknown-linux-musl"])
def test_every_dependency_has_a_wheel_where_airflows_do(processor, system):
    target = ("--python", sys.executable, "--python-platform", f"{processor}-{system}")
    options = ("--only-binary", ":all:", "--constraint", ROOT / "constraints.txt")
    assert "msgspec==" in run(
        BIN / "uv", "pip", "compile", ROOT / "pyproject.toml", *target, *options
    )


def test_an_installed_copy_runs_workflows_and_serves_its_pages(tmp_path):
    run(BIN / "uv", "build", "--python", sys.executable, "--out-dir", tmp_path, ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    assert {"wf_core/py.typed", "wf_airflow/py.typed"} <= set(zipfile.ZipFile(wheel).namelist())
    scripts, dags = tmp_path / "env/bin", tmp_path / "dags"
    run(BIN / "uv", "venv", "--python", sys.executable, scripts.parent)
    options = ("--compile-bytecode", "--constraint", ROOT / "constraints.txt")
    run(BIN / "uv", "pip", "install", "--python", scripts / "python", *options, wheel)
    dags.mkdir()
    write_files(ROOT / "README.md", dags)
    write_files(ROOT / "docs/tutorial.md", dags)

    given = json.dumps({"tickets": ["an invoice"]})
    output = run(scripts / "wf", "run", dags / "tickets.py", "--input", given, cwd=tmp_path)
    assert json.loads(output)["topics"] == ["billing"]

    with PrivateAirflow(tmp_path / "home", dags, {"PYTHONPATH": ""}, bin_folder=scripts) as airflow:
        assert "wf-airflow" in json.dumps(airflow.api("GET", "providers"))
        assert "wf_airflow" in json.dumps(airflow.api("GET", "plugins"))
        run_id = airflow.trigger("lengths")
        assert airflow.wait_for_run("lengths", run_id) == "success"
        assert airflow.xcom("lengths", run_id, "lengths") == {"lengths": [3, 5], "failures": []}
        page = airflow.client().get(f"/wf/dags/lengths/dagRuns/{run_id}/tasks/lengths").text
        assert "/wf/static/style.css" in page
        assert "--accent" in airflow.client().get("/wf/static/style.css").text

        # `dag.test()` runs the task in the command's own process.
        airflow.stop("scheduler")
        assert "Run completed" in airflow.cli("dags", "test", "lengths").stdout
