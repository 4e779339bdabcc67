"""Prints the seconds that a new process takes to declare a DAG of 50 tasks of one kind."""

import sys
import time

from airflow.sdk import DAG


def declare(kind: str) -> None:
    with DAG("parsing"):
        for number in range(50):
            if kind == "empty":
                from airflow.providers.standard.operators.empty import EmptyOperator

                EmptyOperator(task_id=f"task_{number}")
            else:
                from benchmarks.contenders.ours import fan_out_workflow
                from wf_airflow import WorkflowOperator

                options = {"workflow": fan_out_workflow(), "handlers": {"work": print}}
                WorkflowOperator(task_id=f"task_{number}", **options)


if __name__ == "__main__":
    began = time.perf_counter()
    declare(sys.argv[1])
    print(time.perf_counter() - began)
