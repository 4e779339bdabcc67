"""Runs a `wf_core` workflow inside one Airflow task."""

from typing import TYPE_CHECKING

from wf_core import lazy_exports

if TYPE_CHECKING:
    from wf_airflow.operators.sharded import sharded_workflow
    from wf_airflow.operators.workflow import WorkflowOperator
    from wf_airflow.options.node_limit import NodeLimit
    from wf_airflow.sensors.resume import WorkflowResumeSensor
    from wf_airflow.worker.changes import changes
else:
    __getattr__ = lazy_exports(
        __name__,
        {
            ".options.node_limit": "NodeLimit",
            ".operators.sharded": "sharded_workflow",
            ".operators.workflow": "WorkflowOperator",
            ".sensors.resume": "WorkflowResumeSensor",
            ".worker.changes": "changes",
        },
    )

__all__ = ["NodeLimit", "WorkflowOperator", "WorkflowResumeSensor", "changes", "sharded_workflow"]
