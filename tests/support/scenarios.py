"""Checks that hold on every deployment, which the SQLite and the PostgreSQL tests both run."""

from concurrent.futures import ThreadPoolExecutor

from tests.support.live import Run

STORES = ("task_state", "xcom", "file", "s3", "own")
ODD = {"at": "2030-01-02T00:00:00", "__classname__": ["a\0b", 2**70]}


def check_every_store_meets_the_contract_and_keeps_odd_values(airflow):
    run = Run(airflow, "stores").succeed()
    for store in STORES:
        assert len(run.calls(task=store, step="odd")) == 1
        assert [call["value"] for call in run.calls(task=store, step="look")] == [ODD, ODD]
        trace = run.get("/trace", store)
        if store == "own":
            assert (trace.status_code, "own RunStore" in trace.text) == (409, True)
        else:
            assert trace.json()["entries"][0]["output"] == {"value": ODD}
    return run


def check_the_first_of_simultaneous_answers_wins(airflow):
    run = Run(airflow, "busy", count=1)
    asked = run.questions()
    with ThreadPoolExecutor(8) as pool:
        statuses = list(pool.map(lambda n: run.answer(asked, lambda _: n).status_code, range(8)))
    assert sorted(statuses) == [200] + [409] * 7
    assert run.succeed().output() == {"seen": [statuses.index(200)]}
