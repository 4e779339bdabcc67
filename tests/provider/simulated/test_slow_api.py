"""What the tab says while calls wait for the store, and how often a busy task polls."""

import asyncio
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from airflow.sdk.execution_time import comms

from tests.support.simulated import Run
from tests.support.supervisor import Supervisor
from wf_airflow.plugin import status
from wf_airflow.worker import loop
from wf_airflow.worker.signals import StopSignal
from wf_core.storage import background

WAITS, SILENT = "Calls wait for the store", "Nothing has been saved for"


def tab_of(airflow, run):
    return airflow.client().get(f"/wf{run.path()}").text


def after_each_head(monkeypatch, look):
    send = Supervisor.send

    def send_and_look(supervisor, msg):
        reply = send(supervisor, msg)
        if isinstance(msg, comms.SetTaskStateStore) and msg.key.startswith("wf.head"):
            look()
        return reply

    monkeypatch.setattr(Supervisor, "send", send_and_look)


def test_the_tab_says_that_calls_wait_for_the_store_until_the_task_ends(airflow, monkeypatch):
    monkeypatch.setattr(background, "NOTICED_SECONDS", 0.01)
    run, tabs = Run(airflow, "killed_strict", count=160), [""]

    def be_slow_until_the_tab_says_so():
        if run.calls() and WAITS not in tabs[-1]:
            time.sleep(0.06)
            tabs.append(tab_of(airflow, run))

    after_each_head(monkeypatch, be_slow_until_the_tab_says_so)
    run.succeed()
    assert WAITS in tabs[-1]
    assert WAITS not in tab_of(airflow, run)


@pytest.mark.parametrize(("seconds", "is_said"), [(0, False), (600, True)])
def test_the_tab_says_when_a_running_task_has_long_saved_nothing(
    airflow, monkeypatch, seconds, is_said
):
    monkeypatch.setattr(status, "time", SimpleNamespace(time=lambda: time.time() + seconds))
    run, tabs = Run(airflow, "killed_strict", count=20), []
    after_each_head(
        monkeypatch, lambda: run.calls() and not tabs and tabs.append(tab_of(airflow, run))
    )
    run.succeed()
    assert (SILENT in tabs[0]) == is_said
    assert SILENT not in tab_of(airflow, run)


def polls_within(seconds, monkeypatch, *, in_flight, delay):
    """Count a task's polls, on a clock that only pauses and requests move."""
    polls, clock = Counter(), SimpleNamespace(now=0.0)

    async def pause(_event, length):
        clock.now += length
        return clock.now > seconds

    def task_state(*_):
        polls["state"] += 1
        clock.now += delay
        return "running"

    async def serve(_driver):
        polls["inbox"] += 1

    monkeypatch.setattr(loop, "SERVE_SECONDS", 1.0)
    monkeypatch.setattr(loop, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(loop, "_is_set_within", pause)
    monkeypatch.setattr(loop, "task_state", task_state)
    answers = SimpleNamespace(delivered=0, serve=serve)
    record = SimpleNamespace(settings=SimpleNamespace(ti_id=""))
    task = loop.TaskLoop(None, answers, None, record, StopSignal(), None, None)
    with ThreadPoolExecutor(1) as pool:  # Playwright may keep an event loop on this thread.
        driver = SimpleNamespace(in_flight=in_flight, is_running=True)
        pool.submit(asyncio.run, task._serve(driver, None)).result()
    return polls


@pytest.mark.parametrize(("in_flight", "reads"), [(0, 30), (64, 10)])
def test_a_task_with_calls_in_flight_reads_its_inbox_less_often(monkeypatch, in_flight, reads):
    polls = polls_within(30, monkeypatch, in_flight=in_flight, delay=0)
    assert polls["inbox"] == reads
    assert polls["state"] == 30


def test_reading_its_own_state_takes_a_third_of_a_tasks_time_on_a_slow_api(monkeypatch):
    assert polls_within(60, monkeypatch, in_flight=64, delay=2)["state"] == 10
