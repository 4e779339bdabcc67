"""One simulated Airflow for all the tests here, with short waits."""

import os

import pytest

from tests.support.pages import Person
from tests.support.simulated import SimulatedAirflow


@pytest.fixture(scope="session")
def airflow():
    airflow = SimulatedAirflow()
    airflow.parse(
        "across",
        "asking",
        "bodies",
        "browsing",
        "clearing",
        "failing",
        "paying",
        "reading",
        "pooling",
        "reviewing",
        "running",
        "showing",
        "storing",
    )
    return airflow


@pytest.fixture(autouse=True)
def _settings(monkeypatch):
    home = os.environ["AIRFLOW_HOME"]
    monkeypatch.setenv("AIRFLOW__WF_AIRFLOW__TRUSTED_STORES", f"file://{home}/runs")
    monkeypatch.setenv("AIRFLOW__WF_AIRFLOW__MIN_DEFERRAL_SECONDS", "0.2")
    monkeypatch.setattr("wf_airflow.worker.answers._CLOSING_SECONDS", 0.01)
    monkeypatch.setattr("wf_airflow.worker.loop.SERVE_SECONDS", 0.05)
    monkeypatch.setattr("wf_airflow.worker.stores.REWRITE_SECONDS", 0.01)


@pytest.fixture
def person(browser, airflow):
    """Gives a browser tab of a user. No page may raise an error."""
    people = []
    yield (
        lambda *user, **options: (
            people.append(Person(browser, airflow, *user, **options)) or people[-1]
        )
    )
    assert [error for each in people for error in each.errors] == []
