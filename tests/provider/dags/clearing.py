"""DAGs on which the actions must clear what Airflow's own Clear would."""

import json
import random
from datetime import timedelta

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, task_group
from probe import HOME, fan_out, mapped, operator, single

from tests.support.documents import call, document, echo


def add_random_part(dice, name):
    """A workflow task `run` among other tasks, in groups, with setups and teardowns."""

    def add_chain(depth, has_run):
        middle = []
        for number in range(count := dice.randint(2, 3)):
            holds_run = has_run and number == count - 2
            if depth == 0 and dice.random() < 0.75:
                middle.append(add_group(f"group_{number}", depth + 1, holds_run))
            elif holds_run:
                given = {"handlers": {"work": echo}, "workflow_input": {"items": [1]}}
                middle.append(operator(fan_out(), **given))
            else:
                middle.append(EmptyOperator(task_id=f"task_{number}"))
            if number:
                dice.choice(middle[-3:-1]) >> middle[-1]
        if dice.random() < 0.6:
            setup, teardown = (EmptyOperator(task_id=kind) for kind in ("setup", "teardown"))
            setup >> middle[0]
            dice.choice(middle[-2:]) >> teardown.as_teardown(setups=setup)

    def add_group(group_id, depth, has_run):
        @task_group(group_id=group_id)
        def group(number):
            add_chain(depth, has_run)

        return group.expand(number=[0, 1]) if depth and dice.random() < 0.7 else group(0)

    add_group(name, 0, has_run=True)


for seed in range(3):
    with DAG(f"generated_{seed}"):
        for part in range(4):
            add_random_part(random.Random(f"{seed} {part}"), f"part_{part}")

with DAG("framed"):
    once = document(call("work", read=None))
    setup, teardown = operator(once, "setup"), operator(once, "teardown")
    (
        setup
        >> operator(fan_out(on_error="collect"))
        >> operator(fan_out(key="."), "second")
        >> teardown.as_teardown(setups=setup)
    )

with DAG("cleared_before_it_ran"):
    operator(fan_out()) >> mapped(fan_out(), "later")

slow_to_retry = single("slow_to_retry", fan_out(), retries=1, retry_delay=timedelta(minutes=5))

for dag_id, latest in {"latest_version": True, "same_version": False}.items():
    with DAG(dag_id, rerun_with_latest_version=latest):
        run = operator(fan_out())
        for name in json.loads((HOME / "added_tasks.json").read_text()):
            run >> EmptyOperator(task_id=name)
