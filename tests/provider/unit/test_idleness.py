"""When a pooled task gives its slots back."""

import pytest

from wf_airflow.worker.idleness import Idleness


def deferred_at(busy, idle):
    """When a task defers that works and waits in turn for so many seconds, if it ever does."""
    idleness = Idleness(min_deferral=10, now=0)
    for now in range(1, 600):
        rounds, within = divmod(now, busy + idle)
        if idleness.should_defer(now, None if within < busy else (rounds + 1) * (busy + idle)):
            return now
    return None


@pytest.mark.parametrize(
    ("busy", "idle", "expected"), [(2, 20, 2), (1, 4, 11), (5, 4, None), (30, 8, None)]
)
def test_it_defers_before_a_long_wait_or_after_many_short_ones_but_not_while_mostly_busy(
    busy, idle, expected
):
    assert deferred_at(busy, idle) == expected
