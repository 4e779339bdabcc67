"""The folder that a loop writes into.

Its file `_wf_owner` says which loop of which run has it, and which parts that writes. It is written
before those parts. So after any crash it names all our files there, and no other is ever removed.

A folder that has `_SUCCESS` stays as it is until the new files are complete. They are written under
names that readers skip, and `_wf_owner` names their writer as the `next` one. Then they take the
place of the old files, in steps that can each be made again.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Final

import msgspec

from wf_core.data.files import (
    FAILURES,
    OWNER,
    SUCCESS,
    FileError,
    Format,
    draft_name,
    is_local,
    move,
    sync_folder,
    write_whole,
)
from wf_core.values import encode

# An object store moves a file by copying it, which takes a request or two.
_MOVES_AT_ONCE: Final = 16


class _Claim(msgspec.Struct, omit_defaults=True):
    """`sizes` has those of a finished folder's files. They show one that someone has changed."""

    owner: str
    parts: Annotated[int, msgspec.Meta(ge=0, le=10**7)]
    version: int
    sizes: dict[str, int] = {}
    next: _Claim | None = None

    @property
    def writer(self) -> _Claim:
        return self.next or self


def _next_name(name: str) -> str:
    return f"_{name}.next"


class OutputFolder:
    """`owner` names one loop of one run. Each method may be called again after it has failed."""

    def __init__(self, files: Any, path: str, kind: Format, owner: str) -> None:
        self._files = files
        self._path = path.rstrip("/")
        self._kind = kind
        self._owner = owner
        # The files in place that this loop may have written.
        self._own_names: set[str] = set()

    def is_taken(self) -> bool:
        """Whether another run has it."""
        claim = self._claim()
        return claim is not None and claim.writer.owner != self._owner

    def is_whole(self) -> bool:
        claim = self._claim()
        if claim is None or claim.next is not None:
            return False
        return self._names_for(claim.parts) <= self._sizes().keys()

    def reserve(self, parts: int) -> None:
        """Take it for a loop that writes only at its end. Until then it claims no new name."""
        claim = self._claim()
        self._require_room(claim, parts)
        is_own = claim is not None and claim.writer.owner == self._owner
        self.claim(claim.writer.parts if claim is not None and is_own else 0)

    def claim(self, parts: int, never_written: Collection[int] = ()) -> set[int]:
        """Get it ready for so many parts. Gives the numbers of those that this loop has there."""
        earlier, own = self._claim(), _Claim(self._owner, parts, version=1)
        self._require_room(earlier, parts, never_written)
        claim = own
        if earlier is not None:
            self._remove_next(earlier, kept=parts if earlier.writer.owner == self._owner else None)
            claim = msgspec.structs.replace(earlier, next=own)
        if claim.next is not None and SUCCESS not in self._sizes():
            claim = self._replace_files(claim)
        elif claim != earlier:
            self._write_claim(claim)
        names = self._sizes().keys()
        self._own_names = names & self._names_for(parts) if claim.owner == self._owner else set()
        named = enumerate(map(self._name_of, range(parts)))
        return {n for n, name in named if name in self._own_names or _next_name(name) in names}

    def write_part(self, number: int, chunks: Iterable[bytes]) -> None:
        self._write(self._name_of(number), chunks)

    def finish(self, failures: Iterable[bytes]) -> None:
        """Write the lines of the failed items, and then mark the folder as complete."""
        self._write(FAILURES, failures)
        claim = self._own_claim()
        if claim.next is not None:
            self._require_room(claim, claim.next.parts)
            claim = self._replace_files(claim)
        names = self._names_for(claim.parts) - {SUCCESS}
        claim.sizes = {name: size for name, size in sorted(self._sizes().items()) if name in names}
        self._write_claim(claim)
        write_whole(self._files, self._path, SUCCESS, [])

    def _write(self, name: str, chunks: Iterable[bytes]) -> None:
        if self._own_claim().next is not None:
            name = _next_name(name)
        elif name not in self._own_names:
            if self._files.exists(f"{self._path}/{name}"):
                raise _in_the_way(name)
            self._own_names.add(name)
        write_whole(self._files, self._path, name, chunks)

    def _require_room(
        self, claim: _Claim | None, parts: int, never_written: Collection[int] = ()
    ) -> None:
        """Refuse to write over, or to remove, a file that no loop has written as it is."""
        sizes, ours = self._sizes(), set[str]()
        if claim is not None:
            ours = self._names_for(claim.parts)
            if claim.owner == self._owner and not claim.sizes:
                ours -= set(map(self._name_of, never_written))
            for name, size in claim.sizes.items():
                if sizes.get(name, size) != size:
                    raise FileError(
                        f"its file {name} has been changed since a workflow wrote it. Move that "
                        "away, or choose another folder."
                    )
        if in_the_way := sizes.keys() & self._names_for(parts) - ours:
            raise _in_the_way(min(in_the_way))

    def _remove_next(self, claim: _Claim, kept: int | None) -> None:
        """Remove the files that wait to take their place, but for the first so many parts."""
        names = set() if claim.next is None else self._names_for(claim.next.parts)
        self._remove(map(_next_name, names if kept is None else names - self._names_for(kept)))

    def _replace_files(self, claim: _Claim) -> _Claim:
        """Let the next writer's files take the place of those that are there."""
        own = claim.writer
        wanted = self._names_for(own.parts)
        self._remove([SUCCESS])
        self._remove(self._names_for(claim.parts) - (wanted if claim.owner == own.owner else set()))
        names = self._sizes().keys()
        if waiting := [name for name in sorted(wanted) if _next_name(name) in names]:
            self._write_claim(msgspec.structs.replace(own, next=own))
            self._own_names.update(waiting)
            with ThreadPoolExecutor(_MOVES_AT_ONCE) as pool:
                list(pool.map(self._move_into_place, waiting))
            if is_local(self._files):
                sync_folder(Path(self._path))
        self._write_claim(own)
        return own

    def _move_into_place(self, name: str) -> None:
        with suppress(FileNotFoundError):  # Another shard has moved it.
            move(self._files, f"{self._path}/{_next_name(name)}", f"{self._path}/{name}")

    def _own_claim(self) -> _Claim:
        claim = self._claim()
        if claim is None or claim.writer.owner != self._owner:
            raise FileError(
                "another run has taken it, or it was emptied. Give each run a folder of its own."
            )
        return claim

    def _claim(self) -> _Claim | None:
        self._files.invalidate_cache()
        try:
            return msgspec.json.decode(self._files.cat_file(f"{self._path}/{OWNER}"), type=_Claim)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except msgspec.DecodeError:
            raise FileError(f"its file {OWNER} is damaged. Empty the folder.") from None

    def _write_claim(self, claim: _Claim) -> None:
        if claim != self._claim():
            write_whole(self._files, self._path, OWNER, [encode(claim)])

    def _sizes(self) -> dict[str, int]:
        """The size of each file that it has, by name."""
        self._files.invalidate_cache()
        if self._files.isfile(self._path):
            raise FileError("it is a file, and a loop writes a folder. Choose another name.")
        try:
            listed = self._files.ls(self._path, detail=True)
        except FileNotFoundError:
            return {}
        return {entry["name"].rpartition("/")[2]: entry["size"] for entry in listed}

    def _remove(self, names: Iterable[str]) -> None:
        """Remove these files, and what a crash has left of them."""
        unwanted = {each for name in names for each in (name, draft_name(name))}
        for name in sorted(unwanted and unwanted & self._sizes().keys()):
            with suppress(FileNotFoundError):
                self._files.rm_file(f"{self._path}/{name}")

    def _names_for(self, parts: int) -> set[str]:
        return {*map(self._name_of, range(parts)), FAILURES, SUCCESS}

    def _name_of(self, number: int) -> str:
        return f"part-{number:05}.{self._kind}"


def _in_the_way(name: str) -> FileError:
    return FileError(
        f"it has the file {name}, which no workflow wrote. Move that away, or name another folder."
    )
