"""What a handler is told about its call."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import TYPE_CHECKING, Any

from wf_core.bodies.host import Host
from wf_core.bodies.scope import at_line, callers_line, current
from wf_core.calls.call import Batch, Call
from wf_core.calls.dispatcher import Dispatcher
from wf_core.errors import CallerError
from wf_core.machine.context import StepContext
from wf_core.machine.limits import HandlerLimit, RunLimits, require_amount
from wf_core.machine.stops import Stop, StopReason
from wf_core.runtime.database_client import CacheClient, DatabaseClient
from wf_core.values import copy_json

if TYPE_CHECKING:
    from wf_core.runtime.spans import Spans


@dataclass(frozen=True, slots=True)
class LoopContext:
    """The item of one loop around a call."""

    index: int
    item: Any


@dataclass(frozen=True)
class Environment:
    """What all the calls of one session share. `SessionOptions` describes the fields."""

    context: StepContext
    dispatcher: Dispatcher
    handler_limits: Mapping[str, HandlerLimit] | None
    limits: RunLimits
    platform: Any
    resources: Mapping[str, Any]
    mask: Callable[[str], str]
    interpret: Callable[[BaseException], BaseException] | None
    bodies: Host | None
    clock: Callable[[], float]
    database: DatabaseClient | None = None
    cache: CacheClient | None = None
    spans: Spans | None = None
    charging: threading.Lock = field(default_factory=threading.Lock)


class RuntimeContext:
    """Tells a handler about its call. It is `wf.context()`, and the `ctx` argument."""

    __slots__ = ("_call", "_environment", "prior_outcome", "retry_count")

    def __init__(self, environment: Environment, call: Call) -> None:
        self._environment = environment
        self._call = call
        self.prior_outcome = call.frame.prior_outcome
        self.retry_count = call.retries_used

    @property
    def current_node_id(self) -> str:
        return self._call.step.id

    @property
    def frame_id(self) -> str:
        return self._call.frame.id

    @property
    def platform(self) -> Any:
        return self._environment.platform

    @property
    def resources(self) -> Mapping[str, Any]:
        return self._environment.resources

    @property
    def foreach(self) -> dict[str, LoopContext]:
        """The items that this call belongs to, by the id of their loop. A batch has none."""
        loops, item = {}, None if isinstance(self._call, Batch) else self._call.frame.item
        while item is not None:
            loops[item.loop_id] = LoopContext(item.index, copy_json(item.value))
            item = item.outer
        return loops

    @property
    def idempotency_key(self) -> str:
        """The same for every attempt and resume of this call, and different for any other."""
        return self._call.idempotency_key()

    @property
    def idempotency_keys(self) -> list[str]:
        """In a batch, a key for each element. It stays the same in whichever batch that is sent."""
        return [call.idempotency_key() for call in self._call.members()]

    def charge(self, amount: float | Decimal = 0, *, tokens: int | None = None) -> None:
        """Report what this attempt has spent. It counts even if the attempt then fails.

        `tokens` also takes the place of the estimate that its rate limit was given.
        """
        spent = float(amount) if isinstance(amount, Decimal) else amount
        require_amount("The charge", spent)
        if tokens is not None:
            require_amount("tokens", tokens)
            self._call.has_reported_tokens = True
        with self._environment.charging:
            self._call.charge(float(spent), math.ceil(tokens or 0))


def context() -> RuntimeContext:
    """The context of the call that this handler is making."""
    scope = current.get()
    if isinstance(scope, RuntimeContext):
        return scope
    cause = (
        "wf.context() describes one call of a run. Use it inside a handler that a run has called."
    )
    raise CallerError(at_line(callers_line(), cause))


def has_max_cost(context: RuntimeContext) -> bool:
    return context._environment.limits.max_cost is not None


def stop_after_call(context: RuntimeContext, reason: str) -> None:
    """Fail the run as `StopRun` does, but let this call return, so that its result is kept."""
    context._environment.context.scheduler.stop(Stop(StopReason.STOP_RUN, reason))
