"""Stores in Airflow's database, which holds JSON: each blob is one opaque string."""

from __future__ import annotations

from base64 import b64decode, b64encode
from dataclasses import dataclass
from typing import Any, Protocol

from wf_airflow.versions import PREFIX
from wf_core.platform import StoreError, damaged


class Values(Protocol):
    """One task instance's state store or XComs, as a worker or the server reaches them."""

    def get(self, key: str) -> Any: ...

    def set(self, key: str, value: Any) -> None: ...

    def delete(self, key: str) -> None: ...


@dataclass(frozen=True)
class TextStore:
    """A `RunStore` that keeps each blob as base64 text in a state store or in XComs."""

    values: Values
    prefix: str = PREFIX

    def __str__(self) -> str:
        return str(self.values)

    def read(self, name: str) -> bytes | None:
        text = self.values.get(self.prefix + name)
        if text is None:
            return None
        if isinstance(text, dict):
            raise StoreError(
                "[workers] state_store_backend has moved this run's trace to where only workers "
                "can read it. Give the task an object-storage store to see its trace here."
            )
        try:
            return b64decode(text, validate=True)
        except (TypeError, ValueError):
            where = f'"{self.prefix}{name}" in {self}'
            raise damaged(where, "it is not what a workflow task wrote") from None

    def write(self, name: str, data: bytes) -> None:
        self.values.set(self.prefix + name, b64encode(data).decode())

    def delete(self, name: str) -> None:
        self.values.delete(self.prefix + name)
