"""Counts the calls and questions of a body that take the place of recorded ones.

A body's call has no position, so one that has changed simply finds no record. It counts as a repeat
if its item has a record of the same handler that nothing has taken. If the body takes that record
later after all, the call was only inserted, and it is no longer counted.
"""

from __future__ import annotations

import itertools
import logging
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Final

from wf_core.bodies.scope import Line, at_line
from wf_core.errors import RuleError, StoreError
from wf_core.identity.forms import secret_names
from wf_core.journal.keys import digest_of
from wf_core.journal.lookup import Journal, paid_for
from wf_core.journal.parts import PartArchive
from wf_core.journal.records import Asked, Called, LoopFact, Sent, Timed
from wf_core.journal.trace import Row
from wf_core.machine.context import StepContext
from wf_core.values import MISSING, Json, decode, encode, shorten
from wf_core.values.paths import Parts, format_path

log = logging.getLogger(__name__)

# Each reads the trace once.
_MAX_EXPLAINED: Final = 3
# The fact of when the run was last stopped because no request took its result.
UNREPEATABLE: Final = "unrepeatable"
_REMEDY: Final = (
    "If neither the code nor the input has changed, the body is not repeatable. Get a value that "
    "changes, such as the time, from a call: `await wf.call(datetime.now)`."
)
NEVER_THE_SAME: Final = (
    f"this request is another one each time that its job has ended, so no result fits it. {_REMEDY}"
)


class Repeats:
    def __init__(self, journal: Journal, trace: Callable[[], Iterable[Row]]) -> None:
        self._journal = journal
        self._trace = trace
        # The keys that had not been taken at the first look, by their frame and name.
        self._unused: dict[str, deque[str]] | None = None
        # The same, by their loop and name.
        self._unused_in_loops: dict[str, deque[str]] = defaultdict(deque)
        # Keyed loops in which no item has a key that it had before. The keys may be random.
        self.loops_with_new_keys: set[str] = set()
        self._counted: set[str] = set()
        self._explained: set[Line] = set()

    def count(
        self, key: str, line: Line, what: str, shown: Callable[[], Any], carried: Mapping[str, str]
    ) -> bool:
        """Count a call or a question that has no record, if it is a repeat. Says whether it is.

        `carried` has a digest of each value that its callable carries.
        """
        earlier = map(self._unused_like, self._journal.keys_in_place_of(key))
        found = next(filter(None, map(self._take_unused, earlier)), None)
        if found is None and _in_loop(key)[0] in self.loops_with_new_keys:
            found = self._take_unused(self._unused_in_loops.get(" ".join(_in_loop(key))))
        if found is None:
            return False
        self._counted.add(found.key)
        self._journal.changed += 1
        if line not in self._explained and len(self._explained) < _MAX_EXPLAINED:
            self._explained.add(line)
            difference = self._difference(found, shown(), carried)
            message = at_line(line, f"{what} is not the one that was recorded: {difference}.")
            self._journal.example_change = f"{message} {_REMEDY}"
            log.warning("%s It is made anew. %s", message, _REMEDY)
        return True

    def never_takes_results(self, key: str) -> bool:
        """Whether this request takes the place of those that three sessions have paid for.

        Each replay then makes a new one, so the run would pay for ever, and always within
        `max_repeats`. `count` has taken the oldest away already.
        """
        journal, since = self._journal, float(self._journal.facts.get(UNREPEATABLE, 0))
        sent = (journal.untaken_request(each) for each in self._unused_like(key) or ())
        jobs = (journal.jobs.get(each.tag) for each in sent if each is not None)
        return len({job.session for job in jobs if job and job.session > since}) >= 2

    def uncount(self, key: str) -> None:
        """Note that the body has taken the record at this key."""
        if key in self._counted:
            self._counted.remove(key)
            self._journal.changed -= 1

    def add_keys(self, keys: Iterable[str]) -> None:
        """Note keys that have been added to the journal, for an item of a source."""
        if self._unused is not None:
            for key in keys:
                if "@" in key:
                    self._unused[key.rpartition("@")[0]].append(key)

    def remove_keys(self, keys: Iterable[str]) -> None:
        if self._unused:
            for key in keys:
                self._unused.pop(key.rpartition("@")[0], None)

    def similar_wait(self, key: str, fits: Callable[[Timed], bool]) -> str | None:
        """The key of an unused wait of the same body, which this one may be."""
        keys = self._unused_like(key) or deque()
        while keys and not self._journal.unused_at(keys[0]):
            keys.popleft()
        for earlier in keys:
            record = self._journal.unused_at(earlier)
            if isinstance(record, Timed) and fits(record):
                return earlier
        return None

    def _unused_like(self, key: str) -> deque[str] | None:
        if self._unused is None:
            self._unused = defaultdict(deque)
            for each in self._journal.unused_keys():
                if "@" in each:
                    self._unused[each.rpartition("@")[0]].append(each)
                    self._unused_in_loops[" ".join(_in_loop(each))].append(each)
        return self._unused.get(key.rpartition("@")[0])

    def _take_unused(self, keys: deque[str] | None) -> Called | Sent | Asked | None:
        while keys:
            record = self._journal.unused_at(keys.popleft())
            if isinstance(record, Called | Sent | Asked) and record.key not in self._counted:
                return record
        return None

    def _difference(
        self, record: Called | Sent | Asked, now: Json, carried: Mapping[str, str]
    ) -> str:
        if isinstance(record, Sent):
            return "it differs from the request that a job has been given"
        if isinstance(record, Asked):
            before = decode(record.shown)
        else:
            try:
                row = next((row for row in self._trace() if row.key == record.key), None)
            except StoreError as error:
                return f"its recorded arguments cannot be read ({error})"
            before = now if row is None else decode(row.resolved_input)
        found = _first_difference(before, now, ())
        earlier = (record.carried or {}) if isinstance(record, Called) else carried
        names = [name for name in {**carried, **earlier} if carried.get(name) != earlier.get(name)]
        if names and not found:
            return f"it carries another value in {', '.join(names[:5])}"
        return found or "its item, its version or a hidden value differs"


_is_secret = secret_names()


def _in_loop(key: str) -> tuple[str, str]:
    """The key of the loop that an await is in, and the await's name."""
    frame, _, name = key.rpartition("@")[0].rpartition(":")
    return frame.rpartition(":")[0], name


def _first_difference(before: Any, now: Any, path: Parts) -> str | None:
    if before == now:
        return None
    if isinstance(before, list) and isinstance(now, list) and len(before) == len(now):
        before, now = dict(enumerate(before)), dict(enumerate(now))
    if isinstance(before, dict) and isinstance(now, dict):
        pairs = ((k, before.get(k, MISSING), now.get(k, MISSING)) for k in {**now, **before})
        key, before, now = next(pair for pair in pairs if pair[1] != pair[2])
        return _first_difference(before, now, (*path, str(key)))
    if _is_secret(format_path(path)):
        return f"{format_path(path)} differs"
    return f"{format_path(path)} was {_text(before)}, and is now {_text(now)}"


def _text(value: Any) -> str:
    return "not given" if value is MISSING else shorten(encode(value).decode(), 200)


# Notices a new loop that pays again for the calls of an earlier loop over a source.
#
# That happens when a loop is renamed, or is given a list. The earlier loop's records are in its
# parts, which nothing would load any more, so `max_repeats` would not see them.

_FACT: Final = "loop "
# So many calls of an earlier loop are looked for, from its first part on.
_MAX_CALLS: Final = 100_000


def id_of_loop(journal: Journal, key: str) -> str:
    """What names a loop in the store. It changes when something around the loop is restarted."""
    return digest_of(key.encode() + journal.restarts_of(key))[:12]


def fact_of_loop(loop_id: str, key: str) -> LoopFact:
    return LoopFact(_FACT + loop_id, key)


class ReplacedLoops:
    def __init__(self, journal: Journal, archive: PartArchive) -> None:
        self._journal = journal
        self._archive = archive
        # By the frame of their body: the keys of the loops that this session has not begun.
        self._not_begun = defaultdict[str, set[str]](set)
        for name, key in journal.facts.items():
            if name.startswith(_FACT):
                self._not_begun[_frame_of(key)].add(key)

    def note_begun(self, key: str) -> None:
        self._not_begun.get(_frame_of(key), set()).discard(key)

    def take_others(self, key: str) -> list[str]:
        """The ids of the loops that a new one with this key may have replaced."""
        return [id_of_loop(self._journal, each) for each in self._not_begun.pop(_frame_of(key), ())]

    def digests_of_calls(self, loop_id: str) -> list[str]:
        """This reads the store."""
        digests: list[str] = []
        number = 0
        while len(digests) < _MAX_CALLS and self._archive.has_begun(f"{loop_id}.{number}"):
            records = self._archive.records(f"{loop_id}.{number}")
            if not records:
                break
            digests += paid_for(records)
            number += 1
        return digests


def _frame_of(key: str) -> str:
    return key.rpartition(":")[0]


# Numbers the loops of one name in a workflow's own body, so that each keeps its records.
#
# A body may run one loop for each file or language, and a resume may come to them in another order.
# So each loop's number is recorded with a digest of its items and of what its body carries. A loop
# that matches one takes that number again. Any other loop takes the number of its place.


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
