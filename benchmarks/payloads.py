"""The rows on real payloads, and on how their cost grows."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from benchmarks.rows import Row
from benchmarks.trials import Entry, contest
from benchmarks.work import Measure, slow

_PAYLOADS = {
    "calls with a 50 KB prompt": Entry("payloads.with_prompt", 5000, True),
    "conversations of 80 turns": Entry("payloads.conversations", 60, True),
    "vectors of 1,536 floats": Entry("payloads.vectors", 8000, True),
    "replayed vectors": Entry("payloads.replayed_vectors", 8000, True),
    "open questions of 2 KB": Entry("payloads.questions", 3000, work=slow),
    "calls of 1 s with 2 KB in and out": Entry("payloads.many_in_flight", 10_000, True),
    "masked texts of 5 KB": Entry("as_in_airflow.masking", 1000, True),
    "items of three calls": Entry("ours.three_calls_in_body", 10_000, True),
    "items of three calls, strict": Entry("ours.three_calls_strictly", 2000, True),
}
_SHAPES = {
    "failures at once, resumed": Entry("shapes.resume_after_failures", 1000, True),
    "fields of the state": Entry("shapes.many_fields", 500),
    "items that read a `set_union` field": Entry("shapes.read_set", 1000),
}


def _scaled(entry: Entry, scale: float) -> Entry:
    return replace(entry, size=max(int(entry.size * scale), 3))


def _size_row(work: str, size: int, measure: Measure, target: float) -> Row:
    figures = size / 1e6, "the data", measure.data_bytes / 1e6
    return Row(work, "MB", *figures, "within", target)


def payloads(scale: float, rounds: int) -> Iterator[Row]:
    entries = {work: _scaled(entry, scale) for work, entry in _PAYLOADS.items()}
    prompt, conversation, vectors, replay, asking, in_flight, masking, body, _ = entries.values()
    named = {entry: f"{entry.size:,} {work}" for work, entry in entries.items()}
    rounds = min(rounds, 3)

    for entry, measure in zip(
        (prompt, conversation), contest(prompt, conversation, rounds=1), strict=True
    ):
        yield _size_row(f"{named[entry]}, kept", measure.stored_bytes, measure, 2)
    slower = replace(prompt, size=prompt.size // 2, work=slow)
    both = contest(slower, replace(slower, contender="payloads.without_prompt"), rounds=1)
    figures = both[0].seconds, "with no prompt", both[1].seconds
    work = f"{slower.size:,} calls of 50 ms with a 50 KB prompt"
    yield Row(work, "s", *figures, "within", 1.11)

    first, again = contest(vectors, replay, rounds=rounds)
    yield _size_row(f"{named[vectors]}, kept", first.stored_bytes, first, 1.3)
    yield Row("their replay", "s", again.seconds, "the first run", first.seconds, "faster", 3)

    (asked,) = contest(asking, rounds=1)
    yield _size_row(f"{named[asking]}, written", asked.written_bytes, asked, 10)

    floor = replace(in_flight, contender="payloads.many_in_flight_on_asyncio")
    ours, theirs = contest(in_flight, floor, rounds=rounds)
    figures = ours.seconds, "asyncio", theirs.seconds
    yield Row(f"{named[in_flight]}, 2,000 at once", "s", *figures, "within", 1.1)

    (masked,) = contest(masking, rounds=rounds)
    figures = masked.seconds * 1e9 / masked.data_bytes, "limit", 50
    yield Row("masking text that has secrets", "ms a MB", *figures, "within", 1)

    private, plain = contest(
        replace(body, contender="as_in_airflow.three_calls"), body, rounds=rounds
    )
    each = 1e6 / (3 * body.size)
    figures = private.seconds * each, "with neither", plain.seconds * each
    yield Row(f"{named[body]}, encrypted and masked", "µs a call", *figures, "within", None)


def _growth(entries: dict[str, Entry], scale: float, rounds: int) -> Iterator[Row]:
    for work, entry in entries.items():
        small = _scaled(entry, scale)
        large = replace(small, size=10 * small.size)
        few, many = contest(small, large, rounds=rounds)
        figures = (
            many.seconds / large.size * 1e6,
            f"at {small.size:,}",
            few.seconds / small.size * 1e6,
        )
        yield Row(f"{large.size:,} {work}", "µs each", *figures, "within", 1.3)


def shapes(scale: float, rounds: int) -> Iterator[Row]:
    return _growth(_SHAPES, scale, min(rounds, 3))


def tenfold(scale: float, _rounds: int) -> Iterator[Row]:
    return _growth(_PAYLOADS, scale, 1)
