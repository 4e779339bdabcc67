"""DAGs that test how an Airflow task runs a workflow, and resumes it."""

import random
from contextlib import contextmanager
from datetime import timedelta

from airflow.sdk import DAG, get_current_context, task
from probe import OwnStore, fan_out, operator, single

from tests.support.documents import call, document, echo, loop
from wf_airflow import WorkflowOperator
from wf_core import foreach, node

plain = single("plain", fan_out())
collecting = single("collecting", fan_out(on_error="collect"), retries=1)
keeping = single("keeping", fan_out(), on_clear="resume")
killed = single("killed", fan_out(), call_budget=16, retries=3)
killed_strict = single("killed_strict", fan_out(), call_budget=16, retries=3, strict=True)
timed = single("timed", fan_out(), execution_timeout=timedelta(seconds=3), retries=9)
capped = single("capped", fan_out(on_error="collect"), max_cost=100, retries=2)


@contextmanager
def fails_to_close():
    yield
    if get_current_context()["ti"].try_number == 1:
        raise OSError("the run has completed, but its client cannot be closed")


unclosed = single("unclosed", fan_out(), resources={"client": fails_to_close})

with DAG("chained"):

    @task
    def seen_by(output):
        return output["seen"]

    first = operator(fan_out(on_error="collect"))
    operator(fan_out(key="."), "second", workflow_input={"items": seen_by(first.output)})


@node
async def double(number: int) -> int:
    return 2 * number


with DAG("passing"):

    @task
    def upstream():
        return ["{{ ds }}", "b"]

    @task
    def downstream(output):
        return output["seen"]

    literal = call("literal", "echo", to="state.seen", read=None)
    literal["input"] = [{"target": "value", "value": "{{ run_id }} stays"}]
    steps = (
        loop("each", [call("echo", to="state.seen")]),
        call("run", "echo", "state.seen", read="input.run"),
    )
    given = {"items": upstream(), "run": "{{ run_id }}"}
    downstream(operator(document(*steps, literal), handlers=[echo], workflow_input=given).output)

    @task.workflow
    async def doubled(numbers: list[int], extra: int = 0):
        each = await foreach(numbers, double, max_active=2)
        return {"all": each.results, "extra": extra}

    doubled([1, 2])
    doubled.override(task_id="doubled_each").partial(extra=7).expand(numbers=[[1], [2, 3]])
    WorkflowOperator.partial(task_id="mapped", workflow=fan_out(), handlers={"work": echo}).expand(
        workflow_input=[{"items": [1]}, {"items": [2]}]
    )

with DAG("long_chain"):
    chain = [call(f"s{n}", "one", to="state.count", read=None) for n in range(1000)]
    state = {"count": {"reducer": "wf.std.add"}, "bulk": {}}
    operator(
        document(*chain, state=state, output_schema={"properties": {"count": {}}}),
        handlers={"one": lambda _payload, _ctx: {"value": 1}},
        workflow_input=lambda context, jinja_env: {
            "bulk": random.Random(0).randbytes(500_000).hex()
        },
        store=OwnStore(),
    )


def fail_the_first_try(context, _result):
    if context["ti"].try_number == 1:
        raise OSError("the run has completed, but its task fails")


failing_after = single("failing_after", fan_out(), post_execute=fail_the_first_try, retries=1)
