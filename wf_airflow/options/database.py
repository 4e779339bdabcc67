"""Finds the database for the cache and the rate limits, from `[wf_airflow] database`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Final

from airflow.sdk import Connection, conf
from airflow.sdk.exceptions import AirflowNotFoundException
from sqlalchemy import URL

from wf_airflow.options import config
from wf_core.platform import DatabaseError, DatabaseSettings

_SETTING: Final = f"[{config.SECTION}] {config.DATABASE.name}"
_DEFAULT_FILE: Final = "wf_airflow.sqlite"
# A Connection's other extras are for Airflow's hook, and the driver would refuse them.
_DRIVER_OPTIONS: Final = ("ssl", "keepalives", "options", "connect_timeout", "target_session_attrs")


def database_settings() -> DatabaseSettings:
    return DatabaseSettings(_SETTING, _locate, config.STORE_PATIENCE_SECONDS.number())


def has_database() -> bool:
    """Whether one is set, or the default one can be used."""
    return bool(config.DATABASE.text().strip()) or _remote_executor() is None


def _locate() -> str | Path | URL:
    given = config.DATABASE.text().strip()
    if given:
        return given if "://" in given else _from_connection(given)
    executor = _remote_executor()
    if executor is not None:
        raise DatabaseError(
            f"The cache and the rate limits need a database that all workers reach, as {executor} "
            f"may use several machines. Set {_SETTING} to a PostgreSQL URL, or to the id of a "
            "Connection."
        )
    return Path(os.environ.get("AIRFLOW_HOME", "~/airflow")).expanduser() / _DEFAULT_FILE


def _remote_executor() -> str | None:
    # In a pod, Kubernetes sets the executor to LocalExecutor.
    if os.environ.get("AIRFLOW_IS_K8S_EXECUTOR_POD"):
        return "KubernetesExecutor"
    entries = conf.get("core", "executor", fallback="").replace(";", ",").split(",")
    names = (entry.replace("=", ":").replace(":", ".").split(".")[-1].strip() for entry in entries)
    return next((name for name in names if name not in ("LocalExecutor", "")), None)


def _from_connection(conn_id: str) -> URL | Path:
    try:
        connection = Connection.get(conn_id)
    except AirflowNotFoundException:
        raise DatabaseError(
            f"{_SETTING} is no URL, and no Connection has it as its id. Add that Connection, or "
            "give a URL such as postgresql://user:password@host/name."
        ) from None
    if connection.conn_type == "sqlite" and connection.host:
        return Path(connection.host)
    if connection.conn_type not in ("postgres", "postgresql"):
        raise DatabaseError(
            f'{_SETTING} names a Connection of the type "{connection.conn_type}". Give one of the '
            'type "postgres", or of the type "sqlite" with a file as its host.'
        )
    extras = connection.extra_dejson.items()
    return URL.create(
        "postgresql",
        connection.login or None,
        connection.password or None,
        connection.host or None,
        connection.port,
        connection.schema or None,
        {name: str(value) for name, value in extras if name.startswith(_DRIVER_OPTIONS)},
    )
