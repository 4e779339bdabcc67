"""An agent's `deps`: which of their values count, and a warning if a run changes them."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import Final

from pydantic import BaseModel

from wf_core.bodies.variables import WatchedVariables
from wf_core.errors import RuleError
from wf_core.values.conversion import ANY_STORABLE, to_json

log = logging.getLogger(__name__)

# Looking at large deps takes time, so only an agent's first runs are watched.
_RUNS_WATCHED: Final = 20


def fixed_values_of(deps: object) -> object:
    """What is immutable in them, and can be stored. All else may differ on a replay."""
    if not isinstance(deps, Hashable) or type(deps).__hash__ is object.__hash__:
        return None
    if isinstance(deps, tuple):
        return list(map(fixed_values_of, deps))
    if isinstance(deps, BaseModel):
        return {name: fixed_values_of(value) for name, value in deps}
    if dataclasses.is_dataclass(deps):
        return {f.name: fixed_values_of(getattr(deps, f.name)) for f in dataclasses.fields(deps)}
    with suppress(RuleError):
        return to_json(deps, "deps", ANY_STORABLE)
    return None


class DepsWatch:
    def __init__(self) -> None:
        self._runs_left = _RUNS_WATCHED

    @contextmanager
    def watching(self, agent: str, deps: object) -> Iterator[None]:
        variables = WatchedVariables(lambda _cls: True)
        if self._runs_left > 0 and deps is not None:
            self._runs_left -= 1
            variables.add("deps", lambda: deps)
        try:
            yield
        finally:
            if variables.changed(may_skip=False) is not None:
                self._runs_left = 0
                log.warning(
                    'The deps of the agent "%s" have changed while it ran. A resume does not run '
                    "its tools again, so what they write there is lost. Have them return it.",
                    agent,
                )
