"""Runs one try of a workflow task, or one wake of it. Start here to read the worker's code."""

from __future__ import annotations

import asyncio
import logging
import math
import time
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import Any

from airflow.sdk import Context

from wf_airflow.links.workflow import WorkflowLink, tab_url
from wf_airflow.options import config
from wf_airflow.options.database import database_settings
from wf_airflow.options.job import Job, seconds
from wf_airflow.state.actions import write_actions
from wf_airflow.state.inbox import ANSWER_COUNT_XCOM, Inbox
from wf_airflow.state.record import OnlyPolls, TaskRecord, TaskSettings
from wf_airflow.state.refusal import Refusal, write_refusal
from wf_airflow.state.supervisor import XComs, sdk_safe_on_event_loop
from wf_airflow.worker.answers import AnswerService
from wf_airflow.worker.exceptions import AirflowExceptions
from wf_airflow.worker.loop import TaskLoop
from wf_airflow.worker.opening import open_run
from wf_airflow.worker.outcome import TaskOutcome
from wf_airflow.worker.progress import ProgressReporter, log_settings
from wf_airflow.worker.resume_rules import Verdict
from wf_airflow.worker.role import Finished, RunRole, Waiting
from wf_airflow.worker.signals import StopSignal
from wf_airflow.worker.spending import SpendingRules
from wf_airflow.worker.stores import TaskStores
from wf_airflow.worker.urls import urls_with_connections
from wf_core import RunLimits, RunStatus, WorkflowExecutionError
from wf_core.platform import (
    HandlerLimit,
    Head,
    Json,
    Resources,
    SaveOptions,
    Session,
    SessionOptions,
    StopReason,
    checked_input,
    decode,
    digest_of_job,
    keep_results,
    poll_all,
    run_on_own_loop,
    scope_of_jobs,
)

log = logging.getLogger(__name__)


class TaskRunner:
    """Opens a task's run, drives it as far as it goes, and says what the task does next.

    It calls Airflow's SDK throughout, so it must not run on the main thread. See `signals.py`.
    """

    def __init__(self, job: Job, context: Context, role: RunRole, stop: StopSignal) -> None:
        self._job = job
        self._context = context
        self._ti: Any = context["ti"]
        self._role = role
        self._stop = stop
        self._stores = stores = TaskStores(job, context, is_sensor=role.is_sensor)
        self._upstream_runs = [stores.upstream_run(location) for location in role.upstream_runs]
        self._opened = open_run(job, self._ti, stores, role, self._upstream_runs)
        self._run = self._opened.run
        conf = context["dag_run"].conf or {}
        self._spending = SpendingRules(job, role, conf, self._opened.shared, self._upstream_runs)
        self._record = TaskRecord(self._settings(), shared=self._opened.shared)
        self._inbox = Inbox(stores.state, self._run.head.run_id)
        self._exceptions = AirflowExceptions()
        self._is_waiting = False
        self._answers: AnswerService | None = None
        self._reporter: ProgressReporter | None = None
        self._taken_at_last_commit = self._record.shared.answers_taken

    def run(self) -> Finished | Waiting:
        outcome = TaskOutcome(
            self._ti,
            self._job,
            self._role,
            self._stores,
            self._run,
            self._record,
            self._exceptions,
            self._upstream_runs,
        )
        log_settings(self._record.settings)
        self._push_plain_xcoms()
        if self._opened.decision.verdict is Verdict.RETURN_OUTPUT:
            log.info("The run has completed already, so its stored output is returned.")
            return Finished(decode(self._run.attachment("output") or b"{}"), outcome.publish())
        session = self._poll_or_drive(outcome)
        if isinstance(session, Waiting):
            return session
        assert self._answers is not None
        if self._opened.actions:
            write_actions(self._stores.state, [])
        result = outcome.conclude(session, self._answers)
        if self._spending.sample() and session.monitor.status == RunStatus.COMPLETED:
            log.warning("No loop has more items than the sample, so all are run.")
        if self._role.shard is not None and session.monitor.result is not None:
            log.warning('The workflow ended with no loop "%s" to shard.', self._role.shard.loop_id)
        if session.monitor.status == RunStatus.COMPLETED and not self._stop.since:
            self._record.shared.delivered = True
            session.save_head()
        return result

    def _poll_or_drive(self, outcome: TaskOutcome) -> Session | Waiting:
        """A wake that has only jobs to poll opens no session, unless one of them has news."""
        quiet = self._take_only_polls()

        def begin(**options: Any) -> tuple[Session, Json]:
            workflow_input = self._checked_input()
            session = self._open_session(workflow_input, **options)
            outcome.publish(RunStatus.RUNNING)
            return session, workflow_input

        async def poll_first(quiet: OnlyPolls) -> Session | Waiting:
            # The session gets the same clients on the same loop, as not all can be opened twice.
            async with AsyncExitStack() as clients:
                await (resources := Resources()).open(self._job.resources, clients)
                jobs = await asyncio.to_thread(self._run.jobs)
                findings = await poll_all(jobs, scope_of_jobs(resources, self._context))
                if findings.is_quiet and findings.polls:
                    log.info("No job has news, so nothing is replayed.")
                    due = min(*findings.polls.values(), quiet.until or math.inf)
                    return Waiting(quiet.answers_seen, due)
                given = {"findings": findings, "resources": resources, "open_resources": {}}
                return await self._drive(*await asyncio.to_thread(begin, **given))

        work = self._drive(*begin()) if quiet is None else poll_first(quiet)
        with sdk_safe_on_event_loop(), urls_with_connections():
            result: Session | Waiting = run_on_own_loop(work)
        if self._reporter is not None:
            self._reporter.close(self._stores.address)
        return result

    def _take_only_polls(self) -> OnlyPolls | None:
        """What the last session has left, if that still holds. Any commit from now on drops it."""
        shared = self._record.shared
        quiet, shared.only_polls = shared.only_polls, None
        if quiet is None or not self._opened.is_wake or self._opened.actions:
            return None
        seen = quiet.answers_seen
        may_have_answers = seen is not None and (self._role.ask or self._inbox.has_more_than(seen))
        return None if may_have_answers or time.time() >= (quiet.until or math.inf) else quiet

    def _note_only_polls(self, session: Session, answers: AnswerService) -> None:
        until = session.only_polls_until()
        if until is not None and self._is_waiting:
            until = min(until, answers.next_deadline() or math.inf)
            seen = answers.answers_seen if session.monitor.questions() else None
            self._record.shared.only_polls = OnlyPolls(seen, None if until == math.inf else until)

    def _settings(self) -> TaskSettings:
        job, ti, task = self._job, self._ti, self._ti.task
        retention = seconds(job.retention)
        return TaskSettings(
            location=self._stores.location,
            upstream_runs=self._role.upstream_runs,
            successor=None if job.successor == ti.task_id else job.successor,
            hands_over=job.on_interrupt == "stop" and not self._role.is_sensor,
            ti_id=str(ti.id),
            try_number=ti.try_number,
            max_tries=ti.max_tries,
            pool=task.pool,
            pool_slots=task.pool_slots,
            budget=job.budget.within(task.pool, task.pool_slots),
            max_cost=self._spending.max_cost(),
            answer_timeout=seconds(job.answer_timeout),
            retention=config.RETENTION_DAYS.number() * 86400 if retention is None else retention,
        )

    def _push_plain_xcoms(self) -> None:
        """Push the XComs that the server and the trigger read, bypassing any XCom backend."""
        xcoms = XComs(self._stores.address)
        xcoms.set(WorkflowLink().xcom_key, tab_url(self._ti))
        # Airflow logs an error each time that the trigger looks for an XCom that is not there.
        # The inbox is read after this, so an answer that has come already is not missed.
        if not self._opened.is_wake and self._job.plan.may_ask():
            xcoms.set(ANSWER_COUNT_XCOM, 0)

    def _checked_input(self) -> Json:
        """No run is stored for input that is refused, so the tab gets the error in another way."""
        try:
            return checked_input(self._job.plan, self._input())
        except WorkflowExecutionError as error:
            message = self._stores.privacy.mask(str(error))
            write_refusal(self._stores.state, Refusal(self._ti.try_number, message))
            raise

    def _input(self) -> Any:
        """The input to run with. A wake uses the stored one, as templates are rendered again."""
        stored = None
        if self._upstream_runs:
            stored = self._upstream_runs[0].workflow_input()
        elif self._opened.is_wake:
            stored = self._run.workflow_input()
        return self._role.workflow_input if stored is None else stored

    def _open_session(self, workflow_input: Json, **overrides: Any) -> Session:
        job, role, head = self._job, self._role, self._run.head
        head.platform = head.platform or self._record.as_json()
        self._keep_results()
        agrees = self._agrees_to_pay(workflow_input)
        # That is for the edits of cached handlers that the stop has named, or else for all repeats.
        paid_codes = [edit.code for edit in head.edits] if agrees else []
        may_repeat = agrees and not paid_codes
        if paid_codes:
            self._record.shared.job_stopped_for_repeats = None
        label = f"try {self._ti.try_number}"
        options = SessionOptions(
            limits=self._limits(),
            saving=SaveOptions(job.strict, self._stores.retry_seconds, label, self._update_head),
            handler_limits=self._handler_limits(),
            platform=self._context,
            open_resources=job.resources,
            mask=self._stores.privacy.mask,
            interpret=self._exceptions.interpret,
            shard=role.shard,
            sample=self._spending.sample(),
            database=database_settings(),
            cache_scope=self._ti.dag_id,
            refresh_cache=self._spending.refreshes_cache(),
            paid_codes=paid_codes,
            secret_words=self._stores.privacy.secret_words,
            max_repeats=None if may_repeat else int(job.max_repeats),
            replays_only=role.unfinished is not None,
            earlier_jobs=self._opened.earlier_jobs,
        )
        return Session(
            job.plan,
            workflow_input,
            replace(options, **overrides),
            self._run,
            upstream_runs=self._upstream_runs,
            resets=self._opened.decision.resets,
            answers=self._inbox.read_new(),
        )

    def _keep_results(self) -> None:
        codes = [code for pending in self._opened.actions for code in pending.codes]
        if codes:
            keep_results(database_settings(), codes)
            self._record.shared.job_stopped_for_repeats = None

    def _agrees_to_pay(self, workflow_input: Json) -> bool:
        """A Clear with the very workflow and input that `max_repeats` has stopped does too."""
        stopped = self._record.shared.job_stopped_for_repeats
        if stopped is None:
            return False
        is_asked = any(pending.action == "pay_again" for pending in self._opened.actions)
        return is_asked or stopped == digest_of_job(self._job.plan, workflow_input)

    def _limits(self) -> RunLimits:
        limits = self._job.limits(self._record.settings.budget)
        return replace(limits, max_cost=self._spending.own_max_cost())

    def _handler_limits(self) -> dict[str, HandlerLimit]:
        shards = self._role.shard_count
        return {
            name: HandlerLimit(limit.max_active, limit.per_second and limit.per_second / shards)
            for name, limit in self._job.node_limits.items()
        }

    async def _drive(self, session: Session, workflow_input: Json) -> Session:
        job, record, head, stores = self._job, self._record, self._run.head, self._stores
        monitor, privacy = session.monitor, stores.privacy
        counted = [self._run] if head.progress.items else self._upstream_runs
        counted_progress = [run.head.progress for run in counted]
        self._answers = answers = AnswerService(
            job, self._context, self._role, monitor, record, self._inbox, privacy
        )
        async with session.driving() as driver:
            for name, until in record.shared.pauses.items():
                driver.limiter.pause(name, until - time.time())
            # A body has been replayed only now.
            self._reporter = reporter = ProgressReporter(
                monitor, head, record, privacy, counted_progress
            )
            time_slice = seconds(job.time_slice)
            await TaskLoop(
                session, answers, reporter, record, self._stop, time_slice, stores.address
            ).run(driver)
            # What follows goes into the head with the last commit.
            record.shared.pauses = driver.limiter.pauses()
            reporter.count_cost()
            if monitor.stop and monitor.stop.reason is StopReason.MAX_REPEATS:
                record.shared.job_stopped_for_repeats = digest_of_job(job.plan, workflow_input)
            has_ended = monitor.status in (RunStatus.COMPLETED, RunStatus.FAILED)
            self._is_waiting = not has_ended and not self._stop.since
            self._note_only_polls(session, answers)
        return session

    def _update_head(self, head: Head) -> None:
        """Put the record into the head. Each commit has an expiry, as it may be the last."""
        retention = self._record.settings.retention
        expires_at = time.time() + retention if retention and not self._is_waiting else None
        self._record.shared.expires_at = expires_at
        if self._answers is not None:
            # This commit's questions were listed a moment ago, perhaps before the latest answers.
            self._record.shared.answers_taken = self._taken_at_last_commit
            self._taken_at_last_commit = self._answers.taken
        head.platform = self._record.as_json()
