"""`wf run` and `wf resume`: a stored run at a terminal."""

from __future__ import annotations

import asyncio
import getpass
import json
import re
import shlex
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from wf_core.authoring.files import read_answers, read_input
from wf_core.bodies.results import VALUE
from wf_core.cli.inspecting import describe_row, stored_run
from wf_core.cli.sources import load
from wf_core.cli.terminal import ask, console, describe, say
from wf_core.database.settings import RUNS_FOLDER
from wf_core.errors import CallerError, DamagedError, InvalidWorkflowError, StoreError
from wf_core.journal.forgotten import input_without
from wf_core.journal.keys import is_inside
from wf_core.journal.progress import RunStatus
from wf_core.journal.records import Refreshed
from wf_core.journal.trace import RESULT
from wf_core.machine.limits import RunLimits, Sample
from wf_core.monitor import Monitor
from wf_core.runtime.api import Invocation, RunOptions, checked_answers, stores_in
from wf_core.runtime.async_driver import AsyncDriver
from wf_core.runtime.event_loop import run_on_own_loop
from wf_core.runtime.plans import checked_input
from wf_core.runtime.session import Session
from wf_core.storage.question_pages import OpenQuestions
from wf_core.storage.reader import StoredRun
from wf_core.storage.stores import open_store
from wf_core.storage.wording import amount, describe_forecast, printable
from wf_core.values import Json, decode, pack

_EXIT_STATUSES: Final = {RunStatus.COMPLETED: 0, RunStatus.FAILED: 1, RunStatus.INTERRUPTED: 3}
_INTERRUPTED: Final = 130


@dataclass(frozen=True)
class Flags:
    """The options that `wf run` and `wf resume` share."""

    handlers: Path | None
    budget: int | None
    max_cost: float | None
    strict: bool
    database: str | None
    refresh_cache: bool
    sample: int | None
    max_repeats: int | None = None
    item: str | None = None

    def __post_init__(self) -> None:
        if self.item is not None and self.sample is not None:
            raise CallerError("--item and --sample both choose what runs. Give one of them.")

    def sampling(self) -> Sample | None:
        if self.item is not None:
            return Sample(1, item=self.item)
        return None if self.sample is None else Sample(self.sample)


class Runner:
    """Starts or resumes one workflow, and gives the command's exit status."""

    def __init__(self, spec: str, flags: Flags) -> None:
        self._spec = spec
        self._flags = flags
        self._source = load(spec, flags.handlers)
        self._plan = self._source.plan()
        self._folder = RUNS_FOLDER / re.sub(r"[^\w-]", "_", self._plan.name)[:100]

    def start(self, given: str, store: str | None) -> int:
        workflow_input = checked_input(self._plan, _read_input(given))
        sampled = store or self._latest_store()
        if sampled is not None and self._holds_sample(sampled, workflow_input):
            say("This goes on from the sample that was run with this input.")
            return self._carry_out(self._invocation(workflow_input, sampled), sampled)
        store = store or str(
            self._folder / f"{time.strftime('%Y%m%d-%H%M%S')}-{time.time_ns() // 1000 % 10**6:06}"
        )
        if stores_in(open_store(store)).open() is not None:
            raise StoreError(f"{store} holds a run already. Use `wf resume`, or another --store.")
        return self._carry_out(self._invocation(workflow_input, store), store)

    def resume(self, store: str | None, answers: Path | None, *, retry_failed: bool) -> int:
        store = store or self._latest_store()
        if store is None:
            raise StoreError(f"There is no run under {self._folder}. Name one with --store.")
        run = stored_run(store)
        stored_input = run.workflow_input()
        if stored_input is None:
            raise StoreError(f"The run in {store} was stopped before it began. Start a new one.")
        invocation = self._invocation(checked_input(self._plan, stored_input), store)
        given = read_answers(answers) if answers else []
        invocation.answers = checked_answers(
            given, OpenQuestions(run).requests(), lambda: run.journal({})
        )
        invocation.retry_failed = retry_failed
        return self._carry_out(invocation, store)

    def _latest_store(self) -> str | None:
        return max(map(str, self._folder.glob("*/")), default=None)

    def _holds_sample(self, store: str, workflow_input: Json) -> bool:
        """One item is run to try an edit out. So that takes over no results, and leaves none."""
        with suppress(DamagedError):  # An earlier run that is damaged does not stop a new one.
            run = stores_in(open_store(store)).open()
            if run is not None and run.head.forecast is not None and self._flags.item is None:
                has_unwanted_hits = self._flags.refresh_cache and _has_used_cache(run)
                given = pack(input_without(run.head.forgotten, workflow_input))
                return not has_unwanted_hits and run.attachment("input") == given
        return False

    def _invocation(self, workflow_input: Json, store: str) -> Invocation:
        flags = self._flags
        options = RunOptions(
            limits=RunLimits(flags.budget, max_cost=flags.max_cost, max_repeats=flags.max_repeats),
            open_resources=self._source.setting("resources"),
            strict=flags.strict,
            database=flags.database,
            refresh_cache=flags.refresh_cache,
        )
        return Invocation(
            self._plan,
            workflow_input,
            options,
            stores_in(open_store(store)),
            database_setting="--database",
            sample=flags.sampling(),
        )

    def _resume_command(self, store: str, sample: int | None) -> str:
        """A database's URL may hold a password, so it is not shown."""
        flags = self._flags
        database = "URL" if flags.database and "://" in flags.database else flags.database
        given = {
            "--handlers": flags.handlers,
            "--database": database,
            "--budget": flags.budget,
            "--max-cost": flags.max_cost,
            "--sample": sample,
            "--item": flags.item,
            "--store": store,
        }
        words = [str(word) for pair in given.items() if pair[1] is not None for word in pair]
        return f"wf resume {shlex.join([self._spec, *words, *['--strict'] * flags.strict])}"

    def _carry_out(self, invocation: Invocation, store: str) -> int:
        session = invocation.open()
        say(f"The run is stored in {store}")
        session = run_on_own_loop(session.run(_drive))
        monitor, error = session.monitor, session.error()
        failures = monitor.progress().failures
        if failures:
            say(f"Failures: {failures:,}. See them with: wf inspect {shlex.quote(store)}")
        if monitor.status == RunStatus.PENDING and self._flags.item is not None:
            return _show_item(session)
        if monitor.status == RunStatus.PENDING:
            forecast = stored_run(store).head.forecast
            print(printable("\n".join(describe_forecast(forecast) if forecast else [])))
            say(f"Run all items with: {self._resume_command(store, None)}")
            return 0
        if monitor.result is not None:
            if self._flags.sample is not None:
                say(f"No loop has more than {self._flags.sample:,} items, so all has been run.")
            print(json.dumps(monitor.result.output, indent=2))
            return 0
        if error is not None:
            say("\n".join(filter(None, [session.traceback(), str(error)])))
        for question in monitor.shown_questions():
            say(f"Open: {describe(question)}")
        if error is not None and self._flags.item is not None:
            return 1
        command = self._resume_command(store, self._flags.sample)
        if monitor.questions() and not sys.stdin.isatty():
            first = monitor.questions()[0]
            example = {"interrupt_id": first.id, "outcome": first.outcomes[0], "payload": {}}
            say(f"Put the answers into a file, and fill in each payload: {json.dumps([example])}")
            command += " --answers FILE"
        say(f"{'Go on' if error is None else 'Once that is fixed, go on'} with: {command}")
        return _EXIT_STATUSES.get(monitor.status, _INTERRUPTED)


async def _drive(session: Session, driver: AsyncDriver) -> None:
    """Drive the run. At a terminal, ask its questions there."""
    monitor = session.monitor
    while True:
        with _on_ctrl_c(_stopper(driver, monitor)):
            await _run_with_progress(driver, monitor)
        if monitor.status != RunStatus.INTERRUPTED or not sys.stdin.isatty():
            return
        try:
            with _on_ctrl_c(signal.default_int_handler):
                driver.answer([ask(monitor.shown_questions()[0], getpass.getuser())])
        except (KeyboardInterrupt, EOFError):
            say("")
            return


def _show_item(session: Session) -> int:
    """Say what its steps did, and print what the last one gave. Gives the exit status."""
    monitor, items = session.monitor, set(session.monitor.sampled_items())
    rows = [row for row in session.run_state()._history.rows() if is_inside(row.key, items)]
    for row in rows[1:]:
        if row.step_type != RESULT:
            say(describe_row(row))
    done = monitor.progress()
    if done.cost or done.unpriced:
        say(f"Cost: {amount(done.cost, done.unpriced)}")
    if done.items_failed:
        for traceback in monitor.tracebacks(0):
            say(traceback.text)
        return 1
    output = decode(rows[-1].output)
    print(json.dumps(output.get(VALUE) if rows[-1].step_type == RESULT else output, indent=2))
    return 0


def _has_used_cache(run: StoredRun) -> bool:
    """A run that bypasses the cache still counts a hit for each equal call that it shares."""
    return bool(run.head.progress.cache_hits) and Refreshed() not in run.journal({})


def _read_input(given: str) -> Any:
    if not given.lstrip().startswith(("{", "[")):
        return read_input(Path(given))
    try:
        return json.loads(given)
    except (ValueError, RecursionError) as error:
        raise InvalidWorkflowError(
            f"--input is not JSON: {error}. Put it in single quotes."
        ) from None


def _stopper(driver: AsyncDriver, monitor: Monitor) -> Callable[..., None]:
    loop = asyncio.get_running_loop()

    def stop() -> None:
        if monitor.stop is not None:
            driver.abort()
        else:
            say("Stopping once the calls in flight have finished. Ctrl-C again gives them up.")
            driver.stop()

    def handle(*_signal: object) -> None:
        loop.call_soon_threadsafe(stop)

    return handle


@contextmanager
def _on_ctrl_c(handler: Callable[..., Any]) -> Iterator[None]:
    earlier = signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, earlier)


async def _run_with_progress(driver: AsyncDriver, monitor: Monitor) -> None:
    columns = (
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn("{task.description}"),
        TimeRemainingColumn(),
    )
    running = asyncio.create_task(driver.run())
    with Progress(
        *columns, console=console, disable=not console.is_terminal, transient=True
    ) as bar:
        task = bar.add_task("")
        while not running.done():
            done = monitor.progress()
            counts = f"items, {done.items_failed:,} failed, {done.calls_made:,} calls"
            bar.update(
                task, total=done.items or None, completed=done.items_done, description=counts
            )
            await asyncio.wait([running], timeout=0.1)
    await running
