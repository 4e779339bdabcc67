"""`wf inspect`: a stored run, read with no workflow at hand."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator

from msgspec.structs import asdict

from wf_core.cli.terminal import describe
from wf_core.errors import StoreError
from wf_core.journal.keys import name_of_frame
from wf_core.journal.progress import RunStatus
from wf_core.journal.trace import Row
from wf_core.storage.browsing import Filter, Page, Trace, entry_of, entry_of_job, failures_in
from wf_core.storage.question_pages import OpenQuestions
from wf_core.storage.reader import RunStores, StoredRun
from wf_core.storage.stores import RetryingStore, open_store
from wf_core.storage.wording import (
    amount,
    as_table,
    describe_calls,
    describe_forecast,
    describe_job,
    describe_outage,
    describe_unpriced,
    printable,
    saving,
)
from wf_core.values import decode, encode

_FAILURES_SHOWN = 50


def stored_run(where: str) -> StoredRun:
    store = RetryingStore(open_store(where, is_writer=False), retry_seconds=0)
    run = RunStores(store, store).open()
    if run is None:
        raise StoreError(f"{where} holds no run. Name the folder that has the file head-0.")
    return run


def print_json(where: str, search: str) -> None:
    """Print a stored run as one JSON object.

    The trace comes last, a row at a time, so that a long one is never all in memory.
    """
    run, wanted, out = stored_run(where), Filter(text=search), sys.stdout.buffer
    head = run.head
    output = None if head.is_encrypted else run.attachment("output")
    opening = {
        "id": head.run_id,
        "workflow": head.workflow_name,
        "status": head.status,
        "outcome": head.outcome,
        "error": head.error,
        "progress": asdict(head.progress),
        "spending": run.summary().spending,
        "longest_calls": run.summary().longest_calls,
        "jobs": list(map(entry_of_job, run.jobs())),
        "earlier_cost": head.earlier_cost,
        "earlier_unpriced": head.earlier_unpriced,
        "forecast": head.forecast,
        "output": output and decode(output),
        "questions": OpenQuestions(run).requests(),
        "failures": [found for _, found in failures_in([run], wanted)],
    }
    rows = Trace([run]).rows(wanted)
    out.write(encode(opening)[:-1] + b',"trace":[')
    for position, (_, row) in enumerate(rows):
        out.write((b",\n" if position else b"\n") + encode(entry_of(row)))
    out.write(b"]}\n")


def _spending_of(run: StoredRun) -> Iterator[str]:
    head, done = run.head, run.head.progress
    why = f", as {describe_unpriced(done.unpriced)}" if done.unpriced else ""
    yield f"Cost: {amount(done.cost, done.unpriced)}{why}"
    if done.projected_cost and head.status != RunStatus.PENDING:
        yield f"Projected total: {amount(done.projected_cost, done.unpriced)}"
    if done.cache_hits:
        yield f"Saved by the cache: {saving(done.saved)}, in {done.cache_hits:,} hits"
    if head.earlier_cost or head.earlier_unpriced:
        earlier = amount(head.earlier_cost, head.earlier_unpriced)
        yield f"Spent on the runs that this one replaced: {earlier}"
    if head.forecast is not None:
        yield from describe_forecast(head.forecast)
    rows = [
        [
            name or "?",
            amount(each.cost, each.unpriced),
            f"{each.tokens:,}",
            f"{each.cache_hits:,}",
            saving(each.saved),
        ]
        for name, each in sorted(run.summary().spending.items())
    ]
    if rows:
        table = as_table([["handler", "cost", "tokens", "cache hits", "saved"], *rows], 1)
        yield from (f"  {line}" for line in table)


def _jobs_of(run: StoredRun) -> Iterator[str]:
    jobs = run.jobs()
    if saved := sum(job.saved for job in jobs):
        yield f"Saved by batch jobs: {saving(saved)}"
    if jobs:
        rows = [describe_job(job, time.time()) for job in jobs]
        table = as_table([["job", "handler", "requests", "state", "age"], *rows], 2)
        yield from (f"  {line}" for line in table)


def _delays_of(run: StoredRun) -> Iterator[str]:
    """As they were when the run was last saved."""
    summary, saved_at = run.summary(), run.head.updated_at
    if summary.longest_calls:
        yield describe_calls(summary.longest_calls, saved_at)
    if run.head.status != RunStatus.FAILED:
        yield from (describe_outage(outage, saved_at) for outage in summary.outages)
    for name, points in summary.rates.items():
        yield f'The rate limit "{name}" last allowed {points[-1][1]:g} requests a second'


def print_text(where: str, search: str, *, with_trace: bool) -> None:
    run, wanted = stored_run(where), Filter(text=search)
    head, done = run.head, run.head.progress
    lines = [
        f"{head.workflow_name}: {head.status}"
        + f", with the outcome {head.outcome}" * bool(head.outcome),
        f"Items: {done.items_done:,} of {done.items:,} done, of which {done.items_failed:,} failed",
        f"Calls: {done.calls_made:,} made and {done.calls_reused:,} reused last time",
        *_spending_of(run),
        *_jobs_of(run),
        *_delays_of(run),
        *filter(None, [head.error]),
    ]
    questions = OpenQuestions(run).requests()
    if questions:
        lines += ["\nOpen questions:", *(f"  {describe(question)}" for question in questions)]
    failures = Page.of(failures_in([run], wanted), _FAILURES_SHOWN)
    if failures.entries:
        lines.append(
            "\nFailures:"
            if failures.next_cursor is None
            else "\nThe first failures (--json gives all):"
        )
        lines += (
            f"  {name_of_frame(f.frame_id)}  {f.node_id}  {f.error_type}: {f.message}"
            for f in failures.entries
        )
    print(printable("\n".join(lines + ["\nTrace:"] * with_trace)))
    for _, row in Trace([run]).rows(wanted) if with_trace else ():
        print(printable(f"  {describe_row(row)}"))


def describe_row(row: Row) -> str:
    values = (bytes(raw).decode()[:100] for raw in (row.resolved_input, row.output))
    step = f"{name_of_frame(row.frame_id)}  {row.node_id}  {row.error or row.outcome}"
    return f"{step}  {' → '.join(values)}"
