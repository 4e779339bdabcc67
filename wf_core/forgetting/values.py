"""Takes the forgotten items out of the values that lie outside all items.

- What a replay is given, such as the input or the list that a call has fetched, only **loses the
  items themselves**. Any other change there could give another item a wrong value.
- What people are only shown, and the run's output, is **cleaned**: it also loses the items'
  results and failures, and each text that no other item has.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from wf_core.forgetting.frames import Frames, Loop, Owner, label_at
from wf_core.forgetting.texts import Texts
from wf_core.journal.keys import label_of
from wf_core.values import MISSING, Json, encode_sorted, look_up
from wf_core.values.paths import Parts


@dataclass(frozen=True)
class Cut:
    """The `members` to take out of the list or object at `path`. `key` leads to an item's key."""

    path: Parts
    members: frozenset[int | str]
    key: Parts


@dataclass
class Values:
    """`results` has the encoded results of the forgotten items."""

    frames: Frames
    labels: Collection[str]
    texts: Texts = field(default_factory=Texts)
    results: set[bytes] = field(default_factory=set)
    # Whether other items depend on the lists as they are.
    keeps_lists: bool = False

    def __post_init__(self) -> None:
        keyed = (loop for loop in self.frames.loops if loop.is_keyed)
        self._keys = [(loop, path) for loop in keyed for path in loop.key_paths()]

    def cuts_in(self, value: Any, *, is_in_item: bool = False, path: Parts = ()) -> Iterator[Cut]:
        """Inside an item, only its inner loops count, and otherwise only the outermost ones."""
        members = _members_of(value)
        key = self._key_of(members, is_in_item=is_in_item)
        if key is None:
            for name, member in members.items():
                if isinstance(member, dict | list):
                    cuts = self.cuts_in(member, is_in_item=is_in_item, path=(*path, str(name)))
                    is_zipped = isinstance(member, list) and self._has_twin(member, members)
                    yield from (c for c in cuts if not (is_zipped and len(c.path) == len(path) + 1))
        elif found := [n for n, each in members.items() if label_at(each, key) in self.labels]:
            yield Cut(path, frozenset(found), key)

    def _has_twin(self, items: list[Any], siblings: dict[Any, Any]) -> bool:
        """Whether the body may pair its elements with those of another list, by their positions."""
        twins = (each for each in siblings.values() if isinstance(each, list) and each is not items)
        return any(
            len(each) == len(items) and self._key_of(_members_of(each)) is None for each in twins
        )

    def _key_of(self, members: dict[Any, Any], *, is_in_item: bool = False) -> Parts | None:
        """If these are a loop's items: the path of their key.

        Another list may have the same keys, as products and customers both have the id 7. So one
        of them must agree with the loop's item in more than that.
        """
        for loop, path in self._keys:
            if loop.is_outermost == is_in_item:
                continue
            for member in members.values():
                if (key := look_up(member, path)) is MISSING:
                    continue
                labels = (label_of(key, secret=secret) for secret in (False, True))
                sample = next(filter(None, map(loop.samples.get, labels)), None)
                if sample is not None and (
                    _agrees(member, sample[1], path) or _are_items(members, loop)
                ):
                    self.keeps_lists |= _is_numbered(member, loop)
                    return path
        return None

    def without_items(self, value: Any, cuts: list[Cut]) -> Any:
        for cut in cuts:
            value = _with_cut(value, cut.path, cut.members)
        return value

    def holds_item_or_result(self, value: Any) -> bool:
        if not self.keeps_lists and next(self.cuts_in(value), None) is not None:
            return True
        return self._holds_result(value)

    def _holds_result(self, value: Any) -> bool:
        members = _members_of(value).values()
        return any(self._is_result(each) or self._holds_result(each) for each in members)

    def _is_result(self, value: Any) -> bool:
        """A result that has no text of its own, such as a score, says nothing of its item."""
        if isinstance(value, dict) and isinstance(frame := value.get("frame_id"), str):
            return self.frames.owner_of(frame) is Owner.FORGOTTEN
        return encode_sorted(value) in self.results and bool(self.texts.found_in(value))

    def texts_left_in(self, value: Any) -> bool:
        """Whether a value that has lost the items still has their texts, apart from other items."""
        members = _members_of(value)
        if not isinstance(value, dict | list):
            return bool(self.texts.found_in(value))
        key = self._key_of(members)
        if key is not None:
            return any(label_at(each, key) in self.labels for each in members.values())
        names = dict.fromkeys(value) if isinstance(value, dict) else {}
        return bool(self.texts.found_in(names)) or any(map(self.texts_left_in, members.values()))

    def _is_their_name(self, name: str, members: dict[Any, Any]) -> bool:
        """An object may have a field for each item, even by a short key."""
        others = (label for loop, _ in self._keys for label in loop.samples if label != name)
        is_by_key = name in self.labels and any(label in members for label in others)
        return is_by_key or self.texts.taken_out_of(name) is not name

    def cleaned(self, value: Any) -> Any:
        """The value itself if nothing is to be taken out."""
        if isinstance(value, str):
            return self.texts.taken_out_of(value)
        if not isinstance(value, dict | list):
            return None if type(value) is int and str(value) in self.texts.own else value
        members = _members_of(value)
        key = self._key_of(members) or self._key_of(members, is_in_item=True)
        kept = {
            name: member if key is not None else self.cleaned(member)
            for name, member in members.items()
            if not (key is not None and label_at(member, key) in self.labels)
            and not (isinstance(value, list) and self._is_result(member))
            and not (isinstance(name, str) and self._is_their_name(name, members))
        }
        if len(kept) == len(members) and all(kept[name] is members[name] for name in kept):
            return value
        return kept if isinstance(value, dict) else list(kept.values())


def _members_of(value: Any) -> dict[Any, Any]:
    if isinstance(value, list):
        return dict(enumerate(value))
    return value if isinstance(value, dict) else {}


def _agrees(member: Any, item: Any, path: Parts) -> bool:
    own, other = (
        {str(name): each for name, each in _members_of(value).items() if (str(name),) != path[:1]}
        for value in (member, item)
    )
    if not path:  # The item is its own key, and a short number is in many a list.
        return isinstance(member, str) or (member == item and len(str(member)) > 4)
    is_equal = (_is_alike(own[name], other[name]) for name in own.keys() & other.keys())
    key = look_up(member, path)
    is_telling = isinstance(key, str) and len(key) >= 4 and not key.isdecimal()
    return any(is_equal) or is_telling or not other


def _are_items(members: dict[Any, Any], loop: Loop) -> bool:
    return all(members.get(index, MISSING) == item for index, item in loop.samples.values())


def _is_alike(one: Any, other: Any) -> bool:
    """A model or the body may have changed a value's type, its letter case or its ends."""
    shorter, longer = sorted((str(each).casefold() for each in (one, other)), key=len)
    return shorter == longer or (len(shorter) > 4 and shorter in longer)


def _is_numbered(member: Any, loop: Loop) -> bool:
    """Whether the body has added each item's position to it."""
    added = (name for _, item in loop.samples.values() for name in _members_of(item))
    return any(
        len({_offset_of(item, name, index) for index, item in loop.samples.values()} | {0, 1}) == 2
        for name in set(added) - _members_of(member).keys()
    )


def _offset_of(item: Any, name: Any, index: int) -> int | None:
    number = _members_of(item).get(name)
    return number - index if type(number) is int else None


def _with_cut(value: Any, path: Parts, members: Collection[int | str]) -> Any:
    kept = dict(_members_of(value))
    if path:
        name = int(path[0]) if isinstance(value, list) else path[0]
        kept[name] = _with_cut(kept[name], path[1:], members)
    else:
        kept = {name: member for name, member in kept.items() if name not in members}
    return list(kept.values()) if isinstance(value, list) else kept


def cut_exact_form(form: Any, cut: Cut) -> Any:
    """The same cut in a result's exact form. Raises `LookupError` if that has another shape."""
    path: list[str] = []
    for part in (*cut.path, None):
        inner: Json | list[Any] = look_up(form, path)
        if isinstance(inner, dict):
            if inner.get("is") not in ("dict", "tuple", "deque", "record") or "json" in inner:
                raise LookupError(part)
            path.append("fields" if inner["is"] == "record" else "data")
        path += [] if part is None else [part]
    if not isinstance(look_up(form, path), dict | list):
        raise LookupError(cut.path)
    return _with_cut(form, tuple(path), cut.members)
