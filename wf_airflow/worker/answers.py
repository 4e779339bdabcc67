"""Delivers answers to a running task, keeps their deadlines, and announces new questions."""

from __future__ import annotations

import asyncio
import logging
import time
from dataclasses import replace
from typing import Any, Final

import msgspec
from airflow.sdk import Context

from wf_airflow.links.workflow import tab_url
from wf_airflow.options.job import Job
from wf_airflow.state.inbox import Inbox
from wf_airflow.state.record import TaskRecord
from wf_airflow.worker.role import RunRole
from wf_core import Answer, InterruptRequest
from wf_core.platform import (
    Answered,
    AsyncDriver,
    Monitor,
    Privacy,
    RuleError,
    check_answer,
    name_of_frame,
    record_of,
)

log = logging.getLogger(__name__)

# While a run goes on, new questions are announced together, this often.
NOTIFY_SECONDS: Final = 30.0
# Longer than the server takes from reading a head to storing an answer.
_CLOSING_SECONDS: Final = 1.0


class AnswerService:
    """Takes answers from the inbox, from a sensor's `answer` function, and from deadlines."""

    def __init__(
        self,
        job: Job,
        context: Context,
        role: RunRole,
        monitor: Monitor,
        record: TaskRecord,
        inbox: Inbox,
        privacy: Privacy,
    ) -> None:
        self.delivered = 0
        # How far the run has been given the inbox.
        self.taken = inbox.position
        self._job = job
        self._context = context
        self._ask = role.ask
        self._monitor = monitor
        self._settings = record.settings
        self._shared = record.shared
        self._inbox = inbox
        self._privacy = privacy
        self._asked: set[str] = set()
        self._serving = asyncio.Lock()
        self._notified_at = time.monotonic()

    @property
    def answers_seen(self) -> int:
        return self._inbox.count

    def next_deadline(self) -> float | None:
        deadlines = map(self._settings.deadline_of, self._monitor.questions())
        return min(filter(None, deadlines), default=None)

    async def serve(self, driver: AsyncDriver) -> None:
        """Hand the driver every answer that there is now."""
        async with self._serving:
            if not self._monitor.questions() or self._monitor.stop is not None:
                return
            await self._deliver_inbox(driver)
            own = await asyncio.to_thread(self._own_answers, self._monitor.questions())
            if own:
                # An answer that the server has acknowledged must win, so it is told to stop first.
                self._shared.closing = [answer.id for answer in own]
                await driver.flush()
                await asyncio.sleep(_CLOSING_SECONDS)
                await self._deliver_inbox(driver)
                self._deliver(driver, own)
            if time.monotonic() > self._notified_at + NOTIFY_SECONDS:
                await self.notify(driver)

    async def _deliver_inbox(self, driver: AsyncDriver) -> None:
        self._deliver(driver, await asyncio.to_thread(self._inbox.read_new))
        self.taken = self._inbox.position

    def _deliver(self, driver: AsyncDriver, answers: list[Answered]) -> None:
        self.delivered += len(answers)
        driver.answer(answers)

    def _own_answers(self, questions: list[InterruptRequest]) -> list[Answered]:
        found = (self._from_callable(q) or self._at_deadline(q) for q in questions)
        return list(filter(None, found))

    def _from_callable(self, question: InterruptRequest) -> Answered | None:
        """Ask the sensor's `answer` function.

        A sensor's `answer` is asked about each question once a poke.
        """
        if self._ask is None or question.id in self._asked or question.refusal:
            return None
        self._asked.add(question.id)
        answer = self._ask(question)
        return None if answer is None else _fitting(question, answer, "The sensor's answer")

    def _at_deadline(self, question: InterruptRequest) -> Answered | None:
        deadline = self._settings.deadline_of(question)
        if deadline is None or time.time() < deadline or self._settings.successor_takes_answers:
            return None
        default = self._job.default_answer
        if default is not None and not question.refusal:
            default = replace(default, answered_by=default.answered_by or "deadline")
            answer = _fitting(question, default, "default_answer")
            if answer:
                return msgspec.structs.replace(answer, is_default=True)
        return msgspec.structs.replace(record_of(question.id, Answer()), outcome=None)

    async def notify(self, driver: AsyncDriver) -> None:
        """Tell `on_question` of the questions that it has not heard of, once they are stored."""
        self._notified_at = time.monotonic()
        new = [
            q for q in self._monitor.shown_questions() if q.asked_at > self._shared.notified_until
        ]
        if new and self._job.on_question:
            await driver.flush()
            await asyncio.to_thread(self._call_back, new)
            self._shared.notified_until = max(question.asked_at for question in new)

    def _call_back(self, questions: list[InterruptRequest]) -> None:
        shown = [
            msgspec.structs.replace(q, payload=self._privacy.mask(q.payload)) for q in questions
        ]
        link = tab_url(self._context["ti"])
        context: Any = {**self._context, "wf_questions": shown, "wf_link": link}
        callbacks = self._job.on_question
        for callback in [callbacks] if callable(callbacks) else callbacks:
            try:
                callback(context)
            except Exception:
                log.exception("on_question failed. The questions are open all the same.")


def _fitting(question: InterruptRequest, answer: Answer, source: str) -> Answered | None:
    try:
        check_answer(question, record := record_of(question.id, answer))
    except RuleError as error:
        log.error(
            '%s to "%s" in %s is refused: %s',
            source,
            question.kind,
            name_of_frame(question.frame_id),
            error,
        )
        return None
    return record
