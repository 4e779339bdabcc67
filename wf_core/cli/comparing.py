"""`wf compare`: two stored runs, read with no workflow at hand."""

from __future__ import annotations

import sys

from wf_core.cli.inspecting import stored_run
from wf_core.comparing.printing import printed
from wf_core.storage.wording import printable


def print_comparison(earlier: str, later: str, group: str | None, *, as_json: bool) -> None:
    for text in printed([stored_run(earlier)], [stored_run(later)], group, as_json=as_json):
        sys.stdout.write(f"{text if as_json else printable(text)}\n")
