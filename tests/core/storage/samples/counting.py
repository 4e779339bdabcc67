"""The body whose run is stored in `version-2/counting`, in parts of two items.

Item 1 has failed, and item 4 waits for an answer.
"""

from collections.abc import Iterator

import wf_core as wf

calls = []
down = {1}


@wf.node
def numbers() -> Iterator[int]:
    calls.append("source")
    yield from range(6)


@wf.node
async def double(number: int) -> int:
    calls.append(number)
    wf.context().charge(1)
    if number in down:
        raise ConnectionError(number)
    return 2 * number


async def each(number: int) -> int:
    doubled = await double(number)
    if number == 4:
        await wf.ask("check", doubled)
    return doubled


@wf.workflow
async def counting():
    options = {"key": ".", "max_active": 2, "on_error": "collect", "into": "out.jsonl"}
    return (await wf.foreach(numbers(), each, **options)).results
