"""Keeps an SQLite file to one machine at a time.

In WAL mode, the processes that use a file coordinate through shared memory. Two machines that
reach the file over a network share no memory, so they would damage it. The database cannot tell us
of the other machine, as opening it is already the harm. File locks cannot either, as some network
file systems keep them on each machine. So we use small files beside the database:

1. Before a process opens the database, it makes a mark: a file whose name says which machine it
   is on. It rewrites the mark every second, and removes it when it is done.
2. Then it looks for the marks of other machines. As each makes its mark before it looks, two that
   start together cannot both miss the other.
3. It watches such a mark. If the mark changes, the other machine is at work, and this one is
   refused. If it stays the same for ten seconds, its process is dead, and the mark is removed.

A machine is one running kernel, as that is what shares memory. So all its containers count as the
same machine, whatever their host names are.
"""

from __future__ import annotations

import hashlib
import socket
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Final

from wf_core.errors import DatabaseError

_BOOT_ID: Final = Path("/proc/sys/kernel/random/boot_id")
_RENEW_SECONDS: Final = 1.0
_WATCH_SECONDS: Final = 10.0
# A mark this old is removed without watching. It is long, as two machines' clocks may differ.
_ABANDONED_SECONDS: Final = 3600.0


class MachineMark:
    """Says that this machine uses an SQLite file. Any thread may call its methods.

    :param setting: Where the user names the database, for the error.
    """

    def __init__(self, database: Path, setting: str) -> None:
        self._database, self._setting = database, setting
        real = database.resolve()
        self._prefix = f"{real.name}-machine-"
        self._own_prefix = f"{self._prefix}{_this_machine()}-"
        self._file = real.with_name(self._own_prefix + uuid.uuid4().hex[:12])
        self._lock = threading.Lock()
        # It ends the thread that renews the mark. Unlike an event, it is safe in a finalizer.
        self._stop = SimpleQueue[None]()
        self._renewed_at = 0.0
        self._has_looked = False

    def require_alone(self) -> None:
        """Call this before each use of the file. Raises `DatabaseError` if another machine has it.

        It looks the first time, and again if this process has stalled for so long that another
        machine may have taken it for dead.
        """
        with self._lock:
            try:
                while not self._has_looked or self._has_lapsed():
                    self._start_renewing()
                    self._has_looked = True
                    self._watch(self._marks_of_other_machines())
            except BaseException:
                self.release()
                raise

    def release(self) -> None:
        """Call this once the file is closed."""
        self._stop.put(None)
        self._has_looked = False
        _remove(self._file)

    def _has_lapsed(self) -> bool:
        # The monotonic clock would stand still while the machine sleeps.
        return time.time() - self._renewed_at > _WATCH_SECONDS / 2

    def _start_renewing(self) -> None:
        self._stop.put(None)  # That ends the thread of an earlier look.
        self._file.parent.mkdir(parents=True, exist_ok=True)
        self._file.touch()
        self._renew()
        self._stop = SimpleQueue()
        threading.Thread(
            target=self._keep_renewing, args=[self._stop], name="wf-mark", daemon=True
        ).start()

    def _keep_renewing(self, stop: SimpleQueue[None]) -> None:
        while True:
            with suppress(Empty):
                return stop.get(timeout=_RENEW_SECONDS)
            try:
                self._renew()
            except OSError:  # Another machine may have removed it. The next use makes it again.
                self._has_looked = False

    def _renew(self) -> None:
        """It writes in place, so it needs no room on the disk, and makes no removed mark again."""
        with self._file.open("r+b") as file:
            file.write(f"{uuid.uuid4().hex} {socket.gethostname()}".encode())
        if self._has_lapsed():
            self._has_looked = False
        self._renewed_at = time.time()

    def _marks_of_other_machines(self) -> dict[Path, bytes]:
        """What each one says. On the way, it removes the abandoned marks of any machine."""
        marks, now = {}, self._file.stat().st_mtime
        for file in self._file.parent.iterdir():
            if file.name.startswith(self._prefix):
                with suppress(FileNotFoundError):
                    if now - file.stat().st_mtime > _ABANDONED_SECONDS:
                        _remove(file)
                    elif not file.name.startswith(self._own_prefix):
                        marks[file] = file.read_bytes()
        return marks

    def _watch(self, marks: dict[Path, bytes]) -> None:
        deadline, is_last_look = time.monotonic() + _WATCH_SECONDS, False
        while marks and not is_last_look:
            time.sleep(_RENEW_SECONDS / 5)
            is_last_look = time.monotonic() > deadline
            for file, before in list(marks.items()):
                try:
                    now = file.read_bytes()  # Opening it makes NFS ask the server again.
                except FileNotFoundError:
                    del marks[file]
                    continue
                if now != before:
                    raise self._refusal(now.decode(errors="replace").partition(" ")[2])
        for file in marks:
            _remove(file)

    def _refusal(self, host: str) -> DatabaseError:
        return DatabaseError(
            f"The database {self._database}, for the cache and the rate limits, is in use on "
            f'another machine, whose host name is "{host}". Two machines at once would damage an '
            f"SQLite file. Set {self._setting} to a PostgreSQL database, or to a file on each "
            "machine's own disk. No result is lost: then try again."
        )


def _this_machine() -> str:
    try:
        name = _BOOT_ID.read_text()
    except OSError:  # It is not Linux, so there are no containers that share this kernel.
        name = socket.gethostname()
    return hashlib.sha256(name.encode()).hexdigest()[:16]


def _remove(mark: Path) -> None:
    with suppress(OSError):  # It may be gone already, or belong to another user.
        mark.unlink()
