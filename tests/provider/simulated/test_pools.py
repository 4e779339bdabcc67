"""Slots that are given back, and the check of the pools."""

from airflow.models.pool import Pool

from tests.support.simulated import Run


def test_a_pooled_task_that_only_waits_gives_its_slots_back(airflow):
    run = Run(airflow, "idle").reach("deferred", "waiting").reach("deferred", "refused")
    first, second = run.succeed().calls(task="refused")
    assert (second["at"] - first["at"] >= 1.5, second["key"]) == (True, first["key"])
    assert (len(run.calls(task="waiting")), {ti["try_number"] for ti in run.instances()}) == (
        1,
        {1},
    )


def test_the_pools_command_names_each_task_that_would_hang_and_creates_what_is_missing(airflow):
    Pool.create_or_update_pool("counts_deferred", 4, "", include_deferred=True)
    Pool.create_or_update_pool("eight", 8, "", include_deferred=False)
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
    assert Pool.get_pool("absent").slots == 3


def test_a_time_slice_defers_a_long_run_and_uses_no_retry(airflow):
    run = Run(airflow, "sliced_briefly", count=12, delay=0.1).reach("deferred")
    assert 0 < len(run.calls()) < 12
    assert run.succeed().output() == {"seen": list(range(12))}
    assert (run.repeats(), run.ti()["try_number"]) == (0, 1)


def test_a_call_keeps_the_time_that_it_has_waited_when_its_task_defers(airflow):
    run = Run(airflow, "idle_for_good").reach("deferred")
    assert (run.wait(), len(run.calls())) == ("failed", 2)
