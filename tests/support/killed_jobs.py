"""Runs agents in jobs once for each request that they make, and kills the run at that request.

Arguments: a folder and a provider. A request that changes something is tried twice: with
the kill before the server has acted on it, and after.
"""

import asyncio
import json
import os
import signal
import sys
from pathlib import Path

import wf_core as wf
from tests.support.batch_server import BatchServer
from tests.support.jobs import agent_at

WORDS = ["a", "b", "c"]


def look_up(text: str) -> str:
    return f"found {text}"


def run_to_end(workflow, store, started):
    """Gives None if it was killed."""
    if (child := os.fork()) == 0:
        run = asyncio.run(wf.execute_workflow_result_async(workflow, {}, store=store))
        store.with_suffix(".json").write_text(json.dumps([run.output, run.error, run.cost]))
        os._exit(0)
    started(child)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return None if status else json.loads(store.with_suffix(".json").read_text())


def one_run(server, workflow, store, number, is_after):
    """Gives the request that the run was killed at, if it has made so many."""
    server.__init__()
    server.expiring, children = 1, []

    def kill(_path):
        if len(server.paths) != number + 1:
            return None
        os.kill(children[-1], signal.SIGKILL)
        return False

    setattr(server, "after" if is_after else "before", kill)
    ended = run_to_end(workflow, store, children.append)
    killed_at = None if ended else server.paths[number]
    output, error, cost = ended or run_to_end(workflow, store, children.append)
    server.finish()
    where = f"After a kill at {number}, {killed_at}: {server.paths}"
    assert (output, error) == ({"value": [f"{w.upper()} found {w}" for w in WORDS]}, None), where
    assert server.billed == {(word, turn): 1 for word in WORDS for turn in (0, 1)}, where
    assert abs(cost - server.cost) < 1e-9, where
    assert not server.uploads, where
    return killed_at


def main(folder, provider):
    with BatchServer().running() as server:
        agent = agent_at(server.url, provider, tools=[look_up])

        async def ask(word):
            return (await agent.run(word)).output

        @wf.workflow
        async def job():
            return (await wf.foreach(WORDS, ask, max_active=2)).results

        # So that no child has to import the SDK's parts again.
        wf.execute_workflow(job, {})
        agent = agent_at(server.url, provider, tools=[look_up])
        kills = 0
        for number in range(1000):
            path = one_run(server, job, folder / f"{number}", number, False)
            if path is None:
                return kills
            if not path.startswith("GET"):
                one_run(server, job, folder / f"{number}-after", number, True)
            kills += 1 + (not path.startswith("GET"))
    raise AssertionError("The run never ends.")


if __name__ == "__main__":
    print(main(Path(sys.argv[1]), sys.argv[2]))
