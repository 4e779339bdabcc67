"""The table of what a try does with the run that it finds."""

import pytest

from wf_airflow.state.actions import PendingAction
from wf_airflow.worker.resume_rules import Facts, Verdict, decide
from wf_core.journal.records import RETRY_FAILED, Restarted

UNFINISHED = {"found": "unfinished"}
UNDELIVERED = {"found": "completed", "has_output": True}
DELIVERED = UNDELIVERED | {"is_delivered": True}
CLEARED = {"was_cleared": True}
START_OVER = {"actions": [PendingAction("a", "start_over")]}
HANDED_OVER = UNFINISHED | {"successor_has_completed": True}
FAILED_ITEMS = UNDELIVERED | {"has_failed_items": True, "fail_if_items_failed": True}

VERDICTS = {
    "the first try": ({"found": "nothing"}, "START_NEW"),
    "a retry": (UNFINISHED, "RESUME"),
    "a clear of an unfinished run": (UNFINISHED | CLEARED, "RESUME"),
    "a retry of a completed run": (DELIVERED, "RETURN_OUTPUT"),
    "a clear of a completed run": (DELIVERED | CLEARED, "START_NEW"),
    "the same with on_clear=resume": (DELIVERED | CLEARED | {"on_clear": "resume"}, "RESUME"),
    "a clear before the output was returned": (UNDELIVERED | CLEARED, "RESUME"),
    "a clear of only a sensor": (DELIVERED | CLEARED | {"has_upstream_runs": True}, "RESUME"),
    "a clear of a source whose sensor completed": (HANDED_OVER | CLEARED, "START_NEW"),
    "a retry of that source": (HANDED_OVER, "RESUME"),
    "a clear of a plan before the merge": (
        DELIVERED | CLEARED | {"is_plan_or_shard": True},
        "RESUME",
    ),
    "a clear by an action upstream": (
        DELIVERED | CLEARED | {"actions": [PendingAction("a", "resume")]},
        "RESUME",
    ),
    "a start over": (UNFINISHED | START_OVER, "START_NEW"),
    "a new run upstream": (UNFINISHED | {"upstream_has_new_run": True}, "START_NEW"),
    "a DAG run with a deleted one's id": (
        DELIVERED | {"is_from_deleted_dag_run": True},
        "START_NEW",
    ),
    "wiped XComs": (UNFINISHED | {"xcoms_were_wiped": True}, "START_WITH_SAME_KEYS"),
    "damage": ({"found": "damaged"} | CLEARED, "REFUSE_DAMAGED"),
    "damage and a start over": ({"found": "damaged"} | START_OVER, "START_NEW"),
    "another store": (UNFINISHED | {"store_has_changed": True}, "REFUSE_CHANGED_STORE"),
    "another store and a start over": (
        UNFINISHED | START_OVER | {"store_has_changed": True},
        "START_NEW",
    ),
}


@pytest.mark.parametrize(("facts", "verdict"), VERDICTS.values(), ids=VERDICTS)
def test_each_event_has_its_verdict_and_repeats_nothing_by_itself(facts, verdict):
    decision = decide(Facts(**facts))
    assert (decision.verdict, list(decision.resets)) == (Verdict[verdict], [])


def test_actions_say_what_a_resume_makes_again():
    actions = [
        PendingAction("a", "retry_failed"),
        PendingAction("b", "restart_items", ["root:x:1"]),
    ]
    decision = decide(Facts(**DELIVERED, **CLEARED, actions=actions))
    assert decision.resets == [RETRY_FAILED, Restarted(["root:x:1"], "b")]


@pytest.mark.parametrize(
    ("change", "resets"),
    [
        ({}, [RETRY_FAILED]),
        ({"fail_if_items_failed": False}, []),
        ({"found": "unfinished"}, []),
        ({"is_plan_or_shard": True}, []),
    ],
)
def test_items_that_failed_the_task_are_tried_again_by_its_next_try(change, resets):
    assert decide(Facts(**FAILED_ITEMS | change)).resets == resets
