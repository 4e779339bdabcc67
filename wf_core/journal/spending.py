"""Adds up what a run has spent: in all, by handler and by item."""

from __future__ import annotations

from collections import defaultdict
from decimal import Decimal

from msgspec.structs import replace

from wf_core.journal.progress import HandlerSpending
from wf_core.journal.records import CacheHit, Charged, Spent


class Spending:
    """The sums of a journal's charges. The items are those of the outermost loops."""

    def __init__(self, *, by_item: bool = True) -> None:
        self._by_item = by_item
        self.cost = Decimal()
        # What the runs that this one carries on had spent and saved. Those are parts of the sums.
        self.inherited_cost = self.inherited_saved = 0.0
        self._by_handler: defaultdict[str, HandlerSpending] = defaultdict(HandlerSpending)
        self._by_open_item: defaultdict[str, float] = defaultdict(float)
        self._of_all_items = 0.0
        self._of_ended_items = 0.0

    def add_charge(self, charge: Charged) -> None:
        self.cost += Decimal(repr(charge.amount))
        handler = self._by_handler[charge.handler]
        handler.cost += charge.amount
        handler.tokens += charge.tokens
        handler.unpriced += charge.is_unpriced
        for item in charge.items if self._by_item else ():
            self._by_open_item[item] += charge.amount / len(charge.items)
        if charge.items:
            self._of_all_items += charge.amount

    def add_hit(self, hit: CacheHit) -> None:
        handler = self._by_handler[hit.handler]
        handler.cache_hits += 1
        handler.saved += hit.saved

    def add_total(self, total: Spent) -> None:
        """Its items are all taken to have ended."""
        self.cost += Decimal(total.cost)
        self._of_all_items += total.of_items
        self._of_ended_items += total.of_items
        for name, spent in total.handlers.items():
            handler = self._by_handler[name]
            for field in spent.__struct_fields__:
                setattr(handler, field, getattr(handler, field) + getattr(spent, field))

    def total(self) -> Spent:
        return Spent(str(self.cost), self._of_all_items, self.by_handler())

    def mark_inherited(self) -> None:
        self.inherited_cost = float(self.cost)
        self.inherited_saved = sum(handler.saved for handler in self._by_handler.values())

    def end_item(self, frame_id: str) -> None:
        if self._by_open_item:
            self._of_ended_items += self._by_open_item.pop(frame_id, 0.0)

    def by_handler(self) -> dict[str, HandlerSpending]:
        """A copy, which another thread may ask for."""
        return {name: replace(spent) for name, spent in self._by_handler.copy().items()}

    def projected_cost(self, items: int, items_done: int) -> float | None:
        """The total if each item that is left costs what an ended one did. None until one has."""
        if not 0 < items_done < items:
            return None
        left = self._of_ended_items / items_done * (items - items_done)
        paid_already = self._of_all_items - self._of_ended_items
        return float(self.cost) + max(left - paid_already, 0.0)
