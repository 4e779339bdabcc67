"""What is checked, and which slots are reserved, when a DAG file is parsed."""

import subprocess
import sys
import warnings

import pytest
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, Asset, TaskGroup, task

from tests.support.documents import call, document, echo, loop
from wf_airflow import NodeLimit, WorkflowOperator, WorkflowResumeSensor, sharded_workflow
from wf_core import Answer, WorkflowExecutionError, wait

FAN_OUT = document(loop("each", [call("echo")], active=4))
JOB = {"workflow": FAN_OUT, "handlers": [echo]}


async def pause(number: int = 0):
    await wait(1)


def by_default_args(**options):
    with TaskGroup("group", default_args=options):
        return WorkflowOperator(task_id="run", **JOB)


def mapped(**options):
    return WorkflowOperator.partial(task_id="run", **JOB, **options).expand(workflow_input=[{}])


def mapped_by_default_args(**options):
    with TaskGroup("group", default_args=options):
        return mapped()


def sensor(**options):
    source = WorkflowOperator(task_id="run", on_interrupt="stop", **JOB, **options)
    return WorkflowResumeSensor(task_id="resume", source=source)


def mapped_sensor(**options):
    source = mapped(on_interrupt="stop", **options)
    return WorkflowResumeSensor.partial(task_id="resume", source=source).expand(run=source.output)


def shard(**options):
    given = {"foreach": "each", "shards": 2, "store": "file:///runs", **JOB, **options}
    return sharded_workflow(group_id="big", **given).get_child_by_label("shard")


WAYS = {
    "constructor": lambda **options: WorkflowOperator(task_id="run", **JOB, **options),
    "decorator": lambda **options: task.workflow(**options)(pause)().operator,
    "mapped_decorator": lambda **o: task.workflow(**o)(pause).expand(number=[1]).operator,
    **{
        way.__name__: way
        for way in (by_default_args, mapped, mapped_by_default_args, sensor, mapped_sensor, shard)
    },
}


@pytest.fixture(autouse=True)
def dag():
    with DAG("parsed") as dag:
        yield dag


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("options", "slots", "budget"),
    [
        ({"pool": "llm", "call_budget": 10, "calls_per_slot": 4}, 3, 10),
        ({"pool": "llm", "pool_slots": 3, "calls_per_slot": 2}, 3, 6),
        ({"pool": "llm"}, 1, 1),
        ({"call_budget": 10}, 1, 10),
    ],
)
def test_a_budget_reserves_its_slots_however_the_task_is_declared(way, options, slots, budget):
    declared = WAYS[way](**options)
    job = getattr(declared, "job", None) or declared.partial_kwargs["job"]
    assert declared.pool == options.get("pool", "default_pool")
    assert (declared.pool_slots, job.budget.within(declared.pool, slots)) == (slots, budget)


@pytest.mark.parametrize("way", WAYS)
def test_a_budget_beyond_the_given_slots_is_refused(way):
    with pytest.raises(ValueError, match='needs 8 slots of the pool "llm", but pool_slots is 2'):
        WAYS[way](pool="llm", call_budget=8, pool_slots=2)


def test_a_task_whose_slots_were_cut_afterwards_keeps_within_them():
    declared = WAYS["constructor"](pool="llm", call_budget=8)
    declared.pool_slots = 2
    assert declared.call_budget == 2


@pytest.mark.parametrize("name", ["call_budget", "calls_per_slot"])
def test_a_mapped_budget_is_refused(name):
    partial = WorkflowOperator.partial(task_id="run", **JOB)
    with pytest.raises(ValueError, match=f"{name} cannot be mapped"):
        partial.expand(**{name: [1, 2]})
    with pytest.raises(ValueError, match=f"{name} cannot be mapped"):
        partial.expand_kwargs([{name: 1}])
    partial.expand(workflow_input=[])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"call_budget": 0}, "call_budget is 0. Give a whole number"),
        ({"on_interrupt": "wiat"}, 'Did you mean "wait"'),
        ({"store": "/runs"}, "file:///mnt/runs"),
        ({"node_limits": {"ecco": NodeLimit(max_active=1)}}, 'Did you mean "echo"'),
        ({"default_answer": Answer()}, "Set answer_timeout too"),
        ({"on_interrupt": "stop", "outlets": [Asset("a")]}, "Put them on its WorkflowResumeSensor"),
        ({"time_slice": -1}, "time_slice is -1"),
    ],
)
def test_a_bad_option_names_its_task_and_remedy(options, cause):
    with pytest.raises(ValueError, match=f'task "run": .*{cause}'):
        WAYS["constructor"](**options)


def test_a_pooled_sensor_defers_and_may_not_poke():
    source = WAYS["constructor"](on_interrupt="stop", pool="llm")
    with pytest.raises(ValueError, match="in poke mode it would hold its slots"):
        WorkflowResumeSensor(task_id="poking", source=source, mode="poke")
    assert WorkflowResumeSensor(task_id="resume", source=source).deferrable
    with pytest.raises(ValueError, match="resumes this source already"):
        WorkflowResumeSensor(task_id="second", source=source)


def test_retries_on_the_xcom_store_need_a_holder():
    with pytest.warns(UserWarning, match="Pass xcom_holder"):
        WorkflowOperator(task_id="bare", store="xcom", retries=1, **JOB)
    with warnings.catch_warnings(action="error"):
        holder = EmptyOperator(task_id="holder")
        held = WAYS["constructor"](store="xcom", retries=1, xcom_holder=holder)
    assert held.downstream_task_ids == {"holder"}


CYCLE = document(loop("each", [call("echo")], active=4), call("again", "echo", read=None))
CYCLE["edges"][-1]["to"] = "each"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"workflow": document(loop("each", [call("echo")]))}, "it is serial"),
        ({"workflow": document(loop("o", [loop("each", [call("echo")], active=2)]))}, "inside"),
        ({"workflow": CYCLE}, "on a cycle"),
        ({"foreach": "eech"}, 'Did you mean "each"'),
        ({"store": "task_state"}, "cannot carry items between workers"),
        ({"shards": 0}, "shards is 0"),
    ],
)
def test_what_cannot_be_sharded_is_refused_with_the_reason(options, cause):
    with pytest.raises(ValueError, match=cause):
        shard(**options)


FIFTY = """
import sys
from airflow.sdk import DAG
from tests.support.documents import call, document
from wf_airflow import WorkflowOperator

class Untouchable:
    read = write = delete = sys.exit

with DAG("fifty") as dag:
    for number in range(50):
        store = Untouchable() if number % 2 else "s3://no_such_connection@bucket/runs"
        job = {"workflow": document(call("a", read=None)), "handlers": {"a": print}}
        WorkflowOperator(task_id=f"t{number}", store=store, **job)
print(len(dag.tasks), *sorted({"s3fs", "wf_airflow.worker.runner"} & sys.modules.keys()))
"""


@pytest.mark.slow
def test_parsing_fifty_tasks_touches_no_store_and_loads_no_runtime():
    assert subprocess.check_output([sys.executable, "-c", FIFTY]).splitlines()[-1] == b"50"


def test_a_plain_def_is_told_to_be_async():
    def forgotten(number: int):
        return number

    with pytest.raises(WorkflowExecutionError, match=r"test_declaring.py:\d+: .*Write `async def`"):
        task.workflow(forgotten)
