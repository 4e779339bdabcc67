"""The code of earlier releases, from the repository's history."""

from __future__ import annotations

import subprocess
from pathlib import Path
from typing import Final

FIRST: Final = "3c64eef"
LATEST: Final = "a409fdc"


def extract(commit: str, folder: Path) -> Path:
    """Put that commit's two packages into a folder, and give the folder."""
    command = ["git", "archive", commit, "wf_core", "wf_airflow"]
    archive = subprocess.check_output(command, cwd=Path(__file__).parents[1])
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    return folder
