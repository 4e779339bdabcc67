"""A session: one process opens a run, replays it, drives it as far as it goes, and closes it.

The Python API, the `wf` command and Airflow all run a workflow through this class.
"""

from __future__ import annotations

import asyncio
import math
import sys
import time
import uuid
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Collection,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any, get_args

from msgspec.structs import replace as replace_fields

from wf_core.bodies.host import Host, HostOptions
from wf_core.bodies.running import WorkflowBodies
from wf_core.calls.dispatcher import Dispatcher
from wf_core.data.cached_files import contents_of
from wf_core.database.settings import DatabaseSettings
from wf_core.errors import WorkflowExecutionError
from wf_core.identity.carried import Inspector
from wf_core.jobs.client import JobClient
from wf_core.jobs.filling import Jobs
from wf_core.jobs.outside import Findings
from wf_core.journal.forgotten import input_without
from wf_core.journal.kept import KeptFiles
from wf_core.journal.lookup import Journal
from wf_core.journal.parts import Notice
from wf_core.journal.progress import Forecast, Job, Outline, RunStatus
from wf_core.journal.records import (
    RETRY_FAILED,
    ROOT,
    Answered,
    Forgot,
    Record,
    Refreshed,
    Restarted,
)
from wf_core.journal.trace import Row
from wf_core.machine.cache import RunCache
from wf_core.machine.context import StepContext
from wf_core.machine.frames import PauseScope
from wf_core.machine.limits import HandlerLimit, RunLimits, Sample, Shard
from wf_core.machine.plan import Plan
from wf_core.machine.stops import Stop, StopReason, traceback_of
from wf_core.monitor import Monitor
from wf_core.questions.answers import already_answered, says_the_same
from wf_core.runtime.async_driver import AsyncDriver
from wf_core.runtime.context import Environment, scope_of_jobs
from wf_core.runtime.database_client import CacheClient, DatabaseClient
from wf_core.runtime.event_loop import OwnLoop
from wf_core.runtime.forecast import forecast_of
from wf_core.runtime.plans import refusing_input
from wf_core.runtime.resources import Resources
from wf_core.runtime.run_state import History, RunState
from wf_core.runtime.sync_driver import SyncDriver
from wf_core.storage.archive import MemoryArchive, StoredArchive
from wf_core.storage.background import Attachments, BackgroundWriter, SaveOptions
from wf_core.storage.browsing import Filter, Trace
from wf_core.storage.display import Display
from wf_core.storage.format import VERSION, Head
from wf_core.storage.privacy import Privacy
from wf_core.storage.reader import StoredRun
from wf_core.storage.summary import MAX_SESSIONS, with_earlier
from wf_core.storage.writer import RunWriter
from wf_core.values import Json, as_plain, encode, pack, unpack
from wf_core.values.files import keeper
from wf_core.values.hiding import Hiding


@dataclass(frozen=True, kw_only=True)
class SessionOptions:
    """How a session runs.

    :param handler_limits: A platform's limits, by handler. If they are given, even with no entry,
        a `RetryAfter` pauses the other calls of its handler too.
    :param platform: What handlers get as `ctx.platform`.
    :param resources: Clients that are open already.
    :param open_resources: Clients that are opened for this session, and closed after it.
    :param mask: Takes a platform's secrets out of a failure's message or item.
    :param secret_words: What a platform adds to the words that mark a name as a secret's.
    :param interpret: Says what a platform's own exception means when a handler raises it.
    :param sample: Run only a few items. Without it, a run that was sampled retries its failures.
    :param replays_only: Make no call, and let recorded failures fail the run.
    :param refuse: Makes the error for an answer that cannot be used. Otherwise it is asked again.
    :param clock: The time by which waits end. A test moves it ahead.
    :param fakes: What a body calls instead of these functions.
    :param database: Without one, nothing is cached and no rate limit holds.
    :param cache_scope: Whose entries the run uses. The default is its workflow's name.
    :param refresh_cache: Have this run bypass the cache from now on, and replace what it holds.
    :param paid_codes: The edits of cached handlers that a person has agreed to pay for.
    :param findings: What has been learnt about the run's jobs since its last session.
    :param earlier_jobs: Jobs of the run that this one replaces, to cancel and to clean up.
    :param uses_jobs: False has the call of a `BatchJob` made as an ordinary one.
    """

    limits: RunLimits = field(default_factory=RunLimits)
    saving: SaveOptions = field(default_factory=SaveOptions)
    handler_limits: Mapping[str, HandlerLimit] | None = None
    platform: Any = None
    resources: Mapping[str, Any] | None = None
    open_resources: Mapping[str, Any] = field(default_factory=dict)
    mask: Callable[[Any], Any] = lambda value: value
    secret_words: Sequence[str] = ()
    interpret: Callable[[BaseException], BaseException] | None = None
    shard: Shard | None = None
    sample: Sample | None = None
    max_repeats: int | None = None
    replays_only: bool = False
    refuse: Callable[[Answered, str], Exception] | None = None
    clock: Callable[[], float] = time.time
    fakes: Mapping[Any, Callable[..., Any]] = field(default_factory=dict)
    database: DatabaseSettings | None = None
    cache_scope: str | None = None
    refresh_cache: bool = False
    paid_codes: Collection[str] = ()
    findings: Findings = field(default_factory=Findings)
    earlier_jobs: Sequence[Job] = ()
    uses_jobs: bool = True


class Session:
    """Making one takes the run over and replays it. No call is made until it is driven.

    A body needs an event loop, so it is replayed as `driving` begins.

    :param workflow_input: What `checked_input` gave.
    :param run: A stored run, the history of one in memory, or None for a new one in memory.
    :param upstream_runs: The stored runs that this one carries on, starting with the first.
    :param resets: What is to be made again although it is recorded.
    :param answers: Answers that have come since the last session.
    """

    def __init__(
        self,
        plan: Plan,
        workflow_input: Json,
        options: SessionOptions,
        run: StoredRun | History | None = None,
        *,
        upstream_runs: Sequence[StoredRun] = (),
        resets: Iterable[Forgot | Restarted] = (),
        answers: Iterable[Answered] = (),
    ) -> None:
        self._plan = plan
        self._options = options
        self._run = run
        stored = (each for each in (*upstream_runs, run) if isinstance(each, StoredRun))
        forgotten = [keys for each in stored for keys in each.head.forgotten]
        workflow_input = input_without(forgotten, workflow_input)
        self._input = pack(workflow_input)
        self._writer = RunWriter(run) if isinstance(run, StoredRun) else None
        self._background: BackgroundWriter | None = None
        self._opened_resources = Resources(options.resources or {})
        inspector = Inspector(options.secret_words)
        self._context = context = _read_past(run, upstream_runs, options, inspector)
        context.forgotten = forgotten
        if options.refresh_cache and not context.journal.refreshes_cache:
            context.record(Refreshed())
        if options.database is not None:
            context.contents_of = contents_of
            scope = options.cache_scope or plan.name
            context.cache = RunCache(
                scope, context.run_id, context.journal, context.log.append, context.scheduler
            )
        self._root = plan.frame_class(ROOT, "workflow", None, 0, PauseScope(None), Hiding())
        self._dispatcher = Dispatcher(context, options.limits.max_cost, options.max_repeats)
        self.monitor = Monitor(context, self._root)
        self._uses_at_start = self.monitor.uses()
        self._answers = list(answers)
        self._upstream_runs = upstream_runs
        self._archive = None
        if self._writer is not None:
            self._archive = StoredArchive(self._writer, upstream_runs, context.log)
        archive = self._archive or MemoryArchive(context.journal, context.log)
        self._files = KeptFiles(archive)
        self._earlier_graphs: list[Outline] = []
        self._bodies: Host | None = None
        self._jobs: JobClient | None = None
        if plan.has_bodies():
            hosting = HostOptions(
                trace=partial(_rows_of, run, upstream_runs),
                clock=options.clock,
                archive=archive,
                inspector=inspector,
                retry_seconds=options.saving.retry_seconds,
                fakes=options.fakes,
            )
            self._bodies = Host(context, self._dispatcher, hosting)
            context.run_body = WorkflowBodies(self._bodies).run
            self._jobs = self._bodies.jobs = self._open_jobs(self._bodies)

        with refusing_input(plan, workflow_input):
            self._state = plan.start(context, self._root, workflow_input)
        context.record(plan.revision())
        was_sampled = isinstance(run, StoredRun) and run.head.stopped_by == StopReason.SAMPLE
        if was_sampled and options.sample is None:
            resets = [*resets, RETRY_FAILED]
        for reset in resets:
            context.journal.retries_failures |= reset == RETRY_FAILED
            context.record(reset)
        for answer in self._answers:
            context.answer(answer, time.time())
        if options.replays_only:
            context.scheduler.stop(Stop(StopReason.REQUESTED))
        context.start(self._root, time.time())
        if self._bodies is None:
            self._refuse_unused_answers()

    def _open_jobs(self, host: Host) -> JobClient:
        options = self._options
        jobs = Jobs(
            self._context, self._dispatcher, host.options.archive, are_used=options.uses_jobs
        )
        scope = scope_of_jobs(self._resources(), options.platform)
        for job in options.earlier_jobs:
            jobs.change(replace_fields(job, estimate=0.0, cost=0.0, unpriced=0, is_inherited=True))
        client = JobClient(host, jobs, scope, dict(options.findings.polls))
        while options.findings.news:  # They may be large, so they are not kept.
            client.apply(options.findings.news.pop(0), None)
        return client

    def _resources(self) -> Mapping[str, Any]:
        given = self._options.resources
        return self._opened_resources if self._options.open_resources or given is None else given

    def _job_list(self) -> list[Job]:
        """Another thread may ask for it."""
        return list(self._context.journal.jobs.copy().values())

    def only_polls_until(self) -> float | None:
        """If the driver has stopped with only polls to make: when something else is due."""
        jobs, context = self._jobs and self._jobs.jobs, self._context
        if not jobs or not jobs.open or self.monitor.stop is not None or context.wants_replay:
            return None
        return min(context.next_wait() or math.inf, jobs.retry_at)

    def run_sync(self) -> Session:
        """As `run`, but one call at a time."""
        session = self
        with OwnLoop() as loop, ExitStack() as clients:
            self._opened_resources.open_sync(self._options.open_resources, clients, loop)
            while True:
                with ExitStack() as stack:
                    stack.callback(keeper.reset, keeper.set(session._files))
                    session._start_saving(on_error=lambda: None)
                    stack.callback(session._finish_saving)
                    SyncDriver(session._environment(stack), session._background, loop).run()
                if not session._wants_replay:
                    return session
                session = session._following()

    async def run(
        self,
        drive: Callable[[Session, AsyncDriver], Awaitable[None]] = lambda _, driver: driver.run(),
        make_driver: Callable[..., AsyncDriver] = AsyncDriver,
    ) -> Session:
        """Drive the run, in further sessions too if it asks for a replay. Gives the last one."""
        session = self
        async with AsyncExitStack() as clients:
            while True:
                async with session.driving(make_driver, clients) as driver:
                    await drive(session, driver)
                if not session._wants_replay:
                    return session
                session = await asyncio.to_thread(session._following)

    @property
    def _wants_replay(self) -> bool:
        stop = self.monitor.stop
        return stop is not None and stop.reason is StopReason.REPLAY

    def _following(self) -> Session:
        """It uses the clients that this one has opened. Not every client can be opened twice."""
        findings = Findings(polls=self._jobs.polls if self._jobs else {})
        options = replace(self._options, refuse=None, findings=findings, earlier_jobs=())
        run = self._run
        if options.open_resources:
            options = replace(options, resources=self._opened_resources, open_resources={})
        if isinstance(run, StoredRun):
            run.stores.require_owner()
        past = run.stores.claim().reopen() if isinstance(run, StoredRun) else self._history()
        given = unpack(self._input)
        return Session(self._plan, given, options, past, upstream_runs=self._upstream_runs)

    @asynccontextmanager
    async def driving(
        self,
        make_driver: Callable[..., AsyncDriver] = AsyncDriver,
        clients: AsyncExitStack | None = None,
    ) -> AsyncIterator[AsyncDriver]:
        """Give a driver to run, once or more. However the block ends, the run is stored.

        The resources that it opens are closed with the block, or else with `clients`.
        """
        loop = asyncio.get_running_loop()

        def stop_driver() -> None:
            driver.stop()

        async with AsyncExitStack() as stack:
            stack.callback(keeper.reset, keeper.set(self._files))
            if self._bodies is not None:
                self._bodies.open()
                stack.push_async_callback(self._bodies.close)
                if self._context.journal.has_records:
                    await self._bodies.replay()
                self._refuse_unused_answers()
            await self._opened_resources.open(self._options.open_resources, clients or stack)
            self._start_saving(on_error=lambda: loop.call_soon_threadsafe(stop_driver))
            if self._background is not None:
                stack.push_async_callback(asyncio.to_thread, self._finish_saving)
            driver = make_driver(self._environment(stack), self._background)
            if self._bodies is not None:
                self._bodies.go_live()
            yield driver

    def save_head(self) -> None:
        """Commit once more after the run has been driven, for what `before_commit` now adds."""
        if self._writer is not None:
            self._options.saving.before_commit(self._writer.head)
            self._writer.commit_last()

    @property
    def has_store_failed(self) -> bool:
        """Whether nothing more can be stored, so that any further result would be lost."""
        return self._background is not None and self._background.error is not None

    @property
    def wake_at(self) -> float | None:
        """When the run can move again without an answer."""
        stop = self.monitor.stop
        return self._context.next_due() if stop is None else stop.until

    def error(self) -> WorkflowExecutionError | None:
        stop = self.monitor.stop
        if stop is None or not stop.fails_run:
            return None
        verb = "stopped:" if stop.failure is None else "failed at"
        name = self._plan.name
        error = WorkflowExecutionError(f'Workflow "{name}" {verb} {stop.message}')
        error.__cause__ = stop.cause
        return error

    def traceback(self) -> str | None:
        """The traceback of the exception that failed the run, without hidden values."""
        stop = self.monitor.stop
        return None if stop is None else traceback_of(stop.cause, stop.hidden_texts)

    def _refuse_unused_answers(self) -> None:
        refuse = self._options.refuse
        if refuse is None:
            return
        for answer in self._answers:
            first = self._context.journal.answers[answer.id]
            cause = self._context.refusals.get(answer.id)
            if not says_the_same(first, answer):
                cause = already_answered(first)
            if cause is not None:
                raise refuse(answer, cause)

    def run_state(self) -> RunState:
        """The run as the Python API returns it."""
        monitor, error = self.monitor, self.error()
        return RunState(
            workflow_name=self._plan.name,
            status=monitor.status,
            state=as_plain(self._state),
            output=monitor.result.output if monitor.result else {},
            outcome=monitor.result.outcome if monitor.result else None,
            error=str(error) if error else None,
            cost=monitor.progress().cost,
            unpriced=monitor.progress().unpriced,
            interrupts=monitor.questions(),
            _history=self._history(),
        )

    def _history(self) -> History:
        context, run = self._context, self._run
        first_version = context.journal.first_version
        notices = get_args(Notice)
        logged: list[Any] = [entry for entry in context.log if type(entry) not in notices]
        entries = run.stores if isinstance(run, StoredRun) else [*_entries_of(run), *logged]
        return History(context.run_id, first_version, self._input, self.monitor.frames(), entries)

    def _environment(self, stack: ExitStack | AsyncExitStack) -> Environment:
        options = self._options
        environment = Environment(
            self._context,
            self._dispatcher,
            options.handler_limits,
            options.limits,
            options.platform,
            self._resources(),
            options.mask,
            options.interpret,
            self._bodies,
            options.clock,
        )
        if _is_tracing():
            from wf_core.runtime.spans import Spans

            spans = Spans(options.mask)
            stack.callback(spans.close)
            self._context.on_frame_end = spans.end_frame
            environment = replace(environment, spans=spans)
        if options.database is None or self._context.cache is None:
            return environment
        database = DatabaseClient(options.database, self._context.scheduler)
        stack.callback(database.close)
        privacy = self._writer.stores.privacy if self._writer else Privacy()
        cache = CacheClient(
            database,
            self._context,
            self._context.cache,
            self.monitor,
            options.max_repeats,
            privacy,
            options.clock,
            options.paid_codes,
        )
        return replace(environment, database=database, cache=cache)

    def _start_saving(self, on_error: Callable[[], object]) -> None:
        writer, archive, saving = self._writer, self._archive, self._options.saving
        if writer is None or archive is None:
            return
        run, head, privacy = writer.run, writer.head, writer.stores.privacy
        summary = run.summary()
        summary.sessions = [*summary.sessions, (time.time(), saving.label)][-MAX_SESSIONS:]
        with_parts = [each for each in (run, *self._upstream_runs) if each.head.has_parts]
        self._earlier_graphs = [outline for each in with_parts for outline in each.graph()]
        upstream = [
            step for each in with_parts if each is not run for step in each.summary().traced_steps
        ]
        counted, summary.rows = summary.rows, run.row_count()
        privacy.scan(self._input)
        graph = None if self._bodies is None else self._outlines
        self._display = Display(
            self.monitor,
            writer,
            archive,
            summary,
            upstream,
            graph,
            self._job_list,
            self._uses_at_start,
        )
        if counted < summary.rows:  # The last session was killed.
            uncounted = [row for _, row in Trace([run]).rows(Filter(), counted)]
            self._display.count_drafts(uncounted)
            self._display.count_steps(uncounted if head.has_parts else ())
        head.status, head.workflow_name = RunStatus.RUNNING, self._plan.name
        head.outcome = head.error = head.stopped_by = head.wake_at = head.forecast = None
        head.edits, head.ledger = [], run.ledger()
        spending = self._context.journal.spending
        head.inherited_cost, head.inherited_saved = (
            spending.inherited_cost,
            spending.inherited_saved,
        )
        attachments: Attachments = {"graph": encode(self._outlines()), "output": None}
        if run.attachment("input") != self._input:
            attachments["input"] = self._input

        def stop() -> None:
            self._context.scheduler.stop(Stop(StopReason.STORE_FAILED))
            on_error()

        self._background = BackgroundWriter(
            self._context.log, writer, self._display, saving, attachments, stop
        )
        archive.wait_until_stored = self._background.wait_until_stored

    def _outlines(self) -> list[Outline]:
        plans = {plan.subgraph: plan for plan in self._plan.with_subgraphs()}.values()
        edges = list(self._context.stats.edges)
        return [with_earlier(plan.outline(edges), self._earlier_graphs) for plan in plans]

    def _finish_saving(self) -> None:
        if self._background is not None:
            self._background.close(self._describe_end)

    def _describe_end(self, head: Head) -> Attachments:
        monitor, error = self.monitor, self.error()
        result, stop = monitor.result, monitor.stop
        head.status, head.outcome = monitor.status, result.outcome if result else None
        head.error = self._display.masked(str(error)) if error else None
        head.stopped_by = stop.reason.value if stop and stop.is_final else None
        if head.stopped_by == StopReason.MAX_REPEATS and self._context.cache is not None:
            head.edits = list(self._context.cache.edits)
        if stop is not None and stop.reason is StopReason.SAMPLE:
            head.stopped_by, head.forecast = stop.reason.value, self._forecast()
        head.wake_at, head.outputs = self.wake_at, self._context.stats.outputs
        head.loops_at_max_outstanding = monitor.loops_at_max_outstanding()
        return {"output": encode(result.output) if result else None}

    def _forecast(self) -> Forecast | None:
        sample, budget = self._options.sample, self._options.limits.max_active_calls
        assert sample is not None
        assert self._writer is not None
        if sample.item is not None:
            return None
        trace = self._writer.run.trace()
        return forecast_of(sample, self._context.stats, self.monitor.progress(), trace, budget)


def _entries_of(history: History | None) -> list[Record | Row]:
    return [] if history is None else [*history.records(), *history.rows()]


def _rows_of(run: StoredRun | History | None, upstream_runs: Sequence[StoredRun]) -> Iterator[Row]:
    if isinstance(run, StoredRun):
        for each in (run, *upstream_runs):
            yield from each.stores.reopen().trace()
    elif run is not None:
        yield from run.rows()


def _read_past(
    run: StoredRun | History | None,
    upstream_runs: Sequence[StoredRun],
    options: SessionOptions,
    inspector: Inspector,
) -> StepContext:
    """Load what earlier sessions have recorded."""
    run_id, first_version = uuid.uuid4().hex, VERSION
    records: Iterable[Record] = ()
    traced: dict[str, int] = {}
    if isinstance(run, StoredRun):
        run_id, first_version = run.head.run_id, (*upstream_runs, run)[0].head.first_version
        records = run.journal(traced)
    elif run is not None:
        run_id, first_version, records = run.run_id, run.first_version, run.records()
        traced.update((row.key, row.mark) for row in run.rows() if row.mark)
    journal = Journal(
        records,
        inherited=chain.from_iterable(each.journal(traced) for each in upstream_runs),
        keeps_failures=options.replays_only,
        first_version=first_version,
    )
    return StepContext(
        run_id=run_id,
        journal=journal,
        traced=traced,
        max_steps=options.limits.max_steps,
        max_retry_wait=options.limits.max_retry_wait,
        mask=options.mask,
        fingerprint=inspector.fingerprint,
        shard=options.shard,
        sample=options.sample,
    )


def _is_tracing() -> bool:
    """Whether a span is being recorded, as Airflow's is around a task. This imports nothing."""
    trace = sys.modules.get("opentelemetry.trace")
    return trace is not None and bool(trace.get_current_span().is_recording())
