"""Steers reviewers who work at once to different questions.

Each reviewer's page claims the questions that it has loaded. A claim is only advice: anyone may
still answer that question, and the first answer wins.
"""

from __future__ import annotations

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Final

from msgspec import Struct

from wf_airflow.server.database import lock, state_of
from wf_airflow.server.questions import OpenQuestion, RunQuestions
from wf_core.platform import QuestionSelection, encode, parse

CLAIMS: Final = "claims"
# A page renews its claims only while its reviewer does something.
CLAIM_SECONDS: Final = 180.0


class _Claim(Struct, array_like=True):
    reviewer: str
    until: float
    # It is on the screen, or has an answer on its way. So it is not handed to another.
    is_in_use: bool


@dataclass(frozen=True)
class Reviewer:
    """One page. It has `in_use` and `loaded` questions, and wants none of the `skipped`.

    `opens` is a loaded one that it will open, unless another reviewer has that in use. A page that
    `only_looks` renews no claim, as its reviewer has done nothing.
    """

    id: str
    in_use: Collection[str]
    loaded: Collection[str]
    skipped: Collection[str]
    opens: str
    only_looks: bool


@dataclass
class Handout:
    """Of the reviewer's questions, `open` are still open, and `kept` are also still theirs."""

    new: list[OpenQuestion] = field(default_factory=list)
    open: set[str] = field(default_factory=set)
    kept: set[str] = field(default_factory=set)
    has_other_reviewers: bool = False


def hand_out(
    runs: Sequence[tuple[RunQuestions, QuestionSelection]], reviewer: Reviewer, count: int
) -> Handout:
    """Up to `count` more questions. If none is free, some that others have only loaded."""
    handout = Handout()
    for may_take_over in (False, True):
        for asking, wanted in runs:
            _claim(asking, wanted, reviewer, handout, count - len(handout.new), may_take_over)
        if handout.new or handout.kept.intersection(reviewer.loaded) or not count:
            break
    return handout


def _claim(
    asking: RunQuestions,
    wanted: QuestionSelection,
    reviewer: Reviewer,
    handout: Handout,
    count: int,
    may_take_over: bool,
) -> None:
    session, now = asking.run.session, time.time()
    own = {*reviewer.in_use, *reviewer.loaded}
    still_open = asking.still_open({*own, *reviewer.skipped})
    held, state = still_open & own, state_of(session, asking.address)
    handout.open |= still_open
    if not held and not count and reviewer.id.encode() not in (state.read(CLAIMS) or b""):
        return
    if not reviewer.only_looks:
        lock(session, asking.address)
    stored = parse(state.read(CLAIMS) or b"{}", dict[str, _Claim], "The task's claims")
    others = {q: c for q, c in stored.items() if c.until > now and c.reviewer != reviewer.id}
    kept = {each for each in held if each not in others or each in reviewer.in_use}
    handout.kept |= kept
    handout.has_other_reviewers |= bool(others)
    if reviewer.only_looks:
        return
    unwanted = {*held, *reviewer.skipped}
    if may_take_over:
        spare = [each for each, claim in others.items() if not claim.is_in_use]
        spare = [each for each in spare if each not in unwanted]
        new = _second_half(asking, wanted, spare)[:count]
    else:
        free = (q for q in asking.select(wanted) if q.request.id not in unwanted)
        new = list(islice((q for q in free if q.request.id not in others), count))
    in_use = {*reviewer.in_use, reviewer.opens}
    mine = [*kept, *(each.request.id for each in new)]
    claims = others | {q: _Claim(reviewer.id, now + CLAIM_SECONDS, q in in_use) for q in mine}
    state.write(CLAIMS, encode(claims))
    session.commit()  # So that no request holds the locks of two tasks.
    handout.new += new


def _second_half(
    asking: RunQuestions, wanted: QuestionSelection, ids: list[str]
) -> list[OpenQuestion]:
    """The last first, so that the two reviewers meet as late as they can."""
    found = [q for q in asking.select(wanted) if q.request.id in ids] if ids else []
    return found[len(found) // 2 :][::-1]
