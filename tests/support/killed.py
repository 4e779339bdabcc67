"""Runs a mixed body again and again, and kills it at random. Arguments: a folder, a seed, a count.

Each call gives a new random token, so a result that was lost or swapped cannot go unnoticed.
"""

import asyncio
import json
import os
import random
import secrets
import signal
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import wf_core as wf
from wf_core.journal.records import Called
from wf_core.runtime.api import stores_in
from wf_core.storage.stores import FolderStore

ITEMS, BUDGET, BATCH = 12, 4, 3


def pay(what, given):
    token = f"<{secrets.token_hex(6)}>"
    with Path("paid").open("a") as paid:
        paid.write(json.dumps([what, given, token]) + "\n")
    return token


@wf.node
async def work(what: str, given: str) -> str:
    await asyncio.sleep(random.random() / 500)
    return pay(what, given)


@wf.node
async def refuse(what: str) -> str:
    raise ConnectionError(pay(what, ""))


@wf.node(batch=BATCH)
async def together(pairs: list[tuple[str, str]]) -> list[str]:
    return [pay(*pair) for pair in pairs]


@wf.node
def numbers(count: int) -> Iterator[int]:
    yield from range(count)


def blocking(what: str, given: str) -> str:
    time.sleep(0.001)
    return pay(what, given)


async def chain(name):
    """Each link is what was paid for, with what, and the result."""
    links = []

    async def link(step, call, given):
        links.append([f"{name} {step}", given, token := await call(f"{name} {step}", given)])
        return token

    token = await link("first", work, "")
    both = await asyncio.gather(link("left", work, token), link("right", work, token))
    try:
        await refuse(f"{name} refused")
    except ConnectionError as error:
        links.append([f"{name} refused", "", str(error)])
        token = await link("fallback", work, "".join([*both, str(error)]))
    await wf.wait(0.002)
    token = await link("thread", lambda *args: wf.call(blocking, *args), token)
    token = await link("batch", lambda *args: together(args), token)
    await wf.foreach([1, 2], lambda n: link(f"inner {n}", work, token), max_active=2, name="inner")
    return sorted(links)


@wf.workflow
async def mixed():
    listed = await wf.foreach([f"list {n}" for n in range(ITEMS)], chain, max_active=5)
    fed = await wf.foreach(numbers(ITEMS), lambda n: chain(f"source {n}"), max_active=5)
    return {"links": [link for links in (*listed.results, *fed.results) for link in links]}


def run_until(seconds, strict):
    """Says whether the run has ended before it was killed."""
    if (child := os.fork()) == 0:
        threading.Timer(seconds, os.kill, [os.getpid(), signal.SIGKILL]).start()
        limits = wf.RunLimits(max_active_calls=BUDGET)
        running = wf.execute_workflow_async(mixed, {}, store="run", strict=strict, limits=limits)
        Path("output").write_text(json.dumps(asyncio.run(running).output))
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL), f"The run has failed with {status}."
    return status == 0


def payments():
    return [json.loads(line) for line in Path("paid").read_text().splitlines()]


def stored_payments():
    """What has been paid for, and has its result in the store."""
    run = stores_in(FolderStore(Path("run").absolute())).open()
    if run is None:
        return set()
    records = list(run.journal({}))
    for segment in run.segments():
        for part in segment.parts or ():
            records += run.records_of_part(part, run.halves(segment)[0])
    text = b"".join(bytes(each.output) for each in records if type(each) is Called).decode()
    return {what for what, _, token in payments() if token in text}


def one_run(chance, strict):
    """Gives how often it was killed."""
    kills, stored, seen = 0, set(), 0
    Path("paid").touch()
    while True:
        has_ended = run_until(chance.uniform(0, 0.15 + 0.02 * kills), strict)
        paid = payments()
        again = stored.intersection(what for what, *_ in paid[seen:])
        assert not again, f"These were stored, and paid for again: {again}"
        if has_ended:
            break
        kills, stored, seen = kills + 1, stored | stored_payments(), len(paid)
    links = json.loads(Path("output").read_text())["links"]
    last = {what: [what, given, token] for what, given, token in paid}
    assert sorted(links) == sorted(last.values()), "The output is not what was last paid for."
    assert len(links) == 2 * ITEMS * 9
    repeats = len(paid) - len(links)
    assert not strict or repeats <= kills * BUDGET * BATCH, f"{repeats} calls in {kills} kills"
    return kills


if __name__ == "__main__":
    folder, chance, wanted = Path(sys.argv[1]), random.Random(sys.argv[2]), int(sys.argv[3])
    kills = runs = 0
    while kills < wanted:
        (own := folder / str(runs)).mkdir()
        os.chdir(own)
        kills, runs = kills + one_run(chance, strict=runs % 2 == 1), runs + 1
    print(kills)
