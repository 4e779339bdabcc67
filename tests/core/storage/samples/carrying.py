"""The body whose run is stored in `carrying`, beside its database. It has each kind of callable.

The stored run waits for an answer, with all the calls of its items made.
"""

import functools
from dataclasses import dataclass
from pathlib import PurePath

import wf_core as wf

CENTURY = 100 * 365 * 86400
PROMPT = "label"
calls = []


def pay(*what):
    calls.append(" ".join(map(str, what)))
    return calls[-1]


async def translate(text: str, language: str) -> str:
    return pay(language, text)


french = wf.node(functools.partial(translate, language="fr"))
polish = wf.node(name="polish", cache=CENTURY)(functools.partial(translate, language="pl"))


class Shop:
    def __init__(self, name):
        self.name = name

    def balance(self) -> str:
        return pay("balance", self.name)

    @wf.node(cache=CENTURY)
    async def price(self, text: str) -> str:
        return pay("price", self.name, text)


@dataclass(frozen=True)
class Model:
    name: str

    @wf.node(cache=CENTURY)
    async def ask(self, text: str) -> str:
        return pay(self.name, text)


def summarising(tone):
    @wf.node(cache=CENTURY)
    async def summarise(text: str, options: dict[str, int]) -> str:
        return pay(tone, text, *options)

    return summarise


@wf.node(cache=CENTURY)
async def label(text: str) -> str:
    return pay(PROMPT, text)


shop, summarise = Shop("north"), summarising("dry")


async def cached_calls(text):
    return [
        await polish(text),
        await shop.price(text),
        await Model("small").ask(text),
        await Model("large").ask(text),
        await summarise(text, {"b": 1, "a": 2}),
        await label(text),
    ]


async def handle(text):
    row, found = {"url": text}, [await french(text)]
    for name in ("north", "south"):

        async def fetch() -> str:
            return pay("fetch", name)  # noqa: B023

        found += [await wf.call(fetch), await wf.call(Shop(name).balance)]
    found.append(await wf.call(lambda: pay(row["url"], 7, len(text) < 2)))
    found.append(await wf.call(functools.partial(pay, "partial"), text))
    found.append(await wf.call(PurePath(text).as_posix))
    return found + await cached_calls(text)


@wf.workflow
async def carrying(texts: list[str]):
    done = await wf.foreach(texts, handle, max_active=2)
    await wf.ask("check", cache=CENTURY)
    return done.results
