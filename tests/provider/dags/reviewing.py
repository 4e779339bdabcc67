"""DAGs whose questions have drafts, for the review queue."""

from datetime import UTC, date, datetime
from decimal import Decimal
from typing import Literal

from airflow.sdk import DAG
from bodies import orders
from probe import operator, single_body
from pydantic import BaseModel, Field, field_validator

import wf_core as wf
from wf_airflow import WorkflowResumeSensor

LONG_LETTER = "Dear team,\n" + "My order has not come. " * 400 + "<b>The end.</b>"


class Address(BaseModel):
    city: str
    floor: int | None = None


class Line(BaseModel):
    product: str
    quantity: int = Field(ge=1)


class Invoice(BaseModel):
    number: int
    total: Decimal
    weight: float
    currency: Literal["EUR", "USD"]
    due: date
    seen_at: datetime
    is_paid: bool
    reply: str = Field(description="What the customer is sent")
    remark: str | None
    coupon: str | None
    address: Address
    lines: list[Line]


DRAFT = Invoice(
    number=12345678901234567891,
    total=Decimal("1999.90"),
    weight=0.1,
    currency="EUR",
    due=date(2030, 1, 31),
    seen_at=datetime(2030, 1, 1, 8, 30, 0, 123456, UTC),
    is_paid=False,
    reply="Hello,\r\nwe have sent your order again.",
    remark="",
    coupon=None,
    address=Address(city="Lyon"),
    lines=[Line(product="lamp", quantity=1), Line(product="bulb", quantity=4)],
)


async def check(number):
    letter = LONG_LETTER if number else "Hello,\nmy lamp came broken. Could you send another?"
    shown = {"letter": letter, "customer": {"id": 2**63 + 1, "tags": ["new", "trade"]}}
    reply = await wf.ask("invoice", shown, draft=DRAFT, outcomes=["accept", "reject"])
    # XCom cannot carry so long a number.
    texts = {"outcome": reply.outcome, "number": str(reply.payload.number)}
    return reply.payload.model_dump(mode="json") | texts


@wf.workflow
async def invoices(items: list[int]):
    return (await wf.foreach(items, check, max_active=16)).results


class Server(BaseModel):
    host: str
    password: str


class Ticket(BaseModel):
    reply: str
    size: float | str
    server: Server
    api_key: str

    @field_validator("reply")
    @classmethod
    def is_finished(cls, reply):
        if "TODO" in reply:
            raise ValueError("finish the reply first")
        return reply


@wf.workflow
async def tickets(items: list[int]):
    async def answer(number):
        server = Server(host="a.example", password="real-password")
        reply = "x" * orders().get("length", 1)
        draft = Ticket(reply=reply, size=1.5, server=server, api_key="real-key")
        return (await wf.ask("ticket", number, draft=draft)).payload.model_dump()

    return (await wf.foreach(items, answer, max_active=16)).results


class Label(BaseModel):
    topic: str
    score: int = Field(ge=0, le=10)


@wf.workflow
async def labels(items: list[int]):
    kinds, assignees = orders().get("kinds", ["label"]), orders().get("assignees", [[]])

    async def label(number):
        reply = await wf.ask(
            kinds[number % len(kinds)],
            {"text": f"ticket number {number}."},
            draft=Label(topic="billing", score=5),
            outcomes=["accept", "reject"],
            assignees=assignees[number % len(assignees)],
        )
        return [reply.outcome, reply.payload.topic, reply.answered_by]

    return (await wf.foreach(items, label, max_active=16)).results


@wf.node
async def double(number: int) -> int:
    return 2 * number


@wf.workflow
async def two_loops(items: list[int]):
    async def describe(number):
        return {"text": "x" * orders().get("length", 1) + f" of {number}"}

    doubled = await wf.foreach(items, double, max_active=8)
    return (await wf.foreach(doubled.results, describe, max_active=8)).count


invoicing = single_body("invoicing", invoices)
ticketing = single_body("ticketing", tickets)
labelling = single_body("labelling", labels)
labelling_on_s3 = single_body("labelling_on_s3", labels, store="s3://moto@runs/prefix")
labelling_today = single_body("labelling_today", labels, answer_timeout=7200)
labelling_now = single_body(
    "labelling_now", labels, answer_timeout=2, default_answer=wf.Answer("reject")
)
looping_twice = single_body("looping_twice", two_loops)

with DAG("labelling_by_sensor"):
    source = operator(labels, handlers=[], on_interrupt="stop")
    WorkflowResumeSensor(task_id="resume", source=source, deferrable=True)
