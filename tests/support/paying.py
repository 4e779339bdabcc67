"""Short ways to write the workflows whose calls are cached, batched or limited."""

import asyncio
from datetime import timedelta

import sqlalchemy

import wf_core as wf
from tests.support.bodies import execute
from wf_core.machine.limits import Sample
from wf_core.runtime.api import Invocation, stores_in
from wf_core.runtime.plans import compile_plan

DAY = timedelta(days=1)


def each_of(handler, values, **options):
    """A body that calls the handler for each value, and gives the results and the failures."""

    async def handle(value):
        return await handler(value)

    async def job():
        done = await wf.foreach(values, handle, **{"max_active": 8, **options})
        return {"results": done.results, "failed": [f["message"] for f in done.failures]}

    return job


def results_of(handler, values, database, **options):
    run = execute(each_of(handler, values), database=database, **options)
    assert run.error is None
    return run.output["results"]


def sql(database, statement):
    engine = sqlalchemy.create_engine(database, poolclass=sqlalchemy.NullPool)
    with engine.begin() as connection:
        result = connection.exec_driver_sql(statement)
        return [tuple(row) for row in result] if result.returns_rows else None


def run_stored(workflow, store, size=None, given=None, registry=(), **options):
    """Gives the run, and its stored head."""
    workflow = wf.workflow(workflow) if callable(workflow) else workflow
    plan, stores = compile_plan(workflow, registry, None, None), stores_in(store)
    invocation = Invocation(plan, given or {}, options, stores, sample=size and Sample(size))
    state = asyncio.run(asyncio.wait_for(invocation.run_async(raising=False), 30))
    return state, stores.open().head
