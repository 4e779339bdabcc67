"""How much a slow store delays calls, what a kill would lose, and how many requests are made.

Time is a counter here. The calls and the writer's thread take turns, so no test depends on speed.
"""

import asyncio
import math
import threading
import time
from types import SimpleNamespace

import pytest

from dev.private_airflow import wait_for
from tests.support.documents import ask, call, document, loop
from tests.support.stores import MemoryStore
from wf_airflow.state.mirror import MirroredStore
from wf_core import Answer
from wf_core.journal.records import Called
from wf_core.platform import record_of
from wf_core.runtime import attempts
from wf_core.runtime.plans import compile_plan
from wf_core.runtime.session import Session, SessionOptions
from wf_core.storage import background, display, writer
from wf_core.storage.background import SaveOptions
from wf_core.storage.question_pages import OpenQuestions
from wf_core.storage.reader import RunStores

IN_FLIGHT = 20
TICK = 1 / 16
KINDS = ["own", "default", "objects"]


class Clock:
    """While it `is_driven`, the writer's thread sleeps until the test has moved the time on."""

    def __init__(self):
        self.now, self.is_driven = 0.0, False
        self._sleeps_until, self._changed = -math.inf, threading.Condition()

    def sleep(self, seconds):
        with self._changed:
            if not self.is_driven:
                self.now += seconds
            elif seconds:
                self._sleeps_until = self.now + seconds
                self._changed.notify_all()
                self._changed.wait_for(lambda: self.now >= self._sleeps_until or not self.is_driven)

    def move(self, seconds):
        with self._changed:
            self.now += seconds
            self._changed.notify_all()
            assert self._changed.wait_for(lambda: self._sleeps_until > self.now, timeout=60)

    def let_go(self):
        with self._changed:
            self.is_driven = False
            self._changed.notify_all()


class SlowStore(MemoryStore):
    def __init__(self, clock, delay):
        super().__init__()
        self.clock, self.delay, self.requests = clock, delay, 0

    def _request(self):
        self.requests += 1
        self.clock.sleep(self.delay)

    def read(self, name):
        self._request()
        return super().read(name)

    def write(self, name, data):
        self._request()
        super().write(name, data)

    def delete(self, name):
        self._request()
        super().delete(name)


def about_a_second(number):
    return 1 + (number * 7 % 5 - 2) / 8


class Story:
    """A run of more calls than it gets time for. `play` notes the worst that a kill could meet."""

    def __init__(self, clock, kind, delay, seconds_of=about_a_second, *, strict=False):
        self.clock, self.seconds_of, self.strict = clock, seconds_of, strict
        self.store = self.data = SlowStore(clock, delay)
        self.stores = RunStores(self.store, self.store)
        if kind == "own":
            self.stores = self.stores.claim()
        elif kind == "objects":
            self.data = SlowStore(clock, delay)
            heads = MirroredStore(self.store, self.data)
            self.stores = RunStores(heads, self.data, mirror=heads)
        self.started, self.ended, self.running = [], [], {}
        self.fewest_running, self.held_back_by = math.inf, set()
        self.oldest_unsaved = self.most_unsaved = self.most_garbage = 0
        self._seen_writes, self._saved = None, 0
        self.steps = [call("work")]

    async def work(self, payload, _ctx):
        self.started.append(self.clock.now)
        ends_at = self.clock.now + self.seconds_of(payload["value"])
        if self.clock.is_driven:
            self.running[gate := asyncio.Event()] = ends_at
            await gate.wait()
        self.ended.append(self.clock.now)
        return payload

    def play(self, seconds, each_tick=lambda: None):
        asyncio.run(self._play(seconds, each_tick))
        return self

    async def _play(self, seconds, each_tick):
        each = loop("each", self.steps, active=IN_FLIGHT, interrupt="park", max_outstanding=5000)
        plan = compile_plan(document(each), {"work": self.work})
        options = SessionOptions(saving=SaveOptions(self.strict))
        session = Session(plan, {"items": list(range(5000))}, options, self.stores.new_run("test"))
        self.clock.now, self.clock.is_driven = self.clock.now + 1, True
        async with session.driving() as driver:
            try:
                self.driver = driver
                self.clock.move(0)
                self.began, requests = self.clock.now, self.store.requests
                driving = asyncio.create_task(driver.run())
                while self.clock.now < self.began + seconds:
                    await self._end_due_calls()
                    self._take_notes(driver)
                    each_tick()
                    self.clock.move(TICK)
                self.requests_a_second = (self.store.requests - requests) / seconds
                driver.abort()
                await driving
            finally:
                self.store.delay = self.data.delay = 0
                self.clock.let_go()

    async def _end_due_calls(self):
        for gate in [gate for gate, at in self.running.items() if at <= self.clock.now]:
            del self.running[gate]
            gate.set()
        for _ in range(10):
            await asyncio.sleep(0)

    def stored_run(self):
        return RunStores(MemoryStore(self.store.blobs), MemoryStore(self.data.blobs)).open()

    def _take_notes(self, driver):
        if self._seen_writes != (writes := (self.store.writes, self.data.writes)):
            run = self.stored_run()
            self._seen_writes = writes
            self._saved = sum(type(record) is Called for record in run.journal({}))
            garbage = self.data.blobs.keys() - {"head-0", "head-1", "owner", *run.listed_names()}
            self.most_garbage = max(self.most_garbage, len(garbage))
        unsaved = self.ended[self._saved :]
        self.most_unsaved = max(self.most_unsaved, len(unsaved))
        self.oldest_unsaved = max([self.oldest_unsaved, *(self.clock.now - at for at in unsaved)])
        self.fewest_running = min(self.fewest_running, len(self.running))
        self.held_back_by.update({"store"}.intersection(driver.held_back_by()))


@pytest.fixture
def clock(monkeypatch):
    clock, remove = Clock(), writer.RunWriter.remove_some_unlisted

    def remove_and_rest(*arguments):
        remove(*arguments)
        clock.sleep(TICK)

    fake = SimpleNamespace(monotonic=lambda: clock.now, time=lambda: clock.now)
    for module in (background, display, writer):
        monkeypatch.setattr(module, "time", fake)
    monkeypatch.setattr(attempts, "time", SimpleNamespace(monotonic=fake.monotonic, time=time.time))
    monkeypatch.setattr(background, "GATHER_SECONDS", 0)
    monkeypatch.setattr(writer.RunWriter, "remove_some_unlisted", remove_and_rest)
    return clock


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("delay", [0.25, 1, 2])
def test_no_call_waits_for_a_slow_store_and_a_kill_loses_under_twelve_delays(clock, kind, delay):
    story = Story(clock, kind, delay).play(10 + 15 * delay)
    assert story.fewest_running == IN_FLIGHT
    assert story.held_back_by == set()
    assert delay < story.oldest_unsaved <= 12 * delay


def test_fast_calls_do_not_wait_for_a_slow_store_either(clock):
    story = Story(clock, "default", 0.5, lambda _: TICK).play(6)
    assert story.fewest_running == IN_FLIGHT


def test_calls_wait_once_a_result_has_been_unsaved_for_twelve_delays(clock, monkeypatch):
    story = Story(clock, "own", 0.25)
    # The first commit stores the input in so many pieces that it outlasts the story.
    monkeypatch.setattr(writer, "MAX_PIECE_BYTES", 100)
    story.play(8)
    assert story.started[-1] - story.began == pytest.approx(12 * 0.25, abs=0.25)
    assert story.held_back_by == {"store"}


def test_calls_wait_once_unsaved_entries_fill_their_memory(clock, monkeypatch):
    monkeypatch.setattr(background, "_UNSAVED_ENTRIES", 300)
    story = Story(clock, "own", 2, lambda _: TICK).play(5)
    assert IN_FLIGHT < len(story.started) < 300


@pytest.mark.parametrize("kind", ["own", "default"])
@pytest.mark.parametrize(("delay", "silence"), [(0, 2), (0.25, 2), (1, 4)])
def test_no_call_starts_once_a_store_that_hangs_has_been_silent(clock, kind, delay, silence):
    story, last_request = Story(clock, kind, delay, lambda n: 2 * about_a_second(n)), {}

    def hang():
        last_request.setdefault(story.store.requests, clock.now)
        if clock.now >= story.began + 5:
            story.store.delay = 1000

    story.play(16, hang)
    assert story.started[-1] <= max(last_request.values()) + silence
    assert story.running == {}
    assert story.held_back_by == {"store"}


def test_one_outage_does_not_make_a_store_count_as_slow(clock):
    stores = RunStores(store := SlowStore(clock, 0.01), store)
    run_writer = writer.RunWriter(stores.new_run("test"))
    store.delay = 60
    run_writer.commit()
    assert run_writer.delay == pytest.approx(0.01)
    run_writer.commit()
    assert run_writer.delay == pytest.approx(60)


def test_calls_go_on_at_full_speed_on_a_store_that_has_become_slow(clock):
    story = Story(clock, "default", 0)

    def slow_down():
        story.store.delay = 2
        if clock.now < story.began + 20:
            story.fewest_running = math.inf

    assert story.play(45, slow_down).fewest_running == IN_FLIGHT


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.slow
def test_garbage_stays_bounded_in_a_long_run_on_a_slow_store(clock, kind, strict):
    story = Story(clock, kind, 2 * TICK, lambda n: 4 + n % 16 / 4, strict=strict).play(120)
    assert story.data.writes > 120
    assert story.most_garbage <= 40


@pytest.mark.parametrize("delay", [0, 1])
def test_a_strict_run_starts_no_call_while_a_result_is_unsaved(clock, delay):
    story = Story(clock, "default", delay, strict=True).play(15)
    assert len(story.started) > 2 * IN_FLIGHT
    assert story.most_unsaved <= IN_FLIGHT
    assert story.held_back_by == ({"store"} if delay else set())


def test_a_strict_run_keeps_no_result_back(clock):
    story = Story(clock, "default", 0, lambda n: 0.5 if n == 0 else 9, strict=True).play(3)
    assert story.most_unsaved == 1
    assert story.oldest_unsaved <= TICK


def test_the_log_says_once_that_calls_wait_and_how_slow_the_store_is(clock, caplog):
    story = Story(clock, "default", 1, strict=True)

    def read_log():
        if story.held_back_by:
            wait_for(lambda: caplog.messages, "the warning", every=0.01)

    story.play(15, read_log)
    (message,) = caplog.messages
    assert message.startswith("Calls wait for the store")
    assert "A write takes 1.00 s. With strict=True" in message


@pytest.mark.parametrize("seconds", [1, 5])
def test_slow_calls_leave_room_for_the_polls_within_five_requests_a_second(clock, seconds):
    story = Story(clock, "default", 0, lambda n: seconds * about_a_second(n)).play(30)
    # A task reads its state each second, and its inbox every third second.
    assert story.requests_a_second <= 5 - 1 - 1 / 3
    assert story.fewest_running == IN_FLIGHT


def test_results_of_slow_calls_gather_only_until_they_are_as_many_as_the_calls_in_flight(clock):
    story = Story(clock, "default", 0, lambda n: 1 + n / 16 if n < IN_FLIGHT else 1.25).play(10)
    assert IN_FLIGHT / 2 < story.most_unsaved <= IN_FLIGHT


def test_results_of_slow_calls_gather_for_two_seconds_at_most(clock):
    story = Story(clock, "default", 0, lambda n: 10 * about_a_second(n)).play(20)
    assert 1 < story.oldest_unsaved <= 2


def test_the_result_of_a_fast_call_is_saved_at_once_beside_slow_calls(clock):
    story = Story(clock, "default", 0, lambda n: TICK if IN_FLIGHT - 2 < n < 25 else 9).play(3)
    assert len(story.ended) == 6
    assert story.oldest_unsaved <= 0.1


@pytest.mark.parametrize("kind", ["own", "objects"])
def test_no_result_is_kept_back_from_a_store_that_is_not_the_platforms(clock, kind):
    story = Story(clock, kind, 0).play(4)
    assert story.most_unsaved > 0
    assert story.oldest_unsaved <= 0.1


def shown_questions(story):
    stored = OpenQuestions(story.stored_run())
    return {
        question.request.id
        for page in stored.pages
        for position, question in enumerate(stored.questions_of(page))
        if page.open >> position & 1
    }


def test_new_questions_after_slow_calls_are_stored_together_every_five_seconds(clock):
    story, counts = Story(clock, "default", 0), {}
    story.steps.append(ask("review"))
    story.play(14, lambda: counts.setdefault(len(shown_questions(story)), clock.now))
    _, first, second, third = counts.values()
    assert first - story.began <= 2
    assert 5 <= second - first <= 6.5
    assert 5 <= third - second <= 6.5


def test_an_answered_question_closes_with_the_next_commit_while_new_ones_wait(clock):
    story, answered, closed_at = Story(clock, "default", 0), {}, []
    story.steps.append(ask("review"))

    def answer_the_first():
        shown = shown_questions(story)
        if shown and not answered:
            answered[min(shown)] = clock.now
            story.driver.answer([record_of(min(shown), Answer("submitted"))])
        elif answered and shown.isdisjoint(answered):
            closed_at.append(clock.now)

    story.play(5, answer_the_first)
    assert closed_at[0] - min(answered.values()) <= 2
