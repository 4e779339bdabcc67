"""Which task instance something belongs to."""

from __future__ import annotations

import shlex
from typing import Any, Final, Self
from urllib.parse import quote

from msgspec import Struct

PLUGIN_PREFIX: Final = "/wf"
TAB_ROUTE: Final = "workflow"
# The states of a task instance that will not run again unless it is cleared.
ENDED_STATES: Final = ("success", "failed", "skipped", "upstream_failed", "removed")


class Address(Struct, frozen=True):
    """Identifies one task instance."""

    dag_id: str
    run_id: str
    task_id: str
    map_index: int = -1

    @classmethod
    def of(cls, ti: Any) -> Self:
        return cls(ti.dag_id, ti.run_id, ti.task_id, -1 if ti.map_index is None else ti.map_index)

    def __str__(self) -> str:
        index = f"[{self.map_index}]" if self.map_index >= 0 else ""
        return f"{self.dag_id}.{self.task_id}{index} of {self.run_id}"

    def beside(self, task_id: str, map_index: int) -> Address:
        """Another task instance of the same DAG run."""
        return Address(self.dag_id, self.run_id, task_id, map_index)

    @property
    def folder(self) -> str:
        """Its part of a store that many runs share."""
        names = self.__struct_fields__
        return "/".join(f"{name}={quote(str(getattr(self, name)), safe='')}" for name in names)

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
        return shlex.join([self.dag_id, self.run_id, self.task_id]) + index
