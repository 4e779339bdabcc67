"""Matches a file's columns to the fields of a row model."""

from __future__ import annotations

import copy
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from enum import Enum
from typing import Any, Literal, Self, get_origin

from wf_core.data.files import FileError
from wf_core.data.json_text import JsonText
from wf_core.errors import RuleError
from wf_core.values import Json, shorten
from wf_core.values.annotations import (
    Field,
    class_of,
    classes_in,
    fields_of,
    outer_classes,
    parts_of,
)
from wf_core.values.hints import Hint
from wf_core.values.leniency import checks_first, makes_own_fields
from wf_core.values.schemas import keyword


class Columns:
    """What a row model wants of a file. Its `keys` are the names that it validates by.

    `hidden` has the keys of the fields whose values no message may show.
    """

    def __init__(self, hint: Hint, hidden: Collection[str]) -> None:
        model = class_of(hint.hint)
        self.fields = {field.input_keys[0]: field for field in fields_of(model)}
        if not self.fields or not hint.is_object:
            raise RuleError("its model has no fields. Give a pydantic model or a dataclass.")
        self.keys = list(self.fields)
        self.model_name = model.__name__
        self.hidden = hidden
        own = checks_first(model)
        self.checked_first = self._keys_with(lambda field: field.name in own)
        self.with_decimals = self._keys_with(lambda field: Decimal in classes_in(field.hint))
        self.fractions = self._keys_with(_takes_fractions) - self.checked_first
        self.makes_own_fields = makes_own_fields(model)
        extra = getattr(model, "model_config", {}).get("extra")
        self.takes_others = extra == "allow" or (self.makes_own_fields and extra != "forbid")
        self._keeps_others = self.takes_others or extra == "forbid"
        required = set(keyword(hint.schema, (), "required") or ())
        self._required = [key for key in self.fields if key in required]
        self._nullable = self._keys_with(lambda f: {type(None), object} & {*outer_classes(f.hint)})
        self.texts = self._keys_with(lambda field: str in outer_classes(field.hint))
        self._as_json = {
            key: JsonText(keeps_digits=key in self.with_decimals)
            for key in self._keys_with(lambda field: _holds_json(field.hint))
        }
        self._partitions: Json = {}

    def _keys_with(self, test: Callable[[Field], object]) -> set[str]:
        return {key for key, field in self.fields.items() if test(field)}

    def with_partitions(self, cells: Json, of_table: Json) -> Self:
        """The same for a file whose folders give these cells. Its own columns go before them.

        Only those `of_table` can become extra fields.
        """
        if not cells:
            return self
        others = of_table if self.takes_others else {}
        matched = self.match(list(cells)).items()
        given = {key: cells[name] for name, key in matched if key in self.fields or name in others}
        changed = copy.copy(self)
        changed._partitions = self._decoded(given)
        return changed

    def shown_path(self, path: str) -> str:
        """A file's path, without the value of a partition that is hidden."""

        def shown(match: re.Match[str]) -> str:
            return (
                match[0] if self.named_by([match[1]]).isdisjoint(self.hidden) else f"{match[1]}=***"
            )

        return re.sub(r"([^/=]+)=[^/]*(?=/)", shown, path) if self.hidden else path

    def named_by(self, names: Iterable[str]) -> set[str]:
        """The keys of the fields that some column of these names fits."""
        plain = set(map(_plain, names))
        return self._keys_with(lambda field: not plain.isdisjoint(map(_plain, field.input_keys)))

    def match(self, names: Sequence[str]) -> dict[str, str]:
        """The key for each column that is used. Raises `FileError` if that is not clear."""
        matched: dict[str, str] = {}
        for key, field in self.fields.items():
            exact = [name for name in field.input_keys if name in names][:1]
            if exact:
                _require_one_column(key, [name for name in names if name == exact[0]])
                matched[exact[0]] = key
        similar = defaultdict[str, list[str]](list)
        for name in names:
            if name not in matched:
                similar[_plain(name)].append(name)
        for key in [key for key in self.fields if key not in matched.values()]:
            found = _columns_like(self.fields[key], similar)
            _require_one_column(key, found)
            if found and matched.setdefault(found[0], key) != key:
                raise FileError(
                    f'the column "{found[0]}" fits both the fields {matched[found[0]]} and {key}. '
                    "Spell it as one of them."
                )
        others = {name: name for name in names if name and self._keeps_others}
        return others | matched

    def missing(self, keys: Collection[str]) -> list[str]:
        """The required fields that are not among these."""
        required = [] if self.makes_own_fields else self._required
        return [key for key in required if key not in keys and key not in self._partitions]

    def require(self, keys: Collection[str], names: Iterable[str]) -> None:
        """A file with none of the model's columns is refused too, even if all have defaults."""
        has_none = self.fields.keys().isdisjoint([*keys, *self._partitions])
        missing = self.missing(keys)
        if not missing and (not has_none or self.makes_own_fields or self.takes_others):
            return
        listed = f" Its columns are: {shorten(', '.join(names), 500)}."
        cause = f"{', '.join(missing)}, which {self.model_name} requires"
        raise FileError(
            f"it has no column for {cause if missing else f'any field of {self.model_name}'}."
            f"{'' if has_none and self.hidden else listed} Rename the column, or give the "
            "field an alias or a default."
        )

    def for_model(self, row: Json) -> Json:
        """Let a null stand for a field's default, and a field that is left out for None."""
        if self._partitions:
            row = self._partitions | row
        if None in row.values():
            row = {k: v for k, v in row.items() if v is not None or k in self._nullable}
        for key in self._required:
            if key not in row and key in self._nullable:
                row[key] = None
        return row

    def from_text(self, cells: Json) -> Json:
        """The row for some cells of a CSV file. An empty one, which is None, is a missing value."""
        if None in cells.values():
            cells = {key: cell for key, cell in cells.items() if cell is not None}
        return self.for_model(self._decoded(cells) if self._as_json else cells)

    def from_our_text(self, cells: Json) -> Json:
        """The same for a file that a loop has written, where an empty cell is a null."""
        for key in self.texts - self._nullable:
            if key in cells and cells[key] is None:
                cells[key] = ""
        return self.for_model(self._decoded(cells))

    def _decoded(self, cells: Json) -> Json:
        for key, text in self._as_json.items():
            # A validator may split text that is not JSON. Otherwise the model refuses it.
            with suppress(ValueError, RecursionError):
                if cells.get(key) is not None:
                    cells[key] = text.decode(cells[key])
        return cells


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def _columns_like(field: Field, similar: Mapping[str, list[str]]) -> list[str]:
    spellings = dict.fromkeys(map(_plain, field.input_keys))
    return [name for spelling in spellings for name in similar.get(spelling, ())]


def _require_one_column(key: str, names: list[str]) -> None:
    if len(names) > 1:
        raise FileError(
            f'the columns "{names[0]}" and "{names[1]}" both fit the field {key}. Rename one.'
        )


def _holds_json(hint: Any) -> bool:
    """Whether a cell for such a field is JSON: a list, an object, or one of some numbers."""
    classes = outer_classes(hint)
    if str in classes:
        return False
    values = [member.value for cls in classes if issubclass(cls, Enum) for member in cls]
    is_choice = bool(values) or any(get_origin(part) is Literal for part in parts_of(hint))
    collections = list, tuple, set, frozenset, Mapping
    is_nested = any(issubclass(cls, collections) or fields_of(cls) for cls in classes)
    return is_nested or (is_choice and not any(isinstance(value, str) for value in values))


def _takes_fractions(field: Field) -> bool:
    classes = set(outer_classes(field.hint))
    return bool(classes & {float, Decimal}) and str not in classes
