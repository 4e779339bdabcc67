"""What `wf cache`, `airflow wf cache` and `airflow wf clean` do in the cache."""

from __future__ import annotations

from wf_core.database.connection import Database
from wf_core.database.settings import DatabaseSettings
from wf_core.database.upkeep import Selection, Usage, remove, usage_of
from wf_core.errors import DatabaseError
from wf_core.storage.wording import as_table
from wf_core.values import encode


def cache_command(
    settings: DatabaseSettings, selection: Selection, *, removes: bool, as_json: bool
) -> str:
    """Do what `wf cache` and `airflow wf cache` are asked, and give what they print."""
    if removes and selection == Selection():
        raise DatabaseError(
            "Say what to remove, with --scope, --handler, --version, --older-than or --expired. "
            "To remove all, give --older-than 0."
        )
    with Database(settings) as database:
        if removes:
            count = remove(database, selection)
            return (
                encode({"removed": count}).decode() if as_json else f"Entries removed: {count:,}."
            )
        usage = usage_of(database, selection)
    if as_json:
        return encode(usage).decode()
    if not usage:
        return (
            f"The cache in {database} has no {'' if selection == Selection() else 'such '}entries."
        )
    return "\n".join([f"The cache in {database}:", *_table_of(usage)])


def _table_of(usage: list[Usage]) -> list[str]:
    names = Usage.__struct_fields__
    numbers = names[names.index("entries") :]
    rows = [
        [each.scope, each.handler, each.version, *(f"{getattr(each, n):,}" for n in numbers)]
        for each in usage
    ]
    total = ["total", "", "", *(f"{sum(getattr(each, n) for each in usage):,}" for n in numbers)]
    return as_table([names, *rows, total], len(names) - len(numbers))


def remove_expired(settings: DatabaseSettings, *, dry_run: bool) -> int:
    with Database(settings) as database:
        expired = Selection(expired=True)
        if dry_run:
            return sum(each.entries for each in usage_of(database, expired))
        return remove(database, expired)
