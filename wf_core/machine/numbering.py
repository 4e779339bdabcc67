"""Numbers the items of a list that has no `key`, so that each keeps its frame wherever it stands.

An item's number is the last part of its frame's id. At first that is its index. The loop records a
digest of each item, so on a resume an unchanged item gets its number again. Any other item gets a
number that no item has had. So nothing that is recorded for one item can reach another.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Sequence
from hashlib import blake2b
from typing import Any, Final

from wf_core.compiler.plan import ForeachStep, Link
from wf_core.journal.keys import labels_by_key
from wf_core.journal.records import Listed
from wf_core.journal.trace import LIST_CHANGED, REMOVED
from wf_core.machine.context import StepContext
from wf_core.machine.frames import Frame
from wf_core.values import encode_sorted

_SIZE: Final = 8


class Numbers(list[int]):
    """The numbers of a list that has changed. `groups` has those that were given out together."""

    groups: list[range]


def item_labels(
    context: StepContext, frame: Frame, step: ForeachStep, key: str, values: list[Any]
) -> Sequence[int | str]:
    """The last part of each item's frame id: its key, or else its number."""
    if step.key is not None:
        return labels_by_key(
            step, step.key, values, lambda label: f"{key}:{label}" in context.traced
        )
    digests = [blake2b(encode_sorted(value), digest_size=_SIZE).digest() for value in values]
    listed = context.journal.listed.get(key, {})
    if not listed and values:
        context.record(Listed(key, 0, b"".join(digests)))
    if not listed or listed == {0: b"".join(digests)}:
        return range(len(values))
    numbers = _numbers_of(context, key, digests)
    gone = sorted(set(range(numbers.groups[-1].stop)).difference(numbers))
    _note_replaced(context, key, numbers, gone)
    _trace_changes(context, frame, step, key, numbers, gone)
    return numbers


def _numbers_of(context: StepContext, key: str, digests: list[bytes]) -> Numbers:
    listed = context.journal.listed[key]
    unused = defaultdict[bytes, deque[int]](deque)
    for start, joined in listed.items():
        for at in range(0, len(joined), _SIZE):
            unused[joined[at : at + _SIZE]].append(start + at // _SIZE)
    first_new = max(start + len(joined) // _SIZE for start, joined in listed.items())
    numbers, new = Numbers(), list[bytes]()
    for digest in digests:
        if unused.get(digest):
            numbers.append(unused[digest].popleft())
        else:
            numbers.append(first_new + len(new))
            new.append(digest)
    if new:
        context.record(Listed(key, first_new, b"".join(new)))
    numbers.groups = [range(start, start + len(each) // _SIZE) for start, each in listed.items()]
    return numbers


def _note_replaced(context: StepContext, key: str, numbers: Numbers, gone: list[int]) -> None:
    """An item that came later may be one that has gone, but changed. Its calls are repeats."""
    later = [number for number in numbers if number not in numbers.groups[0]]
    for position, number in enumerate(later[: len(gone)]):
        earlier = gone[position :: len(later)]
        context.journal.replaced_items[f"{key}:{number}"] = [f"{key}:{each}" for each in earlier]


def _trace_changes(
    context: StepContext,
    frame: Frame,
    step: ForeachStep,
    key: str,
    numbers: Numbers,
    gone: list[int],
) -> None:
    rows = [(f"{key}:{number}", REMOVED) for number in gone if f"{key}:{number}" in context.traced]
    if numbers != list(range(len(numbers))):
        rows.append((f"{key}:{LIST_CHANGED}", LIST_CHANGED))
    for row_key, outcome in rows:
        row = context.row(row_key, frame, step, Link(outcome, None), context.now)
        if context.trace_once(row, frame) and outcome == REMOVED:
            context.stats.readmitted.add(row_key)
