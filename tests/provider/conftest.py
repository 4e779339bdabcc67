import pytest
from playwright.sync_api import sync_playwright

from tests.support.live import IS_3_4, program

# These need Airflow 3.4.
collect_ignore = [] if IS_3_4 else ["upgrade"]
collect_ignore_glob = [] if IS_3_4 else ["*/test_iterations.py", "*/test_repeating.py"]


@pytest.fixture
def browser():
    path = program("chromium", "chromium-browser", "google-chrome")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=quiet)
