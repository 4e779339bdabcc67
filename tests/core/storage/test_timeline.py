"""The timeline of calls, which the tab draws."""

from hypothesis import given
from hypothesis import strategies as st

from tests.support.generated import examples
from wf_core.journal.trace import Row
from wf_core.storage.summary import MAX_BUCKETS, Timeline

CALLS = st.lists(st.tuples(st.integers(0, 10**6), st.integers(0, 10**6)), max_size=8)


@examples(200)
@given(CALLS, CALLS)
def test_each_bucket_has_the_time_that_calls_spent_in_it(first, second):
    timeline = Timeline()
    for calls in (first, second):
        timeline.add_rows(
            [Row("", 0, "", "", "node", *[None] * 3, *at, attempts=1) for at in calls]
        )
    width, spans = timeline.width, [(start, start + length) for start, length in first + second]
    busy = {number: bucket.busy for number, bucket in timeline.buckets.items()}
    assert (len(busy) <= MAX_BUCKETS, sum(busy.values())) == (True, sum(b - a for a, b in spans))
    for number, time in busy.items():
        inside = (min(b, (number + 1) * width) - max(a, number * width) for a, b in spans)
        assert time == sum(part for part in inside if part > 0)
