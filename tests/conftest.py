import os
import tempfile

import pytest
from cryptography.fernet import Fernet

# Importing Airflow writes to its home, which must not be the user's own.
os.environ["AIRFLOW_HOME"] = (HOME := tempfile.TemporaryDirectory(prefix="wf-tests-")).name
os.environ["AIRFLOW__CORE__LOAD_EXAMPLES"] = "False"
os.environ["AIRFLOW__CORE__FERNET_KEY"] = Fernet.generate_key().decode()

pytest.register_assert_rewrite("tests.support")


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    from tests.support.live import s3_server

    with s3_server(tmp_path_factory.mktemp("s3")) as url:
        yield url


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"No test may skip in CI. {report.longrepr[2]}"
    return report


def pytest_unconfigure():
    HOME.cleanup()
