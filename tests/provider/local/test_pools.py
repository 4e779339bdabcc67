import threading
import time

import pytest

from tests.support.documents import Gauge
from tests.support.http import http_server
from tests.support.live import Run


@pytest.mark.basic
def test_six_tasks_with_a_budget_of_four_keep_a_pool_of_eight_exactly_full(airflow):
    gauge, lock, was_full = Gauge(), threading.Lock(), threading.Event()

    def respond(_headers, _body):
        with lock:
            gauge.__enter__()
            if gauge.now >= 8:
                was_full.set()
        was_full.wait(30)
        time.sleep(0.5)
        with lock:
            gauge.__exit__()
        return 200, {}, {}

    with http_server(respond) as port:
        run = Run(airflow, "sharing", count=16, url=f"http://127.0.0.1:{port}").succeed()

    assert gauge.peak == 8
    assert [ti["pool_slots"] for ti in run.instances()] == [4] * 6
    assert 'Pool "eight", slots 4, call budget 4' in run.log("mapped")
    assert "Peak calls in flight: 4" in run.log("mapped")


def test_a_long_run_gives_its_slots_to_an_urgent_one_and_none_leaks_when_it_is_killed(airflow):
    suspend = [{"try": 1, "value": value, "after": 1} for value in (2, 50)]
    long = Run(airflow, "sliced", count=56, delay=0.25, suspend=suspend)
    process = long.suspended()
    assert airflow.api("GET", "pools/small")["occupied_slots"] == 2
    short = Run(airflow, "urgent").reach("scheduled")
    process.resume()
    short.succeed()
    assert (long.repeats(), long.ti()["try_number"]) == (0, 1)

    process = long.suspended()
    assert long.calls()[-1]["at"] > short.calls()[-1]["at"]
    long.order(delay=0)
    process.kill()
    assert long.succeed().output() == {"seen": list(range(56))}
    assert (long.ti()["try_number"], airflow.api("GET", "pools/small")["occupied_slots"]) == (2, 0)
