import signal
from collections import Counter

import psutil
import pytest

from dev.private_airflow import wait_for
from tests.support import scenarios
from tests.support.live import Run


def keys_by_value(run):
    found = {}
    for call in run.calls():
        found.setdefault(call["value"], []).append(call["key"])
    return found


@pytest.mark.parametrize(("dag_id", "most"), [("killed", 64), ("killed_strict", 16)])
def test_three_kills_lose_nothing_and_repeat_little(airflow, dag_id, most, record_property):
    run = Run(airflow, dag_id, count=2000, delay=0.05)
    for number in (1, 2, 3):
        run.process(after=450, **{"try": number}).send_signal(signal.SIGKILL)

    assert run.succeed().output() == {"seen": list(range(2000))}
    tries = [{call["value"] for call in run.calls(**{"try": number})} for number in (1, 2, 3, 4)]
    repeated = [len(tries[number] & tries[number + 1]) for number in range(3)]
    record_property("repeated", repeated)
    assert max(repeated) <= most
    assert all(len(set(keys)) == 1 for keys in keys_by_value(run).values())


def test_sigterm_saves_the_calls_in_flight_and_is_no_success(airflow):
    run = Run(airflow, "killed", count=400, delay=0.2)
    run.process(after=100).terminate()
    assert run.succeed().output() == {"seen": list(range(400))}
    assert (run.ti()["try_number"], run.repeats()) == (2, 0)


def test_an_execution_timeout_saves_and_the_retry_goes_on(airflow):
    run = Run(airflow, "timed", count=400, delay=0.2).succeed()
    assert (run.ti()["try_number"] > 1, run.repeats()) == (True, 0)


def test_every_store_keeps_a_run_until_clean_removes_it(airflow):
    run = scenarios.check_every_store_meets_the_contract_and_keeps_odd_values(airflow)
    waiting = Run(airflow, "busy", count=1).reach("deferred")

    assert "Removed 5 expired runs" in airflow.cli("wf", "clean").stdout

    assert {run.get(task=store).status_code for store in scenarios.STORES} == {404}
    assert [
        p
        for f in ("runs", "own")
        for p in (airflow.home / f / "dag_id=stores").rglob("*-*")
        if p.is_file()
    ] == []
    waiting.answer(waiting.questions())
    waiting.succeed()


def test_an_output_that_xcom_cannot_carry_fails_with_its_path_and_loses_no_call(airflow):
    run = Run(airflow, "uncarried")
    assert (run.wait(), run.clear().wait()) == ("failed", "failed")
    assert "XCom cannot carry the output: output.odd.__classname__" in run.log()
    assert len(run.calls()) == 1


def test_a_run_in_its_own_xcoms_starts_again_with_the_same_keys_and_a_warning(airflow):
    run = Run(airflow, "wiped", refuse=[2])
    assert run.wait() == "failed"
    assert "Pass xcom_holder" in run.log()
    assert [Counter(keys).most_common()[0][1] for keys in keys_by_value(run).values()] == [2, 2, 2]


def test_a_thousand_writes_beside_a_megabyte_store_under_three(airflow):
    assert Run(airflow, "long_chain").succeed().output() == {"count": 1000}
    (sizes,) = (airflow.home / "own/dag_id=long_chain").rglob("written")
    assert 500_000 < sum(map(int, sizes.read_text().split())) < 3_000_000


def test_an_old_try_that_is_still_alive_is_fenced_off_and_stops(airflow):
    run = Run(airflow, "fenced", count=3000, delay=0.05)
    old = run.process(after=300)
    frozen = [old.parent(), old]
    for process in frozen:
        process.suspend()
    try:
        run.mark_failed()
        run.clear().process(after=300, **{"try": 2})
    finally:
        before = len(run.calls(pid=old.pid))
        for process in frozen:
            process.resume()

    assert psutil.wait_procs([old], timeout=30)[1] == []
    assert run.succeed().output() == {"seen": list(range(3000))}
    assert len(run.calls(pid=old.pid)) - before < 200
    assert run.get("/trace", node_id="work", cursor=5900).json()["entries"]


def test_failed_items_are_retried_then_one_is_restarted_then_all_start_over(airflow):
    broken = list(range(7, 1000, 34))
    run = Run(airflow, "collecting", count=1000, refuse=broken).succeed()
    assert [record["index"] for record in run.output()["errors"]] == broken

    run.order(refuse=[])
    run.command("retry-failed")
    assert run.succeed().output() == {"seen": list(range(1000)), "errors": []}
    assert sorted(call["value"] for call in run.calls(**{"try": 2})) == broken
    assert "nothing to retry" in run.command("retry-failed", check=False).stderr

    run.command("restart", "--item", "5")
    assert [call["value"] for call in run.succeed().calls(**{"try": 3})] == [5]
    assert len(set(keys_by_value(run)[5])) == 2
    listed = run.get("/items", limit=1000).json()
    assert (len(listed["items"]), listed["next_cursor"]) == (1000, None)

    run.command("start-over")
    assert len(run.succeed().calls(**{"try": 4})) == 1000
    assert len(set(keys_by_value(run)[0])) == 2


@pytest.mark.parametrize(("dag_id", "keys"), [("plain", 6), ("keeping", 3)])
def test_a_clear_of_a_completed_run_starts_afresh_unless_told_to_resume(airflow, dag_id, keys):
    run = Run(airflow, dag_id).succeed().clear().succeed()
    assert (len(run.calls()), len({call["key"] for call in run.calls()})) == (keys, keys)
    assert run.output() == {"seen": [0, 1, 2]}


def test_a_retry_of_a_completed_run_returns_its_stored_result(airflow):
    run = Run(airflow, "failing_after").succeed()
    assert (run.ti()["try_number"], len(run.calls()), run.output()) == (2, 3, {"seen": [0, 1, 2]})


def test_stop_run_and_max_cost_fail_without_a_retry_and_a_clear_goes_on(airflow):
    run = Run(airflow, "capped", count=1000, revoke=list(range(100, 1000)))
    assert (run.wait(), run.ti()["try_number"]) == ("failed", 1)
    assert len(run.calls()) <= 116

    run.order(revoke=[], cost=1)
    assert (run.clear().wait(), run.ti()["try_number"]) == ("failed", 2)
    assert "max_cost is 100" in run.log()
    assert min(call["value"] for call in run.calls(**{"try": 2})) == 100
    assert 100 <= run.output(key="wf_run")["cost"] <= 116


def test_a_changed_input_stops_before_it_pays_again_until_it_is_cleared(airflow):
    run = Run(airflow, "plain", count=300, refuse=[299])
    assert run.wait() == "failed"
    run.order(items=[-1, *range(300)], refuse=[])
    assert (run.clear().wait(), len(run.calls())) == ("failed", 300)
    assert "at least 299 recorded calls would be paid for again" in run.log()
    assert run.clear().succeed().output() == {"seen": [-1, *range(300)]}


def test_a_damaged_run_is_an_error_until_it_is_started_over(airflow):
    run = Run(airflow, "fenced", refuse=[1])
    assert run.wait() == "failed"
    run.order(refuse=[])
    folder = wait_for(
        lambda: list((airflow.home / "runs/dag_id=fenced").glob(f"*{run.id[:12]}*")), "the run"
    )[0]
    for path in folder.rglob("*-[0-9]*"):
        if path.is_file() and not path.name.startswith("head"):
            path.write_bytes(b"spoilt")
    assert (run.clear().wait(), len(run.calls())) == ("failed", 3)
    assert "is damaged" in run.log()
    run.command("start-over")
    assert run.succeed().output() == {"seen": [0, 1, 2]}


def test_a_clear_keeps_a_completed_run_whose_task_then_failed(airflow):
    run = Run(airflow, "unclosed")
    assert run.wait() == "failed"
    assert (run.clear().succeed().output(), len(run.calls())) == ({"seen": [0, 1, 2]}, 3)


def test_retrying_failed_items_repeats_nothing_in_a_workflow_downstream(airflow):
    run = Run(airflow, "chained", refuse=[1]).succeed()
    run.order(refuse=[])
    run.post("/retry-failed").raise_for_status()
    assert run.succeed().output("second") == {"seen": [0, 1, 2]}
    assert [call["value"] for call in run.calls(task="second")] == [0, 2, 1]
