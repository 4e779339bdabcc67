"""The body whose run is stored in `version-2/embedding`.

It has shared values and pages of questions. Only an interim head has its one answer.
"""

import wf_core as wf

calls = []
PROMPT = "\n".join(f"Rule {number}: be brief." for number in range(200))


def vector_of(number):
    return [(number + position) / 7 for position in range(32)]


@wf.node(version=1)
async def embed(number: int, prompt: str) -> list[float]:
    calls.append(number)
    return vector_of(number)


async def check(number):
    await wf.ask("check", number)


@wf.workflow
async def embedding():
    vectors = [await embed(number, PROMPT) for number in range(6)]
    await wf.foreach(range(70), check, max_active=8)
    return vectors
