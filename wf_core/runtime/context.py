"""What a handler is told about its call, and how it reports what it has spent."""

from __future__ import annotations

import contextvars
import logging
import math
import threading
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from decimal import Decimal
from numbers import Number
from typing import TYPE_CHECKING, Any, Final, cast

from wf_core.bodies.host import Host
from wf_core.bodies.scope import at_line, callers_line, current
from wf_core.calls.batches import Batch
from wf_core.calls.call import Call
from wf_core.calls.dispatcher import Dispatcher
from wf_core.errors import CallerError
from wf_core.jobs.polls import News, Scope
from wf_core.journal.records import Charged
from wf_core.machine.context import StepContext
from wf_core.machine.limits import HandlerLimit, RunLimits, require_amount
from wf_core.machine.stops import Stop, StopReason
from wf_core.runtime.database_client import CacheClient, DatabaseClient
from wf_core.runtime.resources import Resources
from wf_core.services.replies import Bill, Price, bill_of, responses_in
from wf_core.values import copy_json

if TYPE_CHECKING:
    from wf_core.runtime.spans import Spans

log = logging.getLogger(__name__)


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
    warned: set[str] = field(default_factory=set)


class RuntimeContext:
    """Tells a handler about its call. It is `wf.context()`, and the `ctx` argument."""

    __slots__ = ("_call", "_charged", "_environment", "prior_outcome", "retry_count")

    def __init__(self, environment: Environment, call: Call) -> None:
        self._environment = environment
        self._call = call
        self._charged: tuple[object, ...] = ()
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

    def charge(
        self, amount: object = 0, *, tokens: int | None = None, price: Price | None = None
    ) -> None:
        """Report what this attempt has spent. It counts even if the attempt then fails.

        :param amount: A number, or a model's reply. A reply gives its tokens and their price.
        :param tokens: They also take the place of the estimate that its rate limit was given.
        :param price: For a reply: your own `genai_prices.types.ModelPrice`.
        """
        if tokens is not None:
            require_amount("tokens", tokens)
        if amount is None or isinstance(amount, Number | str):
            if price is not None:
                raise TypeError("charge() takes a price only with a reply. Leave it out.")
            spent = float(amount) if isinstance(amount, Decimal) else amount
            require_amount("The charge", spent)
            self._add(cast("float", spent), tokens)
            return
        if price is not None and not hasattr(price, "calc_price"):
            raise TypeError(
                f"price is {price!r:.80}. Give a "
                "genai_prices.types.ModelPrice(input_mtok=, output_mtok=)."
            )
        for reply in responses_in(amount):
            bill = bill_of(reply, price)
            bill = bill if tokens is None else replace(bill, tokens=tokens)
            charge_bill(self, bill, getattr(reply, "usage", None))
            tokens = None if tokens is None else 0

    def _add(self, cost: float, tokens: int | None, problem: str = "") -> None:
        """With a `problem`, the cost is not known."""
        environment, call = self._environment, self._call
        call.has_reported_tokens |= tokens is not None
        with environment.charging:
            call.charge(float(cost), math.ceil(tokens or 0), is_unpriced=bool(problem))
        if problem and environment.limits.max_cost is not None:
            # The call goes on and is recorded, as it is paid for.
            reason = f"{problem} Or run it without max_cost."
            environment.context.scheduler.stop(Stop(StopReason.STOP_RUN, reason))
        elif problem and problem not in environment.warned:
            environment.warned.add(problem)
            log.warning("The run's cost leaves some replies out: %s", problem)


def charge_bill(context: RuntimeContext, bill: Bill, usage: object) -> None:
    """`usage` is that object of the reply's, if it has one.

    It counts once, also if an agent's `Durability` and the handler around it both report it.
    """
    if usage is None or not any(each is usage for each in context._charged):
        context._charged += (usage,)
        context._add(float(bill.cost or 0), bill.tokens, bill.problem)


def has_max_cost(context: RuntimeContext) -> bool:
    return context._environment.limits.max_cost is not None


class _WithoutCall(RuntimeContext):
    """The context of a job's method, or of a handler outside a run, whose charges go nowhere."""

    __slots__ = ("_key", "_news", "_platform", "_resources")

    current_node_id = frame_id = ""

    def __init__(self, resources: Mapping[str, Any], platform: Any, news: News | None) -> None:
        self.prior_outcome, self.retry_count, self._charged = None, 0, ()
        self._resources, self._platform, self._news = resources, platform, news
        self._key = uuid.uuid4().hex if news is None else news.job.tag

    @property
    def platform(self) -> Any:
        return self._platform

    @property
    def resources(self) -> Mapping[str, Any]:
        return self._resources

    @property
    def foreach(self) -> dict[str, LoopContext]:
        return {}

    @property
    def idempotency_key(self) -> str:
        return self._key

    @property
    def idempotency_keys(self) -> list[str]:
        return [self._key]

    def _add(self, cost: float, tokens: int | None, problem: str = "") -> None:
        if (news := self._news) is not None:
            news.charges.append(
                Charged(float(cost), math.ceil(tokens or 0), news.job.handler, [], bool(problem))
            )
            news.problem = problem or news.problem


def scope_of_jobs(resources: Mapping[str, Any], platform: Any) -> Scope:
    """What gives each method of a job its `wf.context()`."""
    around = contextvars.copy_context()

    def variables_for(news: News) -> contextvars.Context:
        variables = around.copy()
        variables.run(current.set, _WithoutCall(resources, platform, news))
        return variables

    return variables_for


# The drivers of this process that are making calls.
running_drivers: Final[set[object]] = set()


def context() -> RuntimeContext:
    """The context of the call that this handler is making. Outside a run, it is an empty one."""
    scope = current.get()
    if isinstance(scope, RuntimeContext):
        return scope
    if scope is not None:
        cause = "Use it inside a handler, and not in a body."
    elif running_drivers:  # A charge that went nowhere would get past `max_cost`.
        cause = (
            "A run is under way, but this thread is no part of a call. If a handler has started "
            "the thread, call wf.context() inside the handler, and pass that on."
        )
    else:
        return _WithoutCall(Resources(), None, None)
    raise CallerError(at_line(callers_line(), f"wf.context() describes one call of a run. {cause}"))
