"""Short ways to write the workflows whose calls are cached, batched or limited."""

from datetime import timedelta

import sqlalchemy

import wf_core as wf
from tests.support.bodies import execute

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
