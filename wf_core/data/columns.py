"""Matches a file's columns to the fields of a row model."""

from __future__ import annotations

import datetime
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from enum import Enum
from typing import Any, Final, Literal, get_origin

from wf_core.data.files import FileError
from wf_core.errors import RuleError
from wf_core.values import Json, decode, shorten
from wf_core.values.annotations import Field, class_of, fields_of, outer_classes, parts_of
from wf_core.values.hints import Hint
from wf_core.values.schemas import keyword

# Pydantic would take such a number, as in 20260131 or a spreadsheet's 46053, for a time in 1970.
_SMALL_NUMBER: Final = re.compile(r"\s*[+-]?\d{1,8}(\.\d*)?\s*")


# DuckDB and PostgreSQL write an offset such as +02, which pydantic does not take.
_ENDS_IN_HOURS: Final = re.compile(r":\d\d(\.\d+)?[+-]\d\d$")


class Columns:
    """What a row model wants of a file. Its `keys` are the names that it validates by."""

    def __init__(self, hint: Hint) -> None:
        model = class_of(hint.hint)
        self._fields = {field.input_keys[0]: field for field in fields_of(model)}
        if not self._fields or not hint.is_object:
            raise RuleError("its model has no fields. Give a pydantic model or a dataclass.")
        self.keys = list(self._fields)
        self._model_name = model.__name__
        required = set(keyword(hint.schema, (), "required") or ())
        self._required = [key for key in self._fields if key in required]
        self._nullable = self._keys_with(lambda classes: {type(None), object} & set(classes))
        self._as_json = {key for key, field in self._fields.items() if _holds_json(field.hint)}
        self._times = self._keys_with(_is_time)
        self._makes_own_fields = _makes_own_fields(model)
        extra = getattr(model, "model_config", {}).get("extra")
        self._keeps_others = self._makes_own_fields or extra in ("allow", "forbid")

    def _keys_with(self, test: Callable[[tuple[type, ...]], object]) -> set[str]:
        return {key for key, field in self._fields.items() if test(outer_classes(field.hint))}

    def match(self, names: Sequence[str]) -> dict[str, str]:
        """The key for each column that is used. Raises `FileError` if that is not clear."""
        matched: dict[str, str] = {}
        for key, field in self._fields.items():
            exact = [name for name in field.input_keys if name in names][:1]
            if exact:
                _require_one_column(key, [name for name in names if name == exact[0]])
                matched[exact[0]] = key
        similar = defaultdict[str, list[str]](list)
        for name in names:
            if name not in matched:
                similar[_plain(name)].append(name)
        for key in [key for key in self._fields if key not in matched.values()]:
            found = _columns_like(self._fields[key], similar)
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
        return [] if self._makes_own_fields else [key for key in self._required if key not in keys]

    def require(self, keys: Collection[str], names: Iterable[str]) -> None:
        missing = self.missing(keys)
        if missing:
            raise FileError(
                f"it has no column for {', '.join(missing)}, which {self._model_name} requires. "
                f"Its columns are: {shorten(', '.join(names), 500)}. Rename the column, or give "
                "the field an alias or a default."
            )

    def for_model(self, row: Json) -> Json:
        """Let a null stand for a field's default, and a field that is left out for None."""
        for key in self._times:
            if isinstance(row.get(key), str) and _ENDS_IN_HOURS.search(row[key]):
                row[key] += ":00"
        if None in row.values():
            row = {k: v for k, v in row.items() if v is not None or k in self._nullable}
        for key in self._required:
            if key not in row and key in self._nullable:
                row[key] = None
        return row

    def from_text(self, cells: Json) -> Json:
        """The row for some cells of a CSV file. Raises `RuleError` for one that is not clear."""
        row = {key: cell for key, cell in cells.items() if cell is not None}
        for key in self._times & row.keys():
            if _SMALL_NUMBER.fullmatch(row[key]):
                raise RuleError(f"{key} is a number. Write it as a date, such as 2026-01-31.")
        for key in self._as_json & row.keys():
            try:
                row[key] = decode(row[key])
            except (ValueError, RecursionError):
                continue  # A validator may split the text. Otherwise the model refuses it.
        return self.for_model(row)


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


def _is_time(classes: tuple[type, ...]) -> bool:
    # Pydantic's own, such as AwareDatetime, are no subclasses.
    names = ("Date", "Datetime")
    is_time = any(issubclass(c, datetime.date) or c.__name__.endswith(names) for c in classes)
    return is_time and not {str, int, float} & set(classes)


def _makes_own_fields(model: type) -> bool:
    """Whether the model may make its fields from columns of other names."""
    decorators = getattr(model, "__pydantic_decorators__", None)
    validators = decorators.model_validators.values() if decorators else ()
    aliases = (f.validation_alias for f in getattr(model, "__pydantic_fields__", {}).values())
    has_path = any(hasattr(alias, "path") for alias in aliases)
    return has_path or any(validator.info.mode != "after" for validator in validators)
