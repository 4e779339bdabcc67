"""Short ways to run loops over sources in a store, and to read what they write."""

import asyncio
import json
from collections.abc import Iterator
from pathlib import Path

import wf_core as wf
from wf_core.database.settings import DatabaseSettings
from wf_core.journal.records import RETRY_FAILED, Restarted
from wf_core.questions.answers import record_of
from wf_core.runtime.api import stores_in
from wf_core.runtime.plans import checked_input, compile_plan
from wf_core.runtime.session import Session, SessionOptions
from wf_core.storage.background import SaveOptions
from wf_core.storage.browsing import Filter, failures_in


@wf.node
def numbers(count: int) -> Iterator[int]:
    yield from range(count)


class Stored:
    """One run in one store. Each `run` is a session, as a try of an Airflow task is."""

    def __init__(self, store, upstream=(), **options):
        self.stores, self.upstream, self.options = stores_in(store), upstream, options

    def run(
        self, job, given=None, *, retry=False, restart=(), answer=(), outcome="submitted", **options
    ):
        """Gives the `RunState`. `answer` has the questions to answer."""
        job.__name__ = "job"
        plan = compile_plan(wf.workflow(job), ())
        upstream = [each.stored for each in self.upstream]
        stores = self.stores.claim()
        run = stores.open() or stores.new_run("job", upstream[0].head.run_id if upstream else None)
        resets = [RETRY_FAILED] * retry + [Restarted([f], f"{run.head.epoch}") for f in restart]
        defaults = {
            "max_repeats": 100,
            "saving": SaveOptions(retry_seconds=20),
            "database": DatabaseSettings.of("database=", None),
        }
        session = Session(
            plan,
            checked_input(plan, given or {}),
            SessionOptions(**defaults | self.options | options),
            run,
            upstream_runs=upstream,
            resets=resets,
            answers=[record_of(question.id, wf.Answer(outcome)) for question in answer],
        )

        async def drive():
            async with asyncio.timeout(30), session.driving() as driver:
                await driver.run()

        asyncio.run(drive())
        return session.run_state()

    @property
    def stored(self):
        return self.stores.open()

    @property
    def progress(self):
        return self.stored.head.progress

    def listed_failures(self, cursor=0):
        runs = [each.stored for each in (*self.upstream, self)]
        return [failure.index for _, failure in failures_in(runs, Filter(), cursor)]


def lines_of(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def values_in(folder):
    """The results in a JSON Lines folder, in the order of its files."""
    return [row["value"] for part in sorted(Path(folder).glob("part-*")) for row in lines_of(part)]


def names_in(folder):
    return sorted(path.name for path in Path(folder).iterdir())
