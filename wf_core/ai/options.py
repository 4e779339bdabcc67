"""The options of `Durability`, checked as `@node` checks its own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta

from genai_prices.types import ModelPrice

from wf_core.authoring.jobs import checked_seconds
from wf_core.authoring.nodes import naming_handler, node
from wf_core.errors import InvalidWorkflowError
from wf_core.handlers.marks import handler_of
from wf_core.handlers.policies import CachePolicy, RateLimit


@dataclass(frozen=True)
class CallOptions:
    retries: int = 0
    timeout: float | None = None
    limit: RateLimit | None = None
    cache: CachePolicy | None = None
    version: bytes = b""


@dataclass(frozen=True)
class AgentOptions:
    requests: CallOptions
    prices: Mapping[str, ModelPrice]
    assignees: tuple[str, ...]
    deadline: float | None


def checked_options(
    retry: int,
    timeout_seconds: float | timedelta | None,
    limit: RateLimit | None,
    cache: timedelta | float | None,
    prices: Mapping[str, ModelPrice] | None,
    assignees: Sequence[str],
    deadline: float | timedelta | None,
) -> AgentOptions:
    if isinstance(assignees, str):
        raise InvalidWorkflowError(f'assignees is a list. Write ["{assignees}"].')
    for name, price in (prices or {}).items():
        if not isinstance(price, ModelPrice):
            raise InvalidWorkflowError(
                f'The price of "{name}" is {price!r:.80}. Give a '
                "genai_prices.types.ModelPrice(input_mtok=, output_mtok=)."
            )
    mark = node(
        name="Durability", retry=retry, timeout_seconds=timeout_seconds, limit=limit, cache=cache
    )
    callee = handler_of(mark(_request)).callee
    assert callee is not None
    policy = callee.cache and CachePolicy(callee.cache.seconds)
    requests = CallOptions(callee.retries, callee.timeout, callee.limit, policy)
    with naming_handler("Durability"):
        seconds = None if deadline is None else checked_seconds("deadline", deadline)
    return AgentOptions(requests, dict(prices or {}), tuple(assignees), seconds)


async def _request() -> None:
    """Stands for a model request while its options are checked."""
