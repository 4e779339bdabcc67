"""The folder that a loop writes into.

Its file `_wf_owner` says which loop of which run has it, and which parts that writes. It is written
before those parts. So after any crash it names all our files there, and no other is ever removed.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from typing import Annotated, Any

import msgspec

from wf_core.data.files import (
    FAILURES,
    OWNER,
    SUCCESS,
    FileError,
    Format,
    draft_name,
    write_whole,
)
from wf_core.values import encode


class _Claim(msgspec.Struct):
    owner: str
    parts: Annotated[int, msgspec.Meta(ge=0, le=10**7)]
    version: int = 1


class OutputFolder:
    """`owner` names one loop of one run. Each method may be called again after it has failed."""

    def __init__(self, files: Any, path: str, kind: Format, owner: str) -> None:
        self._files = files
        self._path = path.rstrip("/")
        self._kind = kind
        self._owner = owner

    def is_taken(self) -> bool:
        """Whether another run has it."""
        claim = self._claim()
        return claim is not None and claim.owner != self._owner

    def is_whole(self) -> bool:
        claim = self._claim()
        return claim is not None and self._names_for(claim.parts) <= self._names()

    def claim(self, parts: int) -> set[int]:
        """Get it ready for so many parts. Gives the numbers of those that this loop has there."""
        names, earlier = self._names(), self._claim()
        ours = set() if earlier is None else self._names_for(earlier.parts)
        wanted = self._names_for(parts)
        in_the_way = names & wanted - ours
        if in_the_way:
            raise FileError(
                f"it has the file {min(in_the_way)}, which no workflow wrote. Move that away, or "
                "choose another folder."
            )
        kept = wanted if earlier is not None and earlier.owner == self._owner else set()
        self._remove(names & {SUCCESS})
        self._remove(names & ours - kept - {SUCCESS})
        self._remove(names & set(map(draft_name, ours - kept)))
        claim = _Claim(self._owner, parts)
        if claim != earlier:
            write_whole(self._files, self._path, OWNER, [encode(claim)])
        return {number for number in range(parts) if kept and self._name_of(number) in names}

    def write_part(self, number: int, data: bytes) -> None:
        self._require_claim()
        write_whole(self._files, self._path, self._name_of(number), [data])

    def finish(self, failures: Iterable[bytes]) -> None:
        """Write the lines of the failed items, and then mark the folder as complete."""
        self._require_claim()
        write_whole(self._files, self._path, FAILURES, failures)
        write_whole(self._files, self._path, SUCCESS, [])

    def _require_claim(self) -> None:
        claim = self._claim()
        if claim is None or claim.owner != self._owner:
            raise FileError(
                "another run has taken it, or it was emptied. Give each run a folder of its own."
            )

    def _claim(self) -> _Claim | None:
        self._files.invalidate_cache()
        try:
            return msgspec.json.decode(self._files.cat_file(f"{self._path}/{OWNER}"), type=_Claim)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except msgspec.DecodeError:
            raise FileError(f"its file {OWNER} is damaged. Empty the folder.") from None

    def _names(self) -> set[str]:
        self._files.invalidate_cache()
        if self._files.isfile(self._path):
            raise FileError("it is a file, and a loop writes a folder. Choose another name.")
        try:
            listed = self._files.ls(self._path, detail=False)
        except FileNotFoundError:
            return set()
        return {path.rpartition("/")[2] for path in listed}

    def _remove(self, names: set[str]) -> None:
        for name in sorted(names):
            with suppress(FileNotFoundError):
                self._files.rm_file(f"{self._path}/{name}")

    def _names_for(self, parts: int) -> set[str]:
        return {*map(self._name_of, range(parts)), FAILURES, SUCCESS}

    def _name_of(self, number: int) -> str:
        return f"part-{number:05}.{self._kind}"
