"""The arguments of `airflow wf`. Airflow loads this for every command, so it imports little."""

from __future__ import annotations

from datetime import date
from typing import Any

from wf_airflow import compat


def get_commands() -> list[compat.GroupCommand]:
    arg: Any = compat.Arg
    names = {"dag_id": "The DAG's id", "run_id": "The DAG run's id", "task_id": "The task's id"}
    map_index = arg(("--map-index",), type=int, default=-1, help="For a mapped task")
    iteration = arg(("--iteration",), type=int, help="For a task in a group that repeats")
    task = (*(arg((name,), help=text) for name, text in names.items()), map_index, iteration)
    estimate = arg(("--dry-run",), action="store_true", help="Only say what it would cost")
    commands = {
        "questions": (
            "List open questions",
            *(arg((name,), help=text, nargs="?") for name, text in names.items()),
            map_index,
            iteration,
            arg(("--json",), action="store_true", help="Print JSON"),
        ),
        "answer": (
            "Answer one question or many",
            *task,
            arg(("--id",), action="append", dest="ids", help="A question's id. May be repeated"),
            arg(("--all",), action="store_true", help="Answer every open question alike"),
            arg(("--outcome",), help="Needed where a question has several"),
            arg(("--payload",), default="{}", help="The answer, as a JSON object"),
            arg(("--file",), help="JSON or YAML: a list of {interrupt_id, outcome, payload}"),
        ),
        "retry-failed": ("Try a run's failed items again, and keep the rest", *task),
        "restart": (
            "Run chosen items again from their start, with new idempotency keys",
            *task,
            arg(
                ("--item",),
                action="append",
                dest="items",
                required=True,
                help="A frame id, index or key",
            ),
            estimate,
        ),
        "start-over": (
            "Discard a run, and pay for all its calls again",
            *task,
            estimate,
            arg(("--use-cache",), action="store_true", help="Do not pay for what the cache has"),
        ),
        "run-all": ("Go on with all items, after a sample", *task),
        "max-cost": (
            "Raise max_cost for a run that it has stopped, and go on",
            *task,
            arg(("max_cost",), type=float, help="The new cap, with what is spent already"),
        ),
        "cache": (
            "Show the cache's size and hits by handler, remove entries, or keep them after an edit",
            arg(("--scope",), help="Only this DAG's entries, or this @name's"),
            arg(("--handler",), help="Only this handler's"),
            arg(("--version",), help="Only this version, as it is listed"),
            arg(("--older-than",), type=float, metavar="DAYS", help="Only older entries"),
            arg(("--expired",), action="store_true", help="Only expired entries"),
            arg(("--remove",), action="store_true", help="Remove the chosen entries"),
            arg(("--keep",), action="store_true", help="Keep old results after an edit's stop"),
            arg(("--json",), action="store_true", help="Print JSON"),
        ),
        "compare": (
            "Compare a run's items with those of another run",
            *task,
            arg(("--against",), metavar="RUN_ID", help="Default: the previous successful run"),
            arg(("--list",), dest="group", help="List one group, such as changed"),
            arg(("--json",), action="store_true", help="Print JSON"),
        ),
        "costs": (
            "Show what was spent, by DAG, task, handler or day",
            arg(
                ("--from",), dest="first", type=date.fromisoformat, help="Default: 29 days earlier"
            ),
            arg(("--to",), dest="last", type=date.fromisoformat, help="Default: today, in UTC"),
            arg(("--by",), default="dag", help="Some of day, dag, task and handler, with commas"),
            arg(("--dag",), help="Only this DAG"),
            arg(("--json",), action="store_true", help="Print JSON"),
            arg(("--csv",), action="store_true", help="Print CSV"),
        ),
        "forget": (
            "Remove the items with these keys from runs and from the cache, for good",
            arg(("keys",), nargs="+", metavar="KEY", help="An item's key"),
            arg(("--dag",), help="Only in this DAG's runs"),
            arg(("--yes",), action="store_true", help="Do not ask first"),
        ),
        "clean": (
            "Remove runs whose retention has passed, and expired entries of the cache",
            arg(("--dry-run",), action="store_true", help="Only list them"),
            arg(
                ("--store",),
                action="append",
                dest="stores",
                help="Also look under this URL, for runs of deleted DAG runs",
            ),
        ),
        "pools": (
            "Check the pools that workflow tasks use",
            arg(("--create",), action="store_true", help="Create the missing ones"),
        ),
    }
    subcommands = [
        compat.ActionCommand(
            name=name,
            help=str(text),
            func=compat.lazy_load_command(f"wf_airflow.cli.commands.{name.replace('-', '_')}"),
            args=arguments,
        )
        for name, (text, *arguments) in commands.items()
    ]
    return [
        compat.GroupCommand(name="wf", help="Look after workflow runs", subcommands=subcommands)
    ]
