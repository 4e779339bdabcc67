"""What a search finds in a value."""

from __future__ import annotations

from typing import Any

from wf_core.values import encode


def has_text(value: Any, text: str) -> bool:
    """Whether it is in the value as people see that, in any letter case. Nothing is in None."""
    wanted, pending = text.casefold(), [value]
    for each in pending:
        if isinstance(each, dict):
            pending += [*each, *each.values()]
        elif isinstance(each, list | tuple):
            pending += each
        elif each is not None:
            shown = each if isinstance(each, str) else encode(each).decode()
            if wanted in shown.casefold():
                return True
    return not text
