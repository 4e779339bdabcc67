"""Amounts, durations and forecasts in words, for the terminal, the log and the pages alike."""

from __future__ import annotations

import re
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Final

from wf_core.journal.keys import name_of_frame
from wf_core.journal.progress import Forecast, Job, Outage, RunningCall

_UNITS: Final = (("d", 86400), ("h", 3600), ("min", 60))


def amount(cost: float, unpriced: int = 0) -> str:
    """Four digits, or all of them down to the cents. It never has an exponent.

    `unpriced` says that the cost leaves out replies whose price is not known.
    """
    if unpriced:
        return f"at least {amount(cost)}" if cost else "unknown"
    if cost >= 100:
        return f"{cost:,.2f}".removesuffix(".00")
    return f"{float(f'{cost:.4g}'):.12f}".rstrip("0").removesuffix(".")


def saving(saved: float) -> str:
    """An entry of the cache has the cost 0 also if its price was not known."""
    return amount(saved) if saved else "–"


def describe_unpriced(count: int) -> str:
    return f"no price is known for {count:,} {'reply' if count == 1 else 'replies'}"


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms" if seconds >= 0.001 else "<1 ms"
    unit, size = next((pair for pair in _UNITS if seconds >= 2 * pair[1]), ("s", 1))
    return f"{seconds / size:.1f} {unit}".replace(".0 ", " ")


def describe_job(job: Job, now: float) -> list[str]:
    """Its id, handler, size, state and age. The age of one that has ended is how long it took."""
    age = duration(max((job.ended_at or now) - job.submitted_at, 0))
    return [job.id or job.tag, job.handler, f"{job.count:,}", job.status, age]


def describe_forecast(forecast: Forecast) -> list[str]:
    cost = f"Forecast of the cost: {amount(forecast.cost)} in all"
    low, high = map(amount, forecast.cost_range or (0, 0))
    if forecast.unpriced:
        cost = f"Forecast of the cost: {amount(forecast.cost, forecast.unpriced)}, as "
        cost += describe_unpriced(forecast.unpriced)
    elif low != high:
        cost += f", probably between {low} and {high}"
    if forecast.tokens:
        cost += f", for {forecast.tokens:,} tokens"
    if forecast.cost_without_cache > forecast.cost:
        most = amount(forecast.cost_without_cache)
        cost += f". It is {most} if the cache has none of the other items"
    if forecast.cost_with_jobs is not None and not forecast.unpriced:
        in_jobs = amount(forecast.cost_with_jobs)
        cost += f". That is at ordinary prices. In batch jobs, as in the full run, it is {in_jobs}"
    failed = f", and {forecast.failed:,} of those failed" if forecast.failed else ""
    others = len(forecast.loops) - 1
    loops = forecast.loops[0] + (f" and {others:,} more loop{'s' * (others > 1)}" if others else "")
    return [
        f"The sample ran {forecast.sampled:,} of the {forecast.items:,} items of {loops}{failed}.",
        f"{cost}.",
        f"Forecast of the time: {duration(forecast.seconds)} more, set by {forecast.limited_by}.",
        "The forecasts leave out what comes after the loop, and the time that people take.",
    ]


def describe_calls(calls: Sequence[RunningCall], now: float) -> str:
    named = (
        f"{call.handler} of {name_of_frame(call.frame_id)}, for {duration(now - call.since)}"
        for call in calls
    )
    return f"In flight longest: {'; '.join(named)}."


def describe_outage(outage: Outage, now: float) -> str:
    lasted = duration(max(now - outage.since, 1))
    return (
        f'The loop "{outage.loop}" has been paused for {lasted}, as the service of '
        f'"{outage.handler}" seems to be down. It starts one item now and then. When one succeeds, '
        f"it goes on, and later retries the {outage.failed:,} failed ones."
    ) + (f" The last error was {outage.error}" if outage.error else "")


def as_table(rows: Sequence[Sequence[str]], text_columns: int) -> list[str]:
    """Lines with aligned columns. Those after the first `text_columns` hold numbers."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            cell.ljust(width) if position < text_columns else cell.rjust(width)
            for position, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        for row in rows
    ]


def clock(timestamp: float) -> str:
    return datetime.fromtimestamp(timestamp, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")


def printable(text: str) -> str:
    """Escape control characters.

    A handler's or an item's text must not control the terminal.
    """
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)
