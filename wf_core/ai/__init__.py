"""Runs pydantic-ai's agents in a body. It needs the extra `ai`.

pydantic-ai calls each model request and each tool call an operation, and hands it to a backend.

- `durability.py` is the capability, and `backend.py` turns operations into calls.
- `model_calls.py` and `tool_calls.py` are those calls. `identity.py` says what they are known by.
- `approvals.py` asks a person before a tool runs.
- `runs.py` lets an agent that a tool runs make recorded calls too.
"""

try:
    from wf_core.ai.durability import Durability
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"wf_core.ai needs {error.name}. Install wf-airflow[ai].", name=error.name
    ) from error

__all__ = ["Durability"]
