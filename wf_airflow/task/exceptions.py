"""What Airflow's own exceptions mean when a handler raises them."""

from __future__ import annotations

from wf_airflow import internals
from wf_core.errors import WorkflowExecutionError


def interpret(error: BaseException) -> BaseException:
    """Gives the exception that the engine is to act on, or raises to end the try."""
    if isinstance(error, internals.DeadlockImminentError):
        raise WorkflowExecutionError(
            "A handler made a blocking call to Airflow (a hook, a Variable) on the event "
            "loop. Wrap that call in asyncio.to_thread(), or mark the handler threaded."
        ) from error
    return error
