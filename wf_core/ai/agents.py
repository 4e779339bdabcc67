"""What is read from an agent as a whole, and from its messages.

pydantic-ai has no public way to ask some of these things, so this module reads private attributes.
The tests of agents fail if a version changes one.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pydantic_ai import (
    AbstractToolset,
    Agent,
    FunctionToolset,
    ModelMessage,
    ModelResponse,
    Tool,
    UserError,
)
from pydantic_ai.capabilities import AbstractCapability

from wf_core.ai.identity import identity_of
from wf_core.handlers.marks import handler_of


def require_recorded(toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
    """Refuse a toolset that pydantic-ai has not wrapped. Each resume would run its tools."""
    is_opted_out = isinstance(toolset, FunctionToolset) and all(
        tool.durable is False for tool in toolset.tools.values()
    )
    if toolset._executes_tools and not is_opted_out:
        raise UserError(
            f"The calls of {toolset.label} cannot be recorded. Give the Agent itself a "
            "FunctionToolset, an MCPToolset or DynamicToolset(lambda ctx: …), each with an id."
        )
    return toolset


def settings_of(agent: Agent[Any, Any]) -> list[Any]:
    """What decides an agent's requests. A loop over a source is replayed if any of it changes."""
    model = agent.model
    functions: list[Any] = []
    described: list[Any] = [
        agent.name,
        model if model is None or isinstance(model, str) else [model.model_id, model.settings],
        agent._system_prompts,
        agent.output_json_schema(),
    ]
    given: list[Any] = [agent.model_settings, *(each.instruction for each in agent._instructions)]
    capabilities: list[AbstractCapability[Any]] = []
    agent.root_capability.apply(capabilities.append)
    for capability in capabilities:
        given += [capability.get_instructions(), capability.get_model_settings()]
    functions.append(agent.output_type)
    functions += [runner.function for runner in agent._system_prompt_functions]
    functions += [validator.function for validator in agent._output_validators]
    leaves: list[AbstractToolset[Any]] = []
    for toolset in agent.toolsets:
        toolset.apply(leaves.append)
    for leaf in leaves:
        given += [leaf.id, getattr(leaf, "_instructions", None)]
        tools = leaf.tools.values() if isinstance(leaf, FunctionToolset) else ()
        described += [tool.tool_def for tool in tools]
        functions += [_what_counts(tool) for tool in tools]
    for each in given:
        if isinstance(each, list | tuple):
            given += each
        else:
            each = getattr(each, "function", each)
            (functions if callable(each) else described).append(each)
    return [identity_of(described), *functions]


def _what_counts(tool: Tool[Any]) -> Any:
    """A recorded tool is like a handler: its `version` counts, and its code does not."""
    is_marked = handler_of(tool.function).callee is not None
    return tool.function if is_marked or tool.durable is False else None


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
