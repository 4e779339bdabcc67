"""The rule for siblings' writes: which of them can be merged, and which conflict."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from wf_core.compiler.writes import Target, Write
from wf_core.errors import RuleError
from wf_core.values.paths import overlap


class SiblingWrites:
    """Tracks which siblings have written which paths, in order to find conflicts.

    `describe` names two siblings in a message. Writes to `dropped_scopes` never reach the barrier.
    """

    __slots__ = ("_by_field", "_describe", "_dropped_scopes", "_writers")

    def __init__(
        self, describe: Callable[[int, int], str], dropped_scopes: tuple[str, ...] = ()
    ) -> None:
        self._describe = describe
        self._dropped_scopes = dropped_scopes
        # Two different writers of a path are enough to conflict with any third sibling.
        self._writers: dict[Target, list[int]] = {}
        self._by_field: dict[str, list[Target]] = {}

    def add(self, sibling: int, writes: Iterable[Write]) -> None:
        """Note what a sibling writes. Raises `RuleError` if that conflicts with another's."""
        for target, _ in writes:
            writers = self._writers.get(target)
            if writers is None:
                if target.scope in self._dropped_scopes:
                    continue
                writers = self._writers[target] = []
                self._by_field.setdefault(target.field, []).append(target)
            if len(writers) < 2 and sibling not in writers:
                self._check(sibling, target)
                writers.append(sibling)

    def _check(self, sibling: int, target: Target) -> None:
        writers = self._writers[target]
        if writers and not target.reducer.mergeable:
            raise RuleError(
                f"{self._describe(*sorted((writers[0], sibling)))} both write {target.name}, which "
                "needs a mergeable reducer. Give it one (such as wf.std.append), or mark it "
                '"scope: item" if it only passes values within an item.'
            )
        for other in self._by_field[target.field]:
            if other is target or not overlap(other.parts, target.parts):
                continue
            others = [writer for writer in self._writers[other] if writer != sibling]
            if others:
                pair = (others[0], other.name), (sibling, target.name)
                (first, one), (second, two) = sorted(pair)
                raise RuleError(
                    f"{self._describe(first, second)} write {one} and {two}, which overlap. "
                    "Write to separate paths, or to one path that has a mergeable reducer."
                )
