"""Numbers the loops of one name in a workflow's own body, so that each keeps its records.

A body may run one loop for each file or language, and a resume may come to them in another order.
So each loop's number is recorded with a digest of its items and of what its body carries. A loop
that matches one takes that number again. Any other loop takes the number of its place.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict

from wf_core.errors import RuleError
from wf_core.journal.records import LoopFact
from wf_core.machine.context import StepContext


class LoopNumbers:
    """`base` is a loop's key without its number."""

    def __init__(self, context: StepContext) -> None:
        self._context = context
        self._equal = Counter[str]()
        # For each number that is in use: the fact of its loop, if that loop may have let the
        # results of another one stand.
        self._taken = defaultdict[str, dict[int, str | None]](dict)

    def are_several(self, base: str) -> bool:
        return self._highest(base) > 1

    def take(self, base: str, place: int, digest: str, *, has_version: bool) -> int:
        self._equal[f"{base} {digest}"] += 1
        fact = f"{base} is {digest} {self._equal[f'{base} {digest}']}"
        taken, own = self._taken[base], int(self._context.journal.facts.get(fact, 0))
        if not own:
            number = next(n for n in itertools.chain([place], itertools.count(1)) if n not in taken)
        else:
            number = max(self._highest(base), *taken) + 1 if own in taken else own
        if (other := taken.get(own)) is not None:
            self._record(base, other, number)
            raise RuleError(
                "an earlier loop of this name is new, and version= may have given it this loop's "
                "results. The two are now told apart. Resume the run, or clear its task."
            )
        taken[number] = fact if has_version and not own and not self.are_several(base) else None
        if number != own:
            self._record(base, fact, number)
        return number

    def _highest(self, base: str) -> int:
        return int(self._context.journal.facts.get(f"{base} loops", 1))

    def _record(self, base: str, fact: str, number: int) -> None:
        self._context.record(LoopFact(fact, str(number)))
        if number > self._highest(base):
            self._context.record(LoopFact(f"{base} loops", str(number)))
