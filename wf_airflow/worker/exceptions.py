"""What Airflow's own exceptions mean when a handler raises them."""

from __future__ import annotations

from collections.abc import Iterable

from airflow.sdk.exceptions import AirflowFailException

from wf_core import PermanentError
from wf_core.platform import FailedItem


class AirflowExceptions:
    """Translates Airflow's exceptions for the engine, and remembers which mean "do not retry"."""

    def __init__(self) -> None:
        # Its subclasses are added as handlers raise them.
        self._final_types = {AirflowFailException.__name__}

    def interpret(self, error: BaseException) -> BaseException:
        """Gives the exception that the engine is to act on."""
        if isinstance(error, AirflowFailException):
            self._final_types.add(type(error).__name__)
            return PermanentError()
        return error

    def are_all_final(self, failures: Iterable[FailedItem]) -> bool:
        """Whether each of these failures was an `AirflowFailException`."""
        return all(failure.error_type in self._final_types for failure in failures)

    def forbid_retry(self, failures: Iterable[FailedItem]) -> bool:
        """Whether an `AirflowFailException` is among what has failed the run."""
        unhandled = (failure for failure in failures if not failure.handled)
        return any(failure.error_type in self._final_types for failure in unhandled)
