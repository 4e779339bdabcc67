"""Starts and stops the peers' servers, on loopback, with their data in a temporary folder."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from dev.private_airflow import end_processes, free_port, wait_for
from dev.private_postgres import PrivatePostgres, find_program


class MissingServerError(Exception):
    pass


def _program(name: str, remedy: str) -> str:
    """`make bench` installs the servers into the environment, where it can."""
    folders = [f"{sys.prefix}/temporal/bin", f"{sys.prefix}/restate/node_modules/.bin"]
    found = find_program(name) or shutil.which(name, path=os.pathsep.join(folders))
    if found is None:
        raise MissingServerError(f"`{name}` is not installed. {remedy}")
    return found


@contextmanager
def _running(folder: Path, command: list[str], env: Mapping[str, str], url: str) -> Iterator[None]:
    def is_ready() -> bool:
        if process.poll() is not None:
            raise RuntimeError(f"{command[0]} has ended:\n{log_path.read_text()[-2000:]}")
        with suppress(httpx.TransportError):
            return httpx.get(url, trust_env=False).is_success
        return False

    log_path = folder / "server.log"
    with log_path.open("wb") as log:
        process = subprocess.Popen(
            command, cwd=folder, env=os.environ | env, stdout=log, stderr=log
        )
    try:
        wait_for(is_ready, command[0], 60)
        yield
    finally:
        end_processes([process])


@contextmanager
def postgres(folder: Path) -> Iterator[str]:
    _program("initdb", "Install PostgreSQL.")
    with PrivatePostgres(folder / "postgres.log") as server:
        yield server.create("bench")


@contextmanager
def temporal(folder: Path) -> Iterator[str]:
    """Its development server, on a SQLite file, with its rate limits lifted."""
    program = _program("temporal", "Install micromamba, or conda-forge's temporalio-cli.")
    port, http_port = free_port(), free_port()
    command = [program, "server", "start-dev", "--headless", "--ip=127.0.0.1", f"--port={port}"]
    command += [f"--http-port={http_port}", f"--db-filename={folder}/temporal.sqlite"]
    command += ["--sqlite-pragma=journal_mode=wal", "--log-level=error"]
    for name in ("frontend.rps", "frontend.namespaceRPS", "history.rps", "matching.rps"):
        command.append(f"--dynamic-config-value={name}=100000")
    url = f"http://127.0.0.1:{http_port}/api/v1/namespaces/default"
    with _running(folder, command, {"TEMPORAL_VERSION_CHECK_DISABLED": "1"}, url):
        yield f"127.0.0.1:{port}"


@contextmanager
def restate(folder: Path) -> Iterator[str]:
    """Gives the URLs of its admin API and of its ingress. It has one partition for each core."""
    program = _program("restate-server", "Install npm, or @restatedev/restate-server.")
    admin, ingress = (f"127.0.0.1:{free_port()}" for _ in range(2))
    env = {
        "RESTATE_DISABLE_TELEMETRY": "true",
        "RESTATE_ADMIN__BIND_ADDRESS": admin,
        "RESTATE_INGRESS__BIND_ADDRESS": ingress,
    }
    command = [program, "--listen-mode=tcp", "--bind-ip=127.0.0.1", f"--bind-port={free_port()}"]
    command += ["--advertised-host=127.0.0.1", f"--default-num-partitions={os.cpu_count()}"]
    with _running(folder, [*command, "--log-filter=warn"], env, f"http://{ingress}/restate/health"):
        yield f"http://{admin} http://{ingress}"
