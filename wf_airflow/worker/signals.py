"""Keeps a task's work off the main thread, where Airflow's signals arrive.

SIGTERM calls `on_kill`, and `execution_timeout` raises, on the main thread. Either would corrupt an
SDK call or be swallowed by a coroutine there, so that thread only waits and passes the word on.
"""

from __future__ import annotations

import contextvars
import logging
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Final, TypeVar

from airflow.sdk.exceptions import AirflowException

from wf_core.platform import FencedError

log = logging.getLogger(__name__)

T = TypeVar("T")

# SIGKILL may come 5 s after SIGTERM. Calls in flight get half of that, and saving the rest.
DRAIN_SECONDS: Final = 2.5
GRACE_SECONDS: Final = 4.5
POLL_SECONDS: Final = 0.05
# The supervisor learns that the try is over at its next heartbeat, and then ends this process.
AWAIT_KILL_SECONDS: Final = 60.0


class StopSignal:
    """Tells the task's thread to stop.

    A plain flag, as a signal handler may take no lock.
    """

    since: float | None = None
    # Whether Airflow has ended this try already, by a Clear or by marking the task.
    is_try_over = False
    has_sigterm = False

    def set(self) -> None:
        self.since = self.since or time.monotonic()

    def older_than(self, seconds: float) -> bool:
        return self.since is not None and time.monotonic() >= self.since + seconds


def off_main_thread(work: Callable[[], T], stop: StopSignal) -> T:
    """Run `work` on another thread, and wait for it.

    Gives what `work` does. After a stop it raises, as returning would count as success.
    """
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(work())
        except BaseException as error:
            result.set_exception(error)

    def wait_for_work() -> None:
        while not result.done() and not stop.older_than(GRACE_SECONDS):
            wait([result], POLL_SECONDS)

    context = contextvars.copy_context()
    threading.Thread(target=context.run, args=[run], name="wf-task", daemon=True).start()
    try:
        wait_for_work()
    except BaseException:
        stop.set()
        wait_for_work()
        raise
    if stop.is_try_over or (result.done() and isinstance(result.exception(), FencedError)):
        log.info("Airflow has ended this try, so no more calls start. It will end this process.")
        _await_kill(stop)
    if stop.since is not None:
        raise AirflowException("The task was told to stop. Its next try resumes what it has saved.")
    return result.result()


def _await_kill(stop: StopSignal) -> None:
    """Report nothing, as a failure would make Airflow hold the next try for `retry_delay`.

    SIGTERM shows that the supervisor knows. Its SIGKILL may be a minute away, and after a Clear the
    next try starts only then. So this process does not wait for that.
    """
    deadline = time.monotonic() + AWAIT_KILL_SECONDS
    while time.monotonic() < deadline:
        if stop.has_sigterm:
            # The supervisor looks for our exit only as our pipes close, which can be a moment too
            # early. This child holds two of them open for a little longer, so it looks again.
            subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(0.5)"])
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)
        time.sleep(POLL_SECONDS)
