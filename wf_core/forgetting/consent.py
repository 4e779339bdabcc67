"""Says what a command is about to forget, and asks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Final

from wf_core.errors import WorkflowExecutionError
from wf_core.storage.wording import printable

_OUT_OF_REACH: Final = (
    "any value that another item has too",
    "the files that loops have read, or have written with into=",
    "logs, backups, and what handlers have sent elsewhere",
    "cache entries from before this release, and those of runs that are no longer stored",
)


def agrees(
    lines: Sequence[str], out_of_reach: Sequence[str], *, has_work: bool, is_agreed: bool
) -> bool:
    """`out_of_reach` is what a platform adds. Raises if the person does not agree."""
    never = (f"  - {each}" for each in (*out_of_reach, *_OUT_OF_REACH))
    print(printable("\n".join([*lines, "This command cannot reach:", *never])), flush=True)
    if is_agreed or not has_work:
        return has_work
    try:
        answer = input("Forget them for good? [y/N] ")
    except EOFError:
        answer = ""
    if answer.strip().lower() not in ("y", "yes"):
        raise WorkflowExecutionError("Nothing was removed. To agree, answer yes or give --yes.")
    return True
