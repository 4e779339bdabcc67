"""Makes Python's garbage collector run less often while very many calls are in flight.

It would otherwise take a third of the time, going through their objects again and again. With few
calls it stays as it is, since a handler's garbage would pile up for no gain.
"""

from __future__ import annotations

import gc
from typing import Final

MANY_CALLS: Final = 500
_THRESHOLDS: Final = (10_000, 5, 3)


class Collector:
    def __init__(self) -> None:
        self._before: tuple[int, int, int] | None = None

    def slow_down(self) -> None:
        """A threshold that is high already, such as that of another run, stays as it is."""
        if 0 < gc.get_threshold()[0] < _THRESHOLDS[0]:
            self._before = gc.get_threshold()
            gc.set_threshold(*_THRESHOLDS)

    def restore(self) -> None:
        if self._before is not None:
            gc.set_threshold(*self._before)
            self._before = None
