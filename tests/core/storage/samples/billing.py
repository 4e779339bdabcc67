"""The body whose run is stored in `version-2/billing`, beside its database.

Its first night labelled "a". The stored run is the second night's, which waits for an answer.
"""

import wf_core as wf

CENTURY = 100 * 365 * 86400
calls = []


@wf.node(cache=CENTURY, version="a prompt", limit=wf.RateLimit("models", tokens=10**6))
async def label(text: str) -> str:
    calls.append(text)
    wf.context().charge(0.5, tokens=10)
    return text.upper()


@wf.node(batch=10)
async def measure(texts: list[str]) -> list[int]:
    calls.append(texts)
    return [len(text) for text in texts]


async def handle(text):
    return await label(text), await measure(text)


@wf.workflow
async def billing(texts: list[str]):
    done = await wf.foreach(texts, handle, max_active=2)
    await wf.ask("check", texts, cache=CENTURY)
    return done.results
