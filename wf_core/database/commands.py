"""What `wf cache`, `airflow wf cache` and `airflow wf clean` do in the cache."""

from __future__ import annotations

from wf_core.database.codes import keep
from wf_core.database.connection import Database
from wf_core.database.settings import DatabaseSettings
from wf_core.database.upkeep import Selection, Usage, remove, usage_of
from wf_core.errors import DatabaseError
from wf_core.storage.wording import as_table
from wf_core.values import encode


def cache_command(
    settings: DatabaseSettings, selection: Selection, *, removes: bool, keeps: bool, as_json: bool
) -> str:
    """Do what `wf cache` and `airflow wf cache` are asked, and give what they print."""
    if keeps:
        if removes or selection.expired or selection.older_than_days is not None:
            raise DatabaseError(
                "--keep takes only --scope, --handler and --version. Drop the rest."
            )
        return _keep(settings, selection, as_json=as_json)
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


def _keep(settings: DatabaseSettings, selection: Selection, *, as_json: bool) -> str:
    with Database(settings) as database:
        kept = dict.fromkeys((row.scope, row.handler) for row in keep(database, selection))
    if not kept:
        raise DatabaseError(
            f"In {database}, no such edit of a cached handler waits for a decision. One does once "
            "it has stopped a run at max_repeats."
        )
    if as_json:
        return encode(
            {"kept": [{"scope": scope, "handler": name} for scope, name in kept]}
        ).decode()
    return "\n".join(
        f'The edited "{name}" of {scope} keeps its old results.' for scope, name in kept
    )


def keep_results(settings: DatabaseSettings, codes: list[str]) -> None:
    """Have these edited handlers keep their old results."""
    with Database(settings) as database:
        keep(database, Selection(), codes)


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
