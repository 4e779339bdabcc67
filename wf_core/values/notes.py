"""Notes: what a JSON value must carry with it to become the same Python value again.

Most values need none, because validating their JSON form gives them back. A time does not, as its
ISO text has no zone. Nor does a model whose validator changes a value. Such a value's JSON form is
an instance of a subclass of `str`, `dict` and so on, with a `note`. It moves through the state as
any other value, and is encoded as plain JSON. Only the journal and a `@node` see the note.
"""

from __future__ import annotations

from typing import Any, ClassVar, Final

Note = dict[str, Any]
# Each note in a value, with the keys and indices that lead to it. Outer values come first.
Notes = list[tuple[list[str | int], Note]]


# On the output of a handler with no return hint, whose result was not an object.
WRAPPED: Final[Note] = {"is": "wrapped"}


class Noted:
    """The base of JSON values that carry a note."""

    # Until a first note is made in this process, no value needs to be searched for one.
    any_exists: ClassVar[bool] = False
    note: Note


class NotedText(Noted, str):
    pass


class NotedInteger(Noted, int):
    pass


class NotedFloat(Noted, float):
    pass


class NotedList(Noted, list[Any]):
    pass


class NotedObject(Noted, dict[str, Any]):
    pass


PLAIN_TYPE_OF: Final[dict[type, type]] = {
    NotedText: str,
    NotedInteger: int,
    NotedFloat: float,
    NotedList: list,
    NotedObject: dict,
}
SCALARS: Final = frozenset({str, int, float, bool, type(None)})
_NOTED_TYPE_OF: Final = {plain: kind for kind, plain in PLAIN_TYPE_OF.items()}


def json_type(value: object) -> type:
    return PLAIN_TYPE_OF.get(type(value), type(value))


def noted(value: Any, note: Note) -> Any:
    """The JSON value with this note. Null and the booleans can carry none."""
    kind = _NOTED_TYPE_OF.get(json_type(value))
    if kind is None:
        return value
    Noted.any_exists = True
    made = kind(value)
    made.note = note
    return made


def without_note(value: Any) -> Any:
    """The value without its own note. Its members keep theirs."""
    return json_type(value)(value) if isinstance(value, Noted) else value


def unwrapped(output: dict[str, Any]) -> Any:
    """What the handler returned, if that was wrapped in an object, and otherwise its output."""
    return output.get("value") if isinstance(output, Noted) and output.note == WRAPPED else output


def distinguishing(notes: Notes) -> list[Any]:
    """What makes two arguments differ although their JSON is equal: a zone, or a secret's value."""
    found = [(path, note) for path, note in notes if "zone" in note or note["is"] == "secret"]
    return sorted(
        [list(map(str, path)), note.get("zone") or note.get("data")] for path, note in found
    )


def notes_in(value: Any) -> Notes:
    found: Notes = []
    if Noted.any_exists and type(value) not in SCALARS:
        _collect(value, [], found)
    return found


def _collect(value: Any, path: list[str | int], found: Notes) -> None:
    if isinstance(value, Noted):
        found.append((path, value.note))
    if not isinstance(value, dict | list):
        return
    if SCALARS.issuperset(map(type, value.values() if isinstance(value, dict) else value)):
        return
    for key, member in value.items() if isinstance(value, dict) else enumerate(value):
        if type(member) not in SCALARS:
            _collect(member, [*path, key], found)


def with_notes(value: Any, notes: Notes) -> Any:
    """Put notes back into a value that was just decoded. It is changed in place."""
    root = [value]
    for path, note in notes:
        holder: Any = root
        *outer, last = 0, *path
        for key in outer:
            holder = holder[key]
        holder[last] = noted(holder[last], note)
    return root[0]
