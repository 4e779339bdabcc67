"""One Airflow for all the tests here: SQLite, the local executor, and a login for each role."""

import socket
import threading

import pytest

from dev.private_airflow import PrivateAirflow
from tests.support.live import deploy, settings_for


@pytest.fixture(scope="package")
def metrics():
    """The port of a StatsD listener, and the lines that it has received."""
    lines = []
    with socket.socket(type=socket.SOCK_DGRAM) as listener:
        listener.bind(("127.0.0.1", 0))

        def listen():
            while data := listener.recv(4096):
                lines.append(data.decode())

        threading.Thread(target=listen, daemon=True).start()
        yield listener.getsockname()[1], lines
        listener.sendto(b"", listener.getsockname())


@pytest.fixture(scope="package")
def airflow(tmp_path_factory, s3, metrics):
    home = tmp_path_factory.mktemp("airflow")
    (deploy(home) / "broken.py").write_text(
        "from airflow.sdk import DAG\nfrom probe import fan_out, operator\n"
        "with DAG('broken'):\n    operator(fan_out(), handlers={'wrok': print})\n"
    )
    settings = settings_for(s3) | {
        "AIRFLOW__WF_AIRFLOW__TRUSTED_STORES": f"file://{home}/runs, s3://moto@runs/prefix",
        "AIRFLOW__CORE__XCOM_BACKEND": "tests.support.xcom_backend.WrappingBackend",
        "AIRFLOW__METRICS__STATSD_ON": "True",
        "AIRFLOW__METRICS__STATSD_HOST": "127.0.0.1",
        "AIRFLOW__METRICS__STATSD_PORT": str(metrics[0]),
        "AIRFLOW__METRICS__METRICS_ALLOW_LIST": r"^wf\.",
    }
    users = {"admin": "admin", "editor": "user", "viewer": "viewer"}
    with PrivateAirflow(home, home / "dags", settings, users=users) as airflow:
        for name, slots in {"licences": 16, "company_api": 8, "small": 2, "eight": 8}.items():
            airflow.api("POST", "pools", {"name": name, "slots": slots})
        yield airflow
