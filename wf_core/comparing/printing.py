"""What `wf compare` and `airflow wf compare` print."""

from __future__ import annotations

from collections.abc import Iterator

from wf_core.comparing.comparison import Runs, compare
from wf_core.comparing.report import GROUPS
from wf_core.errors import WorkflowExecutionError
from wf_core.values import encode, shorten


def printed(earlier: Runs, later: Runs, group: str | None, *, as_json: bool) -> Iterator[str]:
    """The lines of the report, or with `group` one for each of its items."""
    if group is not None and group not in GROUPS:
        raise WorkflowExecutionError(
            f'There is no group "{group}". Give one of {", ".join(GROUPS)}.'
        )
    comparison = compare(earlier, later)
    if group is None:
        yield from [encode(comparison.report).decode()] if as_json else comparison.report.lines()
        return
    for entry in comparison.entries(earlier, later, group):
        key, before, after = (
            shorten(encode(entry[n]).decode(), 200) for n in ("key", "earlier", "later")
        )
        yield encode(entry).decode() if as_json else f"{key}  {before} → {after}"
