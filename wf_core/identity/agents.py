"""What decides the requests of a pydantic-ai agent, for a cached handler that runs it.

pydantic-ai gives an agent's prompts only by running the functions that make them, and its
validators not at all. So this module reads private attributes, and no other module does. If one is
missing, the cache would give old results after an edit of a prompt. So that is an error.
"""

from __future__ import annotations

import sys
from typing import Any

from wf_core.errors import CallerError
from wf_core.values import Json


def settings_of_agent(agent: Any) -> Json:
    """Raises `CallerError` if the installed pydantic-ai keeps one of them elsewhere."""
    model, capabilities, toolsets = agent.model, list[Any](), list[Any]()
    agent.root_capability.apply(capabilities.append)
    for toolset in agent.toolsets:
        toolset.apply(toolsets.append)
    tools = [tool for each in toolsets for tool in vars(each).get("tools", {}).values()]
    runners = [*_private(agent, "_system_prompt_functions"), *_private(agent, "_output_validators")]
    return {
        "model": [model.model_id, model.settings] if hasattr(model, "model_id") else model,
        "model_settings": [agent.model_settings, [c.get_model_settings() for c in capabilities]],
        "instructions": list(map(_instruction_in, _private(agent, "_instructions"))),
        "capabilities": [each.get_instructions() for each in capabilities],
        "toolsets": list(map(_instructions_of_toolset, toolsets)),
        "system_prompt": _private(agent, "_system_prompts"),
        "output_type": agent.output_type,
        "functions": [_private(runner, "function") for runner in runners],
        "tools": {tool.name: [tool.description, tool.function] for tool in tools},
    }


def is_opened_by_user(model: Any) -> bool:
    """Whether `async with` is used on a model, which closes its connections at the last exit."""
    provider = model.provider
    client = _private(provider, "_own_http_client")
    return bool(_private(provider, "_entered_count") or (client and client.is_closed))


def _instruction_in(entry: object) -> object:
    """Earlier versions, such as the one in Airflow's constraints, keep the bare instruction."""
    return entry if isinstance(entry, str) or callable(entry) else _private(entry, "instruction")


def _instructions_of_toolset(toolset: object) -> object:
    if isinstance(toolset, sys.modules["pydantic_ai"].FunctionToolset):
        return _private(toolset, "_instructions")
    return vars(toolset).get("_instructions")


def _private(owner: object, name: str) -> Any:
    try:
        return getattr(owner, name)
    except AttributeError:
        raise CallerError(
            f"pydantic-ai {sys.modules['pydantic_ai'].__version__} has no "
            f"{type(owner).__name__}.{name}, which wf-airflow reads. "
            "Upgrade wf-airflow, or install pydantic-ai-slim==2.84.0."
        ) from None
