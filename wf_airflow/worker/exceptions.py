"""What Airflow's own exceptions mean when a handler raises them."""

from __future__ import annotations

from collections.abc import Iterable

from airflow.sdk.exceptions import AirflowFailException

from wf_core import PermanentError, WorkflowExecutionError
from wf_core.platform import FailedItem


class AirflowExceptions:
    """Translates Airflow's exceptions for the engine, and remembers which mean "do not retry"."""

    def __init__(self) -> None:
        # Its subclasses are added as handlers raise them.
        self._final_types = {AirflowFailException.__name__}

    def interpret(self, error: BaseException) -> BaseException:
        """Gives the exception that the engine is to act on, or raises to end the try."""
        # It goes by its name, as Airflow 3.3.0 does not have it.
        if type(error).__name__ == "DeadlockImminentError":
            raise WorkflowExecutionError(
                "A handler made a blocking call to Airflow (a hook, a Variable) on the event "
                "loop. Wrap that call in asyncio.to_thread(), or mark the handler threaded."
            ) from error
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
