"""One stored run from Parquet to Parquet, as a program: `FOLDER KEY VERSION KILL_AT`.

It adds a line to `FOLDER/measures` at its first call, and one at its end or before its kill.
"""

from __future__ import annotations

import asyncio
import json
import os
import signal
import sys
import time
from pathlib import Path

from pydantic import BaseModel

import wf_core as wf
from benchmarks.work import peak_megabytes


class Ticket(BaseModel):
    id: int
    text: str


class Row(BaseModel):
    id: int
    length: int


def note(folder: Path, event: str) -> None:
    megabytes = peak_megabytes()
    with (folder / "measures").open("a") as file:
        print(json.dumps({"event": event, "at": time.time(), "megabytes": megabytes}), file=file)


def main(folder: Path, key: str, version: str, kill_at: int) -> None:
    # A number that the handler closes over would be a part of its calls. A set is not.
    is_first, kills = True, {kill_at}

    @wf.node
    async def measure(number: int, text: str) -> int:
        nonlocal is_first
        if is_first:
            is_first = False
            note(folder, "first call")
        if number in kills:
            note(folder, "end")
            os.kill(os.getpid(), signal.SIGKILL)
        return len(text)

    async def handle(ticket: Ticket) -> Row:
        return Row(id=ticket.id, length=await measure(ticket.id, ticket.text))

    @wf.workflow
    async def job() -> None:
        tickets, into = wf.read(folder / "in.parquet", Ticket), folder / "out.parquet"
        await wf.foreach(
            tickets, handle, key=key or None, max_active=32, into=into, version=version or None
        )

    note(folder, "start")
    asyncio.run(wf.execute_workflow_async(job, {}, store=folder / "run"))
    note(folder, "end")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], sys.argv[3], int(sys.argv[4]))
