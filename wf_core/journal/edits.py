"""An edit to a cached handler, as the misses that it causes show it."""

from __future__ import annotations

from typing import Final

from msgspec import Struct

from wf_core.identity.findings import CONSTANT

_MAX_NAMED: Final = 5


class CacheEdit(Struct, frozen=True):
    """A call has missed the cache, but `earlier` code of its handler has an entry for it.

    :param code: Today's code, as the database names it.
    :param changed: What differs between the two, such as "the constant PROMPT".
    :param can_keep: False if the earlier entries cannot be matched to today's calls.
    """

    scope: str
    handler: str
    code: str
    earlier: str
    changed: tuple[str, ...]
    can_keep: bool = True

    def cause(self) -> str:
        more = len(self.changed) - _MAX_NAMED
        named = ", ".join(self.changed[:_MAX_NAMED]) + (f" and {more} more" if more > 0 else "")
        return f'the cached handler "{self.handler}" has changed: {named or "its code"}.'

    def remedy(self) -> str:
        if not self.can_keep:
            return "The old results cannot be matched to its calls, so they cannot be kept."
        constants = [name.removeprefix(CONSTANT) for name in self.changed if CONSTANT in name]
        remedy = (
            "To keep the old results, run `wf cache --keep` or `airflow wf cache --keep`, and go "
            "on. Either choice holds for all later runs of this code, and undoing the edit finds "
            "the old results again."
        )
        if constants:
            remedy += (
                f" If {constants[0]} differs in each run, as today's date does, pass it to the "
                "handler as an argument."
            )
        return remedy
