"""The keys of a source's items: their labels, and the check that no two are the same."""

from __future__ import annotations

from array import array
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Final

from wf_core.bodies.stored_items import RowCodec, StoredItem, StoredItems
from wf_core.compiler.redaction import below
from wf_core.errors import RuleError
from wf_core.journal.keys import label_of, same_key
from wf_core.values import MISSING, look_up
from wf_core.values.annotations import class_of, field_named, outer_classes
from wf_core.values.conversion import ANY_STORABLE, to_json
from wf_core.values.exact import SECRETS
from wf_core.values.hints import Hint
from wf_core.values.paths import Parts, format_path

# The hashes of all keys take 8 bytes each. Only one bucket of them is a set at a time.
_BUCKETS: Final = 256


class ItemKeys:
    """`path` is the loop's `key`. Without one, an item's label is its index."""

    def __init__(self, items: StoredItems, path: Parts | None) -> None:
        self._items = items
        self._codec = codec = items.codec
        self._model = model = codec.model if isinstance(codec, RowCodec) else None
        # The key's hint, if that turns text into another value, such as "01" into 1.
        self._hint: Hint | None = None
        if path and model is not None:
            field = field_named(class_of(model.hint.hint), path[0])
            path = path if field is None else (field.input_keys[0], *path[1:])
            is_text = field is None or not {str, *SECRETS}.isdisjoint(outer_classes(field.hint))
            if field is not None and len(path) == 1 and not is_text:
                self._hint = Hint(field.hint, "the loop's key")
        self.path = path

    @property
    def rule(self) -> str:
        """Changes whenever the same items may get other labels."""
        options = self._model and self._model.options
        given = (options.date_format, options.decimal, options.thousands) if options else ()
        return f"{self.path} {given}" if any(given) else str(self.path)

    def label_of(self, item: StoredItem) -> int | str | None:
        """None for an item that should have a key, and has none."""
        if self.path is None:
            return item.index
        key = MISSING if item.problem else look_up(item.as_json(), self.path)
        if self._model is not None and self._hint is not None and key is not MISSING:
            key = self._model.as_key(self.path[0], key)
        if key is MISSING or key is None:
            return None
        if self._hint is not None and type(key) in (str, float):
            with suppress(RuleError):  # The model then fails the item, or has a rule of its own.
                key = to_json(self._hint.restore(key, "key"), "key", ANY_STORABLE)
        hidden = self._codec.hidden_of(item)
        return label_of(key, secret=bool(hidden and below(hidden, self.path)))

    def label_without_key(self, item: StoredItem) -> str:
        """No key gives this label, as a plus sign is escaped there.

        A row with a wrong number of cells is listed by what stands in its key's column. That may
        have slipped there, so it need not be unique, and it could be a hidden value.
        """
        is_shown = self.path is not None and item.problem and not self._codec.marked
        key = look_up(item.as_json(), self.path or ()) if is_shown else None
        return f"{label_of(key, secret=False) if isinstance(key, str) else ''}+{item.index}"

    def require_unique(self) -> None:
        """Raises `RuleError` if two items have the same key, or if none has one."""
        buckets = [array("q") for _ in range(_BUCKETS)]
        for _, _, label in self._labels():
            hashed = hash(label)
            buckets[hashed % _BUCKETS].append(hashed)
        if self._items.count and not any(buckets):
            raise RuleError(
                f"no item has {format_path(self.path or ())}, which is the loop's key. "
                "Choose a field that the items have."
            )
        for bucket in buckets:
            if len(set(bucket)) < len(bucket):
                self._require_unique({h for h, count in Counter(bucket).items() if count > 1})

    def _require_unique(self, hashes: set[int]) -> None:
        first_with: dict[int | str, str] = {}
        for _, item, label in self._labels():
            if hash(label) in hashes:
                where = item.origin or f"item {item.index}"
                if label in first_with:
                    raise same_key(f"{first_with[label]} and {where}", str(label))
                first_with[label] = where

    def parts_with(self, labels: set[str]) -> dict[str, int]:
        """The number of the part that has each of these labels, if any has."""
        found = {}
        for number, _, label in self._labels():
            if label in labels:
                found[str(label)] = number
                if len(found) == len(labels):
                    break
        return found

    def _labels(self) -> Iterator[tuple[int, StoredItem, int | str]]:
        for number in range(len(self._items.parts)):
            for item in self._items.each_in(number):
                label = self.label_of(item)
                if label is not None:
                    yield number, item, label
