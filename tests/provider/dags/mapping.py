"""DAGs for what Airflow's versions do differently: mapped tasks, and a Clear."""

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, task, task_group
from probe import FILES, TWO_LISTS, fan_out, mapped, note, operator, reviewed, work

from wf_airflow import WorkflowResumeSensor, sharded_workflow

with DAG("all_mapped", default_args={"retention": 0.001}):
    mapped(reviewed(on_error="collect"))

    @task_group
    def group(given):
        source = operator(reviewed(), "source", on_interrupt="stop", workflow_input=given)
        WorkflowResumeSensor(task_id="resume", source=source, deferrable=True)

    group.expand(given=[{"items": [20]}])
    sharded_workflow(
        group_id="sharded",
        workflow=reviewed(on_error="collect"),
        handlers=[work],
        workflow_input={"items": [30, 31]},
        foreach="each",
        shards=2,
        store=FILES,
    )

with DAG("cleared"):
    operator(fan_out(1))
    operator(fan_out(1), "held", store="xcom", xcom_holder=EmptyOperator(task_id="holder"))

    @task
    def ordinary(**context):
        state = context["task_state_store"]
        note(context, step="ordinary", value=state.get("mine"))
        state.set("mine", "left over")

    ordinary()

with DAG("airflow_upgraded"):
    operator(reviewed(), "unmapped")
    source = mapped(reviewed(), "source", TWO_LISTS[1:], on_interrupt="stop")
    WorkflowResumeSensor.partial(task_id="resume", source=source, deferrable=True).expand(
        run=source.output
    )
    mapped(reviewed(), "waiting")
    mapped(fan_out(1), "stopped", [{"items": [0]}, {"items": [20, 21, 22]}])
    mapped(fan_out(1), "killed", [{"items": list(range(30, 35))}], retries=3, strict=True)
