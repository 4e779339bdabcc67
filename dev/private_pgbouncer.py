"""A private PgBouncer before a private PostgreSQL: loopback, a free port, a temporary folder."""

from __future__ import annotations

import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Self

from dev.private_airflow import free_port, listens, wait_for
from dev.private_postgres import USER, PrivatePostgres


def find_pgbouncer() -> str | None:
    return shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")


class PrivatePgBouncer:
    """It serves each database of `server`, in transaction mode. `settings` are PgBouncer's own."""

    def __init__(self, server: PrivatePostgres, log: Path, **settings: str) -> None:
        self.port = free_port()
        self._server, self._log, self._settings = server, log, settings
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        self._folder = Path(tempfile.mkdtemp(prefix="wf-pgbouncer-"))
        try:
            self._start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        if self._process is not None:
            self._process.kill()  # It stores nothing. Otherwise it might wait for its clients.
            self._process.wait()
        shutil.rmtree(self._folder)

    def url_for(self, direct: str) -> str:
        """The URL that reaches one of the server's databases through PgBouncer."""
        return direct.replace(f":{self._server.port}/", f":{self.port}/")

    def _start(self) -> None:
        users, config = self._folder / "users.txt", self._folder / "pgbouncer.ini"
        settings = {
            "listen_addr": "127.0.0.1",
            "listen_port": self.port,
            "unix_socket_dir": "",
            "auth_type": "trust",
            "auth_file": users,
            "pool_mode": "transaction",
            **self._settings,
        }
        lines = ["[databases]", f"* = host=127.0.0.1 port={self._server.port}", "[pgbouncer]"]
        lines += [f"{name} = {value}" for name, value in settings.items()]
        config.write_text("\n".join(lines) + "\n")
        users.write_text(f'"{USER}" ""\n')
        account = "postgres" if os.geteuid() == 0 else None  # PgBouncer refuses to run as root.
        for path in (self._folder, users, config) if account else ():
            shutil.chown(path, account)
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(
                [str(find_pgbouncer()), config],
                stdout=log,
                stderr=log,
                user=account,
                cwd=self._folder,
            )
        wait_for(lambda: listens(self.port), f"PgBouncer (see {self._log})", 60, every=0.05)
