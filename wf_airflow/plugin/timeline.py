"""Turns a run's time buckets into bars. Their number is bounded, however many calls there were."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass
from operator import itemgetter
from typing import Final

from wf_core.platform import Bucket, Summary, Timeline

WIDTH: Final = 1000
HEIGHT: Final = 84
# Idle time of more than this many buckets is drawn as a break of this many.
_BREAK: Final = 12


@dataclass(frozen=True)
class Bar:
    x: float
    started: float
    concurrency: float
    bucket: Bucket


@dataclass(frozen=True)
class RateLine:
    """What a rate limit allowed over time. A point is its x, and the requests a second."""

    name: str
    points: list[tuple[float, float]]

    @property
    def peak(self) -> float:
        return max(rate for _, rate in self.points)


@dataclass(frozen=True)
class Chart:
    bar_width: float
    bar_seconds: float
    peak: float
    bars: list[Bar]
    # Where each is and how wide it is, and the seconds that it stands for.
    breaks: list[tuple[float, float, float]]
    starts: list[tuple[float, str]]
    rates: list[RateLine]


def chart_of(summaries: list[Summary]) -> Chart | None:
    timeline = Timeline()
    for summary in summaries:
        timeline.add(summary.timeline)
    if not timeline.buckets:
        return None
    seconds, columns, breaks, column = timeline.width / 1e6, {}, [], 0
    numbers = sorted(timeline.buckets)
    for before, number in zip([numbers[0] - 1, *numbers], numbers, strict=False):
        idle = number - before - 1
        if idle > _BREAK:
            breaks.append((column, idle * seconds))
        columns[number] = column + min(idle, _BREAK)
        column = columns[number] + 1
    width = WIDTH / max(column, 40)
    bars = [
        Bar(
            columns[n] * width,
            n * seconds,
            timeline.buckets[n].busy / timeline.width,
            timeline.buckets[n],
        )
        for n in numbers
    ]
    starts: dict[float, str] = {}
    for began, label in sorted(session for summary in summaries for session in summary.sessions):
        bar = next((bar for bar in bars if bar.started + seconds > began), None)
        if bar is not None and label not in starts.values():
            starts[bar.x] = label
    peak = max(1.0, *(bar.concurrency for bar in bars))
    spans = [(first * width, _BREAK * width, idle) for first, idle in breaks]
    rates = _rate_lines(summaries, bars, width, seconds)
    return Chart(width, seconds, peak, bars, spans, list(starts.items()), rates)


def _rate_lines(
    summaries: list[Summary], bars: list[Bar], width: float, seconds: float
) -> list[RateLine]:
    """Each point is put where the bars have its time, as those leave idle time out."""
    times, points = [bar.started for bar in bars], defaultdict[str, list[tuple[float, float]]](list)
    for summary in summaries:
        for name, rates in summary.rates.items():
            for moment, rate in rates:
                bar = bars[max(bisect_right(times, moment) - 1, 0)]
                share = min(max((moment - bar.started) / seconds, 0), 1)
                points[name].append((round(bar.x + share * width, 1), rate))
    return [RateLine(name, sorted(each, key=itemgetter(0))) for name, each in points.items()]
