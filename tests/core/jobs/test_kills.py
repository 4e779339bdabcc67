"""A real kill at each request that a run makes to a provider."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import killed_jobs


@pytest.mark.slow
def test_no_request_is_billed_twice_and_the_output_is_right(provider, tmp_path):
    command = [sys.executable, "-W", "ignore", "-m", killed_jobs.__name__, tmp_path, provider]
    root = Path(killed_jobs.__file__).parents[2]
    assert int(subprocess.check_output(command, cwd=root, text=True, timeout=600)) >= 10
