"""What Airflow's own exceptions mean when a handler raises them."""

from __future__ import annotations

from airflow.sdk.exceptions import AirflowFailException

from wf_core.errors import PermanentError, WorkflowExecutionError
from wf_core.machine.machine import Machine


class AirflowExceptions:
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

    def are_all_final(self, machine: Machine) -> bool:
        return all(failure.error_type in self._final_types for failure in machine.tally.failures)

    def forbid_retry(self, machine: Machine) -> bool:
        """Whether an `AirflowFailException` is among what has failed the run."""
        unhandled = (failure for failure in machine.tally.failures if not failure.handled)
        return any(failure.error_type in self._final_types for failure in unhandled)
