"""A private PostgreSQL for tests and benchmarks: loopback, a free port, a temporary folder."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path
from typing import Self

from dev.private_airflow import free_port, wait_for

USER = "airflow"


def find_program(name: str) -> str | None:
    folders = os.pathsep.join(map(str, Path("/usr/lib/postgresql").glob("*/bin")))
    return shutil.which(name) or shutil.which(name, path=folders)


class PrivatePostgres:
    """It trusts every local connection of `USER`. `settings` are the server's own."""

    def __init__(self, log: Path, **settings: str) -> None:
        self.port = free_port()
        self._log = log
        self._settings = [f"--{name}={value}" for name, value in settings.items()]
        # PostgreSQL refuses to run as root.
        self._account = "postgres" if os.geteuid() == 0 else None
        self._server: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        self._folder = tempfile.mkdtemp(prefix="wf-postgres-")
        try:
            if self._account:
                shutil.chown(self._folder, self._account)
            options = ("--no-sync", "-U", USER, "-A", "trust", "-E", "UTF8")
            self._run("initdb", *options, self._folder).check_returncode()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        shutil.rmtree(self._folder)

    def start(self) -> None:
        address = ("-h", "127.0.0.1", "-p", str(self.port), "-k", self._folder)
        with self._log.open("ab") as log:
            self._server = subprocess.Popen(
                [str(find_program("postgres")), "-D", self._folder, *address, *self._settings],
                stdout=log,
                stderr=log,
                user=self._account,
                cwd=self._folder,
            )
        what = f"PostgreSQL (see {self._log})"
        wait_for(lambda: self._client("pg_isready").returncode == 0, what, 60, every=0.05)

    def stop(self) -> None:
        if self._server is not None:
            self._server.send_signal(signal.SIGINT)  # With SIGTERM it would wait for its clients.
            self._server.wait(60)
            self._server = None

    def create(self, name: str) -> str:
        """Create a database, and give its URL."""
        self._client("createdb", name).check_returncode()
        return f"postgresql://{USER}@127.0.0.1:{self.port}/{name}"

    def _client(self, name: str, *arguments: str) -> subprocess.CompletedProcess[bytes]:
        return self._run(name, "-h", "127.0.0.1", "-p", str(self.port), "-U", USER, *arguments)

    def _run(self, name: str, *arguments: str) -> subprocess.CompletedProcess[bytes]:
        command = [str(find_program(name)), *arguments]
        return subprocess.run(command, capture_output=True, user=self._account, cwd=self._folder)
