"""Makes Python's garbage collector run less often while a run is driven.

With thousands of calls in flight, it would otherwise take a third of the time, and find nothing.
"""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Final

_THRESHOLDS: Final = (20_000, 5, 3)


@contextmanager
def fewer_collections() -> Iterator[None]:
    """A threshold that is high already, such as that of another run, stays as it is."""
    before = gc.get_threshold()
    is_low = 0 < before[0] < _THRESHOLDS[0]
    if is_low:
        gc.set_threshold(*_THRESHOLDS)
    try:
        yield
    finally:
        if is_low and gc.get_threshold()[0] == _THRESHOLDS[0]:
            gc.set_threshold(*before)
