"""Real kills of a body that has every kind of call and loop."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import killed
from tests.support.generated import SCALE


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2])
def test_random_kills_lose_no_stored_result_and_mix_none_up(seed, tmp_path):
    kills = int(100 * SCALE)
    command = [sys.executable, "-m", killed.__name__, tmp_path, str(seed), str(kills)]
    root = Path(killed.__file__).parents[2]
    printed = subprocess.check_output(command, cwd=root, text=True, timeout=600)
    assert int(printed) >= kills
