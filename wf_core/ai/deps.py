"""Refuses a tool that writes to an agent's `deps`. A replay skips the tool, and so the write."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from wf_core.ai.runs import AgentRun
from wf_core.errors import RuleError

# What a tool has changed, and a digest of the tool's code. Its recorded result has this.
Write = list[str]


class DepsWatch:
    """Watches one call of a tool. `function` is None for a tool that is not the user's."""

    def __init__(
        self, run: AgentRun, deps: object, name: str, function: Callable[..., Any] | None
    ) -> None:
        self._run = run
        self._deps = deps
        self._name = name
        self._function = function
        self._inspector = run.body.host.options.inspector

    def begin(self) -> None:
        self._before = self._inspector.carried_in("deps", self._deps).digests
        # A tool with `durable=False` may write, and may run at the same time as this one.
        self._others_ended = self._run.body_tools_ended

    def end(self) -> Write | None:
        before, now = self._before, self._inspector.carried_in("deps", self._deps).digests
        if now == before or self._run.body_tools_begun != self._others_ended:
            return None
        changed = next(name for name in {**before, **now} if before.get(name) != now.get(name))
        return [changed, self._code()]

    def refuse(self, write: Write, *, is_approved: bool) -> None:
        """Stop the run, also on each resume, until the tool has been edited.

        Its result is then made again, as it lacks what was written. An approved tool's stands.
        """
        (changed, code), body = write, self._run.body
        if code != self._code():
            if not is_approved:
                raise RuleError("the tool has been edited since it wrote to deps.")
            return
        source = getattr(inspect.unwrap(self._function or print), "__code__", None)
        body.host.mistake(
            body.line if source is None else (source.co_filename, source.co_firstlineno),
            f'{changed} has changed while the tool "{self._name}" ran. A resume does not run the '
            "tool again, so that would be lost. Have the tool return the value, or give it "
            "durable=False. Keep a client that counts or caches in wf.context().resources.",
        )

    def _code(self) -> str:
        function = self._function
        return "" if function is None else self._inspector.fingerprint(function, None).code
