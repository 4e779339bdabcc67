"""The journal: all that a run has learnt from outside, and so all that a resume needs.

A record has the key of one visit to one step, and a digest of what was asked there. It stands in
for a call, a question or a wait only while both still match.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from decimal import Decimal
from hashlib import blake2b

from msgspec import Raw, Struct


class _Record(Struct, array_like=True, gc=False):
    pass


class Called(_Record, tag="called"):
    key: str
    digest: str
    outcome: str
    output: Raw


class Failed(_Record, tag="failed"):
    """A call that raised or broke a rule, or a question that nobody answered in time."""

    key: str
    digest: str
    error_type: str
    message: str


class Asked(_Record, tag="asked"):
    """`refusal` says why the answer to an earlier asking could not be used."""

    key: str
    digest: str
    id: str
    at: float
    refusal: str | None = None


class Answered(_Record, tag="answered"):
    """Without an `outcome`, the question's deadline passed."""

    id: str
    outcome: str | None
    payload: Raw
    by: str | None
    at: str


class Timed(_Record, tag="timed"):
    key: str
    digest: str
    due: float


class Charged(_Record, tag="charged"):
    amount: float


class Checked(_Record, tag="checked"):
    """What a model made of an answer, or of a part of an input. It stands on a resume."""

    key: str
    value: Raw


class Forgot(_Record, tag="forgot"):
    """Drops the failures recorded so far under these frames."""

    frames: list[str]


class Restarted(_Record, tag="restarted"):
    """Drops all that is recorded under these items. `salt` gives them new idempotency keys."""

    frames: list[str]
    salt: str


Keyed = Called | Failed | Asked | Timed
Record = Keyed | Answered | Checked | Charged | Forgot | Restarted


def digest_of(data: bytes) -> str:
    return blake2b(data, digest_size=12).hexdigest()


def lies_under(key: str, frames: set[str]) -> bool:
    while key and key not in frames:
        key = key.rpartition(":")[0]
    return bool(key)


class Journal:
    """The records of earlier executions, ready to be recalled.

    With `failures_stand`, failed calls are another execution's to repeat, and here they count.
    `began_in_format_1` keeps the rules by which such a run's digests were made.
    """

    def __init__(
        self,
        records: Iterable[Record] = (),
        *,
        failures_stand: bool = False,
        began_in_format_1: bool = False,
    ) -> None:
        self.began_in_format_1 = began_in_format_1
        self.checked: dict[str, Raw] = {}
        self.failures_stand = failures_stand
        self.cost = Decimal()
        self.answers: dict[str, Answered] = {}
        self.salts: dict[str, bytes] = {}
        self.askings: Counter[str] = Counter()
        self.changed = 0
        self._latest: dict[str, Keyed] = {}
        # Superseded by an edit to the workflow or its input, and of use again if that is undone.
        self._earlier: dict[tuple[str, str], Keyed] = {}
        self._unused: Counter[str] | None = None
        for record in records:
            self.add(record)

    def add(self, record: Record) -> None:
        if isinstance(record, Keyed):
            earlier = self._latest.get(record.key)
            if earlier is not None and earlier.digest != record.digest:
                self._earlier[earlier.key, earlier.digest] = earlier
                self._earlier.pop((record.key, record.digest), None)
            self._latest[record.key] = record
            if isinstance(record, Asked):
                self.askings[record.key] += 1
        elif isinstance(record, Answered):
            self.answers.setdefault(record.id, record)
        elif isinstance(record, Checked):
            self.checked.setdefault(record.key, record.value)
        elif isinstance(record, Charged):
            self.cost += Decimal(repr(record.amount))
        elif isinstance(record, Forgot):
            if not self.failures_stand:
                self._drop(Failed, set(record.frames))
        else:
            self._drop(_Record, set(record.frames))
            self.salts.update(dict.fromkeys(record.frames, record.salt.encode()))

    def recall(self, key: str, digest: str) -> Keyed | None:
        """What is recorded for this visit. A visit happens once, so its record is let go."""
        if (record := self._latest.get(key)) is None:
            return None
        if record.digest == digest:
            return self._latest.pop(key)
        if (earlier := self._earlier.pop((key, digest), None)) is None and type(record) is Called:
            self.changed += 1
        return earlier

    def note_payment(self, key: str, digest: str) -> None:
        """Count a live call that was paid for under another key: its step or item has moved."""
        if self._unused is None:
            self._unused = Counter(r.digest for r in self._latest.values() if type(r) is Called)
        if digest in self._unused and self._unused[digest] and key not in self._latest:
            self._unused[digest] -= 1
            self.changed += 1

    def _drop(self, kind: type[_Record], frames: set[str]) -> None:
        def stays(record: Keyed) -> bool:
            return not (isinstance(record, kind) and lies_under(record.key, frames))

        self._latest = {key: record for key, record in self._latest.items() if stays(record)}
        self._earlier = {key: record for key, record in self._earlier.items() if stays(record)}
