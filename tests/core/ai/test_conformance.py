"""pydantic-ai's own suite for durable engines."""

import dataclasses

import pytest
from pydantic_ai.durable_exec.conformance import DurableEngineSuite, EngineRun

import wf_core as wf
from wf_core.ai import Durability
from wf_core.journal.records import Called
from wf_core.journal.trace import Row


class Engine:
    name = "wf-airflow"

    def __init__(self):
        self._runs = {}

    def durability(self):
        return Durability(retry=0)

    async def run(self, agent, prompt):
        outputs = []

        @wf.workflow
        async def job():
            try:
                outputs.append((await agent.run(prompt)).output)
            except Exception as error:
                outputs.append(error)

        run = await wf.execute_workflow_async(job, {})
        self._runs[agent.name] = job, outputs, run
        return self._report(agent.name, run)

    async def recover(self, run, *, after=None):
        job, _, state = self._runs[run.id]
        if after is not None:
            entries = state._history.entries
            results = [n for n, entry in enumerate(entries) if isinstance(entry, Called)]
            history = dataclasses.replace(state._history, entries=entries[: results[after - 1] + 1])
            state = dataclasses.replace(state, _history=history)
        return self._report(run.id, await wf.resume_workflow_async(job, state))

    def _report(self, name, run):
        rows = [
            entry for entry in run._history.entries if isinstance(entry, Row) and entry.attempts
        ]
        units = [row.node_id.removeprefix(f"{name}.") for row in rows if not row.error]
        failed = [row.node_id.removeprefix(f"{name}.") for row in rows if row.error]
        return EngineRun(name, self._runs[name][1].pop(), units, failed=failed)


class TestDurability(DurableEngineSuite):
    @pytest.fixture
    def anyio_backend(self):
        return "asyncio"

    @pytest.fixture
    def engine(self):
        return Engine()
