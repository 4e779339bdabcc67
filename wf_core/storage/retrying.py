"""Retries the operations of a store that is slow or down."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Final, TypeVar

from wf_core.errors import StoreError
from wf_core.errors.retrying import is_permanent, with_retries
from wf_core.storage.stores import RunStore

T = TypeVar("T")

DEFAULT_RETRY_SECONDS: Final = 120.0

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RetryingStore:
    """Tries each operation again for `retry_seconds` seconds. A `StoreError` is taken as final."""

    store: RunStore
    retry_seconds: float

    def __str__(self) -> str:
        return str(self.store)

    def read(self, name: str) -> bytes | None:
        return self._retry(lambda: self.store.read(name))

    def write(self, name: str, data: bytes) -> None:
        self._retry(lambda: self.store.write(name, data))

    def delete(self, name: str) -> None:
        self._retry(lambda: self.store.delete(name))

    def _retry(self, operation: Callable[[], T]) -> T:
        try:
            return with_retries(operation, self.retry_seconds, is_permanent, self._warn)
        except StoreError:
            raise
        except Exception as error:
            raise unavailable(self.store, _cause_of(error)) from error

    def _warn(self, error: Exception) -> None:
        log.warning("The store %s failed, and is tried again. %s", self.store, _cause_of(error))


def seconds_to_wait_for_answer(retry_seconds: float) -> float:
    """After this long, an operation that has neither ended nor failed is given up."""
    return retry_seconds * 1.5 + 1


def _cause_of(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


def unavailable(store: object, cause: str) -> StoreError:
    return StoreError(
        f"The store {store} is not available ({cause}). What it holds is kept: fix it, and "
        "resume the run."
    )
