"""Tasks that are killed, stopped or replaced while they run."""

import signal

import psutil
import pytest

from tests.support.live import Run


@pytest.mark.basic
def test_three_kills_lose_nothing_and_repeat_little(airflow):
    most_repeats = {"killed": 64, "killed_strict": 16}
    # Calls start 16 at a time, and each kill falls at another place among them.
    suspend = [{"try": number, "after": 300 + 7 * number} for number in (1, 2, 3)]
    runs = [Run(airflow, name, count=1600, delay=0.05, suspend=suspend) for name in most_repeats]
    for _ in suspend:
        for run in runs:
            run.suspended().kill()

    for run in runs:
        assert run.succeed().output() == {"seen": list(range(1600))}
        assert run.ti()["try_number"] == 4
        tries = [{call["value"] for call in run.calls(**{"try": n})} for n in (1, 2, 3, 4)]
        assert max(len(tries[n] & tries[n + 1]) for n in range(3)) <= most_repeats[run.dag_id]
        assert len({(call["value"], call["key"]) for call in run.calls()}) == 1600


def test_sigterm_a_timeout_and_marking_failed_each_save_the_calls_in_flight(airflow):
    terminated = Run(airflow, "killed", count=400, delay=0.2, suspend=[{"try": 1, "after": 100}])
    process = terminated.suspended()
    process.send_signal(signal.SIGTERM)
    process.resume()
    # Triggering a run can lock SQLite for 5 s, which is longer than a stopped task has to save.
    assert psutil.wait_procs([process], timeout=60)[1] == []
    timed_out = Run(airflow, "timed", count=400, delay=0.2).succeed()
    marked = Run(airflow, "plain", count=5000, delay=0.2)
    process = marked.process(after=50)
    marked.mark_failed()
    assert psutil.wait_procs([process], timeout=60)[1] == []
    assert "Airflow has ended this try, so no more calls start" in marked.log()
    marked.order(delay=0)
    marked.clear()

    for run in (terminated, timed_out, marked):
        assert run.succeed().output() == {"seen": list(range(run.orders["count"]))}
        assert (run.ti()["try_number"] > 1, run.repeats()) == (True, 0)


def test_a_running_task_refuses_an_action_and_an_old_try_that_is_still_alive_stops(airflow):
    cleared = Run(airflow, "slow_to_retry", count=800, delay=0.2)
    cleared.process(after=50)
    refused = cleared.post("/start-over")
    assert (refused.status_code, "is running" in refused.text) == (409, True)
    cleared.clear()

    run = Run(airflow, "fenced", count=3000, delay=0.05, suspend=[{"try": 1, "after": 300}])
    old = run.suspended()
    supervisor = old.parent()
    supervisor.suspend()
    try:
        run.mark_failed()
        run.clear().process(after=300, **{"try": 2})
    finally:
        before = len(run.calls(pid=old.pid))
        supervisor.resume()
        old.resume()

    assert psutil.wait_procs([old], timeout=30)[1] == []
    assert run.succeed().output() == {"seen": list(range(3000))}
    assert len(run.calls(pid=old.pid)) - before < 200
    assert run.get("/trace", node_id="work", cursor=5900).json()["entries"]
    # This one did not wait for its retry_delay, which is 5 minutes.
    assert cleared.succeed(120).output() == {"seen": list(range(800))}
    assert cleared.calls(**{"try": 2}) != []
