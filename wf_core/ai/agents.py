"""What is read from an agent as a whole, and from its messages."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pydantic_ai import (
    AbstractToolset,
    ExternalToolset,
    FunctionToolset,
    ModelMessage,
    ModelResponse,
    UserError,
)


def require_recorded(toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
    """Refuse a toolset that pydantic-ai has not wrapped. Each resume would run its tools."""
    is_opted_out = isinstance(toolset, FunctionToolset) and all(
        tool.durable is False for tool in toolset.tools.values()
    )
    # The tools of an `ExternalToolset` are run by the agent's caller.
    if not is_opted_out and not isinstance(toolset, ExternalToolset):
        raise UserError(
            f"The calls of {toolset.label} cannot be recorded. Give the Agent itself a "
            "FunctionToolset, an MCPToolset or DynamicToolset(lambda ctx: …), each with an id."
        )
    return toolset


def stamp_messages(messages: Sequence[ModelMessage]) -> None:
    """Give a run's messages the recorded times of its responses, so that a replay's are equal."""
    responses = [message for message in messages if isinstance(message, ModelResponse)]
    time = responses[-1].timestamp if responses else None
    for message in reversed(messages) if responses else ():
        if isinstance(message, ModelResponse):
            time = message.timestamp
        for each in (message, *message.parts):
            if hasattr(each, "timestamp") and not isinstance(message, ModelResponse):
                each.timestamp = time
