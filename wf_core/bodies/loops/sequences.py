"""The `results` and the `failures` of a loop over a source, which are read from the store."""

from __future__ import annotations

import functools
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

from wf_core.bodies.loops.items import ChunkReader, Codec, StoredFailure, StoredItem, StoredItems
from wf_core.errors import RuleError
from wf_core.values.hiding import Hiding


class StoredSequence(Sequence[Any]):
    """Holds one part at a time. `counts` has the number of elements in each."""

    def __init__(self, items: StoredItems, counts: list[int], hiding: Hiding) -> None:
        self.items = items
        self._hiding = hiding
        self._whole = ChunkReader(items.archive).whole
        self._starts = [0, *accumulate(counts)]
        self._part = functools.lru_cache(maxsize=1)(self._read)

    def _read(self, number: int) -> Sequence[Any]:
        raise NotImplementedError

    def _restore(self, stored: Any) -> Any:
        raise NotImplementedError

    def _learn_hidden(self, item: StoredItem, codec: Codec) -> None:
        if codec.hidden_of(item):
            codec.learn(item, item.as_json(), self._hiding)

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: Any) -> Any:
        position = range(len(self))[index]
        if isinstance(position, range):
            return [self[each] for each in position]
        number = bisect_right(self._starts, position) - 1
        return self._restore(self._part(number)[position - self._starts[number]])

    def __iter__(self) -> Iterator[Any]:
        for number in range(len(self._starts) - 1):
            if self._starts[number] < self._starts[number + 1]:
                yield from map(self._restore, self._read(number))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, list | StoredSequence):
            return NotImplemented
        return len(self) == len(other) and all(a == b for a, b in zip(self, other, strict=True))

    def __deepcopy__(self, _memo: object) -> list[Any]:
        """A handler gets a copy of its arguments, and so gets a list."""
        return list(self)

    def __repr__(self) -> str:
        return f"<a stored sequence of {len(self):,}>"


class StoredResults(StoredSequence):
    """These can feed the next loop."""

    def __init__(self, items: StoredItems, hiding: Hiding) -> None:
        super().__init__(items, [part.count for part in items.parts], hiding)

    def _read(self, number: int) -> list[StoredItem]:
        return self.items.read(number).items

    def _restore(self, stored: StoredItem) -> Any:
        stored = self._whole(stored)
        self._learn_hidden(stored, self.items.codec)
        return self.items.codec.restore_hiding(stored, self._hiding)


class StoredFailures(StoredSequence):
    """`codec` is that of the loop's items."""

    def __init__(self, items: StoredItems, counts: list[int], hiding: Hiding, codec: Codec) -> None:
        super().__init__(items, counts, hiding)
        self._codec = codec

    def _read(self, number: int) -> list[StoredFailure]:
        return self.items.read(number).failed

    def _restore(self, stored: StoredFailure) -> Any:
        item = self._whole(stored.item)
        self._learn_hidden(item, self._codec)
        return stored.with_item(item_or_json(self._codec, item, self._hiding))


def item_or_json(codec: Codec, item: StoredItem, hiding: Hiding) -> Any:
    """An item that has failed because it does not fit its model is given as it was read."""
    try:
        return codec.restore_hiding(item, hiding)
    except (ValueError, RuleError):
        return item.as_json()
