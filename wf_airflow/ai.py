"""Agents whose model's key comes from a Connection. It needs the extra `ai`."""

from __future__ import annotations

import asyncio
from typing import Any

# This comes first, as it says what to do if pydantic-ai is missing or too old.
from wf_core import ai

# isort: split
from airflow.sdk import Connection
from airflow.sdk.exceptions import AirflowNotFoundException
from pydantic_ai import UserError
from pydantic_ai.models import Model, infer_model
from pydantic_ai.providers import Provider, infer_provider_class
from pydantic_ai.tools import AgentDepsT

__all__ = ["Durability"]


class Durability(ai.Durability[AgentDepsT]):
    """`wf_core.ai.Durability`, for a model given by its name, such as `"openai:gpt-6.1-sol"`.

    :param conn_id: A Connection. Its password is the key, and its host, if any, the API's URL.
    """

    def __init__(self, *, conn_id: str, **options: Any) -> None:
        super().__init__(**options)
        self._conn_id = conn_id

    async def _build_model(self, model_id: str) -> Model:
        return await asyncio.to_thread(infer_model, model_id, self._provider)

    def _provider(self, name: str) -> Provider[Any]:
        try:
            connection = Connection.get(self._conn_id)
        except AirflowNotFoundException:
            raise UserError(f'there is no Connection "{self._conn_id}". Add it.') from None
        if not connection.password:
            raise UserError(f'the Connection "{self._conn_id}" has no password. Put the key there.')
        arguments = {"api_key": connection.password}
        if connection.host:
            arguments["base_url"] = self._url_in(connection)
        make: Any = infer_provider_class(name)
        try:
            provider: Provider[Any] = make(**arguments)
        except TypeError as error:
            raise UserError(
                f'the provider "{name}" cannot be made from a Connection ({error}). '
                "Make the model yourself, and give that to the Agent."
            ) from error
        return provider

    def _url_in(self, connection: Connection) -> str:
        if "://" not in (connection.host or "") or connection.port:
            raise UserError(
                f'the Connection "{self._conn_id}" needs the whole URL in its host, such as '
                "https://llm.example:8443/v1, and no port."
            )
        return str(connection.host)
