"""Scores both runs' drafts against what reviewers have answered in the earlier one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Final

from wf_core.comparing.items import Asked, Items
from wf_core.comparing.report import DraftScore
from wf_core.journal.trace import Row, digest_of_value
from wf_core.storage.question_pages import OpenQuestions
from wf_core.values import MISSING, Json, decode

_ITEMS_AT_ONCE: Final = 10_000

# By an item's position: the draft of each of its open questions.
Drafts = dict[int, dict[Asked, Json]]


def open_drafts(items: Items) -> Drafts:
    """A sample is judged before anyone answers its questions."""
    drafts: Drafts = {}
    for request in OpenQuestions(items.runs[-1]).requests():
        position, _ = items.position_around(request.frame_id)
        if position is not None and request.draft is not None:
            asked = request.kind, digest_of_value(request.payload)
            drafts.setdefault(position, {})[asked] = request.draft
    return drafts


def draft_scores(
    earlier: Items, later: Items, still_open: Drafts, partners: Sequence[int]
) -> list[DraftScore]:
    """`partners` has the later position of each earlier item.

    An outcome such as "reject" leaves a draft as it is, and does not call it right. So only the
    outcomes count with which someone has corrected a draft.
    """
    scores: dict[tuple[str | None, str, str], DraftScore] = {}
    correcting = set[tuple[str | None, str]]()
    for row, other in _pairs(earlier, later, still_open, partners):
        asked = row.question
        assert asked is not None
        draft, answer = decode(asked.draft), decode(row.output)
        # An answer from the cache was given to another draft.
        is_cached = row.saved is not None
        changed = [n for n in draft if answer.get(n) != draft[n]] if is_cached else asked.changed
        if changed:
            correcting.add((row.outcome, asked.kind))
        for name in draft if changed is not None and other is not None else ():
            assert other is not None
            is_kept = name not in (changed or ())
            score = scores.setdefault((row.outcome, asked.kind, name), DraftScore(asked.kind, name))
            score.answers += 1
            score.earlier += is_kept
            score.later += other.get(name, MISSING) == (
                draft[name] if is_kept else answer.get(name)
            )
    totals: dict[tuple[str, str], DraftScore] = {}
    for (outcome, kind, name), score in scores.items():
        if (outcome, kind) in correcting:
            total = totals.setdefault((kind, name), DraftScore(kind, name))
            total.answers += score.answers
            total.earlier += score.earlier
            total.later += score.later
    return list(totals.values())


def _pairs(
    earlier: Items, later: Items, still_open: Drafts, partners: Sequence[int]
) -> Iterator[tuple[Row, Json | None]]:
    """Each answered question of the earlier run, with the later run's draft for it."""
    positions = list(earlier.questions)
    for start in range(0, len(positions), _ITEMS_AT_ONCE):
        some = positions[start : start + _ITEMS_AT_ONCE]
        rows = earlier.trace.rows_at(n for at in some for n in earlier.questions[at].values())
        answered = {at: later.questions.get(partners[at], {}) for at in some}
        others = later.trace.rows_at(n for each in answered.values() for n in each.values())
        for at in some:
            drafts = {asked: _draft_in(others[number]) for asked, number in answered[at].items()}
            drafts |= still_open.get(partners[at], {})
            for asked, number in earlier.questions[at].items():
                yield rows[number], _draft_for(asked, earlier.questions[at], drafts)


def _draft_in(row: Row) -> Json:
    assert row.question is not None
    draft: Json = decode(row.question.draft)
    return draft


def _draft_for(asked: Asked, earlier: Iterable[Asked], later: dict[Asked, Json]) -> Json | None:
    """Of the question that shows the same, or else of the item's only one of this kind."""
    if asked in later:
        return later[asked]
    own, others = ([each for each in side if each[0] == asked[0]] for side in (earlier, later))
    return later[others[0]] if len(own) == len(others) == 1 else None
