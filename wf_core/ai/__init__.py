"""Runs pydantic-ai's agents in a body. It needs the extra `ai`.

pydantic-ai calls each model request and each tool call an operation, and hands it to a backend.

- `durability.py` is the capability, and `backend.py` turns operations into calls.
- `model_calls.py` and `tool_calls.py` are those calls. `identity.py` says what they are known by.
- `fallbacks.py` lets an agent's own fallback see an error first.
- `approvals.py` asks a person before a tool runs.
- `runs.py` lets an agent that a tool runs make recorded calls too.
- `installed.py` refuses a version of pydantic-ai that we cannot use.
"""

from wf_core.ai import installed

installed.require_packages()
installed.require_private_attributes()

from wf_core.ai.durability import Durability  # noqa: E402 - the checks must come first

__all__ = ["Durability"]
