"""What the files in its arguments mean for a cached call.

- A `Path` that names a file counts with its content, unless the call writes that file.
- A `File` counts with its name and its content. Its URL counts too if the handler reads that.

Only making the call shows these two. So they are kept as an entry of their own, its **use**, which
is looked up first. The usual call does neither, and has no such entry.

A call writes a file if that did not exist, or if the call is seen to open it for writing. Any other
change may be somebody else's, so the result is not kept. If the next call changes the file too, it
has written it in a way that Python does not report.
"""

from __future__ import annotations

import functools
import logging
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, Final

import msgspec
from msgspec import Raw, Struct

from wf_core.calls.call import Call, CallStep
from wf_core.calls.contents import watched
from wf_core.data.contents import look_at, stamp_of
from wf_core.machine.cache import CachedCall
from wf_core.machine.frames import Steps, perform
from wf_core.values import encode
from wf_core.values.files import FileValue, found_in

log = logging.getLogger(__name__)

_RUNS_PROGRAM: Final = ("subprocess.Popen", "os.system", "os.posix_spawn", "os.exec")
# By an audit event: which of its arguments is the path.
_WRITES: Final = {"open": 0, "os.rename": 1, "os.remove": 0, "os.truncate": 0, "sqlite3.connect": 0}
_EVENTS: Final = frozenset({*_RUNS_PROGRAM, *_WRITES})


class _Use(Struct, frozen=True):
    writes: frozenset[str] = frozenset()
    may_write: frozenset[str] = frozenset()
    reads_urls: bool = False


def contents_of(call: Call, arguments: object) -> CachedFiles | None:
    paths, files = found_in(arguments, Path), found_in(arguments, FileValue)
    return CachedFiles(call, paths, files) if paths or files else None


class _Looking(Call):
    """Has the driver do blocking work for a call. It is not recorded."""

    def __init__(self, call: Call, work: Callable[[], None]) -> None:
        own = call.step
        step = CallStep(
            id=own.id, type=own.type, label=own.label, subgraph=own.subgraph, handler_name="",
            signature=b"", is_threaded=True, retries=0, timeout=None, limit=None,
            hidden_in_payload=(), hidden_in_output=(),
        )  # fmt: skip
        super().__init__(call.frame, call.context, step, call.key, is_paid=True)
        self._work = work

    def invoke(self, context: Any) -> None:
        self._work()

    def result_of(self, returned: Any) -> tuple[str, Any]:
        return "done", None


class CachedFiles:
    def __init__(self, call: Call, paths: list[Path], files: list[FileValue]) -> None:
        assert call.asked is not None
        self.has_read_url = False
        self._call, self._base = call, call.asked
        self._paths = sorted({str(path) for path in paths})
        self._urls = [file._url for file in files]
        # A document's call makes no look, so it may have these.
        self._unseen = sorted({file._url for file in files if not file._checksum})
        self._stamps: dict[str, tuple[int, ...] | None] = {}
        self._checksums: dict[str, str] | None = None
        self._use = _Use()
        self._written: set[str | None] = set()

    def find_asked(self) -> Steps[CachedCall | None]:
        call, cache = self._call, self._call.context.cache
        assert cache is not None
        key = cache.key_of(call.key, self._asked_for_use())
        lookup = yield from cache.look_up(call.frame, key, call.context.now)
        call.edit = lookup.edit
        if lookup.entry is not None:
            self._use = msgspec.json.decode(lookup.entry.value, type=_Use)
        if self._paths or self._unseen:
            yield from perform(_Looking(call, self._look))
        else:
            self._checksums = {}
        return self._asked_with(self._use)

    def _look(self) -> None:
        self._stamps = {path: stamp_of(path) for path in self._paths}
        read = [path for path in self._paths if self._stamps[path] and path not in self._use.writes]
        if read:
            _watch_writes()
        try:
            self._checksums = {url: look_at(url)[0] for url in (*read, *self._unseen)}
        except Exception:  # The handler then meets the same, and raises it.
            self._checksums = None

    def note_write(self, path: str | None) -> None:
        self._written.add(path)

    def asked_after_call(self) -> CachedCall | None:
        call, cache, before = self._call, self._call.context.cache, self._use
        assert cache is not None
        changed = {path for path, stamp in self._stamps.items() if stamp != stamp_of(path)}
        writes = before.writes | {path for path in changed if self._has_written(path)}
        use = _Use(writes, frozenset(changed - writes), self.has_read_url)
        key = cache.key_of(call.key, self._asked_for_use())
        if use != _Use() or before != _Use() or key.bypasses:
            cache.keep(key, "ok", Raw(encode(use)), 0.0, call.context.now, None)
        if use.may_write:
            message = "A file has changed while %s() ran, so that result is not cached."
            log.warning(message, self._base.handler)
        self._use = use
        return None if use.may_write else self._asked_with(use)

    def _has_written(self, path: str) -> bool:
        is_seen = not self._written.isdisjoint((None, os.path.realpath(path)))
        return is_seen or self._stamps[path] is None or path in self._use.may_write

    def all_asked(self) -> list[CachedCall]:
        if self._checksums is None:  # Its result was replayed.
            self._look()
        return list(filter(None, (self._asked_for_use(), self._asked_with(self._use))))

    def _asked_for_use(self) -> CachedCall:
        base = self._base
        return replace(base, identity=base.identity + b" use", in_schema_1=lambda: (b"", b""))

    def _asked_with(self, use: _Use) -> CachedCall | None:
        if self._checksums is None:
            return None
        base, read = self._base, [path for path in self._paths if path not in use.writes]
        contents = [[url, self._checksums.get(url)] for url in (*read, *self._unseen)]
        if not contents and not use.writes and not use.reads_urls:
            return base
        added = encode([contents, self._urls if use.reads_urls else []])
        changed_at = max((stamp[-1] / 1e9 for stamp in self._stamps.values() if stamp), default=0)
        return replace(base, identity=base.identity + added, files_changed_at=changed_at)


@functools.cache
def _watch_writes() -> None:
    """Python cannot take such a hook away, so it is added only when it is needed."""
    sys.addaudithook(_note_event)


def _note_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _EVENTS or not (calls := watched.get()):
        return
    path = None
    if event in _WRITES:
        given = arguments[_WRITES[event]]
        only_reads = event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if only_reads or not isinstance(given, str | bytes | os.PathLike):
            return
        path = os.path.realpath(os.fsdecode(given))
    for contents in calls:
        contents.note_write(path)
