import signal
import threading
import time

from dev.private_airflow import wait_for
from tests.support.documents import Gauge
from tests.support.live import Run, http_server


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


def test_a_short_urgent_run_overtakes_a_long_one_with_a_time_slice(airflow):
    long = Run(airflow, "sliced", count=80, delay=0.25)
    long.process(after=2)
    short = Run(airflow, "urgent").succeed()
    assert long.succeed().output() == {"seen": list(range(80))}
    assert short.calls()[-1]["at"] < long.calls()[-1]["at"]
    assert (long.repeats(), long.ti()["try_number"]) == (0, 1)


def test_no_slot_is_held_by_a_waiting_task_or_leaked_by_a_killed_one(airflow):
    waiting = Run(airflow, "asking").reach("deferred")
    killed = Run(airflow, "asking", count=20, delay=0.2)
    process = killed.process(after=4)
    assert airflow.api("GET", "pools/small")["occupied_slots"] == 2
    process.send_signal(signal.SIGKILL)
    killed.reach("deferred")
    assert airflow.api("GET", "pools/small")["occupied_slots"] == 0
    for run, count in ((waiting, 3), (killed, 20)):
        run.order(delay=0)
        run.answer(run.questions(count))
    assert (waiting.wait(), killed.wait()) == ("success", "success")


def test_a_pooled_task_that_only_waits_gives_its_slots_back(airflow):
    run = Run(airflow, "idle").reach("deferred", "waiting").reach("deferred", "refused")
    assert airflow.api("GET", "pools/small")["occupied_slots"] == 0
    first, second = run.succeed().calls(task="refused")
    assert (second["at"] - first["at"] >= 20, second["key"]) == (True, first["key"])
    assert (len(run.calls(task="waiting")), {ti["try_number"] for ti in run.instances()}) == (
        1,
        {1},
    )


def test_the_pools_command_names_each_task_that_would_hang_and_creates_what_is_missing(airflow):
    airflow.api("POST", "pools", {"name": "counts_deferred", "slots": 4, "include_deferred": True})
    for dag_id in ("misfit", "sharing"):
        airflow.wait_for_dag(dag_id)

    checked = airflow.cli("wf", "pools", check=False)
    assert checked.returncode != 0
    assert "sharing.mapped: slots 4, call budget 4" in checked.stdout
    assert "misfit.homeless: slots 3, call budget 6" in checked.stdout
    assert "misfit.too_wide needs 16 slots at once, and smaller tasks" in checked.stdout
    assert 'misfit.too_wide needs 16 slots, but the pool "eight" has 8' in checked.stderr
    assert "airflow pools set eight 16" in checked.stderr
    assert 'misfit.homeless needs the pool "absent", which is missing' in checked.stderr
    assert "misfit.hoarding would hold slots while it waits" in checked.stderr

    assert "absent" not in airflow.cli("wf", "pools", "--create", check=False).stderr
    assert wait_for(lambda: airflow.api("GET", "pools/absent"), "the pool")["slots"] == 3
