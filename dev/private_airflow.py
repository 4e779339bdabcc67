"""A private Airflow for the demo, tests and benchmarks: loopback, a free port, one folder."""

from __future__ import annotations

import json
import os
import secrets
import socket
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self, TypeVar
from urllib.parse import quote

import httpx
import psutil
from cryptography.fernet import Fernet

T = TypeVar("T")

ROOT = Path(__file__).resolve().parent.parent
BIN = Path(sys.executable).parent


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def wait_for(
    condition: Callable[[], T | None], what: str, seconds: float = 120, every: float = 0.25
) -> T:
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Gave up after {seconds:g} s of waiting for {what}.")
        time.sleep(every)
    return found


def end_processes(started: Sequence[subprocess.Popen[bytes]]) -> None:
    """End these processes and all below them, which may be in process groups of their own."""
    family = []
    for process in started:
        with suppress(psutil.NoSuchProcess):
            family += [parent := psutil.Process(process.pid), *parent.children(recursive=True)]
        process.terminate()
    for member in psutil.wait_procs(family, timeout=8)[1]:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    for process in started:
        process.wait()


class PrivateAirflow:
    """SQLite, the local executor and a login, unless `settings` say otherwise."""

    def __init__(
        self,
        home: Path,
        dags: Path,
        settings: Mapping[str, str] | None = None,
        *,
        users: Mapping[str, str] | None = None,
        prefix: str = "",
        bin_folder: Path = BIN,
    ) -> None:
        self.home = home
        self.users = users or {"admin": "admin"}
        self.password = secrets.token_urlsafe(9)
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self._bin = bin_folder
        port = free_port()
        self.url = f"http://127.0.0.1:{port}{prefix}"
        self.components = {
            "api-server": ["api-server", "--host", "127.0.0.1", "--port", str(port)],
            "dag-processor": ["dag-processor"],
            "scheduler": ["scheduler", "--skip-serve-logs"],
            "triggerer": ["triggerer", "--skip-serve-logs"],
        }
        self.env = {
            name: value for name, value in os.environ.items() if not name.startswith("AIRFLOW")
        }
        self.env |= {
            "PATH": f"{bin_folder}{os.pathsep}{os.environ['PATH']}",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
            "AIRFLOW_HOME": str(home),
            "AIRFLOW__API__BASE_URL": f"{self.url}/",
            "AIRFLOW__API_AUTH__JWT_SECRET": secrets.token_urlsafe(64),
            "AIRFLOW__CORE__EXECUTION_API_SERVER_URL": f"{self.url}/execution/",
            "AIRFLOW__CORE__DAGS_FOLDER": str(dags),
            "AIRFLOW__CORE__DAGS_ARE_PAUSED_AT_CREATION": "False",
            "AIRFLOW__CORE__FERNET_KEY": Fernet.generate_key().decode(),
            "AIRFLOW__CORE__LOAD_EXAMPLES": "False",
            "AIRFLOW__CORE__PARALLELISM": "4",
            "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_USERS": ",".join(map(":".join, self.users.items())),
            "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE": str(home / "passwords.json"),
            "AIRFLOW__SCHEDULER__SCHEDULER_IDLE_SLEEP_TIME": "0.1",
            # Airflow 3.4 takes many seconds to answer its first worker.
            "AIRFLOW__WORKERS__EXECUTION_API_TIMEOUT": "60",
            "AIRFLOW__WF_AIRFLOW__TRUSTED_STORES": f"file://{home}/runs",
            **(settings or {}),
        }
        self._clients: dict[str, httpx.Client] = {}

    def __enter__(self) -> Self:
        self.home.mkdir(parents=True, exist_ok=True)
        (self.home / "passwords.json").touch(mode=0o600)
        (self.home / "passwords.json").write_text(
            json.dumps(dict.fromkeys(self.users, self.password))
        )
        try:
            self.prepare()
            self.start()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def prepare(self) -> None:
        self.cli("db", "migrate")

    def upgrade(self, bin_folder: Path) -> None:
        """Go on with the Airflow of another environment."""
        self.stop()
        self._bin = bin_folder
        self.env["PATH"] = f"{bin_folder}{os.pathsep}{os.environ['PATH']}"
        self._clients.clear()
        self.prepare()
        self.start()

    def start(self, *names: str) -> None:
        for name in names or self.components:
            with (self.home / f"{name}.log").open("ab") as log:
                self.processes[name] = subprocess.Popen(
                    [self._bin / "airflow", *self.components[name]],
                    env=self.env,
                    cwd=self.home,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
        wait_for(self._is_healthy, f"Airflow to start (its logs are in {self.home})", 180)

    def stop(self, *names: str) -> None:
        end_processes([self.processes.pop(name) for name in names or list(self.processes)])

    def _is_healthy(self) -> bool:
        for name, process in self.processes.items():
            if process.poll() is not None:
                raise RuntimeError(f"Airflow's {name} has stopped. See {self.home / name}.log.")
        with suppress(httpx.TransportError):
            health = httpx.get(f"{self.url}/api/v2/monitor/health", trust_env=False).json()
            return all(part["status"] == "healthy" for part in health.values())
        return False

    def cli(self, *arguments: str, check: bool = True) -> subprocess.CompletedProcess[str]:
        command = [str(self._bin / "airflow"), *arguments]
        done = subprocess.run(
            command,
            env=self.env,
            cwd=self.home,
            capture_output=True,
            text=True,
            stdin=subprocess.DEVNULL,
        )
        if check and done.returncode:
            raise RuntimeError(f"airflow {' '.join(arguments)} failed:\n{done.stdout}{done.stderr}")
        return done

    def client(self, user: str = "admin") -> httpx.Client:
        if user not in self._clients:
            fresh = httpx.Limits(max_keepalive_connections=0)
            client = httpx.Client(base_url=self.url, timeout=60, trust_env=False, limits=fresh)
            login = client.post("/auth/token", json={"username": user, "password": self.password})
            client.headers["Authorization"] = (
                f"Bearer {login.raise_for_status().json()['access_token']}"
            )
            self._clients[user] = client
        return self._clients[user]

    def api(self, method: str, path: str, body: object = None) -> Any:
        # Airflow's server can lock itself out of SQLite for 5 s, most often while a task writes.
        # It then has changed nothing.
        for _ in range(6):
            response = self.client().request(method, f"/api/v2/{path}", json=body)
            if not (response.is_server_error and "Database error" in response.text):
                break
        if response.is_error:
            raise RuntimeError(f"{method} {path} gave {response.status_code}: {response.text}")
        return response.json() if response.content else None

    def wait_for_dag(self, dag_id: str) -> None:
        def is_parsed() -> bool:
            return self.client().get(f"/api/v2/dags/{dag_id}/details").is_success

        try:
            wait_for(is_parsed, f"the DAG {dag_id}", 90)
        except TimeoutError as error:
            raise TimeoutError(
                f"{error} Import errors: {self.api('GET', 'importErrors')}"
            ) from None

    def trigger(self, dag_id: str, conf: Mapping[str, Any] | None = None, run_id: str = "") -> str:
        self.wait_for_dag(dag_id)
        run_id = run_id or f"run_{uuid.uuid4().hex[:8]}"
        self.api(
            "POST",
            f"dags/{dag_id}/dagRuns",
            {"dag_run_id": run_id, "logical_date": None, "conf": conf or {}},
        )
        return run_id

    def wait_for_run(
        self, dag_id: str, run_id: str, seconds: float = 180, every: float = 0.25
    ) -> str:
        def final_state() -> str | None:
            state = self.api("GET", f"dags/{dag_id}/dagRuns/{quote(run_id)}")["state"]
            return str(state) if state in ("success", "failed") else None

        return wait_for(final_state, f"{dag_id} to end", seconds, every)

    def xcom(
        self, dag_id: str, run_id: str, task_id: str, key: str = "return_value", map_index: int = -1
    ) -> Any:
        path = f"dags/{dag_id}/dagRuns/{quote(run_id)}/taskInstances/{task_id}/xcomEntries/{key}"
        return self.api("GET", f"{path}?map_index={map_index}&stringify=false")["value"]
