"""Checks that the installed pydantic-ai is one that we can use, as `wf_core.ai` is imported."""

from __future__ import annotations

import re
from importlib import metadata
from typing import Final

from wf_core.errors import CallerError
from wf_core.identity.agents import settings_of_agent

# The lower bounds of the extra `ai`.
LOWEST_VERSIONS: Final = {"pydantic-ai-slim": "2.84", "genai-prices": "0.4.1"}
_REMEDY: Final = (
    "Install wf-airflow[ai]. Airflow's constraints may pin an older version: "
    'see "Installing" in docs/agents.md.'
)


def require_packages() -> None:
    """Call this before importing them. An old version would fail there on some missing name."""
    for package, lowest in LOWEST_VERSIONS.items():
        try:
            version = metadata.version(package)
        except metadata.PackageNotFoundError:
            raise ModuleNotFoundError(
                f"wf_core.ai needs {package}. {_REMEDY}", name=package
            ) from None
        if _numbers_in(version) < _numbers_in(lowest):
            raise ImportError(
                f"wf_core.ai needs {package} {lowest} or later, but {version} is installed. "
                + _REMEDY
            )


def require_private_attributes() -> None:
    """Read an agent that has one of each thing, so that no run finds one missing halfway."""
    from pydantic_ai import Agent

    agent = Agent(instructions="An instruction.")
    agent.system_prompt(lambda: "A prompt.")
    agent.output_validator(lambda output: output)
    try:
        settings_of_agent(agent)
    except CallerError as error:
        raise ImportError(str(error)) from None


def _numbers_in(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]
