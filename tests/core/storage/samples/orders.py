"""The handlers of the `orders` samples, which the builder of version 0.1 stored.

`orders.json` is what that version gave for `model_dump_json()` of this function:

    @flow.workflow
    def orders(orders: list[Order]):
        with flow.foreach(orders, max_active=4, key="orderId", on_error="collect") as each:
            quote = price(each.item, datetime(2026, 3, 28, 12, tzinfo=ZoneInfo("Europe/Paris")))
            each.keep(book(quote, flow.ask("approve", quote, answer=Approval).payload))
        return {"booked": each.results, "failures": each.failures}
"""

import dataclasses
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path

from pydantic import BaseModel, Field

import wf_core as wf
from wf_core import node

INPUT = {
    "orders": [
        {"orderId": "a", "amount": 1.5, "placed": "2026-01-01T00:00:00+00:00"},
        {"orderId": "b", "amount": "20", "placed": "2026-01-02T00:00:00Z", "currency": "EUR"},
        {"orderId": "c", "amount": 0, "placed": "2026-01-03T00:00:00Z"},
        {"orderId": "d", "amount": 7, "placed": "2026-01-04T00:00:00Z"},
    ]
}
calls = []


class Order(BaseModel):
    id: str = Field(alias="orderId")
    amount: Decimal
    placed: datetime
    currency: str = "USD"


class Quote(BaseModel):
    total: Decimal
    currency: str = Field("USD", serialization_alias="currencyCode")
    expires: datetime
    tags: set[str] = set()


class Approval(BaseModel):
    due: date
    note: str = "none"


@dataclasses.dataclass
class Booking:
    text: str
    at: datetime


@node
def price(order: Order, cut_off: datetime, ctx) -> Quote:
    calls.append(f"price {order.id}")
    ctx.charge(0.25)
    if not order.amount:
        raise wf.PermanentError("nothing to price")
    return Quote(total=order.amount * 2, currency=order.currency, expires=cut_off, tags={"x", "y"})


@node
def book(quote: Quote, approval: Approval) -> Booking:
    calls.append(f"book {quote.total} {quote.currency}")
    return Booking(f"{quote.total} {approval.note}", quote.expires.astimezone(UTC))


HANDLERS = [price, book]
orders = wf.load_workflow(Path(__file__).with_suffix(".json"))
