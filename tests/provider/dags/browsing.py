"""DAGs for what the pages say, and for who answers what.

Airflow parses only a file that has its name and the word DAG in it.
"""

from bodies import orders
from probe import HOME, single_body
from probe import work as probe_work
from pydantic import BaseModel, create_model, field_validator
from pydantic_ai import Agent
from pydantic_ai.messages import ModelResponse, TextPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.usage import RequestUsage

import wf_core as wf
from wf_core.ai import Durability


class Note(BaseModel):
    note: str = ""


@wf.workflow
async def notes(items: list[int]):
    return [(await wf.ask("note", {"about": n}, answer=Note)).payload.note for n in items]


def is_finished(cls, text):
    if "TODO" in text:
        raise ValueError("finish this first")
    return text


Long = create_model(
    "Long",
    **{f"line_{number}": (str, "draft") for number in range(30)},
    __validators__={"is_finished": field_validator("line_29")(classmethod(is_finished))},
)


@wf.workflow
async def long_forms(items: list[int]):
    async def fill(number):
        answer = (await wf.ask("form", {"about": number}, draft=Long())).payload
        return [answer.line_0, answer.line_29]

    return (await wf.foreach(items, fill, max_active=4)).results


@wf.node
async def look_up(value: int) -> str:
    await probe_work({"value": value}, wf.context())
    return f"verdict {value * 7}"


async def audit(package):
    number = package["number"]
    for _ in range(orders().get("steps", 0)):
        await wf.call(abs, number)
    if number in orders().get("broken", ()):
        raise KeyError("no licence")
    if number in orders().get("doubtful", ()):
        await wf.ask("doubt")
    try:
        return await look_up(number)
    except Exception:
        if orders().get("catches"):
            return "unknown"
        raise


def package_of(number):
    return {"name": f"pkg:{number}", "number": number}


@wf.node
def packages(items: list[int]):
    yield from map(package_of, items)


@wf.workflow
async def audits(items: list[int]):
    given = packages(items) if orders().get("from_source") else list(map(package_of, items))
    options = {"key": "name", "on_error": "collect", "max_failures": 99, "version": 1}
    into = HOME / "out" / f"{orders()['into']}.jsonl" if "into" in orders() else None
    return (await wf.foreach(given, audit, max_active=8, into=into, **options)).count


def reply(_messages, _info):
    usage = RequestUsage(input_tokens=70, output_tokens=30)
    return ModelResponse([TextPart(orders().get("reply", "the first reply"))], usage=usage)


helper = Agent(FunctionModel(reply), name="helper", capabilities=[Durability()])


@wf.workflow
async def chats(items: list[int]):
    async def chat(number):
        return (await helper.run(f"ticket {number}")).output

    return (await wf.foreach(items, chat)).results


noting = single_body("noting", notes)
filling = single_body("filling", long_forms)
auditing = single_body("auditing", audits)
auditing_strictly = single_body("auditing_strictly", audits, fail_if_items_failed=True)
auditing_capped = single_body("auditing_capped", audits, max_cost=2, call_budget=1)
auditing_nowhere = single_body("auditing_nowhere", audits, store="nowhere://runs")
chatting = single_body("chatting", chats)
