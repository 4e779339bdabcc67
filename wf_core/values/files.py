"""A file as a value: its JSON form, and what it is known by. `bodies/file.py` adds the reading.

A file is **unseen** until a call has looked at it. It then has a checksum, and stands for that
content alone. One that was made from bytes is **kept** in the run's store, under its checksum.
"""

from __future__ import annotations

import copy
import hashlib
import mimetypes
import re
from collections import deque
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any, Final, Protocol, Self, TypeVar
from urllib.parse import unquote, urlsplit

from pydantic_core import core_schema

from wf_core.values import Json, decode, encode
from wf_core.values.annotations import fields_of, is_record
from wf_core.values.notes import SCALARS

T = TypeVar("T")

# The first key of a file's JSON form. Its value is the checksum, which is empty for an unseen file.
MARK: Final = "$file"
ENCODED_MARK: Final = b'{"$file":'
KEPT: Final = "run:"
MAX_KEPT_BYTES: Final = 100_000_000

_TEXT: Final = rb'"(?:[^"\\]|\\.)*"'
_FILE: Final = rb'\{"\$file":"%b"(?:,"\w+":(?:%b|\d+|null))*\}'
_SEEN: Final = re.compile(_FILE % (b'[^"]+', _TEXT))
_UNSEEN: Final = re.compile(_FILE % (b"", _TEXT))
_PASSWORD: Final = re.compile(r"://[^/:@]*:[^/]*@")
_OWN_TYPES: Final = {
    ".webp": "image/webp",
    ".m4a": "audio/mp4",
    ".flac": "audio/flac",
    ".ogg": "audio/ogg",
    ".opus": "audio/ogg",
    ".wav": "audio/wav",
    ".md": "text/markdown",
}
# Only Python's own table, so that each machine gives the same.
_TYPES: Final = mimetypes.MimeTypes().types_map[True] | _OWN_TYPES
_PROPERTIES: Final = {
    **dict.fromkeys((MARK, "media_type", "name", "url"), {"type": "string"}),  # noqa: RUF024
    "path": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "size": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
}


class Keeper(Protocol):
    """The files in a run's store."""

    def keep(self, checksum: str, data: bytes) -> None: ...

    def read(self, checksum: str) -> bytes | None: ...


keeper: Final[ContextVar[Keeper | None]] = ContextVar("wf_keeper", default=None)


def checksum_of(data: bytes) -> str:
    return f"sha256-{hashlib.sha256(data).hexdigest()}"


def media_type_of(name: str) -> str:
    return _TYPES.get(f".{name.rpartition('.')[2].lower()}", "application/octet-stream")


def require_no_password(url: str) -> None:
    if _PASSWORD.search(url):
        raise ValueError(
            "a file's URL is shown to people, so it cannot hold a password. Use a Connection."
        )


class FileValue:
    """It never changes. `_path` is where it is below the folder that `wf.files` has listed."""

    __slots__ = ("_checksum", "_data", "_media_type", "_name", "_path", "_size", "_url")

    def __init__(self, source: Any, /, name: str | None = None, media_type: str | None = None):
        self._checksum = ""
        self._path: str | None = None
        self._data: bytes | None = None
        self._size: int | None = None
        if isinstance(source, bytes | bytearray | memoryview):
            self._take_bytes(bytes(source), name)
        elif (
            isinstance(source, str) or hasattr(source, "__fspath__") or hasattr(source, "protocol")
        ):
            self._url = url = str(source)
            require_no_password(url)
            is_web = url.startswith(("http://", "https://"))
            name = name or (unquote(urlsplit(url).path) if is_web else url).rpartition("/")[2]
        else:
            raise TypeError(f"a file is made from a URL or bytes, not a {type(source).__name__}.")
        if not name:
            raise ValueError(f"{self._url!r} names no file. Give its whole path.")
        self._name, self._media_type = name, media_type or media_type_of(name)

    def _take_bytes(self, data: bytes, name: str | None) -> None:
        if not name:
            raise ValueError('a file of bytes needs a name. Write File(data, "page.png").')
        if len(data) > MAX_KEPT_BYTES:
            raise ValueError(
                f"{name} has over {MAX_KEPT_BYTES // 10**6} MB, which a run does not keep. Write "
                "it to your own store, and give its URL."
            )
        self._url, self._checksum = KEPT + name, checksum_of(data)
        self._data, self._size = data, len(data)

    def _as_json(self) -> Json:
        """What is written down must be there to be read, so this also keeps the bytes."""
        if self._data is not None and (store := keeper.get()) is not None:
            store.keep(self._checksum, self._data)
        return {
            MARK: self._checksum,
            "media_type": self._media_type,
            "name": self._name,
            "path": self._path,
            "size": self._size,
            "url": self._url,
        }

    def _with(self, checksum: str, size: int | None, path: str | None = None) -> Self:
        changed = copy.copy(self)
        changed._checksum, changed._size, changed._path = checksum, size, path
        return changed

    @classmethod
    def _validate(cls, given: Any) -> Self:
        if isinstance(given, cls):
            return given
        if isinstance(given, str) and given.startswith("{") and MARK in given:  # A CSV's cell.
            given = decode(given)
        if isinstance(given, str) or hasattr(given, "__fspath__"):
            return cls(given.strip() if isinstance(given, str) else given)
        if not isinstance(given, Mapping) or not isinstance(given.get("url"), str):
            raise ValueError("give a file's path or URL")
        texts = [given.get(key) or "" for key in (MARK, "name", "media_type", "path")]
        size = given.get("size")
        if not all(isinstance(text, str) for text in texts) or type(size) not in (int, type(None)):
            raise ValueError("it is not a file as a run has written it. Give its path or URL")
        checksum, name, media_type, path = map(str, texts)
        return cls(str(given["url"]), name, media_type)._with(checksum, size, path or None)

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: Any) -> core_schema.CoreSchema:
        as_json = core_schema.plain_serializer_function_ser_schema(lambda file: file._as_json())
        return core_schema.no_info_plain_validator_function(cls._validate, serialization=as_json)

    @classmethod
    def __get_pydantic_json_schema__(cls, _schema: Any, handler: Any) -> Json:
        whole = {"type": "object", "properties": copy.deepcopy(_PROPERTIES), "required": ["url"]}
        return whole if handler.mode == "serialization" else {"anyOf": [{"type": "string"}, whole]}

    def __deepcopy__(self, _memo: object) -> Self:
        return self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FileValue) and self._compared() == other._compared()

    def __hash__(self) -> int:
        return hash(self._compared())

    def _compared(self) -> tuple[str, ...]:
        return self._url, self._checksum, self._name, self._media_type

    def __repr__(self) -> str:
        return f"<File {self._name}>"


def by_content(encoded: bytes) -> bytes:
    """JSON, in which each file that has been seen stands for its name and its content alone."""
    if ENCODED_MARK not in encoded:
        return encoded
    return _SEEN.sub(lambda found: _content_of(found[0]), encoded)


def _content_of(encoded_file: bytes) -> bytes:
    file = decode(encoded_file)
    return encode({key: file.get(key) for key in (MARK, "media_type", "name")})


def at_places_of(arguments: bytes, result: bytes) -> bytes:
    """A result of an equal call, in which its files are where this call's arguments have them."""
    places = {_content_of(file): file for file in _SEEN.findall(arguments)}
    return _SEEN.sub(lambda found: places.get(_content_of(found[0]), found[0]), result)


def kept_in(encoded: bytes) -> set[str]:
    """The checksums of the kept files that this JSON names."""
    files = map(decode, _SEEN.findall(encoded)) if ENCODED_MARK in encoded else ()
    return {file[MARK] for file in files if str(file.get("url")).startswith(KEPT)}


def unseen_urls_in(encoded: bytes) -> list[str]:
    found = _UNSEEN.findall(encoded) if ENCODED_MARK in encoded else ()
    return sorted({str(decode(file).get("url")) for file in found})


def shown_files(value: Any) -> Iterator[Json]:
    """The files in JSON that people are shown. One that has lost a hidden part is left out."""
    if isinstance(value, dict) and MARK in value:
        if all(isinstance(value.get(key), str) for key in (MARK, "media_type", "name", "url")):
            yield value
    elif isinstance(value, dict | list):
        for member in value.values() if isinstance(value, dict) else value:
            yield from shown_files(member)


def found_in(value: Any, kind: type[T]) -> list[T]:
    """The objects of a class in a Python value. Each is given once."""
    found: list[T] = []
    pending, seen = deque([value]), set[int]()
    while pending:
        each = pending.popleft()
        if type(each) in SCALARS or id(each) in seen:
            continue
        seen.add(id(each))
        if isinstance(each, kind):
            found.append(each)
        elif isinstance(each, Mapping):
            pending += (*each.keys(), *each.values())
        elif isinstance(each, list | tuple | set | frozenset | deque):
            pending += each
        elif is_record(each):
            pending += (getattr(each, field.name, None) for field in fields_of(type(each)))
            pending += (getattr(each, "__pydantic_extra__", None) or {}).values()
    return found


def with_replaced(value: T, pairs: Mapping[int, object]) -> T:
    """A copy in which each object with one of these ids is replaced."""
    return copy.deepcopy(value, dict(pairs))
