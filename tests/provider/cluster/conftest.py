"""The topology of docker-compose.yml, run natively: its settings and commands, at other addresses.

It also has a URL prefix, and users whose rights differ by DAG.
"""

import re
import subprocess
from contextlib import contextmanager

import pytest
from ruamel.yaml import YAML

from dev.private_airflow import ROOT, PrivateAirflow, free_port, listens
from tests.support.live import deploy, postgres, program, service, settings_for

PREFIX = "/team/airflow"


def compose_services(replacements):
    text = re.sub(r"\$\{\w+:-([^}]*)\}", r"\1", (ROOT / "docker-compose.yml").read_text())
    for old, new in {**replacements, "$$": "$"}.items():
        text = text.replace(old, new)
    return YAML(typ="safe").load(text)["services"]


@contextmanager
def redis(log):
    port = free_port()
    command = [program("redis-server"), "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with service(command, lambda: listens(port), log):
        yield port


class Cluster(PrivateAirflow):
    def __init__(self, home, settings, database_port, broker_port):
        super().__init__(home, deploy(home), settings, prefix=PREFIX)
        self.services = compose_services(
            {
                "postgres:5432": f"127.0.0.1:{database_port}",
                "wf-database:5432": f"127.0.0.1:{database_port}",
                "redis:6379": f"127.0.0.1:{broker_port}",
                "http://localhost:8080": self.url,
                "http://api-server:8080": self.url,
                "/opt/airflow": str(home),
            }
        )
        self.env |= self.services["init"]["environment"] | {"WF_ADMIN_PASSWORD": self.password}
        address = self.components["api-server"][1:]
        self.components = {
            name: list(given["command"])
            for name, given in self.services.items()
            if "init" in given.get("depends_on", ())
        }
        self.components["api-server"] += address
        for name in ("worker-1", "worker-2"):
            self.components[name] += ["--celery-hostname", name, "--pid", f"{home / name}.pid"]

    def prepare(self):
        done = subprocess.run(
            self.services["init"]["command"], env=self.env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr

    def add_user(self, name, permissions):
        actions = [{"action": {"name": a}, "resource": {"name": r}} for a, r in permissions]
        person = {"first_name": name, "last_name": name, "email": f"{name}@example.com"}
        for path, body in {
            "roles": {"name": name, "actions": actions},
            "users": {"username": name, "password": self.password, "roles": [{"name": name}]},
        }.items():
            response = self.client().post(
                f"/auth/fab/v1/{path}", json=body | (person if path == "users" else {})
            )
            assert response.is_success, response.text


@pytest.fixture(scope="package")
def airflow(tmp_path_factory, s3):
    home = tmp_path_factory.mktemp("cluster")
    with postgres(home / "postgres.log") as database, redis(home / "redis.log") as broker:
        database.create("airflow")
        database.create("wf")
        cluster = Cluster(home, settings_for(s3), database.port, broker)
        cluster.env["AIRFLOW__WF_AIRFLOW__TRUSTED_STORES"] += ",s3://moto@runs/prefix"
        with cluster:
            yield cluster
