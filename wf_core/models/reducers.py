"""Reducers, as a document names them and as a program defines them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from wf_core.models.base import DocumentModel, Value
from wf_core.values.names import Name


class SiblingWritePolicy(StrEnum):
    """Whether two concurrent items, or two branches, may both write a field."""

    EXCLUSIVE = "exclusive"
    MERGEABLE = "mergeable"


class ReducerRef(DocumentModel):
    """A state field's choice of reducer."""

    name: Name
    config: dict[str, Value] = {}


class ReducerSpec(DocumentModel):
    """What the engine must know about a reducer."""

    name: Name
    description: str | None = None
    sibling_write_policy: SiblingWritePolicy = SiblingWritePolicy.EXCLUSIVE


@dataclass(frozen=True)
class ReducerDefinition:
    """A pure `fn(current, incoming)`, or `fn(current, incoming, config)` if it accepts config."""

    spec: ReducerSpec
    fn: Callable[..., Any]
    accepts_config: bool = False
