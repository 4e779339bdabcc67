"""Which task instance something belongs to."""

from __future__ import annotations

import shlex
from typing import Any, Final, Self
from urllib.parse import quote

from msgspec import Struct
from msgspec.structs import replace

from wf_airflow.versions import installed

PLUGIN_PREFIX: Final = "/wf"
TAB_ROUTE: Final = "workflow"
# The states of a task instance that will not run again unless it is cleared.
ENDED_STATES: Final = ("success", "failed", "skipped", "upstream_failed", "removed")


class Address(Struct, frozen=True):
    """Identifies one task instance. In a task group that repeats, each iteration has its own."""

    dag_id: str
    run_id: str
    task_id: str
    map_index: int = -1
    iteration: int | None = None

    @classmethod
    def of(cls, ti: Any) -> Self:
        """The address of a worker's task instance."""
        map_index = -1 if ti.map_index is None else ti.map_index
        return cls(ti.dag_id, ti.run_id, ti.task_id, map_index, installed.iteration_of(ti))

    def __str__(self) -> str:
        index = f"[{self.map_index}]" if self.map_index >= 0 else ""
        iteration = f", iteration {self.iteration}," if self.iteration else ""
        return f"{self.dag_id}.{self.task_id}{index}{iteration} of {self.run_id}"

    @property
    def label(self) -> str:
        """How a question names its task."""
        return f"{self.task_id}, iteration {self.iteration}" if self.iteration else self.task_id

    @property
    def ids(self) -> dict[str, Any]:
        """What Airflow's own calls know it by. On a worker, they take the iteration as given."""
        return {name: getattr(self, name) for name in ("dag_id", "run_id", "task_id", "map_index")}

    def beside(self, task_id: str, map_index: int) -> Address:
        """Another task instance of the same DAG run, and of the same iteration."""
        return replace(self, task_id=task_id, map_index=map_index)

    @property
    def folder(self) -> str:
        """Its part of a store that many runs share."""
        path = "/".join(f"{name}={quote(str(value), safe='')}" for name, value in self.ids.items())
        return f"{path},iteration={self.iteration}" if self.iteration else path

    @property
    def ui_path(self) -> str:
        """Its page, which shows its log, below the root of Airflow's UI."""
        dag, run, task = (quote(part, safe="") for part in (self.dag_id, self.run_id, self.task_id))
        mapped = f"/mapped/{self.map_index}" if self.map_index >= 0 else ""
        return f"dags/{dag}/runs/{run}/tasks/{task}{mapped}"

    @property
    def tab_path(self) -> str:
        return f"{self.ui_path}/plugin/{TAB_ROUTE}"

    @property
    def arguments(self) -> str:
        """How the `airflow wf` commands name it."""
        index = f" --map-index {self.map_index}" if self.map_index >= 0 else ""
        iteration = f" --iteration {self.iteration}" if self.iteration else ""
        return shlex.join([self.dag_id, self.run_id, self.task_id]) + index + iteration
