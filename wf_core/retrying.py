"""Tries an operation on a store, a folder or a database again."""

from __future__ import annotations

import errno
import time
from collections.abc import Callable
from typing import Final, TypeVar

from wf_core.errors import StoreError

T = TypeVar("T")

DEFAULT_RETRY_SECONDS: Final = 120.0


def with_retries(
    operation: Callable[[], T],
    seconds: float,
    is_permanent: Callable[[Exception], bool],
    warn: Callable[[Exception], None],
) -> T:
    """Try an operation for so many seconds, with growing pauses. Then raise its last error."""
    deadline, pause = time.monotonic() + seconds, 0.02
    while True:
        try:
            return operation()
        except Exception as error:
            is_final = isinstance(error, StoreError) or is_permanent(error)
            if is_final or time.monotonic() + pause > deadline:
                raise
            if pause > 0.5:
                warn(error)
            time.sleep(pause)
            pause = min(pause * 2, 5.0)


def is_permanent(error: Exception) -> bool:
    """Whether the fault is one that no wait will end, such as a read-only file system."""
    paths = PermissionError | NotADirectoryError | FileExistsError | IsADirectoryError
    if isinstance(error, paths | UnicodeEncodeError):
        return True
    lasting = errno.EROFS, errno.ENAMETOOLONG, errno.ELOOP
    return isinstance(error, OSError) and error.errno in lasting
