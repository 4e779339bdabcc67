"""Makes an instance of the row model from a file's row, when that row's item starts.

Dates and numbers are read here, and not as the file is stored. So an option that is added for the
rows which have failed changes no stored row, and the other items keep their results.
"""

from __future__ import annotations

import datetime
import functools
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Any, Final

from wf_core.data.cells import USUAL_DATE, USUAL_NUMBER, read_date, read_number
from wf_core.data.columns import Columns
from wf_core.data.options import ReadOptions
from wf_core.errors import RuleError
from wf_core.values import Json
from wf_core.values.annotations import Field, fields_of, is_record, member_hint, outer_classes
from wf_core.values.hints import Hint
from wf_core.values.leniency import checks_first

# What databases, R and spreadsheets write for a missing value. In a field for text, it is text.
_MISSING: Final = frozenset({"", "na", "n/a", "#n/a", "nan", "nat", "null", "none", "\\n"})
_MAX_NESTING: Final = 8
_MAX_SHOWN: Final = 60
_DIGITS: Final = re.compile("[0-9]+")
_NONE: Final = re.compile("(?!)")
_CONTAINERS: Final = (list, dict, set, frozenset, tuple)
_ADVICE: Final = "Correct it, or give wf.read a date_format=, decimal= or thousands=."

# Gives a value as pydantic takes it, or None for a missing one. Raises `_UnclearError`.
_Reader = Callable[[Any], Any]


class _UnclearError(Exception):
    def __init__(self, value: object, cause: str) -> None:
        super().__init__(cause)
        self.value = value


class RowModel:
    def __init__(self, hint: Hint, columns: Columns, options: ReadOptions) -> None:
        self.hint = hint
        self.columns = columns
        self.options = options
        self._readers = _readers_of(columns.fields, options, _MAX_NESTING)
        self._checks = [(key, *_shortcut(columns.fields[key], options)) for key in self._readers]
        self._factories = {
            key: field.make_default
            for key, field in columns.fields.items()
            if field.make_default is not None and not field.has_fixed_default
        }

    def restore(self, row: Json) -> Any:
        """Raises `RuleError`, or whatever the model's own code raises."""
        changed: Json = {}
        for key, is_usual, types in self._checks:
            cell = row.get(key)
            if not is_usual(cell) if type(cell) is str else type(cell) in types:
                try:
                    value = self._readers[key](cell)
                except _UnclearError as error:
                    value = error
                if value != cell:
                    changed[key] = value
        if not changed:
            return self._validated(row)
        own = changed.keys() & self.columns.checked_first
        if own:  # The model's own validator may know this spelling. It then has the last word.
            with suppress(Exception):
                instance = self._with({k: changed[k] for k in changed.keys() - own}, row)
                for key in own:
                    if not self._is_as_pydantic_reads(instance, key, row[key]):
                        del changed[key]
        return self._with(changed, row)

    def new_defaults(self, row: Json) -> Json:
        """What the row lacks and the model makes anew each time, such as an id or the time."""
        made = {key: make() for key, make in self._factories.items() if key not in row}
        return {
            k: v for k, v in made.items() if not isinstance(v, _CONTAINERS) and not is_record(v)
        }

    def as_key(self, key: str, cell: Any) -> Any:
        """The cell as a loop's key, which is the same for each spelling of one value."""
        if key not in self._readers or key in self.columns.checked_first:
            return cell
        try:
            return self._readers[key](cell)
        except _UnclearError:
            return None

    def _with(self, changed: Json, row: Json) -> Any:
        for key, value in changed.items():
            if isinstance(value, _UnclearError):
                if key in self.columns.hidden or len(shown := str(value.value)) > _MAX_SHOWN:
                    raise RuleError(f"{key} has a value that does not fit. {_ADVICE}")
                raise RuleError(f'{key} has "{shown}", which {value}')
        row = row | changed
        row = self.columns.for_model(
            {k: v for k, v in row.items() if changed.get(k, k) is not None}
        )
        for key in changed.keys() & self.columns.missing(row):
            raise RuleError(
                f"{key} has a word for a missing value, and {self.columns.model_name} requires a "
                "value. Fill it in, or give the field a default."
            )
        return self._validated(row)

    def _validated(self, row: Json) -> Any:
        try:
            return self.hint.restore(row, "row")
        except RuleError as error:
            for key in self.columns.missing(row.keys()):
                raise RuleError(
                    f"the cell for {key} is empty, and {self.columns.model_name} requires a value. "
                    "Fill it in, or give the field a default."
                ) from None
            raise RuleError(f"{error} Correct the row, or change the model.") from None

    def _is_as_pydantic_reads(self, instance: Any, key: str, cell: Any) -> bool:
        field = self.columns.fields[key]
        for cls in outer_classes(field.hint):
            with suppress(RuleError):
                if _plain_hint(cls).restore(cell, key) == getattr(instance, field.name):
                    return True
        return False


@functools.cache
def _plain_hint(cls: type) -> Hint:
    return Hint(cls, "the model of wf.read")


def restore_row(
    row: Json, model: RowModel | None, origin: str, problem: str | None, note: str = ""
) -> Any:
    """What the model makes of a row. Raises `ValueError`, which says where the row is."""
    if problem is None:
        try:
            return row if model is None else model.restore(row)
        except RuleError as error:
            problem = str(error)
        except Exception as error:
            raise ValueError(f"{origin}: its model raised {type(error).__name__}.") from error
    raise ValueError(f"{origin}: {problem}{note}")


def _shortcut(
    field: Field, options: ReadOptions
) -> tuple[Callable[[str], object], tuple[type, ...]]:
    """Most cells need no reader. This tells such text, and gives the other types that need one."""
    classes = set(outer_classes(field.hint)) - {type(None)}
    if all(map(_is_date, classes)):
        return (USUAL_DATE if options.date_format is None else _NONE).fullmatch, (int, float)
    takes_points = classes & {float, Decimal} and not (options.decimal or options.thousands)
    return (USUAL_NUMBER if takes_points else _DIGITS).fullmatch, (dict, list)


def _readers_of(fields: Mapping[str, Field], options: ReadOptions, room: int) -> dict[str, _Reader]:
    readers = {key: _reader_for(field.hint, options, room) for key, field in fields.items()}
    return {key: reader for key, reader in readers.items() if reader is not None}


def _reader_for(hint: Any, options: ReadOptions, room: int) -> _Reader | None:
    """None if a value of this hint goes to pydantic as it is."""
    classes = set(outer_classes(hint)) - {type(None)}
    if not classes or not room:
        return None
    if all(map(_is_date, classes)):
        return _of_cell(lambda cell: read_date(cell, options.date_format), (str, int, float))
    if classes <= {int, float, Decimal}:
        is_integer = classes == {int}
        return _of_cell(lambda cell: read_number(cell, options, is_integer=is_integer), (str,))
    if classes == {bool}:
        return _of_cell(str.strip, (str,))
    if len(classes) > 1:
        return None
    (cls,) = classes
    if fields_of(cls):
        own = checks_first(cls)
        fields = {key: f for f in fields_of(cls) for key in f.input_keys if f.name not in own}
        readers = _readers_of(fields, options, room - 1)
        return _of_members(readers.get) if readers else None
    if not issubclass(cls, list | set | frozenset | tuple | dict):
        return None
    inner = member_hint(hint, None)
    # Numbers inside JSON are not spelled by people, and a vector has thousands of them.
    if set(outer_classes(inner)) <= {int, float, Decimal, bool, type(None)}:
        return None
    reader = _reader_for(inner, options, room - 1)
    return reader and _of_members(lambda _: reader)


def _is_date(cls: type) -> bool:
    # Pydantic's own, such as AwareDatetime, are no subclasses.
    is_of_pydantic = cls.__module__ == "pydantic.types" and "Date" in cls.__name__
    return is_of_pydantic or issubclass(cls, datetime.date)


def _of_cell(read: _Reader, types: tuple[type, ...]) -> _Reader:
    def reader(cell: Any) -> Any:
        if type(cell) not in types:
            return cell
        if type(cell) is str and not cell[-1:].isdigit() and cell.strip().lower() in _MISSING:
            return None
        try:
            return read(cell)
        except RuleError as error:
            raise _UnclearError(cell, str(error)) from None

    return reader


def _of_members(reader_at: Callable[[Any], _Reader | None]) -> _Reader:
    def read(key: object, member: Any) -> Any:
        reader = reader_at(key)
        return member if reader is None else reader(member)

    def reader(value: Any) -> Any:
        if type(value) is dict:
            return {key: read(key, member) for key, member in value.items()}
        return [read(None, member) for member in value] if type(value) is list else value

    return reader
