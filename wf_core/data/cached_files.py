"""What its files mean for a cached call: those in its arguments, and those that it carries.

- A `Path` that names a file counts with the content that it has before the call, unless that file
  is the call's output: it did not exist, or the call is seen to write it without reading it first.
- A `File` counts with its name and its content. Its URL counts too if the handler reads that.

Only making the call shows these two. So they are kept as an entry of their own, its **use**, which
is looked up first. The usual call does neither, and has no such entry.

If a file changes while the call runs, and the call is not seen to touch it, nobody knows which
content the result is for. So that result is not kept.
"""

from __future__ import annotations

import functools
import logging
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Final

import msgspec
from msgspec import Raw, Struct

from wf_core.calls.call import Call, CallStep
from wf_core.calls.contents import watched
from wf_core.data.contents import look_at, stamp_of
from wf_core.errors import CallerError
from wf_core.machine.cache import CachedCall
from wf_core.machine.frames import Steps, perform
from wf_core.values import encode
from wf_core.values.files import FileValue, found_in

log = logging.getLogger(__name__)

_RUNS_PROGRAM: Final = ("subprocess.Popen", "os.system", "os.posix_spawn", "os.exec")
# By an audit event: what it does to the path in each of its first arguments.
_EFFECTS: Final = {
    "open": ("reads",),
    "os.rename": ("reads", "writes"),
    "os.remove": ("touches",),
    "os.truncate": ("touches",),
    "sqlite3.connect": ("reads",),
}
_EVENTS: Final = frozenset({*_RUNS_PROGRAM, *_EFFECTS})
# Each call looks at all the files that its handler carries.
MAX_CARRIED_FILES: Final = 100


class _Use(Struct, frozen=True):
    writes: frozenset[str] = frozenset()
    reads_urls: bool = False


def contents_of(call: Call, arguments: object) -> CachedFiles | None:
    assert call.asked is not None
    carried = call.asked.fingerprint.files
    if len(carried) > MAX_CARRIED_FILES:
        raise CallerError(
            f"the cached handler {call.asked.handler}() carries over {MAX_CARRIED_FILES} files. "
            "Pass the one that it needs as an argument."
        )
    given = arguments, carried
    paths, files = found_in(given, Path), found_in(given, FileValue)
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
        # By their real paths: whether it has first read or first written them.
        self._first_uses: dict[str, str] = {}
        self._touched: set[str | None] = set()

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
        self._stamps = {path: stamp_of(path) for path in (*self._paths, *self._unseen)}
        read = [path for path in self._paths if self._stamps[path] and path not in self._use.writes]
        if any(self._stamps.values()):
            _watch_writes()
        try:
            self._checksums = {url: look_at(url)[0] for url in (*read, *self._unseen)}
        except Exception:  # The handler then meets the same, and raises it.
            self._checksums = None

    def note_use(self, path: str | None, effect: str, *, may_change: bool) -> None:
        if path is not None and effect != "touches":
            self._first_uses.setdefault(path, effect)
        if may_change:
            self._touched.add(path)

    def asked_after_call(self) -> CachedCall | None:
        call, cache, before = self._call, self._call.context.cache, self._use
        assert cache is not None
        changed = {path for path, stamp in self._stamps.items() if stamp != stamp_of(path)}
        inputs = {path for path in self._paths if self._first_use(path) == "reads"}
        outputs = {p for p in changed if not self._stamps[p] or self._first_use(p) == "writes"}
        self._use = use = _Use(frozenset(before.writes - inputs | outputs), self.has_read_url)
        key = cache.key_of(call.key, self._asked_for_use())
        if use != _Use() or before != _Use() or key.bypasses:
            cache.keep(key, "ok", Raw(encode(use)), 0.0, call.context.now, None)
        if any(map(self._is_unexplained, changed - use.writes)):
            log.warning(
                "A file has changed while %s() ran, so that result is not cached. If the file is "
                "its output, pass the path as text.",
                self._base.handler,
            )
            return None
        # It has read what was once its output, so that file has no checksum yet.
        return None if before.writes & inputs else self._asked_with(use)

    def _first_use(self, path: str) -> str | None:
        return self._first_uses.get(os.path.realpath(path)) if self._stamps.get(path) else None

    def _is_unexplained(self, path: str) -> bool:
        if not self._touched.isdisjoint((None, os.path.realpath(path))):
            return False
        with suppress(OSError):
            return look_at(path)[0] != (self._checksums or {}).get(path)
        return True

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
    if event in _RUNS_PROGRAM:
        for contents in calls:
            contents.note_use(None, "touches", may_change=True)
        return
    effects, may_change = _EFFECTS[event], True
    if event == "open":
        may_change = bool(arguments[2] & (os.O_WRONLY | os.O_RDWR))
        effects = ("writes",) if arguments[2] & (os.O_WRONLY | os.O_TRUNC) else effects
    for given, effect in zip(arguments, effects, strict=False):
        for contents in calls if isinstance(given, str | bytes | os.PathLike) else ():
            contents.note_use(os.path.realpath(os.fsdecode(given)), effect, may_change=may_change)
