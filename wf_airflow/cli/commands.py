"""What the `airflow wf` commands do. They run where Airflow's database is, with full rights."""

from __future__ import annotations

import functools
import getpass
import json
import os
import sys
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import asdict
from sqlalchemy.orm import Session

from wf_airflow import compat
from wf_airflow.options.database import database_settings, has_database
from wf_airflow.server import actions, cleaning, estimates, ledger
from wf_airflow.server import questions as asking
from wf_airflow.server.answers import Answerer, answer_all
from wf_airflow.server.comparing import pair_of
from wf_airflow.server.costs import FIGURES, Costs, groups_in
from wf_airflow.server.database import RefusedError, transaction
from wf_airflow.server.exports import as_csv
from wf_airflow.server.forgetting import OUT_OF_REACH, Forgetting
from wf_airflow.server.pools import create_pool, pool_reports
from wf_airflow.server.runs import retry_read
from wf_airflow.state.address import Address
from wf_core import Answer, WorkflowExecutionError
from wf_core.platform import (
    DatabaseError,
    QuestionSelection,
    Selection,
    StoreError,
    agrees,
    amount,
    as_table,
    cache_command,
    checked_keys,
    printable,
    printed,
    read_answers,
    remove_expired,
    saving,
    shorten,
)


def _command(work: Callable[[Session, Namespace], str | None]) -> Callable[[Namespace], None]:
    """The work is one transaction, and what it gives is printed once that has been committed."""

    @functools.wraps(work)
    def run(args: Namespace) -> None:
        # Lets an object store find its connection in the database, as `airflow connections` does.
        os.environ["_AIRFLOW_PROCESS_CONTEXT"] = "server"
        try:
            with transaction() as session:
                message = work(session, args)
        except (RefusedError, WorkflowExecutionError) as error:
            sys.exit(str(error))
        if message:
            print(message)

    return run


def _user() -> str:
    return f"cli:{getpass.getuser()}"


def _address(args: Namespace) -> Address:
    return Address(args.dag_id, args.run_id, args.task_id, args.map_index, args.iteration)


def _all_questions(session: Session, conditions: list[Any]) -> list[asking.OpenQuestion]:
    runs = asking.asking_runs(session, lambda _dag_id: True, *conditions)
    found = [question for run in runs for question in run.select(QuestionSelection())]
    return sorted(found, key=lambda question: question.request.asked_at)


@_command
def questions(session: Session, args: Namespace) -> str:
    if args.task_id:
        found = asking.listed_questions(session, _address(args))
    else:
        given = {name: getattr(args, name) for name in ("dag_id", "run_id") if getattr(args, name)}
        conditions = (getattr(compat.TaskInstance, name) == value for name, value in given.items())
        found = retry_read(partial(_all_questions, session, list(conditions)))
    if args.json:
        return json.dumps([asdict(q.address) | q.as_json() for q in found], indent=2)
    lines, address = [], None
    for question in sorted(found, key=lambda question: question.address.arguments):
        request = question.request
        if question.address != address:
            lines.append(f"airflow wf answer {(address := question.address).arguments}")
        asked = f"{request.kind} ({' | '.join(request.outcomes)}) {json.dumps(request.payload)}"
        lines.append(f"  --id {request.id}  {shorten(asked, 200)}")
    return "\n".join(lines) or "No question is open."


@_command
def answer(session: Session, args: Namespace) -> str:
    if [bool(args.ids), args.all, bool(args.file)].count(True) != 1:
        raise RefusedError(422, "Say what to answer with one of --id, --all and --file.")
    answers = read_answers(Path(args.file)) if args.file else _alike(session, args)
    answerer = Answerer(_user(), lambda _assignees: True)
    stored, note = answer_all(session, _address(args), answers, answerer)
    return f"Answers stored: {len(stored)}." + (f" {note}" if note else "")


def _alike(session: Session, args: Namespace) -> list[tuple[str, Answer]]:
    try:
        payload = json.loads(args.payload)
    except (ValueError, RecursionError) as error:
        raise RefusedError(
            422, f"--payload is not JSON: {error}. Put it in single quotes."
        ) from None
    asked = {
        q.request.id: q.request.outcomes for q in asking.listed_questions(session, _address(args))
    }
    ids = args.ids or list(asked)
    if not ids:
        raise RefusedError(404, f"{_address(args)} has no open question.")
    answers = []
    for question_id in ids:
        outcomes = [args.outcome] if args.outcome else asked.get(question_id, ["submitted"])
        if len(outcomes) > 1:
            raise RefusedError(
                422, f'"{question_id}" needs --outcome: one of {", ".join(outcomes)}.'
            )
        answers.append((question_id, Answer(outcomes[0], payload)))
    return answers


@_command
def retry_failed(session: Session, args: Namespace) -> str:
    return actions.retry_failed(session, _address(args), _user())


@_command
def restart(session: Session, args: Namespace) -> str:
    cost = estimates.cost_to_restart(session, _address(args), args.items).detail
    if args.dry_run:
        return cost
    return f"{actions.restart_items(session, _address(args), args.items, _user())} {cost}"


@_command
def start_over(session: Session, args: Namespace) -> str:
    cost = estimates.cost_to_start_over(session, _address(args)).detail
    if args.use_cache:
        cost += " What the cache has is not paid for."
    if args.dry_run:
        return cost
    done = actions.start_over(session, _address(args), _user(), uses_cache=args.use_cache)
    return f"{done} {cost}"


@_command
def run_all(session: Session, args: Namespace) -> str:
    return actions.run_all(session, _address(args), _user())


@_command
def max_cost(session: Session, args: Namespace) -> str:
    return actions.raise_max_cost(session, _address(args), args.max_cost, _user())


@_command
def cache(_session: Session, args: Namespace) -> str:
    if args.older_than is not None and not args.older_than >= 0:
        raise RefusedError(422, f"--older-than is {args.older_than}. Give 0 or more days.")
    selection = Selection(args.scope, args.handler, args.version, args.older_than, args.expired)
    settings = database_settings().for_command()
    return cache_command(
        settings, selection, removes=args.remove, keeps=args.keep, as_json=args.json
    )


@_command
def compare(session: Session, args: Namespace) -> None:
    runs = pair_of(session, _address(args), args.against or "").runs()
    for line in printed(*runs, args.group, as_json=args.json):
        print(line if args.json else printable(line))


@_command
def costs(session: Session, args: Namespace) -> str:
    groups = groups_in(args.by)
    found = Costs.read(session, args.first, args.last, lambda each: args.dag in (None, each))
    if args.json:
        return json.dumps(found.as_json(groups), indent=2)
    if args.csv:
        sys.stdout.write(b"".join(as_csv(found.by(groups), [*groups, *FIGURES])).decode())
        return ""
    total = dict.fromkeys(groups, "") | {groups[0]: "total"} | found.total
    rows = [
        [
            *(row[name] for name in groups),
            amount(row["cost"], row["unpriced"]),
            *(f"{row[name]:,}" for name in ("tokens", "calls", "cache_hits")),
            saving(row["saved"]),
        ]
        for row in (*found.by(groups), total)
    ]
    names = [*groups, "cost", "tokens", "calls", "cache hits", "saved"]
    period = f"From {found.first} to {found.last}, in UTC:"
    return "\n".join([period, *as_table([names, *rows], len(groups))])


@_command
def forget(session: Session, args: Namespace) -> None:
    if args.dag is not None and session.get(compat.DagModel, args.dag) is None:
        raise RefusedError(404, f'There is no DAG "{args.dag}". Check its id.')
    work = Forgetting(session, checked_keys(args.keys))
    work.search(args.dag)
    lines = list(work.lines())
    if agrees(lines, OUT_OF_REACH, has_work=bool(work.families), is_agreed=args.yes):
        count = work.carry_out(_user())
        print(f"They are forgotten in {count} {'run' if count == 1 else 'runs'}.")
    if work.faults:
        raise StoreError("\n".join(work.faults))


@_command
def clean(session: Session, args: Namespace) -> str:
    verb, count, faults = "Would remove" if args.dry_run else "Removed", 0, []
    for address in cleaning.candidates(session):
        try:
            run = cleaning.expired_run(session, address)
            if run:
                if not args.dry_run:
                    for line in cleaning.cancel_jobs(run):
                        print(line)
                    cleaning.remove(run)
                    session.commit()
                print(f"{verb} {address}")
                count += 1
        except (StoreError, OSError) as error:
            faults.append(f"{address} was left: {error}")
    for url in args.stores or ():
        for address, stored in cleaning.abandoned_under(session, url):
            for job in (job for job in stored.jobs() if job.is_open):
                print(f"The job {job.id or job.tag} may be left at its service: its task is gone.")
            if not args.dry_run:
                ledger.copy(session, address, stored.ledger())
                stored.remove()
            print(f"{verb} {stored.stores.data}")
            count += 1
    try:
        settings = database_settings().for_command()
        if has_database() and (entries := remove_expired(settings, dry_run=args.dry_run)):
            print(
                f"{verb} {entries:,} expired {'entry' if entries == 1 else 'entries'} of the cache"
            )
    except DatabaseError as error:
        faults.append(str(error))
    if faults:
        raise StoreError("\n".join(faults))
    return f"{verb} {count} expired {'run' if count == 1 else 'runs'}."


@_command
def pools(session: Session, args: Namespace) -> None:
    for report in pool_reports(session) if args.create else ():
        if report.slots is None:
            create_pool(session, report)
            session.commit()
            print(f'Created the pool "{report.name}", with {report.slots_needed} slots.')
    reports = pool_reports(session)
    for report in reports:
        print(f"{report.name}: {'missing' if report.slots is None else f'{report.slots} slots'}")
        for user in report.users:
            print(f"  {user.task}: slots {user.slots}, call budget {user.budget or 'unlimited'}")
        warning = report.warning()
        if warning:
            print(f"  Warning: {warning}")
    if not reports:
        print("No DAG has a workflow task.")
    faults = [fault for report in reports for fault in report.faults()]
    if faults:
        raise RefusedError(409, "\n".join(faults))
