from tests.support.simulated import Run


def test_shards_give_the_unsharded_result_and_their_merge_shows_and_steers_the_whole_run(airflow):
    run = Run(airflow, "sharded_three", count=10, refuse=[2, 9]).succeed()
    output = run.output("big.merge")
    assert (output["seen"], [r["index"] for r in output["errors"]]) == (
        [0, 1, 3, 4, 5, 6, 7, 8],
        [2, 9],
    )
    where = {(call["step"], call["task"], call["index"]) for call in run.calls()}
    assert where == {
        ("first", "big.plan", -1),
        ("last", "big.merge", -1),
        *(("work", "big.shard", n) for n in range(3)),
    }
    assert len(run.get("/items", "big.merge").json()["items"]) == 10

    run.order(refuse=[])
    run.post("/retry-failed", task="big.merge").raise_for_status()
    assert run.succeed().output("big.merge") == {"seen": list(range(10)), "errors": []}
    assert [call["value"] for call in run.calls(task="big.merge", step="work")] == [2, 9]

    assert len({call["key"] for call in run.clear().succeed().calls()}) == 24


def test_the_merge_names_the_failure_that_stands_and_a_retry_repeats_only_what_failed(airflow):
    run = Run(airflow, "sharded_failing", count=10, refuse=[3, 6])
    assert run.wait() == "failed"
    assert 'item 3 of "each"' in run.log("big.merge")
    assert run.calls(task="big.merge") == []

    run.order(refuse=[])
    run.post("/retry-failed", task="big.shard", index=0).raise_for_status()
    assert run.wait() == "failed"
    assert 'item 6 of "each"' in run.log("big.merge")
    run.post("/retry-failed", task="big.merge").raise_for_status()
    assert run.succeed().output("big.merge") == {"seen": list(range(10))}
    assert run.repeats() == 2


def test_shards_divide_max_cost(airflow):
    run = Run(airflow, "sharded_capped", count=10, cost=1)
    assert (run.wait(), len(run.calls())) == ("failed", 6)
