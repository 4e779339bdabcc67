"""Each test that takes `database` runs on SQLite and on PostgreSQL."""

import uuid

import pytest

from tests.support.live import postgres


@pytest.fixture(scope="session")
def postgres_server(tmp_path_factory):
    with postgres(tmp_path_factory.mktemp("postgres") / "log", fsync="off") as server:
        yield server


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.postgres)])
def database(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/shared/wf.sqlite"
    return request.getfixturevalue("postgres_server").create(f"test_{uuid.uuid4().hex}")


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    """The default database is under the working folder."""
    monkeypatch.chdir(tmp_path)
