"""Labels the items of a list. An item's label is the last part of its frame's id.

With the loop's `key`, the label is the item's key. Otherwise it is a number, which at first is the
item's index. The loop records a digest of each item, so on a resume an unchanged item gets its
number again, wherever it stands. Any other item gets a number that no item has had. So nothing that
is recorded for one item can reach another.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from hashlib import blake2b
from typing import Any, Final

from wf_core.errors import RuleError
from wf_core.journal.keys import digest_of, label_of, same_key
from wf_core.journal.records import Listed
from wf_core.journal.trace import LIST_CHANGED, REMOVED
from wf_core.machine.context import StepContext
from wf_core.machine.frames import Frame, Link
from wf_core.machine.limits import Shard
from wf_core.values import MISSING, encode_sorted, look_up
from wf_core.values.hidden import Hidden, below
from wf_core.values.paths import Parts, format_path

_SIZE: Final = 8


class Numbers(list[int]):
    """The numbers of a list that has changed. `groups` has those that were given out together."""

    groups: list[range]


def item_labels(
    context: StepContext,
    frame: Frame,
    key: str,
    values: list[Any],
    path: Parts | None,
    hidden: Hidden,
) -> Sequence[int | str]:
    """The labels of the loop at `key`. `path` leads to an item's key, if the loop has one."""
    if path is not None:
        labels = _labels_by_key(
            path, hidden, values, lambda label: f"{key}:{label}" in context.traced
        )
        if context.journal.has_records and frame.item is None:
            _trace_removed_keys(context, frame, key, labels)
        return labels
    digests = [blake2b(encode_sorted(value), digest_size=_SIZE).digest() for value in values]
    listed = context.journal.listed.get(key, {})
    if not listed and values:
        context.record(Listed(key, 0, b"".join(digests)))
    if not listed or listed == {0: b"".join(digests)}:
        return range(len(values))
    numbers = _numbers_of(context, key, digests)
    gone = sorted(set(range(numbers.groups[-1].stop)).difference(numbers))
    _note_replaced(context, key, numbers, gone)
    _trace_changes(context, frame, key, numbers, gone)
    return numbers


def _labels_by_key(
    path: Parts, hidden: Hidden, values: list[Any], is_traced: Callable[[str], bool]
) -> list[str]:
    """A hidden key is replaced by its digest, unless the run began before the key was hidden."""
    keys = [look_up(value, path) for value in values]
    secret = bool(below(hidden, path)) and not any(
        is_traced(label_of(key, secret=False)) for key in keys if key is not MISSING
    )
    first_with: dict[str, int] = {}
    for index, key in enumerate(keys):
        if key is MISSING or key is None:
            raise RuleError(
                f"item {index} has no {format_path(path)}, which is the loop's key. "
                "Give every item one, or choose another key."
            )
        label = label_of(key, secret=secret)
        first = first_with.setdefault(label, index)
        if first != index:
            raise same_key(f"items {first} and {index}", label if secret else str(key))
    return list(first_with)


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
    context: StepContext, frame: Frame, key: str, numbers: Numbers, gone: list[int]
) -> None:
    rows = [(f"{key}:{number}", REMOVED) for number in gone if f"{key}:{number}" in context.traced]
    if numbers != list(range(len(numbers))):
        rows.append((f"{key}:{LIST_CHANGED}", LIST_CHANGED))
    _trace(context, frame, rows)


def _trace_removed_keys(context: StepContext, frame: Frame, key: str, labels: list[str]) -> None:
    listed = {f"{key}:{label}" for label in (*labels, LIST_CHANGED)}
    if context.traced_below[key] > sum(each in context.traced for each in listed):
        traced = (each for each in context.traced if each.rpartition(":")[0] == key)
        _trace(context, frame, [(each, REMOVED) for each in traced if each not in listed])


def _trace(context: StepContext, frame: Frame, rows: list[tuple[str, str]]) -> None:
    assert frame.step is not None
    for row_key, outcome in rows:
        row = context.row(row_key, frame, frame.step, Link(outcome), context.now)
        if context.trace_once(row, frame) and outcome == REMOVED:
            context.stats.readmitted.add(row_key)


def items_of_shard(shard: Shard, labels: Sequence[int | str]) -> Sequence[int]:
    """The indices of a shard's items.

    An item goes by its key or number, so it stays with its journal however the list changes.
    """
    length, number, count = len(labels), shard.number, shard.count
    if not count:
        return range(0)
    if isinstance(labels, range):
        return range(length * number // count, length * (number + 1) // count)
    if isinstance(labels, Numbers):
        shares = [
            group[len(group) * number // count : len(group) * (number + 1) // count]
            for group in labels.groups
        ]
        return [i for i, label in enumerate(labels) if any(label in share for share in shares)]
    owners = (int(digest_of(str(label).encode()), 16) % count for label in labels)
    return [index for index, owner in enumerate(owners) if owner == number]
