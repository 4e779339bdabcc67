"""The body whose run is stored in `version-2/booking`. It leaves a record of each kind."""

import asyncio
from uuid import uuid4

import wf_core as wf

calls = []
down = {"pay b", "large a"}


class NoServiceError(Exception):
    status_code = 503


@wf.node(version=1)
async def use(what: str, detail: str = "") -> str:
    calls.append(what)
    if what in down:
        raise NoServiceError(what)
    return what


@wf.node(undoes=use)
async def undo(what: str) -> None:
    calls.append(f"undo {what}")


async def book(name):
    try:
        model = await use(f"large {name}")
    except NoServiceError as error:
        model = await use(f"small {name}", str(error.status_code))
    ids = await asyncio.gather(wf.call(uuid4), wf.call(uuid4))
    seat = await use(f"seat {name}", ids[1].hex)
    await wf.wait(0)
    try:
        await use(f"pay {name}")
    except NoServiceError:
        await undo(seat)
        raise
    return (await wf.ask("check", name, draft=model)).payload


@wf.workflow
async def booking():
    return (await wf.foreach(["a", "b"], book, max_active=2, on_error="collect")).results
