"""What Airflow is told about this provider."""

from __future__ import annotations

from typing import Any

from wf_airflow.options.config import OPTIONS, SECTION


def get_provider_info() -> dict[str, Any]:
    options = {
        option.name: {
            "description": option.description,
            "type": option.type,
            "default": option.default,
            "example": None,
            "sensitive": option.is_sensitive,
            "version_added": "0.1.0",
        }
        for option in OPTIONS
    }
    return {
        "package-name": "wf-airflow",
        "name": "Workflows",
        "description": "Runs a concurrent, resumable workflow inside one Airflow task.",
        "cli": ["wf_airflow.cli.definition.get_commands"],
        "config": {SECTION: {"description": "Defaults for workflow tasks.", "options": options}},
        "extra-links": ["wf_airflow.links.workflow.WorkflowLink"],
        "task-decorators": [
            {"name": "workflow", "class-name": "wf_airflow.decorators.workflow_task"}
        ],
    }
